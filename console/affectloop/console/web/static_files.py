"""Serve the HTML, CSS and JavaScript files of the console's page."""

from pathlib import Path

from fastapi import APIRouter, Response

from affectloop.core.errors import NotFoundError

STATIC_DIRECTORY = Path(__file__).with_name("static")
# Not `mimetypes`, which reads the registry on Windows. A browser refuses a module that is served as text/plain.
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


def build_static_routes() -> APIRouter:
    """Return the routes that serve each file of `STATIC_DIRECTORY` by its name, and index.html as `/`."""
    router = APIRouter()
    paths = {path.name: path for path in STATIC_DIRECTORY.iterdir() if path.suffix in _CONTENT_TYPES}

    @router.api_route("/{file_name}", methods=["GET", "HEAD"])
    def get_file(file_name: str) -> Response:
        path = paths.get(file_name)
        if path is None:
            raise NotFoundError(f'The console has no file "{file_name}".')
        return Response(path.read_bytes(), media_type=_CONTENT_TYPES[path.suffix])

    @router.api_route("/", methods=["GET", "HEAD"])
    def get_index() -> Response:
        return get_file("index.html")

    return router

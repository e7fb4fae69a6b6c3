"""The HTTP API of `affectloop serve`, whose read-only routes the console also mounts. /openapi.json describes it.

Generated clients depend on the names in that document. Each route therefore has an explicit `name` and `operation_id`,
and the class names of the response types, which are the component names, must not change. The docstrings of the routes
and of the response types are published there too.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response, UploadFile
from fastapi import Query as Parameters
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field

from affectloop.core.errors import AffectloopError, ImageError, NotFoundError, QueryError
from affectloop.core.images.image_set import open_image
from affectloop.retrieval.models.runtime import Provider
from affectloop.retrieval.models.saliency_maps import render_overlay
from affectloop.retrieval.query import DEFAULT_VALENCE_WEIGHT, RANKERS, Query, Results
from affectloop.retrieval.search.searcher import Searcher
from affectloop.retrieval.service import OpenLibrary
from affectloop.retrieval.session_ingest import IngestWorker

_MAX_OVERLAY_PX = 1024


class SearchOptions(BaseModel):
    """The URL parameters that every search accepts."""

    model_config = ConfigDict(extra="forbid")

    valence: float | None = Field(None, description="The target valence, from -1 to 1; by default the query image's.")
    participant: str | None = Field(None, description="The id of the participant whose decoded trials count.")
    pooled: bool = Field(False, description="Count the decoded trials of all participants.")
    gaze: bool = Field(False, description="Use the participant's fixations in place of predicted saliency.")
    rankers: tuple[str, ...] = Field(("fusion",), description=f"One of {', '.join(RANKERS)}; or several of the rest.")
    feeling: float = Field(
        DEFAULT_VALENCE_WEIGHT, description="The fusion's weight, from 0 (similarity alone) to 1 (valence alone)."
    )
    k: int = Field(10, description="The number of results.")


class SearchParameters(SearchOptions):
    """The URL parameters of a search without an upload."""

    image: str | None = Field(None, description="The name of an image in the library.")
    text: str | None = Field(None, description="A text to compare with the captions.")


@dataclass
class Health:
    """The state of the service.

    - `trouble` is the reason why events from the bus cannot be stored, if `status` is not "ok".
    - `provider` is the device on which the networks run.
    - `pictures` is the number of images in the library, and `library` its fingerprint.
    - `session` and `seq` identify the last event from the bus that was handled.
    """

    status: Literal["ok", "trouble"]
    trouble: str | None
    provider: Provider
    pictures: int
    library: str
    session: str | None
    seq: int


@dataclass
class Pictures:
    """One page of image names in `pictures`, and the `total` number of images in the library."""

    pictures: list[str]
    total: int


@dataclass
class Participant:
    """A participant's id, whether they are simulated, and their number of decoded trials."""

    participant: str
    simulated: bool
    trials: int


def _describe_image_response(image_format: str) -> dict[str, Any]:
    """Return the route arguments that declare a response of the media type `image/<image_format>` in OpenAPI."""
    return {"response_class": Response, "responses": {200: {"content": {f"image/{image_format}": {}}}}}


def _build_png_response(image: Image.Image) -> Response:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return Response(buffer.getvalue(), media_type="image/png")


async def _reject_extra_form_fields(request: Request) -> None:
    """Raise a `QueryError` for any form field but "file", because an option there would be silently ignored."""
    form = await request.form()
    extra_fields = form.keys() - {"file"}
    if extra_fields:
        raise QueryError(
            f'The form takes only "file", and has "{min(extra_fields)}". Put options in the URL: /search?k=5.'
        )


def build_library_router(get_searcher: Callable[[], Searcher], may_block: bool = False) -> APIRouter:
    """Build the routes that only read the library.

    Parameters
    ----------
    get_searcher
        Returns the searcher of the library's latest snapshot.
    may_block
        Whether a search that needs no neural network runs in the event loop's thread. Passing it to the thread pool
        adds about 20% to its latency.
    """
    router = APIRouter()

    def build_search_response(query: Query) -> Response:
        results = get_searcher().search(query)
        return Response(msgspec.json.encode(results), media_type="application/json")

    @router.get("/search", name="search", operation_id="search_search_get", response_model=Results)
    async def search_by_parameters(query: Annotated[SearchParameters, Parameters()]) -> Response:
        """Search by an image in the library, by a text or by a valence."""
        search_query = Query(**query.model_dump())
        if may_block and search_query.text is None:
            return build_search_response(search_query)
        return await run_in_threadpool(build_search_response, search_query)

    @router.post(
        "/search",
        name="search_by_upload",
        operation_id="search_by_upload_search_post",
        response_model=Results,
        dependencies=[Depends(_reject_extra_form_fields)],
    )
    def search_by_upload(file: UploadFile, options: Annotated[SearchOptions, Parameters()]) -> Response:
        """Search by an uploaded image file, which is not stored."""
        query = Query(upload=file.file.read(), **options.model_dump())
        return build_search_response(query)

    @router.get("/pictures", name="pictures", operation_id="pictures_pictures_get")
    def list_images(
        start: Annotated[int, Parameters(ge=0, le=10**9)] = 0, count: Annotated[int, Parameters(ge=0, le=10_000)] = 100
    ) -> Pictures:
        """List up to `count` image names in sorted order, from the zero-based position `start`."""
        snapshot = get_searcher().library
        names = list(snapshot.read_rows_by_name(start, count))
        return Pictures(pictures=names, total=snapshot.image_count)

    @router.get(
        "/pictures/{name:path}/thumbnail",
        name="thumbnail",
        operation_id="thumbnail_pictures__name__thumbnail_get",
        **_describe_image_response("jpeg"),
    )
    def get_thumbnail(name: str) -> Response:
        """Get the thumbnail of an image in the library."""
        snapshot = get_searcher().library
        row = snapshot.get_row(name)
        return Response(snapshot.read_thumbnail(row), media_type="image/jpeg")

    @router.get(
        "/pictures/{name:path}/saliency",
        name="saliency",
        operation_id="saliency_pictures__name__saliency_get",
        **_describe_image_response("png"),
    )
    def get_saliency_overlay(name: str) -> Response:
        """Get the thumbnail of an image in the library, overlaid with its saliency map."""
        snapshot = get_searcher().library
        row = snapshot.get_row(name)
        thumbnail = open_image(Path(name), content=snapshot.read_thumbnail(row))
        overlay = render_overlay(thumbnail, snapshot.read_saliency_map(row))
        return _build_png_response(overlay)

    @router.post(
        "/saliency",
        name="saliency_of_upload",
        operation_id="saliency_of_upload_saliency_post",
        **_describe_image_response("png"),
    )
    def compute_upload_saliency(file: UploadFile) -> Response:
        """Overlay an uploaded image file with its saliency map. The result has at most 1,024 pixels on each side."""
        image = open_image(Path("of the request"), _MAX_OVERLAY_PX, file.file.read())
        image.thumbnail((_MAX_OVERLAY_PX, _MAX_OVERLAY_PX))
        [saliency] = get_searcher().image_encoder.predict_saliency([image])
        return _build_png_response(render_overlay(image, saliency))

    @router.get("/participants", name="participants", operation_id="participants_participants_get")
    def list_participants() -> list[Participant]:
        """List the participants whose data the library has."""
        trial_counts = get_searcher().participant_store.count_trials_by_participant()
        return [
            Participant(participant=key.participant_id, simulated=key.simulated, trials=trial_count)
            for key, trial_count in trial_counts.items()
        ]

    return router


def register_error_handlers(app: FastAPI) -> None:
    """Make `app` answer each application error and each invalid request with `{"detail": "one message"}`."""

    @app.exception_handler(AffectloopError)
    def handle_application_error(_: Request, error: AffectloopError) -> Response:
        return JSONResponse({"detail": str(error)}, _choose_status_code(error))

    @app.exception_handler(RequestValidationError)
    def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        first_error = error.errors()[0]
        parameter_name = first_error["loc"][-1]
        return JSONResponse({"detail": f"{parameter_name}: {first_error['msg']}. See /openapi.json."}, 422)


def _choose_status_code(error: AffectloopError) -> int:
    if isinstance(error, NotFoundError):
        return 404
    if isinstance(error, QueryError | ImageError):
        return 422
    return 503


def create_retrieval_app(library: OpenLibrary, worker: IngestWorker) -> FastAPI:
    """Create the application that serves `library`, and reports the state of `worker` at /health."""
    # FastAPI's documentation pages are disabled, because they load their scripts from the internet.
    app = FastAPI(title="affectloop retrieval", version=version("affectloop"), docs_url=None, redoc_url=None)
    app.include_router(build_library_router(library.get_searcher, may_block=True))
    register_error_handlers(app)

    @app.get("/health", name="health", operation_id="health_health_get")
    def get_health() -> Health:
        """Get the state of the library and of the subscription to the bus."""
        searcher = library.get_searcher()
        error_message = worker.error_message
        if not worker.is_alive():
            error_message = "The thread that stores events from the bus has stopped. Restart the service."
        return Health(
            status="trouble" if error_message else "ok",
            trouble=error_message,
            provider=searcher.image_encoder.provider,
            pictures=searcher.library.image_count,
            library=searcher.library.fingerprint,
            session=worker.last_session,
            seq=worker.last_seq,
        )

    @app.delete(
        "/participants/{participant}",
        name="delete_participant",
        operation_id="delete_participant_participants__participant__delete",
        status_code=204,
    )
    def delete_participant(participant: str) -> None:
        """Erase a participant's trials and fixations from the library. Session directories are not changed."""
        library.get_searcher().participant_store.delete_participant(participant)

    return app

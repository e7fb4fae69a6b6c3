"""The HTTP routes that the console's page calls, and the WebSocket that forwards bus events to other programs."""

import asyncio
import contextlib
import functools
import io
import secrets
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, FastAPI, Query, Response, WebSocket, WebSocketDisconnect, status
from fastapi.responses import HTMLResponse
from PIL import Image, ImageFilter

from affectloop.console.loaders.stored_sessions import StoredSession
from affectloop.console.web.dashboard_state import DashboardState
from affectloop.console.web.static_files import build_static_routes
from affectloop.core import subscribe
from affectloop.core.array_types import Float32Array
from affectloop.core.bus.protocol import PublishRequest
from affectloop.core.bus.request_client import BusRequestClient
from affectloop.core.config.settings import Settings
from affectloop.core.errors import AffectloopError, BusError, ImageError, NotFoundError
from affectloop.core.events import Action, Command, encode_json
from affectloop.core.images.image_set import map_image_files_by_key, open_image
from affectloop.core.images.norms import normalize_image_name
from affectloop.core.session.directory import INFO_FILE, read_session_info
from affectloop.retrieval import OpenLibrary, build_library_router, register_error_handlers, render_overlay

MAX_NOTE_LENGTH = 2000
_COMMAND_ATTEMPTS = 2
_MAX_IMAGE_SIDE_PX = 640
_BLUR_RADII_PER_SIDE = 20  # the longer side of an image, in units of the blur's radius
_JPEG_QUALITY = 85
_IMAGE_CACHE_SIZE = 8
_NO_STORE_HEADERS = {"Cache-Control": "no-store"}
_LISTED_SESSION_FIELDS = ("id", "started", "participant", "simulated", "state", "trials", "replay_of")


@dataclass
class DashboardContext:
    """The state that the routes share with `DashboardServer`.

    Attributes
    ----------
    stop_event
        The event that the page's Stop button sets.
    session_directory
        The current session's directory, which may be outside `session.folder`. None if there is no session.
    last_poll_time
        The `time.monotonic()` of the latest request for the state.
    was_stopped_from_page
        Whether the page's Stop button ended the session.
    """

    settings: Settings
    state: DashboardState
    stop_event: threading.Event
    session_directory: Path | None = None
    last_poll_time: float = -1e9
    was_stopped_from_page: bool = False
    _library_lock: threading.Lock = field(default_factory=threading.Lock)
    _library: OpenLibrary | None = None

    def get_library(self) -> OpenLibrary:
        """Return the image library, which the first call opens. Any thread may call this.

        Raises
        ------
        NotFoundError
            If `retrieval.library` is not set.
        """
        library_directory = self.settings.retrieval.library
        if not library_directory:
            raise NotFoundError("There is no library. Make one with `affectloop index`, and set retrieval.library.")
        with self._library_lock:
            if self._library is None:
                self._library = OpenLibrary(Path(library_directory), self.settings.retrieval)
            return self._library

    def close(self) -> None:
        """Close the library if it was opened."""
        if self._library:
            self._library.close()


def create_app(context: DashboardContext) -> FastAPI:
    """Create the console's application on `context`: `/api`, `/events`, `/library` and the page's files."""
    app = FastAPI(openapi_url=None)
    register_error_handlers(app)
    app.include_router(_build_session_routes(context))
    app.include_router(_build_image_routes(context))
    app.include_router(_build_stored_session_routes(context))
    app.include_router(_build_event_websocket_route(context))
    library_router = build_library_router(lambda: context.get_library().get_searcher())
    app.include_router(library_router, prefix="/library")
    app.include_router(build_static_routes())  # last, because it matches every top-level path
    return app


def _build_session_routes(context: DashboardContext) -> APIRouter:
    """Return the routes that read the current session's state and control it."""
    router = APIRouter(prefix="/api")
    dashboard_state = context.state

    @router.get("/state")
    async def get_state() -> Response:
        """Return the state of all panels."""
        context.last_poll_time = time.monotonic()
        return Response(dashboard_state.encode_snapshot(), media_type="application/json", headers=_NO_STORE_HEADERS)

    @router.post("/command", status_code=204)
    def send_command(
        action: Annotated[Action, Body()], text: Annotated[str, Body(max_length=MAX_NOTE_LENGTH)] = ""
    ) -> None:
        """Publish an operator's command or note."""
        info = dashboard_state.session_info
        if not info or dashboard_state.has_ended:
            raise NotFoundError("No session is running.")
        encodable_text = text.encode(errors="replace").decode()  # JSON can contain unpaired surrogates
        command = Command(session=info.id, id=secrets.token_hex(8), action=action, text=encodable_text)
        _publish_command(command, info.settings)

    @router.post("/stop", status_code=204)
    def stop_session() -> None:
        """End the session, if one is running."""
        if dashboard_state.session_info and not dashboard_state.has_ended:
            context.was_stopped_from_page = True
            context.stop_event.set()

    @router.post("/blur", status_code=204)
    def set_blur(blur: Annotated[bool, Body(embed=True)]) -> None:
        """Turn the blurring of images on or off, in all tabs."""
        dashboard_state.is_blurred = blur

    @router.post("/acknowledge", status_code=204)
    def acknowledge_alarms(seq: Annotated[int, Body(embed=True)]) -> None:
        """Acknowledge every alarm up to the sequence number `seq`."""
        dashboard_state.acknowledge_alarms(seq)

    return router


def _publish_command(command: Command, settings: Settings) -> None:
    """Send `command` to the bus, and raise `BusError` if none of `_COMMAND_ATTEMPTS` attempts gets a reply."""
    request = PublishRequest(command)
    request_client = BusRequestClient(settings.bus.address, settings.access.keys)
    with contextlib.closing(request_client):
        for _ in range(_COMMAND_ATTEMPTS):
            reply = request_client.send_request(request)
            if reply:
                return
    raise BusError(
        f'The session does not answer, so the command "{command.action}" was not carried out. '
        "Use the presenter's own keys."
    )


def _build_image_routes(context: DashboardContext) -> APIRouter:
    """Return the route that serves a trial's image, from the library or else from `stimulus.pictures`."""
    router = APIRouter(prefix="/api")

    @functools.cache
    def get_stimulus_paths() -> dict[str, Path]:
        image_directory = context.settings.stimulus.pictures
        return map_image_files_by_key(Path(image_directory)) if image_directory else {}

    def open_stimulus_image(image_name: str) -> Image.Image:
        image_path = get_stimulus_paths().get(normalize_image_name(image_name))
        if image_path is None:
            raise ImageError(f"{image_name} is neither in retrieval.library nor in stimulus.pictures.")
        return open_image(image_path, _MAX_IMAGE_SIDE_PX)

    @functools.lru_cache(_IMAGE_CACHE_SIZE)
    def render_image(image_name: str, has_saliency_overlay: bool, is_blurred: bool) -> bytes:
        image, saliency_map = _read_library_image(context, image_name)
        if image is None:
            image = open_stimulus_image(image_name)
        image.thumbnail((_MAX_IMAGE_SIDE_PX, _MAX_IMAGE_SIDE_PX))
        if is_blurred:
            blur_radius_px = max(image.size) / _BLUR_RADII_PER_SIDE
            image = image.filter(ImageFilter.GaussianBlur(blur_radius_px))
        if has_saliency_overlay and saliency_map is not None:
            image = render_overlay(image, saliency_map)
        jpeg_buffer = io.BytesIO()
        image.save(jpeg_buffer, "JPEG", quality=_JPEG_QUALITY)
        return jpeg_buffer.getvalue()

    @router.get("/trials/{trial}/picture")
    def get_trial_image(trial: int, saliency: bool = False, blur: bool = True) -> Response:
        """Return the image of a trial that has begun or is next, as JPEG."""
        image_name = context.state.get_image_name(trial)
        if not image_name:
            raise NotFoundError(f"Trial {trial} has no image.")
        return Response(render_image(image_name, saliency, blur), media_type="image/jpeg", headers=_NO_STORE_HEADERS)

    return router


def _read_library_image(context: DashboardContext, image_name: str) -> tuple[Image.Image | None, Float32Array | None]:
    """Return an image and its saliency map from the library, with None for each that is unavailable.

    If the original file cannot be opened, the image is the library's thumbnail.
    """
    image = None
    saliency_map = None
    with contextlib.suppress(AffectloopError):
        library = context.get_library().get_searcher().library
        row_index = library.get_row(image_name)
        image = open_image(Path(image_name), content=library.read_thumbnail(row_index))
        saliency_map = library.read_saliency_map(row_index)
        entry = library.read_entries([row_index])[0]
        image = open_image(Path(entry.path), _MAX_IMAGE_SIDE_PX)
    return image, saliency_map


def _build_stored_session_routes(context: DashboardContext) -> APIRouter:
    """Return the routes that list the stored sessions and render their reports."""
    router = APIRouter(prefix="/api")

    @router.get("/sessions")
    def list_sessions() -> list[dict[str, Any]]:
        """Return a summary of each session, in descending order of id."""
        rows = []
        for session in _find_sessions(context).values():
            row = {field_name: getattr(session.info, field_name) for field_name in _LISTED_SESSION_FIELDS}
            row["policy"] = session.policy
            rows.append(row)
        return sorted(rows, key=lambda row: row["id"], reverse=True)

    @router.get("/sessions/{session_id}/report")
    def get_report(session_id: str) -> Response:
        """Return a session's report as HTML."""
        from affectloop.console.report import render  # imported late, so that it does not delay a session's start

        session = _find_sessions(context).get(session_id)
        if session is None:
            raise NotFoundError(f'There is no session "{session_id}".')
        return HTMLResponse(render([session.directory]))

    return router


def _find_sessions(context: DashboardContext) -> dict[str, StoredSession]:
    """Return the current session and those in `session.folder`, by id. Unreadable ones are skipped."""
    parent_directory = Path(context.settings.session.folder)
    directories = [path.parent for path in parent_directory.glob(f"*/{INFO_FILE}")]
    if context.session_directory:
        directories.append(context.session_directory)
    sessions_by_id = {}
    for directory in directories:
        with contextlib.suppress(AffectloopError):
            info = read_session_info(directory, allow_incomplete=True)
            sessions_by_id[info.id] = StoredSession(directory, info)
    return sessions_by_id


def _build_event_websocket_route(context: DashboardContext) -> APIRouter:
    router = APIRouter()

    @router.websocket("/events")
    async def stream_events(
        websocket: WebSocket,
        topic: Annotated[list[str] | None, Query()] = None,
        session: str | None = None,
        after: Annotated[int, Query(ge=0, le=2**53)] = 0,
    ) -> None:
        """Send each event from `subscribe` as one text message, and close when the session has ended."""
        await websocket.accept()
        topics = topic or []
        settings = context.settings
        try:
            subscription = subscribe(
                *topics, address=settings.bus.address, keys=settings.access.keys, session=session, after=after
            )
        except AffectloopError:
            await websocket.close(status.WS_1008_POLICY_VIOLATION, "There is no such topic.")
            return

        async def forward_events() -> None:
            with contextlib.suppress(WebSocketDisconnect):
                async for event in subscription:
                    await websocket.send_text(encode_json(event).decode())
                await websocket.close()

        with subscription:
            forwarding_task = asyncio.create_task(forward_events())
            await _wait_for_disconnection(websocket)
            forwarding_task.cancel()
            await asyncio.wait([forwarding_task])

    return router


async def _wait_for_disconnection(websocket: WebSocket) -> None:
    """Discard the client's messages until the connection closes."""
    while True:
        message = await websocket.receive()
        if message["type"] == "websocket.disconnect":
            return

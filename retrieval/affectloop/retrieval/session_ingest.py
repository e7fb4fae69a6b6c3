"""Store the decoded trials and the fixations of sessions in a library's participant store.

The events come from the bus (`affectloop serve` and closed loops) or from a journal (`affectloop learn`).
"""

import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from affectloop.core import subscribe
from affectloop.core.array_types import ByteArray
from affectloop.core.config.settings import Settings
from affectloop.core.errors import AffectloopError, ImageError, ModelError
from affectloop.core.events import Event, Session, Valence, Viewing
from affectloop.core.images.fixations import compute_fixation_map
from affectloop.retrieval.library.feature_extraction import decode_image
from affectloop.retrieval.library.vector_index import FEATURE_CODEC
from affectloop.retrieval.search.searcher import Searcher

INGEST_TOPICS = ("session", "valence", "viewing")
_GAZE_CELLS_PER_SIDE = 64
_POLL_INTERVAL_S = 0.1
_RETRY_INTERVAL_S = 1.0


class EventIngester:
    """Write the events of sessions, one session after another, to a participant store.

    It is idempotent: an event that was already stored changes nothing, also after a restart or in a replay.

    Parameters
    ----------
    get_searcher
        Returns the searcher of the library's latest snapshot.
    """

    def __init__(self, get_searcher: Callable[[], Searcher]) -> None:
        self._get_searcher = get_searcher
        self._session_key = ""

    def handle_event(self, event: Event) -> None:
        """Store `event` if it is a session's start, a decoded trial or a viewing. Ignore any other event."""
        searcher = self._get_searcher()
        store = searcher.participant_store
        library = searcher.library
        if isinstance(event, Session) and event.state == "started":
            self._session_key = store.register_session(event)
        elif isinstance(event, Valence | Viewing):
            row = library.find_row(event.image or "")
            entry = None if row is None else library.read_entries([row])[0]
            pixel_digest = entry.pixel_digest if entry else None
            if isinstance(event, Valence) and event.p_positive is not None:
                store.add_trial(self._session_key, event, pixel_digest)
            elif isinstance(event, Viewing) and not store.has_viewing(self._session_key, event.trial):
                gaze_features = _compute_gaze_features(searcher, Path(entry.path), event) if entry else None
                store.add_viewing(self._session_key, event, pixel_digest, gaze_features)


def _compute_gaze_features(searcher: Searcher, image_path: Path, viewing: Viewing) -> ByteArray | None:
    """Compute the image's encoded features, shape (2048,), weighted by the fixations of `viewing`.

    Return None if there are no usable fixations, or if the image file or the network is unavailable. Searches then
    use the saliency-weighted features.
    """
    if not (viewing.fixations and viewing.size_px and viewing.px_per_degree):
        return None
    points = np.array([(fixation.x, fixation.y) for fixation in viewing.fixations])
    cell_px = max(viewing.size_px) // _GAZE_CELLS_PER_SIDE or 1
    fixation_density = compute_fixation_map(points, viewing.size_px, viewing.px_per_degree, cell_px)
    if not fixation_density.any():
        return None
    try:
        decoded_image = decode_image(image_path, image_path.read_bytes())
        [output] = searcher.image_encoder.encode_images([decoded_image.image], [decoded_image.backbone_pixels])
        features = output.compute_weighted_features(fixation_density.astype(np.float32))
    except OSError, ImageError, ModelError:
        return None
    return FEATURE_CODEC.encode(features)


class IngestWorker(threading.Thread):
    """A thread that subscribes to every session on the bus, from its first event, and stores its events.

    Parameters
    ----------
    get_searcher
        Returns the searcher of the library's latest snapshot.
    settings
        The bus's address and keys.

    Attributes
    ----------
    last_session, last_seq
        The session id and the sequence number of the last event that was handled.
    error_message
        Why the next event cannot be stored, or None. The thread retries that event until it succeeds.
    """

    def __init__(self, get_searcher: Callable[[], Searcher], settings: Settings) -> None:
        super().__init__(name="ingest", daemon=True)
        self._events = subscribe(*INGEST_TOPICS, address=settings.bus.address, keys=settings.access.keys, follow=True)
        self._ingester = EventIngester(get_searcher)
        self._stop_event = threading.Event()
        self.last_session: str | None = None
        self.error_message: str | None = None
        self.last_seq = 0

    def run(self) -> None:
        """Store events until `close` has been called and no event is pending."""
        with self._events as events:
            while True:
                event = events.receive(_POLL_INTERVAL_S)
                if event:
                    if not self._store_event_with_retry(event):
                        return
                elif self._stop_event.is_set():
                    return

    def _store_event_with_retry(self, event: Event) -> bool:
        """Store `event`, and retry after each error. Return False if `close` was called before it succeeded."""
        while True:
            try:
                self._ingester.handle_event(event)
            except AffectloopError as error:
                self.error_message = str(error)
                if self._stop_event.wait(_RETRY_INTERVAL_S):
                    return False
            else:
                self.last_session = event.session
                self.last_seq = event.seq
                self.error_message = None
                return True

    def close(self) -> None:
        """Stop the thread and wait for it. It first stores the pending events, unless storing one fails."""
        self._stop_event.set()
        self.join()

"""The retrieval process of a closed loop, which subscribes to trial outcomes and publishes recommendations."""

import contextlib
import threading
from pathlib import Path

from affectloop.core import subscribe
from affectloop.core.bus.protocol import PublishRequest
from affectloop.core.bus.request_client import BusRequestClient
from affectloop.core.events import Alarm, Recommendation
from affectloop.core.session.directory import SessionInfo
from affectloop.retrieval.recommendation.recommender import RECOMMENDER_TOPICS, Recommender
from affectloop.retrieval.service import OpenLibrary
from affectloop.retrieval.session_ingest import IngestWorker

_POLL_INTERVAL_S = 0.2


def run_recommendation_worker(info: SessionInfo, store_trials: bool, stop_event: threading.Event) -> None:
    """Publish a session's recommendations until it ends.

    The subscription starts at the session's first event, so a restarted worker repeats its earlier recommendations,
    which the bus discards as duplicates.

    Parameters
    ----------
    info
        The session, which must have a `loop` and a library.
    store_trials
        Whether to also store the session's trials in the library, for the participant's later sessions and searches.
    stop_event
        Stops the worker when it is set.
    """
    settings = info.settings
    address = settings.bus.address
    key_directory = settings.access.keys
    assert info.loop and settings.retrieval.library
    with contextlib.ExitStack() as cleanup:
        library = OpenLibrary(Path(settings.retrieval.library), settings.retrieval)
        cleanup.callback(library.close)
        request_client = BusRequestClient(address, key_directory)
        cleanup.callback(request_client.close)

        def publish_event(event: Recommendation | Alarm) -> None:
            request_client.send_with_retry(PublishRequest(event), stop_event)

        recommender = Recommender(library.get_searcher().posterior_model, settings.loop, info.loop, publish_event)
        ingest_worker = IngestWorker(library.get_searcher, settings) if store_trials else None
        if ingest_worker:
            ingest_worker.start()
            cleanup.callback(ingest_worker.close)
        subscription = subscribe(*RECOMMENDER_TOPICS, address=address, keys=key_directory, session=info.id)
        events = cleanup.enter_context(subscription)
        storage_alarm_sent = False
        while not (stop_event.is_set() or events.finished):
            storage_error_message = ingest_worker.error_message if ingest_worker else None
            if storage_error_message and not storage_alarm_sent:
                storage_alarm_sent = True
                publish_event(_build_storage_alarm(info.id, storage_error_message))
            event = events.receive(_POLL_INTERVAL_S)
            if event:
                recommender.handle_event(event)


def _build_storage_alarm(session_id: str, error_message: str) -> Alarm:
    message = (
        f"The library cannot store this session's trials. {error_message} If that lasts until the session ends, "
        "run `affectloop learn SESSION` afterwards."
    )
    return Alarm(session=session_id, code="choice", message=message)

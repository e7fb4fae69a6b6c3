"""Run a session from a record sequence that is streamed over LSL. The demo and `replay --lsl` use this."""

import contextlib
import secrets
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from affectloop.acquisition import PRIVATE_STREAM_PREFIX, LockstepPlayer, Record
from affectloop.console.observer import SessionObserver
from affectloop.console.supervision.channel import AcquisitionJob
from affectloop.console.supervision.supervisor import start_session_processes
from affectloop.core.bus.protocol import ProgressRequest
from affectloop.core.bus.request_client import BusRequestClient
from affectloop.core.config.lsl_config import configure_lsl
from affectloop.core.config.settings import SourceSettings
from affectloop.core.session.directory import SessionInfo

_STREAM_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class Playback:
    """A record sequence to play instead of a device's stream.

    Attributes
    ----------
    records
        The records, in the order of playback.
    sample_count
        The total number of samples in all streams, for reporting progress.
    speed
        The playback speed as a multiple of real time; `math.inf` for as fast as possible.
    timed_out_trials
        The trials to reject because the decoder timed out for them in the original session.
    """

    records: Iterable[Record]
    sample_count: int
    speed: float
    timed_out_trials: tuple[int, ...] = ()


def run_lsl_playback(
    session_directory: Path,
    info: SessionInfo,
    model: bytes,
    playback: Playback,
    observer: SessionObserver,
    stop_event: threading.Event | None,
) -> None:
    """Stream `playback` over LSL to a new session's worker processes, and return when the session has ended.

    The streams have random names, so that no other session connects to them.

    Parameters
    ----------
    session_directory
        The directory to create.
    info
        The session's description.
    model
        The decoder's initial model, as the content of a model file.
    playback
        The records and their speed.
    observer
        Receives the session's events and progress.
    stop_event
        Ends the session early when it is set.
    """

    def create_private_source() -> SourceSettings:
        stream_name = f"{PRIVATE_STREAM_PREFIX}-{secrets.token_hex(6)}"
        return replace(
            info.settings.source,
            stream=stream_name,
            markers=(f"{stream_name}-*",),
            gaze=(f"{stream_name}-*",),
            wait_s=_STREAM_TIMEOUT_S,
        )

    configure_lsl(info.settings.lsl)
    job = AcquisitionJob(
        str(session_directory),
        info,
        model,
        create_private_source(),
        playback.timed_out_trials,
        allow_any_address=True,
    )
    player_stop_event = threading.Event()
    with (
        start_session_processes(job, observer) as supervisor,
        contextlib.closing(BusRequestClient(info.settings.bus.address, info.settings.access.keys)) as request_client,
        ThreadPoolExecutor(1) as executor,
    ):

        def request_received_sample_count() -> int | None:
            receipt = request_client.send_request(ProgressRequest())
            return receipt.samples if receipt else None

        def poll_playback() -> bool:
            """Report progress, and return whether playback has finished."""
            observer.on_progress(min(1.0, player.sent_sample_count / playback.sample_count))
            return playback_future.done()

        def reset_player_source() -> SourceSettings:
            """Restart playback under new stream names, and return those for the restarted acquisition process."""
            source = create_private_source()
            player.request_restart(source.stream)
            return source

        player = LockstepPlayer(playback.speed, player_stop_event, job.source.stream, request_received_sample_count)
        supervisor.get_restart_source = reset_player_source
        playback_future = executor.submit(player.play_records, playback.records)
        try:
            supervisor.run(observer, stop_event or threading.Event(), poll_playback)
        finally:
            player_stop_event.set()
            observer.on_session_ending()
            playback_future.result()
            player.close()

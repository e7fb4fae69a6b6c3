"""The entry points of the acquisition process, which reads LSL streams, records them, and publishes events."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from affectloop.acquisition.channels.column_mapping import describe_assumptions, map_columns
from affectloop.acquisition.formats.xdf.reader import parse_session_xdf
from affectloop.acquisition.formats.xdf.recorder import XdfRecorder
from affectloop.acquisition.jit_warmup import compile_kernels
from affectloop.acquisition.lsl.input_buffer import InputBuffer
from affectloop.acquisition.lsl.stream_manager import LslStreamManager
from affectloop.acquisition.montage_selection import has_enough_samples, select_montage
from affectloop.acquisition.presenter_receiver import SampleCounts, count_uploaded_samples
from affectloop.acquisition.records import StreamHeader
from affectloop.acquisition.session_publisher import SessionPublisher
from affectloop.acquisition.watchdog import DECODER_TIMEOUT_S, POLL_INTERVAL_S, AcquisitionWatchdog
from affectloop.core.bus.server import Bus
from affectloop.core.config.lsl_config import configure_lsl
from affectloop.core.config.settings import SourceSettings
from affectloop.core.errors import StreamError
from affectloop.core.events import Alarm
from affectloop.core.io.terminal_text import escape_control_characters
from affectloop.core.markers import SessionResumed
from affectloop.core.session.directory import (
    FORMAT_VERSION,
    INFO_FILE,
    RECORDING_FILE,
    SessionInfo,
    create_session_directory,
    decode_session_info,
    encode_session_info,
)
from affectloop.core.session.files import open_session_store
from affectloop.core.storage.progress import finish_progress, read_progress, record_complete_directory
from affectloop.core.storage.saving import describe_rescue
from affectloop.core.storage.store import FileWrite, SessionStore, StorageStatus

_RECONNECT_GRACE_S = 1.0
_RESUME_FIND_TIMEOUT_S = 1.0
_FIRST_SAMPLES_TIMEOUT_S = 4.0
_SAVE_INTERVAL_S = 1.0

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SupervisorConnection:
    """The acquisition process's connection to its supervisor.

    Attributes
    ----------
    stop
        Is set when the session is to end.
    is_lost
        Is set once the supervisor has died.
    send_change
        Sends a change of the session's files to the supervisor, which keeps a backup of them.
    backup_files
        The content, by file name, that the supervisor has from an earlier acquisition process.
    """

    stop: threading.Event
    is_lost: threading.Event
    send_change: Callable[[FileWrite | StorageStatus], None]
    backup_files: dict[str, bytes]


def run_acquisition(
    directory: Path,
    info: SessionInfo,
    select_model: Callable[[SessionInfo], bytes],
    source_settings: SourceSettings,
    bus: Bus,
    supervisor: SupervisorConnection,
    timed_out_trials: tuple[int, ...] = (),
) -> None:
    """Record and process a new session until `supervisor.stop` is set.

    Parameters
    ----------
    directory
        The session directory. It is created only once the signal stream has proved usable.
    info
        The session's metadata, which is completed in place.
    select_model
        Returns the content of the initial model's file. It is called once `info` has its montage, which in a live
        session depends on the first samples.
    source_settings
        The LSL streams to read.
    bus
        A bus that has not been opened.
    supervisor
        The connection to the supervisor.
    timed_out_trials
        In a replay, the trials for which the original session's decoder timed out.

    Raises
    ------
    StreamError
        If the signal stream is missing, ambiguous or unusable.
    MontageError
        If its columns do not match the montage.
    """
    configure_lsl(info.settings.lsl)
    with contextlib.ExitStack() as cleanup:
        stream_manager = LslStreamManager(source_settings, info.id)
        compile_kernels()
        stream = stream_manager.find_signal_stream(supervisor.stop)
        logger.info("%s has %d columns at %g Hz.", stream, len(stream.columns), stream.rate_hz)
        cleanup.callback(stream_manager.close)
        input_buffer = InputBuffer()
        stream_manager.start(input_buffer.add_record)
        if info.is_live:
            _select_live_montage(info, stream_manager, input_buffer, supervisor.stop)
        map_columns(stream, info.montage, info.settings.source)  # raises before the directory is created
        info.simulated = stream.simulated
        create_session_directory(directory, info, select_model(info))
        store = cleanup.enter_context(_open_store(directory, info.id, supervisor))
        publisher = SessionPublisher(store, info, bus, publish_traces=True, timed_out_trials=timed_out_trials)
        grace_period_s = 0.0 if stream.timing.is_lockstep else _RECONNECT_GRACE_S
        cleanup.enter_context(_end_session_on_exit(publisher, supervisor, grace_period_s))
        recorder = XdfRecorder(store.get_file(RECORDING_FILE).write)
        cleanup.callback(recorder.close)
        cleanup.callback(stream_manager.close)  # the inlets must stop before the recorder closes
        watchdog = AcquisitionWatchdog(stream_manager, recorder, publisher, bus, info)
        cleanup.enter_context(watchdog.receive_presenter_uploads(SampleCounts()))
        watchdog.run(input_buffer, supervisor.stop)


def resume_acquisition(
    directory: Path,
    initial_info: SessionInfo,
    source_settings: SourceSettings,
    bus: Bus,
    supervisor: SupervisorConnection,
    timed_out_trials: tuple[int, ...],
) -> None:
    """Continue the session in `directory`, which crashed or was ended, until `supervisor.stop` is set.

    The engine's state is a function of the recording, so it is restored by processing the recording again. A missing
    signal stream is no error: the session publishes an alarm and waits for it.

    `initial_info` supplies the session's id and settings, and the other metadata are read from the directory. The other
    parameters are those of `run_acquisition`.
    """
    configure_lsl(initial_info.settings.lsl)
    with contextlib.ExitStack() as cleanup:
        store = cleanup.enter_context(_open_store(directory, initial_info.id, supervisor))
        info = decode_session_info(directory, store.read(INFO_FILE))
        recording_file = store.get_file(RECORDING_FILE)
        records, valid_size = parse_session_xdf(recording_file.read())
        recording_file.truncate(valid_size)

        last_stream_id = max((record.id for record in records if isinstance(record, StreamHeader)), default=0)
        source_settings = replace(source_settings, wait_s=_RESUME_FIND_TIMEOUT_S)
        stream_manager = LslStreamManager(source_settings, info.id, first_stream_id=last_stream_id + 1)
        compile_kernels()
        # Connect first, so that LSL buffers the samples that arrive while the recording is processed.
        connection_error = _try_connect_signal(stream_manager, supervisor.stop)

        had_ended = info.state != "running"
        info.state = "running"
        info.format_version = FORMAT_VERSION
        info.settings = initial_info.settings
        progress = read_progress(directory)
        # A lockstep player resends every sample after the count that the bus reports. The publisher opens the bus, so
        # the lock must be held from before that until the count is complete.
        with bus.lock_publishing():
            publisher = SessionPublisher(
                store, info, bus, publish_traces=True, timed_out_trials=timed_out_trials, progress=progress
            )
            cleanup.enter_context(_end_session_on_exit(publisher, supervisor, _RECONNECT_GRACE_S))
            recorder = XdfRecorder(recording_file.write, has_header=valid_size > 0)
            cleanup.callback(recorder.close)
            watchdog = AcquisitionWatchdog(stream_manager, recorder, publisher, bus, info)
            unrecorded_trials = publisher.process_stored_records(records)
        uploaded_sample_counts = count_uploaded_samples(records)
        del records  # frees their memory for the rest of the session

        had_ended = had_ended or publisher.has_interrupted_close()
        watchdog.record_marker(SessionResumed(had_ended, publisher.last_trial, unrecorded_trials))
        cleanup.enter_context(watchdog.receive_presenter_uploads(uploaded_sample_counts))
        store.write(INFO_FILE, encode_session_info(info), offset=0)

        if connection_error:
            message = f"The session is resumed, and waits for its signal. {connection_error}"
            bus.publish_event(Alarm(code="no_signal", message=message))
        while connection_error and not supervisor.stop.is_set():
            publisher.report_storage()
            connection_error = _try_connect_signal(stream_manager, supervisor.stop)
        if not connection_error:
            cleanup.callback(stream_manager.close)
            input_buffer = InputBuffer()
            stream_manager.start(input_buffer.add_record)
            watchdog.run(input_buffer, supervisor.stop)


def _select_live_montage(
    info: SessionInfo, stream_manager: LslStreamManager, input_buffer: InputBuffer, stop: threading.Event
) -> None:
    """Set the montage and the notes of `info` from the first samples, which `input_buffer` keeps meanwhile."""
    stream = stream_manager.signal_reader.header
    deadline = time.monotonic() + _FIRST_SAMPLES_TIMEOUT_S
    while not has_enough_samples(info.settings, stream, input_buffer.collect_samples(stream)):
        input_buffer.alarms.extend(stream_manager.poll_streams())
        if stop.wait(POLL_INTERVAL_S) or time.monotonic() > deadline:
            break
    info.montage, notes = select_montage(info.settings, stream, input_buffer.collect_samples(stream))
    info.channels = len(info.montage.channels)
    column_map = map_columns(stream, info.montage, info.settings.source)
    info.notes += notes
    info.notes += describe_assumptions(stream, column_map, info.settings.source)


def _try_connect_signal(stream_manager: LslStreamManager, stop: threading.Event) -> StreamError | None:
    """Find and open the signal stream. Return the error if that fails, and None otherwise."""
    try:
        stream_manager.find_signal_stream(stop)
    except StreamError as error:
        return error
    stream_manager.signal_reader.open_stream()
    return None


@contextlib.contextmanager
def _end_session_on_exit(
    publisher: SessionPublisher, supervisor: SupervisorConnection, grace_period_s: float
) -> Iterator[None]:
    """Close `publisher` after a `with` block. An exception or a dead supervisor marks the session as interrupted."""
    interruption_cause: str | None = "Acquisition failed; acquisition.log has the cause."
    try:
        yield
        interruption_cause = "The command that ran it has died." if supervisor.is_lost.is_set() else None
    finally:
        publisher.close(DECODER_TIMEOUT_S, grace_period_s, interruption_cause)


@contextlib.contextmanager
def _open_store(directory: Path, session_id: str, supervisor: SupervisorConnection) -> Iterator[SessionStore]:
    """Open the session's files for a `with` block, forward their changes to the supervisor, and finally save them."""
    store = open_session_store(directory, session_id, supervisor.backup_files)
    known_sizes = {  # of the backups that are a prefix of their file, and so need not be sent again
        name: len(content)
        for name, content in supervisor.backup_files.items()
        if store.read(name, 0, len(content)) == content
    }
    supervisor.backup_files.clear()
    store.start_forwarding(supervisor.send_change, known_sizes)
    record_complete_directory(directory, store.status.rescue_directory)  # creates the file before a disk fills
    try:
        yield store
    finally:
        status = store.save_files()
        if status.error and supervisor.is_lost.is_set():
            status = _save_without_supervisor(store, status)
        finish_progress(Path(status.directory), status.complete_directory)
        store.close()


def _save_without_supervisor(store: SessionStore, status: StorageStatus) -> StorageStatus:
    """Retry saving until a complete copy exists, and print its location. No other process has the data."""
    if not status.complete_directory:
        _print_error(
            f"Cannot write to {status.directory}: {status.error}. The end of the session is only in the memory of "
            "affectloop's acquisition process, which saves it and exits once it can write. Free some space."
        )
    while not status.complete_directory:
        time.sleep(_SAVE_INTERVAL_S)
        status = store.save_files()
    if status.error:
        _print_error(describe_rescue(status, store.file_names))
    return status


def _print_error(message: str) -> None:
    logger.error("%s", message)
    with contextlib.suppress(OSError):  # the terminal may have closed with the supervisor
        print(escape_control_characters(message), file=sys.stderr, flush=True)

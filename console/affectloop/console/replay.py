"""`affectloop replay`: run a recording or a stored session through the live pipeline, into a new session."""

import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from affectloop.acquisition import SessionPublisher, derive_participant_id, throttle_records
from affectloop.console.loaders.initial_model import prepare_initial_model
from affectloop.console.loaders.replay_source import ReplaySource, compute_recording_digest, open_replay_source
from affectloop.console.observer import SessionObserver
from affectloop.console.supervision.session_saving import save_session
from affectloop.console.supervision.supervisor import record_bus_address
from affectloop.console.workflows.lsl_playback import Playback, run_lsl_playback
from affectloop.core.bus.journal import read_journal
from affectloop.core.bus.server import bind_bus_with_fallback
from affectloop.core.errors import SessionError
from affectloop.core.events import Epoch, Event, Recommendation, Valence
from affectloop.core.logging_setup import log_to_session
from affectloop.core.session.directory import (
    FORMAT_VERSION,
    INFO_FILE,
    JOURNAL_FILE,
    MODEL_FILE,
    ORIGIN_DIGEST_LENGTH,
    RECORDING_FILE,
    RecordingReference,
    SessionInfo,
    check_directory_unused,
    create_session_directory,
    create_session_info,
    read_session_info,
    write_session_info,
)
from affectloop.core.session.files import open_session_store
from affectloop.decoder import ModelFile, OnlineDecoder

_FEATURE_TOLERANCE_UM = 1e-6


def replay(
    path: Path,
    out: Path,
    config: Path | None = None,
    positive: Sequence[str] = (),
    negative: Sequence[str] = (),
    speed: float = math.inf,
    lsl: bool = False,
    observer: SessionObserver | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Process a recording or a stored session with the live pipeline, and write the results as a new session.

    Parameters
    ----------
    path
        A recording file or a session directory.
    out
        The directory of the new session.
    config
        A settings file. For a stored session, its values override that session's settings.
    positive, negative
        The names of the recording's events that start positive and negative trials.
    speed
        The playback speed as a multiple of real time; `math.inf` for as fast as possible.
    lsl
        Send the recording over LSL to separate processes, as a device would. The results are the same.
    observer
        Receives the session's events and progress.
    stop
        Ends the replay early when it is set.

    Raises
    ------
    AffectloopError
        If `path` cannot be read, the settings are invalid, or `out` is in use or cannot be written.
    """
    check_directory_unused(out)
    observer = observer or SessionObserver()
    source = open_replay_source(path, config, positive, negative)
    recording = source.recording
    original_info = source.original_session
    info = create_session_info(source.settings, source.montage)
    info.participant = source.participant
    info.simulated = recording.signal_stream.simulated
    info.replay_of = str(path.absolute())
    info.reanalysis = source.is_reanalysis
    sha256 = compute_recording_digest(source.path)
    info.origin = _find_origin_id(source, sha256)
    timed_out_trials: tuple[int, ...] = ()
    original_model = None
    if original_info and not source.is_reanalysis:
        timed_out_trials = _read_timed_out_trials(path)
        original_model = ModelFile.read(path / MODEL_FILE)
    if original_info:
        _copy_original_session_info(original_info, info)
    info.notes += recording.notes
    model = prepare_initial_model(
        info,
        original_model,
        replayed_participant_id=info.participant or derive_participant_id(path),
        records=recording.records,
    )
    playback = Playback(recording.records, recording.sample_count, speed, timed_out_trials)
    if lsl:
        run_lsl_playback(out, info, model, playback, observer, stop)
    else:
        info.recording = RecordingReference(str(source.path.absolute()), sha256)
        _play_in_process(out, info, model, playback, observer, stop or threading.Event())
    if original_info and original_info.format_version < FORMAT_VERSION and not info.reanalysis:
        _mark_changed_results(path, out, observer)


def _copy_original_session_info(original_info: SessionInfo, info: SessionInfo) -> None:
    """Copy the original session's simulation parameters, blinding and closed-loop plan into the replay's `info`."""
    info.seed = original_info.seed
    info.effect = original_info.effect
    if original_info.is_blinded:
        # Other loop settings could reveal the policy, if only through a comparison with the original settings.
        info.settings = replace(info.settings, loop=original_info.settings.loop)
    info.unblinded = original_info.unblinded and info.settings.loop.blind
    if info.reanalysis:
        info.notes.append("The settings differ from that session's, so this is a re-analysis.")
    if original_info.loop and info.settings.loop.policy != "off":
        from affectloop.console.workflows.closed_loop_plan import restore_loop_start  # loads the retrieval stack

        restore_loop_start(original_info, info)


def _read_timed_out_trials(session_directory: Path) -> tuple[int, ...]:
    """Return the trials of a stored session for which the decoder timed out. Its replay rejects them too."""
    events = read_journal(session_directory / JOURNAL_FILE)
    outcomes = [event for event in events if isinstance(event, Valence)]
    return tuple(outcome.trial for outcome in outcomes if not _is_from_decoder(outcome))


def _is_from_decoder(outcome: Valence) -> bool:
    """Return whether the decoder published `outcome`, rather than acquisition after the decoder timed out.

    Only the decoder sets `reliability`. `reason` cannot tell the two apart, because a rejected epoch keeps its own.
    """
    return outcome.reliability is not None


def _read_epochs(session_directory: Path) -> list[Epoch]:
    return [event for event in read_journal(session_directory / JOURNAL_FILE) if isinstance(event, Epoch)]


def _is_same_epoch(original_epoch: Epoch, replayed_epoch: Epoch) -> bool:
    if original_epoch.onset_s != replayed_epoch.onset_s or original_epoch.reason != replayed_epoch.reason:
        return False
    return np.allclose(original_epoch.features, replayed_epoch.features, rtol=0, atol=_FEATURE_TOLERANCE_UM)


def _mark_changed_results(original_directory: Path, directory: Path, observer: SessionObserver) -> None:
    """Mark the replay in `directory` as a re-analysis if its epochs differ from those of an older version's session."""
    original_epochs = _read_epochs(original_directory)
    replayed_epochs = _read_epochs(directory)
    # Either session may have been stopped early, so the counts may differ.
    if all(map(_is_same_epoch, original_epochs, replayed_epochs, strict=False)):
        return
    note = "This version reads or checks that session's recording differently, so this is a re-analysis."
    info = read_session_info(directory)
    info.reanalysis = True
    info.notes.append(note)
    write_session_info(directory, info)
    observer.on_note(note)


def _find_origin_id(source: ReplaySource, sha256: str) -> str:
    """Return the id of the session that first recorded the data if it is known, and else a prefix of `sha256`."""
    original_info = source.original_session
    if not original_info and source.path.name == RECORDING_FILE and source.path.with_name(INFO_FILE).exists():
        with contextlib.suppress(SessionError):
            original_info = read_session_info(source.path.parent)
    if original_info:
        return original_info.origin or original_info.id
    return sha256[:ORIGIN_DIGEST_LENGTH]


def _play_in_process(
    output_directory: Path,
    info: SessionInfo,
    model: bytes,
    playback: Playback,
    observer: SessionObserver,
    stop_event: threading.Event,
) -> None:
    """Run acquisition, the decoder and the recommender in the calling thread, connected by direct calls."""
    event_handlers: list[Callable[[Event], None]] = [observer.on_event]

    def publish_event(event: Valence | Recommendation) -> None:
        published_event = bus.publish_event(event)
        if published_event:  # None if the trial already has its outcome
            dispatch_event(published_event)

    def dispatch_event(event: Event) -> None:
        for handle_event in event_handlers:
            handle_event(event)

    with contextlib.ExitStack() as cleanup:
        bus = bind_bus_with_fallback(info.settings.bus.address, info.settings.access.keys)
        cleanup.callback(bus.close)
        cleanup.enter_context(threadpool_limits(1))  # as in the decoder's process
        initial_model = ModelFile.from_bytes(model, MODEL_FILE)
        decoder = OnlineDecoder(info.settings.decoder.model, initial_model, publish_event)
        event_handlers.append(decoder.handle_event)
        if info.loop:
            from affectloop.console.workflows.closed_loop_plan import open_library  # loads the retrieval stack
            from affectloop.retrieval import Recommender

            library = open_library(info.settings)
            cleanup.callback(library.close)
            posterior_model = library.get_searcher().posterior_model
            recommender = Recommender(posterior_model, info.settings.loop, info.loop, publish_event)
            event_handlers.append(recommender.handle_event)

        record_bus_address(info, bus.address)
        observer.on_session_starting(output_directory, info)
        create_session_directory(output_directory, info, model)
        cleanup.enter_context(log_to_session(output_directory, info.id, "replay", info.is_blinded))
        store = open_session_store(output_directory, info.id, use_lock=False)  # a replay is never resumed
        cleanup.callback(save_session, store, info, observer)
        publish_traces = playback.speed < math.inf
        publisher = SessionPublisher(store, info, bus, publish_traces, dispatch_event, playback.timed_out_trials)
        cleanup.callback(publisher.close)

        for record in throttle_records(playback.records, playback.speed):
            if stop_event.is_set():
                break
            publisher.process_record(record)
            publisher.report_storage()
            observer.on_progress(bus.sample_count / playback.sample_count)

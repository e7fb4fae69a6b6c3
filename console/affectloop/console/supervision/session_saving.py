"""The last step of a session: make sure that all its data are on a disk, and report where."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from affectloop.console.observer import SessionObserver
from affectloop.core.bus.journal import parse_journal
from affectloop.core.errors import SessionError
from affectloop.core.events import Valence
from affectloop.core.session.directory import JOURNAL_FILE, RECORDING_FILE, SessionInfo
from affectloop.core.session.files import read_stored_copies
from affectloop.core.storage.merging import merge_copies
from affectloop.core.storage.progress import finish_progress
from affectloop.core.storage.saving import describe_rescue, wait_until_saved
from affectloop.core.storage.store import SessionStore, StorageStatus


def save_session(store: SessionStore, info: SessionInfo, observer: SessionObserver) -> None:
    """Save and close a session's store. Unless the session is a replay, wait for as long as no disk has room.

    Parameters
    ----------
    store
        The session's files.
    info
        The session's description.
    observer
        Receives the requests to the operator, and the directory of the saved session.

    Raises
    ------
    SessionError
        If the session directory is incomplete. The message says where the data are, or what is lost.
    """

    def describe_unsaved() -> str:
        stored_copies = read_stored_copies(Path(store.status.directory), info.id)
        files = {name: store.read(name) for name in store.file_names}
        return describe_difference(files, merge_copies(stored_copies))

    with contextlib.closing(store):
        if info.replay_of:
            status = store.save_files()
        else:
            status = wait_until_saved(store, info.id, describe_unsaved, observer.request_action)
        report_storage(status, store.file_names, observer)


def report_storage(status: StorageStatus, file_names: list[str], observer: SessionObserver) -> None:
    """Tell `observer` which directory holds the ended session, and finish its progress record.

    Parameters
    ----------
    status
        The store's final status.
    file_names
        The session's files, which the error message lists.
    observer
        Receives the directory.

    Raises
    ------
    SessionError
        If the complete session is in a rescue directory, or on no disk.
    """
    if status.complete_directory is None:
        raise SessionError(f"Cannot write to {status.directory}: {status.error}. Replay again with another --out.")
    observer.on_session_saved(status.complete_directory)
    finish_progress(Path(status.directory), status.complete_directory)
    if status.error:
        raise SessionError(describe_rescue(status, file_names))


def describe_difference(files: Mapping[str, bytes], saved_files: Mapping[str, bytes]) -> str:
    """Return, as a noun phrase, what a session's `files` hold beyond `saved_files`."""
    unsaved_signal_s = _measure_signal_duration(files) - _measure_signal_duration(saved_files)
    events = parse_journal(Path(JOURNAL_FILE), files.get(JOURNAL_FILE, b""))
    saved_event_count = saved_files.get(JOURNAL_FILE, b"").count(b"\n")
    unsaved_events = events[saved_event_count:]
    unsaved_trials = [event.trial for event in unsaved_events if isinstance(event, Valence)]
    trial_range = f" (trials {unsaved_trials[0]} to {unsaved_trials[-1]})" if unsaved_trials else ""
    other_event_count = len(unsaved_events) - len(unsaved_trials)
    unsaved_names = sorted(name for name, content in files.items() if saved_files.get(name) != content)
    return (
        f"the last {unsaved_signal_s:,.1f} s of signal, {len(unsaved_trials)} outcomes{trial_range} and "
        f"{other_event_count} other events, which belong in {', '.join(unsaved_names)}"
    )


def _measure_signal_duration(files: Mapping[str, bytes]) -> float:
    """Return the seconds of signal in the recording among `files`."""
    from affectloop.acquisition import Samples, StreamHeader, parse_session_xdf

    records, _ = parse_session_xdf(files.get(RECORDING_FILE, b""))
    signal_headers = {
        record.id: record for record in records if isinstance(record, StreamHeader) and record.role == "signal"
    }
    duration_s = 0.0
    for record in records:
        if isinstance(record, Samples) and record.stream_id in signal_headers:
            rate_hz = signal_headers[record.stream_id].rate_hz
            if rate_hz:
                duration_s += len(record.timestamps) / rate_hz
            else:
                duration_s += float(record.timestamps[-1] - record.timestamps[0])
    return duration_s

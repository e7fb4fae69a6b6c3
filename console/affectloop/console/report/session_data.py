"""Read each session's journal and quality table once, for all sections of a report."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from affectloop.console.loaders.stored_sessions import StoredSession, TrialRecord, build_trial_records
from affectloop.core.array_types import Float64Array
from affectloop.core.errors import SessionError
from affectloop.core.events import Event

_QUALITY_COLUMNS = ("time_s", "sci", "good")


@dataclass(frozen=True)
class SessionData:
    """Everything that a report shows of one session.

    Attributes
    ----------
    name
        The participant's id, or else the directory's name. Sessions that would share a name are numbered.
    events
        The journal, in order.
    trials
        The journal's events, grouped by trial.
    quality_times_s : shape (window,)
        The session time at which each quality window ends.
    sci : shape (window, channel)
        The scalp coupling index.
    good_flags : shape (window, channel)
        1.0 where the channel was good, and 0.0 where it was bad.
    """

    name: str
    stored_session: StoredSession
    events: list[Event]
    trials: list[TrialRecord]
    quality_times_s: Float64Array
    sci: Float64Array
    good_flags: Float64Array

    def get_events[EventT: Event](self, event_type: type[EventT]) -> list[EventT]:
        """Return the events of `event_type`, in the journal's order."""
        return [event for event in self.events if isinstance(event, event_type)]


def read_session_data(stored_sessions: Sequence[StoredSession]) -> list[SessionData]:
    """Read the journal and the quality table of each of `stored_sessions`.

    Raises
    ------
    SessionError
        If one of those files cannot be read.
    """
    names = _build_session_names(stored_sessions)
    sessions = []
    for name, stored_session in zip(names, stored_sessions, strict=True):
        events = stored_session.read_events()
        trials = build_trial_records(events)
        quality_times_s, sci, good_flags = _read_quality_table(stored_session)
        sessions.append(SessionData(name, stored_session, events, trials, quality_times_s, sci, good_flags))
    return sessions


def group_trials_by_participant(sessions: Iterable[SessionData]) -> dict[str, list[TrialRecord]]:
    """Return each participant's trials from all `sessions`, by the id as their first session spells it.

    A session without a participant id counts as a separate participant, under the session's name.
    """
    display_names: dict[str, str] = {}  # by participant key
    trials_by_participant: dict[str, list[TrialRecord]] = defaultdict(list)
    for session in sessions:
        participant_key = session.stored_session.participant_key
        if participant_key not in display_names:
            display_names[participant_key] = session.stored_session.info.participant or session.name
        display_name = display_names[participant_key]
        trials_by_participant[display_name].extend(session.trials)
    return trials_by_participant


def _build_session_names(stored_sessions: Sequence[StoredSession]) -> list[str]:
    """Name each session after its participant or directory, and number repeated names, as in "P1 (2)"."""
    base_names = [session.info.participant or session.directory.name for session in stored_sessions]
    names = []
    for index, base_name in enumerate(base_names):
        if base_names.count(base_name) == 1:
            names.append(base_name)
        else:
            occurrence_number = base_names[: index + 1].count(base_name)
            names.append(f"{base_name} ({occurrence_number})")
    return names


def _read_quality_table(stored_session: StoredSession) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Return `quality_times_s`, `sci` and `good_flags` from the complete windows in quality.csv, if it exists."""
    path = stored_session.directory / "quality.csv"
    rows = []
    try:
        text = path.read_text("utf-8") if path.exists() else ""
        complete_lines = text.split("\n")[:-1]  # a crash may have truncated the last line
        for row in csv.DictReader(complete_lines):
            rows.append([float(row[column]) for column in _QUALITY_COLUMNS])
    except (OSError, ValueError, TypeError, KeyError, csv.Error) as error:
        raise SessionError(f"{path} is damaged ({error}). Restore it from a copy, or replay the session.") from error
    channel_count = stored_session.info.channels
    window_count = len(rows) // channel_count
    table = np.reshape(rows[: window_count * channel_count], (-1, channel_count, len(_QUALITY_COLUMNS)))
    times_s, sci, good_flags = np.moveaxis(table, -1, 0)
    return times_s[:, 0], sci, good_flags

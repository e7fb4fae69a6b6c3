"""Load stored sessions for reports and exports: select those to include, and group their events by trial."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from affectloop.core.bus.journal import read_journal
from affectloop.core.errors import SessionError
from affectloop.core.events import Arousal, Epoch, Event, Label, Session, Trial, Valence, Viewing
from affectloop.core.participant_id import normalize_participant_id
from affectloop.core.session.directory import JOURNAL_FILE, SessionInfo, list_session_directories, read_session_info

UNFINISHED_REASON = "unfinished"


@dataclass(frozen=True)
class StoredSession:
    """A session directory with its parsed session.json."""

    directory: Path
    info: SessionInfo

    @property
    def participant_key(self) -> str:
        """A key that the sessions of one participant share. A session without a participant id has its own key."""
        return normalize_participant_id(self.info.participant) if self.info.participant else f"/{self.info.id}"

    @property
    def is_blinded(self) -> bool:
        """Whether the closed loop's policy must still be withheld."""
        return self.info.is_blinded

    @property
    def policy(self) -> str | None:
        """The closed loop's policy, "blinded" while it is withheld, or None if the session had no closed loop."""
        if not self.info.loop:
            return None
        return "blinded" if self.is_blinded else self.info.settings.loop.policy

    def read_events(self) -> list[Event]:
        """Read the journal's events. A session that crashed before it created its journal has none."""
        journal_path = self.directory / JOURNAL_FILE
        if self.info.state == "running" and not journal_path.exists():
            return []
        return list(read_journal(journal_path))


class SessionSelection(NamedTuple):
    """The selected sessions in order of their start times, and a note on each excluded session."""

    sessions: list[StoredSession]
    exclusion_notes: list[str]


def select_sessions(paths: Sequence[Path]) -> SessionSelection:
    """Select the sessions to report or export from `paths`, which are sessions or directories that contain them.

    Simulated sessions are excluded if there is a real one. Of the sessions with the same recording, one is selected.

    Raises
    ------
    SessionError
        If `paths` is empty, or a session is unreadable.
    """
    sessions = [StoredSession(directory, read_session_info(directory)) for directory in list_session_directories(paths)]
    if not sessions:
        raise SessionError("No session was given. Name a session directory, or a directory that contains sessions.")
    has_real_session = not all(session.info.simulated for session in sessions)
    sessions_by_origin: dict[str, StoredSession] = {}
    exclusion_notes = []
    for session in sorted(sessions, key=_compute_precedence_key):
        name = session.directory.name
        origin = session.info.origin or session.info.id
        if session.info.simulated and has_real_session:
            exclusion_notes.append(f"{name} is left out: it is simulated, and others are real.")
        elif origin in sessions_by_origin:
            preferred_name = sessions_by_origin[origin].directory.name
            exclusion_notes.append(f"{name} is left out: it has the same recording as {preferred_name}.")
        else:
            sessions_by_origin[origin] = session
    selected_sessions = sorted(
        sessions_by_origin.values(), key=lambda session: (session.info.started, session.directory)
    )
    return SessionSelection(selected_sessions, exclusion_notes)


def _compute_precedence_key(session: StoredSession) -> tuple[bool, bool, bool, str]:
    """Return a key that sorts the preferred session first.

    The original precedes its replays, since only it has the operator's notes and the live timing.
    """
    return (
        session.info.replay_of is not None,
        session.info.state != "ended",
        session.info.reanalysis,
        session.info.started,
    )


@dataclass
class TrialRecord:
    """The events of one trial.

    Attributes
    ----------
    start_event
        The event that started the trial.
    warm_up_number
        The number of warm-ups that had begun by the trial's onset.
    epoch, outcome, viewing
        The events from acquisition, the decoder and the presenter. Each is None if it never came.
    """

    start_event: Trial
    warm_up_number: int
    epoch: Epoch | None = None
    outcome: Valence | None = None
    viewing: Viewing | None = None

    @property
    def number(self) -> int:
        """The trial's number in its session."""
        return self.start_event.trial

    @property
    def image(self) -> str | None:
        """The name of the image, if it is known."""
        return (self.epoch or self.start_event).image

    @property
    def label(self) -> Label | None:
        """The label from the trial's marker, else the one from the presenter, such as a self-rating."""
        marker_label = (self.epoch or self.start_event).label
        viewing_label = self.viewing.label if self.viewing else None
        return marker_label or viewing_label

    @property
    def arousal(self) -> Arousal | None:
        """The image's arousal, if it is known."""
        return (self.epoch or self.start_event).arousal

    @property
    def p_positive(self) -> float | None:
        """The decoder's probability of positive valence, or None if it gave none."""
        return self.outcome.p_positive if self.outcome else None

    @property
    def is_usable(self) -> bool:
        """Whether the trial's epoch was accepted, even if the decoder then rejected the trial."""
        return self.epoch is not None and self.epoch.status == "ok"

    @property
    def rejection_reason(self) -> str | None:
        """Why the trial has no probability, or None if it has one."""
        if self.outcome:
            return self.outcome.reason
        if self.epoch and self.epoch.reason:
            return self.epoch.reason
        return UNFINISHED_REASON


def build_trial_records(events: Iterable[Event]) -> list[TrialRecord]:
    """Group a session's `events` by trial, in the order in which the trials started."""
    records: dict[int, TrialRecord] = {}
    warm_up_count = 0
    for event in events:
        if isinstance(event, Session) and event.state == "warming_up":
            warm_up_count += 1
        elif isinstance(event, Trial):
            records[event.trial] = TrialRecord(event, warm_up_count)
        elif isinstance(event, Epoch) and event.trial in records:
            record = records[event.trial]
            record.epoch = event
            # A duplicate marker may have started the trial, and the original marker corrected the onset afterwards.
            record.start_event = replace(record.start_event, onset_s=event.onset_s)
        elif isinstance(event, Valence) and event.trial in records:
            records[event.trial].outcome = event
        elif isinstance(event, Viewing) and event.trial in records:
            records[event.trial].viewing = event
    return list(records.values())

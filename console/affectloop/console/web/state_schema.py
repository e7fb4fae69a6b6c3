"""The JSON that `/api/state` returns and the page's JavaScript reads, with one struct per panel."""

from typing import Literal

import msgspec

from affectloop.console.web.optode_layout import OptodeLayout
from affectloop.core import events

type SessionPhase = Literal["waiting", "fitting", "running", "finished"]
type DisplayedPolicy = events.Policy | Literal["blinded"]


class HeaderPanel(msgspec.Struct, kw_only=True):
    """The session's identity. `policy` is None without a closed loop."""

    session_id: str
    participant: str | None
    is_simulated: bool
    is_replay: bool
    stream_name: str
    policy: DisplayedPolicy | None


class TraceSample(msgspec.Struct, kw_only=True):
    """One sample of the traces: HbO and HbR in µM by channel, None where a channel has no valid signal."""

    time_s: float
    hbo: list[float | None]
    hbr: list[float | None]


class SignalPanel(msgspec.Struct, kw_only=True):
    """The recent signal.

    Attributes
    ----------
    time_s
        The session time of the latest sample.
    outage_s
        The time since the latest sample arrived, or None while the signal has not timed out.
    quality
        The latest quality report, or None before the first and during an outage.
    traces
        The downsampled signal, oldest first.
    """

    time_s: float
    outage_s: float | None
    quality: events.Quality | None
    traces: list[TraceSample]


class CapPanel(msgspec.Struct, kw_only=True):
    """The optode layout. Each item of `optodes_to_reseat` is one optode, or two of which either may be at fault."""

    layout: OptodeLayout
    optodes_to_reseat: list[list[str]]


class TrialRow(msgspec.Struct, kw_only=True):
    """One trial that has begun.

    Attributes
    ----------
    is_showing
        Whether its image is still on the participant's screen.
    p_positive, rejection_reason
        Its outcome. Both are None until that arrives.
    running_accuracy
        The balanced accuracy of all labelled trials, as of when this one had both a label and a probability.
    """

    trial: int
    onset_s: float | None
    image: str | None
    label: events.Label | None
    role: events.Role | None
    is_showing: bool = True
    p_positive: float | None = None
    rejection_reason: events.Reason | None = None
    running_accuracy: events.Reliability | None = None


class TrialsPanel(msgspec.Struct, kw_only=True):
    """The trials so far. `last_planned_trial` is None until a presenter has sent its order."""

    rows: list[TrialRow]
    last_planned_trial: int | None


class GazePoint(msgspec.Struct, kw_only=True):
    """A gaze position, as fractions of the image's width and height from its top left corner."""

    x: float
    y: float


class NextTrialPanel(msgspec.Struct, kw_only=True):
    """The next trial. `image` is None until it is chosen, and `valence` is a recommendation's estimate."""

    trial: int
    image: str | None
    explanation: str
    valence: float | None = None


class ControlsPanel(msgspec.Struct, kw_only=True):
    """The presenter's state, which enables the operator's buttons.

    Attributes
    ----------
    hold_reason
        Why the presenter is holding. None if it is not, or if it only waits for the participant.
    is_waiting_for_participant
        Whether the presenter waits for the participant's key.
    accepts_commands
        Whether a presenter is connected to a live session that has not ended.
    """

    hold_reason: events.HoldReason | None
    is_waiting_for_participant: bool
    accepts_commands: bool


class ProcessHealthRow(msgspec.Struct, kw_only=True):
    """One process in the list of processes."""

    name: str
    is_healthy: bool
    status_text: str


class AlarmEntry(msgspec.Struct, kw_only=True):
    """An alarm. `time_s` is the session time of the latest sample when it arrived."""

    seq: int
    time_s: float
    message: str
    is_acknowledged: bool = False


class NoteEntry(msgspec.Struct, kw_only=True):
    """An operator's note. `time_s` is None if it was written before the first sample."""

    time_s: float | None
    text: str


class LogPanel(msgspec.Struct, kw_only=True):
    """The latest alarms and all notes, each oldest first."""

    alarms: list[AlarmEntry]
    notes: list[NoteEntry]


class EmptySnapshot(msgspec.Struct, kw_only=True):
    """The state of a console without a session."""

    phase: Literal["empty"] = "empty"
    is_blurred: bool


class SessionSnapshot(msgspec.Struct, kw_only=True):
    """The state of a console with a session. `gaze_points` are those of the latest trial, oldest first."""

    phase: SessionPhase
    is_blurred: bool
    header: HeaderPanel
    signal: SignalPanel
    cap: CapPanel
    trials: TrialsPanel
    gaze_points: list[GazePoint]
    next_trial: NextTrialPanel | None
    controls: ControlsPanel
    health: list[ProcessHealthRow]
    log: LogPanel

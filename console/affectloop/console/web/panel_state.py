"""The state behind each panel of the page: it is updated from events and builds that panel's struct.

Nothing here is thread-safe. `DashboardState` holds its lock around every call.
"""

import time
from collections import deque
from collections.abc import Mapping, Sequence

from affectloop.console.observer import WorkerHealth
from affectloop.console.web import state_schema
from affectloop.console.web.optode_layout import build_optode_layout, find_optodes_to_reseat
from affectloop.core import events
from affectloop.core.clock import SIGNAL_SILENCE_TIMEOUT_S
from affectloop.core.montage import Montage
from affectloop.core.online_accuracy import compute_reliability
from affectloop.core.session.directory import SessionInfo

_TRACE_DURATION_S = 120.0
_TRACE_INTERVAL_S = 0.5
_MAX_TRACE_CHANNELS = 48
_MAX_GAZE_POINTS = 25
_MAX_ALARMS = 50
_EXPLANATION_BY_ROLE = {
    "chosen": "To be chosen when this trial is decoded.",
    "calibration": "Calibration: drawn at random, for the decoder to learn from.",
    "probe": "A probe: drawn at random, to keep the decoder's score fair.",
    None: "Next in the planned order.",
}
_BLINDED_EXPLANATION = "Hidden until the plan is complete."
_UNSUPERVISED_PROCESSES = dict.fromkeys(("acquisition", "decoder"), WorkerHealth(is_running=True, restart_count=0))


class HeaderState:
    """The session's progress and policy."""

    def __init__(self) -> None:
        self.has_started = False
        self.has_ended = False
        self._is_simulated = False
        self._policy: state_schema.DisplayedPolicy | None = None

    def handle_session(self, event: events.Session) -> None:
        """Record a change of the session's state."""
        self.has_started = True
        self.has_ended = event.state == "ended"
        self._is_simulated |= event.simulated  # `SessionInfo` is written before a live stream is found
        if event.loop:
            self._policy = event.loop.policy or "blinded"

    def handle_unblinding(self, event: events.Unblinding) -> None:
        """Reveal the policy of a blinded session."""
        self._policy = event.policy

    def build_panel(self, info: SessionInfo) -> state_schema.HeaderPanel:
        """Build the header of the session that `info` describes."""
        return state_schema.HeaderPanel(
            session_id=info.id,
            participant=info.participant,
            is_simulated=info.simulated or self._is_simulated,
            is_replay=bool(info.replay_of),
            stream_name=info.settings.source.stream,
            policy=self._policy,
        )


class SignalState:
    """The downsampled traces, the latest quality report, and when the latest sample arrived."""

    def __init__(self) -> None:
        self.time_s = 0.0
        self._arrival_time: float | None = None
        self._quality: events.Quality | None = None
        self._traces: deque[state_schema.TraceSample] = deque(maxlen=int(_TRACE_DURATION_S / _TRACE_INTERVAL_S))

    def handle_signal(self, event: events.Signal) -> None:
        """Append the first sample of each `_TRACE_INTERVAL_S` to the traces."""
        self._arrival_time = time.monotonic()
        self.time_s = event.time_s[-1]
        traces = self._traces
        for time_s, hbo, hbr in zip(event.time_s, event.hbo, event.hbr, strict=True):
            if traces and time_s < traces[-1].time_s:  # the signal's clock jumped back
                traces.clear()
            if not traces or time_s // _TRACE_INTERVAL_S > traces[-1].time_s // _TRACE_INTERVAL_S:
                sample = state_schema.TraceSample(time_s=round(time_s, 2), hbo=_round_row(hbo), hbr=_round_row(hbr))
                traces.append(sample)

    def handle_quality(self, event: events.Quality) -> None:
        """Keep the latest quality report."""
        self._quality = event

    def compute_sample_age_s(self) -> float | None:
        """Return the seconds since the latest sample arrived, or None before the first."""
        if self._arrival_time is None:
            return None
        return time.monotonic() - self._arrival_time

    def build_panel(self, sample_age_s: float | None) -> state_schema.SignalPanel:
        """Build the panel. If `sample_age_s` exceeds the timeout, it has an outage in place of the stale quality."""
        has_timed_out = _has_timed_out(sample_age_s)
        return state_schema.SignalPanel(
            time_s=self.time_s,
            outage_s=sample_age_s if has_timed_out else None,
            quality=None if has_timed_out else self._quality,
            traces=list(self._traces),
        )


def _round_row(row_um: Sequence[float | None]) -> list[float | None]:
    """Round the first `_MAX_TRACE_CHANNELS` values of a sample to 1 nM, which shortens the JSON."""
    return [None if value is None else round(value, 3) for value in row_um[:_MAX_TRACE_CHANNELS]]


def _has_timed_out(sample_age_s: float | None) -> bool:
    return sample_age_s is not None and sample_age_s > SIGNAL_SILENCE_TIMEOUT_S


def build_cap_panel(montage: Montage, quality: events.Quality | None) -> state_schema.CapPanel:
    """Build the layout of `montage`, with the optodes that explain the bad channels in `quality`."""
    layout = build_optode_layout(montage)
    optodes_to_reseat = find_optodes_to_reseat(layout, quality.good) if quality else []
    return state_schema.CapPanel(layout=layout, optodes_to_reseat=optodes_to_reseat)


class TrialsState:
    """The trials that have begun, the presenter's order, and the latest recommendation."""

    def __init__(self) -> None:
        self.rows: dict[int, state_schema.TrialRow] = {}  # by trial number
        self._order: events.Order | None = None
        self._recommendation: events.Recommendation | None = None

    @property
    def latest_trial(self) -> int:
        """The highest trial number that has begun, or 0."""
        return max(self.rows, default=0)

    def handle_order(self, event: events.Order) -> None:
        """Keep the presenter's latest order."""
        self._order = event

    def handle_recommendation(self, event: events.Recommendation) -> None:
        """Keep the latest recommendation."""
        self._recommendation = event

    def handle_trial(self, event: events.Trial) -> None:
        """Add a row for a trial that has begun."""
        slot = self._get_slot(event.trial)
        self.rows[event.trial] = state_schema.TrialRow(
            trial=event.trial,
            onset_s=event.onset_s,
            image=event.image,
            label=event.label,
            role=slot.role if slot else None,
        )

    def handle_valence(self, event: events.Valence, is_presenter_connected: bool) -> None:
        """Record the outcome of a trial that is in `rows`."""
        row = self.rows[event.trial]
        row.p_positive = event.p_positive
        row.rejection_reason = event.reason
        row.label = event.label or row.label
        if not is_presenter_connected:  # another stimulus program does not report an image's offset
            row.is_showing = False
        self._update_running_accuracy(row)

    def handle_viewing(self, event: events.Viewing) -> None:
        """Record the offset of a trial's image, and the label from its rating."""
        row = self.rows.get(event.trial)
        if row is None:
            return
        row.is_showing = False
        row.label = event.label or row.label
        self._update_running_accuracy(row)

    def build_panel(self) -> state_schema.TrialsPanel:
        """Build the list of trials."""
        last_planned_trial = self._order.last_trial if self._order else None
        return state_schema.TrialsPanel(rows=list(self.rows.values()), last_planned_trial=last_planned_trial)

    def build_next_trial_panel(self) -> state_schema.NextTrialPanel | None:
        """Describe the next trial, or return None if the order has none."""
        first_trial = self._order.start_at if self._order else 1
        trial = max(self.latest_trial + 1, first_trial)
        slot = self._get_slot(trial)
        if slot is None:
            return None
        recommendation = self._recommendation
        if recommendation and recommendation.trial == trial:
            return state_schema.NextTrialPanel(
                trial=trial,
                image=recommendation.image,
                explanation=recommendation.reason or _BLINDED_EXPLANATION,
                valence=recommendation.valence,
            )
        image = None if slot.role == "chosen" else slot.image
        return state_schema.NextTrialPanel(trial=trial, image=image, explanation=_EXPLANATION_BY_ROLE[slot.role])

    def _get_slot(self, trial: int) -> events.PlannedTrial | None:
        return self._order.get_slot(trial) if self._order else None

    def _update_running_accuracy(self, updated_row: state_schema.TrialRow) -> None:
        """Score all trials so far into `updated_row`, if that has both a label and a probability."""
        if not updated_row.label or updated_row.p_positive is None:
            return
        predictions = [
            (row.label == "positive", row.p_positive)
            for row in self.rows.values()
            if row.label and row.p_positive is not None
        ]
        updated_row.running_accuracy = compute_reliability(predictions)


class GazeState:
    """The latest gaze positions."""

    def __init__(self) -> None:
        self._glances: deque[events.Glance] = deque(maxlen=_MAX_GAZE_POINTS)

    def handle_glance(self, event: events.Glance) -> None:
        """Append a gaze position."""
        self._glances.append(event)

    def build_points(self, trial: int) -> list[state_schema.GazePoint]:
        """Return the positions on the image of `trial`, oldest first."""
        return [state_schema.GazePoint(x=glance.x, y=glance.y) for glance in self._glances if glance.trial == trial]


class PresenterConnectionState:
    """Whether the presenter is connected, and why it is holding."""

    def __init__(self) -> None:
        self.is_connected = False
        self._has_sent_order = False
        self._hold_reason: events.HoldReason | None = None

    def handle_order(self) -> None:
        """Record that a presenter has joined."""
        self.is_connected = True
        self._has_sent_order = True

    def handle_hold(self, event: events.Hold) -> None:
        """Record the start or the end of a hold."""
        self.is_connected = True
        self._hold_reason = event.reason

    def handle_viewing(self) -> None:
        """Record that the presenter is connected. After a connection reset it sends no new order."""
        self.is_connected = True

    def handle_disconnection(self) -> None:
        """Record that the presenter has disconnected, which ends its hold."""
        self.is_connected = False
        self._hold_reason = None

    def build_controls_panel(self, is_replay: bool, has_ended: bool) -> state_schema.ControlsPanel:
        """Build the state of the operator's buttons."""
        is_participant_hold = self._hold_reason == "participant"
        return state_schema.ControlsPanel(
            hold_reason=None if is_participant_hold else self._hold_reason,
            is_waiting_for_participant=is_participant_hold and not has_ended,
            accepts_commands=self.is_connected and not is_replay and not has_ended,
        )

    def build_health_row(self, has_ended: bool) -> state_schema.ProcessHealthRow:
        """Build the presenter's row in the list of processes. Only a lost presenter is unhealthy."""
        is_healthy = True
        if has_ended:
            status_text = "ended"
        elif self.is_connected:
            status_text = "connected"
        elif self._has_sent_order:
            status_text = "gone"
            is_healthy = False
        else:
            status_text = "not connected"
        return state_schema.ProcessHealthRow(name="presenter", is_healthy=is_healthy, status_text=status_text)


class WorkerHealthState:
    """The latest latency of the decoder and of retrieval."""

    def __init__(self) -> None:
        self._latency_ms: dict[str, float] = {}  # by process name
        self._valence_arrival_time = 0.0

    def handle_valence(self, event: events.Valence) -> None:
        """Record the decoder's latency."""
        self._valence_arrival_time = time.monotonic()
        self._latency_ms["decoder"] = event.latency_ms

    def handle_recommendation(self) -> None:
        """Record the time since the latest outcome arrived as retrieval's latency."""
        self._latency_ms["retrieval"] = 1000 * (time.monotonic() - self._valence_arrival_time)

    def build_rows(
        self, processes: Mapping[str, WorkerHealth], sample_age_s: float | None, has_ended: bool
    ) -> list[state_schema.ProcessHealthRow]:
        """Build a row for each worker process.

        Parameters
        ----------
        processes
            The supervisor's latest report by process name. Empty if the session has no worker processes.
        sample_age_s
            The time since the latest sample arrived, or None before the first.
        has_ended
            Whether the session has ended, after which every process counts as healthy.
        """
        rows = []
        for name, process in (processes or _UNSUPERVISED_PROCESSES).items():
            if has_ended:
                is_healthy = True
                status_text = "ended"
            elif process.is_running:
                is_healthy = name != "acquisition" or not _has_timed_out(sample_age_s)
                status_text = self._describe_running_process(name, sample_age_s)
            else:
                is_healthy = False
                status_text = "down"
            if process.restart_count:
                status_text += f", restarted {process.restart_count}×"
            rows.append(state_schema.ProcessHealthRow(name=name, is_healthy=is_healthy, status_text=status_text))
        return rows

    def _describe_running_process(self, name: str, sample_age_s: float | None) -> str:
        if name == "acquisition":
            return "no signal yet" if sample_age_s is None else f"last sample {1000 * sample_age_s:,.0f} ms ago"
        if name in self._latency_ms:
            return f"{self._latency_ms[name]:.0f} ms"
        return "ready"


class LogState:
    """The latest alarms, which of them the operator has acknowledged, and the operator's notes."""

    def __init__(self) -> None:
        self._alarms: deque[state_schema.AlarmEntry] = deque(maxlen=_MAX_ALARMS)
        self._notes: list[state_schema.NoteEntry] = []
        self._acknowledged_seq = 0

    def handle_alarm(self, event: events.Alarm, time_s: float) -> None:
        """Append an alarm that arrived at the session time `time_s`."""
        is_acknowledged = event.seq <= self._acknowledged_seq
        entry = state_schema.AlarmEntry(
            seq=event.seq, time_s=time_s, message=event.message, is_acknowledged=is_acknowledged
        )
        self._alarms.append(entry)

    def handle_command(self, event: events.Command) -> None:
        """Append the command if it is a note."""
        if event.action == "note":
            self._notes.append(state_schema.NoteEntry(time_s=event.time_s, text=event.text))

    def acknowledge_alarms(self, seq: int) -> None:
        """Mark every alarm up to the sequence number `seq` as acknowledged."""
        self._acknowledged_seq = max(seq, self._acknowledged_seq)
        for alarm in self._alarms:
            alarm.is_acknowledged = alarm.seq <= self._acknowledged_seq

    def compute_next_seq(self) -> int:
        """Return a sequence number above those of all stored and all acknowledged alarms."""
        latest_seq = max((alarm.seq for alarm in self._alarms), default=0)
        return max(latest_seq, self._acknowledged_seq) + 1

    def build_panel(self) -> state_schema.LogPanel:
        """Build the list of alarms and notes."""
        return state_schema.LogPanel(alarms=list(self._alarms), notes=list(self._notes))

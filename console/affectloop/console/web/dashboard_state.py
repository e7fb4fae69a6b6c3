"""Keep the state that the console displays, between the bus and the page.

The state is on the server and not in the browser, so that all tabs show the same, also after a reload.
"""

import threading

import msgspec

from affectloop.console.observer import WorkerHealth
from affectloop.console.web import panel_state, state_schema
from affectloop.core import events
from affectloop.core.session.directory import SessionInfo


class DashboardState:
    """Route a session's events to the state of each panel, and encode all panels as one snapshot.

    Any thread may call it: one lock guards all panel state.

    Attributes
    ----------
    is_blurred
        Whether the page blurs images.
    session_info
        The session, or None if the console has none.
    processes
        The supervisor's latest report, by process name.
    """

    def __init__(self, is_blurred: bool) -> None:
        self.is_blurred = is_blurred
        self.session_info: SessionInfo | None = None
        self.processes: dict[str, WorkerHealth] = {}
        self._lock = threading.Lock()
        self._header = panel_state.HeaderState()
        self._signal = panel_state.SignalState()
        self._trials = panel_state.TrialsState()
        self._gaze = panel_state.GazeState()
        self._presenter = panel_state.PresenterConnectionState()
        self._workers = panel_state.WorkerHealthState()
        self._log = panel_state.LogState()

    @property
    def has_ended(self) -> bool:
        """Whether the session has ended."""
        return self._header.has_ended

    def acknowledge_alarms(self, seq: int) -> None:
        """Mark every alarm up to the sequence number `seq` as acknowledged."""
        with self._lock:
            self._log.acknowledge_alarms(seq)

    def add_alarm(self, message: str) -> None:
        """Show `message` as a storage alarm, without the bus, which has closed by then."""
        with self._lock:
            alarm = events.Alarm(seq=self._log.compute_next_seq(), code="recording", message=message)
            self._log.handle_alarm(alarm, self._signal.time_s)

    def handle_event(self, event: events.Event) -> None:
        """Update the panels that depend on `event`."""
        with self._lock:
            match event:
                case events.Signal():
                    self._signal.handle_signal(event)
                case events.Quality():
                    self._signal.handle_quality(event)
                case events.Glance():
                    self._gaze.handle_glance(event)
                case events.Session():
                    self._header.handle_session(event)
                case events.Unblinding():
                    self._header.handle_unblinding(event)
                case events.Alarm():
                    self._log.handle_alarm(event, self._signal.time_s)
                    if event.cause == "presenter_lost":
                        self._presenter.handle_disconnection()
                case events.Command():
                    self._log.handle_command(event)
                case events.Hold():
                    self._presenter.handle_hold(event)
                case events.Order():
                    self._presenter.handle_order()
                    self._trials.handle_order(event)
                case events.Trial():
                    self._trials.handle_trial(event)
                case events.Valence() if event.trial in self._trials.rows:
                    self._workers.handle_valence(event)
                    self._trials.handle_valence(event, self._presenter.is_connected)
                case events.Viewing():
                    self._presenter.handle_viewing()
                    self._trials.handle_viewing(event)
                case events.Recommendation():
                    self._workers.handle_recommendation()
                    self._trials.handle_recommendation(event)

    def get_image_name(self, trial: int) -> str | None:
        """Return the image name of `trial` if that has begun or is the next trial, and None otherwise."""
        with self._lock:
            if trial in self._trials.rows:
                return self._trials.rows[trial].image
            next_trial = self._build_next_trial_panel()
        if next_trial and next_trial.trial == trial:
            return next_trial.image
        return None

    def encode_snapshot(self) -> bytes:
        """Encode the state of all panels as JSON, in the form that `state_schema` defines."""
        with self._lock:  # held while encoding, because the snapshot shares mutable rows with the panel state
            if self.session_info is None:
                return msgspec.json.encode(state_schema.EmptySnapshot(is_blurred=self.is_blurred))
            return msgspec.json.encode(self._build_snapshot(self.session_info))

    def _build_snapshot(self, info: SessionInfo) -> state_schema.SessionSnapshot:
        has_ended = self._header.has_ended
        sample_age_s = None if has_ended else self._signal.compute_sample_age_s()
        header = self._header.build_panel(info)
        signal = self._signal.build_panel(sample_age_s)
        health = self._workers.build_rows(self.processes, sample_age_s, has_ended)
        health.append(self._presenter.build_health_row(has_ended))
        return state_schema.SessionSnapshot(
            phase=self._get_phase(),
            is_blurred=self.is_blurred,
            header=header,
            signal=signal,
            cap=panel_state.build_cap_panel(info.montage, signal.quality),
            trials=self._trials.build_panel(),
            gaze_points=self._gaze.build_points(self._trials.latest_trial),
            next_trial=self._build_next_trial_panel(),
            controls=self._presenter.build_controls_panel(header.is_replay, has_ended),
            health=health,
            log=self._log.build_panel(),
        )

    def _get_phase(self) -> state_schema.SessionPhase:
        if self._header.has_ended:
            return "finished"
        if self._trials.rows:
            return "running"
        if self._header.has_started:
            return "fitting"
        return "waiting"

    def _build_next_trial_panel(self) -> state_schema.NextTrialPanel | None:
        if self._header.has_ended:
            return None
        return self._trials.build_next_trial_panel()

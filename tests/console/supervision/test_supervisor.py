"""The supervisor's handling of a worker process that hangs."""

import contextlib
import math
import threading
from types import SimpleNamespace

import psutil
import pytest

from affectloop.console.demo.session import DemoOptions, run_demo
from affectloop.console.observer import SessionObserver
from affectloop.console.supervision import supervisor
from affectloop.console.supervision.channel import AcquisitionJob
from affectloop.console.supervision.session_backup import SessionBackup
from affectloop.core.config.settings import load_settings
from affectloop.core.events import Alarm, Epoch, Order, PlannedTrial, Recommendation, Valence
from affectloop.core.session.directory import create_session_info, read_session_info
from tests.support import synthetic_signals
from tests.support.cli_runner import find_worker_process, has_exited
from tests.support.paths import STORED_DIRECTORY

TRIAL_COUNT = 6
SHORT_TIMEOUT_S = 0.5

CHOSEN_SLOT = PlannedTrial(image="a.png", label=None, arousal=None, block=1, role="chosen")
ORDER = Order(paradigm="iaps", seed=0, first_trial=1, start_at=1, slots=[CHOSEN_SLOT, CHOSEN_SLOT])
EPOCH = Epoch(trial=1, onset_s=35.0)
OUTCOME = Valence(trial=1, onset_s=35.0, model="adaptive")
RECOMMENDATION = Recommendation(trial=2, image="b.png")
DECODER_ALARM = Alarm(code="no_decoder", message="The decoder has timed out.")
# The decoder takes longer than its timeout for the whole backlog, but never for one trial.
BACKLOG_EPOCHS = [Epoch(trial=trial, onset_s=35.0) for trial in range(1, 251)]
BACKLOG_OUTCOMES = [
    event for epoch in BACKLOG_EPOCHS for event in (Valence(trial=epoch.trial, onset_s=35.0, model="adaptive"), None)
]


class WorkerSuspender(SessionObserver):
    """Suspend one worker at the first event, and shorten the supervisor's timeouts until it is restarted.

    The replacement process has the normal timeouts, so a slow start does not get it killed.
    """

    def __init__(self, worker_name, timeout_names, monkeypatch):
        self.suspended_process = None
        self.restart_count = 0
        self.outcomes = []
        self._worker_name = worker_name
        self._timeout_names = timeout_names
        self._monkeypatch = monkeypatch

    def on_event(self, event):
        if event.topic == "valence":
            self.outcomes.append(event)
        if self.suspended_process is None:
            process = find_worker_process(psutil.Process(), self._worker_name)
            process.suspend()
            self.suspended_process = process
            for timeout_name in self._timeout_names:
                self._monkeypatch.setattr(supervisor, timeout_name, SHORT_TIMEOUT_S)

    def on_health(self, health_by_worker):
        self.restart_count = health_by_worker[self._worker_name].restart_count
        if self.restart_count:
            self._monkeypatch.undo()


@pytest.mark.parametrize(
    ("worker_name", "timeout_names"),
    [
        ("acquisition", ["_HEARTBEAT_TIMEOUT_S"]),
        ("decoder", ["_OUTCOME_TIMEOUT_S"]),
        ("retrieval", ["_RECOMMENDATION_TIMEOUT_S", "_RETRIEVAL_STARTUP_TIMEOUT_S"]),
    ],
    ids=["acquisition", "decoder", "retrieval"],
)
def test_hung_worker_is_killed_and_restarted(tmp_path, config, monkeypatch, worker_name, timeout_names):
    """The demo's participant gets recommendations through the observer's thread, so it cannot finish early."""
    observer = WorkerSuspender(worker_name, timeout_names, monkeypatch)
    directory = tmp_path / "session"
    run_demo(load_settings(config), DemoOptions(trial_count=TRIAL_COUNT, speed=math.inf), directory, observer)
    assert f"Killing the {worker_name} process" in (directory / "supervisor.log").read_text("utf-8")
    assert has_exited(observer.suspended_process)
    assert observer.restart_count >= 1
    assert [outcome.trial for outcome in observer.outcomes] == list(range(1, TRIAL_COUNT + 1))


class FakeWorker:
    """A worker process that started long ago, and only records whether it was killed."""

    exit_status = None
    restart_count = 0
    start_time = -math.inf
    uptime_s = math.inf

    def __init__(self, job, killed_names):
        self.name = job.__struct_config__.tag
        self._killed_names = killed_names

    def kill_process(self):
        self._killed_names.add(self.name)

    def close(self):
        pass


class ScriptedSubscription:
    """Deliver `events`, and then nothing until two minutes have passed on a simulated clock."""

    caught_up = True

    def __init__(self, events):
        self.now_s = 0.0
        self._events = iter(events)

    @property
    def finished(self):
        return self.now_s > 120

    def receive(self, timeout_s):
        self.now_s += timeout_s
        return next(self._events, None)


@pytest.mark.parametrize(
    ("events", "expected_killed_names"),
    [
        pytest.param([ORDER, EPOCH], {"decoder"}, id="no_outcome"),
        pytest.param([ORDER, EPOCH, OUTCOME], {"retrieval"}, id="no_recommendation"),
        pytest.param([ORDER, EPOCH, DECODER_ALARM, OUTCOME, RECOMMENDATION], {"decoder"}, id="decoder_alarm"),
        pytest.param([ORDER, EPOCH, OUTCOME, RECOMMENDATION], set(), id="no_fault"),
        pytest.param([*BACKLOG_EPOCHS, *BACKLOG_OUTCOMES], set(), id="backlog"),
    ],
)
def test_only_worker_with_overdue_result_is_killed(tmp_path, config, monkeypatch, events, expected_killed_names):
    killed_names = set()
    subscription = ScriptedSubscription(events)
    monkeypatch.setattr(supervisor, "subscribe", lambda *topics, **options: contextlib.nullcontext(subscription))
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: subscription.now_s))
    monkeypatch.setattr(supervisor, "WorkerProcess", lambda job: FakeWorker(job, killed_names))
    settings = load_settings(config)
    info = create_session_info(settings, synthetic_signals.MONTAGE)
    info.loop = read_session_info(STORED_DIRECTORY / "release-0.1/session").loop
    job = AcquisitionJob(str(tmp_path), info, b"model", settings.source)
    acquisition = FakeWorker(job, killed_names)
    with contextlib.closing(supervisor.Supervisor(job, acquisition, SessionBackup(job.directory))) as monitor:
        monitor.run(SessionObserver(), threading.Event())
    assert killed_names == expected_killed_names

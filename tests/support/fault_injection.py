"""A live closed-loop session with injected faults, and the invariants that must hold after it.

This process acts as the device and the presenter, on real LSL outlets and ten times faster than real time. The
presenter uses the product's own trial runner and session client, without a window.
"""

import contextlib
import shutil
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pylsl
from msgspec.structs import replace

from affectloop.acquisition.formats.registry import read_recording
from affectloop.acquisition.lsl.player import open_outlet
from affectloop.acquisition.records import Samples, StreamHeader
from affectloop.console.demo.session import DemoOptions, prepare_demo_settings
from affectloop.console.observer import SessionObserver
from affectloop.console.replay import replay
from affectloop.core import subscribe
from affectloop.core.bus.journal import read_journal
from affectloop.core.clock import PlaybackTiming
from affectloop.core.config.settings import Settings, load_settings
from affectloop.core.errors import StimulusError
from affectloop.core.events import Order
from affectloop.core.images.image_set import read_image_set
from affectloop.core.markers import Onset
from affectloop.stimulus.connection.session_client import LiveSessionClient
from affectloop.stimulus.interfaces import ImagePlacement, Scene
from affectloop.stimulus.paradigm import load_paradigm
from affectloop.stimulus.trial_runner import TrialRunner
from tests.support import synthetic_signals
from tests.support.cli_runner import find_worker_process, has_exited, run_periodically, wait_for_output, wait_until
from tests.support.session_results import read_table_rows

SPEED = 10
RATE_HZ = 10
_TRIAL_COUNT = 90
WORKER_NAMES = ("acquisition", "decoder", "retrieval")
PROCESS_FAULTS = (
    *(f"kill {worker}" for worker in (*WORKER_NAMES, "presenter", "run")),
    *(f"freeze {worker}" for worker in (*WORKER_NAMES, "run")),
    "drop outlet",
    "close output",
)
STORAGE_FAULTS = ("fill disk", "protect disk", "unplug disk", "delete directory", "rename directory")
FAULTS = (*PROCESS_FAULTS, *STORAGE_FAULTS)
# In "a + b", b happens while a lasts. With the rescue disk full too, no directory has room.
_OUTAGES = (*STORAGE_FAULTS, "fill rescue + fill disk", "fill rescue + unplug disk")
_FAULTS_DURING_OUTAGE = (
    "kill acquisition",
    "kill run",
    "kill decoder",
    "freeze acquisition",
    "freeze run",
    "drop outlet",
)
COMBINED_FAULTS = (
    *(f"{outage} + {fault}" for outage in _OUTAGES for fault in _FAULTS_DURING_OUTAGE),
    *(f"fill rescue + {fault}" for fault in STORAGE_FAULTS),
    "fill disk + unplug disk",
    "rename directory + fill disk",
)
_PARADIGM = f"""pictures = {_TRIAL_COUNT}
blocks = 1
rest_s = 0
instruction = ""
cross_s = 3
picture_s = 13
blank_s = 1
"""


class PresenterKilled(Exception):
    """Raised in the presenter's thread to simulate the death of its process."""


class FaultRecovery(NamedTuple):
    """The time from a fault that interrupts the signal until the signal is published again."""

    fault: str
    duration_s: float


class FaultSessionSummary(NamedTuple):
    """The measurements of one verified session.

    Attributes
    ----------
    outcome_counts
        The number of trials by rejection reason, or "ok".
    max_loss_distance_s
        The longest real time between a lost sample and the nearest fault.
    """

    outcome_counts: Counter[str]
    gap_count: int
    max_loss_distance_s: float
    recoveries: list[FaultRecovery]


class FaultInjectionHarness:
    """Inject faults within `run_session`, and then call `verify_invariants`. It is also the presenter's screen."""

    frame_interval_s = 0.2
    size_px = (800, 600)

    def __init__(self, commands, config, stream_name, disks):
        self.commands = commands
        self.config = config
        self.stream_name = stream_name
        self.disks = disks
        self.directory = disks.sessions.path / "live"
        settings = prepare_demo_settings(Settings(), DemoOptions(), SessionObserver(), threading.Event())
        (commands.directory / "fast.toml").write_text(_PARADIGM)
        library = shutil.copytree(settings.retrieval.library, commands.directory / "library")
        config.write_text(
            f"{config.read_text()}[stimulus]\npictures = '{settings.stimulus.pictures}'\nparadigm = 'fast.toml'\n"
            f"[retrieval]\nlibrary = '{library}'\n[loop]\npolicy = 'steer'\ncalibration = 8\n[console]\nport = 0\n"
        )
        self.settings = load_settings(config)
        self._start_time = pylsl.local_clock()
        self.pushed_counters = []
        self.interruption_times_s = []
        self.received_events = []
        self.shown_trials = set()
        self.recoveries = []
        self._sample_count = 0
        self._outlet = None
        self._lock = threading.Lock()
        self._stop_event = threading.Event()
        self._kill_presenter_event = threading.Event()
        self._session_ended_event = threading.Event()

    def get_device_time(self):
        """Return the time on the device's clock, which runs `SPEED` times faster than real time."""
        return self._start_time + (pylsl.local_clock() - self._start_time) * SPEED

    def _start_run(self, *arguments):
        self.run_process = self.commands.start("run", *arguments, env=self.disks.environment, stdin=subprocess.DEVNULL)

    def _open_outlet(self):
        columns = (*synthetic_signals.COLUMNS, synthetic_signals.Column("counter"))
        header = StreamHeader(1, "signal", self.stream_name, columns, "NIRS", "float32", RATE_HZ)
        self._outlet = open_outlet(header, self.stream_name, PlaybackTiming(SPEED))

    def _push_samples(self):
        """Push the samples that are due. The last column is a counter, which identifies lost samples."""
        with self._lock:
            due_sample_count = int((self.get_device_time() - self._start_time) * RATE_HZ)
            counters = np.arange(self._sample_count, due_sample_count)
            self._sample_count += len(counters)
            if len(counters) and self._outlet and self._outlet.have_consumers():
                values = np.column_stack([synthetic_signals.make_density(counters / RATE_HZ), counters])
                self._outlet.push_chunk(values, (self._start_time + counters / RATE_HZ).tolist())
                self.pushed_counters += counters.tolist()

    def load_image(self, image, max_size_px):
        return ImagePlacement(max_size_px, max_size_px)

    def show_scene(self, scene):
        time.sleep(self.frame_interval_s / SPEED)
        self._scene = scene
        if self._kill_presenter_event.is_set():
            self._kill_presenter_event.clear()
            raise PresenterKilled
        return self.get_device_time()

    def read_keys(self):
        if self._stop_event.is_set():
            return ["escape"]
        keys = self._session_client.read_operator_keys()
        if self._scene.kind == "text":
            return [*keys, "space"]
        return keys

    def _run_presenter(self):
        """Present the trials, and restart the presenter after each failure, as the operator would."""
        image_set = read_image_set(Path(self.settings.stimulus.pictures), skip_validation=True)
        images = {image.name: image for image in image_set.images}
        paradigm = load_paradigm(self.settings.stimulus.paradigm)
        while not self._stop_event.is_set():
            with contextlib.suppress(PresenterKilled, StimulusError):
                client = LiveSessionClient(self.settings, self._stop_event, report=lambda message: None)
                with contextlib.closing(client):
                    order = client.order or Order(
                        paradigm="fast", seed=0, first_trial=1, start_at=1, slots=client.session.loop.slots
                    )
                    if client.last_trial >= order.last_trial:
                        return
                    self._present_remaining_trials(client, paradigm, order, images)

    def _present_remaining_trials(self, client, paradigm, order, images):
        order = replace(order, start_at=client.last_trial + 1)
        client.schedule_order_report(order)
        client.on_marker = self._record_shown_trial
        self._session_client = client
        self._scene = Scene("blank")
        try:
            TrialRunner(paradigm, order, images, self, client).run()
        except PresenterKilled:
            client._uploader.close()  # a killed process does not flush its uploads

    def _record_shown_trial(self, marker, timestamp):
        if isinstance(marker, Onset):
            self.shown_trials.add(marker.trial)

    def _collect_events(self):
        with subscribe(address=self.settings.bus.address, follow=True) as events:
            while True:
                event = events.receive(0.2)
                if event:
                    self.received_events.append(event)
                elif self._session_ended_event.is_set():
                    return

    @contextlib.contextmanager
    def run_session(self):
        """Enter after the session's first outcome, and stop the session cleanly on exit."""
        self._open_outlet()
        self._start_run("--participant", "P1", "--config", self.config, "--out", self.directory)
        with ThreadPoolExecutor(2) as executor, run_periodically(self._push_samples, 0.02):
            subscriber_future = executor.submit(self._collect_events)
            presenter_future = executor.submit(self._run_presenter)
            try:
                wait_until(lambda: self._count_outcomes() or self.run_process.poll() or presenter_future.done(), 120)
                assert self._count_outcomes(), (
                    presenter_future.result() if presenter_future.done() else wait_for_output(self.run_process)
                )
                yield self
                self._stop_event.set()
                presenter_future.result()
                with self._lock:
                    self.last_counter = self.pushed_counters[-1]
                wait_until(self._is_last_sample_recorded)
                self.run_process.terminate()
                wait_for_output(self.run_process)
            finally:
                self._stop_event.set()
                self._session_ended_event.set()
            subscriber_future.result()

    def inject_fault(self, fault, rng):
        """Inject `fault` at a random time, and return once it is repaired and signal and outcomes are published."""
        time.sleep(rng.uniform(0, 1.7))  # anywhere in a trial
        *outages, last_fault = fault.split(" + ")
        if last_fault in STORAGE_FAULTS:
            outages.append(last_fault)
        with contextlib.ExitStack() as repairs:
            for outage in outages:
                repairs.enter_context(self._inject_outage(outage))
                time.sleep(rng.uniform(0, 1))
            start_s = self.get_device_time() - self._start_time
            start_time = time.monotonic()
            if last_fault == "kill run":
                # With no room anywhere, a power cut must lose data. test_storage.py checks the report of that.
                is_power_cut = rng.random() < 0.5 and "fill rescue" not in outages
                workers = self._kill_run_process(is_power_cut)
                repairs.close()
                self._resume_run(workers)
            elif last_fault in PROCESS_FAULTS:
                self._inject_process_fault(last_fault, rng)
            with subscribe("signal", address=self.settings.bus.address) as events:
                assert events.receive(60), f"no signal after {fault}"
            if last_fault in ("kill acquisition", "kill run", "drop outlet"):
                self.interruption_times_s.append(start_s)
                self.recoveries.append(FaultRecovery(fault, time.monotonic() - start_time))
            self._wait_for_outcome()
        wait_until(self._is_stored_in_directory)

    def _inject_process_fault(self, fault, rng):
        action, target = fault.split()
        if fault == "kill presenter":
            self._kill_presenter_event.set()
        elif fault == "drop outlet":
            with self._lock:
                self._outlet = None
            time.sleep(rng.uniform(0, 2))
            self._open_outlet()
            wait_until(self._outlet.have_consumers)
        elif fault == "close output":
            if self.run_process.stdout:
                self.run_process.stdout.close()
            self.run_process.stdout = None
        else:
            process = (
                psutil.Process(self.run_process.pid)
                if target == "run"
                else find_worker_process(self.run_process, target)
            )
            if action == "kill":
                process.kill()
                wait_until(lambda: has_exited(process))
            else:
                process.suspend()
                time.sleep(rng.uniform(0.2, 3))
                process.resume()

    def _kill_run_process(self, is_power_cut):
        workers = psutil.Process(self.run_process.pid).children()
        self.run_process.kill()
        self.run_process.wait()
        if is_power_cut:
            for worker in workers:
                worker.kill()
        return workers

    def _resume_run(self, workers):
        wait_until(lambda: all(map(has_exited, workers)))
        if not (self.directory / "session.json").exists():
            (rescue_directory,) = self.disks.list_rescue_directories()
            wait_for_output(self.commands.start("recover", rescue_directory, env=self.disks.environment))
        self._start_run("--resume", self.directory)

    @contextlib.contextmanager
    def _inject_outage(self, fault):
        """Start a storage fault, enter once its alarm has been received, and repair the fault on exit."""
        disk = self.disks.sessions
        start_fault, repair_fault = {
            "fill rescue": (self.disks.rescue.fill_free_space, self.disks.rescue.release_space),
            "fill disk": (disk.fill_free_space, disk.release_space),
            "protect disk": (lambda: disk.set_read_only(True), lambda: disk.set_read_only(False)),
            "unplug disk": (disk.disconnect_device, disk.reconnect_device),
            "delete directory": (self._delete_directory, lambda: self.directory.mkdir(exist_ok=True)),
            "rename directory": (self._rename_directory, lambda: None),
        }[fault]
        expects_alarm = fault != "fill rescue" and not self.disks.list_rescue_directories()
        alarm_count = self._count_alarms("recording")
        start_fault()
        if expects_alarm:
            wait_until(lambda: self._count_alarms("recording") > alarm_count)
        yield
        repair_fault()

    def _delete_directory(self):
        shutil.rmtree(self.directory, ignore_errors=True)  # the session may write a file again meanwhile

    def _rename_directory(self):
        self.directory = self.directory.rename(self.directory.with_name(f"{self.directory.name}-renamed"))

    def _is_stored_in_directory(self):
        last_seq = self.received_events[-1].seq
        journal = self.directory / "events.jsonl"
        is_current = journal.exists() and journal.read_bytes().count(b"\n") >= last_seq
        return is_current and (self.directory / "session.json").exists() and not self.disks.list_rescue_directories()

    def _read_recorded_counters(self):
        """Return the counter column of every signal sample in session.xdf."""
        records = read_recording(self.directory / "session.xdf", self.settings.source).records
        signal_ids = {record.id for record in records if isinstance(record, StreamHeader) and record.role == "signal"}
        chunks = [record for record in records if isinstance(record, Samples) and record.stream_id in signal_ids]
        return np.concatenate([chunk.values[:, -1] for chunk in chunks])

    def _is_last_sample_recorded(self):
        return self._read_recorded_counters()[-1] >= self.last_counter

    def _wait_for_outcome(self):
        outcome_count = self._count_outcomes()
        wait_until(lambda: self._count_outcomes() > outcome_count or self._count_outcomes() >= _TRIAL_COUNT)

    def _count_alarms(self, code):
        return sum(getattr(event, "code", None) == code for event in self.received_events)

    def _count_outcomes(self):
        return sum(event.topic == "valence" for event in self.received_events)

    def verify_invariants(self):
        """Check the ended session, and return its `FaultSessionSummary`."""
        journal = list(read_journal(self.directory / "events.jsonl"))
        assert self.received_events == journal, "a subscriber missed or repeated an event"
        assert [event.seq for event in journal] == list(range(1, len(journal) + 1))
        outcomes = [event for event in journal if event.topic == "valence"]
        self._verify_one_outcome_per_trial(journal, outcomes)
        recorded_counters = self._read_recorded_counters()
        assert (np.diff(recorded_counters) > 0).all(), "samples were repeated or reordered"
        gaps_s = _find_gaps(recorded_counters)
        _verify_gaps_are_reported(gaps_s, journal, outcomes)
        max_loss_distance_s = self._measure_max_loss_distance(recorded_counters)
        assert max_loss_distance_s <= 1, "samples were lost that no fault explains"
        self._verify_replay()
        return FaultSessionSummary(
            outcome_counts=Counter(outcome.reason or "ok" for outcome in outcomes),
            gap_count=len(gaps_s),
            max_loss_distance_s=max_loss_distance_s,
            recoveries=self.recoveries,
        )

    def _verify_one_outcome_per_trial(self, journal, outcomes):
        trial_numbers = [outcome.trial for outcome in outcomes]
        assert trial_numbers == sorted(set(trial_numbers))
        assert trial_numbers == [event.trial for event in journal if event.topic == "trial"]
        assert self.shown_trials <= set(trial_numbers), "an image was shown and got no outcome"
        images = [outcome.image for outcome in outcomes]
        assert len(set(images)) == len(images), "an image was shown twice"
        rows = read_table_rows(self.directory / "trials.csv")
        table_results = [(int(row["trial"]), row["reason"] or None) for row in rows]
        assert table_results == [(outcome.trial, outcome.reason) for outcome in outcomes]

    def _measure_max_loss_distance(self, recorded_counters):
        """Return the longest real time between a lost sample and the nearest fault that interrupts the signal."""
        first_counter = recorded_counters[0]
        expected_counters = [
            counter for counter in self.pushed_counters if first_counter <= counter <= self.last_counter
        ]
        lost_times_s = np.setdiff1d(expected_counters, recorded_counters) / RATE_HZ
        max_distance_s = 0
        for lost_time_s in lost_times_s:
            distances_s = [abs(lost_time_s - fault_time_s) / SPEED for fault_time_s in self.interruption_times_s]
            max_distance_s = max(max_distance_s, min(distances_s, default=np.inf))
        return max_distance_s

    def _verify_replay(self):
        replay_directory = self.commands.directory / "replayed"
        replay(self.directory, replay_directory)
        for file_name in ("trials.csv", "features.csv"):
            expected_content = (self.directory / file_name).read_bytes()
            assert (replay_directory / file_name).read_bytes() == expected_content, f"a replay's {file_name} differs"


def _find_gaps(recorded_counters):
    """Return the start and stop of each gap of over 1 s, in seconds from the first recorded sample."""
    gap_indices = np.flatnonzero(np.diff(recorded_counters) > 1.05 * RATE_HZ)
    times_s = (recorded_counters - recorded_counters[0]) / RATE_HZ
    return [(times_s[index], times_s[index + 1]) for index in gap_indices]


def _verify_gaps_are_reported(gaps_s, journal, outcomes):
    """Check that each gap has an alarm, and that no accepted epoch, from -5 s to 12 s, overlaps a gap."""
    alarm_count = sum(getattr(event, "code", None) == "signal_gap" for event in journal)
    assert alarm_count == len(gaps_s), "a gap had no alarm"
    accepted_onsets_s = [outcome.onset_s for outcome in outcomes if outcome.status == "ok"]
    for start_s, stop_s in gaps_s:
        assert not any(start_s - 11.9 < onset_s < stop_s + 4.9 for onset_s in accepted_onsets_s)


def sample_faults(kinds, rng, fault_count):
    """Return `fault_count` faults from successive shuffles of `kinds`."""
    faults = []
    for _ in range(fault_count):  # more shuffles than needed, but later draws from `rng` depend on their number
        faults += rng.sample(kinds, len(kinds))
    return faults[:fault_count]

"""Measure the time from a valence event to its recommendation's arrival at a subscriber, with 100,000 images."""

import contextlib
import tempfile
import time
from pathlib import Path

import numpy as np

from affectloop.console.supervision.channel import RetrievalJob
from affectloop.console.supervision.worker_process import WorkerProcess
from affectloop.core import subscribe
from affectloop.core.bus.journal import Journal
from affectloop.core.bus.server import bind_bus_with_fallback
from affectloop.core.cap_templates import build_brite24_layout
from affectloop.core.config.settings import Settings
from affectloop.core.events import Epoch, Order, PlannedTrial, Session, Trial, Valence
from affectloop.core.session.directory import LoopStart, create_session_info
from benchmarks.harness import print_row, print_targets
from tests.support.image_libraries import build_mixture_library, open_oasis_library

IMAGE_COUNT = 100_000
TRIAL_COUNT = 300
CALIBRATION_TRIAL_COUNT = 20
VIEWING_DURATION_S = 0.04  # in place of the 12 s for which an image is shown


def plan_slots():
    slots = []
    for slot_index in range(TRIAL_COUNT + 1):
        role = "calibration" if slot_index < CALIBRATION_TRIAL_COUNT else "chosen"
        slots.append(PlannedTrial(f"{slot_index:07}.jpg", role=role))
    return slots


def start_session(bus, library_directory, policy, slots):
    """Open a closed-loop session on `bus`, publish its order, and return its `SessionInfo`."""
    overrides = {
        "retrieval": {"library": str(library_directory)},
        "bus": {"address": bus.address},
        "loop": {"policy": policy},
    }
    settings = Settings().apply_overrides(overrides)
    info = create_session_info(settings, build_brite24_layout().build_montage())
    info.loop = LoopStart(slots, library_sha256="", beliefs_sha256="", earlier=[], excluded=[])
    bus.open(Journal(lambda line: None), info.id, True, lambda *_: None)
    bus.publish_event(Session(state="started", participant=policy))
    bus.publish_event(Order(paradigm="", seed=0, first_trial=1, start_at=1, slots=slots))
    return info


def publish_trial(bus, trial, image, rng):
    """Publish a trial's events, and return the `time.perf_counter()` from just before its valence event."""
    is_positive = trial % 2 == 1
    label = None
    if trial <= CALIBRATION_TRIAL_COUNT:
        label = "positive" if is_positive else "negative"
    trial_fields = {"trial": trial, "onset_s": 0.0, "image": image, "label": label}
    bus.publish_event(Trial(**trial_fields, marker="", clock_offset_s=0, arrived_s=0))
    time.sleep(VIEWING_DURATION_S)
    bus.publish_event(Epoch(**trial_fields))
    start_time = time.perf_counter()
    p_positive = rng.beta(3, 2) if is_positive else rng.beta(2, 3)
    bus.publish_event(Valence(**trial_fields, p_positive=p_positive, model=""))
    return start_time


def measure_latencies_ms(library_directory, policy, session_directory):
    """Return the latencies of a live session's retrieval process, which also stores each trial."""
    slots = plan_slots()
    rng = np.random.default_rng(0)
    latencies_ms = []
    with contextlib.closing(bind_bus_with_fallback("tcp://127.0.0.1:5700")) as bus:
        info = start_session(bus, library_directory, policy, slots)
        job = RetrievalJob(str(session_directory), info, True)
        with (
            contextlib.closing(WorkerProcess(job)) as worker,
            subscribe("recommendation", address=bus.address) as recommendations,
        ):
            for trial in range(1, TRIAL_COUNT + 1):
                if trial <= CALIBRATION_TRIAL_COUNT:
                    image = slots[trial - 1].image
                start_time = publish_trial(bus, trial, image, rng)
                if trial < CALIBRATION_TRIAL_COUNT:
                    continue
                recommendation = recommendations.receive(60)
                if recommendation is None:
                    worker.kill_process()
                    raise worker.get_exit_error()
                latencies_ms.append(1000 * (time.perf_counter() - start_time))
                image = recommendation.image
    return latencies_ms[1:]  # the first includes the process's start-up, which a real calibration outlasts by minutes


def main():
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.closing(open_oasis_library()) as oasis_library,
    ):
        directory = Path(temporary_directory)
        library_directory = directory / "library"
        library = build_mixture_library(library_directory, oasis_library, IMAGE_COUNT)
        library.close()
        print("| Policy | Median | 99th percentile |\n|---|---|---|")
        worst_p99_ms = 0.0
        for policy in ("steer", "similar", "explore"):
            latencies_ms = measure_latencies_ms(library_directory, policy, directory)
            median_ms, p99_ms = np.percentile(latencies_ms, [50, 99])
            print_row(policy, f"{median_ms:.1f} ms", f"{p99_ms:.1f} ms")
            worst_p99_ms = max(worst_p99_ms, p99_ms)
    print_targets(("A recommendation within 20 ms at the 99th percentile", f"{worst_p99_ms:.1f} ms", worst_p99_ms < 20))


if __name__ == "__main__":
    main()

"""Inject single and combined faults at seeded times into live sessions. A violated invariant raises AssertionError."""

import contextlib
import random
import secrets
import tempfile
import threading
from collections import Counter, defaultdict
from pathlib import Path

import joblib
import numpy as np

from affectloop.console.demo.session import DemoOptions, prepare_demo_settings
from affectloop.console.observer import SessionObserver
from affectloop.core.config.lsl_config import configure_lsl
from affectloop.core.config.settings import LslSettings, Settings
from tests.support.cli_runner import CommandRunner
from tests.support.disks import SessionDisks
from tests.support.fault_injection import COMBINED_FAULTS, FAULTS, STORAGE_FAULTS, FaultInjectionHarness, sample_faults

SINGLE_FAULT_COUNT = 13 * len(FAULTS)
COMBINED_FAULT_COUNT = 2 * len(COMBINED_FAULTS)
SESSION_COUNT = 24
CONCURRENT_SESSION_COUNT = 3
FIRST_BUS_PORT = 5800


def run_session(seed, faults):
    """Run one session with `faults` in order, verify it, and return its `FaultSessionSummary`."""
    configure_lsl(LslSettings())
    rng = random.Random(seed)
    stream_name = f"faults-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        disks = cleanup.enter_context(contextlib.closing(SessionDisks(directory)))
        commands = cleanup.enter_context(contextlib.closing(CommandRunner(directory)))
        config_path = directory / "lab.toml"
        config_path.write_text(
            f'[bus]\naddress = "127.0.0.1:{FIRST_BUS_PORT + 2 * seed}"\n'
            f'[source]\nstream = "{stream_name}"\nmarkers = []\ngaze = []\n'
        )
        with FaultInjectionHarness(commands, config_path, stream_name, disks).run_session() as harness:
            for fault in faults:
                harness.inject_fault(fault, rng)
        return harness.verify_invariants()


def classify_fault(fault):
    """Return a fault's row in the table: combinations are grouped by their last part."""
    *outages, last_fault = fault.split(" + ")
    if not outages:
        return fault
    return "two storage faults" if last_fault in STORAGE_FAULTS else f"storage faults + {last_fault}"


def print_recovery_table(faults, summaries):
    durations_by_fault = defaultdict(list)
    for summary in summaries:
        for recovery in summary.recoveries:
            durations_by_fault[classify_fault(recovery.fault)].append(recovery.duration_s)
    print("| Fault | Times | Until the signal flows again, median and longest |\n|---|---|---|")
    fault_counts = Counter(map(classify_fault, faults))
    for fault, count in sorted(fault_counts.items()):
        durations_s = durations_by_fault[fault]
        recovery_text = f"{np.median(durations_s):.1f} s, {max(durations_s):.1f} s" if durations_s else "No gap"
        print(f"| {fault} | {count} | {recovery_text} |")


def main():
    # Builds the demo's cached library once, before the concurrent sessions need it.
    prepare_demo_settings(Settings(), DemoOptions(), SessionObserver(), threading.Event())
    rng = random.Random(0)
    faults = sample_faults(FAULTS, rng, SINGLE_FAULT_COUNT) + sample_faults(COMBINED_FAULTS, rng, COMBINED_FAULT_COUNT)
    rng.shuffle(faults)
    jobs = (joblib.delayed(run_session)(seed, faults[seed::SESSION_COUNT]) for seed in range(SESSION_COUNT))
    summaries = joblib.Parallel(CONCURRENT_SESSION_COUNT)(jobs)
    print_recovery_table(faults, summaries)
    outcome_counts = sum((summary.outcome_counts for summary in summaries), Counter())
    gap_count = sum(summary.gap_count for summary in summaries)
    max_loss_distance_s = max(summary.max_loss_distance_s for summary in summaries)
    print(f"\nOutcomes: {dict(outcome_counts.most_common())}. Gaps, all marked: {gap_count}.")
    print(f"No sample that acquisition was sent was lost further than {max_loss_distance_s:.2f} s from a fault.")


if __name__ == "__main__":
    main()

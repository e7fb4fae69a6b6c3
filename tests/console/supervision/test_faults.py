"""Seeded process and storage faults in a live closed-loop session."""

import random

import pytest

from tests.support.fault_injection import FAULTS, FaultInjectionHarness, sample_faults

SINGLE_FAULTS = sample_faults(FAULTS, random.Random(0), len(FAULTS))
COMBINED_FAULTS = [
    "fill rescue + fill disk + kill acquisition",
    "unplug disk + kill run",
    "rename directory + kill decoder",
    "delete directory + kill acquisition",
    "fill rescue + unplug disk + freeze run",
]


@pytest.mark.parametrize(
    "faults", [SINGLE_FAULTS[:8], SINGLE_FAULTS[8:], COMBINED_FAULTS], ids=["first", "second", "combined"]
)
def test_session_invariants_hold_under_every_fault(commands, config, stream_name, disks, faults):
    rng = random.Random(0)
    with FaultInjectionHarness(commands, config, stream_name, disks).run_session() as harness:
        for fault in faults:
            harness.inject_fault(fault, rng)
    summary = harness.verify_invariants()
    assert summary.outcome_counts["ok"] > 0

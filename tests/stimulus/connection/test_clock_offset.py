import numpy as np
import pytest

from affectloop.stimulus.connection.clock_offset import ClockOffsetEstimator


def add_exchanges(estimator, start_s, offset_s, count, drift=0.0):
    """Add exchanges whose messages take 0.1 ms, plus a queueing delay that is ten times longer for replies."""
    rng = np.random.default_rng(0)
    for sent_at in start_s + 0.05 * np.arange(count):
        received_at = sent_at + 1e-4 + rng.exponential(0.0005)
        replied_at = received_at + 0.003
        returned_at = replied_at + 1e-4 + rng.exponential(0.005)
        shift_s = offset_s + drift * (sent_at - start_s)
        estimator.add_exchange(sent_at, received_at + shift_s, replied_at + shift_s, returned_at)


def test_offset_on_one_machine_is_exactly_zero():
    estimator = ClockOffsetEstimator()
    add_exchanges(estimator, 100, 0.0, 16)
    assert estimator.estimate_offset_s() == 0


@pytest.mark.parametrize("offset_s", [-895_000.0, 0.002, 70.0])
def test_offset_is_found_despite_asymmetric_delays(offset_s):
    estimator = ClockOffsetEstimator()
    add_exchanges(estimator, 1e6, offset_s, 100)
    assert estimator.estimate_offset_s() == pytest.approx(offset_s, abs=0.0002)


def test_offset_follows_drift():
    estimator = ClockOffsetEstimator()
    add_exchanges(estimator, 100, 70.0, 2000, drift=1e-4)
    assert estimator.estimate_offset_s() == pytest.approx(70.01, abs=0.0005)


def test_clock_step_discards_earlier_exchanges():
    estimator = ClockOffsetEstimator()
    add_exchanges(estimator, 100, 70.0, 50)
    add_exchanges(estimator, 102.5, 370.0, 20)
    assert estimator.exchange_count == 20
    assert estimator.estimate_offset_s() == pytest.approx(370, abs=0.0005)

"""Smoothing of timestamps that arrive in bursts, with gaps or at a wrongly declared rate."""

import numpy as np
import pytest

from affectloop.acquisition.stages.dejitter import Dejitter


@pytest.mark.parametrize("rate_hz", [5, 10, 50])
def test_bursts_of_nine_are_smoothed_and_gap_is_kept(rate_hz):
    true_times = np.arange(9 * 20 * rate_hz) / rate_hz
    true_times[9 * 12 * rate_hz :] += 2
    # Each burst's timestamps start at the true time of its last sample, and are 10 µs apart.
    burst_times = np.repeat(true_times[8::9], 9)
    offsets_s = np.tile(np.arange(9), 20 * rate_hz) * 1e-5
    times = Dejitter(rate_hz).process(burst_times + offsets_s)
    is_settled = true_times > 60
    assert np.abs(times - true_times)[is_settled].max() < 3 / rate_hz
    intervals_s = np.diff(times[is_settled])
    assert (intervals_s > 2 / rate_hz).sum() == 1
    assert intervals_s.max() == pytest.approx(2 + 1 / rate_hz, abs=2 / rate_hz)


@pytest.mark.parametrize(("declared_hz", "true_hz"), [(50, 49.95), (7.9, 9.1), (9.1, 7.9), (0, 3), (50, 5), (5, 50)])
def test_times_are_correct_despite_wrong_declared_rate(declared_hz, true_hz):
    true_times = np.arange(round(3000 * true_hz)) / true_hz
    dejitter = Dejitter(declared_hz)
    errors_s = np.abs(dejitter.process(true_times) - true_times)
    assert errors_s[true_times > 60].max() < 0.1
    assert dejitter.rate_hz == pytest.approx(true_hz)


def test_short_gap_in_even_timestamps_is_kept():
    true_times = np.delete(np.arange(2000) / 50, range(1000, 1010))
    np.testing.assert_allclose(Dejitter(50).process(true_times), true_times, atol=1e-9)


def test_time_increases_despite_small_backward_step_and_nan():
    timestamps = np.arange(200) / 10
    timestamps[50] = 4.7
    timestamps[100] = np.nan
    assert (np.diff(Dejitter(10).process(timestamps)) > 0).all()


def test_single_stall_does_not_hide_later_gap():
    timestamps = np.delete(np.arange(6000) / 50, range(5150, 5250))
    timestamps[4000:4110] = timestamps[4110]
    assert np.diff(Dejitter(50).process(timestamps))[5000:].max() > 1.9

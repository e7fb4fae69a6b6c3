import numpy as np
import pytest

from affectloop.stimulus.trackers.fixation_detection import detect_fixations
from tests.support.fixation_scores import compare_fixations, compute_synthetic_f1, read_edf_recording
from tests.support.synthetic_gaze import PX_PER_DEGREE, simulate_gaze


def test_detected_fixations_agree_with_eyelink_parser(data_directory):
    samples, expected, px_per_degree = read_edf_recording(data_directory / "formats" / "eyelink.edf")
    result = compare_fixations(samples, expected, px_per_degree)
    assert result["samples"] > 0.95
    assert result["matched"] > 0.9 * result["reference_count"]
    assert result["position_error_deg"] < 0.1
    downsampled_result = compare_fixations(samples[::17], expected, px_per_degree)
    assert downsampled_result["matched"] > 0.7 * result["reference_count"]


def test_saccade_blink_and_gap_each_end_fixation():
    times = np.delete(np.arange(500) / 250, range(370, 400))  # a gap from 1.48 to 1.6 s
    x = np.where(times < 0.5, 100.0, 300.0)
    is_blink = (times > 1) & (times < 1.1)
    x[is_blink] = np.nan
    fixations = detect_fixations(np.column_stack([times, x, x]), 40)
    expected = [[0, 0.5, 100], [0.5, 1, 300], [1.1, 1.48, 300], [1.6, 2, 300]]  # start, end and x
    np.testing.assert_allclose(fixations[:, :3], expected, atol=0.02)


@pytest.mark.parametrize("rate_hz", [30, 60, 250, 2000])
@pytest.mark.parametrize("noise_deg", [0, 0.2])
def test_ten_fixations_are_detected_at_any_rate_with_and_without_noise(rate_hz, noise_deg):
    expected_x = 200.0 * np.arange(10)
    x = np.repeat(expected_x, round(0.3 * rate_hz))
    noise = np.random.default_rng(0).normal(0, 40 * noise_deg, (len(x), 2))
    times = np.arange(len(x)) / rate_hz
    start_s, end_s, detected_x, _ = detect_fixations(np.column_stack([times, x[:, None] + noise]), 40).T
    np.testing.assert_allclose(end_s - start_s, np.full(10, 0.3), atol=0.005 + 2 / rate_hz)
    np.testing.assert_allclose(detected_x, expected_x, atol=10)


@pytest.mark.parametrize("rate_hz", [30, 120, 1000])
def test_fixations_are_detected_despite_noise_blinks_gaps_dropouts_and_spikes(rate_hz):
    assert compute_synthetic_f1(rate_hz, 0.2, seeds=[7]) > 0.9


@pytest.mark.parametrize(("rate_hz", "burst_size"), [(60, 2), (120, 3), (600, 10)])
def test_fixations_are_detected_with_timestamps_in_bursts(rate_hz, burst_size):
    indices = np.arange(3 * rate_hz)
    burst_indices, indices_in_burst = np.divmod(indices, burst_size)
    times = burst_indices * burst_size / rate_hz + indices_in_burst * 5e-5
    x = 200.0 * (indices * 10 // len(indices))
    noise = np.random.default_rng(0).normal(0, 4, (len(x), 2))
    fixations = detect_fixations(np.column_stack([times, x[:, None] + noise]), 40)
    np.testing.assert_allclose(fixations[:, 2], 200 * np.arange(10), atol=10)


def test_low_pass_filtered_noise_does_not_split_fixations():
    result = compare_fixations(*simulate_gaze(250, 0.2, seed=7, smoothing_length=4), PX_PER_DEGREE)
    assert result["matched"] >= 0.95 * max(result["detected_count"], result["reference_count"])


def test_continuously_moving_gaze_has_no_fixation():
    times = np.arange(500) / 250
    x = 40 * 60 * times  # 60°/s
    y = np.zeros_like(times)
    assert len(detect_fixations(np.column_stack([times, x, y]), 40)) == 0


@pytest.mark.parametrize(
    "samples", [np.empty((0, 3)), np.full((9, 3), np.nan), np.ones((9, 3)), np.array([[0, 1, 1.0], [0.01, 1, 1]])]
)
def test_too_few_usable_samples_give_no_fixation(samples):
    assert detect_fixations(samples, 40).shape == (0, 4)

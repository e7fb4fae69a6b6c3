"""The per-epoch band-pass filter, compared with MNE's offline filter."""

import mne
import numpy as np

from affectloop.acquisition.epoch.zero_phase_band_pass import filter_last_rows


def filter_with_mne(values):
    options = {"l_trans_bandwidth": 0.004, "h_trans_bandwidth": 0.01, "verbose": "error"}
    return mne.filter.filter_data(values.T, 2.0, 0.01, 0.1, **options).T


def test_filter_equals_mne_far_from_end_of_signal():
    values = np.cumsum(np.random.default_rng(0).normal(size=(3000, 2)), axis=0)
    np.testing.assert_allclose(filter_last_rows(values, 3000)[:2000], filter_with_mne(values)[:2000], atol=1e-9)


def test_filter_at_end_of_signal_is_close_to_mne_on_longer_signal():
    times = np.arange(3000)[:, None] / 2
    values = np.sin(2 * np.pi * np.array([0.03, 0.05, 0.07]) * times) + np.sin(2 * np.pi * 0.25 * times)
    actual = filter_last_rows(values[:1500], 34)[:-1]
    expected = filter_with_mne(values)[1466:1500]
    assert np.abs(np.diff(actual - expected, axis=0)).max() < 0.03


def test_constant_signal_gives_zeros():
    assert not filter_last_rows(np.ones((80, 2)), 34).any()

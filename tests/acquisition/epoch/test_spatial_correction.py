"""Bad-channel interpolation and short-channel regression."""

import mne
import numpy as np
from mne.preprocessing import nirs
from mne_nirs.signal_enhancement import short_channel_regression

from affectloop.acquisition.epoch.spatial_correction import SpatialCorrection
from affectloop.acquisition.formats.registry import read_recording
from tests.support.mne_reference import read_raw_snirf
from tests.support.synthetic_signals import MONTAGE


def test_bad_channel_becomes_mean_of_equally_nearest_good_channels():
    names = MONTAGE.channel_names
    values = np.arange(24.0) ** 2
    is_good = ~np.isin(names, ["S3_D1", "S1_D1"])
    interpolated = SpatialCorrection(MONTAGE).interpolate_bad_channels(values, is_good)
    neighbour_values = [values[names.index(name)] for name in ("S2_D1", "S3_D2", "S3_D3")]
    assert interpolated[names.index("S3_D1")] == np.mean(neighbour_values)
    assert interpolated[names.index("S1_D1")] == values[names.index("S1_D2")]


def test_short_channel_regression_equals_mne_at_first_wavelength(data_directory):
    path = data_directory / "fnirs" / "tapping-1a.snirf"
    montage = read_recording(path).layout.build_montage()
    first_names = [f"{name} 690" for name in montage.channel_names]
    second_names = [f"{name} 830" for name in montage.channel_names]
    with mne.use_log_level("error"):
        density = nirs.optical_density(read_raw_snirf(path)).apply_function(lambda row: row - row.mean())
        expected = short_channel_regression(density).get_data(first_names).T
    values = density.get_data(first_names + second_names).T
    actual = SpatialCorrection(montage).regress_short_channels(values, np.ones(51, bool))[:, :51]

    # A long channel between two short ones is equally near to both, and MNE's choice follows the file's order.
    is_short = [channel.is_short for channel in montage.channels]
    separations = np.array(montage.compute_channel_separations())
    short_separations = np.sort(separations[:, is_short])
    is_unambiguous = short_separations[:, 1] - short_separations[:, 0] > 1e-3
    assert is_unambiguous.sum() > 25
    np.testing.assert_allclose(actual[:, is_unambiguous], expected[:, is_unambiguous], atol=1e-12)

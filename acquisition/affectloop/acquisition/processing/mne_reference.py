"""The paper's offline pipeline in MNE, as the reference with which the online features are compared.

It processes a whole recording at once, so each trial's features also depend on later samples.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise, product

import mne
import numpy as np
from mne.preprocessing import nirs

from affectloop.acquisition.channels.column_mapping import ColumnMap, Optics, map_columns
from affectloop.acquisition.epoch.spatial_correction import SpatialCorrection
from affectloop.acquisition.processing.pipeline import build_density_stages
from affectloop.acquisition.records import ClockOffset, Record, Samples, StreamHeader
from affectloop.acquisition.stages.chunk import Chunk
from affectloop.acquisition.stages.dejitter import Dejitter
from affectloop.acquisition.stages.resampling_buffer import forward_fill_nan
from affectloop.acquisition.stages.startup_values import MIN_INTERRUPTION_S, remove_startup_values
from affectloop.core.array_types import BoolArray, Float64Array
from affectloop.core.clock import SessionClock
from affectloop.core.config.settings import Settings
from affectloop.core.errors import RecordingError
from affectloop.core.features import BASELINE_S, WINDOW_COUNT, WINDOW_S
from affectloop.core.montage import Montage

_TIME_TOLERANCE_S = 1e-6
_MAX_DURATION_RATIO = 100  # of a recording's duration to the duration of its samples; more implies a clock jump


def compute_mne_features(
    density: mne.io.BaseRaw, onsets_s: Iterable[float], pathlength_factor: float = 6.0
) -> tuple[Float64Array, list[str], Float64Array]:
    """Compute features with MNE's TDDR, Beer-Lambert law and zero-phase 0.01-0.1 Hz filter.

    Parameters
    ----------
    density
        The optical density of a whole recording.
    onsets_s
        The trials' onsets, from the first sample.
    pathlength_factor
        The ratio of the light's path length to the source-detector distance.

    Returns
    -------
    features : shape (trial, window, channel)
        Mean HbO in µM, less the baseline's mean.
    channel_names
        Names like "S1_D1".
    sci : shape (channel,)
        The scalp coupling index over the whole recording.
    """
    with mne.use_log_level("error"):
        sci = nirs.scalp_coupling_index(density)
        repaired_density = nirs.temporal_derivative_distribution_repair(density)
        haemoglobin = nirs.beer_lambert_law(repaired_density, pathlength_factor)
        haemoglobin.filter(0.01, 0.1, l_trans_bandwidth=0.004, h_trans_bandwidth=0.01)
    picks = mne.pick_types(haemoglobin.info, fnirs="hbo")
    hbo_um = haemoglobin.get_data(picks) * 1e6
    times = haemoglobin.times
    relative_edges_s = np.append(-BASELINE_S, WINDOW_S * np.arange(WINDOW_COUNT + 1))
    features = []
    for onset_s in onsets_s:
        edge_indices = np.searchsorted(times, onset_s + relative_edges_s - _TIME_TOLERANCE_S)
        means = np.array([hbo_um[:, start:stop].mean(axis=1) for start, stop in pairwise(edge_indices)])
        baseline_mean = means[0]
        features.append(means[1:] - baseline_mean)
    channel_names = [haemoglobin.ch_names[pick].split()[0] for pick in picks]
    return np.array(features), channel_names, sci[picks]


def compute_offline_features(
    records: Iterable[Record], settings: Settings, montage: Montage, onsets_s: Sequence[float]
) -> tuple[Float64Array, BoolArray]:
    """Compute a recording's features with the offline pipeline.

    Parameters
    ----------
    records
        The recording's records, in order.
    settings
        The `[source]` and `[signal]` sections are used.
    montage
        The channels to compute.
    onsets_s
        The session times of the trials' onsets.

    Returns
    -------
    features : shape (trial, window, channel)
        Mean HbO in µM, less the baseline's mean. As in the paper, each bad channel is interpolated from its nearest
        good ones, if any channel is good.
    is_good : shape (channel,)
        True where the scalp coupling index over the whole recording is at least `signal.min_sci`.

    Raises
    ------
    RecordingError
        If the signal's clock jumps.
    """
    density, optics = _concatenate_density(records, settings, montage)
    times, values = density
    intervals_s = np.diff(times)
    if not (intervals_s > 0).all() or times[-1] > _MAX_DURATION_RATIO * np.median(intervals_s) * len(times):
        raise RecordingError("The offline pipeline cannot run on a recording whose clock jumps. Leave out --offline.")
    rate_hz = 1 / intervals_s[intervals_s <= settings.signal.max_gap_s].mean()
    if settings.signal.remove_startup_values:
        restart_indices = np.flatnonzero(intervals_s > MIN_INTERRUPTION_S) + 1
        remove_startup_values(values, 1 / rate_hz, [0, *restart_indices.tolist()])
        values -= forward_fill_nan(values)[0]  # a repair moves a column's level, to which MNE's padding is sensitive
    raw = _build_raw(Chunk(times, values), rate_hz, montage, optics)
    features, _, sci = compute_mne_features(raw, onsets_s, settings.signal.pathlength_factor)
    is_good = sci >= settings.signal.min_sci
    if is_good.any():
        features = SpatialCorrection(montage).interpolate_bad_channels(features, is_good)
    return features, is_good


def _build_raw(density: Chunk, rate_hz: float, montage: Montage, optics: Optics) -> mne.io.BaseRaw:
    """Interpolate `density` linearly to an even grid at `rate_hz`, and return it as an MNE recording."""
    # MNE requires one pair of wavelengths for all channels, and each channel's two rows next to each other.
    wavelength_labels = [f"{wavelength_nm:.0f}" for wavelength_nm in np.median(optics.wavelengths_nm, axis=0)]
    row_names = [f"{name} {label}" for name, label in product(montage.channel_names, wavelength_labels)]
    by_wavelength = forward_fill_nan(density.values).T.reshape(2, -1, len(density.times))
    rows = by_wavelength.swapaxes(0, 1).reshape(len(row_names), -1)

    info = mne.create_info(row_names, rate_hz, "fnirs_od")
    for row_info, (channel, label) in zip(info["chs"], product(montage.channels, wavelength_labels), strict=True):
        # `loc` has the positions in metres of the channel, its source and its detector, and then the wavelength in nm.
        # Only the source-detector distance is used.
        origin = [0, 0, 0]
        detector_position = [channel.distance_mm / 1000, 0, 0]
        row_info["loc"][:10] = [*origin, *origin, *detector_position, float(label)]

    grid_s = np.arange(0, density.times[-1], 1 / rate_hz)
    resampled_rows = [np.interp(grid_s, density.times, row) for row in rows]
    return mne.io.RawArray(resampled_rows, info, verbose="error")


def _concatenate_density(records: Iterable[Record], settings: Settings, montage: Montage) -> tuple[Chunk, Optics]:
    """Return the optical density of all signal streams in `records` as one chunk, and the first stream's optics."""
    clock = SessionClock()
    signal_streams: dict[int, StreamHeader] = {}
    column_maps: dict[int, ColumnMap] = {}
    time_arrays = []
    value_arrays = []
    for record in records:
        if isinstance(record, StreamHeader) and record.role == "signal":
            signal_streams[record.id] = record
            column_maps[record.id] = map_columns(record, montage, settings.source)
        elif isinstance(record, ClockOffset):
            clock.offsets_s[record.stream_id] = record.offset_s
        elif isinstance(record, Samples) and record.stream_id in signal_streams:
            origin_timestamp = clock.initialize_origin(record.stream_id, record.timestamps)
            time_arrays.append(record.timestamps + clock.get_offset_s(record.stream_id) - origin_timestamp)
            value_arrays.append(record.values.take(column_maps[record.stream_id].indices, axis=1))
    first_stream = next(iter(signal_streams.values()))
    column_map = column_maps[first_stream.id]
    times = Dejitter(first_stream.rate_hz).process(np.concatenate(time_arrays, dtype=np.float64))
    chunk = Chunk(times, np.concatenate(value_arrays, dtype=np.float64))
    for stage in build_density_stages(settings.signal, montage, column_map.optics):
        chunk = stage.process(chunk)
    return chunk, column_map.optics

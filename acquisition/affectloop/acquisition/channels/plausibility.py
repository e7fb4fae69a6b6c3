"""Checking that a signal's values match its labels: the quantity, the order of the wavelengths and the unit.

The checks run on a recording before it is processed, and throughout a live session. There, an error's message becomes
the `detail` of the rejected trials in trials.csv.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from affectloop.acquisition.channels.column_mapping import MAX_RATE_HZ, MIN_RATE_HZ, ColumnMap, map_complete_pairs
from affectloop.acquisition.channels.pulse import PulseMeasurements, measure_pulse
from affectloop.acquisition.records import Record, Samples, StreamHeader
from affectloop.acquisition.stages.optical_density import LN10, OXYSOFT_PLACEHOLDER
from affectloop.core.array_types import BoolArray, Float64Array
from affectloop.core.config.settings import SourceSettings

_WINDOW_S = 10.0
_MAX_WINDOW_COUNT = 12
_MAX_CHANNEL_COUNT = 128
_MIN_DECIMATED_RATE_HZ = 10.0
_MAX_LISTED_CHANNEL_COUNT = 8  # in a message
_PERCENTILE_SAMPLE_STEP = 10

# The counts and fractions are of `PulseMeasurements` entries: the windows of all channels that have a clear pulse. The
# ratios are of the pulse's amplitude at the shorter wavelength to that at the longer one.
_MIN_PULSE_COUNT = 8
_SWAPPED_RATIO = 1.05  # arterial blood gives 0.6 at 760 and 850 nm, and 0.35 at 690 and 830 nm
_MIN_SWAPPED_FRACTION = 0.8
_SWAPPED_CHANNEL_RATIO = 1.2  # for a single channel, in all of its windows
_MIN_SKEWNESS_COUNT = 24
_SKEWNESS_THRESHOLD = 0.2
_MIN_SKEWED_FRACTION = 2 / 3

_ABSOLUTE_DENSITY_RANGE = (0.5, OXYSOFT_PLACEHOLDER * LN10)
_MAX_DENSITY = 50.0
_PLACEHOLDER_TOLERANCE = 1e-5
_HAEMOGLOBIN_RANGE_UM = (5e-3, 1e4)

_DENSITY_SETTING_HINT = (
    'source.quantity in lab.toml to "optical_density" (base 10) or "optical_density_ln" (natural log)'
)


class PlausibilityFinding(NamedTuple):
    """A contradiction between a signal's values and its labels.

    Attributes
    ----------
    message
        The evidence, and the setting that corrects it.
    is_error
        False if the evidence is inconclusive, or if an explicit setting overrides it.
    """

    message: str
    is_error: bool


def find_signal_error(
    stream: StreamHeader, values: NDArray[Any], rate_hz: float, settings: SourceSettings
) -> str | None:
    """Return a message if the samples clearly contradict the stream's labels and no setting overrides that, else None.

    Parameters
    ----------
    stream, rate_hz, settings
        As for `check_signal`.
    values : shape (sample, column)
        Consecutive samples of all the stream's columns. With less than 10 s of them, the result is None.
    """
    samples = Samples(stream.id, np.zeros(len(values)), values)
    for finding in check_signal(stream, [samples], rate_hz, settings):
        if finding.is_error:
            return finding.message
    return None


def check_signal(
    stream: StreamHeader, records: Iterable[Record], rate_hz: float, settings: SourceSettings
) -> list[PlausibilityFinding]:
    """Check up to 12 evenly spread windows of 10 s, in up to 128 channels, against the stream's labels.

    Parameters
    ----------
    stream
        The signal stream.
    records
        Only the samples of `stream` are used.
    rate_hz
        The sampling rate.
    settings
        The `[source]` section, which determines how the columns are read.

    Returns
    -------
    list of PlausibilityFinding
        Also empty if nothing can be checked: the columns cannot be mapped, the rate is unsupported, or the signal is
        shorter than one window.
    """
    mapping = map_complete_pairs(stream, settings)
    if mapping is None or not MIN_RATE_HZ <= rate_hz <= MAX_RATE_HZ:
        return []
    pairs, column_map = mapping
    channel_indices = _select_spaced_indices(len(pairs), _MAX_CHANNEL_COUNT)
    column_indices = np.reshape(column_map.indices, (2, -1))[:, channel_indices]
    chunks = [record.values for record in records if isinstance(record, Samples) and record.stream_id == stream.id]
    decimation_factor = max(1, int(rate_hz / _MIN_DECIMATED_RATE_HZ))
    row_count = round(_WINDOW_S * rate_hz / decimation_factor)
    windows = _extract_windows(chunks, column_indices, row_count * decimation_factor)
    if not windows.size:
        return []
    decimated_rate_hz = rate_hz / decimation_factor
    with np.errstate(all="ignore"):  # the values can be infinite, NaN, or outside the logarithm's domain
        windows = windows.reshape(len(windows), row_count, decimation_factor, *column_indices.shape).mean(axis=2)
        if column_map.optics.quantity == "haemoglobin":
            return list(_check_haemoglobin(stream, windows, decimated_rate_hz, column_map, settings))
        checked_pairs = [pairs[channel_index] for channel_index in channel_indices]
        channel_names = [f"S{source}_D{detector}" for source, detector in checked_pairs]
        return list(_check_optical_signal(stream, windows, decimated_rate_hz, column_map, channel_names, settings))


def _select_spaced_indices(length: int, max_count: int) -> list[int]:
    """Return at most `max_count` indices that are the centres of equal parts of ``range(length)``."""
    count = min(length, max_count)
    return [(2 * index + 1) * length // (2 * count) for index in range(count)]


def _extract_windows(chunks: list[NDArray[Any]], column_indices: NDArray[Any], row_count: int) -> Float64Array:
    """Return evenly spread windows of `row_count` rows, without concatenating `chunks`.

    `column_indices` has shape (2, channel), and the result has shape (window, sample, 2, channel).
    """
    chunk_offsets = np.cumsum([0, *map(len, chunks)])
    available_window_count = chunk_offsets.item(-1) // row_count
    window_indices = np.array(_select_spaced_indices(available_window_count, _MAX_WINDOW_COUNT), np.int64)
    start_indices = window_indices * row_count
    row_indices = (start_indices[:, None] + np.arange(row_count)).ravel()
    bounds = np.searchsorted(row_indices, chunk_offsets)  # where each chunk's rows begin in `row_indices`
    windows = np.empty((len(row_indices), *column_indices.shape))
    for chunk_index in np.flatnonzero(np.diff(bounds)):
        output_rows = slice(bounds[chunk_index], bounds[chunk_index + 1])
        chunk_row_indices = row_indices[output_rows] - chunk_offsets[chunk_index]
        windows[output_rows] = chunks[chunk_index][chunk_row_indices[:, None, None], column_indices]
    return windows.reshape(len(start_indices), row_count, *column_indices.shape)


def _check_optical_signal(
    stream: StreamHeader,
    windows: Float64Array,
    rate_hz: float,
    column_map: ColumnMap,
    channel_names: list[str],
    settings: SourceSettings,
) -> Iterator[PlausibilityFinding]:
    """Yield a finding if intensity and optical density are confused, and one if the wavelengths are swapped."""
    is_intensity = column_map.optics.quantity == "intensity"
    density = -np.log(windows) if is_intensity else windows
    pulse = measure_pulse(density, rate_hz, require_coherence=True)
    if is_intensity:
        evidence = _find_density_evidence(windows, rate_hz, pulse)
    else:
        evidence = _find_intensity_evidence(windows, pulse)
    if evidence:
        if is_intensity:
            problem = f"is read as light intensity, but {evidence}, as in optical density. Set {_DENSITY_SETTING_HINT}"
        else:
            problem = f"is read as optical density, but {evidence}, as in light intensity. "
            problem += 'Set source.quantity in lab.toml to "intensity"'
        override_hint = f'or to "{column_map.optics.quantity}" to read it as it is labelled'
        yield PlausibilityFinding(f"{stream} {problem}, {override_hint}.", is_error=settings.quantity is None)
    elif is_intensity and not settings.quantity and _is_possibly_density(windows, pulse):
        yield PlausibilityFinding(
            f"{stream} is read as light intensity, as it is labelled. Its level also fits optical density, and the "
            f"shape of its pulse does not show which it is. If it is optical density, set {_DENSITY_SETTING_HINT}.",
            is_error=False,
        )
    swap_description = _find_swapped_wavelengths(pulse, channel_names)
    if swap_description:
        override_hint = "Set source.swap_wavelengths = false to read it as it is labelled."
        yield PlausibilityFinding(
            f"{stream} {swap_description} {override_hint}", is_error=settings.swap_wavelengths is None
        )


def _find_density_evidence(windows: Float64Array, rate_hz: float, pulse: PulseMeasurements) -> str | None:
    """Return the evidence that the values are not light intensity, if it is clear."""
    max_value = np.fmax.reduce(windows, axis=None)  # ignores NaN
    if abs(max_value - OXYSOFT_PLACEHOLDER) < _PLACEHOLDER_TOLERANCE:
        return f"its maximum is OxySoft's placeholder {OXYSOFT_PLACEHOLDER}"
    is_column_negative = (windows < 0).any(axis=(0, 1))
    is_channel_negative = is_column_negative.any(axis=0)
    if is_channel_negative.any():
        # The noise of a channel without light can be negative in intensity too, but it has no pulse.
        pulsatile_channel_indices = measure_pulse(windows, rate_hz, require_coherence=True).channel_index
        is_pulse_negative = is_channel_negative[pulsatile_channel_indices]
        if is_column_negative.all() or _is_majority(is_pulse_negative, _MIN_PULSE_COUNT, min_fraction=0.5):
            return "most of its channels have negative values"
    return "its values rise sharply at each heartbeat" if _is_skewed(-pulse.slope_skewness) else None


def _find_intensity_evidence(windows: Float64Array, pulse: PulseMeasurements) -> str | None:
    """Return the evidence that the values are not optical density, if it is clear."""
    level = _compute_magnitude_percentile(windows, 50)
    if level > _MAX_DENSITY:
        return f"its values are about {level:.3g}"
    return "its values fall sharply at each heartbeat" if _is_skewed(-pulse.slope_skewness) else None


def _is_possibly_density(windows: Float64Array, pulse: PulseMeasurements) -> bool:
    """Return whether intensity has the level of absolute optical density, and its pulse does not confirm the label."""
    low, high = _ABSOLUTE_DENSITY_RANGE
    is_confirmed = _is_majority(pulse.slope_skewness > _SKEWNESS_THRESHOLD, _MIN_PULSE_COUNT, min_fraction=0.5)
    return not is_confirmed and low <= _compute_magnitude_percentile(windows, 50) <= high


def _find_swapped_wavelengths(pulse: PulseMeasurements, channel_names: list[str]) -> str | None:
    """Describe a clear swap in most channels or in single ones, or return None.

    The pulse is mostly HbO, which absorbs less below 800 nm than above.
    """
    if _is_majority(pulse.amplitude_ratio > _SWAPPED_RATIO, _MIN_PULSE_COUNT, _MIN_SWAPPED_FRACTION):
        return (
            f"has swapped wavelengths: its pulse is {np.median(pulse.amplitude_ratio):.1f} times as large below 800 nm "
            "as above, whereas the pulse of HbO is larger above. Set source.swap_wavelengths = true in lab.toml to "
            "exchange them."
        )
    is_swapped = pulse.amplitude_ratio > _SWAPPED_CHANNEL_RATIO
    swapped_names = [
        name
        for index, name in enumerate(channel_names)
        if _is_majority(is_swapped[pulse.channel_index == index], _MIN_PULSE_COUNT, min_fraction=1)
    ]
    if not swapped_names:
        return None
    listed_names = ", ".join(swapped_names[:_MAX_LISTED_CHANNEL_COUNT])
    return (
        f"has swapped wavelengths in {len(swapped_names)} of its channels ({listed_names}): their pulse is "
        "larger below 800 nm than above. Correct their labels, or give the columns with source.columns in lab.toml."
    )


def _check_haemoglobin(
    stream: StreamHeader, windows: Float64Array, rate_hz: float, column_map: ColumnMap, settings: SourceSettings
) -> Iterator[PlausibilityFinding]:
    """Yield a finding if the magnitude is implausible in the stated unit, and one if HbO and HbR are swapped."""
    level_um = _compute_magnitude_percentile(windows, 90) * column_map.optics.micromolar_per_unit
    min_level_um, max_level_um = _HAEMOGLOBIN_RANGE_UM
    if level_um and not min_level_um <= level_um <= max_level_um:
        yield PlausibilityFinding(
            f"{stream} is read as haemoglobin of about {level_um:.2g} µM, where 0.1 to 100 µM are usual. "
            'Set source.haemoglobin_unit in lab.toml to its unit: "M", "mM", "uM" or "nM".',
            is_error=settings.haemoglobin_unit is None,
        )
    pulse = measure_pulse(windows, rate_hz, require_coherence=False)
    if _is_majority(pulse.amplitude_ratio < 1 / _SWAPPED_RATIO, _MIN_SKEWNESS_COUNT, _MIN_SWAPPED_FRACTION):
        yield PlausibilityFinding(
            f"{stream} has a larger pulse in HbR than in HbO, so its labels or its wavelengths are swapped. If it was "
            "computed from swapped wavelengths, export intensity or optical density instead. Otherwise set "
            "source.swap_wavelengths in lab.toml to true to exchange HbO and HbR, or to false to keep them.",
            is_error=settings.swap_wavelengths is None,
        )


def _compute_magnitude_percentile(windows: Float64Array, percentile: float) -> float:
    """Return a percentile of the magnitudes that are finite and not 0, or 0 if there is none."""
    magnitudes = np.abs(windows[:, ::_PERCENTILE_SAMPLE_STEP])
    magnitudes = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    return float(np.percentile(magnitudes, percentile)) if len(magnitudes) else 0.0


def _is_skewed(skewness: Float64Array) -> bool:
    """Return whether `skewness` is clearly positive in enough pulse measurements."""
    return _is_majority(skewness > _SKEWNESS_THRESHOLD, _MIN_SKEWNESS_COUNT, _MIN_SKEWED_FRACTION)


def _is_majority(votes: BoolArray, min_count: int, min_fraction: float) -> bool:
    """Return whether there are at least `min_count` `votes`, of which at least `min_fraction` are true."""
    return len(votes) >= min_count and bool(votes.mean() >= min_fraction)

"""Convert a simulated study to the records of an OxySoft LSL stream, with its placeholders and bursts."""

from collections.abc import Iterable, Iterator

import numpy as np

from affectloop.acquisition.records import FIRST_TIMESTAMP, Column, Record, Samples, StreamHeader, merge_text_markers
from affectloop.acquisition.simulator.study import NOMINAL_RATE_HZ, SimulatedStudy
from affectloop.acquisition.stages.chunk import Chunk
from affectloop.acquisition.stages.optical_density import OXYSOFT_PLACEHOLDER
from affectloop.core.array_types import Float32Array, Float64Array
from affectloop.core.markers import Marker, encode_marker

BURST_SAMPLE_COUNT = 5  # samples that are delivered and timestamped together
START_UP_S = 1.0  # every optical column holds the placeholder for this long
_MAX_DELIVERY_DELAY_S = 0.004
_BURST_SAMPLE_SPACING_S = 2e-5
_SIGNAL_STREAM_ID = 1
_MARKER_STREAM_ID = 2
_RECEIVER_COUNT = 8
_LED_COUNT = 20
_ORIENTATION_LABELS = ("HEADING", "ROLL", "PITCH")
_MEAN_ORIENTATION_DEG = (180, 0, -5)
_ORIENTATION_NOISE_DEG = 0.2


class OxySoftSimulator:
    """Convert optical density to the columns and timestamps that OxySoft streams.

    Every receiver × LED pair has a column. The 48 columns of the montage's channels hold the signal after
    `START_UP_S`, and the others always hold OxySoft's placeholder. Three orientation columns follow.

    Parameters
    ----------
    study
        Provides the montage, the LEDs and the seed.
    stream_name
        The name of the signal stream.

    Attributes
    ----------
    streams
        The headers of the signal stream and of the marker stream.
    """

    def __init__(self, study: SimulatedStudy, stream_name: str = "OxySoft") -> None:
        self._active_column_indices = _list_active_column_indices(study)
        self._rng = np.random.default_rng([study.seed, 2])
        signal_stream = StreamHeader(
            _SIGNAL_STREAM_ID,
            "signal",
            stream_name,
            _build_columns(study),
            "NIRS",
            "float32",
            NOMINAL_RATE_HZ,
            simulated=True,
        )
        marker_stream = StreamHeader(
            _MARKER_STREAM_ID, "markers", f"{stream_name} simulated pictures", simulated=True, owner=stream_name
        )
        self.streams = (signal_stream, marker_stream)

    def build_records(self, density: Chunk, markers: Iterable[tuple[float, Marker]]) -> Iterator[Record]:
        """Return the records of the next block in order of arrival.

        Parameters
        ----------
        density
            Base-10 optical density from `SignalModel.generate_density`. Its sample count must be a multiple of
            `BURST_SAMPLE_COUNT`.
        markers
            Each marker with its time in seconds, on the clock of `density`.
        """
        values = self._generate_values(density)
        timestamps = self._generate_timestamps(density.times)
        marker_texts = [(FIRST_TIMESTAMP + time_s, encode_marker(marker)) for time_s, marker in markers]
        return merge_text_markers(Samples(_SIGNAL_STREAM_ID, timestamps, values), marker_texts, _MARKER_STREAM_ID)

    def _generate_values(self, density: Chunk) -> Float32Array:
        """Return all columns of the stream, shape (sample, column)."""
        signal_stream, _ = self.streams
        sample_count = len(density.times)
        values = np.full((sample_count, len(signal_stream.columns)), OXYSOFT_PLACEHOLDER, np.float32)
        is_start_up = density.times[:, None] < START_UP_S
        values[:, self._active_column_indices] = np.where(is_start_up, OXYSOFT_PLACEHOLDER, density.values)
        angle_count = len(_ORIENTATION_LABELS)
        orientation_deg = self._rng.normal(_MEAN_ORIENTATION_DEG, _ORIENTATION_NOISE_DEG, (sample_count, angle_count))
        values[:, -angle_count:] = orientation_deg
        return values

    def _generate_timestamps(self, times_s: Float64Array) -> Float64Array:
        """Timestamp each burst when it is delivered, shortly after the true time of its last sample."""
        burst_end_times_s = times_s[BURST_SAMPLE_COUNT - 1 :: BURST_SAMPLE_COUNT]
        delays_s = self._rng.uniform(0, _MAX_DELIVERY_DELAY_S, len(burst_end_times_s))
        delivery_times_s = burst_end_times_s + delays_s
        sample_offsets_s = _BURST_SAMPLE_SPACING_S * np.arange(BURST_SAMPLE_COUNT)
        timestamps: Float64Array = FIRST_TIMESTAMP + (delivery_times_s[:, None] + sample_offsets_s).ravel()
        return timestamps


def _build_columns(study: SimulatedStudy) -> tuple[Column, ...]:
    transmitter_wavelengths_nm = study.led_wavelengths_nm
    if study.is_long_led_first:
        transmitter_wavelengths_nm = transmitter_wavelengths_nm[:, ::-1]
    led_wavelengths_nm = transmitter_wavelengths_nm.ravel()
    labels = [
        f"[24052] Rx{receiver_index + 1} - L{led_index + 1} [{led_wavelengths_nm[led_index]:.0f}nm]"
        for receiver_index in range(_RECEIVER_COUNT)
        for led_index in range(_LED_COUNT)
    ]
    return tuple(Column(label) for label in (*labels, *_ORIENTATION_LABELS))


def _list_active_column_indices(study: SimulatedStudy) -> list[int]:
    """Return the stream's column for each channel's shorter wavelength, and then for each channel's longer one."""
    led_offsets = (1, 0) if study.is_long_led_first else (0, 1)
    column_indices = []
    for led_offset in led_offsets:
        for channel in study.montage.channels:
            led_index = 2 * (channel.source - 1) + led_offset
            column_indices.append((channel.detector - 1) * _LED_COUNT + led_index)
    return column_indices


def generate_oxysoft_records(
    study: SimulatedStudy, stream_name: str = "OxySoft", with_markers: bool = True
) -> Iterator[Record]:
    """Yield the records of a whole study, starting with the stream headers.

    Parameters
    ----------
    study
        The study to simulate.
    stream_name
        The name of the signal stream.
    with_markers
        Whether to include the marker stream. The signal is the same without it.
    """
    simulator = OxySoftSimulator(study, stream_name)
    signal_stream, marker_stream = simulator.streams
    yield signal_stream
    if with_markers:
        yield marker_stream
    for density, markers in study.generate_blocks():
        yield from simulator.build_records(density, markers if with_markers else ())

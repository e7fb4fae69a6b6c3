"""Synthetic OxySoft streams of any cap."""

import numpy as np

from affectloop.acquisition.records import Column, StreamHeader
from affectloop.acquisition.stages.optical_density import OXYSOFT_PLACEHOLDER
from tests.support.synthetic_signals import MONTAGE, make_density, make_timestamps

ALL_PAIRS = [(source, detector) for detector in range(1, 9) for source in range(1, 11)]
PAIRS_2X12 = {(channel.source, channel.detector) for channel in MONTAGE.channels}
PAIRS_2X11 = (PAIRS_2X12 - {(2, 3), (3, 3), (7, 7), (8, 8)}) | {(4, 3), (9, 7)}
DENSITY_COLUMNS = [
    Column(f"[1] Rx{detector} - L{2 * source - 1 + wavelength_index} [{wavelength_nm}nm]")
    for source, detector in ALL_PAIRS
    for wavelength_index, wavelength_nm in enumerate((760, 850))
]


def make_oxysoft_stream(columns=DENSITY_COLUMNS, name="OxySoft"):
    return StreamHeader(1, "signal", name, tuple(columns), "NIRS", "float32", 10.0)


def make_oxysoft_density(levels, times=None):
    """Return values for `DENSITY_COLUMNS`. `levels` is a set of pairs, or their base-10 densities by pair."""
    if times is None:
        times = make_timestamps(duration_s=2)
    if not isinstance(levels, dict):
        levels = dict.fromkeys(levels, 1.5)
    changes = (make_density(times) - 1) / np.log(10)
    values = np.full((len(times), len(DENSITY_COLUMNS)), OXYSOFT_PLACEHOLDER, np.float32)
    for index, pair in enumerate(sorted(levels)):
        for wavelength_index in (0, 1):
            stream_column = 2 * ALL_PAIRS.index(pair) + wavelength_index
            change_column = 24 * wavelength_index + index % 24
            values[:, stream_column] = levels[pair] + changes[:, change_column]
    return values


def make_haemoglobin_columns(pairs):
    return [
        Column(f"Rx{detector} - Tx{source} {chromophore}", unit="umol")
        for source, detector in pairs
        for chromophore in ("O2Hb", "HHb")
    ]

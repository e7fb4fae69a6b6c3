"""Synthetic signals with known features, and helpers that run the engine on them."""

from pathlib import Path

import h5py
import numpy as np
from mne.preprocessing.nirs._beer_lambert_law import _load_absorption

from affectloop.acquisition.engine import Engine
from affectloop.acquisition.formats.recording import build_records
from affectloop.acquisition.records import Column, Samples
from affectloop.core.cap_templates import build_brite24_layout
from affectloop.core.config.settings import Settings
from affectloop.core.events import Epoch

MONTAGE = build_brite24_layout().build_montage()
CHANNEL_COUNT = len(MONTAGE.channels)
COLUMNS = [Column(f"{name} {nm}", "optical_density_ln") for nm in (760, 850) for name in MONTAGE.channel_names]
ONSETS = [(40.0, "positive"), (65.0, "negative"), (90.0, "positive")]


def convert_to_density(hbo, hbr):
    """Convert µM to natural-log density with MNE's coefficients, at 30 mm and a pathlength factor of 6."""
    absorption_per_um = _load_absorption([760, 850]) * 0.03 * 6 * 1e-3
    densities = [hbo * hbo_absorption + hbr * hbr_absorption for hbo_absorption, hbr_absorption in absorption_per_um]
    return np.hstack(densities)


def make_haemoglobin(times):
    """Return HbO and HbR in µM: slow waves and a pulse, which are the same function of time at any rate."""
    rng = np.random.default_rng(0)
    frequencies_hz = rng.uniform(0.015, 0.08, (4, CHANNEL_COUNT))
    phases = rng.uniform(0, 6, (4, CHANNEL_COUNT))
    waves = zip(frequencies_hz, phases, strict=True)
    slow_waves = sum(0.3 * np.sin(2 * np.pi * frequency_hz * times[:, None] + phase) for frequency_hz, phase in waves)
    pulse = 0.3 * np.sin(2 * np.pi * 1.1 * times)[:, None]
    return slow_waves + pulse, -0.3 * slow_waves


def make_density(times):
    """Return the natural-log density of `make_haemoglobin`, of shape (sample, column), around a level of 1."""
    return 1 + convert_to_density(*make_haemoglobin(times))


def make_timestamps(rate_hz=10.0, duration_s=110.0):
    return np.arange(round(duration_s * rate_hz)) / rate_hz


def make_records(times=None, values=None, markers=ONSETS, columns=COLUMNS):
    """Return the headers of a signal (id 1) and a marker stream (id 2), followed by their samples."""
    if times is None:
        times = make_timestamps()
    if values is None:
        values = make_density(times)
    return build_records(Path("made"), columns, times, values, markers)


def split_into_chunks(records, chunk_sizes):
    """Yield `records` with their samples split into chunks, whose sizes come from the iterator `chunk_sizes`."""
    for record in records:
        if not isinstance(record, Samples):
            yield record
            continue
        start_index = 0
        while start_index < len(record.timestamps):
            rows = slice(start_index, start_index + next(chunk_sizes))
            yield Samples(record.stream_id, record.timestamps[rows], record.values[rows])
            start_index = rows.stop


def collect_events(records, event_type=Epoch, montage=MONTAGE, **overrides):
    """Run a new engine on `records`, with `overrides` by settings section, and return its events of `event_type`."""
    engine = Engine(Settings().apply_overrides(overrides), montage, should_emit_traces=True)
    events = []
    for record in records:
        events.extend(engine.process_record(record))
    events.extend(engine.finish_session())
    return [event for event in events if isinstance(event, event_type)]


def collect_features(records, **options):
    """Return the features, of shape (trial, feature), and assert that no trial is rejected."""
    epochs = collect_events(records, **options)
    assert [epoch.reason for epoch in epochs] == [None] * len(epochs)
    return np.array([epoch.features for epoch in epochs])


def collect_rejection_reasons(records, **options):
    return [epoch.reason for epoch in collect_events(records, **options)]


def write_snirf(path, times=None, order=None, edits=()):
    """Write a Brite-24 intensity file in the column `order`. `edits` replace datasets under /nirs; None removes one."""
    if times is None:
        times = make_timestamps()
    if order is None:
        order = range(2 * CHANNEL_COUNT)
    datasets = {
        "metaDataTags/TimeUnit": "s",
        "metaDataTags/LengthUnit": "mm",
        "probe/wavelengths": [760.0, 850.0],
        "probe/sourcePos3D": [MONTAGE.sources[number] for number in range(1, 11)],
        "probe/detectorPos3D": [MONTAGE.detectors[number] for number in range(1, 9)],
        "data1/time": times,
        "data1/dataTimeSeries": np.exp(-make_density(times))[:, order],
    }
    for number, column in enumerate(order, 1):
        channel = MONTAGE.channels[column % CHANNEL_COUNT]
        group = f"data1/measurementList{number}"
        datasets[f"{group}/sourceIndex"] = channel.source
        datasets[f"{group}/detectorIndex"] = channel.detector
        datasets[f"{group}/dataType"] = 1
        datasets[f"{group}/wavelengthIndex"] = column // CHANNEL_COUNT + 1
    for number, label in enumerate(("positive", "negative"), 1):
        datasets[f"stim{number}/name"] = label
        datasets[f"stim{number}/data"] = [[onset, 14, 1] for onset, text in ONSETS if text == label]
    with h5py.File(path, "w") as file:
        for key, value in (datasets | dict(edits)).items():
            if value is not None:
                file[f"nirs/{key}"] = value
    return path

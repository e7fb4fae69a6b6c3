"""Write a simulated study as a SNIRF file of light intensity, with the event names of the first paper's data set."""

from datetime import datetime
from pathlib import Path

import numpy as np

from affectloop.acquisition.channels.column_mapping import NOMINAL_WAVELENGTHS_NM
from affectloop.acquisition.formats.snirf.writer import SnirfMeasurement, SnirfStimulus, write_measurement
from affectloop.acquisition.simulator.signal_model import STIMULUS_DURATION_S
from affectloop.acquisition.simulator.study import SimulatedStudy
from affectloop.core.errors import RecordingError


def write_study_snirf(study: SimulatedStudy, path: Path) -> None:
    """Generate the signal of `study` and write it to the new file `path`.

    Raises
    ------
    RecordingError
        If `path` exists, does not end in .snirf, or cannot be written.
    """
    if path.exists():
        raise RecordingError(f"{path} already exists, and a recording is never overwritten. Choose another --out.")
    if path.suffix.lower() != ".snirf":
        raise RecordingError(f"{path} does not end in .snirf. Choose another --out.")
    chunks = [block.density for block in study.generate_blocks()]
    times_s = np.concatenate([chunk.times for chunk in chunks])
    intensity = 10 ** -np.concatenate([chunk.values for chunk in chunks])
    measurement = SnirfMeasurement(study.montage, times_s, intensity, study.wavelengths_nm, NOMINAL_WAVELENGTHS_NM)
    stimuli = [SnirfStimulus(trial.condition, trial.onset_s, STIMULUS_DURATION_S) for trial in study.trials]
    write_measurement(
        path,
        measurement,
        stimuli,
        subject_id=f"simulated-{study.seed}",
        start_time=datetime.now().astimezone(),
        simulated=True,
    )

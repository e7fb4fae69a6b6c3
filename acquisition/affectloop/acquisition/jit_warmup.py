"""Compiling the numba kernels before a session starts, so that compilation does not delay a trial."""

import numpy as np

from affectloop.acquisition.engine import Engine
from affectloop.acquisition.records import Column, Record, Samples, StreamHeader, build_text_sample
from affectloop.core.config.settings import Settings
from affectloop.core.montage import MontageLayout


def compile_kernels() -> None:
    """Compile the engine's kernels by processing one synthetic trial.

    This takes several seconds on the first call after installation. Later calls load the kernels from numba's cache.
    """
    times = np.arange(0, 45, 0.2)
    values = np.outer(np.sin(7 * times), [0.01, 0.01])
    columns = (Column("S1_D1 760", "optical_density"), Column("S1_D1 850", "optical_density"))
    # numba compiles a kernel for each data type, so the signal has samples of both floating-point types.
    records: list[Record] = [
        StreamHeader(1, "signal", "", columns, format="double64", rate_hz=5.0),
        StreamHeader(2, "markers", ""),
        build_text_sample(2, 31.0, "positive"),
        Samples(1, times[:9], values[:9].astype(np.float32)),
        Samples(1, times[9:], values[9:]),
    ]
    single_channel_montage = MontageLayout("", [(1, 1)], {}, {}).build_montage(30.0)
    engine = Engine(Settings(), single_channel_montage, should_emit_traces=True)
    for record in records:
        list(engine.process_record(record))

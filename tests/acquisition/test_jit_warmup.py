"""Compilation of the numba kernels before a session."""

import subprocess
import sys

from tests.support.paths import REPOSITORY_DIRECTORY

# This runs in a separate process, in which no other test has compiled a kernel.
SCRIPT = """
import gc
import itertools

from numba.core.registry import CPUDispatcher

from affectloop.acquisition.jit_warmup import compile_kernels
from tests.support.synthetic_signals import (
    collect_events, make_density, make_records, make_timestamps, split_into_chunks
)

def collect_compiled_signatures():
    kernels = [instance for instance in gc.get_objects() if type(instance) is CPUDispatcher]
    return {(kernel.__name__, str(signature)) for kernel in kernels for signature in kernel.signatures}

compile_kernels()
initial_signatures = collect_compiled_signatures()
assert len(initial_signatures) > 10, initial_signatures

times = make_timestamps()
for dtype, scale, chunk_size, use_regression in [("f4", 1, 1, False), ("f8", 1, 7, True), ("i4", 1e4, 500, False)]:
    values = (make_density(times) * scale).astype(dtype)
    values[:, 3] = 0
    records = split_into_chunks(make_records(times, values), itertools.repeat(chunk_size))
    epochs = collect_events(records, signal={"short_channel_regression": use_regression, "reject_um": 1e9})
    assert [epoch.status for epoch in epochs] == ["ok"] * 3

final_signatures = collect_compiled_signatures()
assert final_signatures == initial_signatures, final_signatures - initial_signatures
"""


def test_session_compiles_no_kernel_after_warmup():
    completed_process = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=REPOSITORY_DIRECTORY, capture_output=True, text=True
    )
    assert completed_process.returncode == 0, completed_process.stderr

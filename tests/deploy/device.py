"""A fake OxySoft that streams a synthetic signal, and prints its first timestamp.

The signal starts 40 s in the past, so a session needs no warm-up.
"""

import time

import numpy as np
import pylsl

from affectloop.acquisition.lsl.player import open_outlet
from affectloop.acquisition.records import StreamHeader
from affectloop.core.clock import PlaybackTiming
from tests.support import synthetic_signals

RATE_HZ = 10.0
BACKLOG_S = 40
DURATION_S = 300

header = StreamHeader(1, "signal", "OxySoft", tuple(synthetic_signals.COLUMNS), "NIRS", "float32", RATE_HZ)
outlet = open_outlet(header, "OxySoft", PlaybackTiming())
assert outlet.wait_for_consumers(120)
start_time = pylsl.local_clock() - BACKLOG_S
sample_count = 0
print(start_time, flush=True)
while sample_count < DURATION_S * RATE_HZ:
    due_sample_count = int((pylsl.local_clock() - start_time) * RATE_HZ)
    times = np.arange(sample_count, due_sample_count) / RATE_HZ
    if len(times):
        outlet.push_chunk(synthetic_signals.make_density(times), (start_time + times).tolist())
    sample_count += len(times)
    time.sleep(0.1)

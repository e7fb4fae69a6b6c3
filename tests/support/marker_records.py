"""Marker records, merged with a synthetic signal."""

import numpy as np

from affectloop.acquisition.records import FIRST_TIMESTAMP, Samples, build_text_sample
from tests.support.synthetic_signals import make_density, make_records, make_timestamps


def make_marker_record(time_s, text="positive", stream_id=2):
    """Return one marker whose timestamp is the session time `time_s`."""
    return build_text_sample(stream_id, FIRST_TIMESTAMP + time_s, text)


def merge_with_signal(arrivals, timestamps=None):
    """Return the synthetic signal's records, with each record of `arrivals` inserted at its arrival time.

    `arrivals` are pairs of a time and a record, in order. `timestamps` replace the samples' session times, but the
    arrival times still refer to the original ones.
    """
    times = make_timestamps()
    values = make_density(times)
    if timestamps is None:
        timestamps = times
    lsl_timestamps = FIRST_TIMESTAMP + timestamps
    records = make_records(markers=[])[:2]  # the stream headers
    start_index = 0
    for arrival_s, record in arrivals:
        stop_index = np.searchsorted(times, arrival_s)
        if stop_index > start_index:
            records.append(Samples(1, lsl_timestamps[start_index:stop_index], values[start_index:stop_index]))
        records.append(record)
        start_index = stop_index
    if start_index < len(times):
        records.append(Samples(1, lsl_timestamps[start_index:], values[start_index:]))
    return records

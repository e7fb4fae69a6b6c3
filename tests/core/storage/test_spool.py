import contextlib
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from affectloop.core.storage import spool
from affectloop.core.storage.spool import Spool

FRACTION = st.floats(0, 1)
OFFSET_FRACTION = st.one_of(st.just(1.0), FRACTION)  # 1.0 appends
STEP = st.tuples(OFFSET_FRACTION, st.binary(max_size=40), FRACTION, FRACTION)


@given(st.lists(STEP))
def test_spool_equals_bytearray_under_any_writes_and_spills(steps):
    expected = bytearray()
    with mock.patch.multiple(spool, RESIDENT_BYTES=16, _MIN_SPILL_BYTES=8), contextlib.closing(Spool()) as actual:
        for offset_fraction, data, start_fraction, stop_fraction in steps:
            offset = int(offset_fraction * len(expected))
            actual.write(offset, data)
            expected[offset:] = data
            if len(data) % 2:
                actual.move_to_disk()
            start = int(start_fraction * len(expected))
            stop = int(stop_fraction * len(expected))
            assert actual.read() == expected
            assert actual.read(start, stop) == expected[start:stop]

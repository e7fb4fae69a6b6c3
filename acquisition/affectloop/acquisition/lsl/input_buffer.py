"""A buffer for the records that LSL delivers before the session is ready to record them."""

import threading
from collections.abc import Callable
from typing import Any

import pylsl
from numpy.typing import NDArray

from affectloop.acquisition.montage_selection import collect_samples
from affectloop.acquisition.records import Record, StreamHeader
from affectloop.core.events import Alarm

RecordHandler = Callable[[Record, float], None]


class InputBuffer:
    """Keep records with their LSL arrival times until `attach_handler`, and forward them directly from then on.

    Attributes
    ----------
    alarms
        The stream manager's alarms from before the bus was opened. The owner appends and publishes them.
    """

    def __init__(self) -> None:
        self.alarms: list[Alarm] = []
        self._buffered_records: list[tuple[Record, float]] = []
        self._handle_record: RecordHandler | None = None
        self._lock = threading.Lock()

    def add_record(self, record: Record) -> None:
        """Buffer or forward `record`. Any inlet's thread may call this."""
        arrival_time = pylsl.local_clock()
        if self._handle_record is None:  # checked twice, so that no lock is needed once the handler is attached
            with self._lock:
                if self._handle_record is None:
                    self._buffered_records.append((record, arrival_time))
                    return
        self._handle_record(record, arrival_time)

    def collect_samples(self, stream: StreamHeader) -> NDArray[Any]:
        """Return the buffered values of `stream`, of shape (sample, column). They stay in the buffer."""
        with self._lock:
            records = [record for record, _ in self._buffered_records]
        return collect_samples(records, stream)

    def attach_handler(self, handle_record: RecordHandler) -> None:
        """Pass the buffered records, and then all later ones, to `handle_record` with their LSL arrival times."""
        with self._lock:
            for record, arrival_time in self._buffered_records:
                handle_record(record, arrival_time)
            self._buffered_records.clear()
            self._handle_record = handle_record

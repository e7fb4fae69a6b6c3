"""The conversion of the markers and gaze that the presenter uploads over the bus into records."""

import math
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal
from xml.etree import ElementTree

import numpy as np
import pylsl
from numpy.typing import NDArray

from affectloop.acquisition.lsl.inlet_reader import CLOCK_OFFSET_INTERVAL_S
from affectloop.acquisition.records import ClockOffset, Record, Samples, StreamHeader, StreamRole, repair_xml
from affectloop.core.array_types import Float64Array
from affectloop.core.bus.presenter_protocol import (
    GAZE_COLUMN_COUNT,
    GAZE_DTYPE,
    PRESENTER_REPLACEMENT_TIMEOUT_S,
    GazeBatch,
    MarkerBatch,
    Upload,
    UploadReceipt,
)
from affectloop.core.markers import build_owned_source_id
from affectloop.core.presenter_streams import describe_gaze_stream, describe_marker_stream

SampleCounts = Counter[tuple[str, StreamRole]]  # by presenter id and role

_UPLOAD_ELEMENT = "affectloop_upload"  # in the XDF stream header, with the presenter's id and the first sample's index
_OFFSET_RESOLUTION_S = 0.0005


@dataclass
class _RecordedStream:
    """A presenter's stream in the recording, with its last recorded clock offset and the LSL time of that record."""

    id: int
    offset_s: float = math.nan
    offset_record_time: float = -math.inf


@dataclass
class _AdmittedPresenter:
    presenter_id: str
    last_upload_time: float = -math.inf
    streams: dict[StreamRole, _RecordedStream] = field(default_factory=dict)


def count_uploaded_samples(records: Iterable[Record]) -> SampleCounts:
    """Return, for each presenter's stream in a recording, the index of the sample that follows its last one."""
    counts = SampleCounts()
    keys_by_stream_id: dict[int, tuple[str, StreamRole]] = {}
    for record in records:
        if isinstance(record, Samples) and record.stream_id in keys_by_stream_id:
            counts[keys_by_stream_id[record.stream_id]] += len(record.timestamps)
        elif isinstance(record, StreamHeader):
            element = ElementTree.fromstring(record.xml).find(_UPLOAD_ELEMENT)
            if element is not None:
                key = (element.findtext("presenter_id", ""), record.role)
                keys_by_stream_id[record.id] = key
                counts[key] = int(element.findtext("first_index", "0"))
    return counts


class PresenterReceiver:
    """Turn the uploads of one presenter at a time into records, and confirm each only once it is recorded.

    Parameters
    ----------
    session_id, signal_name
        The session's id and the signal stream's name, from which the streams' source ids and names are built.
    allocate_stream_id
        Returns an id that no stream of the recording has.
    handle_record
        Records and processes a record, given its LSL arrival time.
    handle_presenter_exit
        Is called when a presenter that has sent markers exits, dies or is replaced.
    sample_counts
        What the recording has already, from `count_uploaded_samples`.

    Attributes
    ----------
    failure
        An exception from the callbacks, for the owner to raise on its own thread.
    """

    def __init__(
        self,
        session_id: str,
        signal_name: str,
        allocate_stream_id: Callable[[], int],
        handle_record: Callable[[Record, float], None],
        handle_presenter_exit: Callable[[], None],
        sample_counts: SampleCounts,
    ) -> None:
        self.failure: Exception | None = None
        self._receiver_id = secrets.token_hex(8)
        self._session_id = session_id
        self._signal_name = signal_name
        self._allocate_stream_id = allocate_stream_id
        self._handle_record = handle_record
        self._handle_presenter_exit = handle_presenter_exit
        self._sample_counts = sample_counts
        self._connection: _AdmittedPresenter | None = None
        self._disconnected_presenter_id: str | None = None
        self._is_closed = False
        self._lock = threading.Lock()  # acquired before the locks of the callbacks

    @property
    def silence_s(self) -> float | None:
        """The time since the connected presenter's last upload, or None if no presenter is connected."""
        connection = self._connection
        return time.monotonic() - connection.last_upload_time if connection else None

    def handle_upload(self, upload: Upload) -> UploadReceipt | None:
        """Record the new samples of `upload`, and return the receipt. Return None after `close` or a failure."""
        received_at = pylsl.local_clock()
        with self._lock:
            if self._is_closed or self.failure:
                return None
            try:
                status = self._record_upload(upload, received_at)
            except Exception as error:
                self.failure = error
                return None
            return UploadReceipt(
                status=status,
                receiver_id=self._receiver_id,
                sent_at=upload.sent_at,
                received_at=received_at,
                replied_at=pylsl.local_clock(),
                marker_count=self._sample_counts[upload.presenter_id, "markers"],
                gaze_count=self._sample_counts[upload.presenter_id, "gaze"],
            )

    def handle_disconnection(self, presenter_id: str) -> None:
        """End the connection of `presenter_id`, if that is the admitted presenter."""
        with self._lock:
            if self._is_closed or not self._connection or self._connection.presenter_id != presenter_id:
                return
            try:
                self._end_connection()
            except Exception as error:
                self.failure = error

    def close(self) -> None:
        """Wait for the upload in progress, and ignore all later ones."""
        with self._lock:
            self._is_closed = True

    def _record_upload(self, upload: Upload, received_at: float) -> Literal["accepted", "busy", "closed"]:
        """Admit the sender of `upload` if possible, record its new samples, and return the receipt's status."""
        if self._connection and self._connection.presenter_id != upload.presenter_id:
            if time.monotonic() < self._connection.last_upload_time + PRESENTER_REPLACEMENT_TIMEOUT_S:
                return "busy"
            self._end_connection()
        if upload.is_last and not self._connection and upload.presenter_id == self._disconnected_presenter_id:
            return "closed"  # a repeated last upload
        connection = self._connection or _AdmittedPresenter(upload.presenter_id)
        connection.last_upload_time = time.monotonic()
        self._connection = connection
        if upload.receiver_id == self._receiver_id:
            if upload.markers:
                self._record_batch(connection, upload, upload.markers, received_at)
            if upload.gaze:
                self._record_batch(connection, upload, upload.gaze, received_at)
        if upload.is_last:
            self._end_connection()
            return "closed"
        return "accepted"

    def _end_connection(self) -> None:
        assert self._connection
        self._disconnected_presenter_id = self._connection.presenter_id
        self._connection = None
        if self._sample_counts[self._disconnected_presenter_id, "markers"]:
            self._handle_presenter_exit()

    def _record_batch(
        self, connection: _AdmittedPresenter, upload: Upload, batch: MarkerBatch | GazeBatch, received_at: float
    ) -> None:
        """Record the samples of `batch` that the recording lacks, after a header and a clock offset where needed."""
        role: StreamRole = "markers" if isinstance(batch, MarkerBatch) else "gaze"
        timestamps, values = _unpack_batch(batch)
        recorded_count = self._sample_counts[upload.presenter_id, role]
        first_index = max(recorded_count, batch.first_index)
        repeat_count = first_index - batch.first_index
        if repeat_count >= len(timestamps):
            return
        # `count_uploaded_samples` requires a stream's samples to be consecutive, so a gap starts a new stream.
        if role not in connection.streams or first_index > recorded_count:
            stream_id = self._allocate_stream_id()
            xml = self._build_header_xml(upload, batch, first_index)
            stream = StreamHeader.from_xml(stream_id, role, xml)
            connection.streams[role] = _RecordedStream(stream.id)
            self._handle_record(stream, received_at)
        recorded_stream = connection.streams[role]
        self._record_offset(recorded_stream, upload.clock_offset_s, received_at)
        new_samples = Samples(recorded_stream.id, timestamps[repeat_count:], values[repeat_count:])
        self._handle_record(new_samples, received_at)
        self._sample_counts[upload.presenter_id, role] = batch.first_index + len(timestamps)

    def _record_offset(self, stream: _RecordedStream, offset_s: float, now: float) -> None:
        """Record `offset_s` if it has changed, or if the last offset is older than `CLOCK_OFFSET_INTERVAL_S`."""
        is_unchanged = abs(offset_s - stream.offset_s) < _OFFSET_RESOLUTION_S
        if is_unchanged and now < stream.offset_record_time + CLOCK_OFFSET_INTERVAL_S:
            return
        stream.offset_s = offset_s
        stream.offset_record_time = now
        self._handle_record(ClockOffset(stream.id, now - offset_s, offset_s), now)

    def _build_header_xml(self, upload: Upload, batch: MarkerBatch | GazeBatch, first_index: int) -> str:
        """Return the LSL description of a presenter's stream, with its host, its id and the first sample's index."""
        source_id = build_owned_source_id(upload.presenter_id, self._session_id)
        if isinstance(batch, GazeBatch):
            info = describe_gaze_stream(self._signal_name, source_id, batch.format)
        else:
            info = describe_marker_stream(self._signal_name, source_id)
        header = ElementTree.fromstring(repair_xml(info.as_xml()))
        for element in header.iterfind("hostname"):
            element.text = upload.hostname
        element = ElementTree.SubElement(header, _UPLOAD_ELEMENT)
        ElementTree.SubElement(element, "presenter_id").text = upload.presenter_id
        ElementTree.SubElement(element, "first_index").text = str(first_index)
        return ElementTree.tostring(header, encoding="unicode")


def _unpack_batch(batch: MarkerBatch | GazeBatch) -> tuple[Float64Array, NDArray[Any]]:
    """Return the timestamps and the values, shaped (sample, column), in the form that an LSL inlet gives them."""
    if isinstance(batch, GazeBatch):
        rows = np.frombuffer(batch.rows, GAZE_DTYPE).reshape(-1, GAZE_COLUMN_COUNT)
        return rows[:, 0], rows[:, 1:].astype(np.float32)
    timestamps = np.array([timestamp for timestamp, _ in batch.samples])
    texts = np.array([[text.encode()] for _, text in batch.samples], dtype=object)
    return timestamps, texts

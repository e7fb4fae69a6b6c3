"""Upload the presenter's markers and gaze to acquisition, and resend them until it confirms their recording."""

import secrets
import socket
import threading
import time
from collections import deque
from typing import Literal

import msgspec
import numpy as np
import pylsl
import zmq

from affectloop.core.array_types import Float64Array
from affectloop.core.bus.presenter_protocol import (
    GAZE_COLUMN_COUNT,
    GAZE_DTYPE,
    GazeBatch,
    GazeFormat,
    MarkerBatch,
    Upload,
    UploadReceipt,
)
from affectloop.core.bus.subscriber import connect_socket
from affectloop.stimulus.connection.clock_offset import ClockOffsetEstimator

MAX_PENDING_GAZE_COUNT = 1_200_000  # 10 minutes at 2,000 Hz, in 29 MB; older samples are discarded
_MIN_EXCHANGE_COUNT = 16  # the exchanges that must have measured the clock offset before any sample is sent
_MAX_MARKER_BATCH_SIZE = 100
_MAX_GAZE_BATCH_SIZE = 2000
_GAZE_ROW_SIZE = np.dtype(GAZE_DTYPE).itemsize * GAZE_COLUMN_COUNT
_HEARTBEAT_INTERVAL_S = 0.05
_REPLY_TIMEOUT_S = 1.0
_POLL_INTERVAL_MS = 20
_SOCKET_OPTIONS = {
    zmq.IMMEDIATE: 1,  # the socket is writable only while it is connected
    zmq.SNDHWM: 2,
    # Reconnect after a network outage: TCP's exponential backoff would delay the recovery by up to the outage's length.
    zmq.TCP_MAXRT: 4000,
    zmq.CONNECT_TIMEOUT: 2000,
}

_receipt_decoder = msgspec.json.Decoder(UploadReceipt)

UploaderStatus = Literal["disconnected", "connected", "busy", "not_live", "closed"]


class StreamUploader:
    """Queue samples without blocking, and upload them from a thread, so that no frame waits for the network.

    Parameters
    ----------
    address, keys_directory
        The bus's address, and the directory of its keys.
    session_id
        The only session that may record the samples.

    Attributes
    ----------
    presenter_id
        A random id, by which acquisition distinguishes this presenter from others.
    status
        "busy" and "not_live" are as in `UploadReceipt`. It is "closed" once the thread has ended.
    gaze_format
        Must be set before `add_gaze` is called.
    failure
        The exception that ended the thread, for the owner to raise.
    """

    def __init__(self, address: str, keys_directory: str | None, session_id: str) -> None:
        self.presenter_id = secrets.token_hex(8)
        self.status: UploaderStatus = "disconnected"
        self.gaze_format: GazeFormat | None = None
        self.failure: Exception | None = None
        self._session_id = session_id
        self._hostname = socket.gethostname()
        self._receiver_id: str | None = None
        self._offset_estimator = ClockOffsetEstimator()
        self._lock = threading.Lock()  # guards the pending samples and their indices
        self._pending_markers: deque[tuple[float, str]] = deque()
        self._first_marker_index = 0
        self._pending_gaze_bytes = bytearray()
        self._first_gaze_index = 0
        self._is_finishing = False
        self._is_aborted = False
        self._wake_event = threading.Event()
        self._socket = connect_socket(zmq.DEALER, address, keys_directory, _SOCKET_OPTIONS)
        self._thread = threading.Thread(target=self._run_upload_loop, name="uploader", daemon=True)
        self._thread.start()

    @property
    def pending_marker_count(self) -> int:
        """The number of markers that acquisition has not confirmed."""
        return len(self._pending_markers)

    @property
    def pending_gaze_count(self) -> int:
        """The number of gaze samples that acquisition has not confirmed."""
        return len(self._pending_gaze_bytes) // _GAZE_ROW_SIZE

    @property
    def recorded_marker_count(self) -> int:
        """The number of markers that acquisition has confirmed."""
        return self._first_marker_index

    def add_marker(self, text: str, timestamp: float) -> int:
        """Queue a marker with its LSL time, and return its index."""
        with self._lock:
            index = self._first_marker_index + len(self._pending_markers)
            self._pending_markers.append((timestamp, text))
        self._wake_event.set()
        return index

    def add_gaze(self, samples: Float64Array) -> None:
        """Queue `samples`, shape (sample, 3) with LSL time, x and y, for the next heartbeat's upload."""
        with self._lock:
            self._pending_gaze_bytes += samples.astype(GAZE_DTYPE).tobytes()
            self._discard_gaze(self.pending_gaze_count - MAX_PENDING_GAZE_COUNT)

    def request_finish(self) -> None:
        """Tell acquisition, after the pending samples, that the presenter is exiting."""
        self._is_finishing = True
        self._wake_event.set()

    def close(self) -> None:
        """Stop the thread immediately, without sending the pending samples."""
        self._is_aborted = True
        self._wake_event.set()
        self._thread.join()

    def _run_upload_loop(self) -> None:
        """Send uploads until closed. Only this method's thread uses the socket and the offset estimator."""
        try:
            while not self._is_aborted and self.status != "closed":
                self._wake_event.clear()
                self._send_next_upload()
                if not self._has_urgent_work():
                    self._wake_event.wait(_HEARTBEAT_INTERVAL_S)
        except Exception as error:
            self.failure = error
        finally:
            self.status = "closed"
            self._socket.close()

    def _has_urgent_work(self) -> bool:
        """Return whether the next upload must be sent without waiting for the heartbeat interval."""
        has_backlog = bool(self._pending_markers) or self.pending_gaze_count >= _MAX_GAZE_BATCH_SIZE
        return self.status == "connected" and (has_backlog or self._is_finishing or not self._is_synchronised())

    def _is_synchronised(self) -> bool:
        return self._offset_estimator.exchange_count >= _MIN_EXCHANGE_COUNT

    def _send_next_upload(self) -> None:
        """Send one upload, and handle receipts until the matching one arrives or the timeout expires."""
        upload = self._build_upload()
        try:
            self._socket.send(msgspec.json.encode(upload), zmq.NOBLOCK)
        except zmq.Again:
            self.status = "disconnected"
            return
        deadline = time.monotonic() + _REPLY_TIMEOUT_S
        while not self._is_aborted:
            if self._socket.poll(_POLL_INTERVAL_MS):
                payload = self._socket.recv()
                returned_at = pylsl.local_clock()
                if not payload:  # the bus sends empty messages to test the connection
                    continue
                receipt = _receipt_decoder.decode(payload)
                self._handle_receipt(receipt)
                # The receipt of an earlier upload was delayed, so it would bound the clock offset only loosely.
                if receipt.sent_at == upload.sent_at:
                    self._offset_estimator.add_exchange(
                        receipt.sent_at, receipt.received_at, receipt.replied_at, returned_at
                    )
                    return
            elif time.monotonic() > deadline or not self._socket.poll(0, zmq.POLLOUT):
                self.status = "disconnected"
                return

    def _build_upload(self) -> Upload:
        """Return the next upload, which has no samples until the clock offset is known."""
        # Read before the queues, so that every sample that was added before `request_finish` counts as pending.
        is_finishing = self._is_finishing
        markers = None
        gaze = None
        clock_offset_s = 0.0
        with self._lock:
            is_last = is_finishing and not self._pending_markers and not self._pending_gaze_bytes
            if self._is_synchronised():
                clock_offset_s = self._offset_estimator.estimate_offset_s()
                if self._pending_markers:
                    marker_rows = list(self._pending_markers)[:_MAX_MARKER_BATCH_SIZE]
                    markers = MarkerBatch(self._first_marker_index, marker_rows)
                if self._pending_gaze_bytes and self.gaze_format:
                    rows = bytes(self._pending_gaze_bytes[: _MAX_GAZE_BATCH_SIZE * _GAZE_ROW_SIZE])
                    gaze = GazeBatch(self._first_gaze_index, self.gaze_format, rows)
        return Upload(
            session=self._session_id,
            presenter_id=self.presenter_id,
            hostname=self._hostname,
            sent_at=pylsl.local_clock(),
            receiver_id=self._receiver_id,
            clock_offset_s=clock_offset_s,
            markers=markers,
            gaze=gaze,
            is_last=is_last,
        )

    def _handle_receipt(self, receipt: UploadReceipt) -> None:
        """Discard the samples that `receipt` confirms. If acquisition has restarted, reset the clock offset."""
        if receipt.receiver_id != self._receiver_id:
            self._receiver_id = receipt.receiver_id
            self._offset_estimator = ClockOffsetEstimator()
        with self._lock:
            while self._pending_markers and self._first_marker_index < receipt.marker_count:
                self._pending_markers.popleft()
                self._first_marker_index += 1
            self._discard_gaze(receipt.gaze_count - self._first_gaze_index)
        self.status = "connected" if receipt.status == "accepted" else receipt.status

    def _discard_gaze(self, count: int) -> None:
        """Discard the oldest `count` pending gaze samples. The caller must hold `_lock`."""
        if count > 0:
            del self._pending_gaze_bytes[: count * _GAZE_ROW_SIZE]
            self._first_gaze_index += count

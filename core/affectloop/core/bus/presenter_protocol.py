"""The messages that carry the presenter's markers and gaze to acquisition, over the bus's journal port.

Samples are numbered from 0 in each stream. The presenter sends a sample until a receipt counts it, and acquisition
skips the numbers that it has recorded, so each is recorded once. Each exchange also measures the clock offset.
"""

from typing import Annotated, Literal, Protocol

import msgspec

GAZE_DTYPE = "<f8"
GAZE_COLUMN_COUNT = 3
_GAZE_ROW_BYTES = 8 * GAZE_COLUMN_COUNT
PRESENTER_REPLACEMENT_TIMEOUT_S = 3.0  # after this, another presenter may replace a silent one

SampleIndex = Annotated[int, msgspec.Meta(ge=0)]


class MarkerBatch(msgspec.Struct, frozen=True):
    """Consecutive markers, each as its timestamp on the presenter's LSL clock and its text."""

    first_index: SampleIndex
    samples: list[tuple[float, str]]


class GazeFormat(msgspec.Struct, frozen=True):
    """The eye tracker's nominal sample rate, and the width and height of the screen that it refers to."""

    rate_hz: Annotated[float, msgspec.Meta(ge=0)]
    screen_size_px: tuple[int, int]


class GazeBatch(msgspec.Struct, frozen=True):
    """Consecutive gaze samples. `rows` holds timestamp, x and y of each as `GAZE_DTYPE`, since JSON has no NaN."""

    first_index: SampleIndex
    format: GazeFormat
    rows: bytes

    def __post_init__(self) -> None:
        """Reject `rows` that end within a sample."""
        if len(self.rows) % _GAZE_ROW_BYTES:
            raise ValueError(f"rows has {len(self.rows)} bytes, expected a multiple of {_GAZE_ROW_BYTES}")


class Upload(msgspec.Struct, frozen=True, tag="Upload"):
    """A presenter's request. One without samples is a heartbeat.

    Attributes
    ----------
    sent_at
        The presenter's LSL time.
    receiver_id, clock_offset_s
        An acquisition process, and what to add to the presenter's LSL time to get that process's. Any other process
        ignores the samples, as its machine may have restarted.
    is_last
        The presenter is exiting.
    """

    session: str
    presenter_id: str
    hostname: str
    sent_at: float
    receiver_id: str | None = None
    clock_offset_s: float = 0.0
    markers: MarkerBatch | None = None
    gaze: GazeBatch | None = None
    is_last: bool = False


class UploadReceipt(msgspec.Struct, frozen=True):
    """Acquisition's reply.

    Attributes
    ----------
    status
        "busy" if another presenter is connected, "not_live" from a demo or a replay, and "closed" in reply to
        `Upload.is_last`.
    sent_at
        Copied from the request.
    received_at, replied_at
        Acquisition's LSL times.
    marker_count, gaze_count
        The index of the first sample that is not yet recorded.
    """

    status: Literal["accepted", "busy", "not_live", "closed"]
    sent_at: float
    receiver_id: str = ""
    received_at: float = 0.0
    replied_at: float = 0.0
    marker_count: int = 0
    gaze_count: int = 0


class UploadHandler(Protocol):
    """The receiver of a presenter's requests. The bus calls its methods on the server thread."""

    def handle_upload(self, upload: Upload) -> UploadReceipt | None:
        """Record the samples of `upload`. Return the reply, or None to send none."""

    def handle_disconnection(self, presenter_id: str) -> None:
        """Handle the closing of a presenter's connection, as happens when its process is killed."""

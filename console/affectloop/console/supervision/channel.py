"""The messages between the supervisor and its worker processes.

They travel over a worker's standard input and output, each as MessagePack with a 64-bit length prefix.
"""

import struct
from typing import IO, Any

import msgspec

from affectloop.core.config.settings import SourceSettings
from affectloop.core.session.directory import SessionInfo
from affectloop.core.storage.store import FileWrite, StorageStatus

_LENGTH_PREFIX = struct.Struct("<Q")
_MAX_READ_BYTES = 1 << 16


class AcquisitionJob(msgspec.Struct, tag="acquisition"):
    """The job of the acquisition process, which binds the bus, records the streams and extracts epochs.

    Attributes
    ----------
    directory
        The session directory.
    info
        The session's description.
    model
        The decoder's initial model; None to select it once the signal's montage is known.
    source
        The LSL streams to read.
    timed_out_trials
        The trials to reject because the decoder timed out for them in the session that is replayed.
    allow_any_address
        Whether to bind a free address if the configured bus address is in use.
    is_resume
        Whether to continue an existing session instead of creating one.
    backup_files
        The content of the session's files by name, as the previous acquisition process sent it to the supervisor.
    """

    directory: str
    info: SessionInfo
    model: bytes | None
    source: SourceSettings
    timed_out_trials: tuple[int, ...] = ()
    allow_any_address: bool = False
    is_resume: bool = False
    backup_files: dict[str, bytes] = {}


class DecoderJob(msgspec.Struct, tag="decoder"):
    """The job of the decoder process, which classifies the session's epochs, starting from `model`."""

    directory: str
    info: SessionInfo
    model: bytes


class RetrievalJob(msgspec.Struct, tag="retrieval"):
    """The job of the retrieval process, which recommends the images of a closed loop.

    If `store_trials` is true, it also stores the session's trials in the image library.
    """

    directory: str
    info: SessionInfo
    store_trials: bool


class StopRequest(msgspec.Struct, tag=True):
    """A request to shut down cleanly. If a worker's input ends without one, the supervisor has died."""


class BusBound(msgspec.Struct, tag=True):
    """The `address` to which the acquisition process has bound the bus."""

    address: str


class SessionPlanned(msgspec.Struct, tag=True):
    """The description and the initial model with which the session directory is about to be created."""

    info: SessionInfo
    model: bytes


class WorkerFailure(msgspec.Struct, tag=True):
    """An error `message` for the operator, which a worker sends just before it exits."""

    message: str


WorkerJob = AcquisitionJob | DecoderJob | RetrievalJob
WorkerMessage = BusBound | SessionPlanned | WorkerFailure | FileWrite | StorageStatus


def send_message(pipe: IO[bytes], message: WorkerJob | StopRequest | WorkerMessage) -> None:
    """Write one message to a buffered pipe."""
    payload = msgspec.msgpack.encode(message)
    pipe.write(_LENGTH_PREFIX.pack(len(payload)))
    pipe.write(payload)
    pipe.flush()


def receive_message(pipe: IO[bytes], message_type: Any) -> Any:
    """Wait for the next message and decode it as `message_type`. Return None if `pipe` ends before it is complete."""
    header = _read_exactly(pipe, _LENGTH_PREFIX.size)
    if not header:
        return None
    (payload_size,) = _LENGTH_PREFIX.unpack(header)
    payload = _read_exactly(pipe, payload_size)
    if not payload:
        return None
    return msgspec.msgpack.decode(payload, type=message_type)


def _read_exactly(pipe: IO[bytes], byte_count: int) -> bytearray | None:
    """Return the next `byte_count` bytes, or None if `pipe` ends before them."""
    content = bytearray()
    while len(content) < byte_count:
        chunk = pipe.read(min(byte_count - len(content), _MAX_READ_BYTES))
        if not chunk:
            return None
        content += chunk
    return content

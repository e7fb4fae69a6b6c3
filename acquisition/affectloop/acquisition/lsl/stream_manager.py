"""Discovery of a session's LSL streams. It opens an `InletReader` for each, and reconnects after a loss."""

import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Iterator

import pylsl
from pylsl.util import LostError
from pylsl.util import TimeoutError as LslTimeoutError

from affectloop.acquisition.lsl.inlet_reader import InletReader, RecordSink
from affectloop.acquisition.records import StreamHeader
from affectloop.acquisition.stream_selection import (
    PRIVATE_STREAM_PREFIX,
    classify_stream,
    has_other_owner,
    is_presenter_copy,
)
from affectloop.core.config.lsl_config import open_resolver
from affectloop.core.config.settings import SourceSettings
from affectloop.core.errors import StreamError
from affectloop.core.events import Alarm

_DUPLICATE_DISCOVERY_DURATION_S = 0.7
_STREAM_EXPIRY_S = 3.0
_DISCOVERY_POLL_INTERVAL_S = 0.02
_TIME_CORRECTION_TIMEOUT_S = 2.0
_BLOCKED_RETRY_INTERVAL_S = 30.0  # each attempt to open a blocked stream delays `poll_streams` by seconds
_FIREWALL_HINT = "the firewall of its machine lets in TCP and UDP on ports 16571 to 16604"


class LslStreamManager:
    """Find and read the signal stream, and the marker and gaze streams (the auxiliary streams).

    Call `find_signal_stream`, then `start`, and then `poll_streams` a few times a second, all from one thread.

    Parameters
    ----------
    settings
        The names of the streams, and the timeout for finding the signal.
    session_id
        The session's id. The LSL copies of its presenter's streams are ignored, since their samples come over the bus.
    first_stream_id
        The first id to allocate. A resumed session continues after the ids in its recording.

    Attributes
    ----------
    signal_reader
        The reader of the current signal stream. It exists once `find_signal_stream` has returned.
    """

    def __init__(self, settings: SourceSettings, session_id: str = "", first_stream_id: int = 1) -> None:
        self._settings = settings
        self._session_id = session_id
        self._resolver = open_resolver(_STREAM_EXPIRY_S)
        self._stream_ids = itertools.count(first_stream_id)
        self._auxiliary_readers: list[InletReader] = []
        self._ignored_uids: set[str] = set()  # outlets that are not selected, or have an unsupported format
        self._blocked_time_by_uid: dict[str, float] = {}
        self._reported_alarm_keys: set[str] = set()

    def allocate_stream_id(self) -> int:
        """Return a stream id that the session has not used. Any thread may call this."""
        return next(self._stream_ids)

    @property
    def has_marker_stream(self) -> bool:
        """Whether a marker stream is open."""
        return any(reader.header.role == "markers" for reader in self._auxiliary_readers)

    def find_signal_stream(self, stop: threading.Event) -> StreamHeader:
        """Wait for the signal stream, create `signal_reader` for it, and return its header.

        Raises
        ------
        StreamError
            If no stream has the signal's name within `source.wait_s` or before `stop` is set, if several have it, or if
            the stream has an unsupported format or cannot be opened.
        """
        stream_name = self._settings.stream
        deadline = time.monotonic() + self._settings.wait_s
        while not self._find_signal_streams():
            if stop.wait(_DISCOVERY_POLL_INTERVAL_S) or time.monotonic() > deadline:
                raise StreamError(self._describe_missing_signal())
        if not stream_name.startswith(PRIVATE_STREAM_PREFIX):  # a private name is unique
            stop.wait(_DUPLICATE_DISCOVERY_DURATION_S)
        candidates = self._find_signal_streams()
        if len(candidates) > 1:
            raise StreamError(self._describe_ambiguity(candidates))
        reader = None
        if candidates:
            format_error = _describe_unsupported_format(candidates[0])
            if format_error:
                raise StreamError(format_error)
            reader = self._open_signal_reader(candidates[0])
        if not reader:
            raise StreamError(
                f'The stream "{stream_name}" was seen, but cannot be opened. Check that it is still running, and that '
                f"{_FIREWALL_HINT}."
            )
        self.signal_reader = reader
        return reader.header

    def start(self, handle_record: RecordSink) -> None:
        """Start reading the signal. `handle_record` receives every stream's records, on that stream's thread."""
        self._handle_record = handle_record
        self.signal_reader.start(handle_record)

    def poll_streams(self) -> Iterator[Alarm]:
        """Open new auxiliary streams, replace a lost signal stream, and yield the alarms for the operator.

        Nothing happens unless the iterator is consumed. An exception from a reader's thread is raised here.
        """
        yield from self._check_readers()
        visible_streams = self._list_visible_streams()
        visible_uids = {stream_info.uid() for stream_info in visible_streams}
        yield from self._reconnect_lost_signal(visible_uids)
        yield from self._remove_lost_auxiliary_readers()
        open_uids = {reader.uid for reader in self._list_readers()}
        for stream_info in visible_streams:
            if stream_info.uid() in open_uids or self._has_signal_name(stream_info):
                continue
            yield from self._open_auxiliary_stream(stream_info)

    def close(self) -> None:
        """Stop all readers, and wait until they have passed on their last samples."""
        for reader in self._list_readers():
            reader.request_close()
        for reader in self._list_readers():
            reader.close()

    def _list_readers(self) -> list[InletReader]:
        return [self.signal_reader, *self._auxiliary_readers]

    def _check_readers(self) -> Iterator[Alarm]:
        """Raise a reader's exception, and yield one alarm for each stream that has no clock offset."""
        for reader in self._list_readers():
            if reader.failure:
                raise reader.failure
            if reader.is_unsynchronised:
                remedy = "Let UDP ports 16571 to 16604 through the firewall of its machine."
                message = f"{reader.header} does not answer clock synchronisation requests. {remedy}"
                yield from self._emit_alarm_once(Alarm(code="clock", message=message))

    def _remove_lost_auxiliary_readers(self) -> Iterator[Alarm]:
        lost_readers = [reader for reader in self._auxiliary_readers if not reader.is_alive]
        for reader in lost_readers:
            self._auxiliary_readers.remove(reader)
            remedy = "Restart its program; the stream is then reconnected automatically."
            yield Alarm(code="marker", message=f"{reader.header} has disconnected. {remedy}")

    def _open_auxiliary_stream(self, stream_info: pylsl.StreamInfo) -> Iterator[Alarm]:
        """Start reading a stream if the settings select it for markers or gaze. Yield an alarm if that fails."""
        stream = StreamHeader.from_xml(0, "markers", stream_info.as_xml())  # the id and the role are placeholders
        uid = stream_info.uid()
        role = classify_stream(stream, self._settings)
        if not role or is_presenter_copy(stream, self._session_id) or has_other_owner(stream, self._settings):
            self._ignored_uids.add(uid)
            return
        format_error = _describe_unsupported_format(stream_info)
        if format_error:
            self._ignored_uids.add(uid)
            yield Alarm(code="marker", message=format_error)
            return
        blocked_time = self._blocked_time_by_uid.get(uid)
        if blocked_time is not None and time.monotonic() <= blocked_time + _BLOCKED_RETRY_INTERVAL_S:
            return
        try:
            reader = InletReader(stream_info, self.allocate_stream_id(), role)
        except LostError:  # the outlet has closed, and will expire from the resolver's list
            return
        except RuntimeError:  # pylsl raises this for a timeout and for an unsupported protocol version
            self._blocked_time_by_uid[uid] = time.monotonic()
            message = f"{stream} is seen, but cannot be opened. Check that {_FIREWALL_HINT}."
            yield from self._emit_alarm_once(Alarm(code="marker", message=message))
            return
        self._auxiliary_readers.append(reader)
        reader.start(self._handle_record)

    def _reconnect_lost_signal(self, visible_uids: set[str]) -> Iterator[Alarm]:
        """Replace the signal's reader if its stream is lost and a stream with the signal's name is visible."""
        old_reader = self.signal_reader
        # A machine that lost power does not close its connections: its stream only stops sending and replying.
        is_silent = time.monotonic() - old_reader.last_sample_time > _STREAM_EXPIRY_S
        has_vanished = is_silent and old_reader.uid not in visible_uids
        if old_reader.is_alive and not has_vanished:
            return
        named_streams = self._find_signal_streams()
        candidates = [stream_info for stream_info in named_streams if stream_info.uid() != old_reader.uid]
        if len(candidates) > 1:
            alarm = Alarm(code="stream", message=self._describe_ambiguity(candidates))
            yield from self._emit_alarm_once(alarm, key=str(len(candidates)))  # the message has changing ages
            return
        if not candidates and not old_reader.is_alive:
            candidates = named_streams  # the old outlet may have lost only its connection
        if not candidates:
            return
        new_reader = self._open_signal_reader(candidates[0])
        if new_reader:
            old_reader.close()
            self.signal_reader = new_reader
            new_reader.start(self._handle_record)
            yield Alarm(code="stream", message=f"{new_reader.header} is connected again.")

    def _list_visible_streams(self) -> list[pylsl.StreamInfo]:
        return [stream_info for stream_info in self._resolver.results() if stream_info.uid() not in self._ignored_uids]

    def _has_signal_name(self, stream_info: pylsl.StreamInfo) -> bool:
        return bool(stream_info.name().casefold() == self._settings.stream.casefold())

    def _find_signal_streams(self) -> list[pylsl.StreamInfo]:
        return [stream_info for stream_info in self._list_visible_streams() if self._has_signal_name(stream_info)]

    def _open_signal_reader(self, stream_info: pylsl.StreamInfo) -> InletReader | None:
        try:
            return InletReader(stream_info, self.allocate_stream_id(), "signal")
        except RuntimeError:  # the outlet has closed since its last reply, or is unreachable
            return None

    def _emit_alarm_once(self, alarm: Alarm, key: str | None = None) -> Iterator[Alarm]:
        """Yield `alarm` unless one with the same `key` was yielded before. The key defaults to the message."""
        key = key or alarm.message
        if key not in self._reported_alarm_keys:
            self._reported_alarm_keys.add(key)
            yield alarm

    def _describe_missing_signal(self) -> str:
        descriptions = sorted(
            f'"{stream_info.name()}" ({stream_info.type()}) on {stream_info.hostname()}'
            for stream_info in self._list_visible_streams()
        )
        visible_text = ", ".join(descriptions) or "none"
        return (
            f'No LSL stream named "{self._settings.stream}" was found. Visible: {visible_text}. Start the stream '
            "in OxySoft, or set source.stream in lab.toml; if it is on another machine, add that to lsl.peers."
        )

    def _describe_ambiguity(self, candidates: list[pylsl.StreamInfo]) -> str:
        descriptions = sorted(
            f"on {stream_info.hostname()}, started {_measure_stream_age_s(stream_info):.0f} s ago"
            for stream_info in candidates
        )
        return (
            f'{len(candidates)} LSL streams are named "{self._settings.stream}": {"; ".join(descriptions)}. '
            "Close all but one of them."
        )


def _describe_unsupported_format(stream_info: pylsl.StreamInfo) -> str | None:
    """Return an error message if pylsl or the recorder would fail on the stream's first sample, and None otherwise."""
    if not stream_info.channel_count() or stream_info.channel_format() == pylsl.cf_undefined:
        return f'The stream "{stream_info.name()}" has no columns, or no format. Correct the program that sends it.'
    if stream_info.channel_format() == pylsl.cf_int64 and sys.platform == "win32":
        return f'The stream "{stream_info.name()}" is int64, which pylsl cannot read on Windows. Send it as int32.'
    return None


def _measure_stream_age_s(stream_info: pylsl.StreamInfo) -> float:
    """Return the time since the stream's outlet was created. If its clock offset is unavailable, 0 is assumed."""
    offset_s = 0.0
    with contextlib.suppress(LostError, LslTimeoutError):
        offset_s = pylsl.StreamInlet(stream_info, recover=False).time_correction(_TIME_CORRECTION_TIMEOUT_S)
    return float(pylsl.local_clock() - stream_info.created_at() - offset_s)

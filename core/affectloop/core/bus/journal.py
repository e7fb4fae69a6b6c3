"""The journal: a session's durable events, numbered from 1 and stored as one JSON object per line."""

import bisect
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import msgspec

from affectloop.core.errors import SessionError
from affectloop.core.events import Alarm, Event, decode_event, encode_json

# Stored data: in a journal from before `Alarm.cause`, only this start of a message identifies a lost presenter.
_LEGACY_PRESENTER_LOST_PREFIX = "The presenter has gone."


class Journal:
    """Append events, and read them back by number. Not thread-safe.

    Subscribers are served from memory, so a failing disk cannot affect them.

    Parameters
    ----------
    write_bytes
        Appends bytes to the journal's file.
    earlier_events
        The events that the file has already.

    Attributes
    ----------
    last_seq
        The next event gets the number after it. Raise it to skip the numbers of events that were sent and lost.
    last_seq_by_topic
        The last `seq` of each topic.
    """

    def __init__(self, write_bytes: Callable[[bytes], object], earlier_events: Collection[Event] = ()) -> None:
        self._write_bytes = write_bytes
        self._seqs = [event.seq for event in earlier_events]
        self._entries = [(event.topic, encode_json(event)) for event in earlier_events]
        self.last_seq_by_topic = {event.topic: event.seq for event in earlier_events}
        self.last_seq = max(self._seqs, default=0)

    def append_event(self, event: Event) -> bytes:
        """Assign the next `seq` to `event`, write it, and return its JSON."""
        event.seq = self.last_seq + 1
        payload = encode_json(event)
        self._write_bytes(payload + b"\n")
        self._seqs.append(event.seq)
        self._entries.append((event.topic, payload))
        self.last_seq_by_topic[event.topic] = event.seq
        self.last_seq = event.seq
        return payload

    def read_payloads(self, after_seq: int, until_seq: int, topics: Collection[str]) -> list[bytes]:
        """Return the JSON of the events of `topics` whose `seq` is above `after_seq` and at most `until_seq`."""
        start_index = bisect.bisect_right(self._seqs, after_seq)
        stop_index = bisect.bisect_right(self._seqs, until_seq)
        return [payload for topic, payload in self._entries[start_index:stop_index] if topic in topics]


def read_journal(path: Path) -> Iterator[Event]:
    """Yield the events of the journal file at `path`.

    A last line that a crash truncated is skipped: its event was never sent.

    Raises
    ------
    SessionError
        If the file cannot be read, or a line is not an event.
    """
    try:
        with path.open("rb") as file:
            for line in file:
                if line.endswith(b"\n"):
                    yield _decode_line(path, line)
    except OSError as error:
        raise SessionError(f"Cannot read the journal {path}: {error}. Restore it from a copy.") from error


def parse_journal(path: Path, content: bytes) -> list[Event]:
    """Return the events in the complete lines of `content`. `path` names the file in a `SessionError`."""
    complete_lines = content.split(b"\n")[:-1]
    return [_decode_line(path, line) for line in complete_lines]


def _decode_line(path: Path, line: bytes) -> Event:
    try:
        event = decode_event(line)
    except msgspec.MsgspecError as error:
        raise SessionError(f"Cannot read the journal {path}: {error}. Restore it from a copy.") from error
    if isinstance(event, Alarm) and event.message.startswith(_LEGACY_PRESENTER_LOST_PREFIX):
        event.cause = "presenter_lost"
    return event

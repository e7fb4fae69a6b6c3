"""Recognition of the events that a resumed session has already published."""

from collections import Counter
from collections.abc import Hashable, Iterable

from msgspec.structs import replace

from affectloop.core.events import Alarm, Epoch, Event, Trial, encode_json


class _EventKeyBuilder:
    """Build a key for each event of one sequence. The key contains no text that a release may reword."""

    def __init__(self) -> None:
        self._last_trial = 0

    def build_key(self, event: Event) -> Hashable | None:
        """Return the key of the sequence's next `event`, or None for a trial or an epoch."""
        if isinstance(event, Trial):
            self._last_trial = max(self._last_trial, event.trial)
        if isinstance(event, Trial | Epoch):
            return None
        if isinstance(event, Alarm):
            # The journal also has the watchdog's alarms, which share codes with the engine's. The trial number keeps
            # one of them from matching an alarm that the engine raises in a later trial. Within one trial they
            # can match, so a crash just before an engine alarm is journalled can cost that alarm.
            return event.topic, event.code, event.cause, self._last_trial
        return encode_json(replace(event, session="", seq=0, simulated=False))


class JournalMatcher:
    """Match the events that the engine regenerates from a recording with those in the session's journal.

    Alarms match by code, cause, preceding trial and ordinal, so the journal may come from a release with other
    messages. Other events match by content. Trials and epochs never match: the bus drops their duplicates by number.

    Parameters
    ----------
    journal_events
        The journal's events, in order.
    """

    def __init__(self, journal_events: Iterable[Event]) -> None:
        journal_key_builder = _EventKeyBuilder()
        self._unmatched_counts = Counter(journal_key_builder.build_key(event) for event in journal_events)
        self._key_builder = _EventKeyBuilder()

    def consume_match(self, event: Event) -> bool:
        """Return whether the journal has `event`, and mark that entry as matched. Pass every event, in order."""
        key = self._key_builder.build_key(event)
        if key is None or not self._unmatched_counts[key]:
            return False
        self._unmatched_counts[key] -= 1
        return True

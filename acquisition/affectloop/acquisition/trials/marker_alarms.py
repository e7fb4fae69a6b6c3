"""Alarms about markers that are published once per session."""

from affectloop.core.events import Alarm, Event


class MarkerAlarms:
    """Suppress every alarm of a kind after the first."""

    def __init__(self) -> None:
        self._reported_kinds: set[str] = set()

    def report_once(self, kind: str, message: str) -> list[Event]:
        """Return an alarm with `message`, or no event if `kind` has been reported before."""
        if kind in self._reported_kinds:
            return []
        self._reported_kinds.add(kind)
        return [Alarm(code="marker", message=message)]

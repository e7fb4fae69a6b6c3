"""The presenter's state as its markers report it: whether it is running, and which trials it plans."""

from affectloop.core.events import Alarm, Event, Order, Viewing
from affectloop.core.markers import Marker, OffsetMarker, Onset, PresenterReport

_CHOICE_ERROR_MESSAGES: dict[str | None, str] = {
    "late": "no recommendation arrived in time. Check the health of the decoder and of retrieval.",
    "refused": "the presenter cannot show the recommended one. Index the directory of stimulus.pictures again.",
}


class PresenterState:
    """Track the presenter's connection and its trial order."""

    def __init__(self) -> None:
        self._order: Order | None = None
        self._is_presenting = False

    def handle_report(self, report: PresenterReport) -> list[Event]:
        """Return the event in `report`, with an alarm if the recommended image was not shown."""
        body = report.body
        self._is_presenting = True
        if isinstance(body, Order):
            self._order = body
        if isinstance(body, Viewing) and body.choice in _CHOICE_ERROR_MESSAGES:
            message = f"Trial {body.trial} showed its planned image: {_CHOICE_ERROR_MESSAGES[body.choice]}"
            return [body, Alarm(code="choice", message=message)]
        return [body]

    def register_disconnection(self) -> None:
        """Treat the presenter as stopped until its next report."""
        self._is_presenting = False

    def has_trials_after(self, trial_number: int) -> bool:
        """Return whether the presenter's order continues beyond `trial_number`."""
        return self._order is not None and trial_number < self._order.last_trial

    def is_unexpected(self, marker: Marker, last_trial_number: int) -> bool:
        """Return whether `marker` starts or ends a trial that is not in the running presenter's order.

        This compares the marker's content and not its stream, because a replay over LSL renames the streams.
        """
        if not isinstance(marker, Onset | OffsetMarker):
            return False
        if not (self._is_presenting and self._order and self.has_trials_after(last_trial_number)):
            return False
        planned_trial = self._order.get_slot(marker.trial or 0)
        if planned_trial is None:
            return True
        # The image of a "chosen" trial is recommended during the session, so it can differ from the planned one.
        return planned_trial.role != "chosen" and planned_trial.image != marker.image

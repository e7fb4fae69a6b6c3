"""The form in which the engine passes a marker to the trial tracker."""

from typing import NamedTuple

from affectloop.core.markers import MalformedOnset, Marker


class ReceivedMarker(NamedTuple):
    """A marker with the details of its arrival.

    Attributes
    ----------
    text, marker
        The marker as it was received, and parsed.
    stream_id, clock_offset_s
        Its stream, and the clock offset that was added to its timestamp.
    is_from_event_column
        Whether it comes from the signal's event column, and is therefore on the signal's clock.
    clock_error
        Why its timestamp cannot be used, if that is known already.
    """

    text: str
    marker: Marker | MalformedOnset
    stream_id: int
    clock_offset_s: float
    is_from_event_column: bool = False
    clock_error: str | None = None

"""The offset between the presenter's clock and acquisition's, from the timestamps of requests and replies."""

from typing import NamedTuple

_WINDOW_S = 5.0  # clocks that drift by 50 ppm move 0.25 ms apart in this time


class _OffsetBounds(NamedTuple):
    """The range of offsets that one exchange allows, and the local time at which its reply arrived."""

    measured_at: float
    lower_s: float
    upper_s: float

    def has_overlap(self, other: _OffsetBounds) -> bool:
        """Return whether some offset satisfies both these bounds and `other`."""
        return self.lower_s <= other.upper_s and self.upper_s >= other.lower_s


class ClockOffsetEstimator:
    """Estimate what to add to a local time to get the remote time.

    No message arrives before it was sent, so each exchange bounds the offset from both sides. The estimate is the
    middle of the tightest recent bounds, which the least delayed message in each direction gives.

    Attributes
    ----------
    exchange_count
        The number of exchanges since the last clock step or long silence.
    """

    def __init__(self) -> None:
        self._bounds: list[_OffsetBounds] = []
        self.exchange_count = 0

    def add_exchange(self, sent_at: float, received_at: float, replied_at: float, returned_at: float) -> None:
        """Add one exchange. `sent_at` and `returned_at` are local times, and the other two are remote, in seconds."""
        latest_bounds = _OffsetBounds(returned_at, lower_s=replied_at - returned_at, upper_s=received_at - sent_at)
        # Bounds that contradict the latest are from before a step of either clock, as after a suspension.
        window_start = returned_at - _WINDOW_S
        self._bounds = [
            bounds for bounds in self._bounds if bounds.measured_at > window_start and bounds.has_overlap(latest_bounds)
        ]
        self.exchange_count = self.exchange_count + 1 if self._bounds else 1
        self._bounds.append(latest_bounds)

    def estimate_offset_s(self) -> float:
        """Return the offset. It is exactly 0 if the bounds allow that, as they always do on one machine."""
        lower_s = max(bounds.lower_s for bounds in self._bounds)
        upper_s = min(bounds.upper_s for bounds in self._bounds)
        return 0.0 if lower_s <= 0 <= upper_s else (lower_s + upper_s) / 2

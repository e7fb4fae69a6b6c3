"""Session time, which is the number of seconds since the first sample on the signal's clock, and playback speed."""

import math
from dataclasses import dataclass, field

from affectloop.core.array_types import Float64Array
from affectloop.core.errors import SettingsError

SIGNAL_SILENCE_TIMEOUT_S = 1.5  # without a sample for this long, acquisition and the console report the signal as lost
_MIN_SPEED = 0.01


@dataclass(frozen=True)
class PlaybackTiming:
    """The timing that a source declares in its LSL stream description.

    Attributes
    ----------
    speed
        Seconds of signal per second of real time. Infinite for the speed "max".
    is_lockstep
        Whether the source waits for acquisition. Its timestamps are then final: no clock offset and no timeout applies.
    """

    speed: float = 1.0
    is_lockstep: bool = False


def parse_speed(text: str) -> float:
    """Parse a playback speed such as "10", "10x" or "max", which is infinite.

    Raises
    ------
    SettingsError
        If `text` is neither "max" nor a number of at least 0.01.
    """
    try:
        speed = math.inf if text.strip().lower() == "max" else float(text.lower().rstrip("x×"))
    except ValueError:
        speed = math.nan
    if math.isnan(speed) or speed < _MIN_SPEED:
        raise SettingsError(f'"{text}" is not a speed. Give a number from {_MIN_SPEED} up, such as 10, or max.')
    return speed


@dataclass
class SessionClock:
    """The clock offsets and the origin that convert each stream's timestamps to session time.

    Session time is ``(timestamp + offset_s) - origin_timestamp``, with the last offset that was recorded before the
    timestamp. A replay over LSL repeats that order of operations, so its times are bit-identical. No real clock is
    read, so a recording gives the same times as its live run.

    Attributes
    ----------
    origin_timestamp
        The first signal sample's timestamp plus its offset, or None before that sample.
    offsets_s
        By stream id, what to add to the stream's timestamps to get the acquisition machine's LSL time.
    """

    origin_timestamp: float | None = None
    offsets_s: dict[int, float] = field(default_factory=dict)

    def get_offset_s(self, stream_id: int) -> float:
        """Return the latest clock offset of the stream `stream_id`, or 0 if it has none."""
        return self.offsets_s.get(stream_id, 0.0)

    def initialize_origin(self, stream_id: int, timestamps: Float64Array) -> float:
        """Return `origin_timestamp`. The first call sets it from the first of the signal stream's `timestamps`."""
        if self.origin_timestamp is None:
            self.origin_timestamp = float(timestamps[0]) + self.get_offset_s(stream_id)
        return self.origin_timestamp

"""Detecting markers whose timestamps are not on the signal's clock, so that their trials are rejected.

`MarkerDelayValidator` runs in the engine and uses only the recording. `MarkerClockMonitor` runs in a live session,
before the engine, and also uses the real arrival times.
"""

import math

import numpy as np

from affectloop.acquisition.records import ClockOffset, Record, Samples, StreamHeader
from affectloop.acquisition.stages.dejitter import BACKWARD_JUMP_TOLERANCE_S
from affectloop.acquisition.stream_selection import INTERNAL_STREAM_NAME
from affectloop.core.clock import PlaybackTiming
from affectloop.core.markers import MistimedInterval

_MAX_MARKER_DELAY_S = 60.0
_STEADY_TOLERANCE_S = 1.0  # delays that differ by less than this count as equal
CLOCK_SHIFT_TOLERANCE_S = 3.0
_MIN_DETECTABLE_JUMP_S = 2.0
_BACKLOG_TOLERANCE_S = 15.0  # a backlog of signal can arrive before the markers that were sent at the same time
# These are in seconds of real time, whatever the playback speed.
_SCHEDULING_JITTER_S = 0.25
_SETTLING_TIME_S = 1.0
_MAX_SAMPLE_INTERVAL_S = 1.5
_RECONNECTION_GRACE_S = 5.0


def describe_marker_delay(delay_s: float) -> str:
    """Return the rejection's detail for a marker whose timestamp is `delay_s` behind the signal (ahead if negative)."""
    direction = "behind" if delay_s > 0 else "ahead of"
    return f"The marker's time stamp is {abs(delay_s):,.1f} s {direction} the signal."


class MarkerDelayValidator:
    """Validate each onset marker by its delay: the signal's time at the marker's arrival, less the marker's timestamp.

    The first steady delay is the baseline. A clock error is assumed if the delay differs from the baseline by about the
    size of a jump in the signal's timestamps, or stays more than 3 s above it, or exceeds 60 s in either direction.
    Any other single late or early marker is left to `MarkerClockMonitor`, because only the real clock shows whether its
    delivery was delayed.
    """

    def __init__(self) -> None:
        self._jumps_s: list[float] = []
        self._baseline_delay_s: float | None = None
        self._previous_delay_s = math.nan

    def register_signal_jump(self, step_s: float) -> None:
        """Store a discontinuity of `step_s` in the signal's time.

        A gap and a forward jump of the clock cannot be distinguished until the next marker: only a jump changes its
        delay.
        """
        if abs(step_s) >= _MIN_DETECTABLE_JUMP_S:
            self._jumps_s.append(step_s)

    def register_marker_jump(self, ahead_s: float) -> None:
        """Store a forward jump of `ahead_s` in the markers' timestamps, if there is a baseline delay.

        Without a baseline, the sender may be a program that announces all its onsets in advance.
        """
        if self._baseline_delay_s is not None:
            self.register_signal_jump(-ahead_s)

    def accept_marker_delay(self, delay_s: float) -> bool:
        """Return whether a marker with the delay `delay_s` is on the signal's clock, and update the stored delays."""
        delay_change_s = delay_s - (self._baseline_delay_s or 0.0)
        is_steady = abs(delay_s - self._previous_delay_s) < _STEADY_TOLERANCE_S
        self._previous_delay_s = delay_s
        candidate_jumps_s = [*self._jumps_s, sum(self._jumps_s)]
        matches_jump = any(abs(delay_change_s - jump_s) < abs(jump_s) / 2 for jump_s in candidate_jumps_s)
        is_shifted = is_steady and self._baseline_delay_s is not None and delay_change_s > CLOCK_SHIFT_TOLERANCE_S
        is_in_range = abs(delay_s) <= _MAX_MARKER_DELAY_S  # false for NaN
        if not is_in_range or matches_jump or is_shifted:
            return False
        if abs(delay_change_s) < _STEADY_TOLERANCE_S:
            self._jumps_s.clear()  # the delay is unchanged, so they were gaps
        if is_steady and self._baseline_delay_s is None:
            self._baseline_delay_s = max(delay_s, 0.0)  # a negative delay is a temporary backlog of the signal
        return True


class MarkerClockMonitor:
    """Detect live markers whose timestamps are too far behind or ahead of the signal's at their arrival.

    The check needs the real arrival times and the declared playback speed, which a replay lacks. Its results are
    therefore recorded as markers. Call it with `AcquisitionWatchdog._lock` held. Attributes named `*_time` are LSL
    times of arrival, and timestamps include the clock offset.
    """

    def __init__(self) -> None:
        self._streams: dict[int, StreamHeader] = {}
        self._connection_times: dict[int, float] = {}
        self._offsets_s: dict[int, float] = {}
        self._verified_owners: set[str] = set()
        self._playback_timing = PlaybackTiming()
        self._signal_timestamp = math.nan
        self._signal_arrival_time = math.nan
        # A sample's lead is timestamp - speed × arrival time. This is the highest, that of the least delayed sample.
        self._signal_lead_s = -math.inf
        self._steady_start_time = math.inf  # since when samples have arrived without a pause or a backlog
        self._steady_lead_s = -math.inf  # `_signal_lead_s` at `_steady_start_time`
        self._backlog_time = -math.inf
        self._queueing_delay_s = 0.0
        self._queueing_delay_expiry_time = -math.inf

    def check_record(self, record: Record, arrival_time: float) -> MistimedInterval | None:
        """Update the timing with a record of any stream, and check the markers in it.

        Nothing is checked in lockstep or at unlimited playback speed.

        Parameters
        ----------
        record
            The next record.
        arrival_time
            The LSL time at which it arrived.

        Returns
        -------
        MistimedInterval or None
            If `record` has mistimed markers, the marker to record before it.
        """
        if isinstance(record, StreamHeader):
            self._streams[record.id] = record
            self._connection_times[record.id] = arrival_time
            if record.role == "signal":
                self._playback_timing = record.timing
                self._reset_signal_lead()
            return None
        if self._playback_timing.is_lockstep or self._playback_timing.speed == math.inf:
            return None
        stream = self._streams[record.stream_id]
        if stream.role == "gaze" or stream.name == INTERNAL_STREAM_NAME:
            return None
        if isinstance(record, ClockOffset):
            if stream.role == "markers" and stream.id not in self._offsets_s:
                # An inlet queues its samples until it has the first clock offset.
                queueing_delay_s = arrival_time - self._connection_times[stream.id]
                self._register_queueing_delay(queueing_delay_s, arrival_time)
            self._offsets_s[stream.id] = record.offset_s
        elif stream.role == "signal":
            latest_timestamp = record.timestamps.item(-1) + self._offsets_s.get(stream.id, 0.0)
            self._update_signal_timing(latest_timestamp, arrival_time)
        elif not math.isnan(self._signal_timestamp):
            return self._check_markers(stream, record, arrival_time)
        return None

    def _register_queueing_delay(self, delay_s: float, arrival_time: float) -> None:
        """Tolerate, for a short time, markers that are late because they were queued for `delay_s`."""
        if delay_s > self._queueing_delay_s or arrival_time > self._queueing_delay_expiry_time:
            self._queueing_delay_s = delay_s
            self._queueing_delay_expiry_time = arrival_time + _SETTLING_TIME_S

    def _reset_signal_lead(self) -> None:
        self._signal_lead_s = -math.inf
        self._steady_lead_s = -math.inf

    def _update_signal_timing(self, timestamp: float, arrival_time: float) -> None:
        """Register the `timestamp` of the signal's latest sample, and detect a pause or a backlog."""
        if not math.isfinite(timestamp):
            return
        interval_s = arrival_time - self._signal_arrival_time
        if interval_s > 0:
            self._register_queueing_delay(interval_s, arrival_time)
        if timestamp < self._signal_timestamp - BACKWARD_JUMP_TOLERANCE_S:
            self._reset_signal_lead()
        lead_s = timestamp - self._playback_timing.speed * arrival_time
        self._signal_lead_s = max(self._signal_lead_s, lead_s)
        # A backlog may arrive sample by sample, so the lead is compared with that of the steady period's start.
        is_backlog = lead_s > self._steady_lead_s + _STEADY_TOLERANCE_S * self._playback_timing.speed
        if is_backlog:
            self._backlog_time = arrival_time
        if is_backlog or interval_s > _MAX_SAMPLE_INTERVAL_S:
            self._steady_start_time = arrival_time
            self._steady_lead_s = self._signal_lead_s
        self._signal_timestamp = timestamp
        self._signal_arrival_time = arrival_time

    def _check_markers(self, stream: StreamHeader, samples: Samples, arrival_time: float) -> MistimedInterval | None:
        """Return the range of the timestamps in `samples` that are behind the signal, or else of those ahead of it."""
        speed = self._playback_timing.speed
        tolerance_s = CLOCK_SHIFT_TOLERANCE_S + _SCHEDULING_JITTER_S * max(speed - 1, 0.0)
        timestamps = samples.timestamps + self._offsets_s.get(stream.id, 0.0)
        if stream.owner:
            # The presenter uses LSL's monotonic clock. Once that has agreed with the signal's, a late marker was only
            # delayed. The presenter also queues its markers while acquisition restarts, and sends them on reconnecting.
            if abs(self._signal_timestamp - timestamps.item(-1)) <= tolerance_s:
                self._verified_owners.add(stream.owner)
            has_just_connected = arrival_time < self._connection_times[stream.id] + _RECONNECTION_GRACE_S
            if stream.owner in self._verified_owners or has_just_connected:
                return None
        max_delay_s = self._compute_max_delay_s(tolerance_s, arrival_time)
        mistimed_timestamps = timestamps[timestamps < self._signal_timestamp - max_delay_s]
        if not len(mistimed_timestamps) and self._is_signal_steady(arrival_time):
            current_signal_timestamp = self._signal_lead_s + speed * arrival_time
            mistimed_timestamps = timestamps[timestamps > current_signal_timestamp + tolerance_s]
        mistimed_timestamps = mistimed_timestamps[np.isfinite(mistimed_timestamps)]
        if not len(mistimed_timestamps):
            return None
        detail = describe_marker_delay(self._signal_timestamp - mistimed_timestamps.item(0))
        return MistimedInterval(float(mistimed_timestamps.min()), float(mistimed_timestamps.max()), detail)

    def _compute_max_delay_s(self, tolerance_s: float, arrival_time: float) -> float:
        """Return how far a marker may be behind the signal: `tolerance_s`, or more after queueing or a backlog."""
        queueing_delay_s = self._queueing_delay_s if arrival_time <= self._queueing_delay_expiry_time else 0.0
        max_delay_s = tolerance_s + self._playback_timing.speed * queueing_delay_s
        if arrival_time <= self._backlog_time + _SETTLING_TIME_S:
            return max(max_delay_s, _BACKLOG_TOLERANCE_S)
        return max_delay_s

    def _is_signal_steady(self, arrival_time: float) -> bool:
        """Return whether samples have been arriving at their own rate, so that the signal's current time is known."""
        has_settled = self._signal_arrival_time >= self._steady_start_time + _SETTLING_TIME_S
        return has_settled and arrival_time <= self._signal_arrival_time + _MAX_SAMPLE_INTERVAL_S

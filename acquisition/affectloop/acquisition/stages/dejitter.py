"""Smoothing the signal's timestamps while keeping its gaps. This is the engine's first step for each sample."""

import math

import numpy as np

from affectloop.acquisition.stages.jit import compile_with_numba
from affectloop.core.array_types import Float64Array

BACKWARD_JUMP_TOLERANCE_S = 1.0  # a longer step backwards is a jump of the clock, not jitter
_TRACKING_TIME_CONSTANT_S = 4.0  # with which the smoothed time approaches timestamps that stay late
_PERIOD_AVERAGING_S = 60.0  # the time constant of the period estimate
# The burst delay is measured again in each such interval, so that a single stall does not hide later gaps.
_BURST_DELAY_INTERVAL_S = 4.0
_MAX_BURST_DELAY_S = 2.5
_DEFAULT_RATE_HZ = 10.0  # the initial estimate for a stream that declares no rate
_MIN_PERIOD_S = 1e-4
_MIN_STEP_S = 1e-6  # keeps the smoothed time strictly increasing

# A timestamp follows a gap if it is later than expected by more than the burst delay plus a margin. The margin is
# larger until the period has been measured, because the declared rate may be far from the true one.
_GAP_MARGIN_PERIODS = 1.5
_MIN_GAP_MARGIN_S = 0.1
_INITIAL_MIN_GAP_MARGIN_S = 0.4
_PERIOD_MEASUREMENT_S = 5.0

# Indices of the state vector.
_SMOOTHED_TIME_S = 0  # the previous sample's smoothed time
_PREVIOUS_TIMESTAMP = 1  # the previous sample's timestamp, in session time
_PERIOD_S = 2  # the estimated sample period
_PERIOD_WEIGHT = 3  # the number of steps that the estimate is based on
_BURST_DELAY_S = 4  # the longest recent delay that bursts explain
_NEXT_BURST_DELAY_S = 5  # the same, in the current interval alone
_BURST_STEP_COUNT = 6  # the steps of the unfinished burst
_BURST_SPAN_S = 7  # their duration
_TOTAL_STEP_COUNT = 8  # the steps of all finished bursts
_TOTAL_SPAN_S = 9  # their duration
_STATE_SIZE = 10


class Dejitter:
    """Estimate the evenly spaced times at which samples were taken, from timestamps that were assigned in bursts.

    A timestamp is never earlier than its measurement. The smoothed time therefore advances by the estimated period, and
    stays at or below the timestamps. A timestamp that is later than the recent bursts can explain follows a gap, which
    is kept. The smoothed time decreases only where the timestamps decrease by more than `BACKWARD_JUMP_TOLERANCE_S`.
    A timestamp that is not finite is replaced by the previous one plus one period.

    Parameters
    ----------
    nominal_rate_hz
        The sampling rate that the stream declares, or 0 if it declares none. It initialises the period estimate.
    """

    def __init__(self, nominal_rate_hz: float) -> None:
        self.nominal_rate_hz = nominal_rate_hz
        self._state = np.zeros(_STATE_SIZE)
        self._state[_SMOOTHED_TIME_S] = math.nan
        self._state[_PERIOD_S] = 1 / (nominal_rate_hz or _DEFAULT_RATE_HZ)
        self._state[_PERIOD_WEIGHT] = 2.0

    @property
    def rate_hz(self) -> float:
        """The mean sampling rate so far, excluding gaps."""
        total_step_count = self._state[_TOTAL_STEP_COUNT]
        total_span_s = self._state[_TOTAL_SPAN_S]
        return float(total_step_count / total_span_s if total_span_s > 0 else 1 / self._state[_PERIOD_S])

    def process(self, timestamps: Float64Array, offset_s: float = 0.0, origin_s: float = 0.0) -> Float64Array:
        """Convert the stream's next timestamps to smoothed session times.

        Parameters
        ----------
        timestamps : shape (sample,)
            Seconds on the source's clock.
        offset_s
            The clock offset that converts `timestamps` to this machine's LSL time.
        origin_s
            The LSL time at which session time is 0.

        Returns
        -------
        shape (sample,)
            Session times in seconds.
        """
        return _smooth_timestamps(timestamps, offset_s, origin_s, self._state)


@compile_with_numba
def _smooth_timestamps(timestamps: Float64Array, offset_s: float, origin_s: float, state: Float64Array) -> Float64Array:
    """Return the smoothed session times of `timestamps`, and advance `state` in place."""
    times = np.empty_like(timestamps)
    smoothed_time_s = state[_SMOOTHED_TIME_S]
    previous_timestamp = state[_PREVIOUS_TIMESTAMP]
    period_s = state[_PERIOD_S]
    period_weight = state[_PERIOD_WEIGHT]
    burst_delay_s = state[_BURST_DELAY_S]
    next_burst_delay_s = state[_NEXT_BURST_DELAY_S]
    burst_step_count = state[_BURST_STEP_COUNT]
    burst_span_s = state[_BURST_SPAN_S]
    total_step_count = state[_TOTAL_STEP_COUNT]
    total_span_s = state[_TOTAL_SPAN_S]
    for index in range(len(timestamps)):
        if math.isfinite(timestamps[index]):
            timestamp = (timestamps[index] + offset_s) - origin_s
        else:
            timestamp = previous_timestamp + period_s
        step_s = timestamp - previous_timestamp
        expected_s = smoothed_time_s + period_s
        delay_s = timestamp - expected_s
        min_margin_s = _MIN_GAP_MARGIN_S if total_span_s > _PERIOD_MEASUREMENT_S else _INITIAL_MIN_GAP_MARGIN_S
        margin_s = max(_GAP_MARGIN_PERIODS * period_s, min_margin_s)
        if math.isnan(smoothed_time_s) or step_s < -BACKWARD_JUMP_TOLERANCE_S:  # the first sample, or a clock jump
            smoothed_time_s = timestamp
            burst_step_count = 0.0
            burst_span_s = 0.0
        elif delay_s > burst_delay_s + margin_s:  # a gap
            smoothed_time_s = timestamp - burst_delay_s
            burst_step_count = 0.0
            burst_span_s = 0.0
        else:
            tracked_s = expected_s + delay_s * period_s / _TRACKING_TIME_CONSTANT_S
            smoothed_time_s = max(smoothed_time_s + _MIN_STEP_S, min(timestamp, tracked_s))

            burst_step_count += 1
            burst_span_s += step_s
            # The time that the burst's samples take at the estimated period, less the span of their timestamps.
            lead_s = burst_step_count * period_s - burst_span_s
            if timestamp // _BURST_DELAY_INTERVAL_S > previous_timestamp // _BURST_DELAY_INTERVAL_S:
                burst_delay_s = next_burst_delay_s
                next_burst_delay_s = 0.0
            next_burst_delay_s = min(_MAX_BURST_DELAY_S, max(next_burst_delay_s, lead_s, timestamp - smoothed_time_s))
            burst_delay_s = max(burst_delay_s, next_burst_delay_s)

            # The period can be measured only over a whole burst, including the pause that ends it.
            is_burst_finished = step_s >= period_s / 2 or lead_s > _MAX_BURST_DELAY_S
            if is_burst_finished:
                period_weight = min(period_weight, _PERIOD_AVERAGING_S / period_s) + burst_step_count
                period_s = max(_MIN_PERIOD_S, period_s - lead_s / period_weight)
                total_step_count += burst_step_count
                total_span_s += burst_span_s
                burst_step_count = 0.0
                burst_span_s = 0.0
        times[index] = smoothed_time_s
        previous_timestamp = timestamp
    state[_SMOOTHED_TIME_S] = smoothed_time_s
    state[_PREVIOUS_TIMESTAMP] = previous_timestamp
    state[_PERIOD_S] = period_s
    state[_PERIOD_WEIGHT] = period_weight
    state[_BURST_DELAY_S] = burst_delay_s
    state[_NEXT_BURST_DELAY_S] = next_burst_delay_s
    state[_BURST_STEP_COUNT] = burst_step_count
    state[_BURST_SPAN_S] = burst_span_s
    state[_TOTAL_STEP_COUNT] = total_step_count
    state[_TOTAL_SPAN_S] = total_span_s
    return times

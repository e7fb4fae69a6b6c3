"""Optional LSL outlets for haemoglobin and valence, for programs that read LSL instead of the bus."""

import math

import numpy as np
import pylsl

from affectloop.acquisition.engine import Engine
from affectloop.acquisition.lsl.player import open_outlet
from affectloop.acquisition.records import Column, StreamHeader
from affectloop.core.clock import PlaybackTiming
from affectloop.core.config.lsl_config import configure_lsl
from affectloop.core.events import Signal, Valence
from affectloop.core.features import TRIAL_S
from affectloop.core.session.directory import SessionInfo

_VALENCE_FIELDS = ("trial", "p_positive", "p_high_arousal", "quality")
_MICROMOLAR_UNIT = "-6"  # mne-lsl reads a unit as a power of ten


class ResultOutlets:
    """Publish a session's results on the outlets that `lsl.outlets` enables.

    All columns are numeric, because mne-lsl does not support text streams. A live session keeps the signal's
    timestamps, and any other session uses the current LSL time.

    Parameters
    ----------
    info
        The session's metadata.
    signal_header
        The header of the signal stream.
    engine
        The session's engine, which has the origin of session time.
    """

    def __init__(self, info: SessionInfo, signal_header: StreamHeader, engine: Engine) -> None:
        configure_lsl(info.settings.lsl)
        self._engine = engine
        self._is_live = bool(signal_header.xml) and not signal_header.timing.is_lockstep and not info.replay_of
        self._haemoglobin_outlet = None
        self._valence_outlet = None
        if "haemoglobin" in info.settings.lsl.outlets:
            columns = [
                Column(f"{channel_name} {chromophore}", chromophore, _MICROMOLAR_UNIT)
                for chromophore in ("hbo", "hbr")
                for channel_name in info.montage.channel_names
            ]
            self._haemoglobin_outlet = _open_result_outlet(info, "haemoglobin", columns, signal_header.rate_hz)
        if "valence" in info.settings.lsl.outlets:
            columns = [Column(field_name, "misc", "0") for field_name in _VALENCE_FIELDS]
            self._valence_outlet = _open_result_outlet(info, "valence", columns, rate_hz=0.0)

    def send_signal(self, signal: Signal) -> None:
        """Push the samples of `signal` in µM, with all HbO columns before the HbR columns."""
        if not self._haemoglobin_outlet:
            return
        timestamps = np.array(signal.time_s) + self._get_origin_timestamp(signal.time_s[-1])
        hbo = np.array(signal.hbo, np.float32)
        hbr = np.array(signal.hbr, np.float32)
        self._haemoglobin_outlet.push_chunk(np.hstack([hbo, hbr]), timestamps.tolist())

    def send_outcome(self, outcome: Valence) -> None:
        """Push `outcome` as one sample, with the timestamp of the trial's onset. A missing value is NaN."""
        if not self._valence_outlet:
            return
        values = [getattr(outcome, field_name) for field_name in _VALENCE_FIELDS]
        sample = [math.nan if value is None else value for value in values]
        onset_s = outcome.onset_s or 0.0
        timestamp = onset_s + self._get_origin_timestamp(onset_s + TRIAL_S)
        self._valence_outlet.push_sample(sample, timestamp)

    def _get_origin_timestamp(self, now_s: float) -> float:
        """Return the LSL time of session time 0, given that the session time is now `now_s`."""
        if self._is_live:
            return self._engine.origin_timestamp
        return float(pylsl.local_clock()) - now_s


def _open_result_outlet(info: SessionInfo, kind: str, columns: list[Column], rate_hz: float) -> pylsl.StreamOutlet:
    name = f"{info.settings.source.stream} {kind}"
    stream = StreamHeader(0, "signal", name, tuple(columns), kind, "float32", rate_hz, simulated=info.simulated)
    return open_outlet(stream, name, PlaybackTiming())

"""A gaze stream on LSL. Acquisition records it, and the presenter reads it through an inlet of its own."""

import contextlib
import threading
import time
from typing import NamedTuple

import numpy as np
import pylsl
from pylsl.util import LostError
from pylsl.util import TimeoutError as LslTimeoutError

from affectloop.core.array_types import Float64Array
from affectloop.core.config.lsl_config import open_resolver
from affectloop.core.config.settings import TrackerSettings
from affectloop.core.errors import StimulusError
from affectloop.core.markers import GAZE_STREAM_TYPES, parse_source_owner
from affectloop.stimulus.trackers.gaze_columns import GazeColumns, select_gaze_columns

_INLET_TIMEOUT_S = 5.0
_RESOLVE_INTERVAL_S = 1.0


class _GazeSource(NamedTuple):
    inlet: pylsl.StreamInlet
    columns: GazeColumns


class LslTracker:
    """Implement `EyeTracker` with an LSL stream of screen-mapped gaze.

    A background thread reconnects a lost stream. liblsl's own recovery needs the old source id, keeps the old columns,
    and then blocks a frame for the half second that a new clock offset takes.

    Parameters
    ----------
    settings
        The stream's name, columns and units.
    screen_size_px
        The screen's width and height, for positions that are fractions.
    timeout_s
        How long to wait for the stream to appear.

    Raises
    ------
    StimulusError
        If no stream or several match, or the stream cannot be opened or has no screen coordinates.
    """

    def __init__(self, settings: TrackerSettings, screen_size_px: tuple[int, int], timeout_s: float) -> None:
        self._settings = settings
        self._screen_size_px = screen_size_px
        self._closed_event = threading.Event()
        self._source: _GazeSource | None = _open_source(settings, timeout_s)

    def calibrate(self) -> None:
        """Do nothing: the tracker's own program calibrates it."""

    def read_samples(self) -> Float64Array:
        """Return new rows of LSL time, x and y in pixels. There are none while the stream is lost."""
        source = self._source
        if not source:
            return np.empty((0, 3))
        try:
            max_sample_count = max(1, source.inlet.samples_available())
            values, timestamps = source.inlet.pull_chunk(0.0, max_sample_count)
        except LostError, LslTimeoutError:
            self._source = None
            threading.Thread(target=self._reconnect_source, name="gaze", daemon=True).start()
            return np.empty((0, 3))
        positions = source.columns.convert_to_pixels(values.astype(np.float64), self._screen_size_px)
        return np.column_stack([timestamps, positions])

    def send_message(self, text: str, timestamp: float | None = None) -> None:
        """Do nothing: there is no data file."""

    def close(self) -> None:
        """Release the inlet, and stop any reconnection."""
        self._closed_event.set()
        self._source = None

    def _reconnect_source(self) -> None:
        """Retry opening the stream until that succeeds or the tracker is closed. This runs in its own thread."""
        while not self._source and not self._closed_event.is_set():
            with contextlib.suppress(StimulusError):
                self._source = _open_source(self._settings, _RESOLVE_INTERVAL_S)


def _open_source(settings: TrackerSettings, timeout_s: float) -> _GazeSource:
    """Find the gaze stream, open an inlet whose timestamps are on the local clock, and select its columns."""
    inlet = pylsl.StreamInlet(
        _find_stream(settings, timeout_s),
        max_chunklen=1,  # Tobii's relay would otherwise send 1,200 samples at a time
        recover=False,
        processing_flags=pylsl.proc_clocksync,
        as_numpy=True,
    )
    try:
        labels = _read_labels(inlet.info(_INLET_TIMEOUT_S))
        inlet.time_correction(_INLET_TIMEOUT_S)  # the first call takes half a second, too long for a frame
        inlet.open_stream(_INLET_TIMEOUT_S)
    except (LostError, LslTimeoutError) as error:
        raise StimulusError("The gaze stream was seen, but cannot be opened. Check its machine's firewall.") from error
    return _GazeSource(inlet, select_gaze_columns(labels, inlet.channel_count, settings))


def _read_labels(stream_info: pylsl.StreamInfo) -> list[str]:
    """Return the stream's column labels, read with liblsl's parser, which also accepts malformed XML."""
    labels = []
    channel = stream_info.desc().child("channels").child("channel")
    while not channel.empty():
        labels.append(channel.child_value("label"))
        channel = channel.next_sibling("channel")
    return labels[: stream_info.channel_count()]


def _find_stream(settings: TrackerSettings, timeout_s: float) -> pylsl.StreamInfo:
    """Return the only stream that `settings` select. Raise StimulusError if there is none, or there are several."""
    resolver = open_resolver(2 * _RESOLVE_INTERVAL_S)
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        time.sleep(_RESOLVE_INTERVAL_S)  # allows every stream to reply, so that an ambiguity is detected
        streams = [stream for stream in resolver.results() if _is_selected(stream, settings)]
        if len(streams) > 1:
            names = ", ".join(f'"{stream.name()}" on {stream.hostname()}' for stream in streams)
            raise StimulusError(
                f"There are {len(streams)} gaze streams: {names}. Choose with tracker.stream, or close one."
            )
        if streams:
            return streams[0]
    description = f'named "{settings.stream}"' if settings.stream else "of type Gaze or Eyetracker"
    raise StimulusError(f"No LSL stream {description} was found. Start the tracker's LSL relay, or set tracker.stream.")


def _is_selected(stream: pylsl.StreamInfo, settings: TrackerSettings) -> bool:
    """Return whether `stream` has the configured name or, without one, is a gaze stream that no presenter publishes."""
    if settings.stream:
        return bool(stream.name().casefold() == settings.stream.casefold())
    return stream.type().casefold() in GAZE_STREAM_TYPES and not parse_source_owner(stream.source_id())

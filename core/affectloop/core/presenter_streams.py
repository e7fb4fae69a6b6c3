"""The descriptions of the presenter's two streams, which are the same in the recording and on LSL."""

import pylsl

from affectloop.core.bus.presenter_protocol import GazeFormat
from affectloop.core.markers import get_presenter_stream_name


def describe_marker_stream(signal_name: str, source_id: str) -> pylsl.StreamInfo:
    """Return the description of the markers that accompany the signal stream `signal_name`."""
    return pylsl.StreamInfo(get_presenter_stream_name(signal_name), "Markers", 1, 0.0, "string", source_id)


def describe_gaze_stream(signal_name: str, source_id: str, gaze_format: GazeFormat) -> pylsl.StreamInfo:
    """Return the description of the gaze, whose x and y are pixels from the screen's top left corner."""
    info = pylsl.StreamInfo(
        f"{get_presenter_stream_name(signal_name)} gaze", "Gaze", 2, gaze_format.rate_hz, "float32", source_id
    )
    info.set_channel_labels(["x", "y"])
    info.set_channel_units("pixels")
    width_px, height_px = gaze_format.screen_size_px
    screen = info.desc().append_child("screen")
    screen.append_child_value("width", str(width_px))
    screen.append_child_value("height", str(height_px))
    return info

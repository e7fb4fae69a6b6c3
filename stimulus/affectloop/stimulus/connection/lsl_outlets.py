"""Copies of the presenter's markers and gaze on LSL, for LabRecorder or OxySoft, if `lsl.outlets` enables them."""

import pylsl

from affectloop.core.array_types import Float64Array
from affectloop.core.bus.presenter_protocol import GazeFormat
from affectloop.core.config.settings import Settings
from affectloop.core.presenter_streams import describe_gaze_stream, describe_marker_stream


class PresenterOutlets:
    """Publish the streams that `settings.lsl.outlets` names.

    Acquisition recognises the streams by `source_id` and ignores them, because it receives their samples as uploads.
    """

    def __init__(self, settings: Settings, source_id: str) -> None:
        self._settings = settings
        self._source_id = source_id
        self._marker_outlet: pylsl.StreamOutlet | None = None
        self._gaze_outlet: pylsl.StreamOutlet | None = None
        if "markers" in settings.lsl.outlets:
            self._marker_outlet = pylsl.StreamOutlet(describe_marker_stream(settings.source.stream, source_id))

    def open_gaze_outlet(self, gaze_format: GazeFormat) -> None:
        """Open the gaze outlet with the rate and screen size in `gaze_format`, if it is enabled."""
        if "gaze" in self._settings.lsl.outlets:
            stream_info = describe_gaze_stream(self._settings.source.stream, self._source_id, gaze_format)
            self._gaze_outlet = pylsl.StreamOutlet(stream_info)

    def push_marker(self, text: str, timestamp: float) -> None:
        """Publish the encoded marker `text` with the LSL time `timestamp`, if the marker outlet is open."""
        if self._marker_outlet:
            self._marker_outlet.push_sample([text], timestamp)

    def push_gaze(self, samples: Float64Array) -> None:
        """Publish `samples`, shape (sample, 3) with LSL time, x and y, if the gaze outlet is open."""
        if self._gaze_outlet:
            timestamps = samples[:, 0].tolist()
            positions_px = samples[:, 1:].tolist()
            self._gaze_outlet.push_chunk(positions_px, timestamps)

    def close(self) -> None:
        """Release the outlets, which pylsl then destroys."""
        self._marker_outlet = None
        self._gaze_outlet = None

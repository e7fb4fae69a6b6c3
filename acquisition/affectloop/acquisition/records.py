"""Records: the stream headers, samples and clock offsets that acquisition receives, in the order of their arrival.

The LSL inlets, the file readers and the simulator all produce records, and the recorder writes them as they arrive. A
session's results are therefore a function of its records and its settings alone.
"""

import math
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from affectloop.core.array_types import Float64Array
from affectloop.core.clock import PlaybackTiming
from affectloop.core.markers import parse_source_owner

FIRST_TIMESTAMP = 1000.0  # the start of generated records; LSL replaces a timestamp of 0 with the current time
_MAX_PAUSE_S = 30.0
_LEVEL_HOLD_TOLERANCE_S = 1.0  # a trigger line's samples can arrive in bursts
_PLAYBACK_CHUNK_S = 0.005
_CONTROL_ENTITY_PATTERN = re.compile(r"&#(?:0?[0-8]|1[124-9]|2\d|3[01]);")
_XML_TAG_PATTERN = re.compile(r"(</?)([^\s<>/?!]+)")

StreamRole = Literal["signal", "markers", "gaze"]
MarkerRow = tuple[str, ...]


def repair_xml(xml: str) -> str:
    """Return a stream description as well-formed XML. A well-formed one is returned unchanged.

    liblsl passes on control characters and element names that XML forbids. Each such character reference is replaced
    with a space, and each such character in an element name with an underscore.
    """
    try:
        ElementTree.fromstring(xml)
    except ElementTree.ParseError:
        xml_without_controls = _CONTROL_ENTITY_PATTERN.sub(" ", xml)
        return _XML_TAG_PATTERN.sub(_repair_tag, xml_without_controls)
    return xml


def _repair_tag(tag_match: re.Match[str]) -> str:
    opening, element_name = tag_match.groups()
    return opening + re.sub(r"[^A-Za-z0-9_.-]", "_", element_name)


class Column(NamedTuple):
    """The description of one column of a stream, as the texts of an LSL `channel` element."""

    label: str = ""
    type: str = ""
    unit: str = ""
    wavelength: str = ""

    @classmethod
    def from_xml_element(cls, channel: ElementTree.Element) -> Self:
        """Parse a `channel` element of an LSL stream description. A missing child becomes an empty string."""
        return cls(
            label=channel.findtext("label", "").strip(),
            type=channel.findtext("type", "").strip(),
            unit=channel.findtext("unit", "").strip(),
            wavelength=channel.findtext("wavelength", "").strip(),
        )

    def to_xml_texts(self) -> dict[str, str]:
        """Return the text of each child of an LSL `channel` element, by element name."""
        return {"label": self.label, "type": self.type, "unit": self.unit, "wavelength": self.wavelength}


@dataclass(frozen=True)
class StreamHeader:
    """The record that starts a stream, and describes it. A signal stream replaces the previous signal stream.

    Attributes
    ----------
    id
        The number by which the stream's other records refer to it.
    role
        What the session uses the stream for.
    name, type, format, hostname
        The stream's LSL name, content type, channel format and machine.
    columns
        The description of each column.
    rate_hz
        The nominal sample rate, or 0 for an irregular stream.
    timing
        The playback speed and mode that the source declares.
    simulated
        Whether the source declares that its signal is simulated.
    owner
        For a stream that affectloop publishes, the id of the session or the name of the signal that it belongs to.
    xml
        The complete LSL description, if the stream came from LSL.
    notes
        What was repaired or assumed when a file was converted to this stream.
    """

    id: int
    role: StreamRole
    name: str
    columns: tuple[Column, ...] = (Column(),)
    type: str = "Markers"
    format: str = "string"
    rate_hz: float = 0.0
    hostname: str = ""
    timing: PlaybackTiming = PlaybackTiming()  # noqa: RUF009
    simulated: bool = False
    owner: str = ""
    xml: str = ""
    notes: tuple[str, ...] = ()

    @classmethod
    def from_xml(cls, stream_id: int, role: StreamRole, xml: str) -> Self:
        """Parse the LSL stream description `xml` into a header with the given `stream_id` and `role`."""
        xml = repair_xml(xml)
        info = ElementTree.fromstring(xml)
        column_count = int(info.findtext("channel_count", "1"))
        described_columns = [Column.from_xml_element(channel) for channel in info.iterfind("desc/channels/channel")]
        padded_columns = described_columns + [Column()] * column_count
        timing = PlaybackTiming(
            speed=float(info.findtext("desc/affectloop/speed", "1")),
            is_lockstep=info.findtext("desc/affectloop/lockstep") == "True",
        )
        return cls(
            stream_id,
            role,
            name=info.findtext("name", ""),
            columns=tuple(padded_columns[:column_count]),
            type=info.findtext("type", ""),
            format=info.findtext("channel_format", ""),
            rate_hz=float(info.findtext("desc/affectloop/rate_hz") or info.findtext("nominal_srate", "0")),
            hostname=info.findtext("hostname", ""),
            timing=timing,
            simulated=info.findtext("desc/affectloop/simulated") == "True",
            owner=parse_source_owner(info.findtext("source_id", "")),
            xml=xml,
        )

    @property
    def is_one_hot(self) -> bool:
        """Whether the stream has one numeric column per annotation, which is non-zero when that annotation occurs.

        mne-lsl's player sends annotations in this form.
        """
        return self.type == "annotations" and self.format != "string"

    def __str__(self) -> str:
        """Return the stream's name and machine, as the subject of a message."""
        return f'The stream "{self.name}" on {self.hostname}' if self.hostname else f'"{self.name}"'


class Samples(NamedTuple):
    """The record of consecutive samples of one stream.

    Attributes
    ----------
    stream_id
        The id of the stream's header.
    timestamps : shape (sample,)
        Seconds on the sender's LSL clock.
    values : shape (sample, column)
        The values in the stream's own format. Texts are `bytes` in an object array.
    """

    stream_id: int
    timestamps: Float64Array
    values: NDArray[Any]


class ClockOffset(NamedTuple):
    """The record of a clock measurement, which applies to the stream's later samples.

    Attributes
    ----------
    stream_id
        The id of the stream's header.
    timestamp
        The time of the measurement, on the sender's LSL clock.
    offset_s
        What to add to the stream's timestamps to get the acquisition machine's LSL time.
    """

    stream_id: int
    timestamp: float
    offset_s: float


Record = StreamHeader | Samples | ClockOffset


def build_text_sample(stream_id: int, timestamp: float, text: str) -> Samples:
    """Return one sample of a single-column text stream, with the value `text` at `timestamp`."""
    return Samples(stream_id, np.array([timestamp]), np.array([[text.encode()]], dtype=object))


def merge_text_markers(
    signal: Samples, markers: Iterable[tuple[float, str]], marker_stream_id: int
) -> Iterator[Samples]:
    """Apply `merge_by_timestamp` to `signal` and the (timestamp, text) `markers` of the stream `marker_stream_id`."""
    marker_samples = (build_text_sample(marker_stream_id, timestamp, text) for timestamp, text in markers)
    return merge_by_timestamp(signal, marker_samples)


def merge_by_timestamp(signal: Samples, markers: Iterable[Samples]) -> Iterator[Samples]:
    """Yield pieces of `signal`, and `markers` between them, in the order in which they would arrive live.

    Each marker follows the first signal sample whose timestamp is at least its own. `markers` must be single samples in
    the order of their timestamps.
    """
    stream_id, timestamps, values = signal
    start_index = 0
    running_max_timestamps = np.maximum.accumulate(timestamps)
    for marker in markers:
        sample_index = int(np.searchsorted(running_max_timestamps, marker.timestamps.item(0)))
        stop_index = min(sample_index + 1, len(timestamps))
        if stop_index > start_index:
            yield Samples(stream_id, timestamps[start_index:stop_index], values[start_index:stop_index])
        yield marker
        start_index = stop_index
    if start_index < len(timestamps):
        yield Samples(stream_id, timestamps[start_index:], values[start_index:])


class MarkerRowReader:
    """Convert the samples of the marker stream `stream` to rows of text.

    The number 0 becomes an empty text, and a row of empty texts is not a marker. Numbers that arrive at a regular rate
    are a trigger line, where only a change of level is a marker. Many streams declare a rate but send one sample per
    event, so the interval between the timestamps decides whether a repeated number is a held level or a new marker.
    """

    def __init__(self, stream: StreamHeader) -> None:
        self._level_hold_s = 0.0  # a value that repeats within this time is a held level
        if stream.rate_hz and stream.format != "string":
            self._level_hold_s = _LEVEL_HOLD_TOLERANCE_S + 1 / stream.rate_hz
        self._previous_levels: MarkerRow = ("",) * len(stream.columns)
        self._previous_timestamp = -math.inf
        self._annotation_names = [column.label for column in stream.columns] if stream.is_one_hot else None

    def read_rows(self, timestamps: Float64Array, values: NDArray[Any]) -> Iterator[tuple[float, MarkerRow]]:
        """Yield the markers in the stream's next samples.

        Parameters
        ----------
        timestamps : shape (sample,)
            The samples' timestamps in seconds.
        values : shape (sample, column)
            The samples' values.

        Yields
        ------
        timestamp : float
            The marker's timestamp.
        row : MarkerRow
            One text per column. For a one-hot stream, the only text is the annotation's name.
        """
        if self._annotation_names:
            for sample_index, column_index in np.argwhere(values):
                yield timestamps.item(sample_index), (self._annotation_names[column_index],)
            return
        for timestamp, sample in zip(timestamps.tolist(), values.tolist(), strict=True):
            levels = tuple(map(_format_marker, sample))
            row = levels
            if abs(timestamp - self._previous_timestamp) < self._level_hold_s:
                row = tuple(
                    "" if text == previous_text else text
                    for text, previous_text in zip(levels, self._previous_levels, strict=True)
                )
            self._previous_levels = levels
            self._previous_timestamp = timestamp
            if any(row):
                yield timestamp, row


def _format_marker(value: bytes | str | float) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    if isinstance(value, str):
        return value.strip()
    return f"{value:.10g}" if value else ""


def throttle_records(records: Iterable[Record], speed: float) -> Iterator[Record]:
    """Yield `records` at the pace of the signal's timestamps, sleeping until each signal sample is due.

    Parameters
    ----------
    records
        The records. Those that are not signal samples are yielded without delay.
    speed
        Seconds of signal per second of real time, or infinity for no delay. A gap in the signal counts as 30 s at most.
    """
    signal_stream_id = -1
    last_due_time = math.nan
    last_timestamp = math.nan
    for record in records:
        if isinstance(record, StreamHeader) and record.role == "signal":
            signal_stream_id = record.id
        if speed == math.inf or not isinstance(record, Samples) or record.stream_id != signal_stream_id:
            yield record
            continue
        if math.isnan(last_due_time):
            last_due_time = time.monotonic()
        intervals_s = np.diff(record.timestamps, prepend=last_timestamp)
        pauses_s = np.nan_to_num(intervals_s).clip(0, _MAX_PAUSE_S)
        due_times = last_due_time + np.cumsum(pauses_s) / speed
        last_due_time = due_times[-1]
        last_timestamp = record.timestamps[-1]
        yield from _release_when_due(record, due_times)


def _release_when_due(samples: Samples, due_times: Float64Array) -> Iterator[Samples]:
    """Yield `samples` in chunks, each once `time.monotonic` has reached the due time of its last sample."""
    start_index = 0
    while start_index < len(due_times):
        chunk_end_time = max(due_times[start_index], time.monotonic()) + _PLAYBACK_CHUNK_S
        stop_index = int(np.searchsorted(due_times, chunk_end_time, side="right"))
        time.sleep(max(0.0, due_times[stop_index - 1] - time.monotonic()))
        rows = slice(start_index, stop_index)
        yield Samples(samples.stream_id, samples.timestamps[rows], samples.values[rows])
        start_index = stop_index

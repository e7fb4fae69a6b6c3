"""The types of markers, and the parsing of a marker's text.

A marker comes from the presenter or a lab's own stimulus program. An internal marker is one that acquisition adds to
the recording, so that a replay repeats the decisions that depended on real time.
"""

import re
from collections.abc import Mapping

import msgspec

from affectloop.core.config.settings import TrialSettings, normalize_marker
from affectloop.core.events import Arousal, Hold, Label, Order, Trial, TrialEnding, Viewing

GAZE_STREAM_TYPES = ("gaze", "eyetracker")  # LSL stream types in lower case; Tobii's relay uses the second


class Onset(msgspec.Struct, frozen=True, tag_field="event", tag="onset", omit_defaults=True):
    """An image has appeared, which starts a trial. Its JSON form is ``{"event": "onset", "image": ...}``.

    Attributes
    ----------
    image
        The image's name.
    label, arousal
        The image's valence and arousal classes, if they are known.
    trial
        The sender's number for the trial.
    duration_s
        The planned duration of the presentation.
    """

    image: str | None = None
    label: Label | None = None
    arousal: Arousal | None = None
    trial: int | None = None
    duration_s: float | None = None


class OffsetMarker(msgspec.Struct, frozen=True, tag_field="event", tag="offset"):
    """A trial's image has disappeared, or will not be shown."""

    trial: int
    ending: TrialEnding = "shown"
    image: str | None = None


class PresenterReport(msgspec.Struct, frozen=True, tag_field="event", tag="report"):
    """An event from the presenter. It is sent as a marker, so that it is recorded and a replay repeats it."""

    body: Order | Viewing | Hold


class SignalTimeout(msgspec.Struct, frozen=True, tag_field="event", tag="deadline"):
    """Internal marker: no sample has arrived for `silent_s`. It makes a replay reject the same trials."""

    silent_s: float


class PresenterDisconnected(msgspec.Struct, frozen=True, tag_field="event", tag="gone"):
    """Internal marker: the presenter has exited, crashed or been replaced."""


class SessionResumed(msgspec.Struct, frozen=True, tag_field="event", tag="resumed"):
    """Internal marker: acquisition has resumed the session.

    Attributes
    ----------
    ended
        Whether the session had ended, as opposed to crashed.
    last_trial
        The highest trial number that has been used, including trials whose data are lost.
    unrecorded
        The trials that are in the journal but not in the recording, as can happen after a power cut.
    """

    ended: bool
    last_trial: int = 0
    unrecorded: list[Trial] = []


class MarkerClockJump(msgspec.Struct, frozen=True, tag_field="event", tag="jumped"):
    """Internal marker of release 0.1: a marker stream's clock has jumped ahead by `ahead_s`, and stays ahead."""

    ahead_s: float


class MistimedInterval(msgspec.Struct, frozen=True, tag_field="event", tag="mistimed"):
    """Internal marker: the following markers are not on the signal's clock. It applies until the next of its kind.

    Attributes
    ----------
    first_stamp, last_stamp
        The range of affected timestamps, after clock correction.
    detail
        The text with which the affected trials are rejected.
    """

    first_stamp: float
    last_stamp: float
    detail: str


class SignalMismatch(msgspec.Struct, frozen=True, tag_field="event", tag="mismatch"):
    """Internal marker: the signal has started or stopped contradicting the settings that interpret its columns.

    Attributes
    ----------
    interpretation
        The hash of those settings. The marker is ignored under other settings, so that a re-analysis can correct them.
    detail
        A description of the mismatch, or None if it has ended.
    """

    interpretation: str
    detail: str | None


class BadSegment(msgspec.Struct, frozen=True, tag_field="event", tag="bad_segment"):
    """The signal is unusable for `duration_s` from this marker's timestamp. `name` is the source annotation's name."""

    duration_s: float
    name: str = "BAD"


class MalformedOnset(msgspec.Struct, frozen=True):
    """An onset marker with invalid fields. The trial still starts, because it cannot be recorded again.

    Attributes
    ----------
    onset
        The valid fields.
    problem
        The invalid fields and their values.
    """

    onset: Onset
    problem: str


Marker = (
    Onset
    | OffsetMarker
    | PresenterReport
    | SignalTimeout
    | PresenterDisconnected
    | SessionResumed
    | MarkerClockJump
    | MistimedInterval
    | SignalMismatch
    | BadSegment
)
InternalMarker = (
    SignalTimeout | PresenterDisconnected | SessionResumed | MarkerClockJump | MistimedInterval | SignalMismatch
)

_marker_decoder = msgspec.json.Decoder(Marker)
_AROUSAL_BY_NEMO_MARKER: Mapping[str, Arousal] = {"hapv": "high", "hanv": "high", "lapv": "low", "lanv": "low"}


def get_presenter_stream_name(signal_stream_name: str) -> str:
    """Return the name of the presenter's marker stream that accompanies the signal stream `signal_stream_name`."""
    return f"{signal_stream_name} stimulus"


def build_owned_source_id(source_id: str, owner: str) -> str:
    """Return an LSL source id that marks a stream as belonging to `owner`, so that other sessions ignore it.

    Parameters
    ----------
    source_id
        The source id without an owner.
    owner
        The id of a session, or the name of a signal stream.
    """
    return f"{source_id} (affectloop, for {owner})"


def parse_source_owner(source_id: str) -> str:
    """Return the owner that `build_owned_source_id` added to `source_id`, or an empty string if it has none."""
    owner_match = re.search(r" \(affectloop, for (.*)\)$", source_id)
    return owner_match[1] if owner_match else ""


def encode_marker(marker: Marker) -> str:
    """Return the JSON text of `marker`, which `MarkerParser` parses."""
    return msgspec.json.encode(marker).decode()


class MarkerParser:
    """Parse marker texts: the onset markers that the `trials` settings list, and JSON markers."""

    def __init__(self, settings: TrialSettings) -> None:
        texts_by_label: list[tuple[Label | None, tuple[str | int, ...]]] = [
            (None, settings.unlabelled),
            ("positive", settings.positive),
            ("negative", settings.negative),
        ]
        self._labels_by_marker: dict[str, Label | None] = {}
        for label, texts in texts_by_label:
            for text in texts:
                self._labels_by_marker[normalize_marker(text)] = label

    def parse_marker(self, text: str) -> Marker | MalformedOnset | None:
        """Return the marker that `text` represents, or None if it is not recognised."""
        normalized_text = normalize_marker(text)
        if normalized_text in self._labels_by_marker:
            label = self._labels_by_marker[normalized_text]
            arousal = _AROUSAL_BY_NEMO_MARKER.get(normalized_text)
            return Onset(label=label, arousal=arousal)
        try:
            marker: Marker = _marker_decoder.decode(text)
        except msgspec.ValidationError:
            return _parse_lenient_onset(text)
        except msgspec.DecodeError:
            return None
        return marker


def _parse_lenient_onset(text: str) -> Onset | MalformedOnset | None:
    """Parse a JSON onset that fails strict validation, as a lab's own script may send it.

    Keys and labels may be in any case, the image may be a number, and the trial may be a float such as 1.0. The label
    "neutral" counts as no label. Return None if `text` is not an onset.
    """
    try:
        json_object = msgspec.json.decode(text, type=dict[str, object])
    except msgspec.DecodeError:
        return None
    raw_fields = {key.casefold(): value for key, value in json_object.items()}
    if str(raw_fields.get("event")).casefold() != "onset":
        return None
    valid_fields = {}
    invalid_fields = []
    for field in msgspec.structs.fields(Onset):
        value = raw_fields.get(field.name)
        if value is None:
            continue
        normalized_value = str(value) if field.name == "image" else normalize_marker(str(value))
        try:
            valid_fields[field.name] = msgspec.convert(normalized_value, field.type, strict=False)
        except msgspec.ValidationError:
            is_neutral_label = field.name == "label" and normalized_value == "neutral"
            if not is_neutral_label:
                invalid_fields.append(f"{field.name} = {value!r}")
    onset = Onset(**valid_fields)
    if invalid_fields:
        return MalformedOnset(onset, ", ".join(invalid_fields))
    return onset

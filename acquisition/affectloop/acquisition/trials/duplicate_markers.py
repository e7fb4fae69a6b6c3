"""Detecting onset markers that duplicate an earlier one, so that `onset_filter.py` opens one trial per onset.

A repeat is a duplicate from the same sender. A copy is a duplicate from another sender.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from affectloop.core.config.settings import normalize_marker
from affectloop.core.features import TRIAL_S
from affectloop.core.markers import Onset

SIMULTANEITY_TOLERANCE_S = 0.5
MAX_COPY_DELAY_S = 5.0
_RECENT_ONSET_COUNT = 64


class MarkerForm(IntEnum):
    """How an onset is announced. A lower value has the more reliable timestamp."""

    NUMBERED = 0  # JSON with a trial number, as the presenter sends
    JSON = 1
    TEXT = 2  # a plain label
    FORWARDED = 3  # OxySoft's "LSL 111", and the signal's event column


class MarkerSender(NamedTuple):
    """One origin of markers.

    The form is part of it because a file can hold a program's markers and their forwarded copies in one stream.
    """

    form: MarkerForm
    stream_id: int


@dataclass
class KnownOnset:
    """A trial's onset, as its most reliable marker gives it, and the senders that have announced it."""

    trial_number: int
    time_s: float
    onset: Onset
    text: str
    sender: MarkerSender
    senders: set[MarkerSender] = field(default_factory=set)

    def is_superseded_by(self, sender: MarkerSender, time_s: float) -> bool:
        """Return whether a copy is more reliable: it has a better form, or the same form and an earlier timestamp."""
        return (sender.form, time_s) < (self.sender.form, self.time_s)


def resolve_marker_sender(stream_id: int, text: str, onset: Onset, is_from_event_column: bool) -> MarkerSender:
    """Classify an onset marker by its form and its stream.

    Parameters
    ----------
    stream_id
        The stream that delivered the marker.
    text, onset
        The marker as it was received, and parsed.
    is_from_event_column
        Whether it comes from the signal's event column.
    """
    if onset.trial is not None:
        return MarkerSender(MarkerForm.NUMBERED, stream_id)
    if text.startswith("{"):
        return MarkerSender(MarkerForm.JSON, stream_id)
    is_forwarded = is_from_event_column or text.casefold().endswith(f"lsl {normalize_marker(text)}")
    return MarkerSender(MarkerForm.FORWARDED if is_forwarded else MarkerForm.TEXT, stream_id)


class DuplicateDetector:
    """Store recent onset markers, and find repeats and copies among new ones. All times are session times."""

    def __init__(self) -> None:
        self._latest_by_sender: dict[MarkerSender, tuple[float, Onset]] = {}
        self._recent_onsets: deque[KnownOnset] = deque(maxlen=_RECENT_ONSET_COUNT)

    def register_marker(self, sender: MarkerSender, onset: Onset, time_s: float) -> bool:
        """Store a sender's latest onset marker, and return whether it repeats that sender's previous one.

        The interval counts from the previous repeat, so a marker that is sent with every frame is one onset.
        """
        latest = self._latest_by_sender.get(sender)
        self._latest_by_sender[sender] = (time_s, onset)
        if latest is None:
            return False
        previous_s, previous = latest
        max_interval_s = SIMULTANEITY_TOLERANCE_S if onset.trial is None else TRIAL_S
        is_same = (onset.trial, onset.image, onset.label) == (previous.trial, previous.image, previous.label)
        return is_same and abs(time_s - previous_s) < max_interval_s

    def add_onset(self, known_onset: KnownOnset) -> None:
        """Store the onset of a new trial, with which `match_copy` compares later markers."""
        known_onset.senders.add(known_onset.sender)
        self._recent_onsets.append(known_onset)

    def match_copy(self, sender: MarkerSender, onset: Onset, text: str, time_s: float) -> KnownOnset | None:
        """Find the nearest known onset of which a marker is a copy, and add the marker's sender to it.

        An onset matches at most one marker from each sender.

        Parameters
        ----------
        sender
            The marker's origin.
        onset, text
            The marker, parsed and as it was received.
        time_s
            The marker's session time.

        Returns
        -------
        KnownOnset or None
            None if the marker is not a copy.
        """
        matches = [
            known_onset
            for known_onset in self._recent_onsets
            if sender not in known_onset.senders and _is_copy(known_onset, onset, text, time_s)
        ]
        nearest = min(matches, key=lambda known_onset: abs(known_onset.time_s - time_s), default=None)
        if nearest:
            nearest.senders.add(sender)
        return nearest


def _is_copy(known_onset: KnownOnset, onset: Onset, text: str, time_s: float) -> bool:
    """Return whether a marker announces `known_onset`. A simultaneous marker needs less agreement than a later one."""
    delay_s = abs(time_s - known_onset.time_s)
    if not delay_s <= MAX_COPY_DELAY_S:
        return False
    if _are_in_conflict(onset.trial, known_onset.onset.trial) or _are_in_conflict(onset.image, known_onset.onset.image):
        return False
    has_same_label = onset.label == known_onset.onset.label
    if delay_s < SIMULTANEITY_TOLERANCE_S:
        return has_same_label or onset.trial is not None or known_onset.onset.trial is not None
    return has_same_label and (onset.label is not None or normalize_marker(text) == normalize_marker(known_onset.text))


def _are_in_conflict(first: object, second: object) -> bool:
    return first is not None and second is not None and first != second

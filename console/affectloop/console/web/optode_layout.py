"""Lay out a montage's optodes for the console and the preflight check, and find those that need reseating."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from affectloop.core.cap_templates import find_template_by_title
from affectloop.core.montage import Montage

_SHORT_CHANNEL_STRETCH = 2.6  # at its true length, a short channel's line is too short for its label


class OptodeLayout(msgspec.Struct):
    """A montage as the page draws it.

    Attributes
    ----------
    name
        The montage's name.
    positions_mm
        Each optode's (x, y) by its label. Empty if the montage has no positions.
    channels
        The labels of each channel's source and detector.
    short_indices
        The indices of the short channels in `channels`.
    is_oriented
        Whether the positions are a template's, whose left is the participant's right when it is worn on the forehead.
    """

    name: str
    positions_mm: dict[str, tuple[float, float]]
    channels: list[tuple[str, str]]
    short_indices: list[int]
    is_oriented: bool


def build_optode_layout(montage: Montage) -> OptodeLayout:
    """Describe `montage` for the cap screen.

    A built-in template's optodes are labelled Tx and Rx, as on the device, and its short channels are lengthened.
    """
    is_template = find_template_by_title(montage.name) is not None
    label_prefixes = {"S": "Tx", "D": "Rx"} if is_template else {"S": "S", "D": "D"}

    def to_label(optode_name: str) -> str:
        return label_prefixes[optode_name[0]] + optode_name[1:]

    positions_mm = {to_label(name): position_mm for name, position_mm in montage.project_optodes_to_plane().items()}
    channels = [(to_label(f"S{channel.source}"), to_label(f"D{channel.detector}")) for channel in montage.channels]
    short_indices = [index for index, channel in enumerate(montage.channels) if channel.is_short]
    is_oriented = is_template and bool(positions_mm)
    if is_oriented:
        for index in short_indices:
            source, detector = channels[index]
            positions_mm[source] = _compute_stretched_position(positions_mm[source], positions_mm[detector])
    return OptodeLayout(montage.name, positions_mm, channels, short_indices, is_oriented)


def _compute_stretched_position(
    source_mm: tuple[float, float], detector_mm: tuple[float, float]
) -> tuple[float, float]:
    """Return the source's position at `_SHORT_CHANNEL_STRETCH` times its distance from the detector."""
    origin = complex(*detector_mm)
    offset = complex(*source_mm) - origin
    position = origin + offset * _SHORT_CHANNEL_STRETCH
    return position.real, position.imag


def find_optodes_to_reseat(layout: OptodeLayout, good_flags: Sequence[bool]) -> list[list[str]]:
    """Find a small set of optodes that explains all bad channels.

    The search is greedy. An optode with a good channel is known to touch the skin, so optodes without one are
    preferred, and then those with the most unexplained bad channels.

    Parameters
    ----------
    layout
        The cap.
    good_flags
        Whether each of `layout.channels` is good.

    Returns
    -------
    suspect_groups
        Each item is one optode's label, or both labels of a single bad channel whose optodes both have good channels.
    """
    bad_channels = []
    coupled_optodes: set[str] = set()
    for optode_pair, is_good in zip(layout.channels, good_flags, strict=True):
        if is_good:
            coupled_optodes.update(optode_pair)
        else:
            bad_channels.append(optode_pair)
    suspect_groups = []
    while bad_channels:
        suspect = _select_suspect_optode(bad_channels, coupled_optodes)
        explained_channels = [optode_pair for optode_pair in bad_channels if suspect in optode_pair]
        is_ambiguous = suspect in coupled_optodes and len(explained_channels) == 1
        suspect_groups.append(list(explained_channels[0]) if is_ambiguous else [suspect])
        bad_channels = [optode_pair for optode_pair in bad_channels if suspect not in optode_pair]
    return suspect_groups


def _select_suspect_optode(bad_channels: Sequence[tuple[str, str]], coupled_optodes: set[str]) -> str:
    """Return the optode with the most `bad_channels`, preferring any that is not in `coupled_optodes`."""
    bad_channel_counts = Counter(optode for optode_pair in bad_channels for optode in optode_pair)
    return max(bad_channel_counts, key=lambda optode: (optode not in coupled_optodes, bad_channel_counts[optode]))

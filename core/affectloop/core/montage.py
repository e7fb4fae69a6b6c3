"""The montage: the optode positions, and the source-detector pairs that are channels.

A reader or a cap template produces a `MontageLayout`. Validating its distances gives the `Montage` that a session
processes with and stores in session.json.
"""

import math
import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from affectloop.core.config.toml_loader import convert_to_struct, read_toml
from affectloop.core.errors import MontageError

SHORT_CHANNEL_THRESHOLD_MM = 15.0
_MAX_PLAUSIBLE_DISTANCE_MM = 100.0
PLAUSIBLE_DISTANCE_RANGE_MM = (10.0, _MAX_PLAUSIBLE_DISTANCE_MM)
MAX_DISTANCE_MM = 60.0  # the longest channel that is used from an array that records every pair
MAX_CHANNELS = 5_000
_TYPICAL_DISTANCE_RANGE_MM = (15.0, 60.0)  # less than a decade wide, so at most one of `_UNIT_ERRORS` fits
_STANDARD_DISTANCE_RANGE_MM = (20.0, 45.0)  # a channel of this length shows that the length unit is correct
_MAX_LISTED_PAIRS = 12
# The likely cause of wrong distances, by the factor that corrects them.
_UNIT_ERRORS = {
    10.0: "centimetres declared as millimetres",
    100.0: "metres declared as centimetres",
    1000.0: "metres declared as millimetres",
    0.1: "millimetres declared as centimetres",
    0.01: "centimetres declared as metres",
    0.001: "millimetres declared as metres",
}

Position = tuple[float, ...]  # (x, y) or (x, y, z) in mm
OptodePair = tuple[int, int]  # (source number, detector number)


class Channel(msgspec.Struct, frozen=True):
    """A source-detector pair, by optode numbers, and the distance between the two optodes."""

    source: int
    detector: int
    distance_mm: float

    @property
    def name(self) -> str:
        """The channel's name, such as "S1_D2"."""
        return f"S{self.source}_D{self.detector}"

    @property
    def is_short(self) -> bool:
        """Whether this is a short-separation channel, which measures only the scalp."""
        return self.distance_mm < SHORT_CHANNEL_THRESHOLD_MM


class Montage(msgspec.Struct, frozen=True):
    """The channels of a signal, with validated distances.

    Attributes
    ----------
    name
        The name of the template or the file that the montage comes from.
    channels
        The channels, sorted by source number and then by detector number.
    sources, detectors
        The positions in mm, by optode number. Empty if the positions are unknown.
    """

    name: str
    channels: tuple[Channel, ...]
    sources: dict[int, Position]
    detectors: dict[int, Position]

    @property
    def channel_names(self) -> list[str]:
        """The names of all channels."""
        return [channel.name for channel in self.channels]

    @property
    def long_channel_indices(self) -> list[int]:
        """The indices of the channels that are decoded: the long ones, or all if none is long.

        Short channels are excluded because a model could otherwise learn task-related changes in the scalp.
        """
        indices = [index for index, channel in enumerate(self.channels) if not channel.is_short]
        return indices or list(range(len(self.channels)))

    @property
    def long_channel_names(self) -> list[str]:
        """The names of the channels at `long_channel_indices`."""
        return [self.channels[index].name for index in self.long_channel_indices]

    def project_optodes_to_plane(self) -> dict[str, tuple[float, float]]:
        """Return each optode's coordinates in mm on the two axes with the largest extent, by label ("S1", "D1")."""
        source_positions = {f"S{number}": position for number, position in self.sources.items()}
        detector_positions = {f"D{number}": position for number, position in self.detectors.items()}
        positions_mm = source_positions | detector_positions
        if not positions_mm:
            return {}
        extents_mm = [max(coordinates) - min(coordinates) for coordinates in zip(*positions_mm.values(), strict=True)]
        axes_by_extent = sorted(range(len(extents_mm)), key=lambda axis: -extents_mm[axis])
        first_axis, second_axis = sorted(axes_by_extent[:2])
        return {label: (position[first_axis], position[second_axis]) for label, position in positions_mm.items()}

    def compute_channel_separations(self) -> list[list[float]]:
        """Return the distance in mm between the midpoints of every two channels, shape (channel, channel).

        Without positions the values are only ranks: 1 for channels that share an optode, and 2 for the others.
        """
        if not self.sources:
            return [[_rank_separation(first, second) for second in self.channels] for first in self.channels]
        midpoints = [self._compute_midpoint(channel) for channel in self.channels]
        return [[math.dist(first, second) for second in midpoints] for first in midpoints]

    def _compute_midpoint(self, channel: Channel) -> list[float]:
        coordinate_pairs = zip(self.sources[channel.source], self.detectors[channel.detector], strict=True)
        return [(source + detector) / 2 for source, detector in coordinate_pairs]


def _rank_separation(first: Channel, second: Channel) -> float:
    has_common_optode = first.source == second.source or first.detector == second.detector
    return 1.0 if has_common_optode else 2.0


class ResolvedMontage(NamedTuple):
    """A montage, and notes on what was recognised, assumed or left out to obtain it."""

    montage: Montage
    notes: list[str]


class MontageLayout(msgspec.Struct, frozen=True):
    """A montage as a file or a template states it, before its distances are validated.

    Attributes
    ----------
    name
        The name of the file or the template, for messages.
    pairs
        The channels, in any order and possibly repeated.
    sources, detectors
        The positions by optode number, nominally in mm. They may be incomplete or empty.
    distances_mm
        The channel lengths, which are used if the positions are unusable.
    distance_error
        The error message for a layout with neither positions nor distances, if the reader knows the cause.
    """

    name: str
    pairs: list[OptodePair]
    sources: dict[int, Position]
    detectors: dict[int, Position]
    distances_mm: dict[OptodePair, float] = {}
    distance_error: str = ""

    def build_montage(self, distance_mm: float | None = None) -> Montage:
        """Return the montage from `resolve_montage`, without the notes."""
        return self.resolve_montage(distance_mm).montage

    def resolve_montage(self, distance_mm: float | None = None) -> ResolvedMontage:
        """Validate the distances, correct a wrong length unit, and build the montage.

        Parameters
        ----------
        distance_mm
            The setting `montage.distance_mm`. The positions are scaled so that the median long channel has this length.

        Raises
        ------
        MontageError
            If there are more than `MAX_CHANNELS` channels, or if the distances are unknown or implausible.
        """
        pairs = sorted(set(self.pairs)) if distance_mm else self._select_usable_pairs()
        if len(pairs) > MAX_CHANNELS:
            raise MontageError(
                f"{self.name} has {len(pairs):,} channels, more than the {MAX_CHANNELS:,} that a montage may have. "
                "Choose some of them with montage.file."
            )
        lengths_mm = self._measure_lengths(pairs)
        if lengths_mm is None or not all(0 < length_mm < math.inf for length_mm in lengths_mm):
            return ResolvedMontage(self._build_without_positions(pairs, distance_mm), [])
        notes = []
        distant_count = len(set(self.pairs)) - len(pairs)
        if distant_count:
            notes.append(f"{distant_count} channels longer than {MAX_DISTANCE_MM:.0f} mm were left out.")
        # The length unit is not validated yet, so long channels are identified relative to the longest one.
        min_long_length_mm = max(lengths_mm) / 2
        median_mm = statistics.median(length_mm for length_mm in lengths_mm if length_mm > min_long_length_mm)
        if distance_mm:
            scale = distance_mm / median_mm
        elif _is_in_range(median_mm, PLAUSIBLE_DISTANCE_RANGE_MM):
            scale = 1.0
        else:
            scale = self._infer_unit_factor(median_mm)
            notes.append(
                f"In {self.name} sources and detectors are {median_mm:.3g} mm apart by its length unit. "
                f"It is assumed to hold {_UNIT_ERRORS[scale]}, which gives {median_mm * scale:.3g} mm. "
                "montage.distance_mm overrides that."
            )
        return ResolvedMontage(self._build_with_positions(pairs, lengths_mm, scale), notes)

    def _build_with_positions(self, pairs: list[OptodePair], lengths_mm: list[float], scale: float) -> Montage:
        """Build the montage of `pairs`, with their lengths and optode positions multiplied by `scale`."""
        channels = []
        sources = {}
        detectors = {}
        for (source, detector), length_mm in zip(pairs, lengths_mm, strict=True):
            channels.append(Channel(source, detector, length_mm * scale))
            sources[source] = tuple(coordinate * scale for coordinate in self.sources[source])
            detectors[detector] = tuple(coordinate * scale for coordinate in self.detectors[detector])
        return Montage(self.name, tuple(channels), sources, detectors)

    def _build_without_positions(self, pairs: list[OptodePair], distance_mm: float | None) -> Montage:
        """Build the montage from `distances_mm`. `distance_mm` replaces all lengths except those of short channels."""
        stated_mm = [self.distances_mm.get(pair, 0.0) for pair in pairs]
        is_plausible = _is_in_range(max(stated_mm), PLAUSIBLE_DISTANCE_RANGE_MM)
        if distance_mm is None and not (is_plausible and min(stated_mm) > 0):
            raise MontageError(
                self.distance_error
                or f"{self.name} has no usable optode positions, and haemoglobin cannot be computed without the "
                "source-detector distance. Set montage.distance_mm (often 30) in a lab.toml given with --config."
            )
        has_long_channels = max(stated_mm) >= SHORT_CHANNEL_THRESHOLD_MM or min(stated_mm) == 0
        channels = []
        for (source, detector), length_mm in zip(pairs, stated_mm, strict=True):
            is_short = has_long_channels and 0 < length_mm < SHORT_CHANNEL_THRESHOLD_MM
            channel_length_mm = distance_mm if distance_mm and not is_short else length_mm
            channels.append(Channel(source, detector, channel_length_mm))
        return Montage(self.name, tuple(channels), {}, {})

    def _infer_unit_factor(self, median_distance_mm: float) -> float:
        """Return the key of `_UNIT_ERRORS` that turns the implausible `median_distance_mm` into a typical distance."""
        for factor in _UNIT_ERRORS:
            if _is_in_range(median_distance_mm * factor, _TYPICAL_DISTANCE_RANGE_MM):
                return factor
        min_typical_mm, max_typical_mm = _TYPICAL_DISTANCE_RANGE_MM
        raise MontageError(
            f"In {self.name} sources and detectors are {median_distance_mm:.3g} mm apart, where about 30 mm is usual: "
            f"its length unit is probably wrong, and no other unit gives {min_typical_mm:.0f} to "
            f"{max_typical_mm:.0f} mm. Set montage.distance_mm to the true distance in a lab.toml given with --config."
        )

    def _select_usable_pairs(self) -> list[OptodePair]:
        """Return the sorted pairs, without those longer than `MAX_DISTANCE_MM` if the array records every pair.

        A high-density array records every source with every detector, although distant pairs receive no light. It is
        recognised by having both channels of a standard length and implausibly long ones.
        """
        pairs = sorted(set(self.pairs))
        lengths_mm = self._measure_lengths(pairs)
        if lengths_mm is None or max(lengths_mm) <= _MAX_PLAUSIBLE_DISTANCE_MM:
            return pairs
        if not any(_is_in_range(length_mm, _STANDARD_DISTANCE_RANGE_MM) for length_mm in lengths_mm):
            return pairs
        # `not >` keeps a pair whose length is NaN, so that the caller detects the unusable position.
        return [pair for pair, length_mm in zip(pairs, lengths_mm, strict=True) if not length_mm > MAX_DISTANCE_MM]

    def _measure_lengths(self, pairs: list[OptodePair]) -> list[float] | None:
        """Return the source-detector distance of each pair, or None if any of their optodes has no position."""
        if not all(source in self.sources and detector in self.detectors for source, detector in pairs):
            return None
        return [math.dist(self.sources[source], self.detectors[detector]) for source, detector in pairs]


def _is_in_range(value: float, bounds: tuple[float, float]) -> bool:
    lower_bound, upper_bound = bounds
    return lower_bound <= value <= upper_bound


def format_pairs(pairs: Iterable[OptodePair]) -> str:
    """Format (source, detector) pairs as channel names for a message, listing at most `_MAX_LISTED_PAIRS`."""
    names = [f"S{source}_D{detector}" for source, detector in sorted(pairs)]
    listed_names = ", ".join(names[:_MAX_LISTED_PAIRS])
    if len(names) > _MAX_LISTED_PAIRS:
        return f"{listed_names} and {len(names) - _MAX_LISTED_PAIRS} more"
    return listed_names


class _LayoutFile(msgspec.Struct, forbid_unknown_fields=True):
    """The schema of a TOML montage file."""

    channels: list[str]
    positions_mm: dict[str, list[float]] = {}
    distances_mm: dict[str, float] = {}


def _parse_pair(path: Path, text: str) -> OptodePair:
    """Parse a channel name such as "S1_D2" or "Rx2 - Tx1" from the montage file at `path`."""
    source = re.search(r"(?:S|Tx)\s*(\d{1,6})(?!\d)", text, re.IGNORECASE)
    detector = re.search(r"(?:D|Rx)\s*(\d{1,6})(?!\d)", text, re.IGNORECASE)
    if not source or not detector:
        raise MontageError(f'{path}: "{text}" is not a channel. Write it like "S1_D2" or "Rx2 - Tx1".')
    return int(source[1]), int(detector[1])


def read_layout(path: Path) -> MontageLayout:
    """Read a TOML montage file.

    The file has `channels = ["S1_D1", ...]`. It may also have either `[positions_mm]`, with `S1 = [x, y, z]` for each
    optode, or `[distances_mm]`, with `S1_D1 = 30` for each channel.

    Raises
    ------
    SettingsError
        If the file is unreadable, is not TOML, or has an unknown key or a value of the wrong type.
    MontageError
        If a channel, a position or a distance is invalid or missing.
    """
    layout_file = convert_to_struct(read_toml(path), _LayoutFile, path)
    pairs = [_parse_pair(path, text) for text in layout_file.channels]
    if not pairs:
        raise MontageError(f'{path} lists no channels. Write them like channels = ["S1_D1", "S1_D2"].')
    sources, detectors = _parse_positions(path, layout_file.positions_mm)
    missing_optodes = [f"S{source}" for source, _ in pairs if source not in sources]
    missing_optodes += [f"D{detector}" for _, detector in pairs if detector not in detectors]
    if layout_file.positions_mm and missing_optodes:
        raise MontageError(f"{path} gives no position for {missing_optodes[0]}. Add it under [positions_mm].")
    distances_mm = {_parse_pair(path, text): length_mm for text, length_mm in layout_file.distances_mm.items()}
    if distances_mm and layout_file.positions_mm:
        raise MontageError(f"{path} has both [positions_mm] and [distances_mm]. Remove one of them.")
    for pair, length_mm in distances_mm.items():
        if pair not in pairs or not 0 < length_mm <= _MAX_PLAUSIBLE_DISTANCE_MM:
            raise MontageError(
                f"{path}: [distances_mm] has {format_pairs([pair])} = {length_mm:g}. Expected a pair from "
                f"`channels` and a distance above 0 and up to {_MAX_PLAUSIBLE_DISTANCE_MM:.0f} mm."
            )
    return MontageLayout(path.name, pairs, sources, detectors, distances_mm)


def _parse_positions(
    path: Path, positions_mm: dict[str, list[float]]
) -> tuple[dict[int, Position], dict[int, Position]]:
    """Return the sources' and the detectors' positions by optode number. Two coordinates get z = 0."""
    sources: dict[int, Position] = {}
    detectors: dict[int, Position] = {}
    for label, coordinates in positions_mm.items():
        match = re.fullmatch(r"(?:(?P<source>S|Tx)|D|Rx)(?P<number>\d{1,6})", label.strip(), re.IGNORECASE)
        if not match or len(coordinates) not in (2, 3):
            raise MontageError(f"{path}: the position {label} is invalid. Write it like S1 = [x, y, z] or D1 = [x, y].")
        optodes = sources if match["source"] else detectors
        optodes[int(match["number"])] = (*coordinates, 0.0)[:3]
    return sources, detectors

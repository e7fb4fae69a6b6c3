"""Artinis's optode templates for the Brite, which give the montage of a signal that has no optode positions.

A template consists of groups of optodes. Each group is drawn as seen from outside the head, so on the forehead the left
of a drawing is the participant's right. Artinis gives no offsets between groups: they are placed side by side.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from affectloop.core.errors import MontageError
from affectloop.core.montage import MontageLayout, OptodePair, Position

SHORT_DISTANCE_MM = 10.0
_GROUP_GAP = 2  # in units of the spacing
_MAX_NEIGHBOUR_DISTANCE = 1.1  # in units of the spacing: the Brite23's headband is not a square grid

type OptodeGroup = dict[str, complex]  # x + iy in units of the spacing, by optode label such as "Tx1"


@dataclass(frozen=True)
class CapTemplate:
    """A template, in which each transmitter and receiver that are neighbours within a group form a channel.

    Attributes
    ----------
    name
        The value of `montage.template` that selects it.
    artinis_name
        Its name in OxySoft.
    groups
        The optode positions of each group.
    short_pairs
        The short channels as (transmitter, receiver). Their transmitters have no long channel.
    lists_short_pairs_last
        Whether OxySoft lists the short channels after all long ones.
    """

    name: str
    artinis_name: str
    groups: tuple[OptodeGroup, ...] = field(compare=False)
    short_pairs: tuple[OptodePair, ...] = ()
    lists_short_pairs_last: bool = False
    device: str = "Brite-24"
    default_spacing_mm: float = 30.0

    @property
    def title(self) -> str:
        """The name of a montage that is made from this template."""
        return f"{self.device} {self.name.replace('x', '×')}"

    @cached_property
    def pairs(self) -> frozenset[OptodePair]:
        """All channels as (transmitter, receiver)."""
        return frozenset(self.short_pairs).union(*map(self._find_long_pairs, self.groups))

    def build_layout(
        self, spacings_mm: Sequence[float] = (), short_distances_mm: Sequence[float] = ()
    ) -> MontageLayout:
        """Build the layout, centred on the origin.

        Parameters
        ----------
        spacings_mm
            The distance between neighbours in each group. The default is `default_spacing_mm`.
        short_distances_mm
            The length of each of `short_pairs`. The default is `SHORT_DISTANCE_MM`.
        """
        spacings_mm = spacings_mm or [self.default_spacing_mm] * len(self.groups)
        short_distances_mm = short_distances_mm or [SHORT_DISTANCE_MM] * len(self.short_pairs)
        distances_mm = dict(zip(self.short_pairs, short_distances_mm, strict=True))
        short_sources = {source for source, _ in self.short_pairs}
        if len(short_sources) < len(self.short_pairs):
            # A transmitter with several short channels is split over several positions. A montage has only one
            # position per optode, so this layout has distances instead.
            for group, spacing_mm in zip(self.groups, spacings_mm, strict=True):
                distances_mm |= dict.fromkeys(self._find_long_pairs(group), spacing_mm)
            return MontageLayout(self.title, sorted(self.pairs), {}, {}, distances_mm)
        points_mm = _compute_optode_points(self.groups, spacings_mm)
        for (source, detector), distance_mm in distances_mm.items():
            detector_point = points_mm[f"Rx{detector}"]
            direction = points_mm[f"Tx{source}"] - detector_point
            points_mm[f"Tx{source}"] = detector_point + direction / abs(direction) * distance_mm
        positions_mm: dict[str, Position] = {label: (point.real, point.imag, 0.0) for label, point in points_mm.items()}
        pairs = sorted(self.pairs)
        sources = {source: positions_mm[f"Tx{source}"] for source, _ in pairs}
        detectors = {detector: positions_mm[f"Rx{detector}"] for _, detector in pairs}
        return MontageLayout(self.title, pairs, sources, detectors)

    def _find_long_pairs(self, group: OptodeGroup) -> set[OptodePair]:
        """Return the neighbouring (transmitter, receiver) pairs of `group`, except short channels' transmitters."""
        short_sources = {source for source, _ in self.short_pairs}
        sources = {int(label.removeprefix("Tx")): point for label, point in group.items() if label.startswith("Tx")}
        detectors = {int(label.removeprefix("Rx")): point for label, point in group.items() if label.startswith("Rx")}
        return {
            (source, detector)
            for source in sources.keys() - short_sources
            for detector in detectors
            if abs(sources[source] - detectors[detector]) < _MAX_NEIGHBOUR_DISTANCE
        }


def _compute_optode_points(groups: Sequence[OptodeGroup], spacings_mm: Sequence[float]) -> dict[str, complex]:
    """Return x + iy in mm by optode label, with the groups in a row that is centred on the origin."""
    points_mm: dict[str, complex] = {}
    next_x_mm = 0.0
    for group, spacing_mm in zip(groups, spacings_mm, strict=True):
        x_coordinates = [point.real for point in group.values()]
        y_coordinates = [point.imag for point in group.values()]
        origin = complex(min(x_coordinates), (min(y_coordinates) + max(y_coordinates)) / 2)
        points_mm |= {label: next_x_mm + (point - origin) * spacing_mm for label, point in group.items()}
        next_x_mm += (max(x_coordinates) - min(x_coordinates) + _GROUP_GAP) * spacing_mm
    centre_x_mm = max(point.real for point in points_mm.values()) / 2
    return {label: point - centre_x_mm for label, point in points_mm.items()}


def _parse_grids(*rows: str) -> tuple[OptodeGroup, ...]:
    """Parse rows of optode labels, from the top. "|" separates groups, and "." is an empty cell."""
    groups: list[OptodeGroup] = [{} for _ in rows[0].split("|")]
    for row_index, row in enumerate(rows):
        for group, cells in zip(groups, row.split("|"), strict=True):
            for column_index, label in enumerate(cells.split()):
                if label != ".":
                    group[label] = complex(column_index, -row_index)
    return tuple(groups)


def _add_short_channels(
    base: CapTemplate, name: str, artinis_name: str, *short_pairs: OptodePair, is_listed_last: bool = False
) -> CapTemplate:
    """Derive the template in which some transmitters of `base` are moved next to one of their receivers."""
    return replace(
        base, name=name, artinis_name=artinis_name, short_pairs=short_pairs, lists_short_pairs_last=is_listed_last
    )


DEFAULT_TEMPLATE = CapTemplate(
    "2x12",
    "Brite24 2 x 12 channel",
    _parse_grids(
        "Tx1 Rx1 Tx2 | Tx6 Rx5 Tx7",
        "Rx2 Tx3 Rx3 | Rx6 Tx8 Rx7",
        "Tx4 Rx4 Tx5 | Tx9 Rx8 Tx10",
    ),
)
_2X11 = CapTemplate(
    "2x11",
    "Brite24 2x11",
    _parse_grids(
        ".   Tx1 Rx2 Tx4 Rx3 | Rx8  Tx9 Rx6 Tx6 .",
        "Tx2 Rx1 Tx3 Rx4 Tx5 | Tx10 Rx7 Tx8 Rx5 Tx7",
    ),
)
_1X24 = CapTemplate(
    "1x24",
    "Brite24 1x24 channel long",
    _parse_grids(
        ".   Tx1 Rx2 Tx4 Rx3 Tx10 Rx7 Tx8 Rx5 Tx7",
        "Tx2 Rx1 Tx3 Rx4 Tx5 Rx8  Tx9 Rx6 Tx6 .",
    ),
)
_27_CHANNELS = CapTemplate(
    "27 channel",
    "Brite24 27 channel",
    _parse_grids(
        ".   Tx6 Rx5 Tx7 .",
        "Tx2 Rx3 Tx5 Rx7 Tx10",
        "Rx1 Tx3 Rx4 Tx8 Rx8",
        "Tx1 Rx2 Tx4 Rx6 Tx9",
    ),
)
_2X4_2X5 = CapTemplate(
    "2x4+2x5",
    "Brite24 2x4 + 2x5",
    _parse_grids(
        ".   Tx1 Rx2 | Tx4 Rx3 | Rx8  Tx9 | Rx6 Tx6 .",
        "Tx2 Rx1 Tx3 | Rx4 Tx5 | Tx10 Rx7 | Tx8 Rx5 Tx7",
    ),
)
_2X7_2X2 = CapTemplate(
    "2x7+2x2",
    "Brite24 2x7 + 2x2",
    _parse_grids(
        ".   .   .   | Rx2 Tx3 Rx3 | .   .   .   | Rx6 Tx8 Rx7",
        "Tx1 Rx1 Tx2 | Tx4 Rx4 Tx5 | Tx6 Rx5 Tx7 | Tx9 Rx8 Tx10",
    ),
)
_1X15_1X8 = CapTemplate(
    "1x15+1x8",
    "Brite24 1x15 + 1x8",
    _parse_grids(
        ".   Tx6 Rx5 | Tx7 .",
        "Tx2 Rx3 Tx5 | Rx7 Tx10",
        "Rx1 Tx3 Rx4 | Tx8 Rx8",
        "Tx1 Rx2 Tx4 | Rx6 Tx9",
    ),
)
_1X9_1X13 = CapTemplate(
    "1x9+1x13",
    "Brite24 1x9 + 1x13",
    _parse_grids(
        "Rx1 Tx3 Rx4 Tx8 Rx8 | .   Tx6 Rx5 Tx7 .",
        "Tx1 Rx2 Tx4 Rx6 Tx9 | Tx2 Rx3 Tx5 Rx7 Tx10",
    ),
)
_2X5_1X10 = CapTemplate(
    "2x5+1x10",
    "Brite24 2x5 + 1x10",
    _parse_grids(
        "Tx2 .   | Tx6 Rx5 Tx7 | .   Tx10",
        "Rx1 Tx3 | Rx3 Tx5 Rx7 | Tx8 Rx8",
        "Tx1 Rx2 | Tx4 Rx4 .   | Rx6 Tx9",
    ),
)
_HEADBAND = {
    "Tx1": -3.24 + 0.43j,
    "Tx2": -2.60 + 1.13j,
    "Rx1": -2.29 + 0.26j,
    "Tx3": -2.22 - 0.77j,
    "Tx4": -1.50 + 0.87j,
    "Rx2": -1.44 - 0.12j,
    "Rx3": -0.67 + 0.26j,
    "Tx5": -0.64 - 0.76j,
    "Tx6": 1j,
    "Rx4": 0j,
    "Tx7": 0.64 - 0.76j,
    "Rx5": 0.67 + 0.26j,
    "Rx6": 1.44 - 0.12j,
    "Tx8": 1.50 + 0.87j,
    "Tx9": 2.22 - 0.77j,
    "Rx7": 2.29 + 0.26j,
    "Tx10": 2.60 + 1.13j,
    "Tx11": 3.24 + 0.43j,
}
_23_CHANNELS = CapTemplate("23 channel", "Brite23 23 channel", (_HEADBAND,), device="Brite-23", default_spacing_mm=35.0)

CAP_TEMPLATES = (
    DEFAULT_TEMPLATE,
    _add_short_channels(DEFAULT_TEMPLATE, "2x10 channel+2SSC", "Brite24 2x10 channel + 2 SSC", (2, 3), (7, 7)),
    _add_short_channels(
        DEFAULT_TEMPLATE,
        "20+8ref",
        "Brite 20 channel with 8 ref channels",
        *((1, detector) for detector in (1, 2, 3, 4)),
        *((6, detector) for detector in (5, 6, 7, 8)),
    ),
    _2X11,
    _add_short_channels(_2X11, "2x10+2SSC", "Brite24 2x10 + 2 SSC", (2, 1), (7, 5), is_listed_last=True),
    _1X24,
    _add_short_channels(_1X24, "1x22+2SSC", "Brite24 1x22 + 2 SSC", (2, 1), (7, 5), is_listed_last=True),
    _2X4_2X5,
    _add_short_channels(_2X4_2X5, "2x4+2x4+2SSC", "Brite24 2x4 + 2x4 + 2 SSC", (2, 1), (7, 5), is_listed_last=True),
    _2X7_2X2,
    _add_short_channels(_2X7_2X2, "2x7+1x2+2SSC", "Brite24 2x7 + 1x2 + 2 SSC", (1, 1), (7, 5), is_listed_last=True),
    _1X15_1X8,
    _add_short_channels(_1X15_1X8, "1x15+1x7+1SSC", "Brite24 1x15 + 1x7 + 1 SSC", (7, 7)),
    _1X9_1X13,
    _2X5_1X10,
    _27_CHANNELS,
    _23_CHANNELS,
    _add_short_channels(_23_CHANNELS, "21 channel+2SSC", "Brite23 21 channel + 2 SSC", (2, 1), (10, 7)),
)


def _normalize_name(name: str) -> str:
    """Remove case, white space, the device's name and the suffix of a template's copy for Homer."""
    name = name.casefold().replace("×", "x")
    name = re.sub(r"^\s*brite(?:[\s-]*2[34](?![\dx]|\s*(?:x|channel\s*$)))?|\(for homer export\)", "", name)
    return re.sub(r"[\s_-]|\blong$", "", name)


_TEMPLATES_BY_NAME = {
    _normalize_name(name): template for template in CAP_TEMPLATES for name in (template.name, template.artinis_name)
}
_TEMPLATES_BY_TITLE = {template.title: template for template in CAP_TEMPLATES}


def find_template(name: str) -> CapTemplate | None:
    """Return the template with this name or Artinis name, or None. A final "channel" is optional."""
    key = _normalize_name(name)
    stem = re.sub(r"channels?$", "", key)
    return _TEMPLATES_BY_NAME.get(key) or _TEMPLATES_BY_NAME.get(stem) or _TEMPLATES_BY_NAME.get(f"{stem}channel")


def find_template_by_title(title: str) -> CapTemplate | None:
    """Return the template from which the montage or layout with the name `title` was made, or None."""
    return _TEMPLATES_BY_TITLE.get(title)


def get_template(name: str) -> CapTemplate:
    """Return the template that the setting `montage.template` names. Raise a `MontageError` for an unknown `name`."""
    template = find_template(name)
    if template is None:
        choices = ", ".join(f'"{choice.name}"' for choice in CAP_TEMPLATES)
        raise MontageError(
            f'montage.template = "{name}" is not a built-in template. Choose one of {choices}, '
            "or describe the cap with montage.file."
        )
    return template


def build_brite24_layout() -> MontageLayout:
    """Build Artinis's 2×12 template at 30 mm."""
    return DEFAULT_TEMPLATE.build_layout()

"""The report's section on gaze: fixation statistics and maps by label.

The maps are drawn on an empty frame, because a report must not contain the stimulus images.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from affectloop.console.report.blocks import FigureBlock, ReportBlock, TableBlock, TextBlock
from affectloop.console.report.session_data import SessionData
from affectloop.console.report.svg import build_element, build_svg
from affectloop.core.events import Viewing
from affectloop.core.images.fixations import compute_fixation_map

_MAP_SIZE_PX = (312, 234)
_MARGIN_PX = 4
_TITLE_HEIGHT_PX = 24
_CELL_PX = 6
_SIGMA_PX = 9.0
_SHADE_COUNT = 10
_TITLE_BY_LABEL = {"negative": "Negative", "positive": "Positive", None: "No label"}
_TABLE_HEADER = (
    "Pictures",
    "Viewings",
    "Without fixations",
    "Fixations a viewing",
    "Median fixation (ms)",
    "Time in fixations",
)


def build_gaze_section(sessions: Sequence[SessionData]) -> list[ReportBlock]:
    """Tabulate and map the fixations on the images that were shown in full, by label."""
    viewings_by_title = _group_complete_viewings(sessions)
    if not viewings_by_title:
        return [TextBlock("No fixations were recorded on a picture that was shown in full.")]
    rows = [_build_fixation_row(title, viewings) for title, viewings in viewings_by_title.items()]
    panels = [_draw_fixation_map(title, viewings) for title, viewings in viewings_by_title.items()]
    figure_caption = (
        "Fixations as shares of each picture's width and height; darker is more, up to each map's own peak. "
        "`affectloop gaze` makes a map for each picture."
    )
    return [TableBlock("Pictures that were shown in full.", _TABLE_HEADER, rows), FigureBlock(figure_caption, panels)]


def _group_complete_viewings(sessions: Sequence[SessionData]) -> dict[str, list[Viewing]]:
    """Return the uninterrupted viewings by their label's title. Sessions without any fixation are skipped."""
    viewings_by_label: dict[str | None, list[Viewing]] = defaultdict(list)
    for session in sessions:
        if not any(viewing.fixations for viewing in session.get_events(Viewing)):
            continue
        for trial in session.trials:
            if trial.viewing and trial.viewing.ending == "shown":
                viewings_by_label[trial.label].append(trial.viewing)
    return {title: viewings_by_label[label] for label, title in _TITLE_BY_LABEL.items() if label in viewings_by_label}


def _build_fixation_row(title: str, viewings: list[Viewing]) -> list[object]:
    durations_s = [fixation.duration_s for viewing in viewings for fixation in viewing.fixations]
    shown_s = sum(viewing.shown_s for viewing in viewings)
    return [
        title,
        len(viewings),
        sum(not viewing.fixations for viewing in viewings),
        f"{len(durations_s) / len(viewings):.1f}",
        f"{np.median(durations_s) * 1000:.0f}" if durations_s else None,
        f"{sum(durations_s) / shown_s:.0%}" if shown_s else None,
    ]


def _collect_relative_positions(viewings: list[Viewing]) -> list[tuple[float, float]]:
    """Return each fixation's (x, y) as fractions of its image's width and height, where those are known."""
    positions = []
    for viewing in viewings:
        if viewing.size_px:
            width_px, height_px = viewing.size_px
            positions += [(fixation.x / width_px, fixation.y / height_px) for fixation in viewing.fixations]
    return positions


def _draw_fixation_map(title: str, viewings: list[Viewing]) -> Markup:
    """Draw the density of fixations in `_SHADE_COUNT` levels of opacity, with one SVG path per level."""
    relative_positions = np.reshape(_collect_relative_positions(viewings), (-1, 2))
    density = compute_fixation_map(relative_positions * _MAP_SIZE_PX, _MAP_SIZE_PX, _SIGMA_PX, _CELL_PX)
    shades = np.rint(density * _SHADE_COUNT)
    width_px, height_px = _MAP_SIZE_PX
    frame = build_element(
        "rect", x=_MARGIN_PX, y=_TITLE_HEIGHT_PX, width=width_px, height=height_px, class_="line rule"
    )
    elements = [frame]
    for shade in range(1, _SHADE_COUNT + 1):
        cell_indices = np.argwhere(shades == shade)  # (row, column)
        corners_px = cell_indices * _CELL_PX + (_TITLE_HEIGHT_PX, _MARGIN_PX)
        path_commands = "".join(f"M{x} {y}h{_CELL_PX}v{_CELL_PX}h-{_CELL_PX}z" for y, x in corners_px.tolist())
        elements.append(build_element("path", d=path_commands, class_="box plain", opacity=shade / _SHADE_COUNT))
    return build_svg(title, width_px + 2 * _MARGIN_PX, height_px + _TITLE_HEIGHT_PX + _MARGIN_PX, elements)

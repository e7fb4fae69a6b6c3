"""The report's section on signal quality: which channels had good scalp coupling, and when."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from affectloop.console.report.blocks import FigureBlock, Headline, ReportBlock, TableBlock, TextBlock
from affectloop.console.report.session_data import SessionData
from affectloop.console.report.svg import AxisRange, SvgChart, build_legend
from affectloop.core.array_types import Float64Array
from affectloop.core.events import QUALITY_WINDOW_S

_MAX_GAP_S = 600.0  # longer intervals are treated as clock jumps, which could otherwise stretch the axis to years
_WINDOW_MINUTES = QUALITY_WINDOW_S / 60
_MERGE_TOLERANCE_MINUTES = 1 / 60
_GOOD_FRACTION_LEGEND = {"good": "90% of channels or more are good", "fair": "50 to 90%", "bad": "Under 50%"}


class _Strip(NamedTuple):
    """One row of a strip chart: the end time and the CSS class of each quality window."""

    name: str
    end_minutes: Float64Array
    styles: list[str]


@dataclass
class _Segment:
    """Consecutive quality windows that have the same CSS class."""

    style: str
    start_minutes: float
    end_minutes: float


def build_quality_headlines(sessions: Sequence[SessionData]) -> list[Headline]:
    """Return the mean fraction of good long channels as a headline, or no headline if no quality was recorded."""
    good_fractions = [_get_long_channel_flags(session).mean() for session in sessions if len(session.good_flags)]
    if not good_fractions:
        return []
    return [Headline(f"{np.mean(good_fractions):.0%}", "of long channels good, on average")]


def build_quality_section(sessions: Sequence[SessionData]) -> list[ReportBlock]:
    """Plot the quality over time: by channel for a single session, and by session for a cohort."""
    measured_sessions = [session for session in sessions if len(session.good_flags)]
    if not measured_sessions:
        return [TextBlock("No signal quality was recorded.")]
    if len(sessions) == 1:
        return _build_channel_blocks(sessions[0])
    return _build_session_blocks(measured_sessions)


def _get_long_channel_flags(session: SessionData) -> Float64Array:
    """Return `good_flags` of the long channels, shape (window, long channel)."""
    return session.good_flags[:, session.stored_session.info.montage.long_channel_indices]


def _build_channel_blocks(session: SessionData) -> list[ReportBlock]:
    """Return a strip chart and a table, each with one row per channel."""
    end_minutes = _compute_window_end_minutes(session)
    strips = []
    rows = []
    for channel_index, name in enumerate(session.stored_session.info.montage.channel_names):
        good_flags = session.good_flags[:, channel_index]
        sci = session.sci[:, channel_index]
        styles = np.where(good_flags, "good", "bad").tolist()
        strips.append(_Strip(name, end_minutes, styles))
        rows.append([name, f"{good_flags.mean():.0%}", f"{sci.mean():.2f}"])
    chart = _draw_strip_chart("Coupling by channel", strips, row_height_px=13)
    legend = build_legend({"good": "Good", "bad": "Bad"})
    caption = "Judged every 10 s by the heartbeat in both wavelengths. White is a hole in the signal."
    header = ["Channel", "Good", "Mean scalp coupling index"]
    return [FigureBlock(caption, [chart, legend]), TableBlock("Every channel", header, rows, is_collapsed=True)]


def _build_session_blocks(sessions: Sequence[SessionData]) -> list[ReportBlock]:
    """Return a strip chart and a table of the long channels, each with one row per session."""
    strips = []
    rows = []
    for session in sessions:
        montage = session.stored_session.info.montage
        good_flags = _get_long_channel_flags(session)
        good_fractions = good_flags.mean(axis=1)  # by window
        styles = np.select([good_fractions >= 0.9, good_fractions >= 0.5], ["good", "fair"], "bad").tolist()
        strips.append(_Strip(session.name, _compute_window_end_minutes(session), styles))
        mean_sci = session.sci[:, montage.long_channel_indices].mean()
        is_mostly_bad = good_flags.mean(axis=0) < 0.5  # by channel
        bad_channel_names = ", ".join(itertools.compress(montage.long_channel_names, is_mostly_bad))
        rows.append([session.name, f"{good_fractions.mean():.0%}", f"{mean_sci:.2f}", bad_channel_names or None])
    chart = _draw_strip_chart("Good channels by session", strips, row_height_px=18)
    legend = build_legend(_GOOD_FRACTION_LEGEND)
    caption = "Long channels, judged every 10 s. White is no signal."
    header = ["Name", "Good", "Mean scalp coupling index", "Bad for over half the time"]
    return [FigureBlock(caption, [chart, legend]), TableBlock("Every session", header, rows, is_collapsed=True)]


def _compute_window_end_minutes(session: SessionData) -> Float64Array:
    """Return the end time of each quality window. A window after a clock jump directly follows the previous one."""
    intervals_s = np.diff(session.quality_times_s, prepend=0.0)
    is_plausible = (intervals_s > 0) & (intervals_s <= _MAX_GAP_S)
    corrected_intervals_s = np.where(is_plausible, intervals_s, QUALITY_WINDOW_S)
    return np.cumsum(corrected_intervals_s / 60, dtype=np.float64)


def _draw_strip_chart(title: str, strips: Sequence[_Strip], row_height_px: int) -> Markup:
    duration_minutes = max(float(strip.end_minutes[-1]) for strip in strips)
    row_names = [strip.name for strip in strips]
    chart = SvgChart.from_rows(title, (0, duration_minutes), "Minutes", row_names, row_height_px)
    boxes_by_style: dict[str, list[tuple[AxisRange, AxisRange]]] = defaultdict(list)
    for row_index, strip in enumerate(strips):
        y_range = (row_index + 0.08, row_index + 0.92)
        for segment in _merge_windows(strip):
            x_range = (segment.start_minutes, segment.end_minutes)
            boxes_by_style[segment.style].append((x_range, y_range))
    for style, boxes in boxes_by_style.items():
        chart.draw_boxes(boxes, style)
    return chart.to_svg()


def _merge_windows(strip: _Strip) -> list[_Segment]:
    """Merge adjacent windows of the same style into segments that do not overlap."""
    segments: list[_Segment] = []
    previous_end_minutes = 0.0
    for end_minutes, style in zip(strip.end_minutes.tolist(), strip.styles, strict=True):
        start_minutes = end_minutes - _WINDOW_MINUTES
        is_adjacent = start_minutes < previous_end_minutes + _MERGE_TOLERANCE_MINUTES
        if segments and is_adjacent and segments[-1].style == style:
            segments[-1].end_minutes = end_minutes
        else:
            segments.append(_Segment(style, max(start_minutes, previous_end_minutes), end_minutes))
        previous_end_minutes = end_minutes
    return segments

"""The elements that a report's sections return and page.html lays out, and the formats of their numbers.

The template escapes all text in these elements, and selects a block's markup by its `kind`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup


@dataclass(frozen=True)
class TextBlock:
    """A paragraph, highlighted if `is_caution`. Text between backticks is set as code."""

    text: str
    is_caution: bool = False
    kind = "text"


@dataclass(frozen=True)
class TableBlock:
    """A table, which is omitted if it has no rows.

    Attributes
    ----------
    rows
        The cells of each row. None is shown as a dash.
    is_collapsed
        Whether only the caption is shown until the reader clicks it.
    """

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    is_collapsed: bool = False
    kind = "table"


@dataclass(frozen=True)
class FigureBlock:
    """Charts and legends (`panels`) side by side, above one caption."""

    caption: str
    panels: Sequence[Markup]
    kind = "figure"


ReportBlock = TextBlock | TableBlock | FigureBlock


@dataclass(frozen=True)
class ReportSection:
    """A heading and the blocks below it."""

    title: str
    blocks: Sequence[ReportBlock]


@dataclass(frozen=True)
class Headline:
    """A main result at the top of the report: `value` in large type, with `description` below it."""

    value: str
    description: str


def format_with_interval(value: float, interval: tuple[float, float] | None, format_spec: str = ".2f") -> str:
    """Format `value` and its `interval`, if any, with `format_spec`, as in "0.75 (0.61 to 0.86)"."""
    value_text = format(value, format_spec)
    if not interval:
        return value_text
    low, high = interval
    return f"{value_text} ({low:{format_spec}} to {high:{format_spec}})"


def format_p_value(p_value: float) -> str:
    """Format `p_value` with three decimals, or as "< 0.001"."""
    return "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def format_minutes_seconds(time_s: float | None) -> str | None:
    """Format `time_s` as in "2:05" or "-0:03". Return None for None, which a table shows as a dash."""
    if time_s is None:
        return None
    sign = "-" if time_s < 0 else ""
    minutes, seconds = divmod(round(abs(time_s)), 60)
    return f"{sign}{minutes}:{seconds:02}"


def format_count(count: int, noun: str) -> str:
    """Format a positive `count` of a singular `noun`, as in "1 alarm" or "2 alarms"."""
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"

"""Draw the report's charts as inline SVG.

A `style` parameter is one or more CSS classes of page.css, which sets the colours and dashes.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from affectloop.core.array_types import Float64Array

AxisTicks = Sequence[tuple[float, str]]  # (value, label)
AxisRange = tuple[float, float]

FULL_WIDTH_PX = 980
_TOP_MARGIN_PX = 28
_RIGHT_MARGIN_PX = 14
_BOTTOM_MARGIN_PX = 42
_LEFT_PADDING_PX = 14
_CHARACTER_WIDTH_PX = 7
_MIN_LABEL_LENGTH = 4
_MAX_LABEL_LENGTH = 28
_MAX_TICK_INTERVALS = 6
_TRIANGLE_PATH = "m-5.5 -4h11l-5.5 10z"
_CIRCLE_PATH = "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0 -8 0"


def build_element(tag_name: str, *content: str, **attributes: object) -> Markup:
    """Build an SVG or HTML element.

    Parameters
    ----------
    tag_name
        The element's name.
    *content
        Its children. Text that is not `Markup` is escaped.
    **attributes
        Its attributes, which are escaped. `stroke_width` becomes stroke-width, `class_` becomes class, and a float is
        rounded to one decimal.
    """
    attribute_markup = Markup().join(_format_attribute(keyword, value) for keyword, value in attributes.items())
    return Markup("<{0}{1}>{2}</{0}>").format(tag_name, attribute_markup, Markup().join(content))


def _format_attribute(keyword: str, value: object) -> Markup:
    attribute_name = keyword.strip("_").replace("_", "-")
    if isinstance(value, float):
        value = f"{value:.1f}"
    return Markup(' {}="{}"').format(attribute_name, value)


def draw_text(text: str, x: float, y: float, anchor: str = "middle", style: str = "") -> Markup:
    """Return a text element whose `anchor` ("start", "middle" or "end") is at the pixel position (`x`, `y`)."""
    return build_element("text", text, x=x, y=y, text_anchor=anchor, class_=style)


def build_svg(title: str, width_px: int, height_px: int, elements: Iterable[Markup]) -> Markup:
    """Return an SVG image of `elements`, with `title` in its top left corner and as its accessible name."""
    title_element = draw_text(title, 4, 16, "start", "title")
    view_box = f"0 0 {width_px} {height_px}"
    return build_element(
        "svg", title_element, *elements, role="img", aria_label=title, viewBox=view_box, width=width_px
    )


def build_legend(labels_by_style: dict[str, str]) -> Markup:
    """Return an HTML legend that shows a swatch of each style beside its label."""
    entries = []
    for style, label in labels_by_style.items():
        swatch = build_element("i", class_=style)
        entries.append(build_element("span", swatch, label))
    return build_element("p", *entries, class_="key")


def compute_ticks(axis_range: AxisRange, is_integer: bool = False) -> AxisTicks:
    """Return at most seven ticks in an ascending `axis_range`, at multiples of 1, 2 or 5 times a power of ten.

    If `is_integer`, the step is at least 1.
    """
    low, high = axis_range
    min_step = (high - low) / _MAX_TICK_INTERVALS
    power_of_ten = 10.0 ** math.floor(math.log10(min_step))
    candidate_steps = [power_of_ten * multiplier for multiplier in (1, 2, 5, 10)]
    step = min(candidate for candidate in candidate_steps if candidate >= min_step)
    if is_integer:
        step = max(step, 1)
    first_index = math.ceil(low / step)
    last_index = math.floor(high / step + 1e-9)  # rounding error must not drop a tick at `high`
    tick_values = [index * step for index in range(first_index, last_index + 1)]
    return [(value, f"{value:g}") for value in tick_values]


def _truncate_label(label: str) -> str:
    """Shorten a long `label` from its start, because generated names differ at their ends."""
    if len(label) <= _MAX_LABEL_LENGTH:
        return label
    suffix_length = _MAX_LABEL_LENGTH - 1
    return f"…{label[-suffix_length:]}"


def _to_axis_fractions(values: ArrayLike, axis_range: AxisRange) -> Float64Array:
    """Map `values` linearly from `axis_range` to the range 0 to 1, and clip them to it."""
    start, end = axis_range
    value_array = np.atleast_1d(np.asarray(values, np.float64))
    fractions = (value_array - start) / (end - start)
    return fractions.clip(0, 1)


class SvgChart:
    """A chart with linear axes and a grid.

    The `draw_` methods take data coordinates, clip them to the axes, and draw over the earlier marks.

    Parameters
    ----------
    title
        The text above the chart.
    x_range
        The values at the left edge and at the right edge.
    y_range
        The values at the bottom edge and at the top edge.
    x_label
        The text below the x axis.
    size_px
        The width and the height, margins included.
    x_ticks, y_ticks
        The grid lines and their labels. By default, `compute_ticks` chooses them.
    """

    def __init__(
        self,
        title: str,
        x_range: AxisRange,
        y_range: AxisRange,
        x_label: str,
        size_px: tuple[int, int] = (480, 250),
        x_ticks: AxisTicks | None = None,
        y_ticks: AxisTicks | None = None,
    ) -> None:
        if x_ticks is None:
            x_ticks = compute_ticks(x_range)
        if y_ticks is None:
            y_ticks = compute_ticks(y_range)
        self._title = title
        self._x_range = x_range
        self._y_range = y_range
        self._width_px, self._height_px = size_px
        label_lengths = [len(tick_label) for _, tick_label in y_ticks]
        self._left_margin_px = _LEFT_PADDING_PX + _CHARACTER_WIDTH_PX * max([_MIN_LABEL_LENGTH, *label_lengths])
        self._elements: list[Markup] = []
        self._draw_x_axis(x_label, x_ticks)
        self._draw_y_axis(y_ticks)

    @classmethod
    def from_rows(
        cls, title: str, x_range: AxisRange, x_label: str, row_names: Sequence[str], row_height_px: int = 20
    ) -> SvgChart:
        """Create a full-width chart with a labelled row for each of `row_names`.

        The y axis points down: the row with index n lies between y = n and y = n + 1.
        """
        row_count = len(row_names)
        height_px = _TOP_MARGIN_PX + _BOTTOM_MARGIN_PX + row_height_px * row_count
        y_ticks = [(row_index + 0.5, _truncate_label(name)) for row_index, name in enumerate(row_names)]
        return cls(title, x_range, (row_count, 0), x_label, (FULL_WIDTH_PX, height_px), y_ticks=y_ticks)

    def draw_line(self, x: ArrayLike, y: ArrayLike, style: str) -> None:
        """Draw a line through the points (`x`, `y`)."""
        points = self._format_points(x, y)
        self._elements.append(build_element("polyline", points=points, class_=f"line {style}"))

    def draw_band(self, x: ArrayLike, low: ArrayLike, high: ArrayLike, style: str) -> None:
        """Shade the area between the curves (`x`, `low`) and (`x`, `high`)."""
        lower_edge = self._format_points(x, low)
        upper_edge = self._format_points(np.flip(x), np.flip(high))
        self._elements.append(build_element("polygon", points=f"{lower_edge} {upper_edge}", class_=f"band {style}"))

    def draw_markers(self, x: ArrayLike, y: ArrayLike, style: str) -> None:
        """Draw a circle at each point (`x`, `y`), or a triangle for the `style` "negative".

        The shapes differ so that a reader does not have to distinguish the colours.
        """
        marker_path = _TRIANGLE_PATH if style == "negative" else _CIRCLE_PATH
        path_commands = "".join(f"M{x_px:.1f} {y_px:.1f}{marker_path}" for x_px, y_px in self._to_pixels(x, y))
        self._elements.append(build_element("path", d=path_commands, class_=f"dot {style}"))

    def draw_boxes(self, boxes: Iterable[tuple[AxisRange, AxisRange]], style: str) -> None:
        """Fill a rectangle for each (x range, y range) in `boxes`."""
        box_paths = []
        for x_range, y_range in boxes:
            (left, top), (right, bottom) = self._to_pixels(x_range, y_range)
            box_paths.append(f"M{left:.1f} {top:.1f}H{right:.1f}V{bottom:.1f}H{left:.1f}z")
        self._elements.append(build_element("path", d="".join(box_paths), class_=f"box {style}"))

    def to_svg(self) -> Markup:
        """Return the chart as an SVG element."""
        return build_svg(self._title, self._width_px, self._height_px, self._elements)

    def _draw_x_axis(self, axis_label: str, ticks: AxisTicks) -> None:
        centre_x_px = (self._left_margin_px + self._width_px - _RIGHT_MARGIN_PX) / 2
        self._elements.append(draw_text(axis_label, centre_x_px, self._height_px - 6))
        label_y_px = self._height_px - _BOTTOM_MARGIN_PX + 16
        for tick_value, tick_label in ticks:
            self.draw_line([tick_value, tick_value], self._y_range, "grid")
            tick_x_px = self._to_x_pixels(tick_value).item()
            self._elements.append(draw_text(tick_label, tick_x_px, label_y_px))

    def _draw_y_axis(self, ticks: AxisTicks) -> None:
        label_x_px = self._left_margin_px - 6
        for tick_value, tick_label in ticks:
            self.draw_line(self._x_range, [tick_value, tick_value], "grid")
            tick_y_px = self._to_y_pixels(tick_value).item()
            self._elements.append(draw_text(tick_label, label_x_px, tick_y_px + 4, "end"))

    def _to_x_pixels(self, x: ArrayLike) -> Float64Array:
        plot_width_px = self._width_px - self._left_margin_px - _RIGHT_MARGIN_PX
        return self._left_margin_px + _to_axis_fractions(x, self._x_range) * plot_width_px

    def _to_y_pixels(self, y: ArrayLike) -> Float64Array:
        plot_height_px = self._height_px - _TOP_MARGIN_PX - _BOTTOM_MARGIN_PX
        bottom_px = self._height_px - _BOTTOM_MARGIN_PX
        return bottom_px - _to_axis_fractions(y, self._y_range) * plot_height_px

    def _to_pixels(self, x: ArrayLike, y: ArrayLike) -> list[tuple[float, float]]:
        x_px = self._to_x_pixels(x).tolist()
        y_px = self._to_y_pixels(y).tolist()
        return list(zip(x_px, y_px, strict=True))

    def _format_points(self, x: ArrayLike, y: ArrayLike) -> str:
        """Return the `points` attribute of a polyline or polygon."""
        return " ".join(f"{x_px:.1f},{y_px:.1f}" for x_px, y_px in self._to_pixels(x, y))

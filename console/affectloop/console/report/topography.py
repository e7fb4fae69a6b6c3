"""Draw one value per long channel at the channel's position on the cap, without interpolation between channels."""

import numpy as np
from markupsafe import Markup

from affectloop.console.report.svg import FULL_WIDTH_PX, build_element, build_svg, draw_text
from affectloop.core.array_types import Float64Array
from affectloop.core.cap_templates import DEFAULT_TEMPLATE, find_template_by_title
from affectloop.core.montage import Montage

# Purple to green: distinguishable with every kind of colour vision, and different from the colours of valence.
_COLOUR_SCALE_RGB = np.array([(106, 40, 138), (190, 160, 210), (247, 247, 247), (150, 210, 150), (16, 110, 56)])
_COLOUR_SCALE_STOPS = np.linspace(-1, 1, len(_COLOUR_SCALE_RGB))
_COLOUR_BAR_STEP_COUNT = 21
_WIDTH_PX = 320
_MAX_HEIGHT_PX = 240
_TITLE_HEIGHT_PX = 24
_MARGIN_PX = 22
_FRAME_INSET_PX = 4
_SIDE_LABEL_HEIGHT_PX = 14
_MIN_EXTENT_MM = 30.0  # keeps the scale finite for optodes in one row or column
_RADIUS_TO_SPACING_RATIO = 0.46
_MIN_RADIUS_PX = 4
_MAX_RADIUS_PX = 14
_OPTODE_LABEL_RADIUS_THRESHOLD_PX = 10
_MAX_LABELLED_OPTODES = 20


def draw_topography(title: str, montage: Montage, values_um: Float64Array, limit_um: float) -> Markup:
    """Return an SVG image with a coloured circle at the midpoint of each long channel.

    Parameters
    ----------
    title
        The text above the image.
    montage
        A montage that has optode positions.
    values_um : shape (long channel,)
        The values, in the order of `montage.long_channel_indices`.
    limit_um
        The magnitude at both ends of the colour scale.
    """
    positions_px = _compute_optode_positions_px(montage)
    channels = [montage.channels[index] for index in montage.long_channel_indices]
    endpoints_px = np.array(  # shape (channel, source or detector, x or y)
        [[positions_px[f"S{channel.source}"], positions_px[f"D{channel.detector}"]] for channel in channels]
    )
    midpoints_px = endpoints_px.mean(axis=1)
    radius_px = _compute_marker_radius_px(midpoints_px)
    has_side_labels = _has_known_orientation(montage)
    height_px = round(max(y for _, y in positions_px.values())) + _MARGIN_PX
    if has_side_labels:
        height_px += _SIDE_LABEL_HEIGHT_PX

    elements = [_draw_frame(height_px), _draw_channel_lines(endpoints_px)]
    if radius_px > _OPTODE_LABEL_RADIUS_THRESHOLD_PX and len(positions_px) <= _MAX_LABELLED_OPTODES:
        elements += [draw_text(name, x, y + 3, style="optode") for name, (x, y) in positions_px.items()]
    for channel, midpoint_px, value_um in zip(channels, midpoints_px, values_um.tolist(), strict=True):
        elements += _draw_channel_marker(channel.name, midpoint_px, radius_px, value_um, limit_um)
    if has_side_labels:
        elements.append(draw_text("Participant's right", 12, height_px - 11, "start", style="optode"))
        elements.append(draw_text("Participant's left", _WIDTH_PX - 12, height_px - 11, "end", style="optode"))
    return build_svg(title, _WIDTH_PX, height_px, elements)


def draw_colour_bar(limit_um: float) -> Markup:
    """Return a full-width SVG image of the colour scale from -`limit_um` to `limit_um`."""
    elements = []
    for step_index, signed_fraction in enumerate(np.linspace(-1, 1, _COLOUR_BAR_STEP_COUNT).tolist()):
        colour = _interpolate_colour(signed_fraction)
        elements.append(build_element("rect", x=380 + 10 * step_index, y=4, width=10.5, height=14, fill=colour))
    elements.append(draw_text(f"−{limit_um:.2g} µM", 372, 15, "end"))
    elements.append(draw_text(f"+{limit_um:.2g} µM", 598, 15, "start"))
    view_box = f"0 0 {FULL_WIDTH_PX} 24"
    return build_element("svg", *elements, viewBox=view_box, width=FULL_WIDTH_PX, role="img", aria_label="Colour scale")


def _compute_optode_positions_px(montage: Montage) -> dict[str, Float64Array]:
    """Scale the cap to fit the image and centre it horizontally. Return (x, y) by optode name."""
    positions_mm = montage.project_optodes_to_plane()
    coordinates_mm = np.array(list(positions_mm.values())) * (1, -1)  # SVG's y axis points down
    coordinates_mm -= coordinates_mm.min(axis=0)
    extent_mm = coordinates_mm.max(axis=0)
    available_size_px = np.array([_WIDTH_PX - 2 * _MARGIN_PX, _MAX_HEIGHT_PX])
    px_per_mm = np.min(available_size_px / np.maximum(extent_mm, _MIN_EXTENT_MM))
    top_centre_mm = (extent_mm[0] / 2, 0)
    top_centre_px = (_WIDTH_PX / 2, _TITLE_HEIGHT_PX + _MARGIN_PX)
    coordinates_px = (coordinates_mm - top_centre_mm) * px_per_mm + top_centre_px
    return dict(zip(positions_mm, coordinates_px, strict=True))


def _compute_marker_radius_px(midpoints_px: Float64Array) -> float:
    """Return a radius of just under half the median distance from a channel to its nearest neighbour."""
    distances_px = np.linalg.norm(midpoints_px[:, None] - midpoints_px, axis=-1)
    np.fill_diagonal(distances_px, np.inf)
    spacing_px = np.median(distances_px.min(axis=1))
    return float(np.clip(_RADIUS_TO_SPACING_RATIO * spacing_px, _MIN_RADIUS_PX, _MAX_RADIUS_PX))


def _has_known_orientation(montage: Montage) -> bool:
    """Return whether `montage` has the default template's optode groups. Where other caps were worn is unknown."""
    template = find_template_by_title(montage.name)
    return template is not None and template.groups == DEFAULT_TEMPLATE.groups


def _draw_frame(height_px: int) -> Markup:
    return build_element(
        "rect",
        x=_FRAME_INSET_PX,
        y=_TITLE_HEIGHT_PX,
        width=_WIDTH_PX - 2 * _FRAME_INSET_PX,
        height=height_px - _TITLE_HEIGHT_PX - _FRAME_INSET_PX,
        rx=6,
        class_="line rule",
    )


def _draw_channel_lines(endpoints_px: Float64Array) -> Markup:
    """Draw a line from each channel's source to its detector."""
    line_paths = []
    for (source_x, source_y), (detector_x, detector_y) in endpoints_px:
        line_paths.append(f"M{source_x:.1f} {source_y:.1f}L{detector_x:.1f} {detector_y:.1f}")
    return build_element("path", d="".join(line_paths), class_="line grid")


def _draw_channel_marker(
    channel_name: str, centre_px: Float64Array, radius_px: float, value_um: float, limit_um: float
) -> list[Markup]:
    """Draw a circle in the colour of `value_um`, with a tooltip."""
    x, y = centre_px
    tooltip = build_element("title", f"{channel_name}: {value_um:+.3f} µM")
    colour = _interpolate_colour(value_um / limit_um)
    elements = [build_element("circle", tooltip, cx=x, cy=y, r=radius_px, fill=colour, class_="channel")]
    if abs(value_um) > limit_um / 2:  # both ends of the scale are dark in a greyscale print
        sign = "+" if value_um > 0 else "−"
        elements.append(draw_text(sign, x, y + 4, style="sign"))
    return elements


def _interpolate_colour(signed_fraction: float) -> str:
    """Return the colour at `signed_fraction`, from -1 to 1, as "#rrggbb"."""
    red, green, blue = (
        round(np.interp(signed_fraction, _COLOUR_SCALE_STOPS, component)) for component in _COLOUR_SCALE_RGB.T
    )
    return f"#{red:02x}{green:02x}{blue:02x}"

"""Comparing the optode positions of two montages with the same channels, to decide whether a prior fits a signal.

Positions are either a flat template or digitised points in an unknown coordinate frame. Both are reduced to a flat view
from outside the head, in units of the mean channel length, so that the unit, the origin and the spacing have no effect.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from affectloop.core.array_types import Float64Array
from affectloop.core.montage import Montage, Position

OptodePositions = dict[str, Position]  # in mm, by labels such as "S1" and "D1"; empty if unknown

_MAX_DISPLACEMENT = 0.95  # root mean square, in channel lengths; a mirrored Brite-24 has 1.6
_MAX_DISPLACEMENT_OF_RADIUS = 0.15  # for an array so large that head shape alone moves its optodes further
_MAX_ANGLE_DEGREES = 45.0
_MAX_CONCENTRATION_DIFFERENCE = 0.33
_ENCLOSING_CONCENTRATION = 0.5  # a montage with a lower concentration encloses the head
_MAX_PLANE_RESIDUAL = 0.1  # in channel lengths
_MAX_SPHERE_RESIDUAL_RATIO = 0.7  # a sphere is used if its residual is below this fraction of the plane's
_PLANE_DISTANCE_RANGE = (0.5, 1.5)  # of a flat patch from an origin inside the head, in head radii
_MIN_NORMAL_COSINE = 0.7  # between a flat patch's normal and its direction from an origin inside the head
_MAX_UPRIGHT_NORMAL_Z = 0.8  # nearer to the vertex, a view has no reliable up direction
_MIN_OPTODES_FOR_SPHERE = 6
_HEAD_RADIUS_MM = 90.0
_FOREHEAD_ELEVATION_DEGREES = 20.0
_Y_AXIS = np.array([0.0, 1.0, 0.0])
_Z_AXIS = np.array([0.0, 0.0, 1.0])


@dataclass(frozen=True)
class _MontageView:
    """A montage as seen from outside the head.

    Attributes
    ----------
    points : shape (optode, 2)
        The flattened positions, centred, in channel lengths.
    is_upright
        Whether the second axis is known to point up.
    has_known_side
        False for a plane of which either side may be the outside.
    direction
        The unit vector from the centre of the head to the montage, if the frame's origin is in the head.
    concentration
        The length of the mean unit vector from the centre of the head: 1 for a point, 0 for opposite sides.
    spatial_points : shape (optode, 3)
        The centred positions in channel lengths, if the montage encloses the head and so has no single view.
    """

    points: Float64Array
    is_upright: bool
    has_known_side: bool = True
    direction: Float64Array | None = None
    concentration: float | None = None
    spatial_points: Float64Array | None = None


def get_optode_positions(montage: Montage) -> OptodePositions:
    """Return the positions of the optodes of the long channels of `montage`, or an empty dict if it has none."""
    if not montage.sources:
        return {}
    channels = [montage.channels[index] for index in montage.long_channel_indices]
    sources = {f"S{channel.source}": montage.sources[channel.source] for channel in channels}
    detectors = {f"D{channel.detector}": montage.detectors[channel.detector] for channel in channels}
    return sources | detectors


def project_onto_forehead(flat_positions: OptodePositions) -> OptodePositions:
    """Return a flat template's positions on a spherical forehead, with x to the right, y to the front and z up."""
    elevation = math.radians(_FOREHEAD_ELEVATION_DEGREES)
    normal = np.array([0.0, math.cos(elevation), math.sin(elevation)])
    flat_points = np.array(list(flat_positions.values()))[:, :2]
    offsets = flat_points @ _build_view_axes(normal) / _HEAD_RADIUS_MM
    angles = np.linalg.norm(offsets, axis=1, keepdims=True)
    points = _HEAD_RADIUS_MM * (np.cos(angles) * normal + np.sinc(angles / np.pi) * offsets)
    return {label: tuple(point) for label, point in zip(flat_positions, points.round(3).tolist(), strict=True)}


def describe_geometry_difference(
    channels: Sequence[str], first: Mapping[str, Position], second: Mapping[str, Position]
) -> str | None:
    """Compare two sets of optode positions for the same channels.

    Parameters
    ----------
    channels
        The channel names, such as "S1_D2".
    first, second
        The positions in mm, by optode label.

    Returns
    -------
    str or None
        A clause that describes the difference. None if the positions match, or if either set lacks an optode.
    """
    pairs = [channel.split("_") for channel in channels]
    labels = sorted({label for pair in pairs for label in pair})
    if first == second or not all(label in first and label in second for label in labels):
        return None
    pair_indices = [[labels.index(label) for label in pair] for pair in pairs]
    first_view = _build_view(_stack_points(first, labels), pair_indices)
    second_view = _build_view(_stack_points(second, labels), pair_indices)
    return _compare_shapes(first_view, second_view) or _compare_directions(first_view, second_view)


def _stack_points(positions: Mapping[str, Position], labels: Sequence[str]) -> Float64Array:
    """Return the positions of `labels`, shape (optode, 3). A position with two coordinates gets z = 0."""
    return np.array([(*positions[label], 0.0)[:3] for label in labels])


def _compare_shapes(first: _MontageView, second: _MontageView) -> str | None:
    """Describe a rotation, reflection or displacement between the two views, or return None if they match."""
    if first.spatial_points is not None and second.spatial_points is not None:
        target = first.spatial_points
        points = second.spatial_points
        are_upright = False
    else:
        target = first.points
        points = second.points
        are_upright = first.is_upright and second.is_upright
    radius = np.linalg.norm(target, axis=1).max()
    tolerance = max(_MAX_DISPLACEMENT, _MAX_DISPLACEMENT_OF_RADIUS * radius)
    displacement, rotation = _align_points(points, target, is_reflected=False)
    if displacement <= tolerance:
        angle_degrees = abs(math.degrees(math.atan2(rotation[0, 1], rotation[0, 0])))
        if are_upright and angle_degrees > _MAX_ANGLE_DEGREES:
            return f"one montage is rotated by {angle_degrees:.0f}° against the other"
        return None
    reflected_displacement, _ = _align_points(points, target, is_reflected=True)
    if reflected_displacement <= tolerance:
        is_certain = first.has_known_side and second.has_known_side
        return "one montage is the mirror image of the other, seen from outside the head" if is_certain else None
    return f"the optodes are displaced by {displacement:.1f} channel lengths on average"


def _compare_directions(first: _MontageView, second: _MontageView) -> str | None:
    """Describe a difference in the region of the head that the montages cover, or return None if none is known."""
    if first.concentration is None or second.concentration is None:
        return None
    if abs(first.concentration - second.concentration) > _MAX_CONCENTRATION_DIFFERENCE:
        return "one montage extends further around the sides of the head"
    if first.direction is None or second.direction is None:
        return None
    if first.spatial_points is not None or second.spatial_points is not None:
        return None
    cosine = (_list_directions(first.direction) @ _list_directions(second.direction).T).max()
    angle_degrees = math.degrees(math.acos(np.clip(cosine, -1, 1)))
    if angle_degrees <= _MAX_ANGLE_DEGREES:
        return None
    return f"the montages lie on different regions of the head, {angle_degrees:.0f}° apart"


def _list_directions(direction: Float64Array) -> Float64Array:
    """Return `direction` and, if it points along +x, its conversion from a CTF frame, in which +x is the front."""
    x, y, z = direction
    return np.array([[x, y, z], [-y, x, z]] if x > abs(y) else [[x, y, z]])


def _align_points(points: Float64Array, target: Float64Array, is_reflected: bool) -> tuple[float, Float64Array]:
    """Return the RMS distance from `target` after the best rotation or reflection (Kabsch), and its matrix."""
    left, _, right = np.linalg.svd(points.T @ target)
    if (np.linalg.det(left @ right) < 0) != is_reflected:
        left[:, -1] *= -1
    matrix = left @ right
    return float(np.linalg.norm(points @ matrix - target)) / math.sqrt(len(points)), matrix


def _build_view(points: Float64Array, pair_indices: list[list[int]]) -> _MontageView:
    """Flatten digitised or template positions.

    Parameters
    ----------
    points : shape (optode, 3)
        The positions in mm.
    pair_indices
        For each channel, the indices in `points` of its two optodes.
    """
    centroid = points.mean(axis=0)
    channel_length = _measure_channel_length(points, pair_indices)
    principal_axes = np.linalg.svd(points - centroid).Vh
    plane_normal = principal_axes[-1]
    plane_residual = ((points - centroid) @ plane_normal).std()
    if len(points) >= _MIN_OPTODES_FOR_SPHERE and plane_residual > _MAX_PLANE_RESIDUAL * channel_length:
        centre = _fit_sphere_centre(points)
        sphere_residual = np.linalg.norm(points - centre, axis=1).std()
        if sphere_residual < _MAX_SPHERE_RESIDUAL_RATIO * plane_residual:
            return _build_curved_view(points, centre, pair_indices)
    if points[:, 2].std() <= 2 * _MAX_PLANE_RESIDUAL * channel_length:  # a template: x to the right and y up
        return _MontageView(_normalize_points(points[:, :2], pair_indices), is_upright=True)
    # A small patch has no measurable curvature. If the origin is inside the head, the outer side faces away from it.
    plane_offset_mm = centroid @ plane_normal
    min_distance, max_distance = _PLANE_DISTANCE_RANGE
    is_at_scalp_distance = min_distance < abs(plane_offset_mm) / _HEAD_RADIUS_MM < max_distance
    is_facing_origin = abs(plane_offset_mm) > _MIN_NORMAL_COSINE * np.linalg.norm(centroid)
    is_head_frame = bool(is_at_scalp_distance and is_facing_origin)
    outward_normal = math.copysign(1, plane_offset_mm) * plane_normal
    flat_points = points @ _build_view_axes(outward_normal).T
    return _MontageView(_normalize_points(flat_points, pair_indices), is_upright=False, has_known_side=is_head_frame)


def _build_curved_view(points: Float64Array, centre: Float64Array, pair_indices: list[list[int]]) -> _MontageView:
    """Flatten points on a sphere by the azimuthal equidistant projection about their mean direction."""
    radii = np.linalg.norm(points - centre, axis=1, keepdims=True)
    directions = (points - centre) / np.maximum(radii, 1e-9)
    mean_direction = directions.mean(axis=0)
    concentration = float(np.linalg.norm(mean_direction))
    normal = mean_direction / concentration if concentration > 1e-6 else _Z_AXIS
    angles = np.arccos(np.clip(directions @ normal, -1, 1))
    chord_to_arc_ratios = np.maximum(np.sinc(angles / np.pi), 1e-6)
    flat_points = directions @ _build_view_axes(normal).T / chord_to_arc_ratios[:, None]
    is_head_frame = bool(np.linalg.norm(centre) < radii.mean())
    return _MontageView(
        _normalize_points(flat_points, pair_indices),
        is_upright=is_head_frame and abs(normal[2]) < _MAX_UPRIGHT_NORMAL_Z,
        direction=normal if is_head_frame else None,
        concentration=concentration,
        spatial_points=_normalize_points(points, pair_indices) if concentration < _ENCLOSING_CONCENTRATION else None,
    )


def _fit_sphere_centre(points: Float64Array) -> Float64Array:
    """Return the centre of the linear least-squares sphere through `points`, shape (optode, 3)."""
    centroid = points.mean(axis=0)
    offsets = points - centroid
    design = np.column_stack([2 * offsets, np.ones(len(points))])
    solution, *_ = np.linalg.lstsq(design, (offsets**2).sum(axis=1))
    centre: Float64Array = centroid + solution[:3]
    return centre


def _build_view_axes(normal: Float64Array) -> Float64Array:
    """Return the right and up unit vectors, shape (2, 3), of a viewer at whom `normal` points."""
    reference = _Z_AXIS if abs(normal[2]) < 0.99 else _Y_AXIS  # the reference must not be parallel to `normal`
    right = np.cross(reference, normal)
    right /= np.linalg.norm(right)
    return np.array([right, np.cross(normal, right)])


def _normalize_points(points: Float64Array, pair_indices: list[list[int]]) -> Float64Array:
    """Centre `points` and express them in channel lengths."""
    normalized: Float64Array = (points - points.mean(axis=0)) / _measure_channel_length(points, pair_indices)
    return normalized


def _measure_channel_length(points: Float64Array, pair_indices: list[list[int]]) -> float:
    """Return the mean source-detector distance, with a positive lower limit so that it can be a divisor."""
    endpoints = points[pair_indices]
    lengths = np.linalg.norm(endpoints[:, 0] - endpoints[:, 1], axis=1)
    return max(float(lengths.mean()), 1e-9)

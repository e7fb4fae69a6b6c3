"""Build the optode layout of an OxySoft export, whose header has only a template name and a distance per group."""

from pathlib import Path

from msgspec.structs import replace

from affectloop.acquisition.channels.pair_activity import PairActivity
from affectloop.acquisition.channels.template_matching import is_crosstalk, match_templates
from affectloop.acquisition.formats.oxysoft.header import OxySoftHeader
from affectloop.core.cap_templates import CAP_TEMPLATES, SHORT_DISTANCE_MM, CapTemplate
from affectloop.core.montage import (
    PLAUSIBLE_DISTANCE_RANGE_MM,
    SHORT_CHANNEL_THRESHOLD_MM,
    MontageLayout,
    OptodePair,
    format_pairs,
)

_DEFAULT_DISTANCE_MM = 30.0


def build_template_layout(header: OxySoftHeader, activity: PairActivity, notes: list[str]) -> MontageLayout | None:
    """Build the layout of the template that the header names, else of the one that its pairs and distances fit.

    Parameters
    ----------
    header
        The export's header.
    activity
        Which source-detector pairs the export has, and which of them carry a signal.
    notes
        Receives what was recognised and assumed.

    Returns
    -------
    layout
        None if no built-in template fits.
    """
    template = header.template
    if template:
        is_consistent = activity.active_pairs <= template.pairs or is_crosstalk(template.pairs, activity)
        has_template_pair = not template.pairs.isdisjoint(activity.available_pairs)
        if not (is_consistent and has_template_pair and _has_matching_distances(template, header)):
            notes.append(f"The header names {template.title}, but the channels or distances are not that template's.")
            return None
        notes.append(f'The header names the template "{header.template_name}", which is {template.title}.')
    else:
        template = _detect_template(header, activity)
        if template is None:
            return None
        notes.append(f"The template {template.title} was recognised from the export's channels and distances.")
    layout = _apply_distances(template, header, notes)
    missing_pairs = template.pairs.difference(activity.available_pairs)
    if missing_pairs:
        notes.append(f"The export lacks the template's channels {format_pairs(missing_pairs)}.")
    return replace(layout, pairs=sorted(template.pairs - missing_pairs))


def build_custom_layout(
    path: Path, header: OxySoftHeader, pairs: list[OptodePair], is_density: bool, notes: list[str]
) -> MontageLayout:
    """Build a layout without optode positions, for an export that fits no built-in template.

    Parameters
    ----------
    path
        The export, whose name the layout takes.
    header
        The export's header.
    pairs
        The channels, in the legend's order.
    is_density
        Whether the signal is optical density, whose conversion to haemoglobin depends on the distances.
    notes
        Receives what was assumed.

    Returns
    -------
    layout
        It has no distances if they cannot be assigned to the channels. The settings must then supply them.
    """
    distances_mm = header.distances_mm
    distances_text = ", ".join(f"{distance_mm:g}" for distance_mm in distances_mm)
    if len(set(distances_mm)) == 1:
        notes.append(f"Every channel is assumed to have the header's one distance, {distances_mm[0]:g} mm.")
        return MontageLayout(path.name, pairs, {}, {}, dict.fromkeys(pairs, distances_mm[0]))
    if len(distances_mm) == len(pairs):
        notes.append(
            f"The header's distances ({distances_text} mm) are assumed to be the channels', in the legend's order."
        )
        return MontageLayout(path.name, pairs, {}, {}, dict(zip(pairs, distances_mm, strict=True)))
    if not is_density and min(distances_mm, default=_DEFAULT_DISTANCE_MM) >= SHORT_CHANNEL_THRESHOLD_MM:
        notes.append(
            f"All channels are assumed to be long. Their nominal {_DEFAULT_DISTANCE_MM:g} mm changes no value."
        )
        return MontageLayout(path.name, pairs, {}, {}, dict.fromkeys(pairs, _DEFAULT_DISTANCE_MM))
    if not distances_mm:
        return MontageLayout(path.name, pairs, {}, {})
    message = (
        f"{path.name} has {len(pairs)} channels and the optode distances {distances_text} mm, and no built-in "
        "template says which channel has which. Set montage.file to a file with each channel's distance "
        "(docs/caps.md), or montage.distance_mm to give all of them one, in a lab.toml given with --config."
    )
    return MontageLayout(path.name, pairs, {}, {}, distance_error=message)


def _detect_template(header: OxySoftHeader, activity: PairActivity) -> CapTemplate | None:
    """Return the only template that fits the active pairs and the header's distances, or None."""
    matches = [match for match in match_templates(activity) if match.pairs.issubset(activity.available_pairs)]
    if header.distances_mm:  # they distinguish templates that differ only in their short channels
        has_short_distance = min(header.distances_mm) < SHORT_CHANNEL_THRESHOLD_MM
        matches = [
            template
            for template in CAP_TEMPLATES
            if any(template.pairs == match.pairs for match in matches)
            and bool(template.short_pairs) == has_short_distance
            and _has_matching_distances(template, header)
        ]
    return matches[0] if len(matches) == 1 else None


def _split_distances(header: OxySoftHeader) -> tuple[list[float], list[float]]:
    """Return the header's spacings of groups, and its lengths of short channels, in mm."""
    spacings_mm = [distance_mm for distance_mm in header.distances_mm if distance_mm >= SHORT_CHANNEL_THRESHOLD_MM]
    short_distances_mm = [
        distance_mm for distance_mm in header.distances_mm if distance_mm < SHORT_CHANNEL_THRESHOLD_MM
    ]
    return spacings_mm, short_distances_mm


def _has_matching_distances(template: CapTemplate, header: OxySoftHeader) -> bool:
    """Return whether the header's distances, if any, are plausible and fit the template's groups and short channels."""
    if not header.distances_mm:
        return True
    spacings_mm, short_distances_mm = _split_distances(header)
    if not 0 < min(header.distances_mm) <= max(header.distances_mm) <= PLAUSIBLE_DISTANCE_RANGE_MM[1]:
        return False
    if len(short_distances_mm) > len(template.short_pairs):
        return False
    # One of Artinis's templates states a long distance for the group of its short channel.
    surplus_count = len(spacings_mm) - len(template.groups)
    return len(set(spacings_mm)) == 1 or 0 <= surplus_count <= len(template.short_pairs)


def _apply_distances(template: CapTemplate, header: OxySoftHeader, notes: list[str]) -> MontageLayout:
    """Build the template's layout at the header's distances. Assumed distances are reported in `notes`."""
    spacings_mm, short_distances_mm = _split_distances(header)
    group_count = len(template.groups)
    if not spacings_mm:
        notes.append(f"The header states no optode distance, so {template.default_spacing_mm:g} mm is assumed.")
    elif len(spacings_mm) < group_count:
        spacings_mm = [spacings_mm[0]] * group_count
    if len(short_distances_mm) != len(template.short_pairs):
        notes.append(f"{format_pairs(template.short_pairs)} are assumed to be {SHORT_DISTANCE_MM:g} mm short channels.")
        short_distances_mm = []
    return template.build_layout(spacings_mm[:group_count], short_distances_mm)

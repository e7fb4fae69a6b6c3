"""Selecting a session's montage, before the engine starts: from the settings, the recording's layout or the signal."""

import contextlib
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from affectloop.acquisition.channels.column_mapping import map_columns
from affectloop.acquisition.channels.pair_activity import MAX_ROW_COUNT, PairActivity, measure_pair_activity
from affectloop.acquisition.channels.template_matching import is_crosstalk, match_templates, match_templates_by_columns
from affectloop.acquisition.formats.registry import read_recording
from affectloop.acquisition.records import Record, Samples, StreamHeader
from affectloop.core.cap_templates import DEFAULT_TEMPLATE, CapTemplate, find_template_by_title, get_template
from affectloop.core.config.settings import MontageSettings, Settings
from affectloop.core.errors import MontageError
from affectloop.core.montage import Montage, MontageLayout, OptodePair, ResolvedMontage, format_pairs, read_layout

_MIN_DURATION_S = 1.0
_MIN_ROW_COUNT = 10


def choose_montage(settings: MontageSettings, layout: MontageLayout | None = None) -> Montage:
    """Return the montage of `settings`, else of the recording's `layout`, else the 2×12 template.

    Unlike `select_montage`, this does not examine the signal.
    """
    return _resolve_declared_montage(settings, layout).montage


def select_montage(
    settings: Settings, stream: StreamHeader, values: NDArray[Any], layout: MontageLayout | None = None
) -> ResolvedMontage:
    """Select the montage for a signal, with notes on what was recognised or assumed.

    Parameters
    ----------
    settings
        The `[montage]` and `[source]` sections are used.
    stream
        The signal stream.
    values : shape (sample, column)
        Samples of `stream`. If no pair carries signal, the 2×12 template is assumed.
    layout
        The recording's own optodes, if it has any.

    Raises
    ------
    MontageError
        If several templates fit or none does, if the signal contradicts `montage.template`, or if columns are missing.
    StreamError
        If the stream is not a usable fNIRS signal.
    """
    if settings.montage.template:
        resolved = _resolve_declared_montage(settings.montage, layout)
        activity = measure_pair_activity(stream, values, settings.source)
        mismatch = _describe_mismatch(stream, resolved.montage, activity)
        if mismatch:
            raise MontageError(mismatch)
        resolved.notes.extend(_describe_crosstalk(get_template(settings.montage.template), activity))
    elif settings.montage.file or layout:
        resolved = _resolve_declared_montage(settings.montage, layout)
    else:
        resolved = _detect_montage(settings, stream, values)
    map_columns(stream, resolved.montage, settings.source)
    return resolved


def has_enough_samples(settings: Settings, stream: StreamHeader, values: NDArray[Any]) -> bool:
    """Return whether `values`, of shape (sample, column), suffice for `select_montage`.

    It is false for as long as every column holds the placeholder, so the caller needs a timeout.
    """
    if settings.montage.file:
        return True
    activity = measure_pair_activity(stream, values, settings.source)
    if not activity.available_pairs or match_templates_by_columns(activity):
        return True
    return activity.row_count >= max(_MIN_ROW_COUNT, _MIN_DURATION_S * stream.rate_hz)


def describe_montage_mismatch(
    settings: Settings, montage: Montage, stream: StreamHeader, values: NDArray[Any]
) -> str | None:
    """Return a message if pairs outside `montage` carry signal in `values`, of shape (sample, column), else None.

    A montage that is not a template may leave out channels on purpose, and is not checked.
    """
    if find_template_by_title(montage.name) is None:
        return None
    return _describe_mismatch(stream, montage, measure_pair_activity(stream, values, settings.source))


def collect_samples(records: Sequence[Record], stream: StreamHeader) -> NDArray[Any]:
    """Return evenly spaced samples of `stream` from `records`, of shape (sample, column), for `select_montage`.

    A source that reconnected with the same columns counts as the same stream.
    """
    signal_streams = [record for record in records if isinstance(record, StreamHeader) and record.role == "signal"]
    stream_ids = {signal.id for signal in signal_streams if signal.columns == stream.columns}
    stream_ids.add(stream.id)
    chunks = [record.values for record in records if isinstance(record, Samples) and record.stream_id in stream_ids]
    if not chunks:
        return np.empty((0, len(stream.columns)))
    step = sum(map(len, chunks)) // MAX_ROW_COUNT + 1
    subsampled_chunks = []
    offset = 0  # the index of the next selected row in the next chunk
    for chunk in chunks:
        if offset < len(chunk):
            subsampled_chunks.append(chunk[offset::step])
        offset = (offset - len(chunk)) % step
    return np.concatenate(subsampled_chunks or chunks)


def _resolve_declared_montage(settings: MontageSettings, layout: MontageLayout | None) -> ResolvedMontage:
    """Resolve `montage.file` or `montage.template`, else the recording's `layout`, else the default template."""
    if settings.file and settings.template:
        raise MontageError(
            f'montage.file ({settings.file}) and montage.template ("{settings.template}") are both set. '
            "Remove one of them from lab.toml."
        )
    if settings.file:
        path = Path(settings.file)
        layout = read_recording(path, strict=False).layout if path.suffix.lower() == ".snirf" else read_layout(path)
    layout_template = find_template_by_title(layout.name) if layout else None
    template = get_template(settings.template) if settings.template else None
    template_replaces_layout = template is not None and template != layout_template
    if layout is None or template_replaces_layout:
        return _resolve_template(template or DEFAULT_TEMPLATE, settings.distance_mm, layout)
    if layout_template and settings.distance_mm:  # scaling the layout would also scale its short channels
        respaced_template = layout_template.build_layout([settings.distance_mm] * len(layout_template.groups))
        respaced_layout = MontageLayout(
            layout.name,
            layout.pairs,
            respaced_template.sources,
            respaced_template.detectors,
            respaced_template.distances_mm,
        )
        return respaced_layout.resolve_montage()
    return layout.resolve_montage(settings.distance_mm)


def _resolve_template(
    template: CapTemplate, distance_mm: float | None, layout: MontageLayout | None = None
) -> ResolvedMontage:
    """Build `template` with the spacing `distance_mm`, else that of the recording's `layout`, else its default."""
    notes = []
    spacing_mm = distance_mm
    if layout:
        notes.append(f'montage.template = "{template.name}" replaces the recording\'s own layout, {layout.name}.')
    if layout and spacing_mm is None:
        with contextlib.suppress(MontageError):
            spacing_mm = _compute_median_spacing_mm(layout.build_montage())
            notes.append(f"The optode spacing, {spacing_mm:g} mm, is the median of the recording's long channels.")
    if spacing_mm is None:
        spacing_mm = template.default_spacing_mm
        notes.append(
            f"The signal does not state the optode spacing, so {spacing_mm:g} mm is assumed. "
            "Set montage.distance_mm for another."
        )
    template_layout = template.build_layout([spacing_mm] * len(template.groups))
    return ResolvedMontage(template_layout.build_montage(), notes)


def _compute_median_spacing_mm(montage: Montage) -> float:
    """Return the median source-detector distance of the long channels, rounded to 0.1 mm."""
    distances_mm = [montage.channels[index].distance_mm for index in montage.long_channel_indices]
    return round(statistics.median(distances_mm), 1)


def _detect_montage(settings: Settings, stream: StreamHeader, values: NDArray[Any]) -> ResolvedMontage:
    """Recognise the template from the signal. Raise `MontageError` unless exactly one template matches."""
    activity = measure_pair_activity(stream, values, settings.source)
    if not activity.available_pairs:  # `map_columns` raises the error that names the cause
        return _resolve_template(DEFAULT_TEMPLATE, settings.montage.distance_mm)
    matches = match_templates(activity)
    if len(matches) != 1:
        raise MontageError(f"{_describe_activity(stream, activity)} {_describe_remedy(matches)}")
    template = matches[0]
    if match_templates_by_columns(activity):
        note = f"The template {template.title} was recognised from the signal's columns."
    elif activity.active_pairs:
        active_count = len(activity.active_pairs)
        note = f"The template {template.title} was recognised from the {active_count} pairs that carry signal."
        inactive_pairs = template.pairs - activity.active_pairs - activity.weak_pairs
        if inactive_pairs:
            note += f" Its channels {format_pairs(inactive_pairs)} carried none."
    else:
        note = f"No pair carried signal, so the template {template.title} is assumed."
    montage, notes = _resolve_template(template, settings.montage.distance_mm)
    note += " Set montage.template for another."
    return ResolvedMontage(montage, [note, *_describe_crosstalk(template, activity), *notes])


def _describe_crosstalk(template: CapTemplate, activity: PairActivity) -> list[str]:
    if not is_crosstalk(template.pairs, activity):
        return []
    extra_pairs = format_pairs(activity.active_pairs - template.pairs)
    return [f"The signal on {extra_pairs}, outside the template, is assumed to be crosstalk and is not decoded."]


def _describe_mismatch(stream: StreamHeader, montage: Montage, activity: PairActivity) -> str | None:
    """Return a message if pairs outside `montage` carry signal that is not crosstalk, else None.

    In a live session, the message becomes the `detail` of the rejected trials in trials.csv.
    """
    pairs = frozenset((channel.source, channel.detector) for channel in montage.channels)
    if activity.active_pairs <= pairs or is_crosstalk(pairs, activity):
        return None
    difference = _describe_difference(montage.name, pairs, activity)
    remedy = _describe_remedy(match_templates(activity))
    return f"{stream} {difference} {remedy}"


def _describe_activity(stream: StreamHeader, activity: PairActivity) -> str:
    if not activity.active_pairs:
        return f"{stream} has columns for {format_pairs(activity.available_pairs)}."
    return f"{stream} {_describe_difference(DEFAULT_TEMPLATE.title, DEFAULT_TEMPLATE.pairs, activity)}"


def _describe_difference(montage_name: str, pairs: frozenset[OptodePair], activity: PairActivity) -> str:
    """Describe how the active pairs differ from a montage's channels `pairs`, as a sentence without its subject."""
    differences = []
    extra_pairs = activity.active_pairs - pairs
    inactive_pairs = pairs - activity.active_pairs - activity.weak_pairs
    if extra_pairs:
        differences.append(f"signal on {format_pairs(extra_pairs)}")
    if inactive_pairs:
        differences.append(f"no signal on {format_pairs(inactive_pairs)}")
    return f"does not match {montage_name}: it has {', and '.join(differences)}."


def _describe_remedy(matches: Sequence[CapTemplate]) -> str:
    """Tell the user how to choose among the matching templates, or how to supply a montage if none matches."""
    if not matches:
        return (
            "No built-in template of an Artinis Brite fits. For a custom cap or another maker's device, set "
            "montage.file in lab.toml to a SNIRF recording made with it, or to a montage file (docs/caps.md)."
        )
    choices = []
    for template in matches:
        short_channels = f"short: {format_pairs(template.short_pairs)}" if template.short_pairs else "none short"
        choices.append(f'"{template.name}" ({len(template.pairs)} channels, {short_channels})')
    return f"Set montage.template in lab.toml to the template that is selected in OxySoft: {' or '.join(choices)}."

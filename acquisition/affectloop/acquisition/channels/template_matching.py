"""Matching the pairs that carry signal to the built-in cap templates, for `montage_selection.py`.

Templates are ranked by their fault count: the number of optodes and channels that must have failed to explain the
template's channels that have no signal.
"""

from affectloop.acquisition.channels.pair_activity import PairActivity
from affectloop.core.cap_templates import CAP_TEMPLATES, DEFAULT_TEMPLATE, CapTemplate
from affectloop.core.montage import OptodePair

_MAX_CROSSTALK_COUNT = 2
_MAX_FAULTS_WITH_CROSSTALK = 2
_MAX_MISSING_PAIR_COUNT = 2  # pairs without columns: more suggest another cap, not an incomplete LSL mapping
_FAULT_MARGIN = 1  # templates within this many faults of the best one fit too
_DEFAULT_FAULT_MARGIN = 3  # the same for the default template, if the best one has faults too


def match_templates(activity: PairActivity) -> list[CapTemplate]:
    """Return the templates that explain `activity` about equally well, the best first. The list may be empty."""
    column_matches = match_templates_by_columns(activity)
    if column_matches:
        return column_matches
    candidates = [template for template in CAP_TEMPLATES if activity.active_pairs <= template.pairs]
    if is_crosstalk(DEFAULT_TEMPLATE.pairs, activity):
        candidates = [DEFAULT_TEMPLATE]
    missing_counts = {template: len(template.pairs.difference(activity.available_pairs)) for template in candidates}
    max_missing_count = 0 if 0 in missing_counts.values() else _MAX_MISSING_PAIR_COUNT
    fault_counts = {
        template: _count_faults(template.pairs, activity)
        for template in candidates
        if missing_counts[template] <= max_missing_count
    }
    ranked_templates = sorted(fault_counts, key=fault_counts.__getitem__)
    if not ranked_templates:
        return []
    min_fault_count = fault_counts[ranked_templates[0]]
    matches = [template for template in ranked_templates if fault_counts[template] <= min_fault_count + _FAULT_MARGIN]
    if DEFAULT_TEMPLATE not in fault_counts:
        return matches
    # Several templates are subsets of the default one, and a few channels without signal must not select one of them.
    margin = _FAULT_MARGIN if min_fault_count == 0 else _DEFAULT_FAULT_MARGIN
    if fault_counts[DEFAULT_TEMPLATE] <= min_fault_count + margin:
        return [DEFAULT_TEMPLATE]
    return [*matches, DEFAULT_TEMPLATE]


def match_templates_by_columns(activity: PairActivity) -> list[CapTemplate]:
    """Return the templates whose channels are exactly the stream's available pairs, with or without signal."""
    matches = [template for template in CAP_TEMPLATES if template.pairs == set(activity.available_pairs)]
    if activity.quantity != "haemoglobin":
        return matches
    # Haemoglobin comes in the template's own order, which distinguishes some templates that have the same pairs.
    for template in matches:
        if template.lists_short_pairs_last:
            last_pairs = activity.available_pairs[-len(template.short_pairs) :]
            if set(last_pairs) == set(template.short_pairs):
                return [template]
            return [other for other in matches if other != template]
    return matches


def is_crosstalk(pairs: frozenset[OptodePair], activity: PairActivity) -> bool:
    """Return whether there are active pairs outside the channels `pairs`, and crosstalk explains them best.

    Only OxySoft's optical density reports pairs that are not channels.
    """
    extra_pairs = activity.active_pairs - pairs
    if not extra_pairs or activity.quantity != "optical_density":
        return False
    if any(activity.active_pairs <= template.pairs for template in CAP_TEMPLATES):
        return False
    fault_count = _count_faults(pairs, activity)
    if fault_count == 0:
        return True
    return len(extra_pairs) <= _MAX_CROSSTALK_COUNT and fault_count <= _MAX_FAULTS_WITH_CROSSTALK


def _count_faults(pairs: frozenset[OptodePair], activity: PairActivity) -> int:
    """Count the optodes of the channels `pairs` that have no signal, and the other channels that have none."""
    detected_pairs = pairs & (activity.active_pairs | activity.weak_pairs)
    inactive_sources = {source for source, _ in pairs} - {source for source, _ in detected_pairs}
    inactive_detectors = {detector for _, detector in pairs} - {detector for _, detector in detected_pairs}
    inactive_pairs = [
        (source, detector)
        for source, detector in pairs - detected_pairs
        if source not in inactive_sources and detector not in inactive_detectors
    ]
    return len(inactive_sources) + len(inactive_detectors) + len(inactive_pairs)

"""Build the BIDS events table of each exported run.

The table of a live session contains no text from markers or notes, because operators may type names into those.
"""

import bisect
import re
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

from affectloop.acquisition import (
    GAP_EVENT_NAME,
    INTERRUPTED_REASON,
    Annotation,
    SnirfStimulus,
    UniformRun,
    is_bad_signal_event,
)
from affectloop.console.export.source_events import is_event_name
from affectloop.console.loaders.stored_sessions import TrialRecord
from affectloop.core.config.settings import TrialSettings
from affectloop.core.markers import MalformedOnset, MarkerParser, Onset

EventRow = dict[str, Any]  # cells by column name

_ONSET_TOLERANCE_S = 0.001
_ONSET_DECIMALS = 9
_GAP_DURATION_DECIMALS = 6

# The content of the events sidecars: for the image task, and for the task of a replayed file.
COLUMN_DESCRIPTIONS: dict[str, dict[str, object]] = {
    "trial_type": {
        "Description": "The trial's condition, or a hole in the signal",
        "Levels": {
            "HAPV": "High arousal, positive valence",
            "HANV": "High arousal, negative valence",
            "LAPV": "Low arousal, positive valence",
            "LANV": "Low arousal, negative valence",
            "positive": "Positive valence, arousal not known",
            "negative": "Negative valence, arousal not known",
            "unlabelled": "No label, as for a picture that a closed loop chose",
            INTERRUPTED_REASON: "The picture was skipped, or taken away within 12 s",
            GAP_EVENT_NAME: "No samples arrived; the rows repeat the last one",
        },
    },
    "trial": {"Description": "The trial's number in its session"},
    "image": {"Description": "The picture's file name; the pictures are not included"},
    "label": {"Description": "positive or negative, from the picture's norms or from the participant's rating"},
    "arousal": {"Description": "high or low, from the picture's norms"},
    "rating": {"Description": "The participant's own rating of valence"},
    "role": {"Description": "In a closed loop: calibration, probe or chosen"},
    "choice": {"Description": "For a chosen trial: recommended, or why the planned picture was shown (late, refused)"},
    "reason": {"Description": "Why the trial has no usable signal"},
    "p_positive": {"Description": "The probability of positive valence that the session gave, before it saw the label"},
}
SOURCE_COLUMN_DESCRIPTIONS = COLUMN_DESCRIPTIONS | {
    "trial_type": {
        "Description": f"The event's name in the original recording, or {GAP_EVENT_NAME} where no samples arrived"
    },
    "trial": {"Description": "The trial's number, if the event started one"},
    "label": {"Description": "positive or negative: the class that the event was assigned to for decoding"},
}


def group_trials_by_run(trials: Sequence[TrialRecord], runs: Sequence[UniformRun]) -> list[list[TrialRecord]]:
    """Return the trials of each of `runs`. A trial whose onset is unknown, unreliable or outside every run is omitted.

    If several runs span an onset, as after a backward clock jump, the one with the trial's warm-up number is preferred.
    """
    trials_by_run: list[list[TrialRecord]] = [[] for _ in runs]
    for trial in trials:
        onset_s = trial.start_event.onset_s
        if onset_s is None or trial.rejection_reason == "clock":
            continue
        spanning_indices = [
            index for index, run in enumerate(runs) if run.session_times_s[0] <= onset_s <= run.session_times_s[-1]
        ]
        preferred_indices = [index for index in spanning_indices if trial.warm_up_number in runs[index].warm_up_numbers]
        run_indices = preferred_indices or spanning_indices
        if run_indices:
            trials_by_run[run_indices[0]].append(trial)
    return trials_by_run


def group_annotations_by_run(annotations: Sequence[Annotation], runs: Sequence[UniformRun]) -> list[list[Annotation]]:
    """Return each run's annotations. One outside the signal belongs to the nearest run."""
    annotations_by_run: list[list[Annotation]] = [[] for _ in runs]
    for annotation in annotations:
        distances_s = [abs(_compute_overshoot_s(annotation.onset_s, run)) for run in runs]
        nearest_index = distances_s.index(min(distances_s))
        annotations_by_run[nearest_index].append(annotation)
    return annotations_by_run


def build_event_rows(
    trials: Sequence[TrialRecord], run: UniformRun, annotations: Sequence[Annotation] | None
) -> list[EventRow]:
    """Build a run's events table, including a row for each filled gap.

    Parameters
    ----------
    trials
        The run's trials.
    run
        The run.
    annotations
        The replayed file's events in this run, or None for a live session.

    Returns
    -------
    rows
        Sorted by onset, which is in seconds from the run's first row.
    """
    gap_rows: list[EventRow] = [
        {
            "onset": round(gap.onset_s, _ONSET_DECIMALS),
            "duration": round(gap.duration_s, _GAP_DURATION_DECIMALS),
            "trial_type": GAP_EVENT_NAME,
        }
        for gap in run.list_gaps()
    ]
    if annotations is None:
        event_rows = [_build_trial_row(trial, run) for trial in trials]
    else:
        event_rows = _build_source_rows(trials, run, annotations)
    return sorted(gap_rows + event_rows, key=lambda row: row["onset"])


def _build_source_rows(
    trials: Sequence[TrialRecord], run: UniformRun, annotations: Sequence[Annotation]
) -> list[EventRow]:
    """Return a row for each trial, with its event's name and duration, and one for each other event."""
    unmatched_annotations = sorted(annotations, key=lambda annotation: annotation.onset_s)
    rows = []
    for trial in trials:
        row = _build_trial_row(trial, run)
        annotation = _pop_annotation(unmatched_annotations, trial)
        if annotation:
            row |= _build_annotation_cells(annotation)
        elif is_event_name(trial.start_event.marker):
            row["trial_type"] = _sanitize_cell_text(trial.start_event.marker)
        rows.append(row)
    for annotation in unmatched_annotations:
        onset_s = run.to_run_time_s(annotation.onset_s) + _compute_overshoot_s(annotation.onset_s, run)
        rows.append({"onset": round(onset_s, _ONSET_DECIMALS), **_build_annotation_cells(annotation)})
    return rows


def _pop_annotation(annotations: list[Annotation], trial: TrialRecord) -> Annotation | None:
    """Remove the event that started `trial` from `annotations`, which are sorted by onset, and return it."""
    onset_s = trial.start_event.onset_s or 0.0
    start = bisect.bisect_left(annotations, onset_s - _ONSET_TOLERANCE_S, key=lambda annotation: annotation.onset_s)
    stop = bisect.bisect_right(annotations, onset_s + _ONSET_TOLERANCE_S, key=lambda annotation: annotation.onset_s)
    has_name = is_event_name(trial.start_event.marker)  # the trials of an export are replayed as JSON markers
    for index in range(start, stop):
        name = annotations[index].name
        if name.strip() == trial.start_event.marker or not (has_name or is_bad_signal_event(name)):
            return annotations.pop(index)
    return None


def _build_annotation_cells(annotation: Annotation) -> EventRow:
    return {"duration": annotation.duration_s, "trial_type": _sanitize_cell_text(annotation.name) or "unnamed"}


def _compute_overshoot_s(time_s: float, run: UniformRun) -> float:
    """Return how far a session time is after the run's last sample; negative before its first, and 0 within it."""
    return time_s - min(max(time_s, run.session_times_s.item(0)), run.session_times_s.item(-1))


def convert_to_stimuli(rows: Sequence[EventRow]) -> list[SnirfStimulus]:
    """Convert an events table's `rows` to SNIRF stimuli. An unknown duration becomes 0."""
    return [SnirfStimulus(row["trial_type"], row["onset"], row["duration"] or 0.0) for row in rows]


def _build_trial_row(trial: TrialRecord, run: UniformRun) -> EventRow:
    viewing = trial.viewing
    reason = trial.epoch.reason if trial.epoch else None
    is_interrupted = reason == INTERRUPTED_REASON
    onset_s = run.to_run_time_s(trial.start_event.onset_s or 0.0)
    duration_s: float | None = None
    if viewing:
        duration_s = viewing.shown_s
    elif not is_interrupted:
        duration_s = _get_planned_duration_s(trial)
    return {
        "onset": round(onset_s, _ONSET_DECIMALS),
        "duration": duration_s,
        "trial_type": INTERRUPTED_REASON if is_interrupted else _format_condition(trial),
        "trial": trial.number,
        "image": _extract_file_name(trial.image or "") or None,
        "label": trial.label,
        "arousal": trial.arousal,
        "rating": viewing.rating if viewing else None,
        "role": viewing.role if viewing else None,
        "choice": viewing.choice if viewing else None,
        "reason": reason,
        "p_positive": trial.p_positive,
    }


def _format_condition(trial: TrialRecord) -> str:
    """Return a condition such as "HAPV" (high arousal, positive valence), else the label, else "unlabelled"."""
    if trial.label and trial.arousal:
        return f"{trial.arousal[0]}a{trial.label[0]}v".upper()
    return trial.label or "unlabelled"


def _get_planned_duration_s(trial: TrialRecord) -> float | None:
    """Return the duration that the trial's onset marker states, or None."""
    marker = MarkerParser(TrialSettings()).parse_marker(trial.start_event.marker)
    if isinstance(marker, MalformedOnset):
        marker = marker.onset
    return marker.duration_s if isinstance(marker, Onset) else None


def _extract_file_name(image: str) -> str:
    """Return the file name in `image`, which may be a POSIX or Windows path that contains a user name."""
    return _sanitize_cell_text(PureWindowsPath(image).name)


def _sanitize_cell_text(text: str) -> str:
    """Replace the characters that would end or quote a cell of a TSV file."""
    return re.sub(r'[\s"\0]+', " ", text).strip()

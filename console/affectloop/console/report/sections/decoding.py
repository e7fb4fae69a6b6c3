"""The report's section on decoding: the accuracy of the predictions made during the sessions, against chance."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from affectloop.console.loaders.stored_sessions import TrialRecord
from affectloop.console.report.blocks import (
    FigureBlock,
    Headline,
    ReportBlock,
    TableBlock,
    TextBlock,
    format_with_interval,
)
from affectloop.console.report.session_data import SessionData, group_trials_by_participant
from affectloop.console.report.svg import AxisRange, SvgChart, build_legend, compute_ticks
from affectloop.core.online_accuracy import RunningAccuracy, compute_reliability
from affectloop.decoder import compute_auc, estimate_mean

_AROUSAL_BY_SUBSET = {"All trials": None, "High arousal": "high", "Low arousal": "low"}
_CHANCE_LEVEL = 0.5


class _DecodingScore(NamedTuple):
    """The balanced accuracy with its 95% interval, and the AUC, of one participant or averaged over several."""

    trial_count: int
    participant_count: int
    accuracy: float
    interval: tuple[float, float]
    auc: float

    @property
    def verdict(self) -> str:
        """How the interval compares with chance."""
        low, high = self.interval
        if low > _CHANCE_LEVEL:
            return "above chance"
        if high < _CHANCE_LEVEL:
            return "below chance"
        return "not shown to differ from chance"

    def format_cells(self) -> list[object]:
        """Return the table cells for the trial count, the accuracy and the AUC."""
        return [self.trial_count, format_with_interval(self.accuracy, self.interval), f"{self.auc:.2f}"]


def build_decoding_headlines(sessions: Sequence[SessionData]) -> list[Headline]:
    """Return the balanced accuracy as a headline, or no headline if no participant has a score."""
    trials_by_participant = group_trials_by_participant(sessions)
    score = _score_cohort(trials_by_participant.values(), arousal=None)
    if score is None:
        return []
    description = "balanced accuracy"
    if score.participant_count < len(trials_by_participant):
        description += f" in {score.participant_count} of {len(trials_by_participant)} participants"
    description += f": {score.verdict} (0.50)"
    return [Headline(format_with_interval(score.accuracy, score.interval), description)]


def build_decoding_section(sessions: Sequence[SessionData]) -> list[ReportBlock]:
    """Tabulate the scores by arousal. Then plot a single session's trials, or a cohort's participants."""
    trials_by_participant = group_trials_by_participant(sessions)
    scores_by_subset = {}
    for subset_name, arousal in _AROUSAL_BY_SUBSET.items():
        score = _score_cohort(trials_by_participant.values(), arousal)
        if score is not None:
            scores_by_subset[subset_name] = score
    blocks = _build_summary_blocks(scores_by_subset)
    if len(sessions) == 1:
        blocks += _build_time_course_blocks(sessions[0].trials)
    elif scores_by_subset:
        blocks += _build_participant_blocks(trials_by_participant, scores_by_subset["All trials"])
    return blocks


def _collect_labelled_predictions(trials: Iterable[TrialRecord]) -> list[tuple[bool, float]]:
    """Return (whether the label is positive, probability of positive) for each trial that has both."""
    return [
        (trial.label == "positive", trial.p_positive)
        for trial in trials
        if trial.label and trial.p_positive is not None
    ]


def _score_participant(trials: Iterable[TrialRecord]) -> _DecodingScore | None:
    """Score one participant, with an interval over trials. Return None unless both labels have decoded trials."""
    predictions = _collect_labelled_predictions(trials)
    reliability = compute_reliability(predictions)
    if reliability.accuracy is None:
        return None
    is_positive, p_positive = zip(*predictions, strict=True)
    return _DecodingScore(
        trial_count=reliability.trials,
        participant_count=1,
        accuracy=reliability.accuracy,
        interval=(reliability.low, reliability.high),
        auc=compute_auc(np.array(is_positive), np.array(p_positive)),
    )


def _score_cohort(participant_trials: Iterable[list[TrialRecord]], arousal: str | None) -> _DecodingScore | None:
    """Score the trials with `arousal` (all if None) over the participants who have a score. Return None if none has."""
    scores = []
    for trials in participant_trials:
        selected_trials = [trial for trial in trials if arousal is None or trial.arousal == arousal]
        score = _score_participant(selected_trials)
        if score is not None:
            scores.append(score)
    if not scores:
        return None
    if len(scores) == 1:
        return scores[0]
    return _average_scores(scores)


def _average_scores(scores: Sequence[_DecodingScore]) -> _DecodingScore:
    """Average two or more participants' scores.

    The interval is Student's over participants, which is too narrow if a few of them have similar scores by chance.
    Each margin is therefore at least the one propagated from the participants' own intervals over trials.
    """
    mean_accuracy = estimate_mean([score.accuracy for score in scores])
    assert mean_accuracy.interval
    _, student_high = mean_accuracy.interval
    student_margin = student_high - mean_accuracy.value
    participant_margins = [np.subtract(score.interval, score.accuracy) for score in scores]
    propagated_margins = np.linalg.norm(participant_margins, axis=0) / len(scores)
    lower_margin, upper_margin = np.maximum(propagated_margins, student_margin).tolist()
    low = max(0.0, mean_accuracy.value - lower_margin)
    high = min(1.0, mean_accuracy.value + upper_margin)
    return _DecodingScore(
        trial_count=sum(score.trial_count for score in scores),
        participant_count=len(scores),
        accuracy=mean_accuracy.value,
        interval=(low, high),
        auc=float(np.mean([score.auc for score in scores])),
    )


def _build_summary_blocks(scores_by_subset: dict[str, _DecodingScore]) -> list[ReportBlock]:
    if not scores_by_subset:
        return [TextBlock("There is no score: that takes decoded trials of both labels.")]
    explanation = (
        "Each trial was predicted before its label was learnt from. Chance is 0.50. The interval is over "
        "participants where there are several, and else over trials. `affectloop evaluate` cross-validates."
    )
    header = ["", "Participants", "Trials", "Balanced accuracy (95%)", "AUC", "Verdict"]
    rows = [
        [subset_name, score.participant_count, *score.format_cells(), score.verdict.capitalize()]
        for subset_name, score in scores_by_subset.items()
    ]
    return [TextBlock(explanation), TableBlock("", header, rows)]


def _build_time_course_blocks(trials: list[TrialRecord]) -> list[ReportBlock]:
    """Plot one session's predictions by trial, and its running accuracy once both labels have occurred."""
    decoded_trials = [trial for trial in trials if trial.p_positive is not None]
    if not decoded_trials:
        return []
    trial_range = (trials[0].number - 1, trials[-1].number + 1)
    probability_panel, legend = _draw_probabilities(decoded_trials, trial_range)
    accuracy_panel = _draw_running_accuracy(decoded_trials, trial_range)
    if accuracy_panel is None:
        return [FigureBlock("Each trial's prediction.", [probability_panel, legend])]
    caption = "Each trial's prediction, and the running score with its 95% interval. Only its end is a fair test."
    return [FigureBlock(caption, [probability_panel, accuracy_panel, legend])]


def _create_trial_chart(title: str, trial_range: AxisRange) -> SvgChart:
    """Create a chart from 0 to 1 over trial numbers, with a line at chance."""
    chart = SvgChart(title, trial_range, (0, 1), "Trial", x_ticks=compute_ticks(trial_range, is_integer=True))
    chart.draw_line(trial_range, [_CHANCE_LEVEL, _CHANCE_LEVEL], "rule")
    return chart


def _draw_probabilities(decoded_trials: list[TrialRecord], trial_range: AxisRange) -> tuple[Markup, Markup]:
    """Return a chart of each trial's probability of positive, and the legend of its markers."""
    chart = _create_trial_chart("Probability of positive", trial_range)
    legend_labels = {}
    for label in (None, "negative", "positive"):
        selected_trials = [trial for trial in decoded_trials if trial.label == label]
        if not selected_trials:
            continue
        trial_numbers = [trial.number for trial in selected_trials]
        probabilities = [trial.p_positive or 0.0 for trial in selected_trials]
        style = label or "unlabelled"
        chart.draw_markers(trial_numbers, probabilities, style)
        legend_labels[f"mark {style}"] = f"Labelled {label}" if label else "No label"
    return chart.to_svg(), build_legend(legend_labels)


def _draw_running_accuracy(decoded_trials: list[TrialRecord], trial_range: AxisRange) -> Markup | None:
    """Return a chart of the balanced accuracy after each trial, or None unless both labels occur."""
    running_accuracy = RunningAccuracy()
    points = []
    for trial in decoded_trials:
        if trial.label and trial.p_positive is not None:
            running_accuracy.add_prediction(trial.label == "positive", trial.p_positive)
        reliability = running_accuracy.compute_reliability()
        if reliability.accuracy is not None:
            points.append((trial.number, reliability.accuracy, reliability.low, reliability.high))
    if not points:
        return None
    trial_numbers, accuracies, lower_bounds, upper_bounds = zip(*points, strict=True)
    chart = _create_trial_chart("Balanced accuracy so far", trial_range)
    chart.draw_band(trial_numbers, lower_bounds, upper_bounds, "plain")
    chart.draw_line(trial_numbers, accuracies, "plain")
    return chart.to_svg()


def _build_participant_blocks(
    trials_by_participant: dict[str, list[TrialRecord]], cohort_score: _DecodingScore
) -> list[ReportBlock]:
    """Plot and tabulate each participant's score. The plot ends with `cohort_score` if there are several."""
    named_scores = []
    for name, trials in trials_by_participant.items():
        score = _score_participant(trials)
        if score is not None:
            named_scores.append((name, score))
    header = ["Name", "Trials", "Balanced accuracy (95%)", "AUC", "Verdict"]
    rows = [[name, *score.format_cells(), score.verdict] for name, score in named_scores]
    if len(named_scores) > 1:
        named_scores.append(("Mean", cohort_score))
    panel = _draw_score_intervals(named_scores)
    return [
        FigureBlock("With 95% intervals. Nobody is left out for scoring below chance.", [panel]),
        TableBlock("Every participant", header, rows, is_collapsed=True),
    ]


def _draw_score_intervals(named_scores: Sequence[tuple[str, _DecodingScore]]) -> Markup:
    row_names = [name for name, _ in named_scores]
    chart = SvgChart.from_rows("Balanced accuracy by participant", (0, 1), "", row_names)
    chart.draw_line([_CHANCE_LEVEL, _CHANCE_LEVEL], [0, len(row_names)], "rule")
    for row_index, (_, score) in enumerate(named_scores):
        row_centre = row_index + 0.5
        chart.draw_line(score.interval, [row_centre, row_centre], "plain")
        chart.draw_markers(score.accuracy, row_centre, "plain")
    return chart.to_svg()

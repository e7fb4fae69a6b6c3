"""The report's sections on the mean haemodynamic responses by valence, and on the statistical tests of them.

They follow figure 2 and the ANOVA of Ruotsalo et al. (2023), called the paper here. Sessions with different montages
are analysed separately.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from scipy.special import stdtrit

from affectloop.console.loaders.stored_sessions import TrialRecord
from affectloop.console.report.anova import AnovaEffect, compute_repeated_measures_anova
from affectloop.console.report.blocks import (
    FigureBlock,
    ReportBlock,
    TableBlock,
    TextBlock,
    format_p_value,
    format_with_interval,
)
from affectloop.console.report.session_data import SessionData, group_trials_by_participant
from affectloop.console.report.svg import SvgChart, build_legend
from affectloop.console.report.topography import draw_colour_bar, draw_topography
from affectloop.core.array_types import Float64Array, IntArray
from affectloop.core.cap_templates import build_brite24_layout
from affectloop.core.features import BASELINE_S, EPOCH_STEP_S, TRIAL_S
from affectloop.core.montage import Montage
from affectloop.decoder import estimate_mean

SIGNIFICANCE_LEVEL = 0.025
ANOVA_FACTORS = ("left-to-right", "anterior-to-posterior", "valence")
LABELS = ("negative", "positive")
CHROMOPHORES = ("HbO", "HbR")

_EPOCH_TIMES_S = np.arange(-BASELINE_S, TRIAL_S, EPOCH_STEP_S) + EPOCH_STEP_S / 2  # the centre of each time step
_HIGH_AROUSAL_ONLY_BY_SUBSET = {"All trials": False, "High arousal": True}
_SMALL_COHORT_SIZE = 10
_TRANSVERSE_GRID_SHAPE = (4, 3)  # (left-to-right, anterior-to-posterior)
_MIN_COLOUR_LIMIT_UM = 1e-4
_MIN_AXIS_LIMIT_UM = 1e-3
_AXIS_PADDING_FACTOR = 1.1


class _MontageGroup(NamedTuple):
    """The trials of the sessions that share a montage.

    Attributes
    ----------
    caption_prefix
        The sentence that names the montage in captions. It is empty if all sessions share the montage.
    participant_trials
        The trials of each participant.
    """

    caption_prefix: str
    montage: Montage
    participant_trials: list[list[TrialRecord]]

    @property
    def is_cohort(self) -> bool:
        """Whether there are several participants."""
        return len(self.participant_trials) > 1

    @property
    def sampling_unit(self) -> str:
        """What the means, standard errors and intervals are computed over."""
        return "participants" if self.is_cohort else "trials"

    def collect_responses(self, is_high_arousal_only: bool = False) -> dict[str, Float64Array]:
        """Return the responses in µM for each of `LABELS`, shape (sampling unit, chromophore, time, channel).

        In a cohort, a participant is included only if both labels have usable trials.
        """
        responses_by_label: dict[str, list[Float64Array]] = {label: [] for label in LABELS}
        for trials in self.participant_trials:
            trials_by_label = {label: _select_usable_trials(trials, label, is_high_arousal_only) for label in LABELS}
            if self.is_cohort and not all(trials_by_label.values()):
                continue
            for label, usable_trials in trials_by_label.items():
                if self.is_cohort:
                    responses_by_label[label].append(_average_responses(usable_trials))
                else:
                    responses_by_label[label] = [_get_response(trial) for trial in usable_trials]
        return {label: np.array(responses) for label, responses in responses_by_label.items()}


def build_responses_section(sessions: Sequence[SessionData]) -> list[ReportBlock]:
    """Plot the mean HbO and HbR responses by label, over time and by channel."""
    blocks: list[ReportBlock] = []
    for group in _group_by_montage(sessions):
        blocks += _build_response_blocks(group)
    return blocks


def build_valence_tests_section(sessions: Sequence[SessionData]) -> list[ReportBlock]:
    """Tabulate the difference between positive and negative trials, and the repeated-measures ANOVA."""
    blocks: list[ReportBlock] = []
    for group in _group_by_montage(sessions):
        blocks += _build_contrast_blocks(group)
        blocks += _build_anova_blocks(group)
    return blocks


def find_transverse_pairs(montage: Montage) -> IntArray | None:
    """Find the twelve channels of the paper's ANOVA, whose source and detector lie in one row of the 2×12 template.

    They are matched by name, because the positions in a recording follow the curvature of the head.

    Returns
    -------
    channel_indices : shape (left-to-right, anterior-to-posterior)
        Indices into `montage.channels`, or None if the long channels of `montage` are not the template's.
    """
    template = build_brite24_layout().build_montage()
    if montage.long_channel_names != template.channel_names:
        return None
    indices_by_midpoint = {}
    for channel in template.channels:
        source_x, source_y, _ = template.sources[channel.source]
        detector_x, detector_y, _ = template.detectors[channel.detector]
        if source_y == detector_y:
            midpoint = ((source_x + detector_x) / 2, source_y)
            indices_by_midpoint[midpoint] = montage.channel_names.index(channel.name)
    channel_indices = [indices_by_midpoint[midpoint] for midpoint in sorted(indices_by_midpoint)]
    return np.reshape(channel_indices, _TRANSVERSE_GRID_SHAPE)


def _group_by_montage(sessions: Sequence[SessionData]) -> list[_MontageGroup]:
    """Group the sessions that have the same channels in the same order, and the same long channels."""
    sessions_by_montage = defaultdict(list)
    for session in sessions:
        montage = session.stored_session.info.montage
        montage_key = (tuple(montage.channel_names), tuple(montage.long_channel_indices))
        sessions_by_montage[montage_key].append(session)
    groups = []
    for group_sessions in sessions_by_montage.values():
        montage = group_sessions[0].stored_session.info.montage
        caption_prefix = ""
        if len(sessions_by_montage) > 1:
            caption_prefix = f"{montage.name}, {len(group_sessions)} of {len(sessions)} sessions. "
        trials_by_participant = group_trials_by_participant(group_sessions)
        groups.append(_MontageGroup(caption_prefix, montage, list(trials_by_participant.values())))
    return groups


def _select_usable_trials(trials: list[TrialRecord], label: str, is_high_arousal_only: bool) -> list[TrialRecord]:
    usable_trials = [trial for trial in trials if trial.is_usable and trial.label == label]
    if is_high_arousal_only:
        return [trial for trial in usable_trials if trial.arousal == "high"]
    return usable_trials


def _get_response(trial: TrialRecord) -> Float64Array:
    """Return a usable trial's epoch in µM, shape (chromophore, time, channel)."""
    assert trial.epoch
    return np.array([trial.epoch.hbo, trial.epoch.hbr])


def _average_responses(trials: list[TrialRecord]) -> Float64Array:
    """Return the mean response of `trials`, shape (chromophore, time, channel).

    As in the paper, high and low arousal have equal weight whatever their trial counts. If any trial has no arousal
    label, all trials have equal weight.
    """
    has_arousal_labels = all(trial.arousal for trial in trials)
    responses_by_arousal = defaultdict(list)
    for trial in trials:
        arousal = trial.arousal if has_arousal_labels else None
        responses_by_arousal[arousal].append(_get_response(trial))
    arousal_means = [np.mean(responses, axis=0) for responses in responses_by_arousal.values()]
    return np.asarray(np.mean(arousal_means, axis=0))


def _average_after_onset(responses: Float64Array) -> Float64Array:
    """Average `responses` over the 12 s after onset, giving shape (sampling unit, chromophore, channel)."""
    responses_after_onset = responses[:, :, _EPOCH_TIMES_S > 0]
    return np.asarray(responses_after_onset.mean(axis=2))


def _build_response_blocks(group: _MontageGroup) -> Iterator[ReportBlock]:
    """Yield the figures of the long channels' responses, or the reason why there are none."""
    responses_by_label = {}
    for label, responses in group.collect_responses().items():
        if len(responses):
            responses_by_label[label] = responses[..., group.montage.long_channel_indices]
    if not responses_by_label:
        reason = "No participant has usable trials of both labels" if group.is_cohort else "No usable trial has a label"
        yield TextBlock(f"{group.caption_prefix}{reason}, so there is no response by valence.")
        return
    yield _build_curve_figure(group, responses_by_label)
    if group.montage.sources:
        yield from _build_topography_figures(group, responses_by_label)
    else:
        yield TextBlock(f"{group.caption_prefix}The montage has no optode positions, so there are no topographies.")


def _build_curve_figure(group: _MontageGroup, responses_by_label: dict[str, Float64Array]) -> FigureBlock:
    """Plot the mean responses over time, in one panel per chromophore."""
    panels = []
    for chromophore_index, chromophore in enumerate(CHROMOPHORES):
        selected_responses = {label: responses[:, chromophore_index] for label, responses in responses_by_label.items()}
        panels.append(_draw_response_curves(chromophore, selected_responses))
    legend_labels = {
        label: f"{label.capitalize()} ({group.sampling_unit}: {len(responses)})"
        for label, responses in responses_by_label.items()
    }
    panels.append(build_legend(legend_labels))
    caption = (
        f"{group.caption_prefix}Mean over the long channels, less the 5 s before onset, with one standard error over "
        f"{group.sampling_unit}. A channel that was bad in a trial is filled from its neighbours."
    )
    return FigureBlock(caption, panels)


def _draw_response_curves(chromophore: str, responses_by_label: dict[str, Float64Array]) -> Markup:
    """Draw each label's mean and standard error, from responses of shape (sampling unit, time, channel)."""
    means_by_label = {}
    bands_by_label = {}
    for label, responses in responses_by_label.items():
        unit_curves = responses.mean(axis=-1)
        mean_curve = unit_curves.mean(axis=0)
        degrees_of_freedom = max(len(unit_curves) - 1, 1)
        standard_error = unit_curves.std(axis=0) / np.sqrt(degrees_of_freedom)
        means_by_label[label] = mean_curve
        bands_by_label[label] = (mean_curve - standard_error, mean_curve + standard_error)
    band_edges = np.array(list(bands_by_label.values()))
    y_min_um = min(_AXIS_PADDING_FACTOR * float(band_edges.min()), -_MIN_AXIS_LIMIT_UM)
    y_max_um = max(_AXIS_PADDING_FACTOR * float(band_edges.max()), _MIN_AXIS_LIMIT_UM)
    x_range = (-BASELINE_S, TRIAL_S)
    y_range = (y_min_um, y_max_um)
    chart = SvgChart(f"{chromophore} (µM)", x_range, y_range, "Seconds from the picture's onset")
    chart.draw_line([0, 0], y_range, "rule")
    chart.draw_line(x_range, [0, 0], "rule")
    for label, (lower_edge, upper_edge) in bands_by_label.items():
        chart.draw_band(_EPOCH_TIMES_S, lower_edge, upper_edge, label)
        chart.draw_line(_EPOCH_TIMES_S, means_by_label[label], label)
    return chart.to_svg()


def _build_topography_figures(
    group: _MontageGroup, responses_by_label: dict[str, Float64Array]
) -> Iterator[FigureBlock]:
    """Yield a figure per chromophore, with a topography of each label and of their difference on one colour scale."""
    levels_by_condition = {  # shape (chromophore, long channel)
        label: _average_after_onset(responses).mean(axis=0) for label, responses in responses_by_label.items()
    }
    if len(levels_by_condition) == len(LABELS):
        levels_by_condition["positive − negative"] = levels_by_condition["positive"] - levels_by_condition["negative"]
    for chromophore_index, chromophore in enumerate(CHROMOPHORES):
        values_by_condition = {name: levels[chromophore_index] for name, levels in levels_by_condition.items()}
        peaks_um = [float(np.abs(values_um).max()) for values_um in values_by_condition.values()]
        limit_um = max(_MIN_COLOUR_LIMIT_UM, *peaks_um)
        panels = [
            draw_topography(f"{chromophore}, {name}", group.montage, values_um, limit_um)
            for name, values_um in values_by_condition.items()
        ]
        panels.append(draw_colour_bar(limit_um))
        caption = f"Mean {chromophore} over the 12 s after onset, by channel, as the montage lays them out."
        yield FigureBlock(group.caption_prefix + caption, panels)


def _build_contrast_blocks(group: _MontageGroup) -> Iterator[ReportBlock]:
    """Yield a table of positive − negative, with a row for each subset that has two sampling units per label."""
    rows = []
    for subset_name, is_high_arousal_only in _HIGH_AROUSAL_ONLY_BY_SUBSET.items():
        responses_by_label = group.collect_responses(is_high_arousal_only)
        if all(len(responses) >= 2 for responses in responses_by_label.values()):
            rows.append(_build_contrast_row(group, subset_name, responses_by_label))
    if not rows:
        message = f"Too few usable {group.sampling_unit} with each label to compare positive with negative."
        yield TextBlock(group.caption_prefix + message)
        return
    caption = f"{group.caption_prefix}Positive − negative in µM, over the long channels and 12 s, with 95% intervals."
    yield TableBlock(caption, ["", group.sampling_unit.capitalize(), *CHROMOPHORES], rows)
    if not group.is_cohort:
        yield TextBlock(
            "These intervals take trials as independent, which neighbouring trials are not quite. They describe this "
            "participant, and say nothing of other people."
        )


def _build_contrast_row(
    group: _MontageGroup, subset_name: str, responses_by_label: dict[str, Float64Array]
) -> list[str]:
    """Return the subset's name, its sample sizes, and each chromophore's difference with its interval."""
    channel_indices = group.montage.long_channel_indices
    positive_levels = _average_after_onset(responses_by_label["positive"])[..., channel_indices].mean(axis=-1)
    negative_levels = _average_after_onset(responses_by_label["negative"])[..., channel_indices].mean(axis=-1)
    if group.is_cohort:
        compute_difference = _compute_paired_difference
        count_text = f"{len(positive_levels)}"
    else:
        compute_difference = _compute_welch_difference
        count_text = f"{len(positive_levels)} and {len(negative_levels)}"
    row = [subset_name, count_text]
    for positive_sample, negative_sample in zip(positive_levels.T, negative_levels.T, strict=True):  # by chromophore
        difference, interval = compute_difference(positive_sample, negative_sample)
        row.append(format_with_interval(difference, interval, "+.3f"))
    return row


# The paired and Welch intervals use scipy.special's t quantile (`stdtrit`) rather than scipy.stats, whose import would
# add 0.8 s to `affectloop report`.
def _compute_paired_difference(
    first_sample: Float64Array, second_sample: Float64Array
) -> tuple[float, tuple[float, float] | None]:
    """Return the mean of `first_sample` − `second_sample`, and its 95% Student's interval."""
    differences = first_sample - second_sample
    mean_difference = estimate_mean(differences.tolist())
    return mean_difference.value, mean_difference.interval


def _compute_welch_difference(
    first_sample: Float64Array, second_sample: Float64Array
) -> tuple[float, tuple[float, float] | None]:
    """Return the difference of two independent samples' means, and its 95% Welch interval (None if neither varies)."""
    difference = float(first_sample.mean() - second_sample.mean())
    counts = np.array([len(first_sample), len(second_sample)])
    variances = np.array([first_sample.var(ddof=1), second_sample.var(ddof=1)])
    variances_of_means = variances / counts
    if not variances_of_means.any():
        return difference, None
    difference_variance = variances_of_means.sum()
    degrees_of_freedom = difference_variance**2 / (variances_of_means**2 / (counts - 1)).sum()  # Welch-Satterthwaite
    t_quantile = stdtrit(degrees_of_freedom, 0.975)
    half_width = float(t_quantile * np.sqrt(difference_variance))
    return difference, (difference - half_width, difference + half_width)


def _build_anova_blocks(group: _MontageGroup) -> Iterator[ReportBlock]:
    """Yield an ANOVA table for each subset of trials, or the reason why there is none."""
    message_prefix = f"{group.caption_prefix}The paper's ANOVA cannot be run"
    pair_indices = find_transverse_pairs(group.montage)
    if pair_indices is None:
        reason = "it needs the transverse pairs of the Brite-24's 2×12 template, and this is another montage."
        yield TextBlock(f"{message_prefix}: {reason}")
        return
    if not group.is_cohort:
        reason = "its unit is the participant, and there is only one. Report on a cohort to get it."
        yield TextBlock(f"{message_prefix}: {reason}")
        return
    yield TextBlock(
        "The paper's repeated-measures ANOVA takes each participant's mean over 12 s in the twelve transverse pairs. "
        f"Its p is uncorrected, and tested at {SIGNIFICANCE_LEVEL}, which * marks. The last column has the "
        "Greenhouse-Geisser correction, which is the safer one for the factors of place. Neither allows for the number "
        "of effects."
    )
    for subset_name, is_high_arousal_only in _HIGH_AROUSAL_ONLY_BY_SUBSET.items():
        responses_by_label = group.collect_responses(is_high_arousal_only)
        if len(responses_by_label["negative"]) < 2:
            reason = "fewer than two participants have usable trials of both labels."
            yield TextBlock(f"{message_prefix} for {subset_name.lower()}: {reason}")
            continue
        label_means = [_average_after_onset(responses)[..., pair_indices] for responses in responses_by_label.values()]
        yield _build_anova_table(group, subset_name, np.stack(label_means, axis=-1))


def _build_anova_table(group: _MontageGroup, subset_name: str, cell_means: Float64Array) -> TableBlock:
    """Tabulate the ANOVA of `cell_means`, shape (participant, chromophore, *levels of `ANOVA_FACTORS`)."""
    rows = []
    for chromophore_index, chromophore in enumerate(CHROMOPHORES):
        effects = compute_repeated_measures_anova(cell_means[:, chromophore_index], ANOVA_FACTORS)
        for factors, effect in effects.items():
            rows.append([chromophore, " × ".join(factors), *_format_effect_cells(effect)])
    participant_count = len(cell_means)
    caption = f"{subset_name}: {participant_count} of {len(group.participant_trials)} participants."
    if participant_count < _SMALL_COHORT_SIZE:
        caption += " So few can show only a large effect."
    header = ["", "Effect", "df", "F", "Partial η²", "p", "Corrected p"]
    return TableBlock(group.caption_prefix + caption, header, rows)


def _format_effect_cells(effect: AnovaEffect) -> list[str]:
    effect_df, error_df = effect.degrees_of_freedom
    return [
        f"{effect_df}, {error_df}",
        f"{effect.f_statistic:.2f}",
        f"{effect.partial_eta_squared:.2f}",
        _format_starred_p_value(effect.p_value),
        _format_starred_p_value(effect.corrected_p_value),
    ]


def _format_starred_p_value(p_value: float) -> str:
    text = format_p_value(p_value)
    return f"{text} *" if p_value < SIGNIFICANCE_LEVEL else text

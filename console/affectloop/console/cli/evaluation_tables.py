"""The tables that `affectloop evaluate` prints to the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

from affectloop.console.scoring import Evaluation
from affectloop.core.io.terminal_text import escape_control_characters
from affectloop.decoder import EVALUATED_TARGETS, CohortScores, DecodingTarget, MeanEstimate, ScoreDifference

_VALIDATION_SCHEME_TITLES = {
    "kfold": "within-participant 10-fold",
    "time": "time order",
    "lopo": "leave one participant out",
}
_LEGEND = "Accuracy is balanced; ± is its standard error; chance is where 95% of permutations fall."


def print_evaluation(evaluation: Evaluation) -> None:
    """Print the tables and the notes of `evaluation` to standard output."""
    console = Console(markup=False, highlight=False, emoji=False)
    for table in _build_tables(evaluation):
        console.print(table, "")
    for note in [_LEGEND, *evaluation.notes]:
        console.print(escape_control_characters(note), soft_wrap=True)


def _build_tables(evaluation: Evaluation) -> list[Table]:
    scores_by_target: dict[DecodingTarget, CohortScores] = {
        target: getattr(evaluation, target) for target in EVALUATED_TARGETS if getattr(evaluation, target)
    }
    title_prefix = "SIMULATED data: the" if evaluation.simulated else "The"
    title = f"{title_prefix} {evaluation.model} model, {_VALIDATION_SCHEME_TITLES[evaluation.protocol]}"
    tables = [
        _build_participant_table(scores_by_target),
        _build_reliability_table(evaluation.combined),
        _build_scores_table(title, scores_by_target),
    ]
    differences = {target: scores.versus_paper for target, scores in scores_by_target.items() if scores.versus_paper}
    if differences:
        tables.append(_build_differences_table("Less the paper's model, with paired 95% intervals", differences))
    offline = evaluation.offline
    if offline:
        difference_title = "Live less offline"
        if offline.feature_correlation is not None:
            difference_title += f" (features correlate at {offline.feature_correlation:.3f})"
        tables.append(_build_scores_table("With the offline pipeline's features", offline.scores))
        tables.append(_build_differences_table(difference_title, offline.live_less_offline))
    return tables


def _build_participant_table(scores_by_target: dict[DecodingTarget, CohortScores]) -> Table:
    """Build a table with a row for each participant and a column for each target."""
    table = _build_table("Each participant: accuracy / AUC", "Participant", *map(_format_target, scores_by_target))
    for participant_id in scores_by_target["combined"].participants:
        cells = [escape_control_characters(participant_id)]
        for cohort_scores in scores_by_target.values():
            scores = cohort_scores.participants.get(participant_id)
            cells.append(f"{scores.accuracy:.3f} / {scores.auc:.3f}" if scores else "-")
        table.add_row(*cells)
    return table


def _build_reliability_table(combined_scores: CohortScores) -> Table:
    table = _build_table("Reliability, combined", "Predicted", "Observed", "Predictions")
    for reliability_bin in combined_scores.reliability:
        table.add_row(f"{reliability_bin.predicted:.2f}", f"{reliability_bin.observed:.2f}", str(reliability_bin.count))
    return table


def _build_table(title: str, *columns: str) -> Table:
    """Build an empty table in the common style, at least as wide as its title."""
    return Table(
        *columns,
        title=title,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 1, 0, 0),
        min_width=len(title),
    )


def _format_target(target: DecodingTarget) -> str:
    return target.replace("_", " ").capitalize()


def _format_with_error(value: float, standard_error: float | None) -> str:
    return f"{value:.3f}" if standard_error is None else f"{value:.3f} ±{standard_error:.3f}"


def _build_scores_table(title: str, scores_by_target: dict[DecodingTarget, CohortScores]) -> Table:
    """Build a table with the cohort's scores for each target in a row."""
    table = _build_table(title, "", "n", "Accuracy", "Chance", "p", "AUC", "Brier", "ECE")
    for target, scores in scores_by_target.items():
        chance_text = "{:.2f}-{:.2f}".format(*scores.chance_interval) if scores.chance_interval else "0.50"
        p_value_text = "-" if scores.p_value is None else f"{scores.p_value:.3f}"
        table.add_row(
            _format_target(target),
            str(len(scores.participants)),
            _format_with_error(scores.accuracy, scores.accuracy_se),
            chance_text,
            p_value_text,
            _format_with_error(scores.auc, scores.auc_se),
            f"{scores.brier:.3f}",
            f"{scores.ece:.3f}",
        )
    return table


def format_signed_mean(mean: MeanEstimate) -> str:
    """Format `mean` with its sign and its confidence interval, if it has one: "+0.020 (-0.010 to +0.050)"."""
    if not mean.interval:
        return f"{mean.value:+.3f}"
    lower_bound, upper_bound = mean.interval
    return f"{mean.value:+.3f} ({lower_bound:+.3f} to {upper_bound:+.3f})"


def _build_differences_table(title: str, differences_by_target: dict[DecodingTarget, ScoreDifference]) -> Table:
    table = _build_table(title, "", "Accuracy", "AUC")
    for target, difference in differences_by_target.items():
        table.add_row(
            _format_target(target), format_signed_mean(difference.accuracy), format_signed_mean(difference.auc)
        )
    return table

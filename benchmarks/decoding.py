"""Measure both models' scores on the real Brite-24 features of data/nemo, and their speed against scikit-learn."""

import joblib
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from affectloop.console.cli.evaluation_tables import format_signed_mean
from affectloop.core.config.settings import DecoderSettings, TrialSettings
from affectloop.core.events import Epoch, Session
from affectloop.core.session.feature_table import CONDITIONS, read_feature_table
from affectloop.decoder.evaluation.cohort_scores import EVALUATED_TARGETS, compute_score_difference
from affectloop.decoder.initial_model import load_initial_model
from affectloop.decoder.online_decoder import OnlineDecoder
from affectloop.decoder.priors.group_prior import CONDITION_SIGNS
from benchmarks.harness import print_header, print_row, print_targets, time_call
from tests.support.cohort_evaluation import score_cohort, shuffle_labels
from tests.support.paths import DATA_DIRECTORY

PERMUTATION_COUNT = 1000
BASELINE_PERMUTATION_COUNT = 4  # each permutation takes equally long, and all 1,000 would take most of an hour
MODELS = ("paper", "adaptive")
TRAINING_TRIAL_COUNT = 36  # nine of ten folds of a participant's 40 trials


def format_accuracy_and_auc(scores):
    return f"{scores.accuracy:.3f} / {scores.auc:.3f}"


def compare_models(cohort):
    """Print both models' scores by protocol and subset, and return the rows for `print_targets`."""
    print("| Protocol | Subset | Paper | Adaptive | Gain in accuracy | Gain in AUC | ECE |")
    print("|---|---|---|---|---|---|---|")
    late_trial_cohort = [participant.select_trials(slice(20, None)) for participant in cohort]
    cases = (
        ("10-fold", cohort, "kfold"),
        ("10-fold, trials 21-40", late_trial_cohort, "kfold"),
        ("Time order", cohort, "time"),
        ("No labels", cohort, "lopo"),
    )
    scores_by_case = {}
    for name, participants, protocol in cases:
        paper_scores = score_cohort(participants, protocol=protocol, model="paper")
        adaptive_scores = score_cohort(participants, protocol=protocol)
        for target, scores in adaptive_scores.items():
            print_row(
                name,
                target,
                format_accuracy_and_auc(paper_scores[target]),
                format_accuracy_and_auc(scores),
                format_signed_mean(scores.versus_paper.accuracy),
                format_signed_mean(scores.versus_paper.auc),
                f"{scores.ece:.3f}",
            )
            scores_by_case[name, target] = scores
    return build_score_targets(scores_by_case)


def build_score_targets(scores_by_case):
    combined = scores_by_case["10-fold", "combined"]
    high_arousal = scores_by_case["10-fold", "high_arousal"]
    worst_ece = max(scores.ece for scores in scores_by_case.values())
    accuracy_gain = combined.versus_paper.accuracy.value
    auc_gain = combined.versus_paper.auc.value
    gain_text = f"{accuracy_gain:+.3f} accuracy, {auc_gain:+.3f} AUC"
    ece_text = f"{combined.ece:.3f} on combined, {worst_ece:.3f} at worst"
    return [
        ("Adaptive beats the paper's model by 0.03 on combined", gain_text, min(accuracy_gain, auc_gain) >= 0.03),
        ("The aim of 0.65 accuracy on combined", f"{combined.accuracy:.3f}", combined.accuracy >= 0.65),
        ("The aim of 0.72 on high arousal", f"{high_arousal.accuracy:.3f}", high_arousal.accuracy >= 0.72),
        ("ECE of at most 0.05 in every row", ece_text, worst_ece <= 0.05),
    ]


def print_learning_curve(cohort):
    """Print both models' scores by the number of labelled training trials."""
    print_header("Labelled trials (combined)", "Paper", "Adaptive")
    scores_by_case = {}
    for label_fraction in (0.1, 0.25, 0.5, 0.75, 1.0):
        cells = []
        for model in MODELS:
            scores = score_cohort(cohort, label_share=label_fraction, model=model)["combined"]
            scores_by_case[model, label_fraction] = scores
            cells.append(format_accuracy_and_auc(scores))
        trials_per_label = round(TRAINING_TRIAL_COUNT * label_fraction / 2)
        print_row(2 * trials_per_label, *cells)
    difference = compute_score_difference(scores_by_case["adaptive", 0.5], scores_by_case["paper", 1.0])
    accuracy_text = format_signed_mean(difference.accuracy)
    auc_text = format_signed_mean(difference.auc)
    print(f"\nAdaptive with half, less paper with all: accuracy {accuracy_text}, AUC {auc_text}")


def print_chance_scores(cohort):
    """Print both models' mean scores with shuffled labels, by protocol."""
    print_header("Shuffled labels (combined, mean of 10)", "Paper", "Adaptive")
    shuffled_cohorts = [shuffle_labels(cohort, seed) for seed in range(10)]
    for protocol in ("kfold", "time", "lopo"):
        cells = []
        for model in MODELS:
            shuffled_scores = [
                score_cohort(shuffled_cohort, protocol=protocol, model=model, shuffles=1)["combined"]
                for shuffled_cohort in shuffled_cohorts
            ]
            mean_accuracy = np.mean([scores.accuracy for scores in shuffled_scores])
            mean_auc = np.mean([scores.auc for scores in shuffled_scores])
            cells.append(f"{mean_accuracy:.3f} / {mean_auc:.3f}")
        print_row(protocol, *cells)


def measure_update_ms(cohort, model):
    """Return the median time to predict and to refit valence and arousal, around trial 40 and around trial 400."""
    channels = cohort[0].channels
    initial_model = load_initial_model(DecoderSettings(), channels, None)
    decoder = OnlineDecoder(model, initial_model, lambda outcome: None)
    decoder.handle_event(Session(state="started", channels=list(channels)))
    trials = []
    for participant in cohort:
        trials += zip(participant.features, participant.condition_indices, strict=True)
    durations_ms = []
    for trial_number, (features, condition_index) in enumerate(trials[:405]):
        labels = CONDITIONS[condition_index]._asdict()
        epoch = Epoch(trial=trial_number, onset_s=0.0, features=features.tolist(), **labels)
        elapsed_s, _ = time_call(decoder.handle_event, epoch)
        durations_ms.append(1000 * elapsed_s)
    return np.median(durations_ms[35:45]), np.median(durations_ms[395:])


def run_sklearn_permutation(cohort, seed):
    """Cross-validate the paper's model with scikit-learn, on one permutation of the labels."""
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(alpha=1 / 0.4, class_weight="balanced"))
    for participant in shuffle_labels(cohort, seed):
        for target in EVALUATED_TARGETS:
            signs = CONDITION_SIGNS[target][participant.condition_indices]
            is_included = signs != 0
            fold_count = min(10, (signs > 0).sum(), (signs < 0).sum())
            folds = StratifiedKFold(fold_count)
            features = participant.features[is_included]
            cross_val_score(pipeline, features, signs[is_included], cv=folds, scoring="balanced_accuracy")


def estimate_baseline_s(cohort):
    """Return scikit-learn's time for `PERMUTATION_COUNT` permutations on all cores, extrapolated from a few."""

    def run_permutations(permutation_count):
        jobs = [joblib.delayed(run_sklearn_permutation)(cohort, seed) for seed in range(permutation_count)]
        joblib.Parallel(-1)(jobs)

    run_permutations(joblib.cpu_count())  # starts the workers
    elapsed_s, _ = time_call(run_permutations, BASELINE_PERMUTATION_COUNT)
    return elapsed_s * PERMUTATION_COUNT / BASELINE_PERMUTATION_COUNT


def measure_model_speed(cohort, model, baseline_s):
    """Print the times of `model`, and return its rows for `print_targets`."""
    elapsed_s, _ = time_call(score_cohort, cohort, model=model, permutations=PERMUTATION_COUNT)
    speedup = baseline_s / elapsed_s
    with threadpool_limits(1):
        early_update_ms, late_update_ms = measure_update_ms(cohort, model)
    print_row(model, f"{early_update_ms:.1f} ms", f"{late_update_ms:.1f} ms", f"{elapsed_s:.1f} s", f"{speedup:.0f}")
    return [
        ("A model update in under 5 ms at trial 40", f"{early_update_ms:.1f} ms", early_update_ms < 5),
        ("A model update in under 5 ms at trial 400", f"{late_update_ms:.1f} ms", late_update_ms < 5),
        ("Table 1 ten times as fast as cross_val_score", f"{speedup:.0f}", speedup >= 10),
    ]


def measure_speed(cohort):
    """Print the times of scikit-learn and of both models, and return the adaptive model's rows for `print_targets`."""
    baseline_s = estimate_baseline_s(cohort)
    print_header("Model", "Update at trial 40", "At trial 400", "Table 1, 1,000 permutations", "Times faster")
    print(f"| cross_val_score | | | {baseline_s:.0f} s (from {BASELINE_PERMUTATION_COUNT} permutations) | |")
    measure_model_speed(cohort, "paper", baseline_s)
    return measure_model_speed(cohort, "adaptive", baseline_s)


def main():
    cohort = read_feature_table(DATA_DIRECTORY / "nemo" / "features.csv", TrialSettings())
    score_targets = compare_models(cohort)
    print_learning_curve(cohort)
    print_chance_scores(cohort)
    speed_targets = measure_speed(cohort)
    print_targets(*score_targets, *speed_targets)


if __name__ == "__main__":
    main()

"""The retrieval experiment of Ruotsalo et al. (2023) on 60 OASIS images, with semi-synthetic brain evidence.

The decoder's predictions are real, from the NEMO data set. An assignment gives each prediction to a random OASIS image
of its trial's class, and the scores are averaged over assignments. `--tune` compares the fusion's parameters instead.
"""

import contextlib
import functools
import itertools
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from affectloop.core.config.settings import RetrievalSettings, TrialSettings
from affectloop.core.errors import QueryError
from affectloop.core.events import Session, Valence
from affectloop.core.images.norms import normalize_image_name, read_norms
from affectloop.core.session.feature_table import read_feature_table
from affectloop.decoder.evaluation.config import EvaluationConfig
from affectloop.decoder.evaluation.subset_evaluator import SubsetEvaluator
from affectloop.decoder.priors.group_prior import AdaptiveHyperparameters
from affectloop.retrieval.library.valence_regression import fit_valence_regression
from affectloop.retrieval.measures import RANK_CUTOFFS, Retrieved, agreement, retrieved
from affectloop.retrieval.models.sbert import SentenceEncoder
from affectloop.retrieval.participants.store import ParticipantStore
from affectloop.retrieval.query import Query
from affectloop.retrieval.search.searcher import Searcher
from affectloop.retrieval.session_ingest import EventIngester
from affectloop.retrieval.valence.posterior import ValencePosteriorModel
from benchmarks.harness import print_targets
from tests.support.image_libraries import build_synthetic_library, open_oasis_library
from tests.support.paths import DATA_DIRECTORY

ASSIGNMENT_COUNT = 20
IMAGES_PER_CLASS = 30
RANKING_LENGTH = 20
CLASS_THRESHOLD = 1 / 3 + 1e-9  # on OASIS's scale of 1 to 7, the classes are below 3 and above 5
TUNING_VALENCE_WEIGHTS = (0.1, 0.25, 0.5, 0.75, 1.0)
TUNING_CORRELATIONS = (0, 0.5, 1)


class AblationMeans(NamedTuple):
    """The mean F at 20 without brain evidence, with that of one participant, and with that of all."""

    content_only: float
    single_participant: float
    pooled: float


@functools.cache
def compute_predictions(model):
    """Return the classes of each NEMO participant's high-arousal trials, and out-of-fold log odds for five shuffles."""
    cohort = read_feature_table(DATA_DIRECTORY / "nemo" / "features.csv", TrialSettings())
    config = EvaluationConfig(model, permutations=0)
    evaluator = SubsetEvaluator(cohort, [], AdaptiveHyperparameters(), "high_arousal", config)
    return list(evaluator.predict(range(len(cohort))))


class OasisExperiment:
    """OASIS, split into the 60 test images and the images of all other themes, which alone train and tune.

    The test images are the 30 most arousing of each class. Libraries are written under `directory`.
    """

    def __init__(self, directory):
        self.directory = Path(directory)
        self.source_library = open_oasis_library()
        self._library_counter = itertools.count()
        self.entries = self.source_library.read_entries(range(self.source_library.image_count))
        norms = read_norms(DATA_DIRECTORY / "oasis" / "OASIS.csv")
        image_norms = [norms[normalize_image_name(entry.name)] for entry in self.entries]
        self.valence = np.array([norm.valence for norm in image_norms])
        self.arousal = np.array([norm.arousal for norm in image_norms])
        self.themes = np.array([norm.description.lower() for norm in image_norms])
        self.class_masks = (self.valence < -CLASS_THRESHOLD, self.valence > CLASS_THRESHOLD)
        rows_by_arousal = np.argsort(-self.arousal)
        rows_by_class = [rows_by_arousal[class_mask[rows_by_arousal]] for class_mask in self.class_masks]
        self.test_rows = np.concatenate([class_rows[:IMAGES_PER_CLASS] for class_rows in rows_by_class])
        self.training_mask = ~np.isin(self.themes, self.themes[self.test_rows])
        self._embed_captions = SentenceEncoder(RetrievalSettings()).embed_texts

    def get_features(self, uses_saliency):
        """Return the mean-pooled and the saliency-weighted features. Without saliency, both are the mean-pooled."""
        mean_pooled_features = self.source_library.mean_pooled_features.vectors
        if not uses_saliency:
            return mean_pooled_features, mean_pooled_features
        return mean_pooled_features, self.source_library.saliency_weighted_features.vectors

    @functools.cache  # noqa: B019
    def fit_valence_model(self, uses_saliency):
        """Return the valence model, and each image's estimate by a model that was fitted without its theme."""
        mean_pooled_features, saliency_weighted_features = self.get_features(uses_saliency)
        training_mask = self.training_mask
        model, held_out_estimates = fit_valence_regression(
            mean_pooled_features[training_mask],
            saliency_weighted_features[training_mask],
            self.valence[training_mask],
            self.themes[training_mask].tolist(),
        )
        estimates = model.estimate_valence(mean_pooled_features, saliency_weighted_features)
        estimates[training_mask] = held_out_estimates
        return model, estimates

    def build_library(self, rows, uses_norms=False, uses_saliency=True, uses_content=True):
        """Build a library of the OASIS images in `rows`. Without `uses_content`, every estimated valence is 0."""
        model, estimates = self.fit_valence_model(uses_saliency)
        if not uses_content:
            # The error of a constant estimate is the spread of the other themes' valence.
            model = model._replace(error_sd=float(self.valence[self.training_mask].std()))
            estimates = np.zeros_like(estimates)
        mean_pooled_features, weighted_features = self.get_features(uses_saliency)
        images = []
        norms_by_name = {}
        for row in np.random.default_rng(0).permutation(rows):  # shuffled, because ties are ranked by row
            entry = self.entries[row]
            images.append(
                (entry.name, mean_pooled_features[row], weighted_features[row], entry.caption, estimates[row])
            )
            if uses_norms:
                norms_by_name[entry.name] = (self.valence[row], self.arousal[row])
        library_directory = self.directory / str(next(self._library_counter))
        return build_synthetic_library(library_directory, images, self._embed_captions, norms_by_name, model)

    def get_classes(self, rows):
        """Return, by name, whether each image in `rows` is positive."""
        return {self.entries[row].name: bool(self.valence[row] > 0) for row in rows}


def build_assigned_searcher(library, classes, model, seed, chance=False, posterior_model=None):
    """Build a searcher in which each prediction of the decoder `model` is on a random image of its trial's class.

    With `chance`, each participant's predictions are shuffled over their trials.
    """
    rng = np.random.default_rng(seed)
    searcher = Searcher(library, ParticipantStore(), posterior_model=posterior_model)
    ingester = EventIngester(lambda: searcher)
    negative_names = [name for name, is_positive in classes.items() if not is_positive]
    positive_names = [name for name, is_positive in classes.items() if is_positive]
    for participant in compute_predictions(model):
        participant_id = participant.participant_id
        ingester.handle_event(Session(state="started", session=participant_id, participant=participant_id))
        unassigned_names = {
            "negative": rng.permutation(negative_names).tolist(),
            "positive": rng.permutation(positive_names).tolist(),
        }
        log_odds = participant.log_odds[seed % len(participant.log_odds)]
        if chance:
            log_odds = rng.permutation(log_odds)
        trials = zip(participant.is_positive.tolist(), expit(log_odds), strict=True)
        for trial, (is_positive, p_positive) in enumerate(trials):
            label = "positive" if is_positive else "negative"
            image = unassigned_names[label].pop()
            outcome = Valence(trial=trial, onset_s=0, image=image, label=label, p_positive=p_positive, model=model)
            ingester.handle_event(outcome)
    return searcher


def search_image_names(searcher, query, image_name):
    """Return the results of `query` for one image, or none if `query` is None or its ranker lacks data."""
    if query is None:
        return []
    try:
        results = searcher.search(replace(query, image=image_name)).results
    except QueryError:
        return []
    return [result.image for result in results]


def compute_rankings(searcher, classes, query, rng):
    """Return the top 20 for each image as the query. Images that the ranker does not list follow in random order."""
    rankings = {}
    for name in classes:
        ranked_names = search_image_names(searcher, query, name)
        if len(ranked_names) < RANKING_LENGTH:
            listed_names = {name, *ranked_names}
            shuffled_names = rng.permutation(list(classes))
            ranked_names += [other_name for other_name in shuffled_names if other_name not in listed_names]
        rankings[name] = ranked_names[:RANKING_LENGTH]
    return rankings


def score_rankings(rankings, classes):
    """Return the mean precision, recall and F at each of `RANK_CUTOFFS`, shape (cutoff, 3).

    The matches of a query image are the other images of its class.
    """
    scores = []
    for name, is_positive in classes.items():
        matches = {other_name for other_name in classes if classes[other_name] == is_positive} - {name}
        scores.append([retrieved(rankings[name], matches, cutoff) for cutoff in RANK_CUTOFFS])
    return np.mean(scores, axis=0)


def build_query(**options):
    """Build a query whose `image` is a placeholder, which `search_image_names` replaces."""
    return Query(image="", k=RANKING_LENGTH, **options)


def build_scoped_queries(query, evidence_scope, model):
    """Return `query` once for each participant if `evidence_scope` is "one", and otherwise once."""
    if evidence_scope == "one":
        return [replace(query, participant=participant.participant_id) for participant in compute_predictions(model)]
    if evidence_scope == "pooled":
        return [replace(query, pooled=True)]
    return [query]


def iterate_rankings(
    library,
    classes,
    query,
    evidence_scope,
    model="adaptive",
    chance=False,
    posterior_model=None,
    assignment_count=ASSIGNMENT_COUNT,
):
    """Yield, for each assignment, the list of `compute_rankings` for each of `build_scoped_queries`.

    `evidence_scope` is "one" participant, all of them "pooled", or None. A `query` of None ranks at random.
    """
    if query and not evidence_scope:
        assignment_count = 1  # the rankings do not depend on the assignment
    rng = np.random.default_rng(0)
    queries = build_scoped_queries(query, evidence_scope, model)
    for seed in range(assignment_count):
        if evidence_scope:
            searcher = build_assigned_searcher(library, classes, model, seed, chance, posterior_model)
        else:
            searcher = Searcher(library, ParticipantStore(), posterior_model=posterior_model)
        with contextlib.closing(searcher.participant_store):
            yield [compute_rankings(searcher, classes, scoped_query, rng) for scoped_query in queries]


def compute_f_at_20(library, classes, query, evidence_scope, **options):
    """Return the mean F at 20 of each assignment. `options` are those of `iterate_rankings`."""
    assignment_means = []
    for assignment_rankings in iterate_rankings(library, classes, query, evidence_scope, **options):
        f_scores = []
        for rankings in assignment_rankings:
            scores_at_20 = score_rankings(rankings, classes)[RANK_CUTOFFS.index(20)]
            f_scores.append(Retrieved(*scores_at_20).f)
        assignment_means.append(np.mean(f_scores))
    return np.array(assignment_means)


def print_markdown_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_markdown_header(*titles):
    print_markdown_row(*titles)
    print("|---" * len(titles) + "|")


def format_scores(scores):
    return " / ".join(f"{score:.2f}" for score in scores)


def format_mean_and_error(values):
    standard_error = values.std(ddof=1) / np.sqrt(len(values))
    return f"{values.mean():.3f} ±{standard_error:.3f}"


def list_ranker_conditions(library, library_with_norms):
    """Return the title, the library, the query and the evidence scope of each row of the paper's table."""
    conditions = [
        ("Random", library, None, None),
        ("IAPS (the norms)", library_with_norms, build_query(rankers=("iaps",)), None),
    ]
    for ranker in ("IMAGE", "SALIENCY", "TEXT"):
        conditions.append((ranker, library, build_query(rankers=(ranker,)), None))
    for ranker in ("fNIRS", "fNIRS+IMAGE", "fNIRS+SALIENCY", "fNIRS+TEXT"):
        for evidence_scope in ("one", "pooled"):
            conditions.append((f"{ranker}, {evidence_scope}", library, build_query(rankers=(ranker,)), evidence_scope))
    for evidence_scope in (None, "one", "pooled"):
        conditions.append((f"Fusion, {evidence_scope or 'content alone'}", library, build_query(), evidence_scope))
    return conditions


def compute_mean_agreement(all_rankings, reference_rankings):
    """Return the mean overlap, RBO and IoU at 10 between each of `all_rankings` and `reference_rankings`."""
    scores = []
    for rankings in all_rankings:
        for image_name, reference_ranking in reference_rankings.items():
            scores.append(agreement(rankings[image_name], reference_ranking, 10))
    return np.mean(scores, axis=0)


def print_paper_table(experiment):
    """Print the paper's measures for each of its rankers and for the fusion."""
    classes = experiment.get_classes(experiment.test_rows)
    library = experiment.build_library(experiment.test_rows)
    library_with_norms = experiment.build_library(experiment.test_rows, uses_norms=True)
    [[reference_rankings]] = iterate_rankings(library_with_norms, classes, build_query(rankers=("iaps",)), None)
    cutoff_titles = [f"P / R / F at {cutoff}" for cutoff in RANK_CUTOFFS]
    print_markdown_header("Ranker", *cutoff_titles, "Overlap / RBO / IoU with IAPS at 10")
    for title, ranker_library, query, evidence_scope in list_ranker_conditions(library, library_with_norms):
        is_slow = evidence_scope == "one" and len(query.rankers) > 1
        assignment_count = 4 if is_slow else ASSIGNMENT_COUNT
        assignments = iterate_rankings(
            ranker_library, classes, query, evidence_scope, assignment_count=assignment_count
        )
        all_rankings = list(itertools.chain.from_iterable(assignments))
        scores_by_cutoff = np.mean([score_rankings(rankings, classes) for rankings in all_rankings], axis=0)
        agreement_scores = compute_mean_agreement(all_rankings[:100], reference_rankings)
        print_markdown_row(title, *map(format_scores, scores_by_cutoff), format_scores(agreement_scores))


def print_ablation(experiment):
    """Print the fusion's F at 20 with each of its components removed or replaced, and check the targets."""
    rows = experiment.test_rows
    classes = experiment.get_classes(rows)
    full_library = experiment.build_library(rows)
    uncorrelated_model = ValencePosteriorModel(full_library, correlation=0.0)
    variants = {
        "All": (full_library, build_query(), {}),
        "The paper's decoder in place of ours": (full_library, build_query(), {"model": "paper"}),
        "A decoder at chance": (full_library, build_query(), {"chance": True}),
        "Without saliency": (experiment.build_library(rows, uses_saliency=False), build_query(), {}),
        "Without the estimate from content": (experiment.build_library(rows, uses_content=False), build_query(), {}),
        "Without spreading to look-alikes": (full_library, build_query(), {"posterior_model": uncorrelated_model}),
        "Without visual similarity": (full_library, build_query(feeling=1.0), {}),
    }
    print()
    print_markdown_header("F at 20", "No brain", "One participant", "Pooled")
    means = {}
    for name, (library, query, options) in variants.items():
        assignment_count = ASSIGNMENT_COUNT if name == "All" else 8
        content_only_f = compute_f_at_20(library, classes, query, None, **options)
        single_f = compute_f_at_20(library, classes, query, "one", assignment_count=assignment_count, **options)
        pooled_f = compute_f_at_20(library, classes, query, "pooled", assignment_count=5 * ASSIGNMENT_COUNT, **options)
        print_markdown_row(
            name, f"{content_only_f.mean():.3f}", format_mean_and_error(single_f), format_mean_and_error(pooled_f)
        )
        means[name] = AblationMeans(content_only_f.mean(), single_f.mean(), pooled_f.mean())
    print_retrieval_targets(means["All"], means["A decoder at chance"])


def print_retrieval_targets(means, chance_means):
    pooled_gain = means.pooled - means.content_only
    single_participant_gain = means.single_participant - means.content_only
    chance_gain = min(chance_means.single_participant, chance_means.pooled) - means.content_only
    print_targets(
        ("Retrieval: pooled F at 20 of 0.70", f"{means.pooled:.3f}", means.pooled >= 0.7),
        ("Pooled 0.04 above content alone", f"{pooled_gain:+.3f}", pooled_gain >= 0.04),
        ("One participant above content alone", f"{single_participant_gain:+.4f}", single_participant_gain > 0),
        ("A decoder at chance costs nothing, to two places", f"{chance_gain:+.4f}", chance_gain > -0.005),
    )


def generate_tuning_sets(experiment, set_count):
    """Yield the library and the classes of random sets that are as large as the test set, from the other themes."""
    rng = np.random.default_rng(1)
    for _ in range(set_count):
        rows = []
        for class_mask in experiment.class_masks:
            candidate_rows = np.flatnonzero(class_mask & experiment.training_mask)
            rows.extend(rng.choice(candidate_rows, IMAGES_PER_CLASS, replace=False))
        yield experiment.build_library(rows), experiment.get_classes(rows)


def score_parameters(tuning_sets, valence_weight, correlation):
    """Return the mean pooled F at 20 over `tuning_sets`."""
    query = build_query(feeling=valence_weight)
    f_scores = []
    for library, classes in tuning_sets:
        model = ValencePosteriorModel(library, correlation)
        f_scores.append(compute_f_at_20(library, classes, query, "pooled", posterior_model=model, assignment_count=3))
    return np.mean(f_scores)


def print_tuning(experiment):
    """Print the pooled F at 20 for a grid of the fusion's weight and the posterior's correlation."""
    tuning_sets = list(generate_tuning_sets(experiment, 12))
    titles = [f"Correlation {correlation}" for correlation in TUNING_CORRELATIONS]
    print_markdown_row("Pooled F at 20, on other themes", *titles)
    for valence_weight in TUNING_VALENCE_WEIGHTS:
        scores = [score_parameters(tuning_sets, valence_weight, correlation) for correlation in TUNING_CORRELATIONS]
        print_markdown_row(f"Feeling {valence_weight}", *(f"{score:.3f}" for score in scores))


def main(benchmarks=(print_paper_table, print_ablation)):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        experiment = OasisExperiment(directory)
        for print_part in benchmarks:
            print_part(experiment)


if __name__ == "__main__":
    if "--tune" in sys.argv:
        main([print_tuning])
    else:
        main()

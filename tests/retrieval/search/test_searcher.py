import contextlib
import itertools

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics.pairwise import additive_chi2_kernel

from affectloop.core.errors import NotFoundError, QueryError
from affectloop.core.events import Reliability
from affectloop.retrieval.library import vector_index
from affectloop.retrieval.measures import agreement, retrieved
from affectloop.retrieval.participants.likelihood_ratios import compute_log_likelihood_ratios
from affectloop.retrieval.participants.store import DecodedTrial, ParticipantStore
from affectloop.retrieval.query import MAX_UPLOAD_BYTES, Query
from affectloop.retrieval.search.searcher import Searcher
from affectloop.retrieval.session_ingest import EventIngester
from affectloop.retrieval.valence.posterior import apply_likelihood_ratio
from tests.support.synthetic_images import build_feature_library, make_clustered_features, make_decoded_session

FEATURES = make_clustered_features(6, 5)
NORMS = {"0-0.jpg": (0.75, 0.5), "1-0.jpg": (0.5, 0.5), "2-0.jpg": (0.75, -0.5), "3-0.jpg": (-0.75, 0.0)}


@pytest.fixture
def make_searcher(tmp_path):
    """A function that builds a searcher on a new library, and stores the events of the given sessions."""
    library_numbers = itertools.count()
    with contextlib.ExitStack() as cleanup:

        def build_searcher(*sessions, features=FEATURES, **library_options):
            library_directory = tmp_path / str(next(library_numbers))
            library = build_feature_library(library_directory, features, **library_options)
            cleanup.callback(library.close)
            participant_store = ParticipantStore()
            cleanup.callback(participant_store.close)
            searcher = Searcher(library, participant_store)
            ingester = EventIngester(lambda: searcher)
            for events in sessions:
                for event in events:
                    ingester.handle_event(event)
            return searcher

        yield build_searcher


def search_image_names(searcher, *arguments, **options):
    return [result.image for result in searcher.search(Query(*arguments, **options)).results]


def get_valences_by_name(searcher, **options):
    """Return the posterior mean valence of every image, for a query with `options`."""
    return {result.image: result.valence for result in searcher.search(Query(valence=0, k=999, **options)).results}


def test_image_ranker_score_equals_scikit_learn_chi_squared(make_searcher):
    histograms = np.array([features / features.sum() for features in FEATURES.values()])
    [negative_chi_squared] = additive_chi2_kernel(histograms[:1], histograms)
    expected = dict(zip(FEATURES, 1 + negative_chi_squared / 2, strict=True))
    del expected["0-0.jpg"]
    results = make_searcher().search(Query("0-0.jpg", rankers=("image",), k=99)).results
    assert {result.image: result.score for result in results} == pytest.approx(expected, abs=0.003)


def test_iaps_ranker_orders_by_distance_in_valence_and_arousal(make_searcher):
    ranked_names = search_image_names(make_searcher(norms=NORMS), "0-0.jpg", rankers=("iaps",))
    assert ranked_names == ["1-0.jpg", "2-0.jpg", "3-0.jpg"]


def test_iaps_ranker_without_norms_raises_error(make_searcher):
    searcher = make_searcher()
    with pytest.raises(QueryError, match="iaps ranker needs norms"):
        search_image_names(searcher, "0-0.jpg", rankers=("iaps",))


def test_fnirs_ranker_score_follows_published_equation(make_searcher):
    session = make_decoded_session("P", [("4-0.jpg", 0.9), ("4-1.jpg", 0.6), ("4-2.jpg", 0.2)])
    searcher = make_searcher(session, norms=NORMS)
    results = searcher.search(Query("4-0.jpg", participant="P", rankers=("fnirs",))).results
    # On the scale of 1 to 9, the norms range from 2 to 8. The classes' mean arousals differ by 0.5 / 3.
    distances = [(8 * 0.9 - 8 * 0.6) / 4, np.hypot((8 * 0.9 - 2 / 0.8) / 4, 0.5 / 3)]
    assert [result.score for result in results] == pytest.approx(1 - np.array(distances) / np.sqrt(8), abs=1e-5)


def test_reciprocal_rank_fusion_components_follow_ranks(make_searcher):
    searcher = make_searcher(norms=NORMS)
    scores_by_ranker = {}
    for ranker in ("iaps", "saliency", "text"):
        ranked_names = search_image_names(searcher, "0-0.jpg", rankers=(ranker,), k=99)
        scores_by_ranker[ranker] = {name: 1 / (60 + rank) for rank, name in enumerate(ranked_names, 1)}
    results = searcher.search(Query("0-0.jpg", rankers=("IAPS+saliency", "text"), k=99)).results
    assert len(results) == len(FEATURES) - 1
    for result in results:
        expected = {ranker: scores.get(result.image, 0) for ranker, scores in scores_by_ranker.items()}
        assert result.shares == pytest.approx(expected, abs=1e-6)


def test_ranking_measures_equal_worked_examples():
    assert retrieved("abcd", {"a", "c", "x", "y", "z", "w"}, 4) == pytest.approx((1 / 2, 1 / 3, 0.4))
    assert agreement("abc", "abc", 3) == pytest.approx((1, 1, 1))
    assert agreement("abc", "xyz", 3) == (0, 0, 0)
    assert agreement("abc", "bad", 3, 0.5) == pytest.approx((2 / 3, 0.5 * (0.5 + 0.25 * 2 / 3) + 0.125 * 2 / 3, 0.5))


def test_fusion_weights_similarity_against_valence_and_components_sum_to_score(make_searcher):
    estimates = {"0-0.jpg": -0.6, "5-1.jpg": -0.7, **dict.fromkeys(["0-1.jpg", "0-2.jpg", "0-3.jpg", "0-4.jpg"], 0.6)}
    searcher = make_searcher(make_decoded_session("P", [("5-1.jpg", 0.2)]), estimates=estimates)
    assert search_image_names(searcher, "0-0.jpg", feeling=0)[0].startswith("0-")
    assert search_image_names(searcher, "0-0.jpg", feeling=1)[0] == "5-1.jpg"
    results = {result.image: result for result in searcher.search(Query("0-0.jpg", participant="P", k=99)).results}
    assert all(sum(result.shares.values()) == pytest.approx(result.score, abs=1e-5) for result in results.values())
    assert results["5-1.jpg"].shares["brain"] > 0


def test_posterior_equals_numerical_bayes_update():
    grid = np.linspace(-4, 4, 80000)
    posterior = stats.norm.pdf(grid, 0.3, 0.5) * np.exp(-1.2 * (grid > 0))
    posterior /= posterior.sum()
    mean = posterior @ grid
    sd = np.sqrt(posterior @ (grid - mean) ** 2)
    p_negative = posterior @ (grid < -0.25)
    p_positive = posterior @ (grid > 0.25)
    actual = apply_likelihood_ratio(np.array(0.3), np.array(0.5), -1.2)
    assert actual == pytest.approx((mean, sd, p_negative, p_positive), abs=1e-4)


def test_trial_shifts_its_image_more_than_neighbours_and_no_other_image(make_searcher):
    searcher = make_searcher(make_decoded_session("P", [("2-0.jpg", 0.75)]))
    valences = get_valences_by_name(searcher, participant="P")
    assert valences["2-0.jpg"] > valences["2-1.jpg"] > 0.05
    assert abs(valences["3-1.jpg"]) < 0.02


def test_trial_weight_grows_with_accuracy_and_is_zero_at_chance(make_searcher):
    accuracies = {"high": 0.9, "low": 0.65, "chance": 0.5, "inverted": 0.2}
    sessions = [make_decoded_session(name, [("2-0.jpg", 0.75)], accuracy) for name, accuracy in accuracies.items()]
    searcher = make_searcher(*sessions)
    valences = {name: get_valences_by_name(searcher, participant=name)["2-0.jpg"] for name in accuracies}
    assert valences["high"] > valences["low"] > 0.05
    assert valences["chance"] == 0
    assert valences["inverted"] == 0


def test_pooling_group_at_chance_uses_only_significant_participants(make_searcher):
    accuracies = [0.4, 0.5, 0.6] * 7
    chance_sessions = [
        make_decoded_session(f"P{index}", [("2-0.jpg", 0.75)], accuracy) for index, accuracy in enumerate(accuracies)
    ]
    chance_valences = get_valences_by_name(make_searcher(*chance_sessions), pooled=True)
    assert chance_valences["2-0.jpg"] == 0

    accurate_session = make_decoded_session("accurate", [("3-0.jpg", 0.75)], 0.8)
    mixed_valences = get_valences_by_name(make_searcher(*chance_sessions, accurate_session), pooled=True)
    assert mixed_valences["3-0.jpg"] > 0.05


def test_trial_weight_without_labels_comes_from_reported_reliability(make_searcher):
    sessions = {
        name: make_decoded_session(name, [("2-0.jpg", 0.9)], calibration_trial_count=0) for name in ("known", "unknown")
    }
    _, outcome = sessions["known"]
    outcome.reliability = Reliability(trials=40, accuracy=0.8, low=0.65, high=0.9, above_chance=True)
    searcher = make_searcher(*sessions.values())
    assert get_valences_by_name(searcher, participant="known")["2-0.jpg"] > 0.1
    assert get_valences_by_name(searcher, participant="unknown")["2-0.jpg"] == 0


def test_likelihood_ratio_is_independent_of_own_label():
    rng = np.random.default_rng(0)
    trials = []
    for _ in range(10):
        trials.append(DecodedTrial(p_positive=rng.beta(2, 2), label="negative"))
        trials.append(DecodedTrial(p_positive=rng.beta(3, 2), label="positive"))
    relabelled_trials = [trials[0]._replace(label="positive"), *trials[1:]]
    original_ratio = compute_log_likelihood_ratios(trials)[0]
    relabelled_ratio = compute_log_likelihood_ratios(relabelled_trials)[0]
    assert original_ratio == pytest.approx(relabelled_ratio)
    assert original_ratio != 0


def test_other_participants_count_only_if_pooled_and_not_simulated(make_searcher):
    searcher = make_searcher(
        make_decoded_session("A", [("1-0.jpg", 0.8)]),
        make_decoded_session("B", [("2-0.jpg", 0.8)]),
        make_decoded_session("A", [("3-0.jpg", 0.8)], session="demo", simulated=True),
    )

    def find_shifted_images(**options):
        valences = get_valences_by_name(searcher, **options)
        return {name for name, valence in valences.items() if valence > 0.03 and "-0" in name}

    assert find_shifted_images() == set()
    assert find_shifted_images(participant="A") == {"1-0.jpg"}
    assert find_shifted_images(participant="a") == {"1-0.jpg"}
    assert find_shifted_images(participant="A", pooled=True) == {"1-0.jpg", "2-0.jpg"}
    assert find_shifted_images(pooled=True) == {"1-0.jpg", "2-0.jpg"}
    with pytest.raises(NotFoundError, match='"nobody"'):
        find_shifted_images(participant="nobody")


def test_repeated_or_replayed_session_counts_once(make_searcher):
    session = make_decoded_session("P", [("2-0.jpg", 0.75)], session="live")
    replayed_session = make_decoded_session("P", [("2-0.jpg", 0.75)], session="replayed", origin="live")
    expected = get_valences_by_name(make_searcher(session), participant="P")
    actual = get_valences_by_name(make_searcher(session, session, replayed_session), participant="P")
    assert actual == expected


@pytest.mark.parametrize("max_fully_scored_rows", [10**6, 0])
def test_approximate_search_recalls_exact_results(make_searcher, monkeypatch, max_fully_scored_rows):
    monkeypatch.setattr(vector_index, "_MAX_FULLY_SCORED_ROWS", max_fully_scored_rows)
    features = make_clustered_features(50, 60)
    rng = np.random.default_rng(0)
    searcher = make_searcher(features=features, estimates={name: rng.normal(0, 0.3) for name in features})
    queries = [{"image": f"{index}-0.jpg", "k": 20, "feeling": index % 4 / 4} for index in range(12)]
    assert (searcher.library.directory / "attended.faiss").exists()
    approximate_results = [search_image_names(searcher, **query) for query in queries]
    monkeypatch.setattr(vector_index, "MAX_EXACT_SEARCH_ROWS", 10**6)
    exact_results = [search_image_names(searcher, **query) for query in queries]
    recalls = [
        len(set(approximate_names) & set(exact_names)) / 20
        for approximate_names, exact_names in zip(approximate_results, exact_results, strict=True)
    ]
    assert np.mean(recalls) >= 0.95


@pytest.mark.parametrize("k", [1, 7, 300, 5000, 6000])
def test_top_k_selection_equals_full_sort(k):
    rng = np.random.default_rng(k)
    scores = rng.random(50_000).astype(np.float32)
    allowed_rows = rng.random(50_000) < 0.11
    scores[::32] += 1  # the worst case: the sample that sets the threshold has the highest scores
    expected = np.sort(scores[allowed_rows])[-k:]
    top_rows = vector_index.select_top_k(scores, k, allowed_rows)
    np.testing.assert_array_equal(np.sort(scores[top_rows]), expected)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({}, "None of image, upload, text and valence is set"),
        ({"image": "a", "text": "b"}, "has image='a' and text='b'"),
        ({"image": "a", "upload": b"abc"}, r"has image='a' and upload \(3 bytes\)"),
        ({"text": " "}, "^text must .* ' ' has 0"),
        ({"text": "x" * 2001}, r"^text must .* 'x{60}\.\.\.' has 2,001"),
        ({"valence": float("nan")}, "^valence must .* is nan"),
        ({"valence": 7}, "^valence must .* is 7"),
        ({"image": "a", "feeling": 1.5}, r"^feeling must .* is 1\.5"),
        ({"image": "a", "k": 0}, "^k must .* is 0"),
        ({"image": "a", "rankers": ("colour",)}, "^rankers must .* is 'colour'"),
        ({"image": "a", "rankers": ("fusion", "text")}, r"^rankers is 'fusion\+text'"),
        ({"image": "a", "gaze": True}, "^gaze is true, and participant is not set"),
    ],
)
def test_invalid_query_error_names_field_and_value(fields, expected_message):
    with pytest.raises(QueryError, match=expected_message):
        Query(**fields)


def test_oversized_upload_error_names_field_and_size():
    with pytest.raises(QueryError, match=r"^upload must .* 50,000,001 bytes"):
        Query(upload=bytes(MAX_UPLOAD_BYTES + 1))

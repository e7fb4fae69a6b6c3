import contextlib
import itertools
import json
import shutil
import threading

import numpy as np
import pytest

from affectloop.acquisition.simulator.study import SimulatedStudy
from affectloop.console.demo.session import DemoOptions, plan_demo, prepare_demo_settings
from affectloop.console.demo.simulated_preferences import assign_image_clusters, simulate_true_valences
from affectloop.console.observer import SessionObserver
from affectloop.console.replay import replay
from affectloop.console.workflows.closed_loop_plan import open_library, plan_live_loop
from affectloop.core.config.settings import Settings
from affectloop.core.errors import AffectloopError
from affectloop.core.events import Order, Valence, Viewing
from affectloop.core.session.directory import read_session_info
from affectloop.retrieval.library.indexing import index_directory
from affectloop.retrieval.recommendation.recommender import Recommender
from affectloop.retrieval.session_ingest import EventIngester
from tests.support.cli_runner import find_worker_process, parse_json_lines, wait_for_output
from tests.support.closed_loop import recommend_from_norms, simulate_session
from tests.support.session_results import read_topic_events
from tests.support.synthetic_images import (
    build_feature_library,
    draw_disc_image,
    make_clustered_features,
    make_decoded_session,
)

# The arguments of a closed loop in which 5 of 12 images are chosen.
DEMO_ARGUMENTS = ["demo", "--headless", "--trials", 12, "--speed", "max", "--effect", 8]


@pytest.fixture(scope="module")
def settings():
    return prepare_demo_settings(Settings(), DemoOptions(), SessionObserver(), threading.Event())


@pytest.fixture(scope="module")
def searcher(settings):
    with contextlib.closing(open_library(settings)) as library:
        yield library.get_searcher()


def run_simulated_loop(
    settings, searcher, modify_outcome=lambda outcome: None, effect=8, trial_count=40, **loop_overrides
):
    """Simulate a session with seed 0, in which `loop_overrides` replace keys of the settings' section `loop`."""
    loop_settings = settings.apply_overrides({"loop": loop_overrides})
    true_valence = simulate_true_valences(searcher.library, assign_image_clusters(searcher.library), 0)
    study = SimulatedStudy(trial_count, 0, effect)
    return simulate_session(loop_settings, searcher, true_valence, study, modify_outcome)


def get_recommended_rows(library, loop):
    return [library.get_row(name) for name in loop.images_by_trial.values()]


def read_choices(session_directory):
    """Return the trial, the image and the reason of each recommendation in a stored session."""
    return [
        (recommendation.trial, recommendation.image, recommendation.reason)
        for recommendation in read_topic_events(session_directory, "recommendation")
    ]


@pytest.mark.parametrize("policy", ["steer", "similar", "explore"])
def test_inverted_decoded_valence_changes_recommendations(settings, searcher, policy):
    def invert_prediction(outcome):
        if not outcome.label:  # labelled trials are unchanged, so the decoder's weight is too
            outcome.p_positive = 1 - outcome.p_positive

    original_loop = run_simulated_loop(settings, searcher, policy=policy)
    repeated_loop = run_simulated_loop(settings, searcher, policy=policy)
    inverted_loop = run_simulated_loop(settings, searcher, invert_prediction, policy=policy)
    assert repeated_loop.images_by_trial == original_loop.images_by_trial
    assert inverted_loop.images_by_trial != original_loop.images_by_trial


def test_steering_by_decoded_trials_outperforms_steering_by_norms(settings, searcher):
    library = searcher.library
    settings = settings.apply_overrides({"loop": {"calibration": 40}})
    gains = []
    for seed in range(4):
        true_valence = simulate_true_valences(library, assign_image_clusters(library), seed)
        study = SimulatedStudy(80, seed, effect=8)
        decoded_loop = simulate_session(settings, searcher, true_valence, study)
        norms_loop = recommend_from_norms(settings, searcher, study)
        decoded_mean = true_valence[get_recommended_rows(library, decoded_loop)].mean()
        norms_mean = true_valence[get_recommended_rows(library, norms_loop)].mean()
        gains.append(decoded_mean - norms_mean)
    assert np.mean(gains) > 0.01, gains


def test_steering_to_negative_target_recommends_only_negative_images(settings, searcher):
    loop = run_simulated_loop(settings, searcher, calibration=20, target=-1.0)
    rows = get_recommended_rows(searcher.library, loop)
    assert searcher.library.valence[rows].max() < 0


@pytest.mark.parametrize("policy", ["steer", "similar", "explore"])
def test_shown_images_are_distinct_not_excluded_and_above_floor(tmp_path, settings, searcher, policy):
    (tmp_path / "exclude.txt").write_text("simulated-FACES-*\nsimulated-clock-04\n")
    settings = settings.apply_overrides({"stimulus": {"exclude": str(tmp_path / "exclude.txt")}})
    loop = run_simulated_loop(settings, searcher, trial_count=60, policy=policy, target=-1.0, floor=-0.5)
    shown_names = [outcome.image for outcome in loop.outcomes]
    assert len(set(shown_names)) == 60
    assert not [name for name in shown_names if "faces" in name or "clock-04" in name]
    shown_rows = [searcher.library.get_row(name) for name in shown_names]
    assert searcher.library.valence[shown_rows].min() >= -0.5


def test_only_calibration_and_probe_trials_have_labels_and_are_balanced(settings, searcher):
    loop = run_simulated_loop(settings, searcher, trial_count=60)
    labels = {outcome.trial: outcome.label for outcome in loop.outcomes if outcome.label}
    assert [*labels] == [*range(1, 21), *range(25, 61, 5)]
    assert labels.keys().isdisjoint(loop.images_by_trial)
    for trials in (range(1, 21), range(25, 41, 5), range(45, 61, 5)):
        assert sum(labels[trial] == "positive" for trial in trials) == len(trials) / 2


def test_recommendations_are_independent_of_rating_and_outcome_order(settings, searcher):
    info, _, order = plan_demo(settings, SimulatedStudy(40), searcher)

    def collect_recommendations(is_rating_first):
        recommendations = {}

        def store_recommendation(recommendation):
            recommendations[recommendation.trial] = recommendation

        recommender = Recommender(searcher.posterior_model, settings.loop, info.loop, store_recommendation)
        recommender.handle_event(order)
        for trial, planned_trial in enumerate(order.slots, 1):
            image = recommendations.get(trial, planned_trial).image
            is_positive = trial % 2 == 1
            outcome = Valence(trial=trial, onset_s=0, image=image, p_positive=0.7 if is_positive else 0.3, model="")
            rating = Viewing(trial=trial, image=image, ending="shown", label="positive" if is_positive else "negative")
            events = [rating, outcome] if is_rating_first else [outcome, rating]
            for event in events:
                recommender.handle_event(event)
        return recommendations

    recommendations = collect_recommendations(is_rating_first=True)
    assert recommendations == collect_recommendations(is_rating_first=False)
    assert any("moved" in recommendation.reason for recommendation in recommendations.values())


def check_recommended_images_were_shown(session_directory):
    viewings = read_topic_events(session_directory, "viewing")
    shown_images = [(viewing.trial, viewing.image) for viewing in viewings if viewing.choice == "recommended"]
    recommended_images = [(trial, image) for trial, image, _ in read_choices(session_directory)]
    assert shown_images == recommended_images
    assert len(recommended_images) == 5


def check_replays_repeat_recommendations(session_directory, config):
    for use_lsl in (False, True):
        replay_directory = session_directory.with_name(f"replay-{use_lsl}")
        replay(session_directory, replay_directory, config, lsl=use_lsl)
        assert read_choices(replay_directory) == read_choices(session_directory)
        assert not read_session_info(replay_directory).reanalysis


def check_blinded_sham_shows_same_images(session_directory, config, commands, expected_images):
    sham_settings = f'[loop]\npolicy = "sham"\nyoked_to = "{session_directory.name}"\nblind = true\n'
    session_directory.with_name("sham.toml").write_text(config.read_text() + sham_settings)
    blinded_directory = session_directory.with_name("blinded")
    sham_process = commands.start(*DEMO_ARGUMENTS, "--seed", 1, "--config", "sham.toml", "--out", "blinded")
    stdout, stderr = sham_process.communicate(timeout=120)
    assert [event["image"] for event in parse_json_lines(stdout)] == expected_images

    journal = (blinded_directory / "events.jsonl").read_text("utf-8")
    journal_before_unblinding, _, _ = journal.partition('{"topic":"unblinding"')
    visible_text = (journal_before_unblinding + stdout + stderr).lower()
    for revealing_text in ('sham"', " sham", "yoked"):
        assert revealing_text not in visible_text
    recommendations = read_topic_events(blinded_directory, "recommendation")
    assert {(event.policy, event.reason, event.valence) for event in recommendations} == {(None, None, None)}

    [unblinding] = read_topic_events(blinded_directory, "unblinding")
    assert unblinding.policy == "sham"
    assert len(unblinding.recommendations) == 5
    assert "yoked" in unblinding.recommendations[0].reason


def check_replay_notes_changed_or_absent_library(session_directory, config):
    parent_directory = session_directory.parent
    changed_library_directory = parent_directory / "changed"
    shutil.copytree(read_session_info(session_directory).settings.retrieval.library, changed_library_directory)
    new_image_directory = parent_directory / "new-images"
    new_image_directory.mkdir()
    draw_disc_image(0).save(new_image_directory / "new.png")
    index_directory(new_image_directory, changed_library_directory)
    replay_config = parent_directory / "other.toml"
    for library_name, expected_note in (("changed", "re-analysis"), ("absent", "not made again")):
        replay_config.write_text(f'{config.read_text()}[retrieval]\nlibrary = "{library_name}"\n')
        replay_directory = parent_directory / f"with-{library_name}"
        replay(session_directory, replay_directory, replay_config)
        assert expected_note in " ".join(read_session_info(replay_directory).notes)


def test_replays_and_blinded_sham_reproduce_demo_recommendations(tmp_path, commands, config):
    """The checks share one demo session, because recording it is slow."""
    config_without_source, _, _ = config.read_text().partition("[source]")
    config.write_text(config_without_source)
    output = commands.run(*DEMO_ARGUMENTS, "--config", config, "--out", "real")
    shown_images = [event["image"] for event in parse_json_lines(output)]
    session_directory = tmp_path / "real"
    check_recommended_images_were_shown(session_directory)
    check_replays_repeat_recommendations(session_directory, config)
    check_blinded_sham_shows_same_images(session_directory, config, commands, shown_images)
    check_replay_notes_changed_or_absent_library(session_directory, config)


def test_killed_retrieval_process_restarts_with_same_recommendations(tmp_path, commands, config):
    demo_process = commands.start(
        "demo", "--headless", "--trials", 12, "--speed", 40, "--config", config, "--out", "killed"
    )
    while json.loads(demo_process.stdout.readline())["trial"] < 7:
        pass
    find_worker_process(demo_process, "retrieval").kill()
    wait_for_output(demo_process)
    assert [alarm.code for alarm in read_topic_events(tmp_path / "killed", "alarm")] == ["process"]
    replay(tmp_path / "killed", tmp_path / "again", config)
    assert read_choices(tmp_path / "killed") == read_choices(tmp_path / "again")


@pytest.fixture
def partly_rated_settings(tmp_path):
    """Settings for steering in a library of ten groups of images, of which only groups 0 to 4 have norms."""
    features = make_clustered_features(10, 8)
    affective_quadrants = itertools.cycle([(0.6, 0.5), (-0.6, 0.5), (0.6, -0.5), (-0.6, -0.5)])
    norms = {}
    estimates = {}
    for name in features:
        group_index, image_index = map(int, name.removesuffix(".jpg").split("-"))
        if group_index < 5:
            norms[name] = next(affective_quadrants)
        estimates[name] = 0.5 - 0.1 * image_index
        if group_index == 9:
            estimates[name] -= 0.3
    build_feature_library(tmp_path / "library", features, estimates, norms).close()
    overrides = {"retrieval": {"library": str(tmp_path / "library")}, "loop": {"policy": "steer"}}
    return Settings().apply_overrides(overrides)


def test_image_without_norms_must_exceed_floor_by_margin(partly_rated_settings):
    settings = partly_rated_settings.apply_overrides({"loop": {"target": -0.45}})
    loop_start = plan_live_loop(settings, "P", 0)
    recommendations = []
    with contextlib.closing(open_library(settings)) as library:
        posterior_model = library.get_searcher().posterior_model
        recommender = Recommender(posterior_model, settings.loop, loop_start, recommendations.append)
        recommender.handle_event(Order(paradigm="", seed=0, first_trial=1, start_at=1, slots=loop_start.slots))
        for trial, planned_trial in enumerate(loop_start.slots, 1):
            recommender.handle_event(Valence(trial=trial, onset_s=0, image=planned_trial.image, model=""))
    unrated_valences = [recommendation.valence for recommendation in recommendations if recommendation.image > "5"]
    assert -0.15 < min(unrated_valences) < 0


def test_plan_includes_own_earlier_trials_and_others_only_if_pooled(partly_rated_settings):
    own_events = make_decoded_session("P", [("6-0.jpg", 0.8)])
    other_events = make_decoded_session("Q", [("7-0.jpg", 0.2)])
    with contextlib.closing(open_library(partly_rated_settings)) as library:
        ingester = EventIngester(library.get_searcher)
        for event in own_events + other_events:
            ingester.handle_event(event)
    own_start = plan_live_loop(partly_rated_settings.apply_overrides({"loop": {"pooled": False}}), "P", 0)
    pooled_start = plan_live_loop(partly_rated_settings.apply_overrides({"loop": {"pooled": True}}), "P", 0)
    assert [name for name, _ in own_start.earlier] == ["6-0.jpg"]
    assert [(name, ratio > 0) for name, ratio in pooled_start.earlier] == [("6-0.jpg", True), ("7-0.jpg", False)]
    assert own_start.beliefs_sha256 != pooled_start.beliefs_sha256


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"retrieval": {"library": None}}, "retrieval.library"),
        ({"loop": {"floor": 0.0}}, "loop.floor"),
        ({"loop": {"calibration": 40}}, "loop.calibration"),
        ({"loop": {"policy": "sham"}}, "loop.yoked_to"),
        ({"stimulus": {"paradigm": "emod"}}, "stimulus.paradigm"),
    ],
)
def test_infeasible_loop_raises_error_that_names_setting(partly_rated_settings, overrides, expected_message):
    with pytest.raises(AffectloopError, match=expected_message):
        plan_live_loop(partly_rated_settings.apply_overrides(overrides), "P", 0)

"""The generation of trial orders, paradigm files, and the presenter's selection of an order."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from affectloop.core.config.settings import Settings
from affectloop.core.errors import SettingsError
from affectloop.core.events import Session
from affectloop.core.images.image_set import ImageSet, StimulusImage, read_image_set
from affectloop.stimulus.paradigm import load_paradigm
from affectloop.stimulus.presenter import _select_trial_order
from affectloop.stimulus.trial_order import generate_trial_order


def select_order(image_names, previous_order=None, last_trial=0, seed=None, start_at=None):
    """Select an order of three trials for a session that has run `previous_order` up to `last_trial`."""
    completed_trials = previous_order.slots[:last_trial] if previous_order else []
    session_client = SimpleNamespace(
        order=previous_order,
        last_trial=last_trial,
        used_images={trial.image for trial in completed_trials},
        session=Session(state="started", participant="P1"),
    )
    image_set = ImageSet([StimulusImage(name, Path()) for name in image_names])
    paradigm = replace(load_paradigm("emod"), pictures=3)
    return _select_trial_order(Settings(), paradigm, image_set, session_client, seed, start_at)


def test_oasis_order_is_balanced_per_block_and_determined_by_seed(data_directory):
    images = read_image_set(data_directory / "oasis" / "images", data_directory / "oasis" / "OASIS.csv").images
    iaps_paradigm = load_paradigm("iaps")
    order = generate_trial_order(images, iaps_paradigm, 7)
    condition_counts = Counter((trial.block, trial.label, trial.arousal) for trial in order)
    assert list(condition_counts.values()) == [5] * 8
    assert len({trial.image for trial in order}) == 40
    assert order == generate_trial_order(images[::-1], iaps_paradigm, 7)
    assert order != generate_trial_order(images, iaps_paradigm, 8)
    valence_by_name = {image.name: image.valence for image in images}
    assert all(valence_by_name[trial.image] >= 0.25 for trial in order if trial.label == "positive")
    assert all(valence_by_name[trial.image] <= -0.25 for trial in order if trial.label != "positive")
    labels = [trial.label for trial in order]
    assert labels[:16] != labels[4:20]  # an unshuffled rotation of the conditions has a period of 4
    assert len(generate_trial_order(images, load_paradigm("EMOd"), 7)) == 698


def test_paradigm_file_overrides_only_its_keys(tmp_path):
    path = tmp_path / "a.toml"
    path.write_text("picture_s = 20")
    paradigm = load_paradigm(str(path))
    assert paradigm.picture_s == 20
    assert paradigm.cross_s == 4


def test_paradigm_file_with_misspelt_key_raises_error(tmp_path):
    path = tmp_path / "a.toml"
    path.write_text("cros_s = 2")
    with pytest.raises(SettingsError, match="Did you mean cross_s"):
        load_paradigm(str(path))


def test_unfinished_order_resumes_with_next_trial():
    first_order = select_order("abcdef")
    expected_order = replace(first_order, start_at=2)
    assert select_order("abcdef", first_order, last_trial=1) == expected_order
    assert select_order("abcdef", start_at=2) == expected_order
    with pytest.raises(SettingsError, match="must be from 2 to 3"):
        select_order("abcdef", first_order, last_trial=1, start_at=1)


def test_unfinished_order_with_other_images_needs_new_seed():
    first_order = select_order("abcdef")
    with pytest.raises(SettingsError, match="unfinished order"):
        select_order("xyz", first_order, last_trial=1)
    assert select_order("xyz", first_order, last_trial=1, seed=5).first_trial == 2


def test_second_order_repeats_no_image():
    first_order = select_order("abcdef")
    second_order = select_order("abcdef", first_order, last_trial=3)
    assert {trial.image for trial in first_order.slots + second_order.slots} == set("abcdef")

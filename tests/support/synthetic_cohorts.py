"""Synthetic participants' features, and writing them as feature tables."""

import csv

import numpy as np

from affectloop.core.features import WINDOW_COUNT, build_feature_names
from affectloop.core.session.feature_table import CONDITIONS, ParticipantTrials
from tests.support.synthetic_signals import MONTAGE

CONDITION_MARKERS = ["LANV", "LAPV", "HANV", "HAPV"]  # of the first four `CONDITIONS`
NOISE_SOURCE_COUNT = 3


def make_participant(seed, effect=0.3, trial_count=40, channels=tuple(MONTAGE.channel_names)):
    """Make trials of correlated noise plus a class difference that is half common and half individual."""
    rng = np.random.default_rng(seed)
    feature_count = WINDOW_COUNT * len(channels)
    condition_indices = rng.permutation(np.arange(trial_count) % len(CONDITION_MARKERS))
    common_pattern = np.random.default_rng(0).normal(size=feature_count)
    pattern = common_pattern + rng.normal(size=feature_count)
    independent_noise = rng.normal(size=(trial_count, feature_count))
    noise_sources = rng.normal(size=(trial_count, NOISE_SOURCE_COUNT))
    mixing_matrix = rng.normal(size=(NOISE_SOURCE_COUNT, feature_count))
    noise = independent_noise + noise_sources @ mixing_matrix
    is_positive = np.array([CONDITIONS[index].label == "positive" for index in condition_indices])
    features = noise + effect * (is_positive[:, None] - 0.5) * pattern
    return ParticipantTrials(f"person-{seed}", channels, features, condition_indices)


def make_cohort(participant_count, **options):
    """Make participants with the seeds 1 to `participant_count`. `options` are those of `make_participant`."""
    return [make_participant(seed, **options) for seed in range(1, participant_count + 1)]


def build_feature_table_rows(participants):
    """Return the header and one row of text cells for each trial."""
    rows = [["subject", "trial", "condition", *build_feature_names(participants[0].channels)]]
    for participant in participants:
        trials = zip(participant.condition_indices, participant.features, strict=True)
        for trial_number, (condition_index, features) in enumerate(trials, start=1):
            feature_cells = map(repr, features.tolist())
            rows.append([participant.id, str(trial_number), CONDITION_MARKERS[condition_index], *feature_cells])
    return rows


def write_csv(path, rows, encoding="utf-8", **dialect):
    """Write `rows` with the options of `csv.writer` in `dialect`, and return `path`."""
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path

"""Cross-validation within one participant: fold assignment, held-out prediction and label permutation.

In every function, leading axes of the labels index permutations.
"""

import numpy as np

from affectloop.core.array_types import BoolArray, Float64Array, IntArray
from affectloop.decoder.models.interface import DecoderModel, can_predict

MAX_FOLD_COUNT = 10


def assign_stratified_folds(
    is_positive: BoolArray, rng: np.random.Generator, max_fold_count: int = MAX_FOLD_COUNT
) -> IntArray:
    """Assign the trials randomly to folds that have nearly equal class proportions.

    Parameters
    ----------
    is_positive : shape (trial,)
        The labels.
    rng
        The source of the random order.
    max_fold_count
        The number of folds, unless the smaller class has fewer trials than this.

    Returns
    -------
    shape (trial,)
        The fold index of each trial.
    """
    trial_count = len(is_positive)
    positive_count = int(is_positive.sum())
    fold_count = min(max_fold_count, positive_count, trial_count - positive_count)
    order = np.lexsort((rng.random(trial_count), is_positive))  # by class, and random within each class
    fold_indices = np.empty(trial_count, dtype=np.int64)
    fold_indices[order] = np.arange(trial_count) % fold_count
    return fold_indices


def predict_k_fold(
    model: DecoderModel,
    features: Float64Array,
    is_positive: BoolArray,
    fold_indices: IntArray,
    is_labelled: BoolArray | None = None,
) -> Float64Array:
    """Predict the trials of each fold with a model that is trained on the other folds.

    Parameters
    ----------
    model
        The unfitted model.
    features : shape (trial, feature)
        The trials.
    is_positive : shape (..., trial)
        Their labels.
    fold_indices : shape (trial,)
        The fold of each trial.
    is_labelled : shape (fold, trial)
        For each test fold, the trials that may be used for training. None allows all.

    Returns
    -------
    shape (..., trial)
        The held-out log odds.
    """
    log_odds = np.empty(is_positive.shape)
    for fold in range(fold_indices.max() + 1):
        is_test = fold_indices == fold
        is_training = ~is_test if is_labelled is None else ~is_test & is_labelled[fold]
        fitted_model = model.fit(features[is_training], is_positive[..., is_training])
        log_odds[..., is_test] = fitted_model.predict_log_odds(features[is_test])
    return log_odds


def sample_training_labels(
    is_positive: BoolArray, fold_indices: IntArray, label_fraction: float, rng: np.random.Generator
) -> BoolArray:
    """Select a random subset of each fold's training trials, for a learning curve.

    Parameters
    ----------
    is_positive, fold_indices : shape (trial,)
        The label and the fold of each trial.
    label_fraction
        The fraction of each class's training trials to select. At least one trial of each class is selected.
    rng
        The source of the random selection.

    Returns
    -------
    shape (fold, trial)
        The argument `is_labelled` of `predict_k_fold`.
    """
    fold_count = fold_indices.max() + 1
    is_labelled = np.zeros((fold_count, len(fold_indices)), dtype=bool)
    for fold in range(fold_count):
        for class_value in (True, False):
            is_candidate = (fold_indices != fold) & (is_positive == class_value)
            candidates = rng.permutation(np.flatnonzero(is_candidate))
            selected_count = max(1, round(label_fraction * len(candidates)))
            is_labelled[fold, candidates[:selected_count]] = True
    return is_labelled


def predict_in_time_order(model: DecoderModel, features: Float64Array, is_positive: BoolArray) -> Float64Array:
    """Predict each trial with a model that is trained on the earlier trials, as a live session does.

    Parameters
    ----------
    model
        The unfitted model.
    features : shape (trial, feature)
        The trials in time order.
    is_positive : shape (..., trial)
        Their labels.

    Returns
    -------
    shape (..., trial)
        The log odds. They are 0 for a trial that a live session would reject as "untrained".
    """
    log_odds = np.zeros(is_positive.shape)
    for trial_index in range(len(features)):
        training_labels = is_positive[..., :trial_index]
        is_trained = can_predict(model, training_labels)
        if is_trained.any():
            fitted_model = model.fit(features[:trial_index], training_labels)
            trial_log_odds = fitted_model.predict_log_odds(features[trial_index : trial_index + 1])[..., 0]
            log_odds[..., trial_index] = np.where(is_trained, trial_log_odds, 0.0)
    return log_odds


def permute_within_groups(groups: IntArray, permutation_count: int, rng: np.random.Generator) -> IntArray:
    """Draw random permutations of the trial indices that exchange only trials of the same group.

    `groups`, shape (trial,), has each trial's group number. The result has shape (permutation, trial).
    """
    # Adding a fraction to the group number randomises the order within each group and keeps the groups apart.
    sort_keys = groups + rng.random((permutation_count, len(groups)))
    original_order = np.argsort(groups, kind="stable")
    indices = np.empty((permutation_count, len(groups)), dtype=np.int64)
    indices[:, original_order] = np.argsort(sort_keys, axis=1)
    return indices

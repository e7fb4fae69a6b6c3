"""Evaluating a cohort with the default initial model."""

from dataclasses import replace

import numpy as np

from affectloop.core.config.settings import DecoderSettings
from affectloop.decoder.evaluation.cohort_scores import evaluate_cohort
from affectloop.decoder.evaluation.config import EvaluationConfig
from affectloop.decoder.initial_model import load_initial_model


def score_cohort(cohort, **config_fields):
    """Evaluate `cohort` with the given fields of `EvaluationConfig`, and by default without permutations."""
    initial_model = load_initial_model(DecoderSettings(), cohort[0].channels, None)
    config_fields.setdefault("permutations", 0)
    return evaluate_cohort(cohort, initial_model, EvaluationConfig(**config_fields))


def shuffle_labels(cohort, seed):
    """Return a copy of `cohort` in which each participant's conditions are randomly permuted."""
    rng = np.random.default_rng(seed)
    return [
        replace(participant, condition_indices=rng.permutation(participant.condition_indices)) for participant in cohort
    ]

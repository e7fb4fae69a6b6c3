"""The configuration of an evaluation, which `affectloop evaluate` builds from its options."""

from typing import Literal

import msgspec

from affectloop.core.config.settings import DEFAULT_DECODER_MODEL

ValidationScheme = Literal["kfold", "time", "lopo"]


class EvaluationConfig(msgspec.Struct, frozen=True):
    """The settings of an evaluation.

    Attributes
    ----------
    model
        A key of `MODEL_MODULES`.
    protocol
        "kfold" is stratified 10-fold cross-validation within each participant. "time" predicts each trial from the
        earlier ones. "lopo" leaves one participant out, and uses none of their labels.
    permutations
        The number of label permutations for the p-value. 0 skips the test.
    tune
        The number of hyperparameter sets that Optuna tries for each participant, on the other participants only.
        0 uses the defaults.
    shuffles
        The number of random fold assignments over which "kfold" scores are averaged.
    label_share
        The fraction of each "kfold" training set that is used, for a learning curve.
    seed
        The seed of the folds, the permutations and the tuning.
    """

    model: str = DEFAULT_DECODER_MODEL
    protocol: ValidationScheme = "kfold"
    permutations: int = 1000
    tune: int = 0
    shuffles: int = 5
    label_share: float = 1.0
    seed: int = 0

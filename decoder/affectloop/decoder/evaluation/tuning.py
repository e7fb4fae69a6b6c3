"""Hyperparameter search with Optuna, for `affectloop evaluate --tune`."""

from collections.abc import Callable

from affectloop.decoder.evaluation.config import EvaluationConfig
from affectloop.decoder.models.interface import SearchSpace

_RANDOM_TRIAL_COUNT = 5  # the initial Optuna trials that are sampled at random


def tune_hyperparameters(
    config: EvaluationConfig, search_space: SearchSpace, compute_loss: Callable[[dict[str, float]], float]
) -> dict[str, float]:
    """Return the hyperparameters with the lowest loss among those that Optuna's TPE sampler proposes.

    Parameters
    ----------
    config
        `config.tune` is the number of proposals, and `config.seed` seeds the sampler.
    search_space
        The bounds of each hyperparameter, which is sampled on a log scale.
    compute_loss
        Returns the loss for a value of each hyperparameter.
    """
    import optuna

    def evaluate_trial(trial: optuna.Trial) -> float:
        hyperparameters = {name: trial.suggest_float(name, *bounds, log=True) for name, bounds in search_space.items()}
        return compute_loss(hyperparameters)

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=config.seed, n_startup_trials=_RANDOM_TRIAL_COUNT)
    study = optuna.create_study(sampler=sampler)
    study.optimize(evaluate_trial, n_trials=config.tune)
    return study.best_params

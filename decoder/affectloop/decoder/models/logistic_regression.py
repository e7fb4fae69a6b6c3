"""The model "paper": L2-regularised logistic regression on standardised features.

It is the classifier of Ruotsalo et al. (2023), "Feeling Positive? Predicting Emotional Image Similarity from Brain
Signals". For standardised features x, shape (feature,), and labels y of -1 and 1, the weights w and the bias b
minimise::

    |w|² / 2 + c sum_i s_i log(1 + exp(-y_i (w · x_i + b)))

where s_i = 1 / (2 × the fraction of trials in the class of trial i) balances the classes. The solver is implemented
here because it fits all label permutations at once, which scikit-learn's cannot.
"""

from dataclasses import dataclass

import numpy as np

from affectloop.core.array_types import BoolArray, Float64Array
from affectloop.decoder.models.interface import ModelDefinition, ModelInputs, to_probability

_LOG_ODDS_TOLERANCE = 1e-5  # converged when no coefficient's step changes a training trial's log odds by this much
_MAX_ITERATIONS = 2000
_MIN_RELATIVE_DEVIATION = 1e-12  # relative to the mean; a feature with a smaller standard deviation is constant
_MIN_SAMPLE_WEIGHT = 1e-9  # keeps the step size finite if all sample weights are 0


@dataclass(frozen=True)
class FittedLinearModel:
    """A linear `FittedModel`.

    Attributes
    ----------
    weights : shape (..., feature)
        The weights of the unstandardised features. Leading axes index label permutations.
    bias : shape (..., 1)
        The intercept.
    """

    weights: Float64Array
    bias: Float64Array

    def predict_log_odds(self, features: Float64Array) -> Float64Array:
        """Return the log odds of the positive class, shape (..., trial), for `features`, shape (trial, feature)."""
        return self.weights @ features.T + self.bias


@dataclass(frozen=True)
class PaperModel:
    """The unfitted logistic regression, a `DecoderModel`.

    It equals scikit-learn's `LogisticRegression(alpha=1 / c, class_weight="balanced")` after a `StandardScaler`.

    Attributes
    ----------
    c
        The inverse of the regularisation strength.
    """

    c: float = 0.4
    has_prior = False

    def fit(self, features: Float64Array, is_positive: BoolArray) -> FittedLinearModel:
        """Fit the model to `features`, shape (trial, feature), and `is_positive`, shape (..., trial)."""
        mean = features.mean(axis=0)
        standard_deviation = features.std(axis=0)
        is_constant = standard_deviation <= _MIN_RELATIVE_DEVIATION * np.abs(mean)
        standard_deviation[is_constant] = np.inf
        standardised = (features - mean) / standard_deviation
        # The solver needs orthogonal columns. A rotation to the principal components leaves the L2 penalty unchanged.
        left_vectors, singular_values, right_vectors = np.linalg.svd(standardised, full_matrices=False)
        design = np.column_stack([left_vectors * singular_values, np.ones(len(features))])
        solution = _solve_logistic_regression(design, is_positive, self._compute_sample_weights(is_positive))
        component_weights = solution[..., :-1]
        intercept = solution[..., -1:]
        weights = component_weights @ right_vectors / standard_deviation
        return FittedLinearModel(weights, intercept - weights @ mean[:, None])

    def _compute_sample_weights(self, is_positive: BoolArray) -> Float64Array:
        """Return the class-balanced weight of each trial's loss, times `c`, shape (..., trial).

        Labels of one class have no finite solution. They get zero weights, so that the coefficients remain 0.
        """
        positive_fraction = is_positive.mean(axis=-1, keepdims=True)
        has_two_classes = (positive_fraction > 0) & (positive_fraction < 1)
        class_fraction = np.where(is_positive, positive_fraction, 1 - positive_fraction)
        return np.where(has_two_classes, self.c / 2 / class_fraction, 0.0)


def _solve_logistic_regression(
    design: Float64Array, is_positive: BoolArray, sample_weights: Float64Array
) -> Float64Array:
    """Minimise the penalised loss by Nesterov's accelerated gradient method with restarts.

    The step sizes come from Böhning's bound on the Hessian, which is diagonal for orthogonal columns. A step for a
    thousand permutations is therefore two matrix products, where Newton's method would solve a thousand systems.

    Parameters
    ----------
    design : shape (trial, coefficient)
        Orthogonal columns. The last is the intercept's, which is not penalised.
    is_positive, sample_weights : shape (..., trial)
        The label of each trial and the weight of its loss.

    Returns
    -------
    shape (..., coefficient)
        The coefficients.
    """
    penalty = np.append(np.ones(design.shape[1] - 1), 0.0)
    max_sample_weight = np.maximum(sample_weights.max(axis=-1, keepdims=True), _MIN_SAMPLE_WEIGHT)
    curvature_bound = max_sample_weight / 4 * (design**2).sum(axis=0) + penalty
    step_size = 1 / curvature_bound
    max_column_magnitude = np.abs(design).max(axis=0)
    solution: Float64Array = np.zeros_like(step_size)
    lookahead = solution
    steps_since_restart = np.zeros_like(step_size[..., :1])
    for _ in range(_MAX_ITERATIONS):
        weighted_errors = sample_weights * (to_probability(lookahead @ design.T) - is_positive)
        gradient = weighted_errors @ design + penalty * lookahead
        step = step_size * gradient
        displacement = lookahead - step - solution
        is_descending = (gradient * displacement).sum(axis=-1, keepdims=True) <= 0
        steps_since_restart = np.where(is_descending, steps_since_restart + 1, 0.0)
        momentum = steps_since_restart / (steps_since_restart + 3)
        solution = solution + displacement
        lookahead = solution + momentum * displacement
        if np.abs(step * max_column_magnitude).max() < _LOG_ODDS_TOLERANCE:
            break
    return solution


def _build_model(inputs: ModelInputs) -> PaperModel:
    return PaperModel(**inputs.hyperparameters)


DEFINITION = ModelDefinition(title="The paper's model", build=_build_model, search_space={"c": (0.001, 10.0)})

"""A scikit-learn estimator around a decoder model, for a lab's own analyses. Sessions do not use it."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from affectloop.core.array_types import Float64Array
from affectloop.decoder.models.adaptive import AdaptiveModel
from affectloop.decoder.models.interface import DecoderModel, to_probability
from affectloop.decoder.models.logistic_regression import PaperModel

__all__ = ["AdaptiveModel", "Classifier", "PaperModel"]


class Classifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A binary scikit-learn classifier that fits a decoder model.

    Parameters
    ----------
    model
        An unfitted `PaperModel` or `AdaptiveModel`. None means `PaperModel()`.

    Attributes
    ----------
    classes_ : shape (2,)
        The sorted class labels. The second is the positive class.
    fitted_
        The fitted decoder model.
    """

    def __init__(self, model: DecoderModel | None = None) -> None:
        self.model = model

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the model to the features `X`, shape (trial, feature), and the class labels `y`, shape (trial,).

        Raises
        ------
        ValueError
            If `y` does not have exactly two classes.
        """
        features, labels = validate_data(self, X, y, dtype=np.float64)
        self.classes_ = np.unique(labels)
        if len(self.classes_) != 2:
            raise ValueError(f"Expected two classes in y, found {len(self.classes_)}.")
        model = self.model or PaperModel()
        self.fitted_ = model.fit(features, labels == self.classes_[1])
        return self

    def decision_function(self, X: ArrayLike) -> Float64Array:
        """Return the log odds of `classes_[1]` for each row of `X`, shape (trial,)."""
        check_is_fitted(self)
        features = validate_data(self, X, reset=False, dtype=np.float64)
        return self.fitted_.predict_log_odds(features)

    def predict_proba(self, X: ArrayLike) -> Float64Array:
        """Return the probability of each of `classes_` for each row of `X`, shape (trial, 2)."""
        log_odds = self.decision_function(X)
        return to_probability(np.column_stack([-log_odds, log_odds]))

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the more probable class label for each row of `X`, shape (trial,)."""
        class_indices = (self.decision_function(X) > 0).astype(int)
        predicted_labels: NDArray[Any] = self.classes_[class_indices]
        return predicted_labels

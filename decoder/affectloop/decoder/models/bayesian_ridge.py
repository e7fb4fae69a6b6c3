"""Bayesian ridge regression with an unknown noise variance, which is one hypothesis of the adaptive model.

This is the standard conjugate linear model. For centred features X, shape (trial, feature), and labels y of -1 and 1::

    y  = X w + e,  e ~ Normal(0, σ² I)
    w  ~ Normal(prior_mean, σ² r prior_covariance),  r = f / (1 - f)
    σ² ~ ScaledInverseChiSquared(8, 1 - f)

f is `variance_fraction`, and r is the signal-to-noise ratio. Both w and σ² are integrated out, so a new label has a
Student's t distribution. The computation uses the eigenbasis of the kernel matrix `X @ prior_covariance @ X.T`, which
does not depend on y or f. A "component" is one of its eigenvectors with a non-zero eigenvalue.
"""

import numpy as np

from affectloop.core.array_types import Float64Array

_NOISE_PRIOR_PSEUDOCOUNT = 8.0  # the degrees of freedom of the noise variance's prior
_MIN_EIGENVALUE = 1e-9


def _compute_nonzero_eigenpairs(matrix: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return the non-zero eigenvalues of a positive semi-definite `matrix`, and their eigenvectors as columns."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    is_nonzero = eigenvalues > _MIN_EIGENVALUE
    return eigenvalues[is_nonzero], eigenvectors[:, is_nonzero]


class RidgeDesign:
    """The eigendecomposition of the kernel matrix, which all hypotheses and label permutations can share.

    Parameters
    ----------
    centred : shape (trial, feature)
        The training features minus their mean.
    scatter : shape (feature, feature)
        `centred.T @ centred`. With more trials than features, the decomposition is computed from it, so its cost
        does not grow with the session's length.
    prior_covariance : shape (feature, feature)
        The prior covariance of the weights, up to a scalar factor.

    Attributes
    ----------
    eigenvalues : shape (component,)
        The non-zero eigenvalues of the kernel matrix.
    projected_features : shape (component, feature)
        `centred` in the eigenbasis.
    covariance_weighted_features : shape (component, feature)
        `projected_features @ prior_covariance`.
    """

    def __init__(self, centred: Float64Array, scatter: Float64Array, prior_covariance: Float64Array) -> None:
        trial_count, feature_count = centred.shape
        self._centred = centred
        self.prior_covariance = prior_covariance
        self._uses_dual_form = trial_count <= feature_count
        if self._uses_dual_form:
            kernel = centred @ prior_covariance @ centred.T
            self.eigenvalues, self._axes = _compute_nonzero_eigenpairs(kernel)
            self.projected_features = self._axes.T @ centred
        else:
            # This matrix of shape (feature, feature) has the same non-zero eigenvalues as the larger kernel matrix.
            cholesky_factor = np.linalg.cholesky(prior_covariance)
            self.eigenvalues, eigenvectors = _compute_nonzero_eigenpairs(cholesky_factor.T @ scatter @ cholesky_factor)
            self._axes = cholesky_factor @ eigenvectors / np.sqrt(self.eigenvalues)
            self.projected_features = self._axes.T @ scatter
        self.covariance_weighted_features = self.projected_features @ prior_covariance

    def project_labels(self, signs: Float64Array) -> Float64Array:
        """Transform the labels `signs`, shape (..., trial), to the eigenbasis, shape (..., component)."""
        if self._uses_dual_form:
            return signs @ self._axes
        return signs @ self._centred @ self._axes


class RidgeHypothesis:
    """The posterior of the regression under one prior of the weights.

    Parameters
    ----------
    design
        The decomposition of the training features.
    signs : shape (..., trial)
        The training labels, as -1 and 1. Leading axes index label permutations.
    class_imbalance : shape (..., 1)
        The mean of `signs`, times the weight of the training mean in the origin on which new trials are centred.
    prior_mean : shape (..., feature)
        The prior mean of the weights.
    variance_fraction
        The fraction of the label variance that the weights' deviation from `prior_mean` is expected to explain.
    """

    def __init__(
        self,
        design: RidgeDesign,
        signs: Float64Array,
        class_imbalance: Float64Array,
        prior_mean: Float64Array,
        variance_fraction: float,
    ) -> None:
        noise_fraction = 1 - variance_fraction
        self._design = design
        self._signal_to_noise_ratio = variance_fraction / noise_fraction
        # For each component, the fraction of the residual that remains after the fit.
        self._residual_factors = 1 / (1 + self._signal_to_noise_ratio * design.eigenvalues)
        projected_labels = design.project_labels(signs)
        residual = projected_labels - prior_mean @ design.projected_features.T
        dual_coefficients = self._signal_to_noise_ratio * self._residual_factors * residual
        self._weights = prior_mean + dual_coefficients @ design.covariance_weighted_features

        degrees_of_freedom = max(signs.shape[-1] - 1, 0)
        self._bias = np.zeros_like(class_imbalance)
        out_of_span_sum_of_squares = np.zeros_like(class_imbalance)  # the part of the labels that no weights can fit
        if degrees_of_freedom:
            total_sum_of_squares = (degrees_of_freedom + 1) * signs.var(axis=-1, keepdims=True)
            out_of_span_sum_of_squares = total_sum_of_squares - _sum_components(projected_labels**2)
            # With unequal class sizes, the training mean is offset from the midpoint of the classes by the imbalance
            # times their separation. The separation is estimated by generalised cross-validation, because the fitted
            # one is positive even for pure noise and would favour the larger class.
            in_span_error = _sum_components(projected_labels * self._residual_factors * residual)
            mean_leverage = (1 - self._residual_factors).sum() / degrees_of_freedom
            cross_validated_error = (out_of_span_sum_of_squares + in_span_error) / (1 - mean_leverage)
            separation = (total_sum_of_squares - cross_validated_error) / np.maximum(total_sum_of_squares, 1)
            self._bias = class_imbalance * np.clip(separation, -1, 1)

        residual_sum_of_squares = out_of_span_sum_of_squares + _sum_components(self._residual_factors * residual**2)
        self._noise_sum_of_squares = _NOISE_PRIOR_PSEUDOCOUNT * noise_fraction + residual_sum_of_squares
        log_determinant = np.log(self._residual_factors).sum()
        self._log_normaliser = (_NOISE_PRIOR_PSEUDOCOUNT * np.log(noise_fraction) + log_determinant) / 2
        self._exponent = (_NOISE_PRIOR_PSEUDOCOUNT + degrees_of_freedom + 1) / 2

    def compute_log_evidence(self, centred: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Compute the log marginal likelihood of the training labels together with each label of a new trial.

        Parameters
        ----------
        centred : shape (trial, feature)
            The normalised features of the new trials, each of which is evaluated separately.

        Returns
        -------
        positive_log_evidence, negative_log_evidence : shape (..., trial)
            The values for the labels 1 and -1, up to a constant that is the same for all hypotheses.
        """
        design = self._design
        ratio = self._signal_to_noise_ratio
        prior_variance = (centred @ design.prior_covariance * centred).sum(axis=1)
        explained_variance = self._residual_factors @ (design.covariance_weighted_features @ centred.T) ** 2
        predictive_variance = 1 + ratio * prior_variance - ratio**2 * explained_variance  # in units of σ²
        predictive_mean = self._weights @ centred.T + self._bias
        log_normaliser = self._log_normaliser - np.log(predictive_variance) / 2

        def compute_for_label(sign: int) -> Float64Array:
            sum_of_squares = self._noise_sum_of_squares + (sign - predictive_mean) ** 2 / predictive_variance
            log_evidence: Float64Array = log_normaliser - self._exponent * np.log(sum_of_squares)
            return log_evidence

        return compute_for_label(1), compute_for_label(-1)


def _sum_components(values: Float64Array) -> Float64Array:
    """Sum `values`, shape (..., component), to shape (..., 1)."""
    total: Float64Array = values.sum(axis=-1, keepdims=True)
    return total

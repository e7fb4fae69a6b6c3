"""Simulate the valence that each image has for the demo's participant: its norm plus a personal deviation."""

import math

import numpy as np
from scipy.cluster.vq import kmeans2

from affectloop.core.array_types import Float64Array, IntArray
from affectloop.retrieval import INDIVIDUAL_RATING_SD, LibrarySnapshot

_CLUSTER_COUNT = 12
_BATCH_SIZE = 2000  # the number of vectors that are decoded at a time, and that the clusters are fitted to
_CLUSTER_VARIANCE_FRACTION = 0.75  # of the variance between participants; the rest is independent for each image
_SATURATION_VALENCE = 0.5
_MEAN_POSITIVE_RESPONSE = 0.6


def assign_image_clusters(library: LibrarySnapshot) -> IntArray:
    """Group the images of `library` into at most 12 clusters of visually similar images, with k-means.

    Returns
    -------
    cluster_labels : shape (row,)
        The cluster index of each library row.
    """
    encoded_vectors = library.mean_pooled_features.vectors
    codec = library.mean_pooled_features.codec
    rng = np.random.default_rng(0)
    training_rows = rng.permutation(len(encoded_vectors))[:_BATCH_SIZE]
    training_vectors = codec.to_unit_vectors(encoded_vectors[training_rows])
    cluster_count = min(_CLUSTER_COUNT, len(training_vectors))
    centroids, _ = kmeans2(training_vectors, cluster_count, minit="++", rng=rng)
    half_squared_norms = (centroids**2).sum(axis=1) / 2
    label_batches = []
    for start in range(0, len(encoded_vectors), _BATCH_SIZE):
        vectors = codec.to_unit_vectors(encoded_vectors[start : start + _BATCH_SIZE])
        scores = vectors @ centroids.T - half_squared_norms  # highest for the nearest centroid
        label_batches.append(scores.argmax(axis=1))
    return np.concatenate(label_batches)


def simulate_true_valences(library: LibrarySnapshot, cluster_labels: IntArray, seed: int) -> Float64Array:
    """Draw one participant's valence for every image.

    The deviations from the norms have the standard deviation of OASIS's raters. Most of their variance is shared within
    a cluster.

    Parameters
    ----------
    library
        Supplies each image's valence norm, or an estimate if it has none.
    cluster_labels : shape (row,)
        The result of `assign_image_clusters`.
    seed
        Identifies the participant.

    Returns
    -------
    true_valences : shape (row,)
        On the norms' scale of -1 to 1, without clipping.
    """
    rng = np.random.default_rng([seed, 4])
    normative_valences = np.where(np.isnan(library.valence), library.estimated_valence, library.valence)
    cluster_deviations = math.sqrt(_CLUSTER_VARIANCE_FRACTION) * rng.normal(size=_CLUSTER_COUNT)
    image_deviations = math.sqrt(1 - _CLUSTER_VARIANCE_FRACTION) * rng.normal(size=len(cluster_labels))
    personal_deviations = cluster_deviations[cluster_labels] + image_deviations
    return np.asarray(normative_valences + INDIVIDUAL_RATING_SD * personal_deviations)


def compute_response_amplitude(true_valence: float) -> float:
    """Return the amplitude of the haemodynamic valence response to an image of `true_valence`.

    It saturates, and its mean over images with positive norms is about 1.
    """
    return math.tanh(true_valence / _SATURATION_VALENCE) / _MEAN_POSITIVE_RESPONSE

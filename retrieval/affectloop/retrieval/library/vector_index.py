"""Store a library's vectors of one kind, and compute their similarity to a query.

The vectors are the rows of an append-only file of bytes. A small library is scanned exactly. A large one also has an
approximate faiss index, which selects the shortlist that is then scored exactly.
"""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from affectloop.core.array_types import BoolArray, ByteArray, Float32Array, IntArray
from affectloop.core.errors import LibraryError
from affectloop.core.io.atomic_write import write_atomically
from affectloop.retrieval.locked_property import locked_cached_property

MAX_EXACT_SEARCH_ROWS = 2000
_MAX_FULLY_SCORED_ROWS = 20_000  # above this, a quarter of the rows is more than the longest shortlist
_PROJECTION_DIMENSIONS = 512
_TRAINING_SAMPLE_SIZE = 6000
# The approximate index underestimates high similarities, and an overestimate is safer for a shortlist.
_APPROXIMATE_SIMILARITY_GAIN = 1.5
_SIMILARITY_BLOCK_ROWS = 32
_INDEXING_BATCH_ROWS = 4096
_REFERENCE_ROW_COUNT = 64  # evenly spaced rows, whose similarities to a query estimate the quantiles over all rows


class VectorCodec(NamedTuple):
    """The functions that store and compare one kind of vector.

    Attributes
    ----------
    dimension
        The number of components of a vector, which is also the number of bytes of a stored row.
    encode
        Quantise a vector to a stored row.
    to_unit_vectors
        Convert stored rows to vectors of length 1, whose inner product approximates the similarity.
    decode
        Convert stored rows to the vectors that `compute_similarity` takes.
    compute_similarity
        Compare decoded rows, shape (row, dimension), with one decoded query. The result has shape (row,), and is 1 for
        equal vectors.
    """

    dimension: int
    encode: Callable[[Float32Array], ByteArray]
    to_unit_vectors: Callable[[ByteArray], Float32Array]
    decode: Callable[[ByteArray], Float32Array]
    compute_similarity: Callable[[Float32Array, Float32Array], Float32Array]


def _normalize_rows(rows: Any) -> Float32Array:
    """Scale each vector along the last axis of `rows` to length 1."""
    values = np.asarray(rows, np.float32)
    lengths = np.sqrt(np.einsum("...i,...i", values, values))
    return np.asarray(values / np.maximum(lengths, 1e-9)[..., None])


def _quantize_square_roots(features: Float32Array) -> ByteArray:
    """Round the square roots of the non-negative `features` to bytes, with 255 for the maximum of each vector."""
    maxima = np.maximum(features.max(axis=-1, keepdims=True), 1e-9)
    return np.asarray(np.sqrt(features / maxima) * 255 + 0.5, np.uint8)


def _decode_feature_histograms(rows: ByteArray) -> Float32Array:
    """Invert `_quantize_square_roots`, and scale each row to a sum of 1."""
    histograms = rows.astype(np.float32)
    histograms *= histograms
    histograms *= 1 / np.maximum(np.einsum("...i->...", histograms), 1)[..., None]
    return histograms


def _compute_chi_squared_similarity(x: Float32Array, y: Float32Array) -> Float32Array:
    """Compute 1 − χ²/2 between each histogram in `x`, shape (row, bin), and the histogram `y`, shape (bin,).

    For histograms that sum to 1 this equals 2 − 2 Σ y² / (x + y), which needs the fewest passes over `x`.
    """
    with np.errstate():  # restores the buffer size on exit
        np.setbufsize(len(y))  # with a larger buffer NumPy copies `y`, and is then six times as slow at some addresses
        denominators = x + (y + np.float32(1e-12))
        quotients = np.divide(y * y, denominators, out=denominators)
        return np.asarray(2 - 2 * np.einsum("ij->i", quotients))


def _quantize_embedding(vector: Float32Array) -> ByteArray:
    """Round the signed `vector` to bytes, with 128 for 0, and 1 or 255 for the component of largest magnitude."""
    return np.asarray(vector / np.abs(vector).max() * 127 + 128.5, np.uint8)


def _decode_embeddings(rows: ByteArray) -> Float32Array:
    """Invert `_quantize_embedding`, and scale each row to length 1."""
    return _normalize_rows(rows.astype(np.float32) - 128)


def _compute_inner_products(rows: Float32Array, query: Float32Array) -> Float32Array:
    return np.asarray(np.einsum("ij,j->i", rows, query))


FEATURE_CODEC = VectorCodec(
    dimension=2048,
    encode=_quantize_square_roots,
    to_unit_vectors=_normalize_rows,
    decode=_decode_feature_histograms,
    compute_similarity=_compute_chi_squared_similarity,
)
SENTENCE_CODEC = VectorCodec(
    dimension=384,
    encode=_quantize_embedding,
    to_unit_vectors=_decode_embeddings,
    decode=_decode_embeddings,
    compute_similarity=_compute_inner_products,
)
# The keys are the stems of the `.rows` and `.faiss` files in stored libraries.
CODECS_BY_FILE_STEM = {"plain": FEATURE_CODEC, "attended": FEATURE_CODEC, "captions": SENTENCE_CODEC}


class VectorIndex:
    """The stored vectors of one kind, memory-mapped for similarity search. Any thread may search it.

    Every `query` is a vector as `codec` encodes it, shape (dimension,).

    Parameters
    ----------
    library_directory
        The directory of the vector file.
    file_stem
        The kind of vector: a key of `CODECS_BY_FILE_STEM`.
    row_count
        The number of rows to map. Any further rows in the file belong to an unfinished indexing run.

    Attributes
    ----------
    codec
        The functions that encode and compare the vectors.
    vectors : shape (row, dimension)
        The encoded vectors.

    Raises
    ------
    LibraryError
        If the file is missing or has fewer than `row_count` rows.
    """

    def __init__(self, library_directory: Path, file_stem: str, row_count: int) -> None:
        self.codec = CODECS_BY_FILE_STEM[file_stem]
        self._path = library_directory / f"{file_stem}.rows"
        self.vectors: ByteArray = np.empty((0, self.codec.dimension), np.uint8)
        try:
            if row_count:
                self.vectors = np.asarray(np.memmap(self._path, np.uint8, "r", shape=(row_count, self.codec.dimension)))
        except (OSError, ValueError) as error:
            raise LibraryError(f"{self._path} is missing or cut short. Restore it, or make a new library.") from error

    @property
    def is_approximate(self) -> bool:
        """Whether there are so many rows that searches use the approximate index."""
        return len(self.vectors) > MAX_EXACT_SEARCH_ROWS

    def compute_exact_similarity(self, query: ByteArray, rows: IntArray | None = None) -> Float32Array:
        """Compute the similarity of `query` to each of `rows`, or to every row if `rows` is None."""
        row_count = len(self.vectors) if rows is None else len(rows)
        similarities = np.empty(row_count, np.float32)
        decoded_query = self.codec.decode(query)
        for start in range(0, row_count, _SIMILARITY_BLOCK_ROWS):
            block = slice(start, start + _SIMILARITY_BLOCK_ROWS)
            block_rows = block if rows is None else rows[block]
            if self.is_approximate:
                decoded_vectors = self.codec.decode(self.vectors[block_rows])
            else:
                decoded_vectors = self._decoded_vectors[block_rows]
            similarities[block] = self.codec.compute_similarity(decoded_vectors, decoded_query)
        return similarities

    def compute_approximate_similarity(self, query: ByteArray) -> Float32Array:
        """Estimate the similarity of `query` to every row, shape (row,).

        The values are exact unless `is_approximate`. Beyond `_MAX_FULLY_SCORED_ROWS`, about three quarters of the rows,
        the least similar ones, are assigned the median: faiss takes longer to return a score than to compute it.
        """
        if not self.is_approximate:
            return self.compute_exact_similarity(query)
        projected_query = self._project_vectors(query[None])
        median_similarity = self.estimate_median_similarity(query)
        reference_scores = np.sort(_compute_inner_products(self._quantized_reference_vectors, projected_query[0]))
        median_score = reference_scores[_REFERENCE_ROW_COUNT // 2]
        upper_quartile_score = reference_scores.item(3 * _REFERENCE_ROW_COUNT // 4)
        min_score = upper_quartile_score if len(self.vectors) > _MAX_FULLY_SCORED_ROWS else -1e9
        _, scores, rows = self._approximate_index.index.range_search(projected_query, min_score)
        similarities = np.full(self._approximate_index.ntotal, median_similarity, np.float32)
        similarities[rows] = median_similarity + _APPROXIMATE_SIMILARITY_GAIN * (scores - median_score)
        return similarities[: len(self.vectors)]

    def find_nearest_rows(self, query: ByteArray, neighbour_count: int) -> tuple[IntArray, Float32Array]:
        """Find a shortlist that is expected to include the `neighbour_count` rows most similar to `query`.

        Returns
        -------
        rows
            The shortlist, which is not sorted by similarity.
        similarities
            The exact similarity of each of `rows`.
        """
        rows = select_shortlist(self.compute_approximate_similarity(query), neighbour_count)
        return rows, self.compute_exact_similarity(query, rows)

    def estimate_median_similarity(self, query: ByteArray) -> float:
        """Estimate the median similarity of `query` to all rows, from a fixed sample of them."""
        similarities = self.codec.compute_similarity(self._reference_vectors, self.codec.decode(query))
        return float(statistics.median(similarities.tolist()))

    def _project_vectors(self, vectors: ByteArray) -> Float32Array:
        """Apply the approximate index's linear projection to the encoded `vectors`, shape (row, dimension)."""
        projection = self._approximate_index.chain.at(0)
        return np.asarray(projection.apply(self.codec.to_unit_vectors(vectors)))

    def _sample_vectors(self, max_sample_size: int) -> ByteArray:
        """Return the encoded vectors of up to `max_sample_size` evenly spaced rows."""
        row_count = len(self.vectors)
        rows = np.linspace(0, row_count - 1, min(row_count, max_sample_size)).astype(np.int64)
        return self.vectors[rows]

    @locked_cached_property
    def _reference_vectors(self) -> Float32Array:
        """Decode the sample from which a query's median similarity is estimated."""
        return self.codec.decode(self._sample_vectors(_REFERENCE_ROW_COUNT))

    @locked_cached_property
    def _quantized_reference_vectors(self) -> Float32Array:
        """Project and quantise the sample of `_reference_vectors`, as the approximate index stores it."""
        import faiss

        projected_vectors = self._project_vectors(self._sample_vectors(_REFERENCE_ROW_COUNT))
        quantized_index: Any = faiss.downcast_index(self._approximate_index.index)
        codes = quantized_index.pq.compute_codes(projected_vectors)
        return np.asarray(quantized_index.pq.decode(codes))

    @locked_cached_property
    def _decoded_vectors(self) -> Float32Array:
        return self.codec.decode(self.vectors)

    @locked_cached_property
    def _approximate_index(self) -> Any:
        """Load the faiss index, and extend it in memory if it lacks rows. It may have more rows than `vectors`."""
        approximate_index = self._load_approximate_index()
        if approximate_index and approximate_index.ntotal >= len(self.vectors):
            return approximate_index
        return self._extend_approximate_index(approximate_index)

    def save_approximate_index(self) -> None:
        """Write the `.faiss` file, unless it is up to date or there are too few rows to need one."""
        if not self.is_approximate:
            return
        approximate_index = self._load_approximate_index()
        if approximate_index and approximate_index.ntotal == len(self.vectors):
            return
        import faiss

        with write_atomically(self._path.with_suffix(".faiss")) as temporary_path:
            approximate_index = self._extend_approximate_index(approximate_index)
            faiss.serialize_index(approximate_index).tofile(temporary_path)

    def _load_approximate_index(self) -> Any:
        """Read the `.faiss` file, or return None if it is absent or unreadable. It can be rebuilt from the rows."""
        import faiss

        try:
            return faiss.deserialize_index(np.fromfile(self._path.with_suffix(".faiss"), np.uint8))
        except OSError, RuntimeError:
            return None

    def _extend_approximate_index(self, approximate_index: Any) -> Any:
        """Add the missing rows to `approximate_index`, and return it.

        A new index is trained instead if it is None, or if the row count has crossed a power of two since its training.
        """
        if not approximate_index or approximate_index.ntotal.bit_length() != len(self.vectors).bit_length():
            sample = self.codec.to_unit_vectors(self._sample_vectors(_TRAINING_SAMPLE_SIZE))
            approximate_index = _train_approximate_index(sample)
        for start in range(approximate_index.ntotal, len(self.vectors), _INDEXING_BATCH_ROWS):
            batch = self.vectors[start : start + _INDEXING_BATCH_ROWS]
            approximate_index.add(self.codec.to_unit_vectors(batch))
        return approximate_index


def select_shortlist(
    approximate_scores: Float32Array, result_count: int, allowed_rows: BoolArray | None = None
) -> IntArray:
    """Select enough of the best rows by approximate score to include the best `result_count` by exact score.

    The margin grows with the number of rows, because more rows of a large library have nearly the best score.
    `approximate_scores` and `allowed_rows` are passed to `select_top_k`.
    """
    margin = result_count // 2 + max(100, len(approximate_scores) // 2000)
    return select_top_k(approximate_scores, result_count + margin, allowed_rows)


def select_top_k(scores: Float32Array, k: int, allowed_rows: BoolArray | None = None) -> IntArray:
    """Return the rows of the `k` highest scores, in ascending order of row.

    Parameters
    ----------
    scores : shape (row,)
        The score of each row.
    k
        The number of rows to return. There are fewer if fewer are allowed.
    allowed_rows : shape (row,)
        Whether each row may be returned. None allows all.
    """
    if allowed_rows is not None:
        scores = np.where(allowed_rows, scores, np.float32(-np.inf))
    if len(scores) <= k:
        return np.flatnonzero(scores > -np.inf)
    # Partitioning all scores is slow, so a strided sample gives a threshold that somewhat more than k rows reach.
    stride = max(1, min(32, len(scores) // (8 * k)))
    sample = scores[::stride]
    threshold_rank = min(len(sample), 2 * k * len(sample) // len(scores) + 8)
    threshold = np.partition(sample, -threshold_rank)[-threshold_rank]
    candidate_rows = np.flatnonzero(scores >= threshold)
    if len(candidate_rows) < k:
        candidate_rows = np.arange(len(scores))
    top_indices = np.argpartition(scores[candidate_rows], -k)[-k:]
    rows = np.sort(candidate_rows[top_indices])
    return rows[scores[rows] > -np.inf]


def _train_approximate_index(sample: Float32Array) -> Any:
    """Train an empty faiss index on the unit vectors `sample`, shape (row, dimension).

    The index projects a vector onto the sample's leading singular vectors, rotates it at random so that each component
    has about the same variance, and product-quantises it to two bits per component for an exhaustive fast scan.
    """
    import faiss
    from sklearn.utils.extmath import randomized_svd

    input_dimension = sample.shape[1]
    projected_dimension = min(_PROJECTION_DIMENSIONS, input_dimension)
    random_matrix = np.random.default_rng(0).normal(size=(projected_dimension, projected_dimension))
    rotation = np.linalg.qr(random_matrix).Q.astype(np.float32)
    _, _, singular_vectors = randomized_svd(sample, projected_dimension, n_iter=2, random_state=0)
    projection_matrix = rotation @ singular_vectors
    projection = faiss.LinearTransform(input_dimension, projected_dimension, False)
    faiss.copy_array_to_vector(projection_matrix.ravel(), projection.A)
    projection.is_trained = True
    # An IVF index with a single list, because only that kind of fast-scan index can return every row's score.
    index_description = f"IVF1,PQ{projected_dimension // 2}x4fs"
    quantized_index = faiss.index_factory(projected_dimension, index_description, faiss.METRIC_INNER_PRODUCT)
    approximate_index = faiss.IndexPreTransform(projection, quantized_index)
    approximate_index.train(sample)
    return approximate_index

"""Libraries for benchmarks and tests: a cached index of OASIS, and libraries built from vectors without a network."""

import contextlib
import hashlib
import shutil
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from affectloop.core.images.norms import Norm
from affectloop.retrieval.library.database import SALIENCY_HEAD_FILE, VALENCE_MODEL_FILE
from affectloop.retrieval.library.indexing import index_directory
from affectloop.retrieval.library.reader import LibrarySnapshot
from affectloop.retrieval.library.valence_regression import SHIPPED_VALENCE_MODEL_PATH, ValenceRegressionModel
from affectloop.retrieval.library.vector_index import FEATURE_CODEC
from affectloop.retrieval.library.writer import ImageAnalysis, IndexedFile, LibraryWriter
from affectloop.retrieval.models.image_encoder import resolve_head_path
from tests.support.paths import DATA_DIRECTORY

SALIENCY_HEAD_PATH = resolve_head_path("casnet-resnet")
_MIXTURE_BATCH_SIZE = 1000


def open_oasis_library():
    """Index OASIS into the user's cache and open it. It has no norms, so its captions are ImageNet labels."""
    model_bytes = SALIENCY_HEAD_PATH.read_bytes() + SHIPPED_VALENCE_MODEL_PATH.read_bytes()
    models_digest = hashlib.sha256(model_bytes).hexdigest()[:12]
    directory = user_cache_path("affectloop") / f"benchmark-oasis-{models_digest}"
    index_directory(DATA_DIRECTORY / "oasis" / "images", directory)
    return LibrarySnapshot(directory)


def build_synthetic_library(directory, images, embed_captions, norms=(), valence_model=None):
    """Write a library without image files, and open it.

    Each of `images` is a name, the encoded mean-pooled and saliency-weighted features, a caption and an estimated
    valence. `norms` maps a name to its valence and arousal.
    """
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(SALIENCY_HEAD_PATH, directory / SALIENCY_HEAD_FILE)
    valence_model = valence_model or ValenceRegressionModel.read(SHIPPED_VALENCE_MODEL_PATH)
    valence_model.write(directory / VALENCE_MODEL_FILE)
    with contextlib.closing(LibraryWriter(directory)) as writer:
        for name, mean_pooled_features, saliency_weighted_features, caption, estimated_valence in images:
            digest = hashlib.sha256(name.encode()).digest()
            file = IndexedFile(Path(name), name, size_bytes=0, modified_ns=0, file_digest=digest, pixel_digest=digest)
            analysis = ImageAnalysis(
                mean_pooled_features=mean_pooled_features,
                saliency_weighted_features=saliency_weighted_features,
                labels=caption,
                estimated_valence=float(estimated_valence),
                thumbnail_jpeg=b"",
                saliency_npy=b"",
            )
            writer.add_file(file, analysis)
        writer.set_norms({name: Norm(name, valence, arousal) for name, (valence, arousal) in dict(norms).items()})
        writer.publish_snapshot(embed_captions)
    return LibrarySnapshot(directory)


def build_mixture_library(directory, source_library, image_count, seed=0):
    """Write and open a library whose images are random mixtures of the images of `source_library`."""
    captions = [entry.caption for entry in source_library.read_entries(range(len(source_library.is_present)))]
    caption_index = source_library.caption_embeddings
    embeddings = caption_index.codec.to_unit_vectors(caption_index.vectors[source_library.caption_rows])
    embeddings_by_caption = dict(zip(captions, embeddings, strict=True))
    images = _generate_mixture_images(source_library, captions, image_count, np.random.default_rng(seed))
    return build_synthetic_library(directory, images, lambda texts: [embeddings_by_caption[text] for text in texts])


def _generate_mixture_images(source_library, captions, image_count, rng):
    """Yield mixtures of three images, with about 30% noise on each feature and the dominant image's caption."""
    source_mean_pooled = FEATURE_CODEC.to_unit_vectors(source_library.mean_pooled_features.vectors) ** 2
    source_weighted = FEATURE_CODEC.to_unit_vectors(source_library.saliency_weighted_features.vectors) ** 2
    # Windows into one array of noise, because drawing every factor anew would be slow.
    noise = rng.lognormal(0, 0.3, 2**22).astype(np.float32)
    noise_windows = np.lib.stride_tricks.sliding_window_view(noise, FEATURE_CODEC.dimension)
    for start_index in range(0, image_count, _MIXTURE_BATCH_SIZE):
        batch_size = min(_MIXTURE_BATCH_SIZE, image_count - start_index)
        source_rows = rng.integers(len(captions), size=(batch_size, 3))
        mixture_weights = rng.dirichlet([0.5] * 3, batch_size).astype(np.float32)
        noise_factors = noise_windows[rng.integers(len(noise_windows), size=batch_size)]
        mean_pooled_features = _encode_mixture(source_mean_pooled[source_rows], mixture_weights, noise_factors)
        weighted_features = _encode_mixture(source_weighted[source_rows], mixture_weights, noise_factors)
        estimates = source_library.valence_model.estimate_valence(mean_pooled_features, weighted_features)
        dominant_rows = source_rows[np.arange(batch_size), mixture_weights.argmax(axis=1)]
        names = [f"{start_index + offset:07}.jpg" for offset in range(batch_size)]
        texts = [captions[row] for row in dominant_rows]
        yield from zip(names, mean_pooled_features, weighted_features, texts, estimates, strict=True)


def _encode_mixture(source_features, mixture_weights, noise_factors):
    """Sum `source_features`, shape (image, source, feature), by `mixture_weights`, apply the noise, and encode."""
    features = np.einsum("ps,psf->pf", mixture_weights, source_features)
    return FEATURE_CODEC.encode(features * noise_factors)

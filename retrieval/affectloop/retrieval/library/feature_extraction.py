"""Decode image files and compute what a library stores of each: features, labels, valence, thumbnail and saliency map.

`indexing` runs this on the local machine or on a Dask cluster, and passes the results to `LibraryWriter`.
"""

import functools
import hashlib
import io
import itertools
import secrets
import threading
from collections.abc import Container, Generator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from affectloop.core.array_types import ByteArray, Float32Array
from affectloop.core.config.settings import RetrievalSettings
from affectloop.core.dask_cluster import DaskCluster
from affectloop.core.errors import ImageError
from affectloop.core.images.image_set import open_image
from affectloop.retrieval.library.database import SALIENCY_HEAD_FILE, VALENCE_MODEL_FILE
from affectloop.retrieval.library.valence_regression import ValenceRegressionModel
from affectloop.retrieval.library.vector_index import FEATURE_CODEC
from affectloop.retrieval.library.writer import ImageAnalysis, IndexedFile
from affectloop.retrieval.models.backbones import RESNET50
from affectloop.retrieval.models.image_encoder import BATCH_SIZE_BY_PROVIDER, EncoderOutput, ImageEncoder
from affectloop.retrieval.models.runtime import Provider, choose_provider

MAX_FILE_BYTES = 500_000_000
THUMBNAIL_PX = 320
_MIN_DECODE_SIZE_PX = 576  # the shorter side of the largest backbone input
_MAX_RETAINED_SIZE_PX = 2 * _MIN_DECODE_SIZE_PX  # so that a batch of very large images fits in memory
_extractor_lock = threading.Lock()  # so that the threads of a cluster worker load the networks only once


class DecodedImage(NamedTuple):
    """A decoded image file.

    Attributes
    ----------
    image
        The upright RGB image.
    backbone_pixels : shape (row, column, 3)
        The image, resized to the input of ResNet-50.
    pixel_digest
        The SHA-256 of `backbone_pixels`, which identifies the image in a library.
    """

    image: Image.Image
    backbone_pixels: ByteArray
    pixel_digest: bytes


class ExtractedFile(NamedTuple):
    """A file that could be read. `analysis` is None if the library already has its pixels."""

    file: IndexedFile
    analysis: ImageAnalysis | None


class _WorkerJob(NamedTuple):
    """The arguments that all batches of one cluster run share. `run_id` distinguishes runs in a worker's cache."""

    run_id: str
    image_directory: Path
    library_directory: Path
    settings: RetrievalSettings
    image_count: int


ExtractionResult = ExtractedFile | ImageError


def decode_image(path: Path, content: bytes) -> DecodedImage:
    """Decode the file bytes `content`, or raise an `ImageError`. `path` only names the file in that error."""
    image = open_image(path, _MIN_DECODE_SIZE_PX, content)
    pixels = RESNET50.prepare_pixels(image)
    return DecodedImage(image, pixels, hashlib.sha256(pixels.data).digest())


def get_relative_name(image_directory: Path, path: Path) -> str:
    """Return `path` relative to `image_directory`, with forward slashes, and with "?" for each undecodable byte."""
    return path.relative_to(image_directory).as_posix().encode(errors="replace").decode()


def extract_features(
    image_directory: Path,
    library_directory: Path,
    settings: RetrievalSettings,
    paths: list[Path],
    known_digests: Container[bytes],
) -> Generator[ExtractionResult]:
    """Read and analyse image files on this machine.

    Parameters
    ----------
    image_directory
        The directory that is indexed.
    library_directory
        The library, whose saliency head and valence model are used.
    settings
        The device and the directory of the pretrained weights.
    paths
        The files to read, all under `image_directory`.
    known_digests
        The pixel digests of the images that the library already has. Those images are not analysed again.

    Returns
    -------
    Generator
        For each of `paths` in order, its result, or the error if the file cannot be read.
    """
    extractor = _FeatureExtractor(image_directory, library_directory, settings, len(paths), known_digests)
    return extractor.encoder.map_batches(extractor.extract_batch, paths)


def extract_features_on_cluster(
    cluster: DaskCluster, image_directory: Path, library_directory: Path, settings: RetrievalSettings, paths: list[Path]
) -> tuple[Provider, Generator[ExtractionResult]]:
    """Read and analyse image files on the workers of `cluster`, which must see them under the same paths.

    The other parameters are those of `extract_features`. Every image is analysed, even one that the library has.

    Returns
    -------
    provider
        "cuda" if any worker uses a GPU, and otherwise "cpu".
    results
        For each of `paths` in order, its result, or the error if the file cannot be read.
    """
    cluster.require_readable_paths(
        image_directory, library_directory / SALIENCY_HEAD_FILE, library_directory / VALENCE_MODEL_FILE
    )
    providers_by_worker = cluster.run_on_all_workers(choose_provider, settings.device)
    provider: Provider = "cuda" if "cuda" in providers_by_worker.values() else "cpu"
    job = _WorkerJob(
        run_id=secrets.token_hex(8),
        image_directory=image_directory,
        library_directory=library_directory,
        settings=settings,
        image_count=len(paths),
    )
    batches = itertools.batched(paths, BATCH_SIZE_BY_PROVIDER[provider], strict=False)
    task_arguments = ((batch, job) for batch in batches)
    batch_results = cluster.map_tasks(_extract_on_worker, task_arguments)
    return provider, (result for results in batch_results for result in results)


class _FeatureExtractor:
    """The models of one library, applied to batches of image files. Any thread may use it."""

    def __init__(
        self,
        image_directory: Path,
        library_directory: Path,
        settings: RetrievalSettings,
        image_count: int,
        known_digests: Container[bytes],
    ) -> None:
        self.encoder = ImageEncoder(settings, library_directory / SALIENCY_HEAD_FILE, image_count)
        self._image_directory = image_directory
        self._valence_model = ValenceRegressionModel.read(library_directory / VALENCE_MODEL_FILE)
        self._known_digests = known_digests

    def extract_batch(self, paths: Sequence[Path]) -> list[ExtractionResult]:
        """Return the result or the read error of each of `paths`, in order. Only new images are analysed."""
        results: list[ExtractionResult] = []
        new_files: dict[int, IndexedFile] = {}  # by index in `results`
        new_images: list[DecodedImage] = []
        for path in paths:
            try:
                file, decoded_image = self._read_image_file(path)
            except ImageError as error:
                results.append(error)
                continue
            if file.pixel_digest not in self._known_digests:
                new_files[len(results)] = file
                new_images.append(decoded_image)
            results.append(ExtractedFile(file, analysis=None))
        images = [decoded_image.image for decoded_image in new_images]
        backbone_pixels = [decoded_image.backbone_pixels for decoded_image in new_images]
        outputs = self.encoder.encode_images(images, backbone_pixels)
        for (index, file), image, output in zip(new_files.items(), images, outputs, strict=True):
            results[index] = ExtractedFile(file, self._build_analysis(image, output))
        return results

    def _read_image_file(self, path: Path) -> tuple[IndexedFile, DecodedImage]:
        """Read, hash and decode the file at `path`, or raise an `ImageError`, whose text `index --json` prints."""
        try:
            str(path).encode()  # raises for a path that SQLite could not store as text
            stat = path.stat()
            if stat.st_size > MAX_FILE_BYTES or not path.is_file():
                raise ImageError(f"{path} is not a file of at most {MAX_FILE_BYTES // 10**6} MB. Save it smaller.")
            content = path.read_bytes()
        except UnicodeEncodeError as error:
            raise ImageError(f"The name of {path} is not Unicode. Rename it.") from error
        except OSError as error:
            raise ImageError(f"Cannot read the image {path}: {error.strerror}.") from error
        decoded_image = decode_image(path, content)
        file = IndexedFile(
            path=path,
            relative_name=get_relative_name(self._image_directory, path),
            size_bytes=stat.st_size,
            modified_ns=stat.st_mtime_ns,
            file_digest=hashlib.sha256(content).digest(),
            pixel_digest=decoded_image.pixel_digest,
        )
        decoded_image.image.thumbnail((_MAX_RETAINED_SIZE_PX, _MAX_RETAINED_SIZE_PX))
        return file, decoded_image

    def _build_analysis(self, image: Image.Image, encoder_output: EncoderOutput) -> ImageAnalysis:
        """Convert `encoder_output` to its stored form. `image` is reduced to a thumbnail in place."""
        mean_pooled_features = FEATURE_CODEC.encode(encoder_output.mean_pooled_features)
        saliency_weighted_features = FEATURE_CODEC.encode(encoder_output.compute_weighted_features())
        estimated_valence = self._valence_model.estimate_valence(mean_pooled_features, saliency_weighted_features)
        return ImageAnalysis(
            mean_pooled_features=mean_pooled_features,
            saliency_weighted_features=saliency_weighted_features,
            labels=self.encoder.build_caption(encoder_output),
            estimated_valence=float(estimated_valence),
            thumbnail_jpeg=_encode_thumbnail(image),
            saliency_npy=_encode_float16_npy(encoder_output.saliency),
        )


def _extract_on_worker(paths: list[Path], job: _WorkerJob) -> list[ExtractionResult]:
    """Process one batch of `job`. This is the task that runs on a cluster worker."""
    with _extractor_lock:
        extractor = _get_worker_extractor(job)
    return extractor.extract_batch(paths)


@functools.lru_cache(1)
def _get_worker_extractor(job: _WorkerJob) -> _FeatureExtractor:
    """Return this worker's extractor for `job`. `_extractor_lock` must be held.

    The cache key is the job and not the library's path, because a worker outlives a job, and a later library at the
    same path may have other models.
    """
    return _FeatureExtractor(
        job.image_directory, job.library_directory, job.settings, job.image_count, known_digests=()
    )


def _encode_thumbnail(image: Image.Image) -> bytes:
    """Reduce `image` in place to at most `THUMBNAIL_PX` on each side, and return it as a JPEG file."""
    image.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX), Image.Resampling.BILINEAR, reducing_gap=1.2)
    image.info.clear()  # so that the original's comment and colour profile are not copied
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return buffer.getvalue()


def _encode_float16_npy(values: Float32Array) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, values.astype(np.float16))
    return buffer.getvalue()

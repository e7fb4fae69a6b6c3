"""Compute the saliency map, the features and the ImageNet labels of images, for indexing, search and scoring.

With a ResNet-50 saliency head, one pass through the backbone gives all three.
"""

import itertools
import json
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from affectloop.core.array_types import ByteArray, Float32Array
from affectloop.core.config.settings import SALIENCY_MODELS, RetrievalSettings
from affectloop.core.errors import ModelError
from affectloop.retrieval.locked_property import locked_cached_property
from affectloop.retrieval.models import pretrained_weights
from affectloop.retrieval.models.backbones import BACKBONES, RESNET50, Backbone
from affectloop.retrieval.models.runtime import SHIPPED_DIRECTORY, OnnxNetwork, choose_provider
from affectloop.retrieval.models.saliency_maps import compute_density, resize_map

HEAD_VERSION = 1
# Keys in the ONNX metadata of every saliency head, including those that libraries hold.
HEAD_VERSION_METADATA_KEY = "affectloop_head"
BACKBONE_METADATA_KEY = "trunk"
BATCH_SIZE_BY_PROVIDER = {"cpu": 1, "cuda": 16}
_CAPTION_LABEL_COUNT = 3


class EncoderOutput(NamedTuple):
    """The networks' outputs for one image.

    Attributes
    ----------
    saliency : shape (row, column)
        The logarithm of the predicted fixation density, up to an additive constant.
    feature_map : shape (2048, row, column)
        The output of ResNet-50's last stage, which is coarser than `saliency`.
    logits : shape (1000,)
        The logits of the ImageNet classes.
    """

    saliency: Float32Array
    feature_map: Float32Array
    logits: Float32Array

    @property
    def mean_pooled_features(self) -> Float32Array:
        """The spatial mean of `feature_map`, shape (2048,)."""
        return np.asarray(self.feature_map.mean(axis=(1, 2)))

    def compute_weighted_features(self, fixation_density: Float32Array | None = None) -> Float32Array:
        """Compute the spatial mean of `feature_map`, shape (2048,), weighted by fixation density.

        `fixation_density` is a measured map of the whole image at any resolution. None uses the predicted density.
        """
        if fixation_density is None:
            fixation_density = compute_density(self.saliency)
        _, row_count, column_count = self.feature_map.shape
        weights = resize_map(fixation_density, (column_count, row_count), use_area_average=True)
        return np.asarray(np.einsum("crw,rw->c", self.feature_map, weights / weights.sum()))


def resolve_head_path(model_name: str) -> Path:
    """Return the ONNX file for `model_name`, a shipped head's name or a path. Raise a `ModelError` if it is absent."""
    is_shipped = model_name.lower() in SALIENCY_MODELS
    path = SHIPPED_DIRECTORY / f"{model_name.lower()}.onnx" if is_shipped else Path(model_name)
    if not path.is_file():
        raise ModelError(
            f'There is no saliency model "{model_name}". Choose from {", ".join(SALIENCY_MODELS)}, or name an '
            ".onnx file from `affectloop train saliency`."
        )
    return path


class ImageEncoder:
    """A saliency head with its backbone, and ResNet-50 for the features if that backbone is another.

    Any thread may use it.

    Parameters
    ----------
    settings
        The device and the directory of the pretrained weights.
    head_path
        The saliency head's ONNX file.
    image_count
        The number of images that `map_batches` will process, which determines how the CPU cores are divided. One
        image per core is faster than all cores on each image.

    Attributes
    ----------
    provider
        The device on which the networks run.

    Raises
    ------
    ModelError
        If the head or its backbone cannot be loaded.
    """

    def __init__(self, settings: RetrievalSettings, head_path: Path, image_count: int = 1) -> None:
        self._models_directory = settings.models
        self.provider = choose_provider(settings.device)
        core_count = os.process_cpu_count() or 1
        self._worker_count = max(1, min(core_count, image_count))
        self._thread_count = core_count // self._worker_count
        self._head = OnnxNetwork(head_path, self.provider, self._thread_count)
        if self._head.metadata.get(HEAD_VERSION_METADATA_KEY) != str(HEAD_VERSION):
            raise ModelError(f"{head_path} is not a saliency head for this affectloop. Train it again, or upgrade.")
        self._backbone = BACKBONES[self._head.metadata[BACKBONE_METADATA_KEY]]
        self._networks: dict[str, OnnxNetwork] = {}
        self._get_network(self._backbone)  # loaded now, so that missing weights are reported before any work

    def predict_saliency(self, images: Sequence[Image.Image]) -> list[Float32Array]:
        """Predict the log fixation density of each of the RGB `images`, shape (row, column), up to a constant."""
        pixels = [self._backbone.prepare_pixels(image) for image in images]
        outputs = self._run_backbone(self._backbone, pixels)
        return [output["saliency"] for output in outputs]

    def encode_images(
        self, images: Sequence[Image.Image], pixels: Sequence[ByteArray] | None = None
    ) -> list[EncoderOutput]:
        """Compute the saliency, the feature map and the class logits of each image.

        Parameters
        ----------
        images
            The RGB images.
        pixels
            The result of `RESNET50.prepare_pixels` for each image, if the caller already has it.
        """
        pixels = pixels or [RESNET50.prepare_pixels(image) for image in images]
        outputs = self._run_backbone(RESNET50, pixels)
        if self._backbone is RESNET50:
            saliency_maps = [output["saliency"] for output in outputs]
        else:
            saliency_maps = self.predict_saliency(images)
        return [
            EncoderOutput(saliency=saliency, feature_map=output["stage4"], logits=output["logits"])
            for saliency, output in zip(saliency_maps, outputs, strict=True)
        ]

    def build_caption(self, encoder_output: EncoderOutput) -> str:
        """Join the labels of the three most probable ImageNet classes in `encoder_output`."""
        class_indices = np.argsort(-encoder_output.logits)[:_CAPTION_LABEL_COUNT]
        return ", ".join(self._class_labels[index] for index in class_indices)

    def map_batches[ItemT, ResultT](
        self, process_batch: Callable[[Sequence[ItemT]], list[ResultT]], items: Iterable[ItemT]
    ) -> Generator[ResultT]:
        """Call `process_batch` on batches of `items` in a thread pool, and yield each item's result in order.

        The threads let one batch be decoded while another is in the network. Closing the generator cancels the batches
        that have not started.
        """
        batches = itertools.batched(items, BATCH_SIZE_BY_PROVIDER[self.provider], strict=False)
        pool = ThreadPoolExecutor(self._worker_count)
        try:
            for batch_results in pool.map(process_batch, batches, buffersize=4 * self._worker_count):
                yield from batch_results
        finally:
            pool.shutdown(cancel_futures=True)

    @locked_cached_property
    def _class_labels(self) -> list[str]:
        """Load the first synonym of each ImageNet class, by class index."""
        path = pretrained_weights.fetch_cached_model(pretrained_weights.IMAGENET_LABELS, self._models_directory)
        synonyms_by_index = json.loads(path.read_bytes())["id2label"]
        return [synonyms_by_index[str(index)].split(",")[0] for index in range(len(synonyms_by_index))]

    def _get_network(self, backbone: Backbone) -> OnnxNetwork:
        """Return the network of `backbone`, which is loaded at its first use."""
        if backbone.name not in self._networks:
            network = backbone.load_network(self._models_directory, self.provider, self._thread_count)
            self._networks[backbone.name] = network
        return self._networks[backbone.name]

    def _run_backbone(self, backbone: Backbone, pixels: Sequence[ByteArray]) -> list[dict[str, Any]]:
        """Return each image's outputs by name, with "saliency" if `backbone` is that of the head.

        Images of the same shape run as one batch.
        """
        network = self._get_network(backbone)
        image_outputs: list[dict[str, Any]] = [{} for _ in pixels]
        for shape in {image_pixels.shape for image_pixels in pixels}:
            same_shape_indices = [index for index, image_pixels in enumerate(pixels) if image_pixels.shape == shape]
            batch = np.stack([pixels[index] for index in same_shape_indices])
            outputs = network.run({"pixels": batch})
            if backbone is self._backbone:
                outputs["saliency"] = self._head.run(outputs)["saliency"][:, 0]
            for batch_index, index in enumerate(same_shape_indices):
                image_outputs[index] = {name: values[batch_index] for name, values in outputs.items()}
        return image_outputs

"""The two frozen ImageNet backbones, whose feature maps are the input of the saliency heads, and their input sizes."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from affectloop.core.array_types import ByteArray
from affectloop.retrieval.models import pretrained_weights
from affectloop.retrieval.models.runtime import OnnxNetwork, Provider

_MAX_ASPECT_RATIO = 3.0


class Backbone(NamedTuple):
    """A pretrained convolutional network.

    Attributes
    ----------
    name
        The value of `--trunk`, which a saliency head also stores in its ONNX metadata.
    weights
        The file of pretrained weights.
    input_area_px
        The approximate number of pixels to which every image is resized.
    stride_px
        The side of one cell of the coarsest feature map. Both sides of the input are multiples of it.
    feature_map_channels
        The channel count of each output that a saliency head takes, by output name, finest first.
    """

    name: str
    weights: pretrained_weights.PretrainedFile
    input_area_px: int
    stride_px: int
    feature_map_channels: dict[str, int]

    def prepare_pixels(self, image: Image.Image) -> ByteArray:
        """Resize the RGB `image` to the network's input, shape (row, column, 3).

        Every image gets about the same area. Its aspect ratio is kept up to 3:1, as closely as `stride_px` allows.
        """
        aspect_ratio = min(max(image.width / image.height, 1 / _MAX_ASPECT_RATIO), _MAX_ASPECT_RATIO)
        aspect_scale = math.sqrt(aspect_ratio)
        cells_per_side = math.sqrt(self.input_area_px) / self.stride_px
        width_px = round(cells_per_side * aspect_scale) * self.stride_px
        height_px = round(cells_per_side / aspect_scale) * self.stride_px
        return np.asarray(image.resize((width_px, height_px), Image.Resampling.BICUBIC, reducing_gap=3.0))

    def load_network(self, models_directory: str | None, provider: Provider, thread_count: int = 0) -> OnnxNetwork:
        """Load the network. At its first use, its weights are fetched, converted to ONNX and cached.

        Parameters
        ----------
        models_directory
            The directory of the original weights, or None to download them.
        provider
            The device to run on.
        thread_count
            The number of CPU threads for one inference. 0 uses every core.
        """
        path = pretrained_weights.fetch_cached_model(self.weights, models_directory, self._convert_to_onnx)
        return OnnxNetwork(path, provider, thread_count)

    def _convert_to_onnx(self, weights_path: Path) -> bytes:
        from safetensors.numpy import load_file

        from affectloop.retrieval.models import onnx_builder

        builders_by_name = {"resnet50": onnx_builder.build_resnet50, "vgg16": onnx_builder.build_vgg16}
        build_model = builders_by_name[self.name]
        return build_model(load_file(weights_path))


RESNET50 = Backbone(
    "resnet50",
    pretrained_weights.RESNET50_WEIGHTS,
    input_area_px=384 * 288,
    stride_px=32,
    feature_map_channels={"stage2": 512, "stage3": 1024, "stage4": 2048},
)
VGG16 = Backbone(
    "vgg16",
    pretrained_weights.VGG16_WEIGHTS,
    input_area_px=768 * 576,
    stride_px=64,
    feature_map_channels={"fine": 512, "coarse": 512},
)
BACKBONES = {backbone.name: backbone for backbone in (RESNET50, VGG16)}

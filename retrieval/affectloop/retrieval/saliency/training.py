"""Train a saliency head on the cached feature maps of a frozen backbone, and export it to ONNX.

`affectloop train saliency` uses this module, which needs torch.
"""

import hashlib
import logging
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from affectloop.core.array_types import ByteArray, Float64Array
from affectloop.core.images.fixations import compute_fixation_map
from affectloop.core.images.image_set import open_image
from affectloop.core.io.atomic_write import write_atomically
from affectloop.retrieval.models.backbones import Backbone
from affectloop.retrieval.models.image_encoder import BACKBONE_METADATA_KEY, HEAD_VERSION, HEAD_VERSION_METADATA_KEY
from affectloop.retrieval.models.runtime import OnnxNetwork
from affectloop.retrieval.saliency.fixation_dataset import FixatedImage
from affectloop.retrieval.saliency.heads import CasNetHead, PyramidHead, SaliencyHead

_BATCH_SIZE = 8
_TARGET_CELL_COUNT = 96 * 72  # the resolution at which the loss is computed
_SCALE_SAMPLE_SIZE = 64
_SCALE_FLOOR_FRACTION = 0.2  # of the mean scale, added to each, because some channels are almost always 0
_MIN_SCHEDULE_STEPS = 20
_WARM_UP_FRACTION = 0.15


class LossWeights(NamedTuple):
    """The weight of each saliency metric in the training loss."""

    nss: float
    cc: float
    kl: float


class TrainingRecipe(NamedTuple):
    """The head and the hyperparameters for one backbone, which were chosen on OSIE's validation images.

    Attributes
    ----------
    name
        The stem of the head's file name.
    build_head
        Creates the untrained head from the channel scales and from whether it has channel weighting.
    uses_mirroring
        Whether each image is also used mirrored. That doubles the cost, and hardly improves a 1×1 read-out.
    epoch_count
        The default number of epochs.
    learning_rate, weight_decay
        AdamW's peak learning rate and its weight decay.
    loss_weights
        The weights of the loss's terms.
    """

    name: str
    build_head: Callable[[Sequence[Tensor], bool], SaliencyHead]
    uses_mirroring: bool
    epoch_count: int
    learning_rate: float
    weight_decay: float
    loss_weights: LossWeights


TRAINING_RECIPES = {
    "resnet50": TrainingRecipe(
        name="casnet-resnet",
        build_head=PyramidHead,
        uses_mirroring=True,
        epoch_count=12,
        learning_rate=1e-2,
        weight_decay=0.2,
        loss_weights=LossWeights(nss=0.55, cc=3.0, kl=0.7),
    ),
    "vgg16": TrainingRecipe(
        name="casnet",
        build_head=CasNetHead,
        uses_mirroring=False,
        epoch_count=12,
        learning_rate=2e-3,
        weight_decay=1.5,
        loss_weights=LossWeights(nss=1.0, cc=1.5, kl=0.2),
    ),
}


class TrainingExample(NamedTuple):
    """The input and the targets for one image.

    Attributes
    ----------
    feature_maps_path
        The .npz file of the backbone's feature maps.
    density : shape (row, column)
        The fixations, blurred by one degree of visual angle, and scaled to a sum of 1.
    fixation_counts : shape (row, column)
        The number of fixations in each cell, scaled to a sum of 1.
    """

    feature_maps_path: Path
    density: Tensor
    fixation_counts: Tensor


def generate_examples(
    backbone: Backbone, network: OnnxNetwork, image: FixatedImage, uses_mirroring: bool, cache_directory: Path
) -> Iterator[TrainingExample]:
    """Yield the training example of one image, and optionally that of its mirror image.

    Parameters
    ----------
    backbone, network
        The backbone and its loaded network.
    image
        The image and its fixations.
    uses_mirroring
        Whether to also yield the example that is flipped horizontally.
    cache_directory
        The directory for the feature maps. The backbone is frozen, so they are computed only once.
    """
    pixels = backbone.prepare_pixels(open_image(image.path))
    density, fixation_counts = _build_targets(image, pixels)
    feature_maps_path = _cache_feature_maps(backbone, network, pixels, cache_directory)
    yield TrainingExample(feature_maps_path, density, fixation_counts)
    if uses_mirroring:
        mirrored_pixels = pixels[:, ::-1].copy()
        mirrored_maps_path = _cache_feature_maps(backbone, network, mirrored_pixels, cache_directory)
        yield TrainingExample(mirrored_maps_path, density.flip(1), fixation_counts.flip(1))


def _build_targets(image: FixatedImage, pixels: ByteArray) -> tuple[Tensor, Tensor]:
    """Return the `density` and the `fixation_counts` of `image`, on a grid with the aspect ratio of `pixels`."""
    height_px, width_px, _ = pixels.shape
    cell_px = math.sqrt(height_px * width_px / _TARGET_CELL_COUNT)
    row_count = round(height_px / cell_px)
    column_count = round(width_px / cell_px)
    cells_per_px = np.divide((column_count, row_count), image.fixations.size_px)
    points = (image.points + 0.5) * cells_per_px
    cells_per_degree = image.fixations.px_per_degree * math.sqrt(cells_per_px.prod())
    density = compute_fixation_map(points - 0.5, (column_count, row_count), cells_per_degree)
    x, y = points.T
    bin_edges = (np.arange(row_count + 1), np.arange(column_count + 1))
    fixation_counts, _, _ = np.histogram2d(y, x, bin_edges)
    return _to_normalized_tensor(density), _to_normalized_tensor(fixation_counts)


def _to_normalized_tensor(values: Float64Array) -> Tensor:
    return torch.tensor(values / max(values.sum(), 1e-12), dtype=torch.float32)


def _cache_feature_maps(backbone: Backbone, network: OnnxNetwork, pixels: ByteArray, cache_directory: Path) -> Path:
    """Return the file of the half-precision feature maps of `pixels`, and compute it if it does not exist."""
    pixel_digest = hashlib.sha256(pixels.data).hexdigest()
    path = cache_directory / f"{backbone.name}-{pixel_digest}.npz"
    if not path.exists():
        outputs = network.run({"pixels": pixels[None]})
        feature_maps = [outputs[name][0].astype(np.float16) for name in backbone.feature_map_channels]
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, *feature_maps)
    return path


def train_head(
    recipe: TrainingRecipe,
    has_channel_weighting: bool,
    examples: Sequence[TrainingExample],
    epoch_count: int,
    on_epoch: Callable[[], None],
) -> SaliencyHead:
    """Train a head from a fixed seed, on CUDA if torch has it, and return it on the CPU in evaluation mode.

    Parameters
    ----------
    recipe
        The head and the hyperparameters.
    has_channel_weighting
        Whether the head includes channel weighting.
    examples
        The training set.
    epoch_count
        The number of passes over `examples`.
    on_epoch
        Called after each epoch.
    """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    scales = _estimate_channel_scales(examples)
    head = recipe.build_head(scales, has_channel_weighting).to(device)
    optimiser = torch.optim.AdamW(head.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay)
    batch_count = len(_shuffle_into_batches(examples, rng))
    step_count = max(epoch_count * batch_count, _MIN_SCHEDULE_STEPS)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, recipe.learning_rate, step_count, pct_start=_WARM_UP_FRACTION
    )
    for _ in range(epoch_count):
        for batch in _shuffle_into_batches(examples, rng):
            optimiser.zero_grad()
            logits = head(*_load_feature_maps(batch, device))
            loss = _compute_loss(logits, batch, recipe)
            loss.backward()  # type: ignore[no-untyped-call]
            optimiser.step()
            schedule.step()
        on_epoch()
    return head.cpu().eval()


def _estimate_channel_scales(examples: Sequence[TrainingExample]) -> list[Tensor]:
    """Return, for each feature map, the root mean square of each channel over a sample of `examples`, plus a floor."""
    stride = max(1, len(examples) // _SCALE_SAMPLE_SIZE)
    maps_by_example = [_load_feature_maps([example], "cpu") for example in examples[::stride]]
    scales = []
    for stage_maps in zip(*maps_by_example, strict=True):
        mean_squares = torch.stack([feature_map.square().mean((0, 2, 3)) for feature_map in stage_maps])
        root_mean_squares = mean_squares.mean(0).sqrt()
        scales.append(root_mean_squares + _SCALE_FLOOR_FRACTION * root_mean_squares.mean())
    return scales


def _shuffle_into_batches(examples: Sequence[TrainingExample], rng: np.random.Generator) -> list[list[TrainingExample]]:
    """Divide `examples` at random into batches of one shape each, and return the batches in random order."""
    examples_by_shape = defaultdict(list)
    for index in rng.permutation(len(examples)):
        examples_by_shape[examples[index].density.shape].append(examples[index])
    batches = []
    for same_shape_examples in examples_by_shape.values():
        for start in range(0, len(same_shape_examples), _BATCH_SIZE):
            batches.append(same_shape_examples[start : start + _BATCH_SIZE])
    return [batches[index] for index in rng.permutation(len(batches))]


def _load_feature_maps(batch: Sequence[TrainingExample], device: str) -> list[Tensor]:
    """Load the feature maps of `batch` onto `device`, as one tensor per stage, shape (image, channel, row, column)."""
    example_maps = []
    for example in batch:
        with np.load(example.feature_maps_path) as archive:
            example_maps.append([torch.from_numpy(archive[name]) for name in archive.files])
    stages = (torch.stack(stage) for stage in zip(*example_maps, strict=True))
    return [stacked_maps.to(device, torch.float32, memory_format=torch.channels_last) for stacked_maps in stages]


def _compute_loss(logits: Tensor, batch: Sequence[TrainingExample], recipe: TrainingRecipe) -> Tensor:
    """Compute the weighted Kullback-Leibler divergence (KL) minus the weighted scores NSS and CC, over `batch`.

    The normalised scanpath saliency (NSS) alone would make the maps too sharp, and the correlation coefficient (CC)
    alone too smooth. KL constrains the regions of low density.
    """

    def standardize_maps(maps: Tensor) -> Tensor:
        return (maps - maps.mean(1, keepdim=True)) / (maps.std(1, keepdim=True) + 1e-12)

    density = torch.stack([example.density for example in batch]).flatten(1).to(logits.device)
    fixation_counts = torch.stack([example.fixation_counts for example in batch]).flatten(1).to(logits.device)
    upsampled_logits = functional.interpolate(logits.contiguous(), size=batch[0].density.shape, mode="bicubic")
    log_density = upsampled_logits.flatten(1).log_softmax(1)
    predicted = standardize_maps(log_density.exp())
    nss = (predicted * fixation_counts).sum(1).mean()
    cc = (predicted * standardize_maps(density)).mean()
    kl = functional.kl_div(log_density, density, reduction="batchmean")
    weights = recipe.loss_weights
    return weights.kl * kl - weights.nss * nss - weights.cc * cc


def export_head(head: SaliencyHead, backbone: Backbone, examples: Sequence[TrainingExample], path: Path) -> None:
    """Write a trained head as an ONNX model that accepts any number of images of any size.

    Parameters
    ----------
    head
        The head, in evaluation mode.
    backbone
        Its backbone, whose name is stored in the model's metadata.
    examples
        The training set, whose first example is the input for tracing.
    path
        The file to write.
    """
    example_batch = [examples[0], examples[0]]  # two, because torch treats a dimension of size 1 as constant
    example_inputs = tuple(feature_map.contiguous() for feature_map in _load_feature_maps(example_batch, "cpu"))
    dynamic_dimension = torch.export.Dim.AUTO
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter triggers torch's own deprecation warnings
        program = torch.onnx.export(
            head,
            example_inputs,
            input_names=list(backbone.feature_map_channels),
            output_names=["saliency"],
            dynamic_shapes=[{0: dynamic_dimension, 2: dynamic_dimension, 3: dynamic_dimension} for _ in example_inputs],
            opset_version=18,
            verbose=False,
        )
    assert program
    model = program.model_proto
    protos: list[Any] = [model, model.graph, *model.graph.node, *model.graph.value_info, *model.graph.input]
    for proto in protos:
        del proto.metadata_props[:]  # they hold stack traces with local file paths
    model.metadata_props.add(key=HEAD_VERSION_METADATA_KEY, value=str(HEAD_VERSION))
    model.metadata_props.add(key=BACKBONE_METADATA_KEY, value=backbone.name)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())

"""The workflows of `affectloop score-saliency` and `train saliency`.

The fixations come from a table, from recorded sessions, or from the EMOd data set.
"""

import importlib.util
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import numpy as np
from rich.table import Table
from rich.text import Text

from affectloop.console.table_rendering import render_table
from affectloop.console.workflows.gaze_analysis import format_sentiment_effects, load_gaze_inputs
from affectloop.core.config.settings import RetrievalSettings
from affectloop.core.errors import ImageError, ModelError, TableError
from affectloop.core.images.image_names import normalize_image_name
from affectloop.core.io.terminal_text import escape_control_characters
from affectloop.retrieval import (
    BACKBONES,
    SALIENCY_METRICS,
    FixatedImage,
    ImageEncoder,
    choose_provider,
    match_fixated_images,
    read_fixation_table,
    resolve_head_path,
    score_images,
    split_dataset,
)
from affectloop.stimulus import (
    ObjectOutline,
    SentimentEffects,
    compute_sentiment_effects,
    match_outlines,
    score_objects,
)

BASELINE_MODEL_NAME = "mean fixation map"
_MIN_TRAINING_IMAGES = 20
_TRAINING_MODULES = ("torch", "onnxscript")
_METRIC_TITLES = ("AUC-Judd", "AUC-Borji", "sAUC", "NSS", "IG", "CC", "SIM", "EMD", "KL")  # as in SALIENCY_METRICS
OutlinesByImage = dict[str, list[ObjectOutline]]
ProgressCallback = Callable[[int, int], None]


class ModelScores(msgspec.Struct):
    """The scores of one saliency model. The field names are keys of `--json`.

    Attributes
    ----------
    mean, se
        By metric, the mean over the images and its standard error.
    emotion
        How the predicted attention to objects depends on their sentiment (Fan et al., 2018, section 5.5). None without
        outlines, and for the baseline.
    """

    mean: dict[str, float]
    se: dict[str, float]
    emotion: SentimentEffects | None


class SaliencyScores(msgspec.Struct):
    """The number of images scored, the device that ran the networks, and the scores by model name."""

    pictures: int
    provider: str
    models: dict[str, ModelScores]


def read_fixation_dataset(
    image_directory: Path, input_paths: Sequence[Path], objects_path: Path | None, px_per_degree: float | None
) -> tuple[list[FixatedImage], OutlinesByImage]:
    """Read fixations, and match them to image files and to object outlines.

    Parameters
    ----------
    image_directory
        The directory of the image files.
    input_paths
        One table of fixations, or session directories, or EMOd's directory.
    objects_path
        The file of object outlines. If it is None, only EMOd has outlines.
    px_per_degree
        The pixels per degree of visual angle, for a table. None selects the default of `read_fixation_table`.

    Returns
    -------
    images
        The images that have fixations.
    outlines
        Their object outlines by normalised image name, or an empty dictionary.

    Raises
    ------
    TableError, ImageError
        If an input is invalid, or matches no image in `image_directory`.
    """
    if len(input_paths) == 1 and not input_paths[0].is_dir():
        image_fixations = read_fixation_table(input_paths[0], image_directory, px_per_degree)
    else:
        image_fixations, objects_path, _ = load_gaze_inputs(input_paths, objects_path)
    fixated_images = match_fixated_images(image_directory, image_fixations)
    if not objects_path:
        return fixated_images, {}
    image_names = (image.fixations.image for image in fixated_images)
    outlines, _ = match_outlines(objects_path, image_names)
    if not outlines:
        example_name = fixated_images[0].path.name
        raise TableError(f'{objects_path} outlines nothing in the images with fixations, such as "{example_name}".')
    return fixated_images, outlines


def score_models(
    images: Sequence[FixatedImage],
    model_names: Sequence[str],
    settings: RetrievalSettings,
    outlines: OutlinesByImage | None = None,
    progress: ProgressCallback = lambda done, total: None,
) -> SaliencyScores:
    """Score saliency models and a baseline, which predicts each image from the fixations on all other images.

    Parameters
    ----------
    images
        The images with their fixations.
    model_names
        The names of shipped heads, or paths of ONNX files.
    settings
        The device and the directory of the pretrained weights.
    outlines
        The object outlines by normalised image name, for the analysis by sentiment.
    progress
        Called after each model has scored an image, with the number of steps done and the total.
    """
    head_paths = {name: resolve_head_path(name) for name in model_names}
    advance_progress = _create_progress_counter(progress, len(images) * (len(head_paths) + 1))
    scores_by_model = {}
    for name, head_path in head_paths.items():
        encoder = ImageEncoder(settings, head_path, len(images))
        scores_by_model[name] = _score_model(encoder, images, outlines or {}, advance_progress)
        del encoder  # so that two backbones are never in memory at once
    scores_by_model[BASELINE_MODEL_NAME] = _score_model(None, images, {}, advance_progress)
    return SaliencyScores(pictures=len(images), provider=choose_provider(settings.device), models=scores_by_model)


def _create_progress_counter(progress: ProgressCallback, step_count: int) -> Callable[[], None]:
    """Return a function that reports to `progress` that one more of `step_count` steps is done."""
    counter = itertools.count(1)
    return lambda: progress(next(counter), step_count)


def _score_model(
    encoder: ImageEncoder | None,
    images: Sequence[FixatedImage],
    outlines: OutlinesByImage,
    advance_progress: Callable[[], None],
) -> ModelScores:
    """Score `encoder`, or the baseline if it is None, and summarise the scores over `images`."""
    metric_rows = []
    object_scores = []
    for image, predicted_map, scores in score_images(encoder, images):
        metric_rows.append([scores[metric] for metric in SALIENCY_METRICS])
        image_outlines = outlines.get(normalize_image_name(image.fixations.image))
        if image_outlines:
            object_scores += score_objects(image.fixations, image_outlines, predicted_map)
        advance_progress()
    means = np.mean(metric_rows, axis=0)
    standard_errors = np.std(metric_rows, axis=0, ddof=1) / np.sqrt(len(metric_rows))
    sentiment_effects = None
    if object_scores:
        # The first fixations are the observers' and not the model's, so they are omitted.
        sentiment_effects = msgspec.structs.replace(compute_sentiment_effects(object_scores), first_fixations={})
    return ModelScores(
        mean=dict(zip(SALIENCY_METRICS, means.tolist(), strict=True)),
        se=dict(zip(SALIENCY_METRICS, standard_errors.tolist(), strict=True)),
        emotion=sentiment_effects,
    )


def train_saliency_heads(
    images: Sequence[FixatedImage],
    backbone_name: str,
    epoch_count: int | None,
    output_directory: Path,
    settings: RetrievalSettings,
    progress: ProgressCallback = lambda done, total: None,
) -> SaliencyScores:
    """Train a head with channel weighting and one without, and return their scores on the validation set.

    Parameters
    ----------
    images
        The images with their fixations, which `split_dataset` divides. The test set is not used.
    backbone_name
        A key of `BACKBONES`.
    epoch_count
        The number of epochs, or None for that of the backbone's recipe.
    output_directory
        The directory for the two ONNX files, and for the cached feature maps in `maps`.
    settings
        The device and the directory of the pretrained weights.
    progress
        Called after each training image's feature maps and after each epoch, with the steps done and the total.

    Raises
    ------
    ModelError
        If torch is not installed, a head's file already exists, or `output_directory` cannot be written.
    ImageError
        If there are too few images.
    """
    if not all(map(importlib.util.find_spec, _TRAINING_MODULES)):
        raise ModelError("Training needs torch. Run `python start.py install train` in affectloop's directory.")
    if len(images) < _MIN_TRAINING_IMAGES:
        raise ImageError(
            f"Training needs at least {_MIN_TRAINING_IMAGES} images with fixations, but has {len(images)}."
        )
    from affectloop.retrieval import TRAINING_RECIPES, TrainingExample, export_head, generate_examples, train_head

    backbone = BACKBONES[backbone_name]
    recipe = TRAINING_RECIPES[backbone_name]
    dataset_split = split_dataset(images)
    weighted_head_path = output_directory / f"{recipe.name}.onnx"
    unweighted_head_path = output_directory / f"n-{recipe.name}.onnx"
    head_paths = (weighted_head_path, unweighted_head_path)
    for path in head_paths:
        if path.exists():
            raise ModelError(f"{path} exists, and a model is never overwritten. Remove it, or choose another --out.")
    network = backbone.load_network(settings.models, choose_provider(settings.device))
    epoch_count = epoch_count or recipe.epoch_count
    advance_progress = _create_progress_counter(progress, len(dataset_split.training) + len(head_paths) * epoch_count)
    cache_directory = output_directory / "maps"
    examples: list[TrainingExample] = []
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        for image in dataset_split.training:
            examples += generate_examples(backbone, network, image, recipe.uses_mirroring, cache_directory)
            advance_progress()
        for path in head_paths:
            has_channel_weighting = path == weighted_head_path
            head = train_head(recipe, has_channel_weighting, examples, epoch_count, advance_progress)
            export_head(head, backbone, examples, path)
    except OSError as error:
        raise ModelError(f"Cannot write to {output_directory}: {error.strerror}. Choose another --out.") from error
    return score_models(dataset_split.validation, [str(path) for path in head_paths], settings)


def format_saliency_scores(scores: SaliencyScores) -> str:
    """Format `scores` for the terminal: a table of the metrics by model, and each model's sentiment effects."""
    table = Table("", box=None, padding=0)
    for title in _METRIC_TITLES:
        table.add_column(title, justify="right", min_width=10)
    for name, model_scores in scores.models.items():
        table.add_row(escape_control_characters(name), *_format_metric_cells(model_scores.mean))
        table.add_row(Text("standard error", justify="right"), *_format_metric_cells(model_scores.se))
    heading = f"{scores.pictures:,} pictures, on the {scores.provider.upper()}. For EMD and KL, lower is better."
    paragraphs = [heading, render_table(table)]
    for name, model_scores in scores.models.items():
        if model_scores.emotion:
            effects = format_sentiment_effects(model_scores.emotion)
            paragraphs.append(f"Objects by sentiment, as {name} predicts them\n{effects}")
    return "\n\n".join(paragraphs)


def _format_metric_cells(values_by_metric: dict[str, float]) -> list[str]:
    return [f"{values_by_metric[metric]:.3f}" for metric in SALIENCY_METRICS]

"""Write each image's predicted fixation density as an array and as a heat map overlay, for `affectloop saliency`."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from affectloop.core.config.settings import RetrievalSettings
from affectloop.core.errors import ImageError
from affectloop.core.images.image_set import list_image_files, open_image
from affectloop.retrieval.models.image_encoder import ImageEncoder, resolve_head_path
from affectloop.retrieval.models.saliency_maps import compute_density, render_overlay


class MapExportReport(NamedTuple):
    """The number of images exported, the error message of each unreadable one, and the device: "CPU" or "CUDA"."""

    image_count: int
    error_messages: list[str]
    device: str


def export_saliency_maps(
    image_paths: Sequence[Path],
    output_directory: Path,
    settings: RetrievalSettings,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> MapExportReport:
    """Write the density `<stem>.npy` and the overlay `<stem>.png` of each image, at the image's size.

    No image of the user's is overwritten, and an unreadable image does not stop the export of the others.

    Parameters
    ----------
    image_paths
        Image files, or directories of them.
    output_directory
        The directory to write to, which is created if necessary.
    settings
        The saliency model, the device and the directory of the pretrained weights.
    progress
        Called after each image with the number of images done and the total.

    Raises
    ------
    ImageError
        If no image can be read, two have the same stem, or `output_directory` cannot be written.
    """
    paths = _expand_directories(image_paths)
    if not paths:
        raise ImageError(f"There are no images in {image_paths[0]}. Name image files, or a directory that has some.")
    stems = _assign_output_stems(paths)
    input_paths = {path.resolve() for path in paths}
    overlay_paths = {path: _choose_overlay_path(output_directory, stem, input_paths) for path, stem in stems.items()}
    encoder = ImageEncoder(settings, resolve_head_path(settings.saliency), len(stems))

    def export_batch(batch: Sequence[Path]) -> list[str | None]:
        """Export the images of `batch`, and return the error message of each, or None if it has none."""
        images_by_path = {}
        errors_by_path = {}
        for path in batch:
            try:
                images_by_path[path] = open_image(path)
            except ImageError as error:
                errors_by_path[path] = str(error)
        saliency_maps = encoder.predict_saliency(list(images_by_path.values()))
        for (path, image), saliency in zip(images_by_path.items(), saliency_maps, strict=True):
            output_directory.mkdir(parents=True, exist_ok=True)
            np.save(output_directory / f"{stems[path]}.npy", compute_density(saliency, image.size))
            render_overlay(image, saliency).save(overlay_paths[path], compress_level=1)
        return [errors_by_path.get(path) for path in batch]

    error_messages = []
    try:
        with contextlib.closing(encoder.map_batches(export_batch, stems)) as results:
            for done_count, error_message in enumerate(results, 1):
                if error_message:
                    error_messages.append(error_message)
                progress(done_count, len(stems))
    except OSError as error:
        raise ImageError(f"Cannot write to {output_directory}: {error.strerror}. Choose another --out.") from error
    exported_count = len(stems) - len(error_messages)
    if not exported_count:
        raise ImageError("\n".join(error_messages))
    return MapExportReport(exported_count, error_messages, encoder.provider.upper())


def _expand_directories(paths: Sequence[Path]) -> list[Path]:
    """Return `paths` with each directory replaced by the image files under it."""
    file_paths = []
    for path in paths:
        file_paths += list_image_files(path) if path.is_dir() else [path]
    return file_paths


def _assign_output_stems(paths: list[Path]) -> dict[Path, str]:
    """Return the stem of each distinct file. Raise an `ImageError` if two have the same stem, ignoring case."""
    paths_by_stem: dict[str, Path] = {}
    for path in paths:
        first_path = paths_by_stem.setdefault(path.stem.casefold(), path)
        if first_path.resolve() != path.resolve():
            raise ImageError(f"{first_path} and {path} would both give {path.stem}.npy. Give each its own --out.")
    return {path: path.stem for path in paths_by_stem.values()}


def _choose_overlay_path(output_directory: Path, stem: str, input_paths: set[Path]) -> Path:
    """Return `<stem>.png`, or `<stem>.overlay.png` if the former may be an image of the user's.

    An overlay from an earlier export is recognised by the `<stem>.npy` beside it.
    """
    path = output_directory / f"{stem}.png"
    suffixed_path = output_directory / f"{stem}.overlay.png"
    if path.resolve() in input_paths or suffixed_path.exists():
        return suffixed_path
    density_path = output_directory / f"{stem}.npy"
    if path.exists() and not density_path.exists():
        return suffixed_path
    return path

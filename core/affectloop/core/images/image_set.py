"""Reading an image set for presentation or indexing: an image directory, its norms and an exclusion list."""

import io
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from affectloop.core.config.settings import NormsColumns
from affectloop.core.errors import ImageError
from affectloop.core.images.exclusion_list import Exclusions, find_excluded_images
from affectloop.core.images.image_names import (
    IMAGE_SUFFIXES,
    ImageIndex,
    build_short_names,
    describe_ambiguity,
    normalize_image_name,
)
from affectloop.core.images.norms import Norm, Norms, read_norms

# Pillow detects formats by content. Without this list, it would run Ghostscript on a PostScript file named .jpg.
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF")
_VALIDATION_SIZE_PX = 64


@dataclass(frozen=True)
class StimulusImage:
    """An image file with its normative valence and arousal, which range from -1 to 1 and are None if it is unrated."""

    name: str
    path: Path
    valence: float | None = None
    arousal: float | None = None


@dataclass
class ImageSet:
    """The usable images of a directory, and the names of those that are not used.

    Attributes
    ----------
    images
        The usable images, sorted by normalised name.
    missing
        The names in the norms that have no file.
    broken
        The files that cannot be decoded.
    unrated
        The files that are not in the norms.
    excluded
        The files that the exclusion list matches.
    notes
        How the rating scale was chosen.
    """

    images: list[StimulusImage]
    missing: list[str] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)
    unrated: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def list_problems(self) -> list[str]:
        """Return the notes, and a line for the operator about each kind of unused image."""
        names_by_problem = {
            "In the norms but not in the directory": self.missing,
            "Broken, and left out": self.broken,
            "Without norms, and left out": self.unrated,
            "Excluded": self.excluded,
        }
        problem_lines = [
            f"{problem} ({len(names)}): {', '.join(names)}" for problem, names in names_by_problem.items() if names
        ]
        return [*self.notes, *problem_lines]


def open_image(path: Path, min_decoded_size_px: int | None = None, content: bytes | None = None) -> Image.Image:
    """Decode an image as it should be displayed: rotated by its EXIF orientation, in RGB, with transparency over black.

    Parameters
    ----------
    path
        The image file.
    min_decoded_size_px
        Allows a JPEG to be decoded at a reduced size with at least this width and height, which is much faster.
    content
        The file's bytes, if they were already read or uploaded. `path` is then used only in the error message.

    Raises
    ------
    ImageError
        If the file cannot be read or decoded.
    """
    try:
        with Image.open(path if content is None else io.BytesIO(content), formats=_PILLOW_FORMATS) as source_image:
            if min_decoded_size_px:
                source_image.draft("RGB", (min_decoded_size_px, min_decoded_size_px))
            image = ImageOps.exif_transpose(source_image)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
        return image.convert("RGB")
    except Exception as error:  # a damaged file can make a decoder raise almost anything
        cause = "it is not an image file" if isinstance(error, UnidentifiedImageError) else str(error)
        raise ImageError(f"Cannot read the image {path}: {cause.rstrip('.')}. Replace or exclude it.") from error


def read_image_set(
    directory: Path,
    norms_path: Path | None = None,
    scale: tuple[float, float] | None = None,
    exclusion_list_path: Path | None = None,
    skip_validation: bool = False,
    columns: NormsColumns | None = None,
) -> ImageSet:
    """List the images in a directory with their ratings.

    Every image is decoded once, so that a broken file is found before the session starts.

    Parameters
    ----------
    directory
        The image directory, which is searched recursively.
    norms_path
        The norms file. If it is given, an image without a rating is not used.
    scale, columns
        See `read_norms`.
    exclusion_list_path
        The list of images that must not be used.
    skip_validation
        Return every image that is not excluded, with or without a rating, and decode none.

    Raises
    ------
    ImageError
        If there are no images, if a name is ambiguous, or if an entry of the exclusion list matches nothing.
    TableError
        If the norms or the exclusion list cannot be read.
    """
    files = map_image_files_by_name(directory)
    image_index = index_image_files(directory, files.values())
    norms = read_norms(norms_path, scale, columns) if norms_path else Norms()
    ratings, matches = norms.match_images(image_index)
    exclusions = Exclusions(paths=set(), rated_names=set())
    if exclusion_list_path:
        exclusions = find_excluded_images(exclusion_list_path, image_index, matches.missing)
    missing = [name for name in matches.missing if name not in exclusions.rated_names]
    image_set = ImageSet([], missing=missing, notes=norms.notes)
    for name, path in files.items():
        key = str(path.absolute())
        if key in exclusions.paths:
            image_set.excluded.append(name)
        elif key in matches.ambiguous and not skip_validation:
            raise ImageError(describe_ambiguity(str(norms_path), matches, key))
        elif norms_path and key not in ratings and not skip_validation:
            image_set.unrated.append(name)
        else:
            image_set.images.append(_build_stimulus_image(name, path, ratings.get(key)))
    if not skip_validation:
        _remove_broken_images(image_set)
    return image_set


def _remove_broken_images(image_set: ImageSet) -> None:
    """Decode `image_set.images` in parallel, and move those that fail to `image_set.broken`."""
    candidates = image_set.images
    image_set.images = []
    with ThreadPoolExecutor() as pool:
        decodable_flags = pool.map(_is_decodable, [image.path for image in candidates])
        for image, is_decodable in zip(candidates, decodable_flags, strict=True):
            if is_decodable:
                image_set.images.append(image)
            else:
                image_set.broken.append(image.name)


def _build_stimulus_image(name: str, path: Path, norm: Norm | None) -> StimulusImage:
    return StimulusImage(name, path, norm.valence, norm.arousal) if norm else StimulusImage(name, path)


def _is_decodable(path: Path) -> bool:
    try:
        open_image(path, min_decoded_size_px=_VALIDATION_SIZE_PX)
    except ImageError:
        return False
    return True


def list_image_files(directory: Path) -> list[Path]:
    """Return the sorted paths of the image files in `directory` and its subdirectories.

    Hidden files and directories are skipped, because macOS and file servers create them for metadata and thumbnails.
    """
    paths: list[Path] = []
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if not name.startswith((".", "@eaDir"))]
        for name in names:
            if name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith("."):
                paths.append(Path(parent, name))
    return sorted(paths)


def map_image_files_by_name(directory: Path) -> dict[str, Path]:
    """Return the image files in `directory` by the names that sessions and libraries use, sorted by normalised name.

    Raises
    ------
    ImageError
        If there are no images, or if two have the same normalised name.
    """
    paths = list_image_files(directory)
    if not paths:
        raise ImageError(f"There are no images in {directory}. Set stimulus.pictures in lab.toml to their directory.")
    names = build_short_names([path.relative_to(directory).as_posix() for path in paths])
    files_by_key: dict[str, tuple[str, Path]] = {}
    for name, path in zip(names, paths, strict=True):
        key = normalize_image_name(name)
        if key in files_by_key:
            _, other_path = files_by_key[key]
            raise ImageError(
                f"{other_path} and {path} have the same name, so norms cannot distinguish them. Remove one."
            )
        files_by_key[key] = (name, path)
    return dict(files_by_key[key] for key in sorted(files_by_key))


def map_image_files_by_key(directory: Path) -> dict[str, Path]:
    """Return the image files in `directory` by their `normalize_image_name` keys."""
    return {normalize_image_name(name): path for name, path in map_image_files_by_name(directory).items()}


def index_image_files(directory: Path, paths: Iterable[Path]) -> ImageIndex:
    """Index the files in `directory` by their absolute paths."""
    return ImageIndex({str(path.absolute()): path.relative_to(directory).as_posix() for path in paths})

"""Match recorded fixations to image files, and split them into sets for training and scoring saliency heads."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from affectloop.core.array_types import Float64Array
from affectloop.core.errors import ImageError, TableError
from affectloop.core.images.fixations import ImageFixations
from affectloop.core.images.image_names import ImageMatches, describe_ambiguity, normalize_image_name
from affectloop.core.images.image_set import index_image_files, map_image_files_by_name, open_image
from affectloop.core.images.norms_formats import IMAGE_COLUMNS
from affectloop.core.io.text_table import read_table

DEFAULT_IMAGE_SIZE_DEG = 100 / 3  # the longer side of OSIE's images, assumed for a table without a scale
_MAX_NORMALIZED_COORDINATE = 1.5  # a table without a larger value is assumed to hold fractions of the image's size
_MAX_OUTSIDE_FRACTION = 0.1


class FixatedImage(NamedTuple):
    """An image file and the fixations on it.

    Attributes
    ----------
    path
        The image file.
    fixations
        All its fixations by viewing, and its size and scale.
    points : shape (fixation, 2)
        The (x, y) in pixels of the fixations that are inside the image.
    """

    path: Path
    fixations: ImageFixations
    points: Float64Array


class DatasetSplit(NamedTuple):
    """The disjoint sets of images for training, for choosing hyperparameters, and for the final score."""

    training: list[FixatedImage]
    validation: list[FixatedImage]
    test: list[FixatedImage]


class _ImageFile(NamedTuple):
    """An image file, and the name that sessions and libraries use for it."""

    name: str
    path: Path


def read_fixation_table(path: Path, image_directory: Path, px_per_degree: float | None = None) -> list[ImageFixations]:
    """Read a table of fixations, and return those of each image in `image_directory` as a single viewing.

    Parameters
    ----------
    path
        A table with the columns `image`, `x` and `y`, in pixels from the image's top left corner.
    image_directory
        The directory of the image files.
    px_per_degree
        The pixels per degree of visual angle. None assumes that an image's longer side spans `DEFAULT_IMAGE_SIZE_DEG`.

    Raises
    ------
    TableError
        If the table is invalid, empty or not in pixels, or one of its names matches several files.
    ImageError
        If it names no image in `image_directory`.
    """
    points_by_name = _read_points_by_name(path)
    files, matches = _match_files(image_directory, points_by_name, path)
    image_fixations = []
    for image_path, names in matches.names.items():
        file = files[image_path]
        size_px = open_image(file.path).size
        image_px_per_degree = px_per_degree or max(size_px) / DEFAULT_IMAGE_SIZE_DEG
        points = np.vstack([points_by_name[name] for name in names])
        image_fixations.append(ImageFixations(normalize_image_name(file.name), size_px, image_px_per_degree, [points]))
    if not image_fixations:
        raise _build_no_match_error(image_directory, normalize_image_name(matches.missing[0]))
    return image_fixations


def _read_points_by_name(path: Path) -> dict[str, list[tuple[float, float]]]:
    """Read the (x, y) of each row of the table at `path`, by image name as the table spells it."""
    table = read_table(path, _has_required_columns, "image, x and y")
    image_column = table.find_column(IMAGE_COLUMNS) or 0
    x_column = table.find_column(["x"]) or 0
    y_column = table.find_column(["y"]) or 0
    points_by_name = defaultdict(list)
    has_pixel_coordinates = False
    for line_number, row in table.rows:
        image_name = table.get_required_text(line_number, row, image_column)
        x = table.parse_number(line_number, row, x_column)
        y = table.parse_number(line_number, row, y_column)
        points_by_name[image_name].append((x, y))
        if abs(x) > _MAX_NORMALIZED_COORDINATE or abs(y) > _MAX_NORMALIZED_COORDINATE:
            has_pixel_coordinates = True
    if not points_by_name:
        raise TableError(f"{path} has a header and no fixations. Add a row for each.")
    if not has_pixel_coordinates:
        raise TableError(
            f"{path} has no x or y beyond ±{_MAX_NORMALIZED_COORDINATE}. Give them in pixels from the image's top "
            "left corner, not as fractions of its size."
        )
    return points_by_name


def _has_required_columns(column_keys: set[str]) -> bool:
    return {"x", "y"} <= column_keys and not column_keys.isdisjoint(IMAGE_COLUMNS)


def _build_no_match_error(image_directory: Path, example_name: str) -> ImageError:
    return ImageError(f'No image in {image_directory} has fixations: they are on others, such as "{example_name}".')


def _match_files(
    directory: Path, names: Iterable[str], origin: Path | str
) -> tuple[dict[str, _ImageFile], ImageMatches]:
    """Return the image files in `directory` by absolute path, and which of `names` refer to each path.

    A name that matches several files raises a `TableError`, in which `origin` is the source of `names`.
    """
    paths_by_name = map_image_files_by_name(directory)
    matches = index_image_files(directory, paths_by_name.values()).match_names(names)
    if matches.ambiguous:
        raise TableError(describe_ambiguity(origin, matches, min(matches.ambiguous)))
    files = {str(path.absolute()): _ImageFile(name, path) for name, path in paths_by_name.items()}
    return files, matches


def match_fixated_images(image_directory: Path, image_fixations: Sequence[ImageFixations]) -> list[FixatedImage]:
    """Pair `image_fixations` with their files in `image_directory`, omitting images without a fixation inside them.

    Raises
    ------
    ImageError
        If no image in `image_directory` has fixations.
    TableError
        If a name matches several files, or more than 10% of the fixations are outside their images.
    """
    image_names = (fixations.image for fixations in image_fixations)
    files, matches = _match_files(image_directory, image_names, "The fixations")
    paths_by_name = {}
    for absolute_path, names in matches.names.items():
        for name in names:
            paths_by_name[name] = files[absolute_path].path
    fixated_images = []
    fixation_count = 0
    for fixations in image_fixations:
        path = paths_by_name.get(fixations.image)
        if not path:
            continue
        points = np.vstack(fixations.viewings)
        fixation_count += len(points)
        is_inside = ((points >= -0.5) & (points < fixations.size_px)).all(axis=1)
        if is_inside.any():
            fixated_images.append(FixatedImage(path, fixations, points[is_inside]))
    if not fixation_count:
        raise _build_no_match_error(image_directory, image_fixations[0].image)
    inside_count = sum(len(image.points) for image in fixated_images)
    outside_fraction = 1 - inside_count / fixation_count
    if outside_fraction > _MAX_OUTSIDE_FRACTION:
        raise TableError(
            f"{outside_fraction:.0%} of the fixations lie outside their images. Give x as the column and y as the row, "
            "in the image file's pixels from its top left corner."
        )
    return fixated_images


def split_dataset(images: Sequence[FixatedImage]) -> DatasetSplit:
    """Assign a sixth of `images` to the test set and a tenth to the validation set, by a hash of their names."""
    shuffled_images = sorted(images, key=_hash_image_name)
    test_end = len(images) // 6
    validation_end = test_end + len(images) // 10
    return DatasetSplit(
        training=shuffled_images[validation_end:],
        validation=shuffled_images[test_end:validation_end],
        test=shuffled_images[:test_end],
    )


def _hash_image_name(image: FixatedImage) -> bytes:
    name = normalize_image_name(image.fixations.image)
    return hashlib.sha256(name.encode()).digest()

"""Read the gaze analysis's fixations and object outlines, from the EMOd data set or from a lab's own files."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from affectloop.core.array_types import Float64Array
from affectloop.core.bus.journal import read_journal
from affectloop.core.errors import TableError
from affectloop.core.events import Viewing
from affectloop.core.images.fixations import ImageFixations
from affectloop.core.images.image_names import ImageIndex, describe_ambiguity, normalize_image_name
from affectloop.core.io.matlab import read_matlab
from affectloop.core.io.text_table import TextTable, read_table
from affectloop.core.session.directory import JOURNAL_FILE

SENTIMENTS = ("negative", "neutral", "positive")
EMOD_FIXATIONS_FILE_NAME = "fixations1019_renamed.mat"
EMOD_OUTLINES_FILE_NAME = "AllLabelData1019.mat"
_EMOD_IMAGE_SIZE_PX = (1024, 768)
_EMOD_PX_PER_DEGREE = 26.3
_DEFAULT_CATEGORY = "Other"
_MIN_CORNER_COUNT = 3
_COORDINATE_PATTERN = re.compile(r"-?\d+(\.\d+)?")


@dataclass(frozen=True)
class ObjectOutline:
    """An annotated object in an image.

    Attributes
    ----------
    name
        A free-text name, which may be empty.
    sentiment
        One of `SENTIMENTS`.
    category
        The object's semantic category, which is a factor of the ANOVA.
    corners : shape (corner, 2)
        The polygon's x and y, in pixels from the image's top left.
    reference_size_px
        The image size that `corners` refer to, or None for the size of the image file.
    """

    name: str
    sentiment: str
    category: str
    corners: Float64Array
    reference_size_px: tuple[int, int] | None = None


class MatchedOutlines(NamedTuple):
    """An outline file's entries, matched to a set of images.

    Attributes
    ----------
    outlines_by_key
        The outlines of each matched image, by its normalised name (see `normalize_image_name`).
    unmatched_names
        The image names in the file that match no image.
    """

    outlines_by_key: dict[str, list[ObjectOutline]]
    unmatched_names: list[str]


def read_emod_fixations(path: Path) -> list[ImageFixations]:
    """Return the fixations on each image in EMOd's MATLAB file at `path`."""
    fixations_per_image = []
    for image_entry in read_matlab(path, "fixations1019")[0]:
        # In EMOd, fix_x is the row and fix_y is the column.
        viewings = [
            np.column_stack([subject["fix_y"], subject["fix_x"]]).astype(np.float64)
            for subject in _ensure_list(image_entry["subjects"])
        ]
        image_fixations = ImageFixations(image_entry["img"], _EMOD_IMAGE_SIZE_PX, _EMOD_PX_PER_DEGREE, viewings)
        fixations_per_image.append(image_fixations)
    return fixations_per_image


def read_session_fixations(session_directories: Iterable[Path]) -> list[ImageFixations]:
    """Return the fixations on each image, pooled over the journals in `session_directories`.

    Only viewings that ran for their full duration count. Viewings of an image with identical fixations, as in a session
    and its replay, count once.
    """
    viewings_by_key: dict[str, list[Viewing]] = defaultdict(list)
    for directory in session_directories:
        for event in read_journal(directory / JOURNAL_FILE):
            if isinstance(event, Viewing) and event.ending == "shown" and event.fixations:
                viewings = viewings_by_key[normalize_image_name(event.image)]
                is_duplicate = any(event.fixations == viewing.fixations for viewing in viewings)
                if not is_duplicate:
                    viewings.append(event)
    return [_merge_viewings(viewings) for viewings in viewings_by_key.values()]


def _merge_viewings(viewings: list[Viewing]) -> ImageFixations:
    """Scale the viewings of one image to the first one's image size: another lab's file may have another size."""
    first_viewing = viewings[0]
    size_px = first_viewing.size_px or (1, 1)
    points_per_viewing = []
    px_per_degree_values = []
    for viewing in viewings:
        x_scale, y_scale = np.divide(size_px, viewing.size_px or size_px)
        points = np.array([(fixation.x, fixation.y) for fixation in viewing.fixations])
        points_per_viewing.append(points * (x_scale, y_scale))
        px_per_degree_values.append((viewing.px_per_degree or 0) * x_scale)
    px_per_degree = float(np.mean(px_per_degree_values))
    return ImageFixations(first_viewing.image, size_px, px_per_degree, points_per_viewing)


def read_outlines(path: Path) -> dict[str, list[ObjectOutline]]:
    """Return the outlines in the file at `path`, by the image names as the file spells them.

    The file is EMOd's MATLAB file, or a table with the columns image, sentiment and outline, and optionally name (or
    object) and category.

    Raises
    ------
    TableError
        If the table lacks a required column, has no rows, or has an invalid cell.
    """
    read_entries = _read_emod_outlines if path.suffix.lower() == ".mat" else _read_table_outlines
    outlines = defaultdict(list)
    for image, outline in read_entries(path):
        outlines[image].append(outline)
    return dict(outlines)


def match_outlines(path: Path, image_names: Iterable[str]) -> MatchedOutlines:
    """Read the outline file at `path`, and match its image names to `image_names`.

    Raises
    ------
    TableError
        If the file is invalid, or a name in it matches several images.
    """
    outlines = read_outlines(path)
    image_index = ImageIndex({image: image for image in image_names})
    matches = image_index.match_names(outlines)
    if matches.ambiguous:
        raise TableError(describe_ambiguity(path, matches, min(matches.ambiguous)))
    outlines_by_key = {}
    for image, names in matches.names.items():
        outlines_by_key[normalize_image_name(image)] = [outline for name in names for outline in outlines[name]]
    return MatchedOutlines(outlines_by_key, matches.missing)


def _ensure_list(value: Any) -> list[Any]:
    """Return a MATLAB array as a list. An array with one element is read as that element."""
    return list(value) if isinstance(value, list | np.ndarray) else [value]


def _read_emod_outlines(path: Path) -> Iterable[tuple[str, ObjectOutline]]:
    """Yield the image name and the outline of each object in EMOd's file that has at least three corners."""
    for image_entry in read_matlab(path, "AllLabelData")[0]:
        annotation = image_entry["annotation"]
        for annotated_object in _ensure_list(annotation.get("object", [])):
            polygon = annotated_object["polygon"]
            corners = np.column_stack([polygon["x"], polygon["y"]]).astype(np.float64)
            if len(corners) < _MIN_CORNER_COUNT:
                continue
            outline = ObjectOutline(
                name=str(annotated_object["name"]),
                sentiment=annotated_object["emotion"],
                category=_get_emod_category(annotated_object),
                corners=corners,
                reference_size_px=_EMOD_IMAGE_SIZE_PX,
            )
            yield annotation["filename"], outline


def _get_emod_category(annotated_object: dict[str, Any]) -> str:
    """Return the first of an object's categories: it can have several, and the ANOVA can count it only once."""
    category_entry = annotated_object.get("category")
    if not isinstance(category_entry, dict):
        return _DEFAULT_CATEGORY
    categories = _ensure_list(category_entry["selected"])
    return str(categories[0]) if categories else _DEFAULT_CATEGORY


def _read_table_outlines(path: Path) -> Iterable[tuple[str, ObjectOutline]]:
    """Yield the image name and the outline of each row in the table at `path`."""
    table = read_table(path, {"image", "sentiment", "outline"}.issubset, "the columns image, sentiment and outline")
    image_column = table.find_column(["image"]) or 0
    sentiment_column = table.find_column(["sentiment"]) or 0
    outline_column = table.find_column(["outline"]) or 0
    name_column = table.find_column(["name", "object"])
    category_column = table.find_column(["category"])
    for line_number, row in table.rows:
        sentiment = _parse_sentiment(table, line_number, row, sentiment_column)
        corners = _parse_corners(table, line_number, row, outline_column)
        name = "" if name_column is None else row[name_column]
        category_text = "" if category_column is None else row[category_column]
        category = _normalize_keyword(category_text).capitalize() or _DEFAULT_CATEGORY
        image = table.get_required_text(line_number, row, image_column)
        yield image, ObjectOutline(name, sentiment, category, corners)
    if not table.rows:
        raise TableError(f"{path} has a header and no objects. Add a row for each.")


def _parse_sentiment(table: TextTable, line_number: int, row: list[str], column: int) -> str:
    """Return the sentiment in a cell. Raise TableError if it is not one of `SENTIMENTS`."""
    sentiment = _normalize_keyword(row[column])
    if sentiment not in SENTIMENTS:
        message = f'"{row[column]}" is not negative, neutral or positive. Correct it.'
        raise table.build_cell_error(line_number, column, message)
    return sentiment


def _parse_corners(table: TextTable, line_number: int, row: list[str], column: int) -> Float64Array:
    """Return the polygon in a cell, shape (corner, 2). Raise TableError unless it has three or more x, y pairs."""
    coordinate_texts = row[column].split()
    has_valid_count = len(coordinate_texts) >= 2 * _MIN_CORNER_COUNT and len(coordinate_texts) % 2 == 0
    is_numeric = all(_COORDINATE_PATTERN.fullmatch(text) for text in coordinate_texts)
    if not (has_valid_count and is_numeric):
        message = 'write three or more corners in pixels, with spaces, like "0 0 90 0 45 60".'
        raise table.build_cell_error(line_number, column, message)
    return np.array(coordinate_texts, dtype=np.float64).reshape(-1, 2)


def _normalize_keyword(text: str) -> str:
    """Normalise Unicode form, case, spaces and final full stops, so that each variant is not its own ANOVA level."""
    words = unicodedata.normalize("NFKC", text).lower().split()
    return " ".join(words).rstrip(". ")

"""Reading norms, the published ratings of images, and rescaling them to -1 to 1.

A higher valence is more pleasant and a higher arousal is more arousing. The presenter takes its trial labels from the
norms, and the image library its prior valence.
"""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from affectloop.core.config.settings import NormsColumns
from affectloop.core.errors import TableError
from affectloop.core.images.image_names import ImageIndex, ImageMatches, normalize_image_name
from affectloop.core.images.norms_formats import (
    NormsFormat,
    RatingColumns,
    RatingScale,
    describe_header,
    find_formats,
    format_scale,
    select_format,
    select_scale,
)
from affectloop.core.io.matlab import read_matlab
from affectloop.core.io.text_table import TextTable, read_table

__all__ = ["Norm", "Norms", "normalize_image_name", "read_norms"]

_MISSING_VALUE_TEXTS = ("", ".", "na", "n/a", "nan", "#n/a", "-")
_MAX_HEADER_ROWS = 3


class Norm(NamedTuple):
    """An image's name as the norms write it, its ratings from -1 to 1, and its description if the norms have one."""

    name: str
    valence: float
    arousal: float | None
    description: str = ""


class Norms(dict[str, Norm]):
    """The mean rating of each image, by `normalize_image_name` key. `match_images` finds the ratings of image files.

    Attributes
    ----------
    rows
        The file's rows, by image name as written.
    notes
        How the scale was chosen, unless the settings alone decided it.
    """

    def __init__(self, rows: Iterable[Norm] = (), notes: Iterable[str] = ()) -> None:
        self.notes = list(notes)
        self.rows: dict[str, list[Norm]] = {}
        rows_by_key = defaultdict(list)
        for row in rows:
            self.rows.setdefault(row.name, []).append(row)
            rows_by_key[normalize_image_name(row.name)].append(row)
        super().__init__((key, _average_rows(key_rows)) for key, key_rows in rows_by_key.items())

    def match_images(
        self, images: ImageIndex, identities: Mapping[str, int] | None = None
    ) -> tuple[dict[str, Norm], ImageMatches]:
        """Find the ratings of image files. An image that is listed more than once gets the mean of its rows.

        Parameters
        ----------
        images
            The image files.
        identities
            See `ImageIndex.match_names`.

        Returns
        -------
        norms
            The rating of each path that has one.
        matches
            The matched, ambiguous and missing names.

        Raises
        ------
        TableError
            If a spreadsheet seems to have merged two names, such as 2.1 and 2.10.
        """
        matches = images.match_names(self.rows, identities)
        unrated_stems = {file.stem for path, file in images.files.items() if path not in matches.names}
        norms = {}
        for path, names in matches.names.items():
            rows = [row for name in names for row in self.rows[name]]
            stem = images.files[path].stem
            if len(rows) > 1 and re.fullmatch(r"\d+\.\d+", stem) and f"{stem}0" in unrated_stems:
                raise TableError(
                    f'The norms list "{stem}" {len(rows)} times and the image "{stem}0" never: a spreadsheet has '
                    "probably removed the zero. Write the image names with their suffix."
                )
            norms[path] = _average_rows(rows)
        return norms, matches


def read_norms(path: Path, scale: RatingScale | None = None, columns: NormsColumns | None = None) -> Norms:
    """Read a norms table or EMOd's MATLAB file. A row without a valence is left out.

    Parameters
    ----------
    path
        A text table, a workbook or a .mat file.
    scale
        The lowest and the highest possible rating. It overrides the scale that a table's column names imply.
    columns
        The names of a table's columns, each of which overrides the recognised one.

    Raises
    ------
    TableError
        If the file is unreadable, its columns or its scale are unknown, a rating is invalid, or it has no rating.
    """
    notes: list[str] = []
    if path.suffix.lower() == ".mat":
        rows = _read_emod_norms(path)
    else:
        columns = columns or NormsColumns()
        header_description = describe_header(columns)
        table = read_table(path, lambda keys: bool(find_formats(keys, columns)), header_description, _MAX_HEADER_ROWS)
        table_format = select_format(table, columns)
        scale, notes = select_scale(path, table_format, scale)
        rows = _read_rows(table, table_format, scale)
    norms = Norms(rows, notes)
    if not norms:
        raise TableError(f"{path} gives no image a valence. Check that it is the norms file.")
    return norms


def _average_rows(rows: list[Norm]) -> Norm:
    if len(rows) == 1:
        return rows[0]
    arousals = [row.arousal for row in rows if row.arousal is not None]
    valence = statistics.fmean(row.valence for row in rows)
    arousal = statistics.fmean(arousals) if arousals else None
    return rows[0]._replace(valence=valence, arousal=arousal)


def _read_rows(table: TextTable, table_format: NormsFormat, scale: RatingScale) -> Iterator[Norm]:
    """Yield the rescaled ratings of each row of `table` that has a valence."""
    image_column = table.find_column(table_format.image) or 0
    description_column = table.find_column(["desc", "description", "caption", "theme"])
    valence_columns = _find_rating_columns(table, table_format.valence)
    arousal_columns = _find_rating_columns(table, table_format.arousal)
    for line_number, row in table.rows:
        valence = _read_rating(table, line_number, row, valence_columns, scale)
        if valence is not None:
            arousal = _read_rating(table, line_number, row, arousal_columns, scale)
            description = "" if description_column is None else _normalize_description(row[description_column])
            yield Norm(table.get_required_text(line_number, row, image_column), valence, arousal, description)


def _find_rating_columns(table: TextTable, names: RatingColumns) -> list[tuple[int, int | None]]:
    """Return the index of each mean column that `table` has, with the index of its rater count column or None."""
    columns = []
    for mean_name, count_name in names.items():
        mean_column = table.find_column([mean_name])
        count_column = table.find_column([count_name]) if count_name else None
        if mean_column is not None:
            columns.append((mean_column, count_column))
    return columns


def _read_rating(
    table: TextTable, line_number: int, row: list[str], columns: Iterable[tuple[int, int | None]], scale: RatingScale
) -> float | None:
    """Return the mean over the groups of raters, weighted by their sizes where all are known, from -1 to 1."""
    means = []
    rater_counts = []
    for mean_column, count_column in columns:
        if row[mean_column].casefold() in _MISSING_VALUE_TEXTS:
            continue
        mean = table.parse_number(line_number, row, mean_column)
        if not min(scale) <= mean <= max(scale):
            advice = "Correct it, or set stimulus.norms_scale in lab.toml."
            raise table.build_cell_error(
                line_number, mean_column, f"{mean:g} is outside the scale of {format_scale(scale)}. {advice}"
            )
        means.append(mean)
        if count_column is not None and row[count_column].casefold() not in _MISSING_VALUE_TEXTS:
            rater_counts.append(table.parse_number(line_number, row, count_column))
    if not means:
        return None
    is_weighted = len(rater_counts) == len(means) and min(rater_counts) > 0
    rating = statistics.fmean(means, rater_counts if is_weighted else None)
    lowest_rating, highest_rating = scale
    return 2 * (rating - lowest_rating) / (highest_rating - lowest_rating) - 1


def _normalize_description(description: str) -> str:
    """Convert a description to plain words: IAPS writes "AttackDog", and OASIS "Attack dog 2"."""
    single_spaced = " ".join(description.split())
    without_number = re.sub(r" \d+$", "", single_spaced)
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", without_number)


def _read_emod_norms(path: Path) -> Iterator[Norm]:
    """Yield EMOd's ratings. Both of its scales run from 0 to 1 and are inverted: 1 is unpleasant, and 1 is calm."""
    values, column_names = read_matlab(path, "allfindata1019", "annotation_list")
    columns = [list(column_names).index(name) for name in ("image name", "valence", "arousal")]
    for image_number, valence, arousal in values[:, columns].tolist():
        yield Norm(f"{image_number:04.0f}", 1 - 2 * valence, 1 - 2 * arousal)

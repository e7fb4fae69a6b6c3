"""The column names and rating scales of the published norms tables, from which `norms` selects a table's format."""

import re
from pathlib import Path
from typing import NamedTuple

from affectloop.core.config.settings import NormsColumns
from affectloop.core.errors import TableError
from affectloop.core.io.text_table import TextTable, normalize_column_name

IMAGE_COLUMNS = ("image", "picture", "file", "filename", "file_name")

RatingScale = tuple[float, float]  # the lowest and the highest possible rating
RatingColumns = dict[str, str]  # for each group of raters, the column of its mean and the column of its size, or ""


class NormsFormat(NamedTuple):
    """The columns of one kind of norms table, as `normalize_column_name` returns them.

    Attributes
    ----------
    name
        The format's name, for messages.
    image
        The accepted names of the image column.
    valence, arousal
        The columns of each rating.
    scale
        The lowest and the highest possible rating, if the format has a fixed scale.
    rating_pattern
        Matches every column of the format that is on that scale.
    """

    name: str
    image: tuple[str, ...]
    valence: RatingColumns
    arousal: RatingColumns
    scale: RatingScale | None = None
    rating_pattern: str = ""


_OASIS_RATING_PATTERN = r"(valence|arousal)_mean(_men|_women)?"
_PLAIN_FORMAT = NormsFormat("a plain table", IMAGE_COLUMNS, {"valence": ""}, {"arousal": ""})
_FORMATS = (
    NormsFormat("IAPS", ("iaps",), {"valmn": ""}, {"aromn": ""}, (1, 9), "valmn|aromn"),
    NormsFormat("OASIS", ("theme",), {"valence_mean": ""}, {"arousal_mean": ""}, (1, 7), _OASIS_RATING_PATTERN),
    NormsFormat(
        "OASIS by gender",
        ("theme",),
        {"valence_mean_men": "valence_n_men", "valence_mean_women": "valence_n_women"},
        {"arousal_mean_men": "arousal_n_men", "arousal_mean_women": "arousal_n_women"},
        (1, 7),
        _OASIS_RATING_PATTERN,
    ),
    NormsFormat(
        "EmoMadrid", ("em_code",), {"mean_valence": ""}, {"mean_arousal": ""}, (-2, 2), "mean_(valence|arousal)"
    ),
    NormsFormat(
        "NAPS", ("id",), {"all_valence_m": ""}, {"all_arousal_m": ""}, (1, 9), "(all|women|men)_(valence|arousal)_m"
    ),
    _PLAIN_FORMAT,
)


def find_formats(keys: set[str], columns: NormsColumns) -> list[NormsFormat]:
    """Return the formats that a header with these `keys` has, after `columns` has replaced their own columns."""
    formats = (_apply_columns(candidate, columns) for candidate in _FORMATS)
    return [candidate for candidate in formats if keys & set(candidate.image) and keys >= set(candidate.valence)]


def describe_header(columns: NormsColumns) -> str:
    """Describe the expected columns of a norms table, for the error message if no header has them."""
    if columns.image or columns.valence:
        image = columns.image or "image"
        valence = columns.valence or "valence"
        return f'the columns "{image}" and "{valence}" (see stimulus.norms_columns in lab.toml)'
    return (
        "the columns image and valence, nor those of IAPS, OASIS, EmoMadrid or NAPS "
        "(stimulus.norms_columns in lab.toml can name others)"
    )


def select_format(table: TextTable, columns: NormsColumns) -> NormsFormat:
    """Return the format of `table`, with its columns overridden by `columns`.

    Its `scale` is None unless the rating columns identify a published table.

    Raises
    ------
    TableError
        If the configured arousal column is missing, or if the table has the columns of formats with different scales.
    """
    if columns.arousal and normalize_column_name(columns.arousal) not in table.column_keys:
        raise TableError(f'{table.path} has no column "{columns.arousal}". Correct stimulus.norms_columns in lab.toml.')
    formats = find_formats(table.column_keys, columns)
    published = [candidate for candidate in formats if candidate.scale]
    if len({candidate.scale for candidate in published}) > 1:
        names = " and of ".join(candidate.name for candidate in published)
        raise TableError(
            f"{table.path} has the columns of {names}, whose scales differ. Name the valence column with "
            "stimulus.norms_columns in lab.toml."
        )
    # If several formats match, prefer one whose arousal columns the table has too.
    return max(published or formats, key=lambda candidate: table.column_keys >= set(candidate.arousal))


def select_scale(
    path: Path, table_format: NormsFormat, configured_scale: RatingScale | None
) -> tuple[RatingScale, list[str]]:
    """Return the rating scale of the table at `path`, and a note if it is inferred or overrides the published one.

    Raises
    ------
    TableError
        If `table_format` has no scale and `configured_scale`, the setting `stimulus.norms_scale`, is None.
    """
    published_scale = table_format.scale
    if not published_scale:
        if not configured_scale:
            raise TableError(
                f"{path} does not say what scale its ratings are on. Set stimulus.norms_scale in lab.toml to the "
                "lowest and the highest possible rating, such as [1, 9]."
            )
        return configured_scale, []
    format_description = (
        f"{path.name} has the columns of {table_format.name}, which rates from {format_scale(published_scale)}"
    )
    if not configured_scale:
        return published_scale, [
            f"{format_description}, so that scale is assumed. stimulus.norms_scale in lab.toml sets another."
        ]
    if configured_scale == published_scale:
        return configured_scale, []
    return configured_scale, [
        f"{format_description}, but is read on the scale of stimulus.norms_scale, {format_scale(configured_scale)}."
    ]


def format_scale(scale: RatingScale) -> str:
    """Format `scale` for a message, as in "1 to 9"."""
    return f"{scale[0]:g} to {scale[1]:g}"


def _apply_columns(table_format: NormsFormat, columns: NormsColumns) -> NormsFormat:
    """Replace the format's columns with the given ones. Keep its scale only if they still identify the format."""
    image = (normalize_column_name(columns.image),) if columns.image else table_format.image
    valence = {normalize_column_name(columns.valence): ""} if columns.valence else table_format.valence
    arousal = {normalize_column_name(columns.arousal): ""} if columns.arousal else table_format.arousal
    has_own_ratings = all(re.fullmatch(table_format.rating_pattern, key) for key in (*valence, *arousal))
    scale = table_format.scale if has_own_ratings and image == table_format.image else None
    return table_format._replace(image=image, valence=valence, arousal=arousal, scale=scale)

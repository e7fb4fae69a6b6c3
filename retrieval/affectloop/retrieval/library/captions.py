"""Read the table of captions that `affectloop index --captions` stores in a library."""

from pathlib import Path

from affectloop.core.errors import TableError
from affectloop.core.images.norms_formats import IMAGE_COLUMNS
from affectloop.core.io.text_table import read_table

_TEXT_COLUMNS = ("caption", "text", "description")


def read_captions(path: Path) -> dict[str, list[str]]:
    """Read the table at `path`, and return its captions by image name, as the table spells the name.

    Rows with an empty caption are skipped, and each run of whitespace in a caption becomes one space.

    Raises
    ------
    TableError
        If the table lacks the image or the caption column, or has no caption.
    """
    table = read_table(path, _has_required_columns, "the columns image and caption")
    image_column = table.find_column(IMAGE_COLUMNS) or 0
    text_column = table.find_column(_TEXT_COLUMNS) or 0
    captions: dict[str, list[str]] = {}
    for line_number, row in table.rows:
        if row[text_column]:
            image_name = table.get_required_text(line_number, row, image_column)
            caption = " ".join(row[text_column].split())
            captions.setdefault(image_name, []).append(caption)
    if not captions:
        raise TableError(f"{path} has a header and no captions. Add a row for each image.")
    return captions


def _has_required_columns(column_keys: set[str]) -> bool:
    has_image_column = not column_keys.isdisjoint(IMAGE_COLUMNS)
    has_text_column = not column_keys.isdisjoint(_TEXT_COLUMNS)
    return has_image_column and has_text_column


def join_captions(captions: dict[str, list[str]], names: list[str]) -> str | None:
    """Join the distinct `captions` of one image, which the table lists under `names`. Return None if it has none."""
    distinct_texts = dict.fromkeys(text for name in names for text in captions[name])
    return " ".join(distinct_texts) or None

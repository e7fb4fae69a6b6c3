"""Applying the exclusion list (`stimulus.exclude`), which names the images that must never be shown."""

import fnmatch
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from affectloop.core.errors import ImageError
from affectloop.core.images.image_names import ImageIndex, parse_image_name
from affectloop.core.images.norms_formats import IMAGE_COLUMNS
from affectloop.core.io.table_file import is_workbook, read_text, read_worksheets
from affectloop.core.io.text_table import normalize_column_name

MAX_LIST_BYTES = 20_000_000
_MAX_NAME_LENGTH = 1000
_WILDCARD_PATTERN = re.compile(r"[*?]|\[.*\]")


class Exclusions(NamedTuple):
    """The image files, by path, and the rated images without a file, by name, that an exclusion list matches."""

    paths: set[str]
    rated_names: set[str]


def find_excluded_images(path: Path, images: ImageIndex, rated_names: Iterable[str] = ()) -> Exclusions:
    """Read an exclusion list and find the images that it matches.

    An entry that matches several files excludes all of them.

    Parameters
    ----------
    path
        A text file or a workbook of image names and wildcard patterns. The first entry may be a column header.
    images
        The image files.
    rated_names
        The names that the norms list and that have no file.

    Raises
    ------
    ImageError
        If an entry matches neither a file nor a rated name. It may be misspelt, and the image would then be shown.
    TableError
        If the list is unreadable or too large.
    """
    file_matcher = _ImageMatcher(images)
    rated_name_matcher = _ImageMatcher(ImageIndex({name: name for name in rated_names}))
    excluded_paths: set[str] = set()
    excluded_names: set[str] = set()
    seen_entries: set[str] = set()
    for line_number, entry in _read_entries(path):
        if entry in seen_entries:
            continue
        paths = file_matcher.find_matching_paths(entry)
        names = rated_name_matcher.find_matching_paths(entry)
        is_header = not seen_entries and normalize_column_name(entry) in IMAGE_COLUMNS
        if not (paths or names or is_header):
            raise ImageError(
                f'{path}, line {line_number}: no image is called "{entry[:200]}". Correct or remove the line.'
            )
        seen_entries.add(entry)
        excluded_paths.update(paths)
        excluded_names.update(names)
    return Exclusions(excluded_paths, excluded_names)


def _read_entries(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line, or each cell of a workbook, with its line number. Comments start with #."""
    if is_workbook(path):
        worksheets = read_worksheets(path, MAX_LIST_BYTES).values()
        cells = ((line_number, cell) for rows in worksheets for line_number, row in enumerate(rows, 1) for cell in row)
    else:
        lines = read_text(path, MAX_LIST_BYTES).splitlines()
        cells = ((line_number, text) for line_number, text in enumerate(lines, 1) if text)
    for line_number, text in cells:
        entry = text.strip().strip(',;" \t')
        if entry and not entry.startswith("#"):
            yield line_number, entry


class _ImageMatcher:
    """Finds images by name or by wildcard pattern, without comparing each pattern with every image."""

    def __init__(self, images: ImageIndex) -> None:
        self._images = images

    def find_matching_paths(self, entry: str) -> list[str]:
        """Return the paths that `entry` matches as a name, as a wildcard pattern, or as a directory ending in "/"."""
        if len(entry) > _MAX_NAME_LENGTH or not self._images.files:
            return []
        paths = self._images.find_all(entry)
        pattern = parse_image_name(entry)
        if pattern.directories and not pattern.stem:
            pattern = pattern._replace(stem="*")
        if not _WILDCARD_PATTERN.search(pattern.key):
            return paths
        files = self._images.files
        candidates = self._find_candidates(pattern.key)
        if pattern.directories:
            path_regex = re.compile(fnmatch.translate(f"*/{pattern.key}"))
            return paths + [path for path in candidates if path_regex.match(f"/{files[path].key}")]
        stem_regex = re.compile(fnmatch.translate(pattern.stem))
        return paths + [path for path in candidates if stem_regex.match(files[path].stem)]

    def _find_candidates(self, pattern: str) -> Iterable[str]:
        """Return the paths that contain the rarest trigram of the literal parts of `pattern`, or all if it has none."""
        trigrams = [trigram for literal in _WILDCARD_PATTERN.split(pattern) for trigram in _list_trigrams(literal)]
        if not trigrams:
            return self._images.files
        path_lists = [self._paths_by_trigram.get(trigram, []) for trigram in trigrams]
        return min(path_lists, key=len)

    @functools.cached_property
    def _paths_by_trigram(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path, file in self._images.files.items():
            for trigram in _list_trigrams(file.key):
                index[trigram].append(path)
        return index


def _list_trigrams(text: str) -> set[str]:
    """Return every substring of `text` that has three characters."""
    return {text[start : start + 3] for start in range(len(text) - 2)}

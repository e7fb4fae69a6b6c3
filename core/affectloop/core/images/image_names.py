"""Matching the image names in a table to image files.

Letter case, spacing, Unicode normalisation and the file suffix are ignored. Directories distinguish files with the same
stem and are otherwise ignored, because a table often has the paths of another machine. A "tail" of a path is any
number of its last directories.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from affectloop.core.io.text_decoding import decode_text

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif")
_UNDECODED_BYTES_PATTERN = re.compile(r"[\udc80-\udcff]+")  # of a file name that is not in the locale's encoding
_DECIMAL_PATTERN = re.compile(r"(\d+)[.,](\d*)")


class ImageName(NamedTuple):
    """The normalised parts of an image name. A numeric stem remains text, because 2.1 and 2.10 are different images."""

    directories: tuple[str, ...]
    stem: str
    suffix: str

    @property
    def key(self) -> str:
        """The directories and the stem, joined by "/"."""
        return "/".join((*self.directories, self.stem))

    def list_stems(self) -> list[str]:
        """Return the stem, then what it may have been before a spreadsheet formatted it as 2745,10 or 1050.0."""
        number = None if self.suffix else _DECIMAL_PATTERN.fullmatch(self.stem)
        if not number:
            return [self.stem]
        with_point = ".".join(number.groups())
        without_trailing_zeros = with_point.rstrip("0").rstrip(".")
        return list(dict.fromkeys([self.stem, with_point, without_trailing_zeros]))


def parse_image_name(name: str) -> ImageName:
    """Normalise an image's name or path, with either kind of slash, and split it into its parts."""
    decoded = _UNDECODED_BYTES_PATTERN.sub(lambda match: decode_text(match[0].encode("ascii", "surrogateescape")), name)
    text = unicodedata.normalize("NFC", decoded).casefold()  # macOS stores an accent as a combining character
    text = " ".join(text.split())
    parts = text.replace("\\", "/").split("/")
    *directories, file_name = (part.strip() for part in parts)
    named_directories = tuple(directory for directory in directories if directory not in ("", ".", ".."))
    if not file_name.endswith(IMAGE_SUFFIXES):
        return ImageName(named_directories, file_name, "")
    stem, _, suffix = file_name.rpartition(".")
    return ImageName(named_directories, stem.strip(), suffix)


def normalize_image_name(name: str) -> str:
    """Return the key by which two names from the same source are compared: the normalised directories and stem."""
    return parse_image_name(name).key


def build_short_names(relative_paths: Sequence[str]) -> list[str]:
    """Return each file's name, or its relative path where another file has the same stem."""
    stems = [parse_image_name(path).stem for path in relative_paths]
    counts = Counter(stems)
    return [
        path.rpartition("/")[2] if counts[stem] == 1 else path for path, stem in zip(relative_paths, stems, strict=True)
    ]


@dataclass
class ImageMatches:
    """The result of `ImageIndex.match_names`.

    Attributes
    ----------
    names
        For each matched path, the names that refer to it. They differ at most in spelling.
    ambiguous
        For each path that shares a name with a different image, or that several different names fit, one such name.
    missing
        The names that refer to no file.
    """

    names: dict[str, list[str]] = field(default_factory=dict)
    ambiguous: dict[str, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)


class _MatchRank(NamedTuple):
    """How well a name matches a file. Ranks are compared field by field, and the greater is the better match.

    Attributes
    ----------
    stem_exactness
        0 for the stem as written, and lower for each later entry of `ImageName.list_stems`.
    directory_count
        The number of trailing directories that the name and the file have in common.
    is_relative_path
        Whether the name has exactly the directories of the file's path within the image directory.
    suffix_agrees
        Whether the suffixes are equal, or either is absent.
    """

    stem_exactness: int
    directory_count: int
    is_relative_path: bool
    suffix_agrees: bool


class ImageIndex:
    """Image files, indexed by every trailing part of their paths.

    Parameters
    ----------
    relative_paths
        For each file's path, its path relative to the image directory.

    Attributes
    ----------
    files
        The parsed form of each path.
    """

    def __init__(self, relative_paths: Mapping[str, str]) -> None:
        self.files = {path: parse_image_name(path) for path in relative_paths}
        self._depths = {path: relative.count("/") for path, relative in relative_paths.items()}
        self._paths_by_directory: dict[tuple[str, ...], dict[str, list[str]]] = defaultdict(dict)
        for path, file in self.files.items():
            self._paths_by_directory[file.directories].setdefault(file.stem, []).append(path)
        self._directories_by_tail = _index_directory_tails(self._paths_by_directory)
        self._paths_by_tail: dict[tuple[str, ...], dict[str, list[str]]] = {}

    def find_all(self, name: str) -> list[str]:
        """Return the paths of all files that `name` can mean."""
        return list(self._rank_files(parse_image_name(name), {}))

    def match_names(self, names: Iterable[str], identities: Mapping[str, int] | None = None) -> ImageMatches:
        """Pair each name with the file that it matches best, unless another name matches that file better.

        Parameters
        ----------
        names
            The image names of one table.
        identities
            For each path, a number that files with the same content share. A name may refer to all of those.
        """
        parsed_names = {name: parse_image_name(name) for name in names}
        names_by_path = self._select_best_names(parsed_names)
        images_by_name = defaultdict(set)
        for path, path_names in names_by_path.items():
            identity = identities.get(path, path) if identities else path
            for name in path_names:
                images_by_name[name].add(identity)
        matches = ImageMatches(missing=[name for name in parsed_names if name not in images_by_name])
        for path, path_names in names_by_path.items():
            is_name_shared = any(len(images_by_name[name]) > 1 for name in path_names)
            distinct_keys = {parsed_names[name].key for name in path_names}
            if is_name_shared or len(distinct_keys) > 1:
                matches.ambiguous[path] = path_names[0]
            else:
                matches.names[path] = path_names
        return matches

    def _select_best_names(self, parsed_names: Mapping[str, ImageName]) -> dict[str, list[str]]:
        """Return, for each path, the highest-ranked of the names for which it is a best match."""
        table_tails = _index_directory_tails({image_name.directories for image_name in parsed_names.values()})
        rank_by_path: dict[str, _MatchRank] = {}
        names_by_path: dict[str, list[str]] = {}
        for name, image_name in parsed_names.items():
            ranks = self._rank_files(image_name, table_tails)
            best_rank = max(ranks.values(), default=None)
            for path, rank in ranks.items():
                if rank != best_rank:
                    continue
                if path not in rank_by_path or rank > rank_by_path[path]:
                    rank_by_path[path] = rank
                    names_by_path[path] = [name]
                elif rank == rank_by_path[path]:
                    names_by_path[path].append(name)
        return names_by_path

    def _rank_files(self, name: ImageName, table_tails: Mapping[tuple[str, ...], object]) -> dict[str, _MatchRank]:
        """Rank the files that have the stem of `name` and the longest tail of its directories.

        A directory that differs is ignored only if it distinguishes nothing: the name pos/01 does not match the file
        neg/01 if there are files in pos, or if `table_tails` shows that the table has other names in neg.
        """
        name_depth = len(name.directories)
        for stem_index, stem in enumerate(name.list_stems()):
            for tail_length in range(name_depth, -1, -1):
                tail = name.directories[name_depth - tail_length :]
                ranks = {}
                for path in self._get_paths(tail).get(stem, ()):
                    file = self.files[path]
                    has_different_directory = tail_length < min(name_depth, len(file.directories))
                    if has_different_directory and file.directories[-tail_length - 1 :] in table_tails:
                        continue
                    is_relative_path = tail_length == name_depth == self._depths[path]
                    suffix_agrees = not name.suffix or not file.suffix or name.suffix == file.suffix
                    ranks[path] = _MatchRank(-stem_index, tail_length, is_relative_path, suffix_agrees)
                if ranks:
                    return ranks
                if tail in self._directories_by_tail:
                    break
        return {}

    def _get_paths(self, tail: tuple[str, ...]) -> dict[str, list[str]]:
        """Return, by stem, the paths whose directories end with `tail`."""
        if tail not in self._paths_by_tail:
            paths: dict[str, list[str]] = defaultdict(list)
            for directories in self._directories_by_tail.get(tail, ()):
                for stem, stem_paths in self._paths_by_directory[directories].items():
                    paths[stem] += stem_paths
            self._paths_by_tail[tail] = paths
        return self._paths_by_tail[tail]


def _index_directory_tails(all_directories: Iterable[tuple[str, ...]]) -> dict[tuple[str, ...], list[tuple[str, ...]]]:
    """Group directory paths by each of their trailing parts, including the empty one."""
    index: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for directories in all_directories:
        for start in range(len(directories) + 1):
            index.setdefault(directories[start:], []).append(directories)
    return index


def describe_ambiguity(origin: Path | str, matches: ImageMatches, image_path: str) -> str:
    """Return the error message for `image_path`, a key of `matches.ambiguous`. `origin` names the table."""
    return (
        f'{origin}: "{matches.ambiguous[image_path]}" may or may not be {image_path}, as several files or rows '
        "have that name. Write each name in the table as the file's path within the image directory."
    )

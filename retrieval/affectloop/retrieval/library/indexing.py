"""Update a library from a directory of images, for `affectloop index`.

A run detects the changed files, extracts their features, stores the norms and captions, and publishes a new snapshot.
"""

import contextlib
import functools
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Generator
from pathlib import Path
from typing import NamedTuple

import msgspec

from affectloop.core.config.settings import RetrievalSettings, Settings
from affectloop.core.dask_cluster import DaskCluster
from affectloop.core.errors import ImageError, LibraryError, TableError
from affectloop.core.images.image_names import ImageIndex, normalize_image_name
from affectloop.core.images.image_set import index_image_files, list_image_files
from affectloop.core.images.norms import Norms, read_norms
from affectloop.core.io.atomic_write import write_atomically
from affectloop.retrieval.library.captions import join_captions, read_captions
from affectloop.retrieval.library.database import (
    CATALOGUE_FILE,
    SALIENCY_HEAD_FILE,
    VALENCE_MODEL_FILE,
    WRITER_LOCK_FILE,
    translate_storage_errors,
)
from affectloop.retrieval.library.feature_extraction import (
    ExtractionResult,
    extract_features,
    extract_features_on_cluster,
    get_relative_name,
)
from affectloop.retrieval.library.valence_regression import SHIPPED_VALENCE_MODEL_PATH, ValenceRegressionModel
from affectloop.retrieval.library.writer import LibraryWriter
from affectloop.retrieval.models.image_encoder import ImageEncoder, resolve_head_path
from affectloop.retrieval.models.runtime import Provider, choose_provider
from affectloop.retrieval.models.sbert import SentenceEncoder


class IndexingReport(msgspec.Struct):
    """The result of an indexing run. The field names are the keys of `index --json`.

    Attributes
    ----------
    provider
        The device on which the networks ran.
    pictures
        The number of images in the whole library. All fields below concern only the indexed directory.
    added, unchanged, removed
        The number of files that were read, that were skipped as unchanged, and that no longer exist.
    finished
        False if the run was stopped before its last file.
    broken
        The error message of each file that cannot be read, by relative name.
    duplicates
        Groups of files with the same pixels. Each group is one image.
    ambiguous
        Different images that one name in the norms or captions matches, and that therefore got none.
    missing
        Names in the norms or the captions that match no file.
    notes
        How the scale of the norms was chosen, unless the settings alone decided it.
    """

    provider: Provider
    pictures: int = 0
    added: int = 0
    unchanged: int = 0
    removed: int = 0
    finished: bool = True
    broken: dict[str, str] = {}
    duplicates: list[list[str]] = []
    ambiguous: list[str] = []
    missing: list[str] = []
    notes: list[str] = []


class _ImageTables(NamedTuple):
    """The norms and captions given to a run. A path is None, and its table empty, if the run was not given one."""

    norms_path: Path | None
    norms: Norms
    captions_path: Path | None
    captions: dict[str, list[str]]


def index_directory(
    image_directory: Path,
    library_directory: Path,
    settings: Settings | None = None,
    norms_path: Path | None = None,
    captions_path: Path | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    stop_event: threading.Event | None = None,
    cluster: DaskCluster | None = None,
) -> IndexingReport:
    """Add the new and changed images of a directory to a library, and remove those whose files no longer exist.

    Images from other directories stay in the library. The next run resumes a run that was stopped or killed.

    Parameters
    ----------
    image_directory
        The directory to index, with its subdirectories.
    library_directory
        The library, which is created if it does not exist.
    settings
        The retrieval settings, and the scale and columns of the norms. None selects the defaults.
    norms_path, captions_path
        Tables that replace the norms and the captions of the directory's images. None keeps the stored ones.
    progress
        Called after each file with the number of files done and the number to read.
    stop_event
        If it is set, the run publishes the files that it has read so far, and returns.
    cluster
        The cluster that extracts the features, or None for this machine.

    Raises
    ------
    ImageError
        If `image_directory` has no image files, or if none can be read and the library is empty.
    TableError
        If a table is invalid, or names no image in `image_directory`.
    LibraryError
        If the library cannot be written, is being written by another process, or was made with other models.
    ModelError
        If a model cannot be loaded.
    """
    settings = settings or Settings()
    resolved_directory = image_directory.resolve()
    paths = list_image_files(resolved_directory)
    if not paths:
        raise ImageError(f"There are no images in {image_directory}. Name a directory with JPEG, PNG or similar files.")
    tables = _read_tables(settings, norms_path, captions_path)
    image_index = index_image_files(resolved_directory, paths if norms_path or captions_path else [])
    missing_names = _check_table_names(tables, image_index, image_directory, paths[0])
    report = IndexingReport(choose_provider(settings.retrieval.device), missing=missing_names, notes=tables.norms.notes)
    with translate_storage_errors(library_directory):
        _prepare_library_directory(library_directory, settings.retrieval)
        with contextlib.closing(LibraryWriter(library_directory)) as writer:
            changed_paths = _detect_file_changes(writer, resolved_directory, paths, report)
            if changed_paths:
                results = _start_extraction(
                    writer, resolved_directory, library_directory, settings.retrieval, changed_paths, cluster, report
                )
                _store_results(writer, resolved_directory, changed_paths, results, progress, stop_event, report)
            rows_by_path = writer.read_rows_by_path()
            indexed_paths = [str(path) for path in paths if str(path) in rows_by_path]
            report.duplicates = _find_duplicates(resolved_directory, indexed_paths, rows_by_path)
            ambiguous_paths = _store_tables(writer, tables, image_index, indexed_paths, rows_by_path)
            report.ambiguous = [get_relative_name(resolved_directory, Path(path)) for path in ambiguous_paths]
            report.pictures = _publish_snapshot(writer, settings.retrieval, indexed_paths)
    if not report.pictures and report.broken:
        first_error_message = next(iter(report.broken.values()))
        raise ImageError(f"No image in {image_directory} can be read. {first_error_message}")
    return report


def _read_tables(settings: Settings, norms_path: Path | None, captions_path: Path | None) -> _ImageTables:
    norms = Norms()
    if norms_path:
        norms = read_norms(norms_path, settings.stimulus.norms_scale, settings.stimulus.norms_columns)
    captions = read_captions(captions_path) if captions_path else {}
    return _ImageTables(norms_path, norms, captions_path, captions)


def _check_table_names(
    tables: _ImageTables, image_index: ImageIndex, image_directory: Path, example_path: Path
) -> list[str]:
    """Return the names in `tables` that match no file. Raise a `TableError` if no name in a table matches a file."""
    _, norm_matches = tables.norms.match_images(image_index)
    caption_matches = image_index.match_names(tables.captions)
    for table_path, matches in ((tables.norms_path, norm_matches), (tables.captions_path, caption_matches)):
        if table_path and not matches.names and not matches.ambiguous:
            example_name = get_relative_name(image_directory.resolve(), example_path)
            raise TableError(
                f"{table_path} names no image in {image_directory}: the table has names such as "
                f'"{min(matches.missing)}", and the directory has files such as "{example_name}".'
            )
    missing_names = set(norm_matches.missing)
    missing_names.update(map(normalize_image_name, caption_matches.missing))
    return sorted(missing_names)


def _prepare_library_directory(library_directory: Path, settings: RetrievalSettings) -> None:
    """Copy the models into a new library, or check that an existing library has the requested ones.

    A library keeps the models that it was made with, so that later images and queries get comparable features.
    """
    model_paths = {
        SALIENCY_HEAD_FILE: resolve_head_path(settings.saliency),
        VALENCE_MODEL_FILE: Path(settings.valence or SHIPPED_VALENCE_MODEL_PATH),
    }
    ValenceRegressionModel.read(model_paths[VALENCE_MODEL_FILE])  # raises if the file is invalid
    if (library_directory / CATALOGUE_FILE).exists():
        _check_stored_models(library_directory, model_paths, settings)
    else:
        _create_library_directory(library_directory, model_paths, settings)


def _check_stored_models(library_directory: Path, model_paths: dict[str, Path], settings: RetrievalSettings) -> None:
    """Raise a `LibraryError` if `settings` request a non-default model that differs from the library's copy."""
    is_requested = {
        SALIENCY_HEAD_FILE: settings.saliency != RetrievalSettings().saliency,
        VALENCE_MODEL_FILE: bool(settings.valence),
    }
    for file_name, source_path in model_paths.items():
        stored_path = library_directory / file_name
        if is_requested[file_name] and source_path.read_bytes() != stored_path.read_bytes():
            raise LibraryError(
                f"{library_directory} was made with another model than {source_path.name}. Make a new library."
            )


def _create_library_directory(
    library_directory: Path, model_paths: dict[str, Path], settings: RetrievalSettings
) -> None:
    """Create `library_directory`, which must not contain unrelated files, and copy `model_paths` into it."""
    if library_directory.is_dir():
        visible_names = {path.name for path in library_directory.glob("[!.]*")}
        unexpected_names = visible_names - {*model_paths, WRITER_LOCK_FILE}
        if unexpected_names:
            raise LibraryError(
                f"{library_directory} is not a library, and contains {min(unexpected_names)}. "
                "Name a new directory with --library."
            )
    # Load the networks first, so that no directory is created if the head or its backbone is unavailable.
    ImageEncoder(settings, model_paths[SALIENCY_HEAD_FILE])
    library_directory.mkdir(parents=True, exist_ok=True)
    for file_name, source_path in model_paths.items():
        with write_atomically(library_directory / file_name) as temporary_path:
            shutil.copyfile(source_path, temporary_path)


def _detect_file_changes(
    writer: LibraryWriter, resolved_directory: Path, paths: list[Path], report: IndexingReport
) -> list[Path]:
    """Return the new and changed `paths`, remove stored files that are not in `paths`, and count both in `report`."""
    stored_file_states = writer.read_file_states(resolved_directory)
    changed_paths = []
    for path in paths:
        stored_state = stored_file_states.pop(str(path), None)
        if not stored_state or _read_file_state(path) != stored_state:
            changed_paths.append(path)
    writer.remove_files(stored_file_states)
    report.unchanged = len(paths) - len(changed_paths)
    report.removed = len(stored_file_states)
    return changed_paths


def _read_file_state(path: Path) -> tuple[int, int] | None:
    """Return the size in bytes and the modification time in nanoseconds of `path`, or None if it is inaccessible."""
    try:
        stat = path.stat()
    except OSError:
        return None  # the file counts as changed, and reading it reports the error
    return stat.st_size, stat.st_mtime_ns


def _start_extraction(
    writer: LibraryWriter,
    resolved_directory: Path,
    library_directory: Path,
    settings: RetrievalSettings,
    paths: list[Path],
    cluster: DaskCluster | None,
    report: IndexingReport,
) -> Generator[ExtractionResult]:
    """Start extracting the features of `paths`. With a `cluster`, set `report.provider` to that of its workers."""
    if not cluster:
        return extract_features(resolved_directory, library_directory, settings, paths, writer.rows_by_pixel_digest)
    report.provider, results = extract_features_on_cluster(
        cluster, resolved_directory, library_directory.resolve(), settings, paths
    )
    return results


def _store_results(
    writer: LibraryWriter,
    resolved_directory: Path,
    paths: list[Path],
    results: Generator[ExtractionResult],
    progress: Callable[[int, int], None],
    stop_event: threading.Event | None,
    report: IndexingReport,
) -> None:
    """Store the result of each of `paths` and record it in `report`, until `stop_event` is set. Close `results`."""
    with contextlib.closing(results):
        for done_count, (path, result) in enumerate(zip(paths, results, strict=True), 1):
            if isinstance(result, ImageError):
                report.broken[get_relative_name(resolved_directory, path)] = _replace_surrogates(str(result))
                writer.remove_files([_replace_surrogates(str(path))])
            else:
                writer.add_file(result.file, result.analysis)
                report.added += 1
            progress(done_count, len(paths))
            if stop_event and stop_event.is_set():
                report.finished = done_count == len(paths)
                break


def _replace_surrogates(text: str) -> str:
    """Replace each lone surrogate, which stands for an undecodable byte of a file name, with "?"."""
    return text.encode(errors="replace").decode()


def _store_tables(
    writer: LibraryWriter,
    tables: _ImageTables,
    image_index: ImageIndex,
    indexed_paths: list[str],
    rows_by_path: dict[str, int],
) -> list[str]:
    """Store the norms and captions of `indexed_paths`, and return the paths that an ambiguous name matches."""
    # The names are matched again with `rows_by_path`: a name is not ambiguous if its files have the same pixels.
    norms_by_path, norm_matches = tables.norms.match_images(image_index, rows_by_path)
    caption_matches = image_index.match_names(tables.captions, rows_by_path)
    if tables.norms_path:
        writer.set_norms({path: norms_by_path.get(path) for path in indexed_paths})
    if tables.captions_path:
        names_by_path = caption_matches.names
        captions_by_path = {path: join_captions(tables.captions, names_by_path.get(path, [])) for path in indexed_paths}
        writer.set_captions(captions_by_path)
    ambiguous_paths = norm_matches.ambiguous.keys() | caption_matches.ambiguous.keys()
    return [path for path in indexed_paths if path in ambiguous_paths]


def _publish_snapshot(writer: LibraryWriter, settings: RetrievalSettings, indexed_paths: list[str]) -> int:
    """Publish the snapshot and return its image count. The sentence encoder is loaded only if a caption is new."""

    @functools.cache
    def get_sentence_encoder() -> SentenceEncoder:
        return SentenceEncoder(settings)

    return writer.publish_snapshot(lambda texts: get_sentence_encoder().embed_texts(texts), indexed_paths)


def _find_duplicates(resolved_directory: Path, paths: list[str], rows_by_path: dict[str, int]) -> list[list[str]]:
    """Return the names of each group of files with the same pixels."""
    paths_by_row = defaultdict(list)
    for path in paths:
        paths_by_row[rows_by_path[path]].append(path)
    return [
        [get_relative_name(resolved_directory, Path(path)) for path in group]
        for group in paths_by_row.values()
        if len(group) > 1
    ]

"""Read one snapshot of a library: the images that an indexing run published. Search and recommendation use it."""

import contextlib
import functools
import io
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from affectloop.core.array_types import Float32Array
from affectloop.core.errors import LibraryError, NotFoundError
from affectloop.core.images.image_names import ImageIndex, parse_image_name
from affectloop.retrieval.library.database import (
    CATALOGUE_FILE,
    CATALOGUE_SCHEMA,
    VALENCE_MODEL_FILE,
    open_database,
    translate_storage_errors,
)
from affectloop.retrieval.library.valence_regression import ValenceRegressionModel
from affectloop.retrieval.library.vector_index import VectorIndex

_ENTRY_DTYPE = np.dtype([("row", "i8"), ("valence", "f4"), ("arousal", "f4"), ("estimate", "f4"), ("caption", "i8")])


class LibraryEntry(NamedTuple):
    """The catalogue's record of one image.

    Attributes
    ----------
    name
        The image's unique name in the library.
    path
        The path of the file that it was indexed from.
    caption
        Its caption, or else its description in the norms, or else its ImageNet labels.
    pixel_digest
        The SHA-256 of its pixels after resizing to the backbone's input.
    """

    name: str
    path: str
    caption: str
    pixel_digest: bytes


class LibrarySnapshot:
    """The images of a library, as its latest indexing run published them. Any thread may use it.

    An image is identified by its row, which is its index in every array. Rows are never reused: the row of an image
    whose files were removed stays, and `is_present` is false for it.

    Parameters
    ----------
    directory
        The library's directory.

    Attributes
    ----------
    fingerprint
        A SHA-256 of the snapshot's images, names, norms, estimates and caption rows.
    image_count
        The number of rows that are present.
    is_present : shape (row,)
        Whether the row's image is in this snapshot.
    valence, arousal : shape (row,)
        The norms, from -1 to 1, or NaN for an image without them.
    estimated_valence : shape (row,)
        The valence that `valence_model` estimates from the image's features.
    mean_pooled_features, saliency_weighted_features
        The feature vectors, by row.
    caption_embeddings
        The embeddings of the distinct captions.
    caption_rows : shape (row,)
        The row of each image's caption in `caption_embeddings`.
    close
        Call it to close the catalogue. Otherwise that happens when the snapshot is garbage-collected.

    Raises
    ------
    LibraryError
        If `directory` has no published snapshot, or a file of it cannot be read.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._catalogue_path = directory / CATALOGUE_FILE
        self._lock = threading.Lock()
        missing_library_error = LibraryError(
            f"There is no library in {directory}. Make it with `affectloop index PICTURES --library DIR`."
        )
        if not self._catalogue_path.is_file():
            raise missing_library_error
        with translate_storage_errors(self._catalogue_path), contextlib.ExitStack() as cleanup:
            self._database = open_database(self._catalogue_path, CATALOGUE_SCHEMA)
            cleanup.callback(self._database.close)
            self._database.execute("BEGIN")  # so that both tables are read from the same snapshot
            snapshot_record = self._database.execute("SELECT * FROM edition").fetchone()
            if not snapshot_record:
                raise missing_library_error
            cursor = self._database.execute("SELECT row, valence, arousal, estimate, caption FROM entries")
            entries = np.fromiter(cursor, _ENTRY_DTYPE)
            self._database.rollback()
            self.fingerprint, row_count, caption_count = snapshot_record
            self.mean_pooled_features = VectorIndex(directory, "plain", row_count)
            self.saliency_weighted_features = VectorIndex(directory, "attended", row_count)
            self.caption_embeddings = VectorIndex(directory, "captions", caption_count)
            self.valence_model = ValenceRegressionModel.read(directory / VALENCE_MODEL_FILE)
            # A finalizer, because searches may still be running on a snapshot when a newer one replaces it.
            self.close = weakref.finalize(self, cleanup.pop_all().close)
            self.close.atexit = False

        def build_row_column(values: Any, fill_value: Any) -> Any:
            """Return an array of shape (row,) with `values` at the entries' rows and `fill_value` elsewhere."""
            column = np.full(row_count, fill_value, np.asarray(values).dtype)
            column[entries["row"]] = values
            return column

        self.image_count = len(entries)
        self.is_present = build_row_column(True, False)
        self.valence = build_row_column(entries["valence"], np.nan)
        self.arousal = build_row_column(entries["arousal"], np.nan)
        self.estimated_valence = build_row_column(entries["estimate"], 0)
        self.caption_rows = build_row_column(entries["caption"], 0)

    @property
    def is_outdated(self) -> bool:
        """Whether an indexing run has published a different snapshot since this one was opened."""
        return bool(self._execute_query("SELECT fingerprint FROM edition") != [(self.fingerprint,)])

    def find_row(self, name: str) -> int | None:
        """Return the row of the image called `name`, or None if `name` matches no image or several.

        `name` is the image's name in the library, or the name of any of its files, in any case and with any suffix.
        """
        name = name.encode(errors="replace").decode()
        row = self._find_unique_row("SELECT row FROM entries WHERE name = ?", name)
        if row is not None:
            return row
        image_name = parse_image_name(name)
        records = self._execute_query("SELECT DISTINCT row FROM files WHERE key = ?", image_name.stem)
        rows = [row for (row,) in records]
        if not rows and len(image_name.list_stems()) == 1:
            return None
        if len(rows) != 1 or image_name.directories:  # only these names need the index, which is slow to build
            image_index, rows_by_path = self.file_index
            matches = image_index.match_names([name], rows_by_path)
            rows = [rows_by_path[path] for path in matches.names]
        return next(filter(self._is_row_present, rows), None)

    def get_row(self, name: str) -> int:
        """Return the row that `find_row` gives for `name`, or raise a `NotFoundError` if it gives none."""
        row = self.find_row(name)
        if row is None:
            raise NotFoundError(f'The library has no image "{name}", or has several. Use a name from a search result.')
        return row

    def find_row_by_file_digest(self, file_digest: bytes) -> int | None:
        """Return the row of the image that has a file with the SHA-256 `file_digest`, or None."""
        return self._find_unique_row("SELECT DISTINCT row FROM files WHERE sha256 = ?", file_digest)

    def find_row_by_pixel_digest(self, pixel_digest: bytes) -> int | None:
        """Return the row of the image whose resized pixels have the SHA-256 `pixel_digest`, or None."""
        return self._find_unique_row("SELECT row FROM pictures WHERE pixels = ?", pixel_digest)

    def read_entries(self, rows: Sequence[int]) -> list[LibraryEntry]:
        """Read the entry of each of `rows`, in order. Raise a `NotFoundError` if a later run has removed one."""
        rows_json = str(list(map(int, rows)))
        records = self._execute_query(
            "SELECT name, entries.path, text, pixels FROM json_each(?) JOIN entries ON entries.row = value "
            "JOIN captions ON captions.row = caption JOIN pictures ON pictures.row = value ORDER BY json_each.key",
            rows_json,
        )
        if len(records) < len(rows):
            raise NotFoundError("An image was removed from the library during this request. Repeat the request.")
        return list(map(LibraryEntry._make, records))

    def read_rows_by_name(self, offset: int = 0, limit: int = -1) -> dict[str, int]:
        """Return each image's row by name, sorted by name. Skip `offset` images, and return `limit` (-1 for all)."""
        return dict(self._execute_query("SELECT name, row FROM entries ORDER BY name LIMIT ? OFFSET ?", limit, offset))

    @functools.cached_property
    def file_index(self) -> tuple[ImageIndex, dict[str, int]]:
        """An index for matching names to the files of this snapshot's images, and the row of each file path."""
        files = self._execute_query(
            "SELECT path, name, row FROM files WHERE row < ? "
            "UNION ALL SELECT path, name, row FROM entries WHERE path NOT IN (SELECT path FROM files)",
            len(self.is_present),
        )
        names_by_path = {path: name for path, name, _ in files}
        rows_by_path = {path: row for path, _, row in files}
        return ImageIndex(names_by_path), rows_by_path

    def read_thumbnail(self, row: int) -> bytes:
        """Read the thumbnail of the image in `row`, as a JPEG file."""
        [(jpeg_bytes,)] = self._execute_query("SELECT thumbnail FROM views WHERE row = ?", row)
        return bytes(jpeg_bytes)

    def read_saliency_map(self, row: int) -> Float32Array:
        """Read the log fixation density predicted for the image in `row`, at the saliency head's resolution."""
        [(npy_bytes,)] = self._execute_query("SELECT saliency FROM views WHERE row = ?", row)
        return np.asarray(np.load(io.BytesIO(npy_bytes)), np.float32)

    def _is_row_present(self, row: int) -> bool:
        """Return whether `row` is in this snapshot. The catalogue may already have the rows of a later run."""
        return row < len(self.is_present) and bool(self.is_present[row])

    def _find_unique_row(self, query: str, parameter: object) -> int | None:
        """Return the present row that the SQL `query` selects, or None if it selects none or several."""
        rows = [row for (row,) in self._execute_query(query, parameter) if self._is_row_present(row)]
        return rows[0] if len(rows) == 1 else None

    def _execute_query(self, query: str, *parameters: object) -> list[Any]:
        with self._lock, translate_storage_errors(self._catalogue_path):
            return self._database.execute(query, parameters).fetchall()

"""Write the files and images of an indexing run to a library, and publish them as a snapshot.

Committed changes survive a crash, and readers see only complete snapshots.
"""

import contextlib
import hashlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from affectloop.core.array_types import ByteArray, Float32Array
from affectloop.core.errors import LibraryError
from affectloop.core.images.image_names import build_short_names, parse_image_name
from affectloop.core.images.norms import Norm
from affectloop.retrieval.library.database import CATALOGUE_FILE, CATALOGUE_SCHEMA, WRITER_LOCK_FILE, open_database
from affectloop.retrieval.library.vector_index import CODECS_BY_FILE_STEM, SENTENCE_CODEC, VectorIndex

_COMMIT_INTERVAL_S = 2.0
_CAPTION_BATCH_SIZE = 4096


class ImageAnalysis(NamedTuple):
    """Everything that a library stores of an image's content.

    Attributes
    ----------
    mean_pooled_features, saliency_weighted_features : shape (2048,)
        The ResNet-50 features as `FEATURE_CODEC` encodes them.
    labels
        The most probable ImageNet labels, which are the caption if no table gives one.
    estimated_valence
        The valence regression's estimate, from -1 to 1.
    thumbnail_jpeg
        The thumbnail as a JPEG file.
    saliency_npy
        The predicted log fixation density as a .npy file.
    """

    mean_pooled_features: ByteArray
    saliency_weighted_features: ByteArray
    labels: str
    estimated_valence: float
    thumbnail_jpeg: bytes
    saliency_npy: bytes


class IndexedFile(NamedTuple):
    """An image file that has been read.

    Attributes
    ----------
    path, relative_name
        The file's full path, and its path relative to the indexed directory.
    size_bytes, modified_ns
        Its size and modification time, by which a later run detects a change.
    file_digest
        The SHA-256 of its bytes.
    pixel_digest
        The SHA-256 of its pixels after resizing to the backbone's input. Files with the same digest are one image.
    """

    path: Path
    relative_name: str
    size_bytes: int
    modified_ns: int
    file_digest: bytes
    pixel_digest: bytes


class _ImageMetadata(NamedTuple):
    """The catalogue's columns for one file, or merged over all files of one image."""

    row: int
    relative_name: str
    path: str
    valence: float | None
    arousal: float | None
    estimated_valence: float
    caption: str | None
    description: str | None
    labels: str

    def fill_missing_fields(self, other: _ImageMetadata) -> _ImageMetadata:
        """Return a copy in which each field that is None has its value in `other`."""
        values = (fallback if value is None else value for value, fallback in zip(self, other, strict=True))
        return _ImageMetadata._make(values)


class _CatalogueEntry(NamedTuple):
    """A row of the `entries` table, in the order of its columns."""

    row: int
    name: str
    path: str
    valence: float | None
    arousal: float | None
    estimated_valence: float
    caption_row: int


class LibraryWriter:
    """Exclusive write access to a library. Only one thread may use it.

    Searches see its changes after `publish_snapshot`.

    Parameters
    ----------
    directory
        The library's directory, which must exist.

    Attributes
    ----------
    rows_by_pixel_digest
        The row of every image that was ever added, in row order.
    close
        Call it to discard uncommitted changes, close the files and release the library's lock.

    Raises
    ------
    LibraryError
        If another writer holds the lock, or a file of the library is damaged.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        with contextlib.ExitStack() as cleanup:
            try:
                cleanup.enter_context(FileLock(directory / WRITER_LOCK_FILE, timeout=0))
            except Timeout as error:
                raise LibraryError(f"Another `affectloop index` is writing to {directory}. Let it finish.") from error
            self._database = open_database(directory / CATALOGUE_FILE, CATALOGUE_SCHEMA)
            cleanup.callback(self._database.close)
            # The fingerprint depends on the order, and some versions of SQLite would scan the index of `pixels`.
            self.rows_by_pixel_digest: dict[bytes, int] = dict(
                self._database.execute("SELECT pixels, row FROM pictures ORDER BY row")
            )
            self._rows_by_caption: dict[str, int] = dict(self._database.execute("SELECT text, row FROM captions"))
            self._vector_files = {}
            for file_stem, row_count in self._count_vector_rows().items():
                VectorIndex(directory, file_stem, row_count)  # raises if the file lacks a committed row
                path = directory / f"{file_stem}.rows"
                path.touch()
                vector_file = cleanup.enter_context(path.open("r+b"))
                # Any rows beyond the committed ones are from an interrupted run, and are overwritten.
                vector_file.seek(row_count * CODECS_BY_FILE_STEM[file_stem].dimension)
                self._vector_files[file_stem] = vector_file
            self.close = cleanup.pop_all().close
        self._last_commit_time = time.monotonic()

    def read_file_states(self, image_directory: Path) -> dict[str, tuple[int, int]]:
        """Return the stored size in bytes and modification time in nanoseconds of each path under `image_directory`."""
        prefix = os.path.join(image_directory, "")  # noqa: PTH118
        query = "SELECT path, size, modified_ns FROM files WHERE substr(path, 1, ?) = ?"
        cursor = self._database.execute(query, (len(prefix), prefix))
        return {path: (size_bytes, modified_ns) for path, size_bytes, modified_ns in cursor}

    def remove_files(self, paths: Iterable[str]) -> None:
        """Remove `paths` from the catalogue. An image without any file is omitted from the next snapshot."""
        self._database.executemany("DELETE FROM files WHERE path = ?", ((path,) for path in paths))

    def add_file(self, file: IndexedFile, analysis: ImageAnalysis | None) -> None:
        """Add `file`, or update it and keep its norms and caption. Commit if the commit interval has elapsed.

        `analysis` may be None if the library already has an image with the file's pixels.
        """
        if file.pixel_digest not in self.rows_by_pixel_digest:
            assert analysis
            self._add_image(file.pixel_digest, analysis)
        row = self.rows_by_pixel_digest[file.pixel_digest]
        name_columns = (str(file.path), file.relative_name, parse_image_name(file.path.name).stem)
        state_columns = (file.size_bytes, file.modified_ns, file.file_digest, row)
        self._database.execute(
            "INSERT INTO files (path, name, key, size, modified_ns, sha256, row) VALUES (?, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET (size, modified_ns, sha256, row) = (?, ?, ?, ?)",
            (*name_columns, *state_columns, *state_columns),
        )
        if time.monotonic() > self._last_commit_time + _COMMIT_INTERVAL_S:
            self._commit_changes()

    def read_rows_by_path(self) -> dict[str, int]:
        """Return the image row of each file path in the catalogue."""
        return dict(self._database.execute("SELECT path, row FROM files"))

    def set_norms(self, norms_by_path: Mapping[str, Norm | None]) -> None:
        """Store the valence, arousal and description of each file path. None clears them."""
        rows = (
            (norm.valence, norm.arousal, norm.description, path) if norm else (None, None, None, path)
            for path, norm in norms_by_path.items()
        )
        self._database.executemany("UPDATE files SET (valence, arousal, description) = (?, ?, ?) WHERE path = ?", rows)

    def set_captions(self, captions_by_path: Mapping[str, str | None]) -> None:
        """Store the caption of each file path. None clears it."""
        rows = ((caption, path) for path, caption in captions_by_path.items())
        self._database.executemany("UPDATE files SET caption = ? WHERE path = ?", rows)

    def publish_snapshot(
        self, embed_texts: Callable[[Sequence[str]], Float32Array], preferred_paths: Iterable[str] = ()
    ) -> int:
        """Commit all changes and make them visible to searches.

        Parameters
        ----------
        embed_texts
            Returns the embeddings of texts, shape (text, 384). It is called only for new captions.
        preferred_paths
            An image with several files is named after one of these if possible, and then after one that has norms. Its
            norms and caption come from the first of its files, in that order, that has them.

        Returns
        -------
        int
            The number of images in the snapshot.
        """
        images = self._merge_file_metadata(set(preferred_paths))
        texts = [image.caption or image.description or image.labels for image in images]
        new_texts = [text for text in dict.fromkeys(texts) if text not in self._rows_by_caption]
        self._add_captions(new_texts, embed_texts)
        self._commit_changes()
        for file_stem, row_count in self._count_vector_rows().items():
            VectorIndex(self._directory, file_stem, row_count).save_approximate_index()
        names = _choose_unique_names(images)
        entries = [
            _CatalogueEntry(
                row=image.row,
                name=name,
                path=image.path,
                valence=image.valence,
                arousal=image.arousal,
                estimated_valence=image.estimated_valence,
                caption_row=self._rows_by_caption[text],
            )
            for image, name, text in zip(images, names, texts, strict=True)
        ]
        fingerprint = _compute_fingerprint(self.rows_by_pixel_digest, entries)
        snapshot_record = (fingerprint, len(self.rows_by_pixel_digest), len(self._rows_by_caption))
        self._replace_table_rows("entries", entries)
        self._replace_table_rows("edition", [snapshot_record])
        self._commit_changes()
        return len(entries)

    def _add_image(self, pixel_digest: bytes, analysis: ImageAnalysis) -> None:
        """Append a new image to the feature files and the catalogue, in the next row."""
        row = len(self.rows_by_pixel_digest)
        self._vector_files["plain"].write(analysis.mean_pooled_features.data)
        self._vector_files["attended"].write(analysis.saliency_weighted_features.data)
        image_record = (row, pixel_digest, analysis.labels, analysis.estimated_valence)
        view_record = (row, analysis.thumbnail_jpeg, analysis.saliency_npy)
        self._database.execute("INSERT INTO pictures VALUES (?, ?, ?, ?)", image_record)
        self._database.execute("INSERT INTO views VALUES (?, ?, ?)", view_record)
        self.rows_by_pixel_digest[pixel_digest] = row

    def _merge_file_metadata(self, preferred_paths: set[str]) -> list[_ImageMetadata]:
        """Return each image's metadata in row order. Each field comes from the first of its files that has it."""
        cursor = self._database.execute(
            "SELECT row, name, path, valence, arousal, estimate, caption, description, labels "
            "FROM files JOIN pictures USING (row) ORDER BY row, valence IS NULL, length(path), path"
        )
        files = sorted(map(_ImageMetadata._make, cursor), key=lambda file: (file.row, file.path not in preferred_paths))
        images: dict[int, _ImageMetadata] = {}
        for file in files:
            images[file.row] = images[file.row].fill_missing_fields(file) if file.row in images else file
        return list(images.values())

    def _replace_table_rows(self, table: str, rows: Sequence[tuple[object, ...]]) -> None:
        """Replace the content of `table` with `rows`. Nothing is written if it is the same."""
        cursor = self._database.execute(f"SELECT * FROM {table} ORDER BY rowid")
        placeholders = ", ".join("?" for _ in cursor.description)
        if cursor.fetchall() != rows:
            self._database.execute(f"DELETE FROM {table}")
            self._database.executemany(f"INSERT INTO {table} VALUES ({placeholders})", rows)

    def _count_vector_rows(self) -> dict[str, int]:
        """Return the number of rows that the catalogue has for each vector file, by file stem."""
        return {
            "plain": len(self.rows_by_pixel_digest),
            "attended": len(self.rows_by_pixel_digest),
            "captions": len(self._rows_by_caption),
        }

    def _add_captions(self, texts: list[str], embed_texts: Callable[[Sequence[str]], Float32Array]) -> None:
        """Embed and append the new caption `texts`, with a commit after each batch."""
        for start in range(0, len(texts), _CAPTION_BATCH_SIZE):
            batch = texts[start : start + _CAPTION_BATCH_SIZE]
            for text, vector in zip(batch, embed_texts(batch), strict=True):
                row = len(self._rows_by_caption)
                self._vector_files["captions"].write(SENTENCE_CODEC.encode(vector).data)
                self._database.execute("INSERT INTO captions VALUES (?, ?)", (row, text))
                self._rows_by_caption[text] = row
            self._commit_changes()

    def _commit_changes(self) -> None:
        """Sync the vector files and then commit, so that the catalogue never refers to a row that is not on disk."""
        for file in self._vector_files.values():
            file.flush()
            os.fsync(file.fileno())
        self._database.commit()
        self._last_commit_time = time.monotonic()


def _compute_fingerprint(pixel_digests: Iterable[bytes], entries: Iterable[_CatalogueEntry]) -> str:
    """Hash a snapshot's images and entries. Paths are omitted, so moving the image files keeps the fingerprint."""
    digest = hashlib.sha256(b"".join(pixel_digests))
    for entry in entries:
        # The repr of this plain tuple is a storage format: sessions record the fingerprint as `library_sha256`.
        values = (entry.row, entry.name, entry.valence, entry.arousal, entry.estimated_valence, entry.caption_row)
        digest.update(repr(values).encode())
    return digest.hexdigest()


def _choose_unique_names(images: list[_ImageMetadata]) -> list[str]:
    """Name each image by its file name, or where that is not unique, by its relative path, or else by its full path."""
    relative_names = [image.relative_name for image in images]
    full_paths = [image.path for image in images]
    names = build_short_names(relative_names)
    for longer_names in (relative_names, full_paths):
        name_counts = Counter(names)
        names = [
            name if name_counts[name] == 1 else longer_name
            for name, longer_name in zip(names, longer_names, strict=True)
        ]
    return names

"""The file names in a library directory, the schema of its SQLite catalogue, and opening a library's databases."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from affectloop.core.errors import LibraryError

FORMAT_VERSION = 1
CATALOGUE_FILE = "library.sqlite"
SALIENCY_HEAD_FILE = "saliency.onnx"
VALENCE_MODEL_FILE = "valence.npz"
WRITER_LOCK_FILE = "index.lock"
_BUSY_TIMEOUT_S = 60

# The schema is a storage format. `pictures`, `views` and `captions` are append-only, and their `row` is the row in the
# vector files. `files` lists the files of the indexed directories. `entries` and `edition` are the snapshot that
# searches read: they are derived from the other tables in one transaction, at the end of an indexing run.
CATALOGUE_SCHEMA = """
CREATE TABLE pictures (
    row INTEGER PRIMARY KEY, pixels BLOB UNIQUE NOT NULL, labels TEXT NOT NULL, estimate REAL NOT NULL
);
CREATE TABLE views (row INTEGER PRIMARY KEY, thumbnail BLOB NOT NULL, saliency BLOB NOT NULL);
CREATE TABLE captions (row INTEGER PRIMARY KEY, text TEXT UNIQUE NOT NULL);
CREATE TABLE files (
    path TEXT PRIMARY KEY, name TEXT NOT NULL, key TEXT NOT NULL, size INTEGER, modified_ns INTEGER, sha256 BLOB,
    row INTEGER NOT NULL, valence REAL, arousal REAL, description TEXT, caption TEXT
);
CREATE INDEX files_by_key ON files (key);
CREATE INDEX files_by_content ON files (sha256);
CREATE TABLE entries (
    row INTEGER PRIMARY KEY, name TEXT UNIQUE NOT NULL, path TEXT NOT NULL, valence REAL, arousal REAL,
    estimate REAL NOT NULL, caption INTEGER NOT NULL
);
CREATE TABLE edition (fingerprint TEXT NOT NULL, pictures INTEGER NOT NULL, captions INTEGER NOT NULL);
"""


@contextlib.contextmanager
def translate_storage_errors(path: Path) -> Iterator[None]:
    """Raise each `OSError` or `sqlite3.Error` of the `with` block as a `LibraryError` that names `path`."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise LibraryError(f"Cannot use {path}: {cause}. Check its disk and permissions, or restore it.") from error


def open_database(path: Path, schema: str) -> sqlite3.Connection:
    """Open the SQLite database at `path`, and execute the SQL script `schema` if the database is new.

    Any thread may use the connection, but the caller must serialise its use with a lock: two threads that run the same
    statement concurrently can receive each other's rows.

    Raises
    ------
    LibraryError
        If the file cannot be opened, or its format is newer than `FORMAT_VERSION`.
    """
    with translate_storage_errors(path):
        database = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S, check_same_thread=False)
        try:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise LibraryError(
                    f"{path} has format {version}, newer than this affectloop's {FORMAT_VERSION}. Upgrade it."
                )
            if not version:
                # Another process may create the tables between the version check and this transaction.
                schema = schema.replace("TABLE", "TABLE IF NOT EXISTS").replace("INDEX", "INDEX IF NOT EXISTS")
                database.executescript(f"BEGIN IMMEDIATE; {schema} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;")
        except BaseException:
            database.close()
            raise
    return database

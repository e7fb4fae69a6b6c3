"""The entry point for searching a library from Python, the command line and the HTTP service."""

import threading
from pathlib import Path

from affectloop.core.config.settings import RetrievalSettings
from affectloop.retrieval.library.reader import LibrarySnapshot
from affectloop.retrieval.participants.store import ParticipantStore
from affectloop.retrieval.query import Query, Results
from affectloop.retrieval.search.searcher import Searcher


class OpenLibrary:
    """An open library and its participant store, which switches to each new snapshot that `affectloop index` publishes.

    Any thread may use it. Call `close`, or use `contextlib.closing`.

    Parameters
    ----------
    folder
        The library's directory.
    settings
        The device and the directory of the pretrained weights. None selects the defaults.

    Raises
    ------
    LibraryError
        If `folder` is not a readable library.
    """

    def __init__(self, folder: Path, settings: RetrievalSettings | None = None) -> None:
        self._directory = folder
        self._settings = settings
        self._lock = threading.Lock()
        self._searcher = Searcher(LibrarySnapshot(folder), ParticipantStore(folder), settings)

    def get_searcher(self) -> Searcher:
        """Return the searcher of the latest snapshot, and open that snapshot if it is new."""
        with self._lock:
            if self._searcher.library.is_outdated:
                snapshot = LibrarySnapshot(self._directory)
                self._searcher = Searcher(snapshot, self._searcher.participant_store, self._settings)
            return self._searcher

    def search(self, query: Query) -> Results:
        """Rank the images of the latest snapshot for `query`. `Searcher.search` lists the errors."""
        return self.get_searcher().search(query)

    def close(self) -> None:
        """Close the catalogue and the participant store."""
        self._searcher.library.close()
        self._searcher.participant_store.close()

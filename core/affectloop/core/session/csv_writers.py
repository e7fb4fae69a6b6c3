"""Write a session's CSV tables from its events.

Each row is written as soon as it is known, so after a crash the tables are complete up to that row.
"""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from affectloop.core.events import Epoch, Quality, Valence, Viewing
from affectloop.core.features import build_feature_names
from affectloop.core.session.directory import FEATURES_FILE, FIXATIONS_FILE, QUALITY_FILE, TRIALS_FILE, VIEWINGS_FILE
from affectloop.core.storage.store import SessionStore, StoredFile

# Each column is read from the event's field of the same name.
TRIAL_COLUMNS = (
    "trial",
    "onset_s",
    "image",
    "label",
    "status",
    "reason",
    "p_positive",
    "arousal",
    "p_high_arousal",
    "quality",
    "model",
    "detail",
)
# The field of `Valence.reliability` for each column.
RELIABILITY_COLUMNS = {"reliability": "accuracy", "reliability_low": "low", "reliability_high": "high"}
VIEWING_COLUMNS = (
    "trial",
    "image",
    "ending",
    "shown_s",
    "dropped_frames",
    "triggered",
    "rating",
    "label",
    "role",
    "choice",
)
FIXATION_COLUMNS = ("start_s", "duration_s", "x", "y")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def escape_formula(cell: object) -> object:
    """Return `cell`, prefixed with an apostrophe if it is text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES):
        return f"'{cell}"
    return cell


class _CsvWriter:
    """Append rows to one CSV file.

    A resumed session adds every row again. The file's existing bytes are kept as far as they match those rows.
    """

    def __init__(self, file: StoredFile, columns: Sequence[str], is_simulated: bool) -> None:
        self._file = file
        self._existing_content = file.read()
        self._size_bytes = 0
        self._simulated_cells = [1] if is_simulated else []
        header = [*columns, "simulated"] if is_simulated else columns
        self._write_rows([header])

    def add_rows(self, rows: Iterable[Iterable[object]]) -> None:
        self._write_rows([*row, *self._simulated_cells] for row in rows)

    def drop_unmatched_content(self) -> None:
        """Truncate the file after the rows that have been added."""
        if len(self._existing_content) > self._size_bytes:
            self._file.truncate(self._size_bytes)
        self._existing_content = b""

    def _write_rows(self, rows: Iterable[Iterable[object]]) -> None:
        buffer = io.StringIO()
        csv.writer(buffer).writerows(rows)
        content = buffer.getvalue().encode()
        if not self._existing_content.startswith(content, self._size_bytes):
            self.drop_unmatched_content()
            self._file.write(content)
        self._size_bytes += len(content)


class _PresenterWriters(NamedTuple):
    viewings: _CsvWriter
    fixations: _CsvWriter


class SessionCsvWriters:
    """Write trials.csv, features.csv and quality.csv, and from the first viewing on the presenter's two tables.

    Parameters
    ----------
    store
        The session's files.
    channel_names
        The names of the montage's channels.
    is_simulated
        Whether each table ends in a column `simulated`.
    """

    def __init__(self, store: SessionStore, channel_names: list[str], is_simulated: bool) -> None:
        self._store = store
        self._channel_names = channel_names
        self._is_simulated = is_simulated
        self._presenter_writers: _PresenterWriters | None = None
        self._trials_writer = self._open_writer(TRIALS_FILE, [*TRIAL_COLUMNS, *RELIABILITY_COLUMNS])
        feature_names = build_feature_names(channel_names)
        self._features_writer = self._open_writer(FEATURES_FILE, ["trial", "onset_s", *feature_names])
        self._quality_writer = self._open_writer(QUALITY_FILE, ["time_s", "channel", "sci", "peak_power", "good"])

    def add_trial(self, epoch: Epoch, outcome: Valence) -> None:
        """Add `outcome` to trials.csv and, unless `epoch` was rejected, its features to features.csv."""
        reliability_cells = [getattr(outcome.reliability, field, None) for field in RELIABILITY_COLUMNS.values()]
        outcome_cells = [escape_formula(getattr(outcome, column)) for column in TRIAL_COLUMNS]
        self._trials_writer.add_rows([outcome_cells + reliability_cells])
        if epoch.status == "ok":
            self._features_writer.add_rows([[epoch.trial, epoch.onset_s, *epoch.features]])

    def add_quality(self, quality: Quality) -> None:
        """Add one row per channel of `quality` to quality.csv."""
        rows = zip(self._channel_names, quality.sci, quality.peak_power, map(int, quality.good), strict=True)
        self._quality_writer.add_rows((quality.time_s, *row) for row in rows)

    def add_viewing(self, viewing: Viewing) -> None:
        """Add `viewing` to viewings.csv, and its fixations to fixations.csv."""
        if self._presenter_writers is None:
            self._presenter_writers = _PresenterWriters(
                viewings=self._open_writer(VIEWINGS_FILE, VIEWING_COLUMNS),
                fixations=self._open_writer(FIXATIONS_FILE, ["trial", "image", *FIXATION_COLUMNS]),
            )
        viewing_cells = [escape_formula(getattr(viewing, column)) for column in VIEWING_COLUMNS]
        self._presenter_writers.viewings.add_rows([viewing_cells])
        image_cell = escape_formula(viewing.image)
        fixation_rows = []
        for fixation in viewing.fixations:
            fixation_cells = [getattr(fixation, column) for column in FIXATION_COLUMNS]
            fixation_rows.append([viewing.trial, image_cell, *fixation_cells])
        self._presenter_writers.fixations.add_rows(fixation_rows)

    def drop_unmatched_content(self) -> None:
        """Remove what a crash left after the rows that have been added again, such as part of a row."""
        writers = [self._trials_writer, self._features_writer, self._quality_writer]
        if self._presenter_writers:
            writers.extend(self._presenter_writers)
        for writer in writers:
            writer.drop_unmatched_content()

    def _open_writer(self, file_name: str, columns: Sequence[str]) -> _CsvWriter:
        return _CsvWriter(self._store.get_file(file_name), columns, self._is_simulated)

"""Store participants' decoded trials and gaze features for the images of a library.

These are personal data, so they are in a separate SQLite file that only its owner can read.
"""

import threading
from pathlib import Path
from typing import Any, NamedTuple

from affectloop.core.array_types import ByteArray
from affectloop.core.errors import NotFoundError
from affectloop.core.events import Session, Valence, Viewing
from affectloop.core.participant_id import normalize_participant_id
from affectloop.retrieval.library.database import open_database, translate_storage_errors

PARTICIPANT_STORE_FILE = "participants.sqlite"

# The schema is a storage format. The primary keys make each trial count once. Deleting a participant keeps their rows
# of `sessions`, with `participant` NULL, so that a session that is still on the bus or is replayed is not stored again.
_SCHEMA = """
CREATE TABLE sessions (session TEXT PRIMARY KEY, participant TEXT, simulated INTEGER NOT NULL);
CREATE TABLE trials (
    session TEXT, trial INTEGER, image TEXT, pixels BLOB, p_positive REAL NOT NULL, label TEXT,
    accuracy REAL, scored INTEGER NOT NULL, PRIMARY KEY (session, trial)
);
CREATE TABLE viewings (
    session TEXT, trial INTEGER, label TEXT, pixels BLOB, attended BLOB, PRIMARY KEY (session, trial)
);
CREATE INDEX sessions_by_participant ON sessions (participant);
"""
# Ids are stored as they were typed. This selects the sessions of every spelling of the parameter.
_PARTICIPANT_CONDITION = (
    "participant IN (SELECT participant FROM sessions WHERE normalize_id(participant) = normalize_id(?))"
)


class DecodedTrial(NamedTuple):
    """The decoder's result for one trial.

    Attributes
    ----------
    p_positive
        The decoded probability of positive valence.
    label
        The trial's label, or else the one from the participant's rating, or None.
    image
        The name of the image that was shown.
    pixel_digest
        The image's pixel digest, or None if it was not in the library when the trial was stored.
    accuracy, scored_trial_count
        The running accuracy that the decoder reported, or None, and the number of earlier trials that it covers.
    """

    p_positive: float
    label: str | None
    image: str | None = None
    pixel_digest: bytes | None = None
    accuracy: float | None = None
    scored_trial_count: int = 0


class ParticipantKey(NamedTuple):
    """The identity of a stored participant. A simulated and a real participant with the same id are distinct."""

    participant_id: str
    simulated: bool

    def has_id(self, participant_id: str) -> bool:
        """Return whether `participant_id` is any spelling of this participant's id."""
        return normalize_participant_id(self.participant_id) == normalize_participant_id(participant_id)


class ParticipantStore:
    """The database of participants' trials and viewings. Any thread, and any number of processes, may use it.

    Its methods raise a `LibraryError` if the file cannot be read or written.

    Parameters
    ----------
    library_directory
        The directory of the database file, which is created if it is absent. None keeps the data in memory.

    Attributes
    ----------
    close
        Call it to close the database.
    """

    def __init__(self, library_directory: Path | None = None) -> None:
        self._path = library_directory / PARTICIPANT_STORE_FILE if library_directory else Path(":memory:")
        self._lock = threading.Lock()
        with translate_storage_errors(self._path):
            if library_directory and not self._path.exists():
                self._path.touch(0o600)
            self._database = open_database(self._path, _SCHEMA)
            self._database.execute("PRAGMA secure_delete = ON")
            self._database.create_function("normalize_id", 1, _normalize_stored_id, deterministic=True)
        self.close = self._database.close

    @property
    def revision(self) -> tuple[int, int]:
        """A value that changes whenever this or another connection changes the content. It is used as a cache key."""
        [(data_version,)] = self._execute_query("PRAGMA data_version")
        return data_version, self._database.total_changes

    def register_session(self, start_event: Session) -> str:
        """Record the session that `start_event` starts, and return the key under which to add its trials.

        A replay has the key of its original session. If the session has no participant id, the key is used as the id.
        """
        session_key = start_event.origin or start_event.session
        self._execute_query(
            "INSERT OR IGNORE INTO sessions VALUES (?, ?, ?)",
            session_key,
            start_event.participant or session_key,
            start_event.simulated,
        )
        return session_key

    def add_trial(self, session_key: str, outcome: Valence, pixel_digest: bytes | None) -> None:
        """Store a decoded trial, unless it is already stored or its participant was deleted.

        Parameters
        ----------
        session_key
            The result of `register_session`.
        outcome
            The trial's outcome, which must have a `p_positive`.
        pixel_digest
            The pixel digest of the trial's image, or None if it is not in the library.
        """
        accuracy = outcome.reliability.accuracy if outcome.reliability else None
        scored_trial_count = outcome.reliability.trials if outcome.reliability else 0
        self._insert_row(
            "trials",
            session_key,
            outcome.trial,
            outcome.image,
            pixel_digest,
            outcome.p_positive,
            outcome.label,
            accuracy,
            scored_trial_count,
        )

    def has_viewing(self, session_key: str, trial: int) -> bool:
        """Return whether the viewing of `trial` in the session `session_key` is stored."""
        return bool(self._execute_query("SELECT 1 FROM viewings WHERE session = ? AND trial = ?", session_key, trial))

    def add_viewing(
        self, session_key: str, viewing: Viewing, pixel_digest: bytes | None, gaze_features: ByteArray | None
    ) -> None:
        """Store a viewing's label and gaze features, unless it is already stored or its participant was deleted.

        Parameters
        ----------
        session_key
            The result of `register_session`.
        viewing
            The viewing.
        pixel_digest
            The pixel digest of its image, or None if that is not in the library.
        gaze_features : shape (2048,)
            The image's encoded features, weighted by the viewing's fixations, or None.
        """
        feature_bytes = None if gaze_features is None else gaze_features.tobytes()
        self._insert_row("viewings", session_key, viewing.trial, viewing.label, pixel_digest, feature_bytes)

    def count_trials_by_participant(self) -> dict[ParticipantKey, int]:
        """Return the number of decoded trials of every participant, sorted by id. Spellings of an id are merged."""
        rows = self._execute_query(
            "SELECT min(participant), simulated, count(trial) FROM sessions LEFT JOIN trials USING (session) "
            "WHERE participant NOT NULL GROUP BY normalize_id(participant), simulated ORDER BY 1, 2"
        )
        return {
            ParticipantKey(participant_id, bool(simulated)): trial_count
            for participant_id, simulated, trial_count in rows
        }

    def read_trials(self, participant: ParticipantKey) -> list[DecodedTrial]:
        """Read all decoded trials of `participant`, ordered by session key and trial number."""
        rows = self._execute_query(
            "SELECT p_positive, coalesce(trials.label, viewings.label), image, trials.pixels, accuracy, scored "
            "FROM sessions JOIN trials USING (session) LEFT JOIN viewings USING (session, trial) "
            f"WHERE {_PARTICIPANT_CONDITION} AND simulated = ? ORDER BY session, trial",
            participant.participant_id,
            participant.simulated,
        )
        return [DecodedTrial(*row) for row in rows]

    def read_gaze_features(self, participant: ParticipantKey) -> dict[bytes, bytes]:
        """Return, by pixel digest, the encoded gaze features of the last viewing of each image by `participant`."""
        rows = self._execute_query(
            "SELECT pixels, attended FROM sessions JOIN viewings USING (session) "
            f"WHERE {_PARTICIPANT_CONDITION} AND simulated = ? AND attended NOT NULL ORDER BY session, trial",
            participant.participant_id,
            participant.simulated,
        )
        return dict(rows)

    def delete_participant(self, participant_id: str) -> list[str]:
        """Overwrite the participant's rows on disk, and return the spellings of the id that they were stored under.

        Raises
        ------
        NotFoundError
            If no session has any spelling of `participant_id`.
        """
        with self._lock, translate_storage_errors(self._path), self._database as database:
            sessions_subquery = f"SELECT session FROM sessions WHERE {_PARTICIPANT_CONDITION}"
            for table in ("trials", "viewings"):
                database.execute(f"DELETE FROM {table} WHERE session IN ({sessions_subquery})", (participant_id,))
            query = f"SELECT DISTINCT participant FROM sessions WHERE {_PARTICIPANT_CONDITION} ORDER BY 1"
            spellings = [spelling for (spelling,) in database.execute(query, (participant_id,))]
            if not spellings:
                raise NotFoundError(f'The library has no data of a participant "{participant_id}".')
            database.execute(
                f"UPDATE sessions SET participant = NULL WHERE {_PARTICIPANT_CONDITION}", (participant_id,)
            )
        return spellings

    def _insert_row(self, table: str, session_key: str, *other_columns: object) -> None:
        """Insert a row into `table` if its key is new, and the session is registered and has a participant."""
        columns = (session_key, *other_columns)
        placeholders = ", ".join("?" for _ in columns)
        self._execute_query(
            f"INSERT OR IGNORE INTO {table} SELECT {placeholders} "
            "FROM sessions WHERE session = ? AND participant NOT NULL",
            *columns,
            session_key,
        )

    def _execute_query(self, statement: str, *parameters: object) -> list[Any]:
        """Execute `statement` in its own transaction, and return all result rows. The caller must not hold `_lock`."""
        with self._lock, translate_storage_errors(self._path), self._database as database:
            return database.execute(statement, parameters).fetchall()


def _normalize_stored_id(participant_id: str | None) -> str | None:
    return None if participant_id is None else normalize_participant_id(participant_id)

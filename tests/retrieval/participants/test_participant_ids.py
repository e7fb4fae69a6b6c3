import contextlib
import shutil
import sqlite3

import pytest

from affectloop.core.errors import NotFoundError
from affectloop.retrieval.participants.store import ParticipantKey
from affectloop.retrieval.query import Query
from affectloop.retrieval.service import OpenLibrary
from affectloop.retrieval.session_ingest import EventIngester
from tests.support.paths import STORED_DIRECTORY
from tests.support.synthetic_images import make_decoded_session

RELEASED_LIBRARY = STORED_DIRECTORY / "release-0.1" / "library"
IMAGE_NAME = "discs-03.png"


@pytest.fixture
def library(tmp_path):
    """A library in the released format, which holds the participants P1 and Sub-02."""
    shutil.copytree(RELEASED_LIBRARY, tmp_path / "library")
    with contextlib.closing(OpenLibrary(tmp_path / "library")) as open_library:
        yield open_library


def add_sessions(library, *participant_ids):
    """Store a session of 41 trials for each of `participant_ids`. The last trial shows `IMAGE_NAME`."""
    ingester = EventIngester(library.get_searcher)
    for index, participant_id in enumerate(participant_ids):
        for event in make_decoded_session(participant_id, [(IMAGE_NAME, 0.9)], session=f"session-{index}"):
            ingester.handle_event(event)


def test_spellings_of_one_id_are_one_participant(library):
    searcher = library.get_searcher()
    released_counts = searcher.participant_store.count_trials_by_participant()
    add_sessions(library, "Zo\xe9", "zoe\u0301", "Zoe")
    trial_counts = searcher.participant_store.count_trials_by_participant()
    assert trial_counts == released_counts | {ParticipantKey("Zo\xe9", False): 82, ParticipantKey("Zoe", False): 41}
    assert library.search(Query(valence=0.5, participant="ZOE\u0301")).trials == 2
    upper_case_trials = searcher.collect_earlier_trials("ZO\xc9", pooled=True)
    assert upper_case_trials == searcher.collect_earlier_trials("Zo\xe9", pooled=True)
    assert len(searcher.collect_earlier_trials("ZO\xc9", pooled=False)) == 2


def test_forget_erases_every_spelling_and_no_other_participant(library, commands, tmp_path):
    add_sessions(library, "p1", "sub-P1", "P01", "P10", "Subp1")
    output = commands.run("forget", "P1", "--library", tmp_path / "library")
    assert "P1 and p1 and sub-P1" in output
    with contextlib.closing(sqlite3.connect(tmp_path / "library" / "participants.sqlite")) as database:
        for table in ("trials", "viewings"):
            rows = database.execute(f"SELECT DISTINCT participant FROM {table} JOIN sessions USING (session)")
            assert {participant_id for (participant_id,) in rows} <= {"P01", "P10", "Subp1", "Sub-02"}
    trial_counts = library.get_searcher().participant_store.count_trials_by_participant()
    assert {participant.participant_id for participant in trial_counts} == {"P01", "P10", "Subp1", "Sub-02"}
    assert all(trial_counts.values())
    assert b"sub-P1" not in (tmp_path / "library" / "participants.sqlite").read_bytes()
    with pytest.raises(NotFoundError):
        library.search(Query(valence=0.5, participant="p1"))

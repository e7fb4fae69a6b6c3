"""Digests and names that stored sessions and generated HTTP clients depend on, as release 0.1 produced them."""

import contextlib
import shutil
import sqlite3

import pytest

from affectloop.retrieval.http_api import create_retrieval_app
from affectloop.retrieval.library.reader import LibrarySnapshot
from affectloop.retrieval.library.writer import LibraryWriter
from affectloop.retrieval.recommendation.recommender import hash_earlier_trials
from affectloop.retrieval.service import OpenLibrary
from tests.support.paths import STORED_DIRECTORY

RELEASED_LIBRARY = STORED_DIRECTORY / "release-0.1" / "library"


@pytest.fixture
def library_directory(tmp_path):
    return shutil.copytree(RELEASED_LIBRARY, tmp_path / "library")


@pytest.mark.parametrize(
    ("earlier", "expected_digest"),
    [
        ([], "6bcc9be36fee4636d4fedd6170a4ce1cc8eb8483e249d86d0f84533c43c2251c"),
        (
            [("discs-03.png", 0.1 + 0.2), ("absent.png", 1.0), ("discs-01.png", -1e-7)],
            "e5d5eb34e610650f8b43b38bb364e00de3efa29ec6140ca958261b2a82696c2c",
        ),
    ],
)
def test_digest_of_earlier_trials_equals_released_digest(library_directory, earlier, expected_digest):
    with contextlib.closing(LibrarySnapshot(library_directory)) as library:
        assert hash_earlier_trials(library, earlier) == expected_digest


def test_publishing_released_library_reproduces_its_fingerprint(library_directory):
    with contextlib.closing(sqlite3.connect(library_directory / "library.sqlite")) as database:
        database.executescript("DELETE FROM edition; DELETE FROM entries;")
    with contextlib.closing(LibraryWriter(library_directory)) as writer:
        writer.publish_snapshot(lambda captions: pytest.fail(f"Stored captions were embedded again: {captions}"))
    with contextlib.closing(LibrarySnapshot(library_directory)) as library:
        assert library.fingerprint == "e67122d85a401cc09b9935dee26658f1526cac2cb9a9e18402129c51983900ca"


def test_openapi_keeps_released_operation_ids_and_component_names(library_directory):
    with contextlib.closing(OpenLibrary(library_directory)) as library:
        document = create_retrieval_app(library, None).openapi()
    operations = [operation for methods in document["paths"].values() for operation in methods.values()]
    assert {operation["operationId"] for operation in operations} >= {
        "search_search_get",
        "search_by_upload_search_post",
        "pictures_pictures_get",
        "thumbnail_pictures__name__thumbnail_get",
        "saliency_pictures__name__saliency_get",
        "saliency_of_upload_saliency_post",
        "participants_participants_get",
        "health_health_get",
        "delete_participant_participants__participant__delete",
    }
    assert document["components"]["schemas"].keys() >= {
        "Body_saliency_of_upload_saliency_post",
        "Body_search_by_upload_search_post",
        "HTTPValidationError",
        "Health",
        "Participant",
        "Pictures",
        "Result",
        "Results",
        "ValidationError",
    }

"""Concurrent use of one library, as by a closed loop's recommender and ingest thread, or by HTTP requests."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from affectloop.retrieval.library import vector_index
from affectloop.retrieval.library.reader import LibrarySnapshot
from tests.support.synthetic_images import build_feature_library, make_clustered_features

THREAD_COUNT = 4


def run_concurrently(task):
    """Call `task` with each thread index, in threads that start simultaneously, and return the results."""
    barrier = threading.Barrier(THREAD_COUNT)

    def wait_and_run(thread_index):
        barrier.wait()
        return task(thread_index)

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        return list(pool.map(wait_and_run, range(THREAD_COUNT)))


@pytest.fixture
def library_directory(tmp_path):
    build_feature_library(tmp_path, make_clustered_features(30, 20)).close()
    return tmp_path


def test_concurrent_lookups_return_requested_entries(library_directory):
    with contextlib.closing(LibrarySnapshot(library_directory)) as library:
        names = list(library.read_rows_by_name(0, THREAD_COUNT))

        def collect_returned_names(thread_index):
            returned_names = set()
            for _ in range(3000):
                row = library.get_row(names[thread_index])
                [entry] = library.read_entries([row])
                returned_names.add(entry.name)
            return returned_names

        names_by_thread = run_concurrently(collect_returned_names)
    assert names_by_thread == [{name} for name in names]


def test_concurrent_first_searches_train_one_approximate_index(library_directory, monkeypatch):
    """A second index would replace and free the first while faiss is still reading it."""
    trained_indexes = []
    train_index = vector_index._train_approximate_index

    def train_and_record_index(sample):
        index = train_index(sample)
        trained_indexes.append(index)
        return index

    monkeypatch.setattr(vector_index, "MAX_EXACT_SEARCH_ROWS", 100)
    monkeypatch.setattr(vector_index, "_train_approximate_index", train_and_record_index)
    with contextlib.closing(LibrarySnapshot(library_directory)) as library:
        features = library.mean_pooled_features

        def find_nearest_row(query_row):
            rows, similarities = features.find_nearest_rows(features.vectors[query_row], 1)
            return rows[similarities.argmax()]

        nearest_rows = run_concurrently(find_nearest_row)
    assert len(trained_indexes) == 1
    assert nearest_rows == list(range(THREAD_COUNT))

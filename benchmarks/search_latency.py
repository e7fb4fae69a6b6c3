"""Time a fusion query over HTTP against brute force in NumPy, and time every other kind of search."""

import contextlib
import http.client
import json
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import numpy as np
import psutil

from affectloop.retrieval.library.vector_index import FEATURE_CODEC
from affectloop.retrieval.participants.store import ParticipantStore
from affectloop.retrieval.query import DEFAULT_VALENCE_WEIGHT, Query
from affectloop.retrieval.search.searcher import Searcher
from affectloop.retrieval.service import OpenLibrary
from affectloop.retrieval.session_ingest import EventIngester
from benchmarks.harness import (
    format_duration,
    measure_median_s,
    print_header,
    print_row,
    print_targets,
    run_command,
    start_command,
    time_call,
    wait_for_line,
)
from tests.support.image_libraries import build_mixture_library, open_oasis_library
from tests.support.paths import DATA_DIRECTORY
from tests.support.synthetic_images import make_decoded_session

LIBRARY_SIZES = (1000, 100_000, 1_000_000)
QUERY_COUNT = 300
EXACT_QUERY_COUNT = 30
OTHER_WEIGHT_QUERY_COUNT = 10
RESULT_COUNT = 20
MAX_BRUTE_FORCE_IMAGE_COUNT = 100_000  # a larger library's features do not fit in memory
BRUTE_FORCE_CHUNK_ROWS = 128
PARTICIPANT_ID = "P"
PAPER_RANKERS = "fnirs+image+text"
IMAGE_QUERY_ROW_NAME = "HTTP, by picture"
_MULTIPART_HEADERS = {"Content-Type": "multipart/form-data; boundary=edge"}
_MULTIPART_TEMPLATE = (
    b'--edge\r\nContent-Disposition: form-data; name="file"; filename="file"\r\n\r\n%b\r\n--edge--\r\n'
)


class HttpServer(NamedTuple):
    """A running `serve` or `console`: a persistent connection to it, its process, and its start-up time."""

    connection: http.client.HTTPConnection
    process: psutil.Process
    startup_s: float

    def send_request(self, path, upload=None, **query):
        """Send a GET request, or a POST request with the file content `upload`, and return the response's body."""
        url = f"{path}?{urlencode(query)}"
        if upload:
            self.connection.request("POST", url, _MULTIPART_TEMPLATE % upload, _MULTIPART_HEADERS)
        else:
            self.connection.request("GET", url)
        response = self.connection.getresponse()
        content = response.read()
        assert response.status == 200, content
        return content


class BruteForceComparison(NamedTuple):
    """Brute force's median time, and the search's recall at the default weight and at the worst other weight."""

    median_s: float
    default_recall: float
    worst_other_recall: float


class LibraryResult(NamedTuple):
    """The measurements on one library: the seconds by kind of search, and the memory of `serve`."""

    times_s: dict[str, float]
    private_gb: float
    resident_gb: float
    brute_force: BruteForceComparison | None


@contextlib.contextmanager
def start_http_server(command_name, library_directory):
    """Run the command `serve` or `console` on a library, and yield an `HttpServer`."""
    with tempfile.TemporaryDirectory() as directory:
        settings = f"console.port = 0\n[retrieval]\nlibrary = '{library_directory}'\nport = 0\ndevice = 'cpu'\n"
        Path(directory, "lab.toml").write_text(settings)
        start_time = time.perf_counter()
        with start_command(command_name, cwd=directory) as process:
            url_line = wait_for_line(process, "http://")
            startup_s = time.perf_counter() - start_time
            address = re.search(r"http://(\S+)", url_line)[1]
            yield HttpServer(http.client.HTTPConnection(address), psutil.Process(process.pid), startup_s)


def format_image_name(row_index):
    """Return the name that `build_mixture_library` gives to the image in a row."""
    return f"{row_index:07}.jpg"


def search_images(server, upload=None, **query):
    content = server.send_request("/search", upload, k=RESULT_COUNT, participant=PARTICIPANT_ID, **query)
    return json.loads(content)["results"]


def store_participant_trials(library):
    """Store 40 decoded trials of `PARTICIPANT_ID`, and return the resulting posterior over valence."""
    rng = np.random.default_rng(0)
    row_indices = rng.integers(library.image_count, size=40)
    predictions = [(format_image_name(row_index), rng.uniform(0.2, 0.8)) for row_index in row_indices]
    with contextlib.closing(ParticipantStore(library.directory)) as participant_store:
        searcher = Searcher(library, participant_store)
        ingester = EventIngester(lambda: searcher)
        for event in make_decoded_session(PARTICIPANT_ID, predictions, accuracy=0.65):
            ingester.handle_event(event)
        return searcher.get_participant_context(PARTICIPANT_ID, False).posterior


def search_brute_force(features, posterior, query_row, valence_weight):
    """Return the names of the exact best matches. Chunks that fit the CPU cache make this about twice as fast."""
    query = features[query_row]
    chunks = np.array_split(features, len(features) // BRUTE_FORCE_CHUNK_ROWS)
    chunk_distances = [((chunk - query) ** 2 / (chunk + query + 1e-20)).sum(axis=1) for chunk in chunks]
    chi_squared = np.concatenate(chunk_distances)
    visual_similarity = (1 - chi_squared / 2) ** 4
    valence_agreement = posterior.compute_class_agreement(posterior.select_rows(query_row))
    scores = (1 - valence_weight) * visual_similarity + valence_weight * valence_agreement
    scores[query_row] = -1
    best_rows = np.argpartition(-scores, RESULT_COUNT)[:RESULT_COUNT]
    return [format_image_name(row_index) for row_index in best_rows]


def compare_with_brute_force(server, library, posterior, query_rows):
    features = FEATURE_CODEC.to_unit_vectors(library.saliency_weighted_features.vectors) ** 2
    baseline_times_s = []

    def measure_recall(valence_weight, query_count):
        recalls = []
        for query_row in query_rows[:query_count]:
            elapsed_s, exact_names = time_call(search_brute_force, features, posterior, query_row, valence_weight)
            baseline_times_s.append(elapsed_s)
            results = search_images(server, image=format_image_name(query_row), feeling=valence_weight)
            result_names = {result["image"] for result in results}
            recalls.append(len(result_names.intersection(exact_names)) / RESULT_COUNT)
        return np.mean(recalls)

    default_recall = measure_recall(DEFAULT_VALENCE_WEIGHT, EXACT_QUERY_COUNT)
    other_recalls = [measure_recall(valence_weight, OTHER_WEIGHT_QUERY_COUNT) for valence_weight in (0.0, 0.25, 0.9)]
    return BruteForceComparison(np.median(baseline_times_s), default_recall, min(other_recalls))


def time_http_searches(server, query_rows):
    """Return the seconds by kind of query. `server` must not have answered a query yet."""
    upload_path = min((DATA_DIRECTORY / "osie" / "images").iterdir())
    upload = upload_path.read_bytes()
    image_names = [format_image_name(query_row) for query_row in query_rows]

    def time_once(**query):
        elapsed_s, _ = time_call(search_images, server, **query)
        return elapsed_s

    def time_repeatedly(**query):
        return measure_median_s(lambda: search_images(server, **query))

    other_times_s = {
        "HTTP, the first for a participant": time_once(image=image_names[0]),
        "HTTP, the first by text": time_once(text="a cat"),
        "HTTP, the first by the paper's rankers": time_once(image=image_names[0], rankers=PAPER_RANKERS),
        "HTTP, by text": time_repeatedly(text="a dog on a beach"),
        "HTTP, by valence": time_repeatedly(valence=0.5),
        "HTTP, by upload": time_repeatedly(upload=upload),
        f"HTTP, `{PAPER_RANKERS}`": time_repeatedly(image=image_names[0], rankers=PAPER_RANKERS),
    }
    image_times_s = [time_once(image=image_name) for image_name in image_names]
    median_s, p99_s = np.percentile(image_times_s, [50, 99])
    return {IMAGE_QUERY_ROW_NAME: median_s, "Its 99th percentile": p99_s, **other_times_s}


def time_other_interfaces(library_directory, image_name):
    """Return the seconds of a query by image through the console, the Python API and the command line."""
    with start_http_server("console", library_directory) as console:
        console.send_request("/library/search", image=image_name)
        console_s = measure_median_s(lambda: console.send_request("/library/search", image=image_name, k=RESULT_COUNT))
    with contextlib.closing(OpenLibrary(library_directory)) as open_library:
        query = Query(image_name, participant=PARTICIPANT_ID, k=RESULT_COUNT)
        open_library.search(query)
        python_s = measure_median_s(lambda: open_library.search(query))
    command_s = measure_median_s(lambda: run_command("search", "--library", library_directory, "--image", image_name))
    return {"The console": console_s, "Python": python_s, "`search`": command_s}


def measure_library(library):
    """Return the `LibraryResult` of `library`."""
    posterior = store_participant_trials(library)
    query_rows = np.random.default_rng(1).integers(library.image_count, size=QUERY_COUNT)
    brute_force = None
    with start_http_server("serve", library.directory) as server:
        times_s = time_http_searches(server, query_rows)
        memory = server.process.memory_info()
        if library.image_count <= MAX_BRUTE_FORCE_IMAGE_COUNT:
            brute_force = compare_with_brute_force(server, library, posterior, query_rows)
    times_s |= time_other_interfaces(library.directory, format_image_name(query_rows[0]))
    times_s["`serve` started"] = server.startup_s
    private_gb = (memory.rss - memory.shared) / 1e9
    return LibraryResult(times_s, private_gb, memory.rss / 1e9, brute_force)


def format_result_cells(result):
    """Return a library's column of the table, by row name."""
    cells = {name: format_duration(time_s) for name, time_s in result.times_s.items()}
    time_text = ""
    recall_text = ""
    comparison = result.brute_force
    if comparison:
        time_text = format_duration(comparison.median_s)
        recall_text = f"{comparison.default_recall:.3f} ({comparison.worst_other_recall:.3f})"
    cells["Brute force"] = time_text
    cells["Recall at 20 (worst other weight)"] = recall_text
    cells["GB held (with mapped files)"] = f"{result.private_gb:.2f} ({result.resident_gb:.2f})"
    return cells


def main(sizes=LIBRARY_SIZES):
    results = []
    for image_count in sizes:
        with (
            tempfile.TemporaryDirectory() as directory,
            contextlib.closing(open_oasis_library()) as oasis_library,
            contextlib.closing(build_mixture_library(Path(directory), oasis_library, image_count)) as library,
        ):
            results.append(measure_library(library))
    print_header("Pictures", *(f"{image_count:,}" for image_count in sizes))
    columns = [format_result_cells(result) for result in results]
    for row_name in columns[0]:
        print_row(row_name, *(column[row_name] for column in columns))
    medium_result = results[1]
    speedup = medium_result.brute_force.median_s / medium_result.times_s[IMAGE_QUERY_ROW_NAME]
    recall = medium_result.brute_force.default_recall
    private_gb = results[-1].private_gb
    print_targets(
        ("A query on 100,000 pictures 50 times as fast as brute force", f"{speedup:.0f}", speedup >= 50),
        ("Its recall at 20 at least 0.95", f"{recall:.3f}", recall >= 0.95),
        (f"{sizes[-1]:,} pictures in 4 GB", f"{private_gb:.2f} GB", private_gb <= 4),
    )


if __name__ == "__main__":
    main()

import contextlib
import io
import re
import shutil
import sys

import httpx
import pytest
from PIL import Image

from affectloop.core.bus.journal import Journal
from affectloop.core.bus.server import Bus
from affectloop.core.events import Epoch, Fixation, Valence, Viewing
from affectloop.retrieval.library.indexing import index_directory
from tests.support.cli_runner import wait_until
from tests.support.permissions import is_private_file
from tests.support.synthetic_images import draw_disc_image, make_decoded_session

SPECIAL_CHARACTER_NAME = "it's 50% #1 & more.jpg" if sys.platform == "win32" else "it's 50% <b>#1 & more.jpg"


@pytest.fixture(scope="module")
def indexed_directory(tmp_path_factory):
    """A directory with a library of four images, in which both.jpg is left.jpg and right.jpg side by side."""
    directory = tmp_path_factory.mktemp("indexed")
    image_directory = directory / "images"
    image_directory.mkdir()
    left_image = Image.effect_mandelbrot((200, 300), (-2, -1.5, 1, 1.5), 90).convert("RGB")
    right_image = draw_disc_image(1, (200, 300))
    combined_image = Image.new("RGB", (400, 300))
    combined_image.paste(left_image)
    combined_image.paste(right_image, (200, 0))
    combined_image.save(image_directory / "both.jpg")
    left_image.save(image_directory / "left.jpg")
    right_image.save(image_directory / "right.jpg")
    draw_disc_image(2).save(image_directory / SPECIAL_CHARACTER_NAME)
    index_directory(image_directory, directory / "library")
    return directory


@pytest.fixture
def start_service(tmp_path, indexed_directory, commands, config):
    """A function that starts `affectloop serve` on a copy of the library, and returns its process and a client."""
    shutil.copytree(indexed_directory / "library", tmp_path / "library")
    with contextlib.ExitStack() as cleanup:

        def start_process():
            process = commands.start("serve", "--library", "library", "--port", 0, "--config", config)
            url = re.search(r"http://\S+", process.stdout.readline())[0]
            client = cleanup.enter_context(httpx.Client(base_url=url, timeout=60, trust_env=False))
            return process, client

        yield start_process


@pytest.fixture
def publish_events(tmp_path, address):
    """A function that publishes events on a bus, and returns the sequence number of the last."""
    with contextlib.closing(Bus(address)) as bus:
        bus.open(Journal(lambda line: None), "live", False, lambda *_: None)

        def send_events(events):
            for event in events:
                if isinstance(event, Valence):
                    bus.publish_event(Epoch(trial=event.trial, onset_s=0))
                bus.publish_event(event)
            return events[-1].seq

        yield send_events


def wait_until_ingested(client, seq):
    wait_until(lambda: client.get("/health").json()["seq"] >= seq)


def check_metadata_routes(client):
    assert client.get("/health").json()["pictures"] == 4
    documented_paths = client.get("/openapi.json").json()["paths"].keys()
    assert {"/search", "/health", "/participants/{participant}"} <= documented_paths
    page = client.get("/pictures", params={"count": 2}).json()
    assert page == {"pictures": ["both.jpg", SPECIAL_CHARACTER_NAME], "total": 4}


def check_search_routes(client, upload):
    for query, expected_components in [
        ({"image": SPECIAL_CHARACTER_NAME}, {"saliency", "content", "brain"}),
        ({"text": "a ball"}, {"text"}),
        ({"valence": -1}, {"content", "brain"}),
        ({"image": "both", "rankers": ["image", "text"]}, {"image", "text"}),
    ]:
        results = client.get("/search", params=query).json()["results"]
        assert results[0]["shares"].keys() == expected_components
    results = client.post("/search", params={"k": 1, "feeling": 0}, files={"file": upload}).json()["results"]
    assert [result["image"] for result in results] == [SPECIAL_CHARACTER_NAME]


def check_image_routes(client, upload):
    def get_image_size(response):
        return Image.open(io.BytesIO(response.content)).size

    escaped_name = SPECIAL_CHARACTER_NAME.replace("%", "%25").replace("#", "%23")
    assert get_image_size(client.get(f"/pictures/{escaped_name}/thumbnail")) == (320, 240)
    assert get_image_size(client.get(f"/pictures/{escaped_name}/saliency")) == (320, 240)
    assert get_image_size(client.post("/saliency", files={"file": upload})) == (400, 300)


def check_error_responses(client, upload):
    for response, expected_status, expected_message in [
        (client.get("/search", params={"image": "absent.jpg"}), 404, "absent.jpg"),
        (client.get("/search", params={"image": "both.jpg", "participent": "P"}), 422, "participent"),
        (client.get("/search", params={"valence": 3}), 422, "valence must be from -1"),
        (client.post("/search", files={"file": b"text"}), 422, "not an image file"),
        (client.post("/search", files={"file": upload}, data={"participant": "P"}), 422, "in the URL"),
        (client.get("/pictures/..%2F..%2Flibrary.sqlite/thumbnail"), 404, "has no image"),
        (client.get("/health", headers={"Host": "lab.example"}), 403, "own machine"),
        (client.delete("/participants/P", headers={"Origin": "http://lab.example"}), 403, "own machine"),
        (client.get("/pictures/both.jpg/thumbnail", headers={"Sec-Fetch-Site": "cross-site"}), 403, "own machine"),
    ]:
        assert response.status_code == expected_status
        assert expected_message in response.json()["detail"]


def test_routes_answer_valid_requests_and_reject_invalid_ones(start_service):
    """The checks share one process, because the service is slow to start."""
    _, client = start_service()
    buffer = io.BytesIO()
    draw_disc_image(2).save(buffer, "PNG")
    upload = buffer.getvalue()
    check_metadata_routes(client)
    check_search_routes(client, upload)
    check_image_routes(client, upload)
    check_error_responses(client, upload)


def test_trials_count_once_and_stay_deleted_across_restarts(tmp_path, start_service, publish_events):
    events = make_decoded_session("Pseudonym7", [("left.jpg", 0.2)] * 4)
    process, client = start_service()
    last_seq = publish_events(events[:-2])
    wait_until_ingested(client, last_seq)
    process.kill()
    last_seq = publish_events(events[-2:])
    process, client = start_service()
    wait_until_ingested(client, last_seq)
    assert client.get("/participants").json() == [{"participant": "Pseudonym7", "simulated": False, "trials": 44}]
    search_results = client.get("/search", params={"valence": -1, "participant": "Pseudonym7"}).json()
    assert search_results["trials"] == 4
    assert search_results["results"][0]["image"] == "left.jpg"
    if sys.platform != "win32":  # on Windows, the file inherits the permissions of its directory
        assert is_private_file(tmp_path / "library" / "participants.sqlite")

    assert client.delete("/participants/Pseudonym7").status_code == 204
    process.terminate()
    assert process.wait(30) == 0
    _, client = start_service()
    wait_until_ingested(client, last_seq)
    assert client.get("/participants").json() == []
    assert client.get("/search", params={"valence": -1, "pooled": True}).json()["trials"] == 0
    assert not any(b"Pseudonym7" in path.read_bytes() for path in (tmp_path / "library").iterdir())


def test_gaze_search_weights_features_by_latest_fixations(start_service, publish_events):
    _, client = start_service()
    publish_events(make_decoded_session("P", [], calibration_trial_count=0))

    def search_after_viewing(trial, fixation_x):
        fixations = [Fixation(start_s=0, duration_s=0.3, x=fixation_x, y=y) for y in (100, 150, 200)]
        viewing = Viewing(
            trial=trial, image="both.jpg", ending="shown", size_px=(400, 300), px_per_degree=20, fixations=fixations
        )
        last_seq = publish_events([viewing])
        wait_until_ingested(client, last_seq)
        query = {"image": "both.jpg", "participant": "P", "gaze": True, "rankers": "saliency"}
        results = client.get("/search", params=query).json()["results"]
        return {result["image"]: result["score"] for result in results}

    scores = search_after_viewing(trial=1, fixation_x=100)
    assert scores["left.jpg"] > scores["right.jpg"]
    scores = search_after_viewing(trial=2, fixation_x=300)
    assert scores["right.jpg"] > scores["left.jpg"]


def test_learn_counts_replays_once_and_skips_forgotten_participant(tmp_path, indexed_directory, commands, config):
    shutil.copytree(indexed_directory / "library", tmp_path / "library")
    commands.run("simulate", "--out", "sub-01.snirf", "--trials", 4)
    for source, output_name in (("sub-01.snirf", "first"), ("sub-01.snirf", "second"), ("sessions/first", "third")):
        commands.run("replay", source, "--out", f"sessions/{output_name}", "--config", config)
    assert commands.run("learn", "sessions", "--library", "library").startswith("4 trials were new")
    commands.run("forget", "sub-01", "--library", "library")
    assert commands.run("learn", "sessions", "--library", "library").startswith("0 trials were new")
    assert "no data" in commands.run_expecting_error("forget", "sub-01", "--library", "library")

"""Output into a pipe, which on Windows has the encoding of the code page."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest

from affectloop.core.bus.journal import Journal
from affectloop.core.bus.server import Bus
from affectloop.core.events import Alarm
from affectloop.core.session.directory import read_session_info
from tests.support.cli_runner import parse_json_lines, run_periodically, wait_for_output
from tests.support.synthetic_images import draw_disc_image

NAME_PREFIX = "Tür-花"


@pytest.fixture
def run_with_cp1252(commands):
    """Return a function that runs a command, and decodes its output strictly as UTF-8."""
    return lambda *arguments: wait_for_output(commands.start(*arguments, env=build_cp1252_environment()))


def build_cp1252_environment():
    return os.environ | {"PYTHONIOENCODING": "cp1252"}


def write_images(directory, image_count):
    directory.mkdir()
    names = [f"{NAME_PREFIX}{index}.png" for index in range(image_count)]
    for index, name in enumerate(names):
        draw_disc_image(index).save(directory / name)
    return names


def test_headless_demo_prints_utf8(run_with_cp1252, config, tmp_path):
    names = write_images(tmp_path / "images", 8)
    rows = []
    for index, name in enumerate(names):
        valence = 3 if index % 2 else 7
        arousal = 7 if index < 4 else 3
        rows.append(f"{name},{valence},{arousal}")
    (tmp_path / "norms.csv").write_text("\n".join(["image,valence,arousal", *rows]), "utf-8")
    config.write_text(config.read_text() + "[stimulus]\nnorms_scale = [1, 9]\n")
    options = "--headless --trials 6 --speed max --pictures images --norms norms.csv --out demo"
    events = parse_json_lines(run_with_cp1252("demo", *options.split(), "--config", config))
    library_directory = Path(read_session_info(tmp_path / "demo").settings.retrieval.library)
    shutil.rmtree(library_directory.parent)  # it is in the user's cache
    assert [event["status"] for event in events] == ["ok"] * 6
    assert {event["image"] for event in events} < set(names)


def test_index_and_search_print_utf8(run_with_cp1252, tmp_path):
    names = write_images(tmp_path / "images", 2)
    (tmp_path / f"images/{NAME_PREFIX}.jpg").touch()
    report = json.loads(run_with_cp1252("index", "images", "--library", NAME_PREFIX, "--json"))
    assert list(report["broken"]) == [f"{NAME_PREFIX}.jpg"]
    results = json.loads(run_with_cp1252("search", "--library", NAME_PREFIX, "--image", names[0], "--json"))["results"]
    assert [result["image"] for result in results] == names[1:]


def test_error_message_is_utf8(commands):
    message = commands.run_expecting_error("keys", "--config", f"{NAME_PREFIX}.toml", env=build_cp1252_environment())
    assert f"{NAME_PREFIX}.toml" in message


def test_listen_prints_utf8_and_exits_silently_on_closed_pipe(commands, address, tmp_path):
    with (tmp_path / "journal").open("xb", buffering=0) as file, contextlib.closing(Bus(address)) as bus:
        bus.open(Journal(file.write), "s", False, lambda epoch, outcome: None)
        process = commands.start("listen", "--topic", "alarm", "--address", address, env=build_cp1252_environment())
        with run_periodically(lambda: bus.publish_event(Alarm(code="process", message=NAME_PREFIX)), 0.1):
            assert json.loads(process.stdout.readline())["message"] == NAME_PREFIX
            process.stdout.close()
            process.stdout = None  # `communicate` cannot read a closed pipe
            _, stderr = process.communicate(timeout=60)
            assert stderr == ""

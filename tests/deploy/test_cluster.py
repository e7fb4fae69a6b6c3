"""`--cluster`, on real Dask clusters on loopback."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys

import psutil
import pytest

from affectloop.acquisition.simulator.snirf_export import write_study_snirf
from affectloop.acquisition.simulator.study import SimulatedStudy
from affectloop.core.dask_cluster import open_cluster
from affectloop.core.errors import ClusterError
from tests.support.cli_runner import wait_for_output, wait_until
from tests.support.synthetic_images import draw_disc_image


@pytest.mark.linux  # psutil's list of sockets is incomplete under Wine
def test_local_cluster_gives_same_scores_and_listens_on_loopback_only(tmp_path, commands):
    for seed in (1, 2):
        write_study_snirf(SimulatedStudy(12, seed, effect=3), tmp_path / f"sub-0{seed}.snirf")
    evaluate_arguments = ("evaluate", ".", "--json", "--permutations", 20)
    listening_hosts = set()
    process = commands.start(*evaluate_arguments, "--cluster", "local")

    def poll_process():
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(process.pid)
            for node in (parent, *parent.children(recursive=True)):
                listening_hosts.update(
                    socket.laddr.ip for socket in node.net_connections() if socket.status == "LISTEN"
                )
        return process.poll() is not None

    wait_until(poll_process, 120)
    assert listening_hosts == {"127.0.0.1"}
    assert json.loads(wait_for_output(process)) == json.loads(commands.run(*evaluate_arguments))


def test_index_on_remote_workers_builds_same_library(tmp_path, commands, address):
    image_directory = tmp_path / "pictures"
    image_directory.mkdir()
    for image_index, seed in enumerate((0, 1, 2, 2)):
        draw_disc_image(seed).save(image_directory / f"{image_index}.png")
    (image_directory / "broken.jpg").touch()

    def start_dask(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
        pipe_options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen([*command, "--dashboard-address", "127.0.0.1:0"], **pipe_options)
        commands.processes.append(process)
        return process

    _, _, port = address.rpartition(":")
    scheduler = start_dask("scheduler", "--port", port)
    assert any("Scheduler at" in line for line in scheduler.stderr)
    index_arguments = ("index", "pictures", "--json", "--library")
    assert "has no workers" in commands.run_expecting_error(*index_arguments, "distributed", "--cluster", address)
    worker = start_dask("worker", address, "--no-nanny", "--nthreads", "2")
    assert any("Registered to" in line for line in worker.stderr)
    output = commands.run(*index_arguments, "distributed", "--cluster", address)
    assert output == commands.run(*index_arguments, "local")
    report = json.loads(output)
    assert report["pictures"] == 3
    assert list(report["broken"]) == ["broken.jpg"]

    def read_library_content(library):
        with contextlib.closing(sqlite3.connect(library / "library.sqlite")) as database:
            return list(database.iterdump()), [path.read_bytes() for path in sorted(library.glob("*.rows"))]

    assert read_library_content(tmp_path / "distributed") == read_library_content(tmp_path / "local")
    with pytest.raises(ClusterError, match=r"cannot read .*unmounted"), open_cluster(address) as cluster:
        cluster.require_readable_paths(image_directory, tmp_path / "unmounted")


@pytest.mark.parametrize("scheme", ["tcp", "htp"])
def test_unreachable_scheduler_prints_one_error(commands, address, scheme):
    message = commands.run_expecting_error("evaluate", ".", "--cluster", address.replace("tcp", scheme))
    assert "No Dask scheduler answers" in message


def test_missing_dask_error_names_extra_to_install(tmp_path, commands):
    (tmp_path / "distributed.py").write_text("raise ImportError")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert "install cluster" in commands.run_expecting_error("evaluate", ".", "--cluster", "local", env=environment)

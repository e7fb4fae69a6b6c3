"""Consoles and the C++ runtime on Windows."""

import contextlib
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from affectloop.console import cli, windows_runtime
from affectloop.console.supervision.channel import DecoderJob
from affectloop.console.supervision.worker_process import WorkerProcess
from affectloop.core.config.settings import Settings
from affectloop.core.session.directory import create_session_info, read_session_info
from tests.support import synthetic_signals
from tests.support.cli_runner import find_worker_process, has_exited, wait_until
from tests.support.live_session import LiveSessionHarness
from tests.support.paths import REPOSITORY_DIRECTORY

pytestmark = pytest.mark.windows


def list_console_processes(process):
    script = (
        f"from tests.support.windows_api import list_console_processes; print(*list_console_processes({process.pid}))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY_DIRECTORY)
    return [int(word) for word in output.split()]


def test_session_is_completed_when_its_console_window_is_closed(commands, config, address, stream_name):
    """Closing the window terminates every process that is attached to the console."""
    live_session = LiveSessionHarness(commands, config, address, stream_name)
    with live_session.subscription:
        live_session.run_trial(35)
        acquisition = find_worker_process(live_session.process, "acquisition")
        for process_id in list_console_processes(live_session.process):
            with contextlib.suppress(psutil.NoSuchProcess):  # an interpreter ends with its launcher
                psutil.Process(process_id).kill()
        live_session.wait_for_event("session", state="ended")
    wait_until(lambda: has_exited(acquisition))
    info = read_session_info(live_session.directory)
    assert (info.state, info.trials, info.samples) == ("interrupted", 1, 480)


def test_worker_traceback_reaches_supervisor_terminal(tmp_path, monkeypatch, capsys):
    (tmp_path / "zmq.py").write_text("raise ImportError('Tür-花')", "utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=";")
    info = create_session_info(Settings(), synthetic_signals.MONTAGE)
    process = WorkerProcess(DecoderJob(str(tmp_path), info, b""))
    assert "died (status 1)" in str(process.get_exit_error())
    process.close()
    assert "ImportError: Tür-花" in capsys.readouterr().err


def test_missing_runtime_library_is_named_in_one_error():
    script = (
        f"import {windows_runtime.__name__} as runtime; runtime.RUNTIME_LIBRARIES += ('MSVCP_ABSENT.dll',); "
        f"from {cli.__name__} import main; main()"
    )
    process = subprocess.run([sys.executable, "-c", script, "demo"], capture_output=True, text=True, timeout=60)
    assert process.returncode == 1
    (message,) = process.stderr.splitlines()
    assert "MSVCP_ABSENT.dll" in message
    assert "Visual C++ Redistributable" in message


def test_runtime_check_covers_imports_of_installed_wheels():
    imported_names = set()
    for package in ("pylsl", "onnxruntime", "numba", "ot"):
        directory = Path(find_spec(package).origin).parent
        for path in [*directory.rglob("*.pyd"), *directory.rglob("*.dll")]:
            imported_names.update(name.decode().upper() for name in re.findall(rb"MSVCP\w+\.dll", path.read_bytes()))
    assert imported_names == {name.upper() for name in windows_runtime.RUNTIME_LIBRARIES}

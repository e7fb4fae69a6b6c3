"""Markers, process-wide settings and the fixtures that several test directories share."""

import contextlib
import os
import secrets
import sys
import tempfile
from pathlib import Path

import pytest

from affectloop.core.config.lsl_config import configure_lsl, format_lsl_config
from affectloop.core.config.settings import LslSettings
from tests.support import virtual_display, windows_api
from tests.support.cli_runner import PORTS, CommandRunner
from tests.support.disks import SessionDisks, get_skip_reason
from tests.support.paths import DATA_DIRECTORY

MARKERS = [
    "linux: needs root, namespaces, X11 or POSIX semantics, and is deselected on Windows",
    "windows: tests what only Windows does, and is deselected elsewhere",
    "real_data: reads AFFECTLOOP_TEST_DATA",
]
MARKER_BY_FIXTURE = {"disks": "linux", "network": "linux", "desktop": "linux", "data_directory": "real_data"}


def pytest_configure(config):
    """Register the markers, and keep LSL on this machine, also for mne-lsl's own liblsl."""
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if sys.platform == "win32":  # a CI runner may have set it, and the commands would inherit it
        windows_api.set_ctrl_c_ignored(False)
    temporary_directory = tempfile.TemporaryDirectory()
    config.add_cleanup(temporary_directory.cleanup)
    path = Path(temporary_directory.name) / "lsl_api.cfg"
    path.write_text(format_lsl_config(LslSettings()))
    os.environ["LSLAPICFG"] = str(path)
    # Tests run in parallel, so busy-waiting thread pools would slow down each other's processes.
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
    configure_lsl(LslSettings())
    if not hasattr(config, "workerinput"):  # compile once, before xdist starts its workers
        from affectloop.acquisition.jit_warmup import compile_kernels

        compile_kernels()


def pytest_itemcollected(item):
    for fixture_name in MARKER_BY_FIXTURE.keys() & item.fixturenames:
        item.add_marker(MARKER_BY_FIXTURE[fixture_name])


def pytest_collection_modifyitems(config, items):
    other_platform = "linux" if sys.platform == "win32" else "windows"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(other_platform)])
    items[:] = [item for item in items if not item.get_closest_marker(other_platform)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Turn a skipped test into a failure in CI."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"Nothing may be skipped in CI. {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def data_directory():
    """The directory of real recordings and images."""
    if not DATA_DIRECTORY.is_dir():
        pytest.skip("The real data are absent: set AFFECTLOOP_TEST_DATA to their directory.")
    return DATA_DIRECTORY


@pytest.fixture
def address():
    """A free bus address on loopback."""
    from affectloop.core.bus.server import bind_bus_with_fallback

    with contextlib.closing(bind_bus_with_fallback(f"tcp://127.0.0.1:{next(PORTS)}")) as bus:
        return bus.address


@pytest.fixture
def stream_name():
    """An LSL stream name that no other test uses."""
    return f"test-{secrets.token_hex(4)}"


@pytest.fixture
def config(tmp_path, address, stream_name):
    """A settings file with the test's own bus address and stream names."""
    path = tmp_path / "test-lab.toml"
    path.write_text(
        f'[bus]\naddress = "{address}"\n[source]\nstream = "{stream_name}"\nmarkers = ["{stream_name}*"]\ngaze = '
        f'["{stream_name}*"]\nwait_s = 30\n',
        "utf-8",
    )
    return path


@pytest.fixture
def commands(tmp_path):
    """A runner of `affectloop` commands, which kills their processes after the test."""
    with contextlib.closing(CommandRunner(tmp_path)) as runner:
        yield runner


@pytest.fixture
def disks(tmp_path):
    """Two small file systems that can be filled and unplugged."""
    skip_reason = get_skip_reason()
    if skip_reason:
        pytest.skip(skip_reason)
    with contextlib.closing(SessionDisks(tmp_path)) as disks:
        yield disks


@pytest.fixture
def desktop():
    """A virtual X display, with the pointer at its centre."""
    skip_reason = virtual_display.get_display_skip_reason()
    if skip_reason:
        pytest.skip(skip_reason)
    with contextlib.closing(virtual_display.VirtualDisplay()) as desktop:
        desktop.move_pointer(640, 360)
        yield desktop

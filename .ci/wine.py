"""Run the tests with Python for Windows, under Wine, in a network namespace that has only loopback.

    python3 .ci/wine.py                          the subset that CI runs
    python3 .ci/wine.py --all                    the whole suite
    python3 .ci/wine.py --all tests/acquisition  other arguments go to pytest

It needs Debian's wine, wine64, binutils and iproute2, and micromamba. The environment is built once in the user's cache
directory, and again when the requirements or this file change.
"""

import argparse
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
USER_CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
WINE_CACHE_DIRECTORY = USER_CACHE_DIRECTORY / "affectloop-wine"
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
PSYCHOPY_REQUIREMENT = re.search(r"psychopy==[\d.]+", (ROOT / "start.py").read_text())[0]
WINDOWS_WHEEL_OPTIONS = ["--python-platform=x86_64-pc-windows-msvc", f"--python-version={PYTHON_VERSION}"]
SUBSET_REQUIREMENTS = [".", "httpx", "hypothesis", "jsonschema", "psutil", "pytest", "pytest-timeout", "pytest-xdist"]
SUBSET_TESTS = [
    "tests/console/workflows/test_live_session.py::test_killed_acquisition_is_restarted_and_session_continues",
    "tests/console/test_windows.py",
    "tests/console/cli/test_output_encoding.py",  # the headless demo, index, search and listen
    "tests/console/web/test_static_files.py",
    "tests/core",
]
# Every Rust extension imports ProcessPrng, which Wine 8 lacks. advapi32 has an equivalent.
RANDOM_LIBRARY_DEFINITION = "LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"
# WMI and CopyFile2 crash Wine 8. The standard library does without either.
SITE_CUSTOMIZATION = "import sys, _winapi\nsys.modules['_wmi'] = None\ndel _winapi.CopyFile2\n"
# Wine's desktop process inherits the pipes of the first program that needs it. That must not be a test's command.
PYTEST_MAIN = "import ctypes, pytest, sys; ctypes.windll.user32.GetDesktopWindow(); sys.exit(pytest.main())"
# Fills the caches of bytecode and of numba, which otherwise takes the first test a minute.
WARM_UP_SCRIPT = """
import httpx, hypothesis.strategies, jsonschema, mne.io.snirf, pytest, pyxdf, scipy.io, xdist.plugin
import affectloop.console.cli, affectloop.console.demo.session, affectloop.console.web.dashboard_server
import affectloop.acquisition.worker, affectloop.decoder.worker, affectloop.retrieval.recommendation.worker
from affectloop.acquisition.jit_warmup import compile_kernels
compile_kernels()
"""


def to_windows_path(path):
    """Return the path under which Wine sees the absolute Linux `path`."""
    return "Z:" + str(path).replace("/", "\\")


def build_environment_variables(directory):
    """Return the environment variables for Wine and for the Python in `directory`."""
    python_directories = [directory / "python", directory / "python/Library/bin"]
    data_directory = os.environ.get("AFFECTLOOP_TEST_DATA", ROOT.parent / "shared/data")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "SSL_", "XDG_"))}
    return inherited | {
        "WINEPREFIX": str(directory / "prefix"),
        "WINEDEBUG": "-all",
        # No Mono, Gecko, crash dialog or desktop menu; no mount manager, which every stat would wait for; and
        # Microsoft's C runtime in place of Wine's.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe,winemenubuilder.exe,mountmgr.sys=d;ucrtbase=n,b",
        "WINE_D3D_CONFIG": "renderer=no3d",  # else ONNX Runtime prints an error as it looks for a GPU
        "KMP_AFFINITY": "disabled",  # else PyTorch's OpenMP calls a function that Wine 8 lacks
        "WINEPATH": ";".join(map(to_windows_path, python_directories)),
        "USER": "Jörg Müller",  # so the profile and the temporary directory have a space and non-ASCII letters
        "LC_ALL": "C.UTF-8",  # the encoding of file names; Windows programs still get code page 1252
        # Linux's caches in the checkout have the same file names.
        "PYTHONPYCACHEPREFIX": to_windows_path(directory / "bytecode"),
        "NUMBA_CACHE_DIR": to_windows_path(directory / "numba"),
        "AFFECTLOOP_TEST_DATA": to_windows_path(Path(data_directory).resolve()),
        "HF_HOME": to_windows_path(os.environ.get("HF_HOME", USER_CACHE_DIRECTORY / "huggingface")),
        "HF_HUB_OFFLINE": "1",
    }


def run_in_wine(directory, *command, check=True):
    """Run a Windows program, and return its exit status. No process outlives it: they share a PID namespace."""
    unshare_command = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    if os.geteuid() != 0:  # root needs no user namespace, in which a container may refuse to mount /proc
        unshare_command.append("--map-root-user")
    # Python for Windows fails on a standard stream that is a Unix file, so it gets a pipe. The server saves the
    # registry when it is stopped.
    script = 'ip link set lo up && { wine "$@"; status=$?; wineserver --kill; exit $status; } </dev/null 2>&1 | cat'
    shell_command = ["bash", "-o", "pipefail", "-c", script, "wine"]
    return subprocess.run(
        [*unshare_command, *shell_command, *command], cwd=ROOT, env=build_environment_variables(directory), check=check
    ).returncode


def create_conda_environment(directory, *arguments):
    """Create an environment from conda-forge in `directory`, with `arguments` for `micromamba create`."""
    command = ["micromamba", "create", "--yes", "--quiet", "--log-level=error", "--channel=conda-forge"]
    subprocess.run([*command, "--prefix", directory, *arguments], check=True)


def install_python(directory):
    """Install Python for Windows into `directory`, with the workarounds that Wine needs."""
    create_conda_environment(directory, "--platform=win-64", f"python={PYTHON_VERSION}")
    (directory / "Lib/sitecustomize.py").write_text(SITE_CUSTOMIZATION)
    definition = directory / "bcryptprimitives.def"
    definition.write_text(RANDOM_LIBRARY_DEFINITION)
    library = definition.with_suffix(".dll")
    subprocess.run(["ld", "-m", "i386pep", "--shared", "--entry=0", "--output", library, definition], check=True)


def install_packages(directory, is_whole_suite):
    """Install the Windows wheels for the whole suite, or only those for `SUBSET_TESTS`."""
    create_conda_environment(directory / "uv", "uv")
    site_packages = directory / "venv/Lib/site-packages"
    install_command = [
        directory / "uv/bin/uv",
        "pip",
        "install",
        "--quiet",
        "--target",
        site_packages,
        *WINDOWS_WHEEL_OPTIONS,
    ]
    requirements = [".[dev,stimulus,train]"] if is_whole_suite else SUBSET_REQUIREMENTS
    subprocess.run([*install_command, "--constraint=constraints.txt", *requirements], cwd=ROOT, check=True)
    if is_whole_suite:
        subprocess.run([*install_command, "--no-deps", PSYCHOPY_REQUIREMENT], check=True)
    shutil.rmtree(site_packages / "affectloop")  # only its metadata is needed, as the checkout is on the path
    shutil.rmtree(directory / "uv")


def add_source_roots(directory):
    """Put this checkout on the path. Several checkouts can share one environment."""
    source_roots = sorted(package.parent for package in ROOT.glob("*/affectloop"))
    (directory / "venv/Lib/site-packages/checkout.pth").write_text("\n".join(map(to_windows_path, source_roots)))


def create_model_links(directory):
    """Link the models that Linux has cached into the prefix, since nothing can be downloaded in the namespace."""
    model_directory = USER_CACHE_DIRECTORY / "affectloop"
    models = [path for path in model_directory.glob("*") if path.is_file()]
    if not models:
        sys.exit(f"{model_directory} has no models. Run `python3 start.py test` once, which downloads them.")
    (local_data,) = directory.glob("prefix/drive_c/users/*/AppData/Local")
    model_directory = local_data / "affectloop/affectloop/Cache"
    model_directory.mkdir(parents=True, exist_ok=True)
    for model in models:
        (model_directory / model.name).unlink(missing_ok=True)
        (model_directory / model.name).symlink_to(model)


def build_environment(directory, is_whole_suite):
    """Build the environment in `directory`, unless it was built from the same inputs before."""
    inputs = [ROOT / "pyproject.toml", ROOT / "constraints.txt", ROOT / ".python-version", Path(__file__)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs) + PSYCHOPY_REQUIREMENT.encode()).hexdigest()
    digest_file = directory / "inputs.sha256"
    if digest_file.exists() and digest_file.read_text() == digest:
        return
    print(f"Building the Windows environment in {directory}.", flush=True)
    digest_file.unlink(missing_ok=True)
    for name in ("python", "prefix", "uv", "venv"):
        shutil.rmtree(directory / name, ignore_errors=True)
    install_python(directory / "python")
    run_in_wine(directory, "winecfg", "-v", "win10")  # which first creates the prefix
    # As for users, python.exe is then a launcher that runs the interpreter as its child.
    run_in_wine(
        directory, directory / "python/python.exe", "-m", "venv", "--without-pip", to_windows_path(directory / "venv")
    )
    install_packages(directory, is_whole_suite)
    digest_file.write_text(digest)


def main():
    """Build the environment if it is out of date, run pytest in it, and return pytest's exit status."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--all", action="store_true", help="use the whole suite and all its requirements")
    parser.add_argument("--build-only", action="store_true", help="build the environment, and run no test")
    options, pytest_arguments = parser.parse_known_args()
    directory = WINE_CACHE_DIRECTORY / ("all" if options.all else "subset")
    WINE_CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with directory.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a prefix has one Wine server, which is in one network namespace
        build_environment(directory, options.all)
        add_source_roots(directory)
        python = directory / "venv/Scripts/python.exe"
        if options.build_only:
            return run_in_wine(directory, python, "-c", WARM_UP_SCRIPT, check=False)
        create_model_links(directory)
        pytest_command = [python, "-c", PYTEST_MAIN, "--no-header", "-p", "no:cacheprovider"]
        if not options.all:
            pytest_command.extend(SUBSET_TESTS)
        return run_in_wine(directory, *pytest_command, *pytest_arguments, check=False)


if __name__ == "__main__":
    sys.exit(main())

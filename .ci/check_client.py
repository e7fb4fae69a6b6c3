"""Checks of the client distribution, which check_wheel.py runs. They need `python3.15` on PATH."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PIP_COMMAND = (sys.executable, "-m", "pip", "--quiet")
MAX_INSTALLED_BYTES = 15_000_000
TIMEOUT_S = 240
APP_SOURCE = """
import sys
from affectloop.core import AffectloopError, subscribe
from affectloop.core.events import Valence, encode_json

try:
    subscribe("valence", address=sys.argv[1])
    sys.exit("The address needs no keys, so they are not tested.")
except AffectloopError:
    events = subscribe("valence", address=sys.argv[1], keys="keys")
print("subscribed", flush=True)
for event in events:
    assert type(event) is Valence
    print(encode_json(event).decode())
"""


def run_command(*command, directory):
    """Run a command that must succeed, and return its standard output."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True, "timeout": TIMEOUT_S}
    return subprocess.run(command, check=True, cwd=directory, **options).stdout


def create_git_url(directory):
    """Commit the working tree's client to a new repository, since a git URL sees only what is committed."""
    repository = directory / "repository.git"
    run_command("git", "init", "--quiet", "--bare", repository, directory=directory)
    run_command("git", "config", "uploadpack.allowFilter", "true", directory=repository)  # pip's clone is partial
    git_command = (
        "git",
        "--git-dir",
        repository,
        "--work-tree",
        ROOT,
        "-c",
        "user.name=CI",
        "-c",
        "user.email=ci@invalid",
    )
    run_command(*git_command, "add", "client", "core", "pyproject.toml", "LICENSE", directory=ROOT)
    run_command(*git_command, "commit", "--quiet", "--no-gpg-sign", "--message", "Add the client", directory=ROOT)
    return f"git+{repository.as_uri()}#subdirectory=client"


def build_wheel_from_sdist(directory):
    """Build the client's sdist, then a wheel from that alone, and return the wheel's path."""
    output_directory = directory / "client-dist"
    tools_directory = directory / "tools"
    run_command(
        *PIP_COMMAND, "install", "--no-warn-conflicts", "--target", tools_directory, "hatchling", directory=directory
    )
    hatchling_command = ("env", f"PYTHONPATH={tools_directory}", sys.executable, "-m", "hatchling", "build")
    run_command(*hatchling_command, "--target", "sdist", "--directory", output_directory, directory=ROOT / "client")
    (sdist,) = output_directory.glob("*.tar.gz")
    run_command("tar", "--extract", "--strip-components=1", "--file", sdist, directory=output_directory)
    run_command(*hatchling_command, "--target", "wheel", "--directory", output_directory, directory=output_directory)
    (wheel,) = output_directory.glob("*.whl")
    return wheel


def install_client(base_python, requirement, environment_directory):
    """Install `requirement` into a new `environment`, check what it holds, and return its interpreter."""
    directory = environment_directory.parent
    run_command(base_python, "-m", "venv", "--without-pip", environment_directory, directory=directory)
    python = environment_directory / "bin/python"
    pip_options = ("--compile", "--only-binary", ":all:", "--constraint", ROOT / "constraints.txt")
    run_command(*PIP_COMMAND, "--python", python, "install", *pip_options, requirement, directory=directory)
    (site_packages,) = environment_directory.glob("lib/*/site-packages")
    size_bytes = sum(path.stat().st_size for path in site_packages.rglob("*") if path.is_file())
    print(f"The client takes {size_bytes / 1e6:.1f} MB with its dependencies on {site_packages.parent.name}.")
    assert size_bytes < MAX_INSTALLED_BYTES
    (license_file,) = site_packages.glob("affectloop_client-*.dist-info/licenses/LICENSE")
    assert license_file.read_bytes() == (ROOT / "LICENSE").read_bytes()
    return python


def check_types(python, directory):
    """Check that a type checker finds the installed client's annotations."""
    source = "from affectloop.core import subscribe\nfor event in subscribe('valence'):\n    reveal_type(event.trial)"
    mypy_command = (sys.executable, "-m", "mypy", "--strict", "--python-executable", python)
    output = run_command(*mypy_command, "-c", source, directory=directory)
    assert 'Revealed type is "int"' in output, output


@contextlib.contextmanager
def start_app(python, address, directory):
    """Yield the process of an app that has subscribed with the keys in `directory`."""
    command = (python, "-c", APP_SOURCE, address)
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as app:
        try:
            assert app.stdout.readline() == "subscribed\n"
            yield app
        finally:
            app.kill()


def read_app_events(app):
    """Wait for the app to end with its session, and return the events that it received."""
    output, _ = app.communicate(timeout=TIMEOUT_S)
    assert app.returncode == 0
    return [json.loads(line) for line in output.splitlines()]

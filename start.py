"""Install and run affectloop with any Python from 3.10 on: `python start.py demo`, `test`, or another command.

Everything is installed into .venv beside this file, with the Python version that .python-version names.

`python start.py install [EXTRA ...]` only installs. It keeps the extras that are installed already.

  stimulus  PsychoPy, for `present` and `check`; the default
  cuda      NVIDIA's libraries, for the networks on a GPU
  cluster   Dask, for --cluster
  train     PyTorch, for `train`
  dev       The tools for tests and static checks
"""

import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
STATE_FILE = VENV / "affectloop-install.json"
IS_WINDOWS = os.name == "nt"
RELATIVE_PYTHON = "Scripts/python.exe" if IS_WINDOWS else "bin/python"
PYTHON = VENV / RELATIVE_PYTHON
PATH_COMMAND = '$env:Path = "{directory};$env:Path"' if IS_WINDOWS else 'export PATH="{directory}:$PATH"'
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
EXTRAS = ("stimulus", "cuda", "cluster", "train", "dev")
EXTRAS_BY_COMMAND = {
    "check": ["stimulus"],
    "present": ["stimulus"],
    "test": ["dev", "stimulus", "train"],
    "train": ["train"],
}
PSYCHOPY = "psychopy==2026.2.5"  # pyproject.toml says why this is not in the extra
UV_REQUIREMENT = "uv==0.14.1"
# Wheels need no compiler.
# PsychoPy's requirements are left out on purpose, which pip would report as conflicts in every later installation.
PIP_INSTALL = ("pip", "install", "--quiet", "--no-warn-conflicts", "--only-binary", ":all:")


def run_module(python, *arguments):
    """Run `python -m` with `arguments`, and exit if it fails."""
    if subprocess.call([python, "-m", *arguments], cwd=ROOT, stdout=sys.stderr):
        sys.exit("The installation failed: see the message above.")


def read_environment_version():
    """Return the Python version that .venv was created with, such as "3.14", or None if it records none."""
    path = VENV / "pyvenv.cfg"
    if not path.exists():
        return None
    match = re.search(rb"^version(?:_info)? *= *(\d+\.\d+)", path.read_bytes(), re.MULTILINE)
    return match[1].decode() if match else None


def is_environment_usable():
    """Return whether .venv has the required Python version, and an interpreter that starts."""
    if read_environment_version() != PYTHON_VERSION or not PYTHON.exists():
        return False
    return subprocess.run([PYTHON, "-c", ""], capture_output=True).returncode == 0


def create_environment():
    """Create or repair .venv. Its packages are removed only if they are for another Python version."""
    existing_version = read_environment_version()
    should_clear = existing_version not in (None, PYTHON_VERSION)
    if should_clear:
        print(
            f".venv has Python {existing_version} and is replaced by one with Python {PYTHON_VERSION}. "
            "Packages that you added to it, such as pylink, must be installed again afterwards.",
            file=sys.stderr,
        )
    STATE_FILE.unlink(missing_ok=True)
    for path in PYTHON.parent.glob("python*"):
        if not path.exists():  # venv does not replace a symbolic link to an interpreter that was removed
            path.unlink()
    if sysconfig.get_python_version() == PYTHON_VERSION:
        venv.create(VENV, clear=should_clear, with_pip=True, symlinks=not IS_WINDOWS)
        return
    # uv finds the required version on this machine, or downloads it.
    with tempfile.TemporaryDirectory() as directory:
        venv.create(directory, with_pip=True, symlinks=not IS_WINDOWS)
        bootstrap_python = Path(directory, RELATIVE_PYTHON)
        run_module(bootstrap_python, *PIP_INSTALL, UV_REQUIREMENT)
        mode = "--clear" if should_clear else "--allow-existing"
        run_module(bootstrap_python, "uv", "venv", "--quiet", mode, "--seed", "--python", PYTHON_VERSION, VENV)


def has_pip():
    """Return whether pip can be imported in .venv."""
    return subprocess.run([PYTHON, "-c", "import pip"], capture_output=True).returncode == 0


def hash_requirements():
    """Return a digest of what an installation depends on. An editable installation also depends on its path."""
    digest = hashlib.sha256(os.fsencode(ROOT) + PSYCHOPY.encode())
    for name in ("pyproject.toml", "constraints.txt"):
        digest.update((ROOT / name).read_bytes())
    return digest.hexdigest()


def read_state():
    """Return the `requirements` digest and the `extras` of the last complete installation."""
    try:
        return json.loads(STATE_FILE.read_bytes())
    except (FileNotFoundError, ValueError):
        return {"requirements": None, "extras": []}


def install_project(requested_extras):
    """Bring .venv up to date, with `requested_extras` and the extras that it has already."""
    previous_state = read_state()
    extras = sorted({*previous_state["extras"], *requested_extras})
    state = {"requirements": hash_requirements(), "extras": extras}
    is_usable = is_environment_usable()
    if is_usable and state == previous_state:
        return
    print("Installing into .venv. This takes a few minutes, once.", file=sys.stderr)
    if not (is_usable and has_pip()):
        create_environment()
    project = f".[{','.join(extras)}]" if extras else "."
    run_module(PYTHON, *PIP_INSTALL, "--constraint", "constraints.txt", "--editable", project)
    if "stimulus" in extras:
        run_module(PYTHON, *PIP_INSTALL, "--no-deps", "--ignore-requires-python", PSYCHOPY)
    STATE_FILE.write_text(json.dumps(state))


def run_install_command(extras):
    """Validate and install `extras`, and print how to put `affectloop` on the PATH."""
    if "--help" in extras:
        print(__doc__)
        return
    for extra in extras:
        if extra not in EXTRAS:
            sys.exit(f'There is no extra "{extra}". Choose from {", ".join(EXTRAS)}.')
    install_project(extras or ["stimulus"])
    path_command = PATH_COMMAND.format(directory=PYTHON.parent)
    print(f"Installed. To use `affectloop` in any directory, run this in each new terminal:\n\n{path_command}")


def main(arguments):
    """Install what the command in `arguments` needs, run it, and return its exit status."""
    command = arguments[0] if arguments else ""
    if command == "install":
        return run_install_command(arguments[1:])
    uses_cluster = any(argument.partition("=")[0] == "--cluster" for argument in arguments)
    install_project(["cluster"] if uses_cluster else EXTRAS_BY_COMMAND.get(command, []))
    signal.signal(signal.SIGINT, lambda *_: None)  # the command handles Ctrl-C itself
    if command == "test":  # many tests wait for real time, so two cores keep three workers busy
        return subprocess.call([PYTHON, "-m", "pytest", "-n3", "--dist=worksteal", *arguments[1:]], cwd=ROOT)
    return subprocess.call([PYTHON, "-m", "affectloop.console", *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

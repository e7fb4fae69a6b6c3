"""start.py, in a copy of the files that it reads. Environments are real, but pip's commands are only recorded."""

import importlib.util
import shutil
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from tests.support.paths import REPOSITORY_DIRECTORY

PROJECT = tomllib.loads((REPOSITORY_DIRECTORY / "pyproject.toml").read_text("utf-8"))["project"]


@pytest.fixture
def pip_commands():
    return []


@pytest.fixture
def start_module(tmp_path, monkeypatch, pip_commands):
    for name in ("start.py", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(REPOSITORY_DIRECTORY / name, tmp_path)
    specification = importlib.util.spec_from_file_location("start", tmp_path / "start.py")
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    monkeypatch.setattr(module, "run_module", lambda python, *arguments: pip_commands.append(arguments))
    monkeypatch.setattr(module, "has_pip", lambda: True)
    monkeypatch.setattr(venv.EnvBuilder, "_setup_pip", lambda self, context: None)  # takes seconds
    return module


def list_installed_projects(pip_commands):
    return [command[-1] for command in pip_commands if "--editable" in command]


def add_lab_package(start_module):
    """Install an empty module as if it were a lab's own package, and return its path."""
    path = Path(sysconfig.get_path("purelib", "venv", {"base": start_module.VENV}), "lab_package.py")
    path.touch()
    return path


def test_declared_python_range_is_version_that_start_installs(start_module):
    versions = [f"3.{minor}" for minor in range(10, 20)]
    assert list(SpecifierSet(PROJECT["requires-python"]).filter(versions)) == [start_module.PYTHON_VERSION]


def test_start_offers_every_extra(start_module):
    assert set(start_module.EXTRAS) == set(PROJECT["optional-dependencies"])


def test_install_uses_wheels_and_runs_only_once(start_module, pip_commands, capsys):
    start_module.main(["install"])
    start_module.main(["install"])
    assert [command[-1] for command in pip_commands] == [".[stimulus]", start_module.PSYCHOPY]
    assert all("--only-binary :all:" in " ".join(command) for command in pip_commands)
    assert str(start_module.PYTHON.parent) in capsys.readouterr().out


def test_unknown_extra_is_rejected_before_installation(start_module):
    with pytest.raises(SystemExit, match=r'no extra "gpu".*cuda'):
        start_module.main(["install", "gpu"])
    assert not start_module.VENV.exists()


def test_upgrade_keeps_extras_and_lab_packages(start_module, pip_commands):
    start_module.main(["install", "cuda"])
    lab_package = add_lab_package(start_module)
    start_module.main(["install", "cluster"])
    (start_module.ROOT / "constraints.txt").write_text("numpy==3.0\n")
    start_module.install_project([])
    assert list_installed_projects(pip_commands) == [".[cuda]", ".[cluster,cuda]", ".[cluster,cuda]"]
    assert lab_package.exists()


def test_failed_installation_is_repeated_without_its_extra(start_module, pip_commands, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(start_module, "run_module", lambda *_: sys.exit("The installation failed."))
        start_module.main(["install", "cuda"])
    start_module.install_project([])
    assert list_installed_projects(pip_commands) == ["."]


def test_environment_without_interpreter_is_repaired_and_keeps_lab_packages(start_module):
    start_module.install_project([])
    lab_package = add_lab_package(start_module)
    start_module.PYTHON.unlink()
    if not start_module.IS_WINDOWS:
        start_module.PYTHON.symlink_to(start_module.ROOT / "uninstalled-python")
    assert not start_module.is_environment_usable()
    start_module.install_project([])
    assert start_module.is_environment_usable()
    assert lab_package.exists()


def test_environment_of_other_python_is_replaced_with_warning(start_module, pip_commands, capsys):
    start_module.install_project(["cuda"])
    lab_package = add_lab_package(start_module)
    (start_module.VENV / "pyvenv.cfg").write_text("version_info = 3.12.1\n")
    assert "pylink" not in capsys.readouterr().err
    start_module.install_project([])
    assert "pylink" in capsys.readouterr().err
    assert start_module.is_environment_usable()
    assert not lab_package.exists()
    assert list_installed_projects(pip_commands) == [".[cuda]", ".[cuda]"]

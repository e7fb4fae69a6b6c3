"""The client distribution ships exactly the modules and dependencies that it imports."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from tests.support.paths import REPOSITORY_DIRECTORY

CORE_DIRECTORY = REPOSITORY_DIRECTORY / "core/affectloop/core"
CLIENT_PYPROJECT = tomllib.loads((REPOSITORY_DIRECTORY / "client/pyproject.toml").read_text("utf-8"))
PROJECT_METADATA = tomllib.loads((REPOSITORY_DIRECTORY / "pyproject.toml").read_text("utf-8"))["project"]
SHIPPED_FILES = set(CLIENT_PYPROJECT["tool"]["hatch"]["build"]["hooks"]["custom"]["files"])


def list_imported_names(path):
    """Return the dotted names that a file imports, also inside functions."""
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import, which this test cannot follow."
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return names


def list_module_files(dotted_name):
    """Return the repository's files that an import of `dotted_name` runs, with those of its parent packages."""
    parts = dotted_name.split(".")
    paths = set()
    for length in range(2, len(parts) + 1):
        stem = "/".join(parts[:length])
        paths.update(REPOSITORY_DIRECTORY.glob(f"*/{stem}.py"), REPOSITORY_DIRECTORY.glob(f"*/{stem}/__init__.py"))
    return paths


def list_client_imports():
    names = set()
    for file_name in SHIPPED_FILES - {"py.typed"}:
        names |= list_imported_names(CORE_DIRECTORY / file_name)
    return names


def get_requirement_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0]


def test_client_ships_exactly_its_imported_modules():
    paths = {path for name in list_client_imports() for path in list_module_files(name)}
    required_files = {path.relative_to(CORE_DIRECTORY, walk_up=True).as_posix() for path in paths}
    assert required_files | {"py.typed"} == SHIPPED_FILES, "Correct `files` in client/pyproject.toml."


def test_client_declares_exactly_its_imported_dependencies():
    packages = {name.partition(".")[0] for name in list_client_imports()} - sys.stdlib_module_names - {"affectloop"}
    distributions_by_package = packages_distributions()
    imported = {name for package in packages for name in distributions_by_package[package]}
    assert set(map(get_requirement_name, CLIENT_PYPROJECT["project"]["dependencies"])) == imported


def test_client_has_lower_bounds_of_full_distribution():
    assert set(CLIENT_PYPROJECT["project"]["dependencies"]) <= set(PROJECT_METADATA["dependencies"])


def test_full_distribution_requires_no_affectloop_package():
    extras = PROJECT_METADATA["optional-dependencies"].values()
    requirements = PROJECT_METADATA["dependencies"] + [requirement for extra in extras for requirement in extra]
    assert [requirement for requirement in requirements if requirement.lower().startswith("affectloop")] == []


def test_citation_has_version_of_distributions():
    citation_lines = (REPOSITORY_DIRECTORY / "CITATION.cff").read_text("utf-8").splitlines()
    assert f"version: {PROJECT_METADATA['version']}" in citation_lines

"""The build hook that takes the client's source files and licence from the repository.

The wheel has its package in a directory of its own, which affectloop_client.pth adds to sys.path. It thus shares no
file with the full distribution, so installing or uninstalling one cannot damage the other.
"""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE_PATH = "affectloop/core"
DISTRIBUTION_NAME = "affectloop_client"


class ClientFilesHook(BuildHookInterface):
    """Add the hook's `files` and LICENSE to a wheel or an sdist."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Add the files to `build_data["force_include"]`. Hatchling calls this before each build."""
        project_directory = Path(self.root)
        is_from_sdist = (project_directory / "PKG-INFO").exists()
        repository_directory = project_directory if is_from_sdist else project_directory.parent
        source_path = f"core/{PACKAGE_PATH}"
        if self.target_name == "sdist":  # an sdist has the repository's layout
            target_path = source_path
            license_path = "LICENSE"
        else:
            target_path = f"{DISTRIBUTION_NAME}/{PACKAGE_PATH}"
            license_path = f"{DISTRIBUTION_NAME}-{self.metadata.version}.dist-info/licenses/LICENSE"
        targets_by_source = build_data["force_include"]
        for name in self.config["files"]:
            targets_by_source[str(repository_directory / source_path / name)] = f"{target_path}/{name}"
        if not is_from_sdist:  # Hatchling finds an sdist's LICENSE itself
            targets_by_source[str(repository_directory / "LICENSE")] = license_path

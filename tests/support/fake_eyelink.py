"""Setup of the fake pylink for a presenter in another process."""

import json
import os
from pathlib import Path

FAKE_PYLINK_DIRECTORY = Path(__file__).with_name("fake_pylink")


def create_fake_host(directory, **host_options):
    """Create a fake host PC's disk, and return the environment variables with which a process uses that host.

    Parameters
    ----------
    directory
        The host PC's disk. It keeps its files if it exists.
    **host_options
        Attributes of the fake pylink's `FakeHostState`.
    """
    directory.mkdir(exist_ok=True)
    (directory / "options.json").write_text(json.dumps(host_options))
    python_path = os.pathsep.join(filter(None, [str(FAKE_PYLINK_DIRECTORY), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": python_path, "FAKE_EYELINK_DIRECTORY": str(directory)}

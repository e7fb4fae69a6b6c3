"""The locations of the repository, of the files that earlier versions stored, and of the real data."""

import os
from pathlib import Path

REPOSITORY_DIRECTORY = Path(__file__).parents[2]
STORED_DIRECTORY = REPOSITORY_DIRECTORY / "tests" / "stored"
DATA_DIRECTORY = Path(os.environ.get("AFFECTLOOP_TEST_DATA", REPOSITORY_DIRECTORY.parent / "shared" / "data"))

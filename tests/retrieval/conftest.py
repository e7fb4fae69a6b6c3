import json
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def references():
    """The outputs of independent implementations, as make_references.py wrote them."""
    return json.loads(Path(__file__).with_name("references.json").read_text())

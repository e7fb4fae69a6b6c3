import pytest

from tests.support.cli_runner import run_periodically
from tests.support.presenter_harness import PresenterHarness


@pytest.fixture
def presenter_harness(commands, config, address, stream_name, desktop):
    harness = PresenterHarness(commands, config, address, stream_name, desktop)
    with harness.events, run_periodically(harness.send_signal, 0.05):
        yield harness

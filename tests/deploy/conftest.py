import contextlib

import pytest

from tests.deploy.network import VirtualNetwork, get_skip_reason


@pytest.fixture
def network(tmp_path):
    """An empty virtual network, to which a test adds its hosts."""
    skip_reason = get_skip_reason()
    if skip_reason:
        pytest.skip(skip_reason)
    with contextlib.closing(VirtualNetwork(tmp_path)) as virtual_network:
        yield virtual_network

"""The sockets of `run` and `present`, with default addresses and each kind of tracker."""

import contextlib
import ipaddress
import socket
from typing import NamedTuple

import psutil
import pylsl
import pytest

from tests.support.cli_runner import find_worker_process, run_periodically, wait_for_output, wait_until
from tests.support.fake_eyelink import create_fake_host

PARADIGM_TOML = "pictures = 4\nblocks = 1"


class Listener(NamedTuple):
    socket_type: int
    ip: str
    port: int


def list_listeners(process):
    """Return each listening TCP socket and each unconnected UDP socket of `process`."""
    return {
        Listener(connection.type, connection.laddr.ip, connection.laddr.port)
        for connection in process.net_connections("inet")
        if connection.laddr and not connection.raddr
    }


def list_exposed_listeners(process):
    return {listener for listener in list_listeners(process) if not ipaddress.ip_address(listener.ip).is_loopback}


def list_udp_ports(listeners):
    return {listener.port for listener in listeners if listener.socket_type == socket.SOCK_DGRAM}


def is_serving_lsl(process, port):
    """Return whether a UDP port of `process` answers LSL's query for streams or for the time."""
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.bind(("127.0.0.1", 0))
        client.settimeout(0.3)
        _, reply_port = client.getsockname()
        for query in (f"LSL:shortinfo\r\n\r\n{reply_port} 1\r\n", "LSL:timedata\r\n1 0.0\r\n"):
            client.sendto(query.encode(), ("127.0.0.1", port))
        with contextlib.suppress(TimeoutError, ConnectionResetError):
            client.recv(4096)
            # Another test's outlet may have taken the port from a query that has ended.
            return port in list_udp_ports(list_listeners(process))
    return False


def assert_only_lsl_reply_sockets(process):
    """Allow only the UDP sockets on which an inlet receives replies, which liblsl binds to every interface."""
    for listener in list_exposed_listeners(process):
        assert listener.socket_type == socket.SOCK_DGRAM
        assert not is_serving_lsl(process, listener.port)


@pytest.mark.linux  # psutil's list of sockets is incomplete under Wine
def test_socket_checks_detect_lsl_outlet(stream_name):
    outlet = pylsl.StreamOutlet(pylsl.StreamInfo(stream_name, "Markers", 1, 0, "string", stream_name))
    process = psutil.Process()
    listeners = list_exposed_listeners(process)
    assert socket.SOCK_STREAM in {listener.socket_type for listener in listeners}
    wait_until(lambda: any(is_serving_lsl(process, port) for port in list_udp_ports(listeners)))
    del outlet


@pytest.mark.timeout(480)
def test_run_and_present_serve_only_loopback_with_any_tracker(presenter_harness, stream_name, address, tmp_path):
    stream_info = pylsl.StreamInfo(f"{stream_name}-gaze", "Gaze", 2, 100, "float32", stream_name)
    stream_info.set_channel_labels(["left_x", "left_y"])
    gaze_outlet = pylsl.StreamOutlet(stream_info)
    environment = create_fake_host(tmp_path / "host")
    tracker_settings = {
        "none": "",
        "mouse": "",
        "eyelink": "address = '127.0.0.1'\n",
        "lsl": f"stream = '{stream_name}-gaze'\n",
    }
    supervisor = psutil.Process(presenter_harness.session_process.pid)
    acquisition = find_worker_process(presenter_harness.session_process, "acquisition")
    decoder = find_worker_process(presenter_harness.session_process, "decoder")
    _, _, bus_port = address.rpartition(":")
    assert Listener(socket.SOCK_STREAM, "127.0.0.1", int(bus_port)) in list_listeners(acquisition)
    for kind, settings in tracker_settings.items():
        with run_periodically(lambda: gaze_outlet.push_sample([0.5, 0.5]), 0.01):
            presenter_harness.start_presenter(
                f"[tracker]\nkind = '{kind}'\n{settings}", PARADIGM_TOML, environment=environment
            )
            if kind == "eyelink":
                presenter_harness.wait_for_entry("tracker", "calibration begins")
            else:
                presenter_harness.wait_for_entry("scene", "text", "please rest")
        presenter = psutil.Process(presenter_harness.presenter_process.pid)
        assert presenter.children() == []
        if kind == "lsl":
            assert_only_lsl_reply_sockets(presenter)
        else:
            assert list_listeners(presenter) == set()
        assert_only_lsl_reply_sockets(acquisition)
        assert set(supervisor.children(recursive=True)) == {acquisition, decoder}
        assert list_exposed_listeners(supervisor) == set()
        assert list_exposed_listeners(decoder) == set()
        presenter_harness.presenter_process.terminate()
        wait_for_output(presenter_harness.presenter_process)

"""Unusual marker and gaze streams that liblsl allows, beside a valid signal stream."""

import contextlib
import sys
import threading

import pylsl
import pytest
from pylsl.util import TimeoutError as LslTimeoutError

from affectloop.acquisition.lsl import stream_manager as stream_manager_module
from affectloop.acquisition.lsl.player import open_outlet
from affectloop.acquisition.records import Samples, StreamHeader
from affectloop.core.clock import PlaybackTiming
from affectloop.core.config.settings import SourceSettings
from tests.support.cli_runner import wait_until


@pytest.fixture
def records():
    return []


@pytest.fixture
def stream_manager(stream_name, records):
    signal_outlet = pylsl.StreamOutlet(pylsl.StreamInfo(stream_name, "NIRS", 1, 10, "float32", stream_name))
    manager = stream_manager_module.LslStreamManager(
        SourceSettings(stream=stream_name, markers=(f"{stream_name}*",), gaze=(f"{stream_name}*",), wait_s=30),
        "our-session",
    )
    manager.find_signal_stream(threading.Event())
    with contextlib.closing(manager):
        manager.start(records.append)
        yield manager
    del signal_outlet


def poll_until_connected(stream_manager, *outlets):
    """Poll until each of `outlets` has a consumer."""

    def poll_once():
        list(stream_manager.poll_streams())
        return all(outlet.have_consumers() for outlet in outlets)

    wait_until(poll_once)


def poll_until_alarm(stream_manager):
    alarms = wait_until(lambda: list(stream_manager.poll_streams()))
    return alarms[0]


def open_marker_outlet(name, column_count=1, channel_format="int32"):
    """Open an outlet whose description has characters that XML forbids."""
    info = pylsl.StreamInfo(f"{name}-markers", "Markers", column_count, 0, channel_format, "id\x01")
    info.desc().append_child_value("lab:°C", "\x1b")
    return pylsl.StreamOutlet(info)


def test_stream_with_malformed_xml_description_is_opened(stream_manager, stream_name, records):
    outlet = open_marker_outlet(stream_name)
    poll_until_connected(stream_manager, outlet)
    opened_names = [record.name for record in records if isinstance(record, StreamHeader)]
    assert opened_names == [stream_name, f"{stream_name}-markers"]


@pytest.mark.parametrize(
    ("column_count", "channel_format", "expected_message"), [(0, "int32", "no columns"), (1, "int64", "on Windows")]
)
def test_unsupported_marker_stream_raises_alarm_and_is_not_opened(
    stream_manager, stream_name, monkeypatch, column_count, channel_format, expected_message
):
    monkeypatch.setattr(sys, "platform", "win32")
    outlet = open_marker_outlet(stream_name, column_count, channel_format)
    assert expected_message in poll_until_alarm(stream_manager).message
    assert not outlet.have_consumers()


def test_blocked_marker_stream_raises_alarm_and_is_not_retried_at_once(stream_manager, stream_name, monkeypatch):
    attempted_uids = []

    def raise_timeout(stream_info, *_):
        attempted_uids.append(stream_info.uid())
        raise LslTimeoutError

    monkeypatch.setattr(stream_manager_module, "InletReader", raise_timeout)
    outlet = open_marker_outlet(stream_name)
    assert "firewall" in poll_until_alarm(stream_manager).message
    assert not list(stream_manager.poll_streams())
    assert attempted_uids == [outlet.get_info().uid()]


def test_streams_of_presenter_or_other_signal_are_ignored(stream_manager, stream_name):
    def open_owned_outlets(*owners):
        return [
            open_outlet(StreamHeader(2, "markers", "", owner=owner), f"{stream_name} for {owner}", PlaybackTiming())
            for owner in owners
        ]

    foreign_outlets = open_owned_outlets("their-session", "our-session", "Other")
    own_outlets = open_owned_outlets(stream_name.upper())
    expected_uids = {outlet.get_info().uid() for outlet in (*foreign_outlets, *own_outlets)}
    wait_until(lambda: expected_uids <= {stream_info.uid() for stream_info in stream_manager._resolver.results()})
    poll_until_connected(stream_manager, *own_outlets)
    assert not any(outlet.wait_for_consumers(0.2) for outlet in foreign_outlets)


def test_tobii_relay_gaze_is_recorded_before_its_chunk_is_full(stream_manager, stream_name, records):
    info = pylsl.StreamInfo(f"{stream_name}-tobii", "Eyetracker", 2, 600, "float32", stream_name)
    outlet = pylsl.StreamOutlet(info, chunk_size=1200)
    poll_until_connected(stream_manager, outlet)
    outlet.push_chunk([[0.25, 0.5]] * 60, pushthrough=False)
    samples, *_ = wait_until(lambda: [record for record in records if isinstance(record, Samples)])
    assert samples.values[0].tolist() == [0.25, 0.5]
    assert [record.role for record in records if isinstance(record, StreamHeader)] == ["signal", "gaze"]


def test_closed_marker_stream_raises_alarm(stream_manager, stream_name):
    outlet = open_marker_outlet(stream_name)
    poll_until_connected(stream_manager, outlet)
    del outlet
    assert "has disconnected" in poll_until_alarm(stream_manager).message

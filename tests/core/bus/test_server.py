import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import threading

import jsonschema
import msgspec
import pytest
import zmq

from affectloop.core import subscribe
from affectloop.core.bus.address import parse_endpoints
from affectloop.core.bus.authentication import generate_keys
from affectloop.core.bus.journal import Journal, read_journal
from affectloop.core.bus.protocol import ProgressRequest, PublishRequest
from affectloop.core.bus.request_client import BusRequestClient
from affectloop.core.bus.server import Bus, bind_bus_with_fallback
from affectloop.core.errors import AffectloopError, BusError, SettingsError
from affectloop.core.events import Alarm, Epoch, Session, Valence, encode_json, json_schema
from tests.support.cli_runner import wait_until
from tests.support.paths import REPOSITORY_DIRECTORY


@contextlib.contextmanager
def open_bus(address, journal_path, session_id="s"):
    with journal_path.open("xb", buffering=0) as file, contextlib.closing(Bus(address)) as bus:
        bus.open(Journal(file.write), session_id, False, lambda epoch, outcome: None)
        yield bus


@pytest.fixture
def bus(address, tmp_path):
    with open_bus(address, tmp_path / "journal") as bus:
        yield bus


def make_outcome(trial, p_positive=0.5, session_id="s"):
    return Valence(session=session_id, trial=trial, onset_s=0.0, p_positive=p_positive, model="paper")


def publish_trials(bus, trials, should_end_session=False):
    for trial in trials:
        bus.publish_event(Epoch(trial=trial, onset_s=0.0))
        bus.publish_event(make_outcome(trial))
    if should_end_session:
        bus.publish_event(Session(state="ended"))


def receive_trials(address, **options):
    """Return the trial numbers of a subscription's outcomes, once the session has ended."""
    return [event.trial for event in subscribe("valence", address=address, **options)]


def test_late_subscriber_gets_all_events_in_order(bus):
    publish_trials(bus, range(3000), should_end_session=True)
    assert receive_trials(bus.address) == list(range(3000))


def test_subscriber_that_reads_only_after_bus_closes_loses_no_event(bus):
    events = subscribe("valence", address=bus.address)
    publish_trials(bus, [0])
    assert events.receive(10).trial == 0
    publish_trials(bus, range(1, 10000), should_end_session=True)
    bus.close()
    assert [event.trial for event in events] == list(range(1, 10000))


def test_subscriber_started_before_bus_waits_for_it(address, tmp_path):
    events = subscribe(address=address)
    assert events.receive(0.05) is None
    with open_bus(address, tmp_path / "journal") as bus:
        publish_trials(bus, [1], should_end_session=True)
        assert [(event.seq, event.topic) for event in events] == [(1, "epoch"), (2, "valence"), (3, "session")]


def forward_bytes(source, target, max_byte_count):
    with contextlib.suppress(OSError):
        while max_byte_count > 0:
            data = source.recv(min(max_byte_count, 4096))
            if not data:
                return
            target.sendall(data)
            max_byte_count -= len(data)


def run_dropping_relay(listener, bus_port, disconnections):
    """Relay each connection to `bus_port`, drop it after 20 kB from the bus, and append to `disconnections`."""
    with contextlib.suppress(OSError):
        while True:
            client_socket, client_address = listener.accept()
            with client_socket, socket.create_connection(("127.0.0.1", bus_port)) as bus_socket:
                threading.Thread(target=forward_bytes, args=(client_socket, bus_socket, 10**9), daemon=True).start()
                forward_bytes(bus_socket, client_socket, 20_000)
                client_socket.shutdown(socket.SHUT_RDWR)
                disconnections.append(client_address)


def test_subscriber_disconnected_mid_message_gets_each_event_once(bus):
    _, journal_endpoint = parse_endpoints(bus.address)
    journal_port = int(journal_endpoint.rpartition(":")[2])
    disconnections = []
    received_trials = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=run_dropping_relay, args=(listener, journal_port, disconnections), daemon=True).start()
        _, relay_port = listener.getsockname()
        with subscribe("valence", address=f"127.0.0.1:{relay_port - 1}") as events:
            for first_trial in range(0, 300, 20):
                publish_trials(bus, range(first_trial, first_trial + 20))
                received_trials += [events.receive(20).trial for _ in range(20)]
            assert events.receive(0.3) is None
    assert received_trials == list(range(300))
    assert len(disconnections) >= 3


def test_subscriber_resumes_after_given_seq_only_in_same_session(bus):
    publish_trials(bus, range(3), should_end_session=True)
    assert receive_trials(bus.address, session="s", after=4) == [2]
    assert receive_trials(bus.address, session="older", after=4) == []


def test_follow_option_continues_with_next_session(address, tmp_path):
    with subscribe("valence", address=address, follow=True) as events:
        for session in ("first", "second"):
            with open_bus(address, tmp_path / session, session) as bus:
                publish_trials(bus, [1], should_end_session=True)
                assert events.receive(10).session == session


class LoopWithoutAddReader(asyncio.SelectorEventLoop):
    """An event loop whose `add_reader` raises NotImplementedError, as that of the default loop on Windows does."""

    add_reader = asyncio.AbstractEventLoop.add_reader


@pytest.mark.parametrize("loop_class", [asyncio.SelectorEventLoop, LoopWithoutAddReader])
def test_async_iteration_gets_events_without_blocking_loop(bus, loop_class):
    async def collect_trials():
        asyncio.get_running_loop().call_later(0.05, publish_trials, bus, range(5), True)
        return [event.trial async for event in subscribe("valence", address=bus.address)]

    with asyncio.Runner(loop_factory=loop_class) as runner:
        assert runner.run(collect_trials()) == list(range(5))


def test_authentication_works_with_windows_event_loop(address, tmp_path, monkeypatch):
    monkeypatch.setattr(asyncio, "new_event_loop", LoopWithoutAddReader)
    key_directory = tmp_path / "keys"
    generate_keys(key_directory)
    wildcard_address = address.replace("127.0.0.1", "0.0.0.0")  # reached only through loopback
    with contextlib.closing(Bus(wildcard_address, str(key_directory))) as bus:
        bus.open(Journal(lambda line: None), "s", False, lambda *_: None)
        with subscribe("heartbeat", address=wildcard_address, keys=key_directory) as events:
            assert events.receive(10)


def test_key_with_invalid_character_raises_error_naming_file(tmp_path):
    key_directory = tmp_path / "keys"
    generate_keys(key_directory)
    (key_directory / "client.secret").write_text("~" * 40)
    with pytest.raises(SettingsError, match=r"client\.secret: it is not a CURVE key"):
        subscribe(address="0.0.0.0:5640", keys=key_directory)


def test_host_name_with_localhost_prefix_is_not_replaced():
    broadcast_endpoint, _ = parse_endpoints("localhost2:5640")
    assert broadcast_endpoint == "tcp://localhost2:5640"


def test_trial_gets_one_outcome_from_its_own_session(bus, tmp_path):
    bus.publish_event(Epoch(trial=1, onset_s=0.0))
    outcomes = [
        make_outcome(1, 0.1, session_id="other"),
        make_outcome(2, 0.2),  # has no epoch
        make_outcome(1, 0.3),
        make_outcome(1, 0.4),  # a duplicate
    ]
    with contextlib.closing(BusRequestClient(bus.address)) as request_client:
        for outcome in outcomes:
            assert request_client.send_request(PublishRequest(outcome))
    assert [event.p_positive for event in read_journal(tmp_path / "journal") if event.topic == "valence"] == [0.3]


def test_progress_request_gets_no_reply_while_publishing_is_locked(bus):
    with zmq.Context.instance().socket(zmq.DEALER) as dealer_socket:
        dealer_socket.connect(parse_endpoints(bus.address)[1])
        dealer_socket.send(encode_json(ProgressRequest()))
        assert json.loads(dealer_socket.recv()) == {"samples": 0}
        with bus.lock_publishing():
            bus.update_progress(3, 0.3)
            dealer_socket.send(encode_json(ProgressRequest()))
            assert not dealer_socket.poll(100)
            bus.update_progress(4, 0.7)
        assert json.loads(dealer_socket.recv()) == {"samples": 7}


def test_plain_socket_gets_journalled_events_and_heartbeats(bus, tmp_path):
    def receive_unless_heartbeat():
        topic, payload = sub_socket.recv_multipart()
        return None if topic == b"heartbeat" else (topic, payload)

    def receive_latest_seqs():
        _, payload = sub_socket.recv_multipart()
        return json.loads(payload)["latest"]

    with zmq.Context.instance().socket(zmq.SUB) as sub_socket:
        sub_socket.subscribe("")
        sub_socket.connect(bus.address)
        first_topic, _ = sub_socket.recv_multipart()
        assert first_topic == b"heartbeat"
        bus.publish_event(Alarm(code="stream", message="µ"))
        topic, payload = wait_until(receive_unless_heartbeat)
        assert topic == b"alarm"
        assert payload + b"\n" == (tmp_path / "journal").read_bytes()
        wait_until(lambda: receive_latest_seqs() == {"alarm": 1})


def test_malformed_requests_are_ignored(bus):
    with zmq.Context.instance().socket(zmq.DEALER) as dealer_socket:
        dealer_socket.connect(parse_endpoints(bus.address)[1])
        for frames in ([b""], [b"{", b"\xff"], [b'{"type": "Follow", "topics": 3}'], [b'{"type": "AskProgress"}']):
            dealer_socket.send_multipart(frames)
        assert json.loads(dealer_socket.recv()) == {"samples": 0}


def test_truncated_journal_line_is_skipped(tmp_path):
    complete_line = encode_json(make_outcome(1)) + b"\n"
    truncated_line = encode_json(make_outcome(2))[:-9]
    (tmp_path / "journal").write_bytes(complete_line + truncated_line)
    assert [event.trial for event in read_journal(tmp_path / "journal")] == [1]


def test_alarm_without_cause_omits_field():
    assert "cause" not in json.loads(encode_json(Alarm(code="marker", message="text")))


def test_lost_presenter_alarm_in_older_journal_gets_its_cause(tmp_path):
    messages = ["The presenter has gone. Recording goes on.", "No marker stream has been found."]
    lines = [encode_json(Alarm(code="marker", message=message)) + b"\n" for message in messages]
    (tmp_path / "journal").write_bytes(b"".join(lines))
    assert [alarm.cause for alarm in read_journal(tmp_path / "journal")] == ["presenter_lost", msgspec.UNSET]


def test_busy_address_raises_error_unless_fallback_is_allowed(bus):
    with pytest.raises(BusError, match="Stop the other session"):
        Bus(bus.address)
    with contextlib.closing(bind_bus_with_fallback(bus.address)) as other_bus:
        assert other_bus.address != bus.address


def test_address_beyond_loopback_without_keys_gets_no_fallback():
    with pytest.raises(AffectloopError, match="needs keys"):
        bind_bus_with_fallback("tcp://0.0.0.0:5640")


def test_unknown_topic_raises_error():
    with pytest.raises(SettingsError, match='no topic "valance"'):
        subscribe("valance")


def test_client_imports_no_heavy_library():
    script = "import sys; from affectloop.core import subscribe; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    loaded_modules = process.stdout.split()
    assert "zmq" in loaded_modules
    assert not {"numpy", "numba", "scipy", "pylsl", "mne", "typer", "rich"} & set(loaded_modules)


def test_published_schema_is_current_and_validates_events():
    schema = json.loads((REPOSITORY_DIRECTORY / "docs" / "events.schema.json").read_text("utf-8"))
    assert schema == json_schema(), "CONTRIBUTING.md gives the command that writes it"
    event = json.loads(encode_json(make_outcome(1)))
    jsonschema.validate(event, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**event, "status": "maybe"}, schema)

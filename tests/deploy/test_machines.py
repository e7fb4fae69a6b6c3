"""The settings and firewall rules in deploy/, on hosts in separate network namespaces."""

import contextlib
import json
import shutil
import sqlite3
import threading

import numpy as np
import pytest

from affectloop.acquisition.formats.xdf.reader import parse_session_xdf
from affectloop.acquisition.records import Samples, StreamHeader
from affectloop.console.demo.session import DemoOptions, prepare_demo_settings
from affectloop.console.observer import SessionObserver
from affectloop.console.replay import replay
from affectloop.core.bus.authentication import CLIENT_SECRET_FILE, SERVER_SECRET_FILE, TOKEN_FILE, generate_keys
from affectloop.core.config.settings import Settings, load_settings
from tests.deploy.network import DEPLOY_DIRECTORY
from tests.support.cli_runner import find_worker_process, parse_json_lines, wait_for_output, wait_until
from tests.support.session_results import read_result_tables, read_topic_events

ACQUISITION_ADDRESS = "192.168.77.10"
STIMULUS_ADDRESS = "192.168.77.20"
GPU_ADDRESS = "192.168.77.30"
UNTRUSTED_ADDRESS = "192.168.77.99"
LSL_PORTS = range(16571, 16605)

PARADIGM = """pictures = 6
blocks = 1
balanced = false
rest_s = 0
instruction = ""
cross_s = 0.3
picture_s = 12.5
gaze_trigger = false
"""

LSL_QUERY_LOGGING_RULES = """table ip lsl_log {
    set query_ports { type inet_service; flags dynamic; }
    chain output { type filter hook output priority 0; udp dport 16571-16604 add @query_ports { udp sport }; }
}"""


@pytest.fixture
def demo_lab_settings():
    return prepare_demo_settings(Settings(), DemoOptions(), SessionObserver(), threading.Event())


def read_probe_result(probe_process):
    return json.loads(wait_for_output(probe_process))


def run_probe(host, *arguments):
    return read_probe_result(host.start_script("probe", *arguments))


def copy_library(demo_lab_settings, host):
    shutil.copytree(demo_lab_settings.retrieval.library, host.directory / "library")


def test_deployment_settings_load_and_are_consistent():
    single_host_settings = load_settings(DEPLOY_DIRECTORY / "one-pc" / "lab.toml")
    default_settings = Settings()
    for section in ("bus", "lsl", "console", "access"):
        assert getattr(single_host_settings, section) == getattr(default_settings, section)
    acquisition = load_settings(DEPLOY_DIRECTORY / "three-pcs" / "acquisition.toml")
    stimulus = load_settings(DEPLOY_DIRECTORY / "three-pcs" / "stimulus.toml")
    gpu = load_settings(DEPLOY_DIRECTORY / "three-pcs" / "gpu.toml")
    assert acquisition.bus == stimulus.bus == gpu.bus
    assert acquisition.loop == stimulus.loop
    assert acquisition.stimulus.paradigm == stimulus.stimulus.paradigm


class ThreeHostLab:
    """The deployment of deploy/three-pcs, with another clock offset on each host."""

    def __init__(self, network, keys_directory, demo_lab_settings):
        self.keys_directory = keys_directory
        self.acquisition = network.add_host("acquisition", ACQUISITION_ADDRESS, clock_offset_s=5000)
        self.stimulus = network.add_host("stimulus", STIMULUS_ADDRESS, clock_offset_s=900_000)
        self.gpu = network.add_host("gpu", GPU_ADDRESS, clock_offset_s=70)
        self.session_directory = self.acquisition.directory / "live"
        generate_keys(keys_directory)
        for host in (self.acquisition, self.stimulus, self.gpu):
            self._configure_host(host)
        # TCP then times out on a cut link within seconds. Linux's default is 15 minutes.
        self.acquisition.run_system_command("sh", "-c", "echo 3 > /proc/sys/net/ipv4/tcp_retries2")
        copy_library(demo_lab_settings, self.acquisition)
        copy_library(demo_lab_settings, self.gpu)
        shutil.copytree(demo_lab_settings.stimulus.pictures, self.stimulus.directory / "pictures")

    def _configure_host(self, host):
        settings_text = (DEPLOY_DIRECTORY / "three-pcs" / f"{host.directory.name}.toml").read_text("utf-8")
        settings_text = settings_text.replace('"iaps"', '"short.toml"')
        settings_text = settings_text.replace('"steer"', '"steer"\ncalibration = 4')
        settings_text += "[source]\nwait_s = 60\n[tracker]\nkind = 'mouse'\n"
        (host.directory / "lab.toml").write_text(settings_text, "utf-8")
        (host.directory / "short.toml").write_text(PARADIGM)
        ignore_secret = None if host is self.acquisition else shutil.ignore_patterns(SERVER_SECRET_FILE)
        shutil.copytree(self.keys_directory, host.directory / "keys", ignore=ignore_secret)
        host.run_system_command("nft", "-f", DEPLOY_DIRECTORY / "firewall" / "closed.nft")

    def start_session(self, desktop):
        """Start every host's commands, and wait for the first trial."""
        self.device_process = self.acquisition.start_script("device")
        self.serve_process = self.gpu.start("serve")
        self.run_process = self.acquisition.start("run", "--participant", "P1", "--out", "live")
        self.present_process = self.stimulus.start("present", env=desktop.environment)
        assert "Serving" in self.serve_process.stdout.readline(), wait_for_output(self.serve_process)
        wait_until(lambda: self.read_events("trial"))

    def stop_session(self):
        for process in (self.run_process, self.serve_process):
            process.terminate()
            wait_for_output(process)

    def read_events(self, topic):
        """Return the journal's events of `topic`. Fail if a command has exited with an error."""
        for process in (self.device_process, self.serve_process, self.run_process, self.present_process):
            assert not process.poll(), wait_for_output(process)
        if not (self.session_directory / "events.jsonl").exists():
            return []
        return read_topic_events(self.session_directory, topic)

    def read_stored_trials(self):
        """Return the trials that `serve` has stored in the GPU host's library."""
        with contextlib.closing(sqlite3.connect(self.gpu.directory / "library" / "participants.sqlite")) as database:
            return database.execute("SELECT trial, image, p_positive FROM trials ORDER BY trial").fetchall()

    def read_presentation_log(self):
        path = next(self.stimulus.directory.glob("sessions/*/presentation.jsonl"))
        return parse_json_lines(path.read_text("utf-8"))

    def read_image_flip_times(self):
        """Return when each image appeared, on the real machine's clock."""
        image_entries = [entry for entry in self.read_presentation_log() if entry.get("scene") == "picture"]
        return [entry["flip_s"] - self.stimulus.clock_offset_s for entry in image_entries]

    def read_recorded_timestamps(self, stream_name):
        records, _ = parse_session_xdf((self.session_directory / "session.xdf").read_bytes())
        stream_names = {record.id: record.name for record in records if isinstance(record, StreamHeader)}
        chunks = [record for record in records if isinstance(record, Samples)]
        return np.concatenate([chunk.timestamps for chunk in chunks if stream_names[chunk.stream_id] == stream_name])


def disconnect_and_restore_links(lab, network, desktop):
    """Keep the first outcome from reaching the GPU host, and the second onset from leaving the stimulus host."""
    network.disconnect_host(lab.gpu)
    desktop.press_key("p")
    wait_until(lambda: lab.read_events("valence") and any(hold.reason == "pause" for hold in lab.read_events("hold")))
    network.disconnect_host(lab.stimulus)
    desktop.press_key("space")
    wait_until(lambda: any("presenter has sent nothing" in alarm.message for alarm in lab.read_events("alarm")))
    assert len(lab.read_events("trial")) == 1
    assert lab.read_stored_trials() == []
    network.connect_host(lab.stimulus)
    network.connect_host(lab.gpu)


def assert_credentials_are_required(lab, untrusted_host):
    """Check that the bus requires the lab's client key, and that the HTTP API requires its token."""
    bus_address = f"tcp://{ACQUISITION_ADDRESS}:5640"
    health_url = f"http://{GPU_ADDRESS}:5660/health"
    token = (lab.keys_directory / TOKEN_FILE).read_text().strip()
    wrong_keys_directory = untrusted_host.directory / "keys"
    generate_keys(wrong_keys_directory)
    ignore_client_secret = shutil.ignore_patterns(CLIENT_SECRET_FILE)
    shutil.copytree(lab.keys_directory, wrong_keys_directory, dirs_exist_ok=True, ignore=ignore_client_secret)

    no_key_probe = untrusted_host.start_script("probe", "bus", bus_address)
    wrong_key_probe = untrusted_host.start_script("probe", "bus", bus_address, wrong_keys_directory)
    valid_key_probe = untrusted_host.start_script("probe", "bus", bus_address, lab.keys_directory)
    no_token_probe = untrusted_host.start_script("probe", "http", health_url)
    valid_token_probe = untrusted_host.start_script("probe", "http", health_url, token)
    assert read_probe_result(no_key_probe) == [False, False]
    assert read_probe_result(wrong_key_probe) == [False, False]
    assert read_probe_result(valid_key_probe) == [True, True]
    no_token_status, _ = read_probe_result(no_token_probe)
    assert no_token_status == 401
    valid_token_status, _ = read_probe_result(valid_token_probe)
    assert valid_token_status == 200


def kill_acquisition_in_last_trial(lab):
    """Return all outcomes, once the presenter has finished and the GPU host has stored the decoded trials."""
    wait_until(lambda: len(lab.read_events("valence")) >= 5 and len(lab.read_events("trial")) == 6, 120)
    find_worker_process(lab.run_process, "acquisition").kill()
    assert "Finished." in wait_for_output(lab.present_process)
    wait_until(lambda: len(lab.read_events("valence")) >= 6)
    outcomes = lab.read_events("valence")
    wait_until(lambda: len(lab.read_stored_trials()) >= 5)
    return outcomes


def assert_only_last_trial_is_rejected(lab, outcomes):
    assert lab.read_events("valence") == outcomes
    assert [outcome.trial for outcome in outcomes] == [1, 2, 3, 4, 5, 6]
    assert [outcome.status for outcome in outcomes] == ["ok"] * 5 + ["rejected"]
    assert not any(alarm.cause == "presenter_lost" for alarm in lab.read_events("alarm"))
    assert lab.read_stored_trials() == [(outcome.trial, outcome.image, outcome.p_positive) for outcome in outcomes[:5]]
    assert [viewing.choice for viewing in lab.read_events("viewing")] == [None] * 4 + ["recommended"] * 2


def assert_onsets_match_flips(lab, outcomes):
    first_sample_time = float(lab.device_process.stdout.readline()) - lab.acquisition.clock_offset_s
    errors_ms = [
        1000 * (outcome.onset_s - (flip_time - first_sample_time))
        for outcome, flip_time in zip(outcomes, lab.read_image_flip_times(), strict=True)
    ]
    print("Onset errors in ms:", errors_ms)
    assert max(map(abs, errors_ms)) < 3


def assert_markers_and_gaze_are_recorded(lab):
    logged_marker_timestamps = [entry["stamp"] for entry in lab.read_presentation_log() if "marker" in entry]
    assert lab.read_recorded_timestamps("OxySoft stimulus").tolist() == logged_marker_timestamps
    gaze_timestamps = lab.read_recorded_timestamps("OxySoft stimulus gaze")
    assert (np.diff(gaze_timestamps) > 0).all()
    gaze_times = gaze_timestamps - lab.stimulus.clock_offset_s
    flip_times = lab.read_image_flip_times()
    assert gaze_times[0] < flip_times[0] < flip_times[-1] + 12 < gaze_times[-1]


def test_three_hosts_with_clock_offsets_survive_cut_links_and_restart(tmp_path, network, demo_lab_settings, desktop):
    lab = ThreeHostLab(network, tmp_path / "keys", demo_lab_settings)
    untrusted_host = network.add_host("untrusted", UNTRUSTED_ADDRESS)
    lab.start_session(desktop)
    disconnect_and_restore_links(lab, network, desktop)
    assert_credentials_are_required(lab, untrusted_host)
    outcomes = kill_acquisition_in_last_trial(lab)
    lab.stop_session()

    assert_only_last_trial_is_rejected(lab, outcomes)
    assert_onsets_match_flips(lab, outcomes)
    assert_markers_and_gaze_are_recorded(lab)
    replay(lab.session_directory, tmp_path / "replayed")
    assert read_result_tables(tmp_path / "replayed") == read_result_tables(lab.session_directory)


def list_lsl_query_ports(host):
    """Return the source ports from which `host` has sent datagrams to LSL's port range."""
    listing = json.loads(host.run_system_command("nft", "--json", "list set ip lsl_log query_ports"))
    _metadata, set_entry = listing["nftables"]
    return set_entry["set"].get("elem", [])


def test_default_settings_expose_no_service_to_other_hosts(network, demo_lab_settings):
    lab_host = network.add_host("lab", ACQUISITION_ADDRESS)
    untrusted_host = network.add_host("untrusted", UNTRUSTED_ADDRESS)
    copy_library(demo_lab_settings, lab_host)
    (lab_host.directory / "lab.toml").write_text("[source]\nwait_s = 60\n")
    lab_host.run_system_command("nft", LSL_QUERY_LOGGING_RULES)
    device_process = lab_host.start_script("device")
    lab_host.start("run", "--participant", "P1")
    serve_process = lab_host.start("serve", "--library", "library")
    assert "Serving" in serve_process.stdout.readline()
    assert device_process.stdout.readline()
    service_ports = ["tcp/5640", "tcp/5641", "tcp/5650", "tcp/5660"]
    device_outlet_port = "tcp/16572"
    wait_until(lambda: run_probe(lab_host, "ports", "127.0.0.1", *service_ports) == service_ports)
    reachable_ports = run_probe(untrusted_host, "ports", ACQUISITION_ADDRESS, *service_ports, device_outlet_port)
    assert reachable_ports == [device_outlet_port]
    exposed_ports = {
        (protocol, int(port)) for protocol, host, port in lab_host.list_listening_sockets() if host != "127.0.0.1"
    }
    assert [port for protocol, port in exposed_ports if protocol == "tcp"] == [16572]

    # Outside its range, liblsl has only the socket from which an inlet queries the outlet's time. It never replies.
    other_ports = [port for _, port in exposed_ports if port not in LSL_PORTS]
    assert len(other_ports) <= 1
    wait_until(lambda: set(other_ports) <= set(list_lsl_query_ports(lab_host)))
    assert run_probe(untrusted_host, "ports", ACQUISITION_ADDRESS, *(f"udp/{port}" for port in other_ports)) == []


def test_firewall_rules_close_lsl_ports(network):
    lab_host = network.add_host("lab", STIMULUS_ADDRESS)
    peer_host = network.add_host("lab-peer", ACQUISITION_ADDRESS)
    untrusted_host = network.add_host("untrusted", UNTRUSTED_ADDRESS)
    lsl_ports = ["tcp/16571", "tcp/16604", "udp/16571", "udp/16604"]
    adjacent_ports = ["tcp/16570", "udp/16605"]
    all_ports = [*lsl_ports, *adjacent_ports]
    echo_process = lab_host.start_script("probe", "echo", *all_ports)
    echo_process.stdout.readline()  # waits until the ports are bound

    def list_reachable_ports():
        probes = [
            host.start_script("probe", "ports", STIMULUS_ADDRESS, *all_ports)
            for host in (lab_host, peer_host, untrusted_host)
        ]
        return [read_probe_result(probe_process) for probe_process in probes]

    assert list_reachable_ports() == [all_ports, all_ports, all_ports]
    lab_host.run_system_command("nft", "-f", DEPLOY_DIRECTORY / "firewall" / "closed.nft")
    assert list_reachable_ports() == [all_ports, adjacent_ports, adjacent_ports]
    lab_host.run_system_command("nft", "-f", DEPLOY_DIRECTORY / "firewall" / "lab.nft")
    assert list_reachable_ports() == [all_ports, lsl_ports + adjacent_ports, adjacent_ports]

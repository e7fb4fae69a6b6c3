"""`affectloop check` on a valid setup, on invalid settings and on faulty signals."""

import json
import os
import threading

import numpy as np
import pylsl
import pytest

from affectloop.acquisition.lsl.player import open_outlet
from affectloop.acquisition.records import StreamHeader
from affectloop.console.demo.session import DemoOptions, prepare_demo_settings
from affectloop.console.observer import SessionObserver
from affectloop.console.web.optode_layout import build_optode_layout, find_optodes_to_reseat
from affectloop.console.workflows import preflight_check
from affectloop.core.clock import PlaybackTiming
from affectloop.core.config.settings import Settings, load_settings
from tests.support import synthetic_signals
from tests.support.cli_runner import run_periodically

WALL_CLOCK_OFFSET_S = 1.8e9  # Unix time, where LSL's clock counts from the boot


def open_signal_outlet(stream_name, columns=synthetic_signals.COLUMNS, rate_hz=10.0, speed=1.0):
    header = StreamHeader(1, "signal", stream_name, tuple(columns), "NIRS", "float32", rate_hz)
    return open_outlet(header, stream_name, PlaybackTiming(speed))


def get_finding(verdict, name):
    [finding] = [finding for finding in verdict.findings if finding.name == name]
    return finding


def test_valid_setup_passes_and_names_optode_to_reseat(commands, config, desktop):
    settings = prepare_demo_settings(Settings(), DemoOptions(), SessionObserver(), threading.Event())
    lines = [
        f"[stimulus]\npictures = '{settings.stimulus.pictures}'",
        f"[retrieval]\nlibrary = '{settings.retrieval.library}'",
    ]
    config.write_text("\n".join([config.read_text(), *lines, '[loop]\npolicy = "steer"\n[tracker]\nkind = "mouse"']))
    commands.start("simulate", "--speed", 5, "--config", config)
    process = commands.start("check", "--json", "--config", config, env=desktop.environment)
    stdout, _ = process.communicate(timeout=120)
    verdict = json.loads(stdout)
    findings = {finding["name"]: finding for finding in verdict["findings"]}
    assert (process.returncode, verdict["go"], verdict["simulated"]) == (0, True, True), findings
    flagged_names = {name for name, finding in findings.items() if finding["state"] != "ok"}
    assert flagged_names - {"disk"} == {"coupling", "display"}
    assert "Tx1," in findings["coupling"]["detail"]
    assert "Rx1 - L" in findings["columns"]["detail"]
    assert float(findings["rate"]["detail"].split()[0]) == pytest.approx(49.95, abs=0.5)
    assert "16 chosen" in findings["pictures"]["detail"]


@pytest.mark.linux  # Windows always has a display
def test_all_failures_are_reported_together_with_remedies(tmp_path, commands, config):
    (tmp_path / "file").touch()
    lines = [
        "[session]\nfolder = 'file/sessions'",
        "[decoder]\npriors = ['absent.npz']",
        "[stimulus]\npictures = 'absent'",
        "[retrieval]\nlibrary = 'absent'",
        "[tracker]\nkind = 'lsl'\nstream = 'absent'",
    ]
    config_text = config.read_text().replace("wait_s = 30", "wait_s = 1")
    config.write_text("\n".join([config_text, *lines]))
    environment = {variable: value for variable, value in os.environ.items() if variable != "DISPLAY"}
    process = commands.start("check", "--config", config, env=environment)
    stdout, stderr = process.communicate(timeout=120)
    assert (process.returncode, stderr) == (1, "No-go: stream, disk, model, pictures, inference, display, tracker.\n")
    for remedy in (
        "source.stream",
        "session.folder",
        "decoder.priors",
        "stimulus.pictures",
        "affectloop index",
        "DISPLAY",
    ):
        assert remedy in stdout


@pytest.mark.parametrize(
    ("fault", "failing_check", "remedy"),
    [
        ("column", "columns", "Turn that channel on"),
        ("silent", "rate", "Start the measurement"),
        ("wall clock", "clock", "off LSL's clock"),
        ("no contact", "coupling", "reseat"),
    ],
)
def test_faulty_signal_fails_its_check(config, stream_name, fault, failing_check, remedy, monkeypatch):
    monkeypatch.setattr("affectloop.acquisition.lsl.stream_diagnostics._SIGNAL_DURATION_S", 5.0)
    columns = synthetic_signals.COLUMNS[1:] if fault == "column" else synthetic_signals.COLUMNS
    clock_offset_s = WALL_CLOCK_OFFSET_S if fault == "wall clock" else 0.0
    rng = np.random.default_rng(0)
    start_time = pylsl.local_clock()
    outlet = open_signal_outlet(stream_name, columns, rate_hz=20.0)

    def push_sample():
        if fault == "silent":
            return
        now = pylsl.local_clock()
        if fault == "no contact":
            values = rng.normal(1, 0.03, len(columns))
        else:
            (values,) = synthetic_signals.make_density(np.array([now - start_time]))
        outlet.push_sample(values[-len(columns) :], now + clock_offset_s)

    with run_periodically(push_sample, 0.05):
        verdict = preflight_check.run_preflight_checks(load_settings(config))
    [failure] = [finding for finding in verdict.findings if finding.state == "fail"]
    assert (verdict.go, failure.name) == (False, failing_check)
    assert remedy in failure.detail


def test_stream_that_starts_late_is_checked_on_full_window(config, stream_name):
    outlet = open_signal_outlet(stream_name, speed=10)
    silent_chunks = [None] * 20  # 2 s of real time
    chunks = iter([*silent_chunks, *np.arange(600).reshape(-1, 10) / 10])

    def push_chunk():
        if not outlet.have_consumers():
            return
        times = next(chunks, None)
        if times is not None:
            outlet.push_chunk(synthetic_signals.make_density(times), (1000 + times).tolist())

    with run_periodically(push_chunk, 0.1):
        verdict = preflight_check.run_preflight_checks(load_settings(config))
    assert get_finding(verdict, "coupling").detail == "24 of 24 channels are good."


def test_optode_to_reseat_is_common_to_bad_channels():
    layout = build_optode_layout(synthetic_signals.MONTAGE)
    flags_with_two_bad_optodes = [{"Rx3", "Tx10"}.isdisjoint(pair) for pair in layout.channels]
    assert find_optodes_to_reseat(layout, flags_with_two_bad_optodes) == [["Rx3"], ["Tx10"]]
    flags_with_one_bad_channel = [pair != ("Tx3", "Rx2") for pair in layout.channels]
    assert find_optodes_to_reseat(layout, flags_with_one_bad_channel) == [["Tx3", "Rx2"]]
    assert find_optodes_to_reseat(layout, [True] * 24) == []


def test_swapped_wavelengths_fail_column_check(config, stream_name):
    outlet = open_signal_outlet(stream_name, speed=10)
    chunks = iter(np.arange(3000).reshape(-1, 10) / 10)

    def push_chunk():
        if outlet.have_consumers():
            times = next(chunks)
            swapped_density = np.roll(synthetic_signals.make_density(times), synthetic_signals.CHANNEL_COUNT, axis=1)
            outlet.push_chunk(swapped_density, (1000 + times).tolist())

    with run_periodically(push_chunk, 0.1):
        verdict = preflight_check.run_preflight_checks(load_settings(config))
    finding = get_finding(verdict, "columns")
    assert finding.state == "fail"
    assert "source.swap_wavelengths" in finding.detail

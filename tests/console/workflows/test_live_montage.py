"""A live session's montage, which is recognised from the stream and checked for as long as it runs."""

import numpy as np
import pylsl
import pytest

from affectloop.acquisition.lsl.player import open_outlet
from affectloop.console.replay import replay
from affectloop.core import subscribe
from affectloop.core.clock import PlaybackTiming
from affectloop.core.session.directory import read_session_info
from tests.support.cli_runner import run_periodically, wait_for_output, wait_until
from tests.support.session_results import read_result_tables, read_table_rows
from tests.support.synthetic_caps import PAIRS_2X11, PAIRS_2X12, make_oxysoft_density, make_oxysoft_stream

SPEED = 10


class FakeOxySoftDevice:
    """Stream every receiver with every transmitter, as OxySoft does, and start a trial every 20 s from 40 s on."""

    def __init__(self, name, pairs):
        self.pairs = pairs
        self._sample_count = 0
        self._signal_outlet = open_outlet(make_oxysoft_stream(name=name), name, PlaybackTiming(SPEED))
        self._marker_outlet = pylsl.StreamOutlet(pylsl.StreamInfo(f"{name}-keys", "Markers", 1, 0, "string", name))

    def push_second(self):
        if self._signal_outlet.have_consumers():
            times = (self._sample_count + np.arange(10)) / 10
            self._sample_count += 10
            self._signal_outlet.push_chunk(make_oxysoft_density(self.pairs, times), (1000 + times).tolist())
            if times[0] >= 40 and times[0] % 20 == 0:
                self._marker_outlet.push_sample(["positive"], 1000 + times[0])


def start_run(commands, config):
    return commands.start("run", "--participant", "P1", "--config", config, "--out", "live")


@pytest.mark.parametrize("template", ["2x12", "2x11"])
def test_session_selects_matching_template_and_prior_and_keeps_first_samples(
    commands, config, stream_name, address, tmp_path, template
):
    if template == "2x11":  # optical density cannot distinguish it from its variant with short channels
        config.write_text(f'{config.read_text()}[montage]\ntemplate = "2x11"\n')
    pairs = PAIRS_2X12 if template == "2x12" else PAIRS_2X11
    device = FakeOxySoftDevice(stream_name, pairs)
    session = start_run(commands, config)
    with run_periodically(device.push_second, 1 / SPEED), subscribe("valence", address=address) as events:
        outcome = events.receive(60)
        session.terminate()
        wait_for_output(session)
    info = read_session_info(tmp_path / "live")
    assert {(channel.source, channel.detector) for channel in info.montage.channels} == pairs
    expected_reason = None if template == "2x12" else "untrained"
    assert (outcome.onset_s, outcome.reason) == (40, expected_reason)
    assert "30 mm is assumed" in " ".join(info.notes)


def test_session_does_not_start_on_signal_of_other_cap(commands, config, stream_name, tmp_path):
    device = FakeOxySoftDevice(stream_name, PAIRS_2X11)
    with run_periodically(device.push_second, 1 / SPEED):
        message = commands.run_expecting_error("run", "--participant", "P1", "--config", config, "--out", "live")
    assert "S4_D3, S9_D7" in message
    assert '"2x11"' in message
    assert not (tmp_path / "live").exists()


def test_late_signal_of_other_cap_rejects_trials_until_reanalysis(commands, config, stream_name, address, tmp_path):
    device = FakeOxySoftDevice(stream_name, set())
    session = start_run(commands, config)
    with run_periodically(device.push_second, 1 / SPEED), subscribe(address=address) as events:
        assert events.receive(60).state == "started"
        device.pairs = PAIRS_2X11
        wait_until(lambda: getattr(events.receive(1), "code", None) == "montage")
        wait_until(lambda: getattr(events.receive(1), "reason", None) == "mismatch")
        session.terminate()
        wait_for_output(session)
    rows = read_table_rows(tmp_path / "live/trials.csv")
    assert "ok" not in {row["status"] for row in rows}
    replay(tmp_path / "live", tmp_path / "same", config)
    assert read_result_tables(tmp_path / "same") == read_result_tables(tmp_path / "live")
    config.write_text(f'{config.read_text()}[montage]\ntemplate = "2x11"\n')
    replay(tmp_path / "live", tmp_path / "corrected", config)
    assert read_table_rows(tmp_path / "corrected/features.csv")

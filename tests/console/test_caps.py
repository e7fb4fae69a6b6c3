"""Caps other than the default one, in replay, evaluation, `check`, the cap screen and the report."""

import threading

import numpy as np
import pytest
from playwright.sync_api import expect

from affectloop.acquisition.lsl.player import open_outlet
from affectloop.acquisition.records import StreamHeader
from affectloop.console.export import export_sessions
from affectloop.console.loaders.cohort import CohortReadOptions, read_cohort
from affectloop.console.loaders.replay_source import open_replay_source
from affectloop.console.replay import replay
from affectloop.console.report.topography import draw_topography
from affectloop.console.web.dashboard_server import DashboardServer
from affectloop.console.web.optode_layout import build_optode_layout
from affectloop.console.workflows.preflight_check import run_preflight_checks
from affectloop.core.cap_templates import get_template
from affectloop.core.clock import PlaybackTiming
from affectloop.core.config.settings import Settings, load_settings
from affectloop.core.errors import MontageError
from affectloop.core.events import Quality, Session
from affectloop.core.montage import MontageLayout
from affectloop.core.session.directory import create_session_info, read_session_info
from tests.support import synthetic_signals
from tests.support.browser import open_browser, save_screenshot
from tests.support.cli_runner import run_periodically
from tests.support.recordings import open_recorder
from tests.support.stream_columns import build_xml
from tests.support.synthetic_caps import (
    DENSITY_COLUMNS,
    PAIRS_2X11,
    make_haemoglobin_columns,
    make_oxysoft_density,
    make_oxysoft_stream,
)


def write_xdf(path, columns, values):
    with open_recorder(path) as recorder:
        for record in synthetic_signals.make_records(values=values.astype(np.float64), columns=columns):
            if isinstance(record, StreamHeader):
                record = StreamHeader.from_xml(record.id, record.role, build_xml(record))
            recorder.write(record)
    return path


def write_config(config, name, montage_settings):
    path = config.with_name(name)
    path.write_text(f"{config.read_text()}[montage]\n{montage_settings}\n", "utf-8")
    return path


@pytest.fixture
def density_xdf(tmp_path):
    density = make_oxysoft_density(PAIRS_2X11, synthetic_signals.make_timestamps())
    return write_xdf(tmp_path / "density.xdf", DENSITY_COLUMNS, density)


def test_haemoglobin_stream_of_2x11_template_replays_with_22_channels(tmp_path, config):
    chromophores = synthetic_signals.make_haemoglobin(synthetic_signals.make_timestamps())
    haemoglobin = np.stack(chromophores, axis=-1)  # (sample, channel, chromophore)
    values = haemoglobin[:, :22].reshape(-1, 44)
    path = write_xdf(tmp_path / "a.xdf", make_haemoglobin_columns(sorted(PAIRS_2X11)), values)
    replay(path, tmp_path / "out", config)
    info = read_session_info(tmp_path / "out")
    assert (info.montage.name, len(info.montage.channels), info.trials) == ("Brite-24 2×11", 22, 3)
    assert "2×11 was recognised" in " ".join(info.notes)


def test_density_of_2x11_template_requires_template_setting(tmp_path, config, density_xdf):
    with pytest.raises(MontageError, match=r"S4_D3, S9_D7.*montage\.template"):
        replay(density_xdf, tmp_path / "out", config)
    with pytest.raises(MontageError, match=r"S4_D3, S9_D7.*montage\.template"):
        read_cohort([density_xdf], CohortReadOptions(config=config))
    template_config = write_config(config, "a.toml", 'template = "2×11"')
    cohort = read_cohort([density_xdf], CohortReadOptions(config=template_config))
    [participant] = cohort.live_participants
    assert participant.features.shape[0] == 3
    assert len(participant.channels) == 22


def test_session_is_reanalysed_with_another_template(tmp_path, config, density_xdf):
    replay(density_xdf, tmp_path / "first", write_config(config, "a.toml", 'template = "2x11"'))
    replay(tmp_path / "first", tmp_path / "second", write_config(config, "b.toml", 'template = "2x10+2SSC"'))
    info = read_session_info(tmp_path / "second")
    assert (info.reanalysis, len(info.montage.channels), len(info.montage.long_channel_indices)) == (True, 22, 20)
    with pytest.raises(MontageError, match="does not match Brite-24 2×12"):
        open_replay_source(tmp_path / "first", write_config(config, "c.toml", 'template = "2x12"'))


def test_template_replaces_montage_file_of_session(tmp_path, config, density_xdf):
    (tmp_path / "cap.toml").write_text('channels = ["S1_D1"]')
    replay(density_xdf, tmp_path / "first", write_config(config, "a.toml", 'file = "cap.toml"\ndistance_mm = 30'))
    source = open_replay_source(tmp_path / "first", write_config(config, "b.toml", 'template = "2x11"'))
    assert source.montage.name == "Brite-24 2×11"


@pytest.mark.parametrize(
    ("montage_settings", "expected_states", "expected_text"),
    [
        ("", ("fail", "skipped"), "signal on S4_D3, S9_D7"),
        ('template = "2x12"', ("fail", "skipped"), "signal on S4_D3, S9_D7"),
        ('template = "2x11"', ("ok", "ok"), "30 mm is assumed"),
    ],
)
def test_check_fails_unless_template_matches_signal(
    config, stream_name, montage_settings, expected_states, expected_text
):
    outlet = open_outlet(make_oxysoft_stream(name=stream_name), stream_name, PlaybackTiming(10))
    chunks = iter(np.arange(3000).reshape(-1, 10) / 10)

    def push_chunk():
        if outlet.have_consumers():
            times = next(chunks)
            outlet.push_chunk(make_oxysoft_density(PAIRS_2X11, times), (1000 + times).tolist())

    settings = load_settings(write_config(config, "a.toml", montage_settings))
    with run_periodically(push_chunk, 0.1):
        verdict = run_preflight_checks(settings)
    findings = {finding.name: finding for finding in verdict.findings}
    assert (findings["columns"].state, findings["coupling"].state) == expected_states
    assert expected_text in findings["columns"].detail


@pytest.mark.parametrize(
    ("declared_unit", "true_mm_per_unit", "expected"),
    [
        ("mm", 10, "centimetres declared as millimetres"),
        ("mm", 1000, "metres declared"),
        ("m", 1, "declared as metres"),
    ],
)
def test_wrong_length_unit_is_corrected_with_note(tmp_path, declared_unit, true_mm_per_unit, expected):
    source_positions_mm = np.array([synthetic_signals.MONTAGE.sources[number] for number in range(1, 11)])
    detector_positions_mm = np.array([synthetic_signals.MONTAGE.detectors[number] for number in range(1, 9)])
    edits = {
        "metaDataTags/LengthUnit": declared_unit,
        "probe/sourcePos3D": source_positions_mm / true_mm_per_unit,
        "probe/detectorPos3D": detector_positions_mm / true_mm_per_unit,
    }
    source = open_replay_source(synthetic_signals.write_snirf(tmp_path / "a.snirf", edits=edits))
    assert [channel.distance_mm for channel in source.montage.channels] == pytest.approx([30] * 24)
    assert expected in " ".join(source.recording.notes)


def test_real_file_in_centimetres_is_read_as_20_mm(data_directory):
    montage = open_replay_source(data_directory / "formats" / "wrong-length-unit.snirf").montage
    assert np.median([channel.distance_mm for channel in montage.channels]) == pytest.approx(20)


@pytest.mark.parametrize(("template_name", "short_count"), [("2x12", 0), ("2x4+2x4+2SSC", 2), ("21 channel+2SSC", 2)])
def test_cap_screen_shows_first_transmitter_on_participants_right(template_name, short_count):
    settings = Settings().apply_overrides({"console": {"port": 0}})
    montage = get_template(template_name).build_layout().build_montage()
    messages = []
    with DashboardServer(threading.Event(), messages.append) as console, open_browser() as context:
        dashboard_state = console.start_server(settings).state
        dashboard_state.session_info = create_session_info(settings, montage, "P1")
        dashboard_state.handle_event(Session(state="started"))
        good = [index != 3 for index in range(len(montage.channels))]
        sci = [0.95 if is_good else 0.2 for is_good in good]
        dashboard_state.handle_event(Quality(time_s=10.0, sci=sci, peak_power=sci, good=good, warm_up_left_s=20.0))
        console.show_url()
        page = context.new_page()
        page.goto(messages[0].split()[-1])
        expect(page.locator("#cap-description")).to_contain_text(montage.name)
        expect(page.locator("#cap line.short")).to_have_count(short_count)
        x_by_text = page.evaluate(
            "Object.fromEntries([...document.querySelectorAll('#cap text')].map(t => [t.textContent, t.getBBox().x]))"
        )
        assert max(x_by_text["← Participant's RIGHT"], x_by_text["Tx1"]) < 0
        assert min(x_by_text["Participant's LEFT →"], x_by_text["Tx7"]) > 0
        save_screenshot(page, f"cap-{template_name}")


def test_only_template_montage_has_left_and_right_labels():
    custom_montage = MontageLayout("Brite export.snirf", [(1, 1)], {1: (0, 0, 0)}, {1: (30, 0, 0)}).build_montage()
    layout = build_optode_layout(custom_montage)
    assert not layout.is_oriented
    assert layout.channels == [("S1", "D1")]
    assert "Participant" not in draw_topography("HbO", custom_montage, np.zeros(1), 1.0)
    assert "Participant" in draw_topography("HbO", synthetic_signals.MONTAGE, np.zeros(24), 1.0)


def test_export_keeps_short_channels_of_montage_without_positions(tmp_path, config):
    montage_file = tmp_path / "montage.toml"
    montage_file.write_text(f"channels = {synthetic_signals.MONTAGE.channel_names}\n[distances_mm]\nS1_D1 = 8\n")
    settings = write_config(config, "a.toml", "file = 'montage.toml'\ndistance_mm = 35")
    replay(synthetic_signals.write_snirf(tmp_path / "a.snirf"), tmp_path / "session", settings)
    export_sessions([tmp_path / "session"], tmp_path / "bids")
    snirf_path = next((tmp_path / "bids").rglob("*.snirf"))
    replay(snirf_path, tmp_path / "replayed", tmp_path / "bids/code/sub-01.toml")
    montage = read_session_info(tmp_path / "replayed").montage
    assert [channel.distance_mm for channel in montage.channels] == [8] + [35] * 23

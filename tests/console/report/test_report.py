"""The report's statistics, content and output file."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.anova import AnovaRM

from affectloop.console.loaders.stored_sessions import UNFINISHED_REASON
from affectloop.console.replay import replay
from affectloop.console.report import render, write_report
from affectloop.console.report.anova import compute_repeated_measures_anova
from affectloop.console.report.sections.trials import LOSS_DESCRIPTIONS
from affectloop.core import events as ev
from affectloop.core.config.settings import Settings
from affectloop.core.errors import SessionError
from affectloop.core.montage import MontageLayout
from affectloop.core.session.directory import LoopStart, create_session_directory, create_session_info
from tests.support import synthetic_signals
from tests.support.permissions import is_private_file

# The 2×12 template's transverse pairs, from its drawing: one row for each position from left to right.
TRANSVERSE_CHANNELS = [
    ["S1_D1", "S3_D2", "S4_D4"],
    ["S2_D1", "S3_D3", "S5_D4"],
    ["S6_D5", "S8_D6", "S9_D8"],
    ["S7_D5", "S8_D7", "S10_D8"],
]
CONDITIONS = [(label, arousal) for arousal in ("high", "low") for label in ("negative", "positive")]
FACTOR_NAMES = {"a": "left-to-right", "b": "anterior-to-posterior", "c": "valence"}  # by the reference's names


class ParsedReport(HTMLParser):
    """The report on `directories`: its HTML, text, table rows, tags and attributes."""

    def __init__(self, *directories):
        super().__init__()
        self.text = ""
        self.rows = []
        self.tags = set()
        self.attributes = []
        self._is_in_cell = False
        self.html = render(directories)
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        self._is_in_cell = tag == "td"
        if tag == "tr":
            self.rows.append([])
        elif tag == "td":
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self._is_in_cell = False

    def handle_data(self, data):
        self.text += data
        if self._is_in_cell:
            self.rows[-1][-1] += data

    def find_rows(self, *leading_cells):
        """Return the remaining cells of each table row that starts with `leading_cells`."""
        cell_count = len(leading_cells)
        return [row[cell_count:] for row in self.rows if tuple(row[:cell_count]) == leading_cells]


def make_trial_events(trial_number, label=None, arousal=None, p_positive=0.5, levels=None, reason=None, image=None):
    """Return a trial's events. Its epoch steps from 0 to `levels`, shape (chromophore, channel), at the onset."""
    trial_fields = {
        "trial": trial_number,
        "onset_s": 25.0 * trial_number,
        "label": label,
        "arousal": arousal,
        "image": image,
    }
    trial_event = ev.Trial(**trial_fields, marker="", clock_offset_s=0, arrived_s=None)
    if reason:
        epoch = ev.Epoch(**trial_fields, status="rejected", reason=reason)
        return [trial_event, epoch, ev.build_rejected_outcome(epoch, "adaptive", reason, "")]
    if levels is None:
        levels = np.zeros((2, synthetic_signals.CHANNEL_COUNT))
    is_after_onset = np.arange(34) >= 10  # steps of 0.5 s from -5 s
    hbo, hbr = (np.outer(is_after_onset, channel_levels).tolist() for channel_levels in levels)
    return [
        trial_event,
        ev.Epoch(**trial_fields, hbo=hbo, hbr=hbr),
        ev.Valence(**trial_fields, p_positive=p_positive, model="", latency_ms=trial_number),
    ]


def write_session(directory, events=(), participant=None, montage=synthetic_signals.MONTAGE, settings=None, **fields):
    """Write an ended session with `events` as its journal. `fields` override those of its `SessionInfo`."""
    info = create_session_info(Settings().apply_overrides(settings or {}), montage, participant)
    for name, value in {"state": "ended", **fields}.items():
        setattr(info, name, value)
    create_session_directory(directory, info, b"")
    (directory / "events.jsonl").write_bytes(b"".join(ev.encode_json(event) + b"\n" for event in events))
    return directory


def write_participant_session(directory, levels, **options):
    """Write a session that cycles through `CONDITIONS`, with `levels` of shape (trial, chromophore, channel)."""
    events = []
    for trial_index, trial_levels in enumerate(levels):
        label, arousal = CONDITIONS[trial_index % len(CONDITIONS)]
        events += make_trial_events(trial_index + 1, label, arousal, levels=trial_levels)
    return write_session(directory, events, **options)


def parse_numbers(text):
    return [float(match) for match in re.findall(r"[+-]?\d+\.?\d*", text)]


def compute_reference_anova(cell_means):
    """Return statsmodels' table for `cell_means` of shape (participant, factor a, factor b, factor c)."""
    index = pd.MultiIndex.from_product(map(range, cell_means.shape), names=["participant", "a", "b", "c"])
    frame = pd.DataFrame({"y": cell_means.ravel()}, index).reset_index()
    return AnovaRM(frame, "y", "participant", ["a", "b", "c"]).fit().anova_table


def make_cell_means():
    """Return noise plus a fixed effect in each cell, for 9 participants and factors of 4, 3 and 2 levels."""
    noise = np.random.default_rng(0).normal(size=(9, 4, 3, 2))
    cell_effects = np.arange(24).reshape(4, 3, 2) % 5 / 4
    return noise + cell_effects


def test_anova_matches_statsmodels():
    cell_means = make_cell_means()
    effects = compute_repeated_measures_anova(cell_means, "abc")
    reference_table = compute_reference_anova(cell_means)
    assert sorted(map(":".join, effects)) == sorted(reference_table.index)
    for factors, effect in effects.items():
        f_statistic, effect_df, error_df, p_value = reference_table.loc[":".join(factors)]
        assert effect.f_statistic == pytest.approx(f_statistic)
        assert effect.degrees_of_freedom == pytest.approx((effect_df, error_df))
        assert effect.p_value == pytest.approx(p_value)
        expected_eta_squared = f_statistic * effect_df / (f_statistic * effect_df + error_df)
        assert effect.partial_eta_squared == pytest.approx(expected_eta_squared)


def test_greenhouse_geisser_correction_matches_eigenvalue_formula():
    cell_means = make_cell_means()
    effect = compute_repeated_measures_anova(cell_means, "abc")["a",]
    covariance = np.cov(cell_means.mean(axis=(2, 3)).T)
    centring_matrix = np.eye(4) - 1 / 4
    eigenvalues = np.linalg.eigvalsh(centring_matrix @ covariance @ centring_matrix)
    epsilon = eigenvalues.sum() ** 2 / (3 * (eigenvalues**2).sum())
    expected_p_value = stats.f.sf(effect.f_statistic, 3 * epsilon, 24 * epsilon)
    assert effect.corrected_p_value == pytest.approx(expected_p_value)


def check_anova_table(report, table_index, means):
    """Compare an ANOVA table with statsmodels on `means`, shape (participant, label, chromophore, 4, 3)."""
    for chromophore_index, chromophore in enumerate(("HbO", "HbR")):
        cell_means = np.moveaxis(means[:, :, chromophore_index], 1, -1)
        for effect_name, (f_statistic, effect_df, error_df, _) in compute_reference_anova(cell_means).iterrows():
            effect_title = " × ".join(FACTOR_NAMES[factor] for factor in effect_name.split(":"))
            row = report.find_rows(chromophore, effect_title)[table_index]
            assert row[:2] == [f"{effect_df:.0f}, {error_df:.0f}", f"{f_statistic:.2f}"]


def test_cohort_anova_uses_transverse_pairs_and_counts_each_participant_once(tmp_path):
    levels = np.random.default_rng(1).normal(size=(5, 8, 2, synthetic_signals.CHANNEL_COUNT))
    for index in range(4):
        write_participant_session(tmp_path / f"p{index}", levels[index], participant=f"P{index}")
    write_participant_session(tmp_path / "monday", levels[4, :4], participant="sub-7")
    write_participant_session(tmp_path / "friday", levels[4, 4:], participant="007")
    report = ParsedReport(tmp_path)
    assert "6 sessions of 5 participants" in report.text
    channel_names = synthetic_signals.MONTAGE.channel_names
    pair_indices = [[channel_names.index(name) for name in row] for row in TRANSVERSE_CHANNELS]
    # The axes are (participant, repetition, arousal, label, chromophore, channel).
    levels_by_condition = levels.reshape(5, 2, 2, 2, 2, -1)
    condition_means = levels_by_condition.mean(axis=1)[..., pair_indices]
    all_trial_means = condition_means.mean(axis=1)
    high_arousal_means = condition_means[:, 0]
    check_anova_table(report, 0, all_trial_means)
    check_anova_table(report, 1, high_arousal_means)


def test_single_session_has_welch_interval_and_no_anova(tmp_path):
    levels = np.random.default_rng(2).normal(size=(12, 2, synthetic_signals.CHANNEL_COUNT))
    report = ParsedReport(write_participant_session(tmp_path / "a", levels))
    positive_hbo = levels[1::2, 0]
    negative_hbo = levels[::2, 0]
    welch_test = stats.ttest_ind(positive_hbo.mean(axis=1), negative_hbo.mean(axis=1), equal_var=False)
    expected_values = [positive_hbo.mean() - negative_hbo.mean(), *welch_test.confidence_interval()]
    hbo_cell, _ = report.find_rows("All trials", "6 and 6")[0]
    assert parse_numbers(hbo_cell) == pytest.approx(expected_values, abs=6e-4)
    assert "ANOVA cannot be run: its unit is the participant" in report.text
    channel_difference = positive_hbo[:, 4].mean() - negative_hbo[:, 4].mean()
    assert f"S3_D1: {channel_difference:+.3f} µM" in report.text


def test_rejections_are_counted_by_reason_and_ratings_provide_labels(tmp_path):
    events = [
        *make_trial_events(1, "positive", p_positive=0.9),
        *make_trial_events(2, "positive", p_positive=0.2),
        *make_trial_events(3, p_positive=0.1),
        *make_trial_events(4, p_positive=0.8),
        ev.Viewing(trial=3, image="a", ending="shown", rating=2, label="negative"),
        *make_trial_events(5, "negative", reason="artefact"),
        *make_trial_events(6, reason="artefact"),
        *make_trial_events(7, reason="clock"),
    ]
    report = ParsedReport(write_session(tmp_path / "a", events))
    assert report.find_rows("Decoded")[0][:4] == ["2", "1", "1", "4 (57%)"]
    assert report.find_rows("Artefact")[0][:4] == ["0", "1", "1", "2 (29%)"]
    accuracy, auc, verdict = report.find_rows("All trials", "1", "3")[0]
    assert parse_numbers(accuracy)[0] == 0.75
    assert auc == "1.00"
    assert verdict == "Not shown to differ from chance"
    assert set(LOSS_DESCRIPTIONS) == {*ev.Reason.__args__, UNFINISHED_REASON}


def test_identical_participant_scores_do_not_narrow_interval_to_above_chance(tmp_path):
    predictions = [("positive", 0.9), ("positive", 0.9), ("negative", 0.1), ("negative", 0.9)]
    events = []
    for trial_number, (label, p_positive) in enumerate(predictions, 1):
        events += make_trial_events(trial_number, label, p_positive=p_positive)
    write_session(tmp_path / "a", events)
    write_session(tmp_path / "b", events)
    accuracy, _, verdict = ParsedReport(tmp_path).find_rows("All trials", "2", "8")[0]
    assert parse_numbers(accuracy)[0] == 0.75
    assert verdict == "Not shown to differ from chance"


def test_session_and_its_replays_count_once(tmp_path, config):
    recording_path = synthetic_signals.write_snirf(tmp_path / "a.snirf")
    replay(recording_path, tmp_path / "all" / "first", config)
    replay(tmp_path / "all" / "first", tmp_path / "all" / "second")
    report = ParsedReport(tmp_path / "all", tmp_path / "all" / "first")
    assert "3 of 3 trials decoded" in report.text
    assert "second is left out: it has the same recording as first" in report.text
    assert report.find_rows("S1_D1")[0][0] == "100%"


def test_simulated_sessions_are_marked_and_never_pooled_with_real_ones(tmp_path):
    write_session(tmp_path / "real", make_trial_events(1, "positive"))
    simulated_events = [*make_trial_events(1, "positive"), *make_trial_events(2, "negative")]
    write_session(tmp_path / "demo", simulated_events, simulated=True)
    mixed_report = ParsedReport(tmp_path)
    simulated_report = ParsedReport(tmp_path / "demo")
    assert "1 of 1 trials decoded" in mixed_report.text
    assert "demo is left out: it is simulated" in mixed_report.text
    assert "SIMULATED" not in mixed_report.text
    assert all("SIMULATED" in heading for heading in re.findall("<h2>.*</h2>", simulated_report.html))
    figure_count = simulated_report.html.count("<figure>")
    assert figure_count > 0
    assert simulated_report.html.count("<b>Simulated.</b>") == figure_count


def write_closed_loop_session(directory, policy, state):
    """Write a blinded session of three trials, which is unblinded if `state` is "ended"."""
    slots = [
        ev.PlannedTrial("a", "positive", role="calibration"),
        ev.PlannedTrial("b", role="chosen"),
        ev.PlannedTrial("b", role="chosen"),
    ]
    events = [
        *make_trial_events(1, "positive"),
        ev.Recommendation(trial=2, image="c"),
        *make_trial_events(2),
        *make_trial_events(3),
        ev.Viewing(trial=2, image="c", ending="shown", role="chosen", choice="recommended", rating=8),
        ev.Viewing(trial=3, image="b", ending="shown", role="chosen", choice="late"),
    ]
    if state == "ended":
        unblinded_recommendation = ev.Recommendation(
            trial=2, image="c", policy=policy, reason="Yoked.", valence=0.25, valence_sd=0.1
        )
        events.append(ev.Unblinding(policy=policy, recommendations=[unblinded_recommendation]))
    settings = {"policy": policy, "blind": True}
    if policy == "sham":
        settings["yoked_to"] = "other"
        yoked_images = ["a", "c", "b"]
    else:
        settings["target"] = -0.5
        yoked_images = []
    loop_start = LoopStart(slots, library_sha256="", beliefs_sha256="", earlier=[], excluded=[], yoked=yoked_images)
    return write_session(
        directory,
        events,
        "P1",
        settings={"loop": settings},
        loop=loop_start,
        state=state,
        id="1",
        started="",
        unblinded=state == "ended",
    )


def test_blinded_report_is_identical_for_all_policies_until_session_ends(tmp_path):
    sham_report = ParsedReport(write_closed_loop_session(tmp_path / "sham", "sham", "running"))
    steer_report = ParsedReport(write_closed_loop_session(tmp_path / "steer", "steer", "running"))
    assert sham_report.html == steer_report.html
    assert sham_report.find_rows("P1", "blinded")
    ended_report = ParsedReport(write_closed_loop_session(tmp_path / "ended", "sham", "ended"))
    assert ended_report.find_rows("P1", "sham") == [["1", "0", "2", "1", "1", "0", "+0.25", "8.0"]]
    assert ended_report.find_rows("2", "c") == [["recommended", "+0.25", "Yoked."]]


def test_report_shows_timing_gaze_and_notes_and_escapes_user_text(tmp_path):
    text = '<script>alert("x")</script> & <img src=a.png> {{ 7 * 7 }}'
    fixations = [ev.Fixation(0, 0.2, 10, 10), ev.Fixation(1, 0.4, 50, 30)]
    events = [
        ev.Hold(reason="pause"),
        ev.Hold(reason=None),
        *make_trial_events(1, "positive", image=text),
        *make_trial_events(3),
        ev.Viewing(
            trial=1, image=text, ending="shown", shown_s=12, dropped_frames=4, size_px=(80, 60), fixations=fixations
        ),
        ev.Command(id="1", action="note", text=text, time_s=125),
        ev.Alarm(code="no_signal", message=text),
    ]
    directory = write_session(tmp_path / "a", events, notes=[text], rate_hz=49.95)
    report = ParsedReport(directory)
    assert report.find_rows("a", "49.95") == [["2.0", "3.0", "4, in 1 of 1 trials", "\N{EN DASH}", "1 pause"]]
    assert report.find_rows("Positive") == [["1", "0", "2.0", "300", "5%"]]
    assert report.find_rows("3", "2:05") == [["Note", text]]
    assert report.text.count(text) == 4
    assert not report.tags & {"script", "img", "image", "link", "iframe", "object"}
    assert all(value.startswith("#") for name, value in report.attributes if name in ("href", "src"))
    with ThreadPoolExecutor(4) as executor:
        futures = [executor.submit(render, [directory]) for _ in range(4)]
    assert {future.result() for future in futures} == {report.html}


def test_crashed_session_is_reported_from_truncated_files(tmp_path):
    events = [*make_trial_events(1, "positive"), *make_trial_events(2, "negative")]
    directory = write_session(tmp_path / "a", events, state="running")
    journal_path = directory / "events.jsonl"
    journal_path.write_bytes(journal_path.read_bytes()[:-20])
    rows = [
        f"{time_s},{name},0.9,0.2,{int(time_s == 10)}"
        for time_s in (10, 20, 30)
        for name in synthetic_signals.MONTAGE.channel_names
    ]
    quality_text = "\r\n".join(["time_s,channel,sci,peak_power,good", *rows])
    (directory / "quality.csv").write_text(quality_text[:-50])
    report = ParsedReport(directory)
    assert "a has not ended" in report.text
    assert report.find_rows("Unfinished")[0][:4] == ["0", "1", "0", "1 (50%)"]
    assert report.find_rows("S1_D1") == [["50%", "0.90"]]
    journal_path.unlink()
    assert "There are no trials." in ParsedReport(directory).text


def test_different_montages_are_analysed_separately(tmp_path):
    rng = np.random.default_rng(3)
    montage_without_positions = MontageLayout("<two>", [(1, 1), (2, 1)], {}, {}).build_montage(30)
    single_channel_montage = MontageLayout("one", [(1, 1)], {1: (0, 0, 0)}, {1: (30, 0, 0)}).build_montage()
    montages = {"a": synthetic_signals.MONTAGE, "b": montage_without_positions, "c": single_channel_montage}
    for name, montage in montages.items():
        levels = rng.normal(size=(4, 2, len(montage.channels)))
        write_participant_session(tmp_path / name, levels, montage=montage)
    write_session(tmp_path / "empty")
    text = ParsedReport(tmp_path).text
    assert "<two>, 1 of 4 sessions. The montage has no optode positions" in text
    assert "one, 1 of 4 sessions. The paper's ANOVA cannot be run: it needs the transverse pairs" in text
    assert "for all trials: fewer than two participants have usable trials" in text


def test_output_file_is_private_and_replaces_only_earlier_report(tmp_path, commands):
    directory = write_session(tmp_path / "a", make_trial_events(1))
    assert "Wrote report.html" in commands.run("report", "a")
    second_directory = write_session(tmp_path / "b")
    write_report([directory, second_directory], tmp_path / "report.html")
    assert "2 sessions" in (tmp_path / "report.html").read_text("utf-8")
    if sys.platform != "win32":  # there it has the permissions of its directory
        assert is_private_file(tmp_path / "report.html")
    original_bytes = (directory / "session.json").read_bytes()
    assert "is not an earlier report" in commands.run_expecting_error("report", "a", "--out", "a/session.json")
    assert (directory / "session.json").read_bytes() == original_bytes
    with pytest.raises(SessionError, match=r"not a session directory.*`replay` wrote"):
        write_report([tmp_path / "nowhere"], tmp_path / "other.html")

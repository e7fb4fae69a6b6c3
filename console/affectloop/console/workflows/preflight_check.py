"""`affectloop check`: test the setup for a live session, and give a remedy for each failure."""

import contextlib
import functools
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from rich.table import Column, Table

from affectloop.acquisition import MIN_RATE_HZ, StreamDiagnostics, choose_montage, collect_stream_diagnostics
from affectloop.console.table_rendering import render_table
from affectloop.console.web.optode_layout import build_optode_layout, find_optodes_to_reseat
from affectloop.console.workflows.closed_loop_plan import open_library, plan_live_loop
from affectloop.core.bus.server import Bus
from affectloop.core.config.lsl_config import configure_lsl
from affectloop.core.config.settings import Settings
from affectloop.core.errors import AffectloopError, ImageError, SessionError
from affectloop.core.io.terminal_text import escape_control_characters
from affectloop.core.montage import Montage
from affectloop.decoder import describe_initial_model, get_optode_positions, load_initial_model
from affectloop.retrieval import choose_provider
from affectloop.stimulus import (
    check_tracker,
    generate_trial_order,
    load_configured_image_set,
    load_paradigm,
    open_screen,
)

CheckState = Literal["ok", "warn", "fail", "skipped"]
_LABELS_BY_STATE = {"ok": "ok", "warn": "WARN", "fail": "FAIL", "skipped": "-"}
_STREAM_DEPENDENT_CHECKS = ("columns", "rate", "clock", "coupling")
_MAX_GAP_S = 1.0
_MAX_PROBLEM_LENGTH = 200  # characters
_RATE_RELATIVE_TOLERANCE = 0.05
_TIMESTAMP_TOLERANCE_S = 2.0
_MIN_FREE_BYTES = 10**9
_RECOMMENDED_FREE_BYTES = 10**10  # an hour of a Brite-24 and an EyeLink takes about 0.2 GB


class _CheckResult(NamedTuple):
    state: CheckState
    detail: str


class CheckFinding(msgspec.Struct):
    """The result of one check. `detail` says what was measured and, after a warning or a failure, what to do."""

    name: str
    state: CheckState
    detail: str


class PreflightVerdict(msgspec.Struct):
    """The result of all checks. Its field names are the keys of `check --json`.

    Attributes
    ----------
    go
        Whether no check has failed.
    simulated
        Whether the signal comes from the simulator.
    findings
        One finding per check, in the order of display.
    """

    go: bool
    simulated: bool
    findings: list[CheckFinding]


def run_preflight_checks(settings: Settings) -> PreflightVerdict:
    """Run every check against `settings`. This reads the signal for a few seconds, and records nothing."""
    configure_lsl(settings.lsl)
    with ThreadPoolExecutor(1) as executor:
        diagnostics_future = executor.submit(collect_stream_diagnostics, settings, threading.Event())
        disk_finding = _run_check("disk", _check_disk_space, settings)
        bus_finding = _run_check("bus", _check_bus_address, settings)
        image_finding = _run_check("pictures", _check_images, settings)
        inference_finding = _run_check("inference", _check_inference, settings)
        montage = None
        try:
            diagnostics = diagnostics_future.result()
            montage = diagnostics.montage
            findings = list(_check_signal(diagnostics, settings))
            is_simulated = diagnostics.signal_header.simulated
        except AffectloopError as error:
            findings = [CheckFinding("stream", "fail", str(error))]
            findings += [CheckFinding(name, "skipped", "It needs the stream.") for name in _STREAM_DEPENDENT_CHECKS]
            is_simulated = False
    model_finding = _run_check("model", functools.partial(_check_initial_model, montage=montage), settings)
    findings += [disk_finding, bus_finding, model_finding, image_finding, inference_finding]
    findings.append(_run_check("display", _check_display, settings))
    findings.append(_run_check("tracker", _check_tracker, settings))
    has_failure = any(finding.state == "fail" for finding in findings)
    return PreflightVerdict(go=not has_failure, simulated=is_simulated, findings=findings)


def format_verdict(verdict: PreflightVerdict) -> str:
    """Return `verdict` as a text table with one row per finding, followed by GO or NO-GO."""
    table = Table.grid(Column(width=5), Column(width=10), Column())
    for finding in verdict.findings:
        detail = escape_control_characters(finding.detail, multiline=True)  # rich would drop some of them
        table.add_row(_LABELS_BY_STATE[finding.state], finding.name, detail)
    conclusion = "GO" if verdict.go else "NO-GO"
    if verdict.simulated:
        conclusion += " (on a SIMULATED signal)"
    return f"{render_table(table)}\n\n{conclusion}"


def _build_finding(name: str, result: _CheckResult) -> CheckFinding:
    return CheckFinding(name=name, state=result.state, detail=result.detail)


def _run_check(name: str, check: Callable[[Settings], _CheckResult], settings: Settings) -> CheckFinding:
    """Run `check`, and convert an `AffectloopError` into a failed finding."""
    try:
        return _build_finding(name, check(settings))
    except AffectloopError as error:
        return CheckFinding(name, "fail", str(error))


def _check_signal(diagnostics: StreamDiagnostics, settings: Settings) -> Iterator[CheckFinding]:
    yield CheckFinding("stream", "ok", _describe_streams(diagnostics))
    yield _build_finding("columns", _check_columns(diagnostics))
    yield _build_finding("rate", _check_sample_rate(diagnostics))
    yield _build_finding("clock", _check_clock(diagnostics))
    yield _build_finding("coupling", _check_coupling(diagnostics, settings))


def _describe_streams(diagnostics: StreamDiagnostics) -> str:
    signal_header = diagnostics.signal_header
    auxiliary_names = [f'"{header.name}" ({header.role})' for header in diagnostics.auxiliary_headers]
    auxiliary_summary = ", ".join(auxiliary_names) or "no marker or gaze stream yet"
    return f"{signal_header} has {len(signal_header.columns)} columns. Beside it: {auxiliary_summary}."


def _check_columns(diagnostics: StreamDiagnostics) -> _CheckResult:
    """Report how the stream's columns map to the montage, with the first channel as an example."""
    if diagnostics.column_error is not None:
        return _CheckResult("fail", diagnostics.column_error)
    montage = diagnostics.montage
    assert montage
    assert diagnostics.column_map
    column_indices, optics = diagnostics.column_map
    columns = diagnostics.signal_header.columns
    # The indices hold one column of every channel, and then the other column of every channel.
    channel_count = len(column_indices) // 2
    first_channel_indices = column_indices[::channel_count]
    first_channel_columns = " and ".join(f'{index + 1} "{columns[index].label}"' for index in first_channel_indices)
    quantity = optics.quantity.replace("_", " ")
    sentences = [
        f"{len(column_indices)} columns of {quantity} for {montage.name}.",
        f"{montage.channel_names[0]} is {first_channel_columns}.",
        *diagnostics.notes,
    ]
    return _CheckResult("ok", " ".join(sentences))


def _check_sample_rate(diagnostics: StreamDiagnostics) -> _CheckResult:
    declared_rate_hz = diagnostics.signal_header.rate_hz
    if not diagnostics.rate_hz:
        return _CheckResult(
            "fail", "No samples came. Start the measurement in OxySoft, and check the device's battery and link."
        )
    rate_summary = f"{diagnostics.rate_hz:.2f} Hz measured, {declared_rate_hz:g} declared."
    if diagnostics.rate_hz < MIN_RATE_HZ:
        return _CheckResult("fail", f"{rate_summary} Raise the rate in OxySoft to 3 Hz or more.")
    if diagnostics.longest_gap_s > _MAX_GAP_S:
        return _CheckResult(
            "fail",
            f"{rate_summary} It had a hole of {diagnostics.longest_gap_s:.1f} s. Bring the Bluetooth receiver nearer.",
        )
    if declared_rate_hz and abs(diagnostics.rate_hz / declared_rate_hz - 1) > _RATE_RELATIVE_TOLERANCE:
        return _CheckResult(
            "warn", f"{rate_summary} Time stamps are followed, but samples may be being lost. Check the device's link."
        )
    return _CheckResult("ok", rate_summary)


def _check_clock(diagnostics: StreamDiagnostics) -> _CheckResult:
    """Check that every stream has a clock offset, and that a real-time signal's timestamps are on LSL's clock."""
    unresponsive_streams = [name for name, offset_s in diagnostics.clock_offsets_s.items() if offset_s is None]
    if unresponsive_streams:
        return _CheckResult(
            "fail",
            f'"{unresponsive_streams[0]}" does not answer clock synchronisation requests. '
            "Let UDP ports 16571 to 16604 through its firewall.",
        )
    is_real_time = diagnostics.signal_header.timing.speed == 1
    if is_real_time and abs(diagnostics.min_sample_age_s) > _TIMESTAMP_TOLERANCE_S:
        return _CheckResult(
            "fail",
            f"The signal's stamps are {diagnostics.min_sample_age_s:+,.1f} s off LSL's clock, so markers would not "
            "line up. Restart its program.",
        )
    offset_summary = ", ".join(
        f'"{name}" {1000 * (offset_s or 0):+,.1f} ms' for name, offset_s in diagnostics.clock_offsets_s.items()
    )
    return _CheckResult("ok", f"Offsets: {offset_summary}.")


def _check_coupling(diagnostics: StreamDiagnostics, settings: Settings) -> _CheckResult:
    """Name the optodes to reseat. The check fails if too few long channels are good for a trial to be accepted."""
    if not diagnostics.quality or not diagnostics.montage:
        return _CheckResult("skipped", "It needs the mapped columns and their samples.")
    good_channel_flags = diagnostics.quality.good
    channel_summary = f"{sum(good_channel_flags)} of {len(good_channel_flags)} channels are good."
    if all(good_channel_flags):
        return _CheckResult("ok", channel_summary)
    layout = build_optode_layout(diagnostics.montage)
    optode_groups = find_optodes_to_reseat(layout, good_channel_flags)
    optode_names = ", ".join(" or ".join(candidate_optodes) for candidate_optodes in optode_groups)
    long_channel_flags = [good_channel_flags[index] for index in diagnostics.montage.long_channel_indices]
    has_enough_channels = sum(long_channel_flags) >= settings.signal.min_good_share * len(long_channel_flags)
    return _CheckResult(
        "warn" if has_enough_channels else "fail",
        f"{channel_summary} Move the hair aside under {optode_names}, and reseat.",
    )


def _check_disk_space(settings: Settings) -> _CheckResult:
    sessions_directory = Path(settings.session.folder).absolute()
    existing_ancestor = next(path for path in (sessions_directory, *sessions_directory.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing_ancestor).close()
    except OSError as error:
        raise SessionError(
            f"Cannot write in {existing_ancestor}: {error.strerror}. Set session.folder in lab.toml."
        ) from error
    free_bytes = shutil.disk_usage(existing_ancestor).free
    if free_bytes >= _RECOMMENDED_FREE_BYTES:
        return _CheckResult("ok", f"{free_bytes / 1e9:,.0f} GB free for {sessions_directory}.")
    remedy = "Free some space, or set session.folder in lab.toml."
    return _CheckResult(
        "warn" if free_bytes >= _MIN_FREE_BYTES else "fail",
        f"Only {free_bytes / 1e9:.1f} GB free for {sessions_directory}. {remedy}",
    )


def _check_bus_address(settings: Settings) -> _CheckResult:
    Bus(settings.bus.address, settings.access.keys).close()
    return _CheckResult("ok", f"{settings.bus.address} is free.")


def _check_initial_model(settings: Settings, montage: Montage | None) -> _CheckResult:
    montage = montage or choose_montage(settings.montage)
    optode_positions = get_optode_positions(montage)
    initial_model = load_initial_model(settings.decoder, montage.long_channel_names, settings.signal, optode_positions)
    return _CheckResult("ok", describe_initial_model(settings.decoder, initial_model))


def _check_images(settings: Settings) -> _CheckResult:
    if settings.loop.policy != "off":
        return _check_closed_loop_images(settings)
    if not settings.stimulus.pictures:
        return _CheckResult(
            "skipped", "stimulus.pictures is not set, so another program, or `present --pictures`, shows them."
        )
    image_set = load_configured_image_set(settings)
    paradigm = load_paradigm(settings.stimulus.paradigm)
    planned_trials = generate_trial_order(image_set.images, paradigm, 0)
    problem_summary = " ".join(problem[:_MAX_PROBLEM_LENGTH] for problem in image_set.list_problems())
    detail = f"{len(image_set.images):,} usable, for {len(planned_trials)} trials. {problem_summary}"
    return _CheckResult("warn" if image_set.broken else "ok", detail.strip())


def _check_closed_loop_images(settings: Settings) -> _CheckResult:
    """Check that a closed loop can be planned, and that the presenter has every image of the library."""
    image_set = load_configured_image_set(settings)
    planned_trials = plan_live_loop(settings, None, seed=0).slots
    with contextlib.closing(open_library(settings)) as library:
        library_names = library.get_searcher().library.read_rows_by_name()
    known_names = {image.name for image in image_set.images}
    known_names.update(image_set.excluded)
    missing_names = sorted(library_names.keys() - known_names)
    if missing_names:
        raise ImageError(
            f"{len(missing_names):,} of the library's images, such as {missing_names[0]}, are not in "
            "stimulus.pictures. Index only that directory into a new library."
        )
    role_counts = Counter(planned_trial.role for planned_trial in planned_trials)
    role_summary = (
        f"{role_counts['calibration']} calibration, {role_counts['probe']} probe, {role_counts['chosen']} chosen"
    )
    return _CheckResult("ok", f"{len(library_names):,} in the library. Trials: {role_summary}.")


def _check_inference(settings: Settings) -> _CheckResult:
    provider = choose_provider(settings.retrieval.device).upper()
    if not settings.retrieval.library:
        return _CheckResult("ok", f"The networks would run on the {provider}. No library is set.")
    with contextlib.closing(open_library(settings)) as library:
        loaded_provider = library.get_searcher().image_encoder.provider.upper()
    return _CheckResult("ok", f"The library's networks load on the {loaded_provider}.")


def _check_display(settings: Settings) -> _CheckResult:
    if not settings.stimulus.pictures:
        return _CheckResult("skipped", "stimulus.pictures is not set.")
    with contextlib.closing(open_screen(settings)) as screen:
        width_px, height_px = screen.size_px
        resolution = f"{width_px} × {height_px}"
        if screen.is_synchronised:
            return _CheckResult("ok", f"{resolution} at {1 / screen.frame_interval_s:.0f} Hz.")
    return _CheckResult(
        "warn",
        f"{resolution}, and flips do not wait for the refresh, which is good for rehearsal only. Turn on V-sync.",
    )


def _check_tracker(settings: Settings) -> _CheckResult:
    if settings.tracker.kind == "none":
        return _CheckResult("skipped", "tracker.kind is none.")
    return _CheckResult("ok", check_tracker(settings))

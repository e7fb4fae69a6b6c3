"""The report's sections on timing, and on alarms, commands and the operator's notes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from affectloop.console.report.blocks import (
    FigureBlock,
    ReportBlock,
    TableBlock,
    TextBlock,
    format_count,
    format_minutes_seconds,
)
from affectloop.console.report.session_data import SessionData
from affectloop.console.report.svg import FULL_WIDTH_PX, SvgChart, compute_ticks
from affectloop.core.events import Alarm, Command, Hold, Trial, Viewing

_MAX_EXPANDED_LOG_ROWS = 40


class _LogEntry(NamedTuple):
    """An alarm, a command or a note.

    Attributes
    ----------
    latest_trial
        The trial that began last before it. This locates an alarm, which has no time.
    kind
        "alarm", "command" or "note".
    alarm_code
        The code of an alarm, and otherwise None.
    """

    latest_trial: int | None
    time_s: float | None
    kind: str
    text: str
    alarm_code: str | None = None

    def format_cells(self) -> list[object]:
        """Return the table cells for the latest trial, the time, the kind and the text."""
        kind_text = self.kind.capitalize()
        if self.alarm_code is not None:
            kind_text += f": {self.alarm_code.replace('_', ' ')}"
        return [self.latest_trial, format_minutes_seconds(self.time_s), kind_text, self.text]


def build_timing_section(sessions: Sequence[SessionData]) -> list[ReportBlock]:
    """Tabulate each session's sample rate, latency, dropped frames and holds. Plot a single session's latencies."""
    header = ["Name", "Rate (Hz)", "Median latency (ms)", "Longest (ms)", "Dropped frames", "Started by gaze", "Holds"]
    caption = "Latency runs from a decoded trial's last sample to its event."
    if any(session.stored_session.info.replay_of for session in sessions):
        caption += " A replay's would not be the session's, and is left out."
    rows = [_build_timing_row(session) for session in sessions]
    blocks: list[ReportBlock] = [TableBlock(caption, header, rows)]
    if len(sessions) == 1:
        latency_ms_by_trial = _get_latencies_ms(sessions[0])
        if latency_ms_by_trial:
            blocks.append(_build_latency_figure(latency_ms_by_trial))
    return blocks


def build_alarms_section(sessions: Sequence[SessionData]) -> list[ReportBlock]:
    """List the alarms, commands and notes of each session in the order of its journal."""
    is_cohort = len(sessions) > 1
    rows = []
    counts_by_kind: Counter[str] = Counter()
    for session in sessions:
        name_cells = [session.name] if is_cohort else []
        for entry in _iterate_log_entries(session):
            rows.append([*name_cells, *entry.format_cells()])
            counts_by_kind[entry.kind] += 1
    if not rows:
        return [TextBlock("There were no alarms and no notes.")]
    header = ["Latest trial", "Time", "Kind", "Text"]
    if is_cohort:
        header.insert(0, "Name")
    counts_text = ", ".join(format_count(count, kind) for kind, count in counts_by_kind.items())
    return [TableBlock(f"{counts_text}, in order.", header, rows, is_collapsed=len(rows) > _MAX_EXPANDED_LOG_ROWS)]


def _get_latencies_ms(session: SessionData) -> dict[int, float]:
    """Return the decoded trials' latencies by trial number. A replay's are not the session's, so they are omitted."""
    if session.stored_session.info.replay_of:
        return {}
    decoded_outcomes = [trial.outcome for trial in session.trials if trial.outcome and not trial.rejection_reason]
    return {outcome.trial: outcome.latency_ms for outcome in decoded_outcomes}


def _build_latency_figure(latency_ms_by_trial: dict[int, float]) -> FigureBlock:
    trial_numbers = list(latency_ms_by_trial)
    latencies_ms = list(latency_ms_by_trial.values())
    trial_range = (min(trial_numbers) - 1, max(trial_numbers) + 1)
    chart = SvgChart(
        "Latency (ms)",
        x_range=trial_range,
        y_range=(0, 1.1 * max(1.0, *latencies_ms)),
        x_label="Trial",
        size_px=(FULL_WIDTH_PX, 190),
        x_ticks=compute_ticks(trial_range, is_integer=True),
    )
    chart.draw_markers(trial_numbers, latencies_ms, "plain")
    return FigureBlock("Each decoded trial.", [chart.to_svg()])


def _build_timing_row(session: SessionData) -> list[object]:
    rate_hz = session.stored_session.info.rate_hz
    latencies_ms = list(_get_latencies_ms(session).values())
    viewings = session.get_events(Viewing)
    gaze_trigger_flags = [viewing.triggered for viewing in viewings if viewing.triggered is not None]
    return [
        session.name,
        f"{rate_hz:.2f}" if rate_hz else None,
        f"{np.median(latencies_ms):.1f}" if latencies_ms else None,
        f"{max(latencies_ms):.1f}" if latencies_ms else None,
        _format_dropped_frames(viewings),
        f"{sum(gaze_trigger_flags)} of {len(gaze_trigger_flags)}" if gaze_trigger_flags else None,
        _format_hold_counts(session.get_events(Hold)),
    ]


def _format_dropped_frames(viewings: Sequence[Viewing]) -> str | None:
    if not viewings:
        return None
    frame_count = sum(viewing.dropped_frames for viewing in viewings)
    affected_trial_count = sum(1 for viewing in viewings if viewing.dropped_frames)
    return f"{frame_count}, in {affected_trial_count} of {len(viewings)} trials"


def _format_hold_counts(holds: Sequence[Hold]) -> str | None:
    """Count `holds` by reason, except the waits for the participant's key. The reason None ends a hold."""
    counts_by_reason = Counter(hold.reason for hold in holds if hold.reason not in (None, "participant"))
    if not counts_by_reason:
        return None
    return ", ".join(f"{count} {reason}" for reason, count in counts_by_reason.items())


def _iterate_log_entries(session: SessionData) -> Iterator[_LogEntry]:
    latest_trial = None
    for event in session.events:
        match event:
            case Trial():
                latest_trial = event.trial
            case Alarm():
                yield _LogEntry(latest_trial, time_s=None, kind="alarm", text=event.message, alarm_code=event.code)
            case Command(action="note"):
                yield _LogEntry(latest_trial, event.time_s, kind="note", text=event.text)
            case Command():
                yield _LogEntry(latest_trial, event.time_s, kind="command", text=event.action)

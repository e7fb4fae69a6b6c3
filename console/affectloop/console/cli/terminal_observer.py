"""The terminal's display of a running session.

Outcomes and recommendations go to standard output, one line each. Everything else goes to standard error.
"""

import sys
from collections import Counter
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from affectloop.console.observer import SessionObserver
from affectloop.console.output_streams import format_json, print_text
from affectloop.core.events import Alarm, Event, Quality, Recommendation, Session, Valence, Viewing
from affectloop.core.io.terminal_text import escape_control_characters
from affectloop.core.online_accuracy import compute_reliability
from affectloop.core.session.directory import SessionInfo, read_session_info

_MESSAGES_BY_STATE = {"warming_up": "Warming up.", "ready": "Warmed up: ready for trials.", "resumed": "Resumed."}
_MAX_LISTED_CHANNEL_COUNT = 8


class TerminalObserver(SessionObserver):
    """Print a session's events and progress. As a context manager, print a summary on exit.

    Parameters
    ----------
    use_json
        Print valence events as JSON lines, as `affectloop listen` does, and omit recommendations.
    """

    def __init__(self, use_json: bool = False) -> None:
        self._use_json = use_json
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TimeElapsedColumn(),
        )
        self._progress = Progress(
            *columns,
            console=self._console,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=not self._console.is_terminal,
        )
        self._task_id = self._progress.add_task("Starting", total=None)
        self._session_directory: Path | None = None
        self._outcomes: list[Valence] = []
        self._rating_labels: dict[int, str | None] = {}

    def __enter__(self) -> Self:
        """Start the progress bar."""
        self._progress.start()
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        """Stop the progress bar. If the session was saved, print its summary or, after a failure, its directory."""
        self._stop_progress_bar()
        if not self._session_directory:
            return
        info = read_session_info(self._session_directory, allow_incomplete=True)
        if exception_type and info.state != "ended":
            self.on_note(
                f"What was recorded is in {self._session_directory}. `affectloop run --resume` continues a live "
                "session."
            )
        elif not exception_type or info.is_live:
            self._print_summary(self._session_directory, info)

    def on_session_starting(self, directory: Path, info: SessionInfo) -> None:
        """Keep the bus address and the notes, which are printed when the session has started."""
        self._bus_address = info.settings.bus.address
        self._notes = info.notes

    def on_session_saved(self, directory: Path) -> None:
        """Keep `directory` for the summary."""
        self._session_directory = directory

    def request_action(self, message: str) -> None:
        """Print `message` as an alarm, and stop the progress bar so that the operator can type."""
        self._stop_progress_bar()
        self._print_alarm(message)

    def on_note(self, text: str) -> None:
        """Print `text` on standard error."""
        self._console.print(escape_control_characters(text))

    def on_progress(self, fraction: float) -> None:
        """Set the progress bar to `fraction`."""
        self._progress.update(self._task_id, total=1.0, completed=fraction)

    def on_event(self, event: Event) -> None:
        """Print `event` or show it in the progress bar, and collect what the summary needs."""
        if isinstance(event, Valence):
            self._outcomes.append(event)
            print_text(format_json(event) if self._use_json else _format_outcome(event))
        elif isinstance(event, Viewing):
            self._rating_labels[event.trial] = event.label
        elif isinstance(event, Recommendation) and not self._use_json:
            line = f"next     trial {event.trial:<3} {event.image}  {event.reason or ''}"
            print_text(escape_control_characters(line.rstrip()))
        elif isinstance(event, Alarm):
            self._print_alarm(event.message)
            if event.code == "no_signal":
                self._progress.update(self._task_id, description="NO SIGNAL")
        elif isinstance(event, Quality):
            self._progress.update(self._task_id, description=_format_quality(event))
        elif isinstance(event, Session):
            self._print_session_state(event)

    def _stop_progress_bar(self) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def _print_session_state(self, event: Session) -> None:
        if event.state == "started":
            prefix = _get_simulated_prefix(event)
            channel_count = len(event.channels)
            self.on_note(f"{prefix}Session started with {channel_count} channels. Events are at {self._bus_address}.")
            for note in self._notes:
                self.on_note(note)
        elif event.state in _MESSAGES_BY_STATE:
            self.on_note(_MESSAGES_BY_STATE[event.state])

    def _print_alarm(self, message: str) -> None:
        self._console.print(f"ALARM {escape_control_characters(message)}", style="bold red")

    def _print_summary(self, directory: Path, info: SessionInfo) -> None:
        simulated_suffix = " simulated" if info.simulated else ""
        self.on_note(f"{info.samples:,}{simulated_suffix} samples at {info.rate_hz:.2f} Hz, {info.markers} markers.")
        if info.sci:
            self.on_note(_format_coupling_summary(info))
        reason_counts = Counter(outcome.reason for outcome in self._outcomes if outcome.reason)
        rejection_summary = "".join(f", {count} rejected as {reason}" for reason, count in reason_counts.most_common())
        self.on_note(f"{info.trials}{simulated_suffix} trials{rejection_summary}.")
        score = compute_reliability(self._list_labelled_predictions())
        if score.accuracy is not None:
            trial_text = f"{score.trials}{simulated_suffix} trials"
            interval_text = f"95% interval {score.low:.2f} to {score.high:.2f}; chance is 0.50"
            self.on_note(f"Balanced accuracy {score.accuracy:.2f} over {trial_text} ({interval_text}).")
        if info.is_blinded and info.loop:
            self.on_note("The plan is not complete, so the policy stays hidden. `affectloop unblind` reveals it.")
        self.on_note(f"The session is in {directory}")

    def _list_labelled_predictions(self) -> list[tuple[bool, float]]:
        """Return (is positive, `p_positive`) for each decoded trial that has a label from its marker or its rating."""
        predictions = []
        for outcome in self._outcomes:
            label = outcome.label or self._rating_labels.get(outcome.trial)
            if label and outcome.p_positive is not None:
                predictions.append((label == "positive", outcome.p_positive))
        return predictions


def _get_simulated_prefix(event: Event) -> str:
    return "SIMULATED " if event.simulated else ""


def _format_quality(quality: Quality) -> str:
    state = f"Warming up, {quality.warm_up_left_s:.0f} s left" if quality.warm_up_left_s else "Running"
    return f"{_get_simulated_prefix(quality)}{state}: {sum(quality.good)} of {len(quality.good)} channels good"


def _format_coupling_summary(info: SessionInfo) -> str:
    """Count the channels whose mean scalp coupling index reaches `signal.min_sci`, and name the first of the rest."""
    min_sci = info.settings.signal.min_sci
    poor_channels = [name for name, sci in info.sci.items() if sci < min_sci]
    good_count = info.channels - len(poor_channels)
    summary = f"{good_count} of {info.channels} channels have a mean scalp coupling index of at least {min_sci}."
    if not poor_channels:
        return summary
    listed_names = poor_channels[:_MAX_LISTED_CHANNEL_COUNT]
    if len(poor_channels) > _MAX_LISTED_CHANNEL_COUNT:
        listed_names.append("...")
    return f"{summary} Below it: {', '.join(listed_names)}."


def _format_outcome(outcome: Valence) -> str:
    result_text = f"p_positive {outcome.p_positive:.2f}" if outcome.reason is None else f"rejected: {outcome.reason}"
    score = outcome.reliability
    if score and score.accuracy is not None:
        result_text += f"  accuracy so far {score.accuracy:.2f} [{score.low:.2f}, {score.high:.2f}]"
    if outcome.simulated:
        result_text += "  (simulated)"
    onset_text = "" if outcome.onset_s is None else f"{outcome.onset_s:.1f} s"
    label_text = outcome.label or "-"
    return f"valence  trial {outcome.trial:<3} {onset_text:>9}  label {label_text:<8}  {result_text}"

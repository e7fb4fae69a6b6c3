"""Option types, signal handling and the progress bar that several commands share."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

_STOP_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # Windows has no SIGHUP, and POSIX no SIGBREAK

DEFAULT_CONFIG_PATH = Path("lab.toml")
ConfigOption = Annotated[
    Path | None, typer.Option("--config", metavar="lab.toml", help="Settings file; `affectloop init` writes one.")
]
TrialCountOption = Annotated[int, typer.Option("--trials", help="Number of trials, one image each.")]
SeedOption = Annotated[int, typer.Option("--seed", help="Random seed of the simulated participant.")]
EffectOption = Annotated[
    float, typer.Option("--effect", help="Size of the simulated valence effect: 1 as in the paper, 0 for none.")
]
SpeedOption = Annotated[str, typer.Option("--speed", metavar="X|max", help="How many times faster than real time.")]
PositiveLabelsOption = Annotated[
    list[str] | None, typer.Option("--positive", metavar="LABEL", help="Event name of positive trials; repeatable.")
]
NegativeLabelsOption = Annotated[
    list[str] | None, typer.Option("--negative", metavar="LABEL", help="Event name of negative trials; repeatable.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
ClusterOption = Annotated[
    str | None,
    typer.Option("--cluster", metavar="ADDRESS|local", help="Run on a Dask cluster. Use only on a trusted network."),
]
InputPathsArgument = Annotated[
    list[Path], typer.Argument(metavar="INPUT...", help="Feature tables, recordings, sessions or BIDS trees.")
]
SessionDirectoryOption = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="Session directory. Default: a new one in sessions/.")
]


@contextlib.contextmanager
def handle_stop_signals() -> Iterator[threading.Event]:
    """Replace the handlers of the termination signals within the block, so that a session can shut down cleanly.

    Call this from the main thread.

    Yields
    ------
    threading.Event
        Is set by Ctrl-C, Ctrl-Break, SIGTERM or a closed terminal.
    """
    stop_event = threading.Event()
    signal_numbers = [getattr(signal, name) for name in _STOP_SIGNAL_NAMES if hasattr(signal, name)]
    previous_handlers = {}
    for signal_number in signal_numbers:
        previous_handlers[signal_number] = signal.signal(signal_number, lambda *_: stop_event.set())
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def resolve_config_path(config_path: Path | None) -> Path | None:
    """Return `config_path` if it is given, else ./lab.toml if that exists, else None.

    The lab's commands read ./lab.toml by default, because a live session with the wrong settings cannot be repeated.
    """
    if config_path:
        return config_path
    return DEFAULT_CONFIG_PATH if DEFAULT_CONFIG_PATH.is_file() else None


@contextlib.contextmanager
def show_progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar labelled `description` on standard error, if that is a terminal.

    Yields
    ------
    Callable
        Updates the bar, given the completed count and the total count.
    """
    if not sys.stderr.isatty():
        yield lambda completed_count, total_count: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with contextlib.ExitStack() as cleanup:
        progress = Progress(*columns, console=Console(stderr=True), transient=True)
        task_id = progress.add_task(description)

        def update_progress(completed_count: int, total_count: int) -> None:
            # The bar starts at the first update, because a model download before it shows its own bar.
            if not progress.live.is_started:
                cleanup.enter_context(progress)
            progress.update(task_id, completed=completed_count, total=total_count)

        yield update_progress

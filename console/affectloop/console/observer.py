"""The callbacks through which a workflow reports a session's progress to a display, such as the terminal."""

from pathlib import Path
from typing import NamedTuple, override

from affectloop.console.output_streams import print_error
from affectloop.core.events import Event
from affectloop.core.session.directory import SessionInfo


class WorkerHealth(NamedTuple):
    """Whether a worker process is running, and how often the supervisor has restarted it."""

    is_running: bool
    restart_count: int


class SessionObserver:
    """Receive the notifications of a running session.

    A display overrides the methods that it needs. By default all but `request_action` do nothing.
    """

    def on_session_starting(self, directory: Path, info: SessionInfo) -> None:
        """Receive the session's description `info`. `directory` is created later, once the signal has been found."""

    def on_note(self, text: str) -> None:
        """Receive an informational message for the operator."""

    def on_progress(self, fraction: float) -> None:
        """Receive the `fraction`, from 0 to 1, of a recording or a simulation that has been played."""

    def on_event(self, event: Event) -> None:
        """Receive one of the session's events."""

    def on_health(self, health_by_worker: dict[str, WorkerHealth]) -> None:
        """Receive the workers' health by name, several times a second. An in-process replay never calls this."""

    def on_session_ending(self) -> None:
        """Handle the end of playback over LSL. An observer that generates the records must stop generating them."""

    def request_action(self, message: str) -> None:
        """Show `message`, which says what the operator must do before the ended session can be saved.

        The default prints it on standard error, so that it is visible without a display.
        """
        print_error(message)

    def on_session_saved(self, directory: Path) -> None:
        """Receive the `directory` that holds the complete session after it has ended."""


class CompositeObserver(SessionObserver):
    """Forward every notification to each of `observers`, in order."""

    def __init__(self, *observers: SessionObserver) -> None:
        self._observers = observers

    @override
    def on_session_starting(self, directory: Path, info: SessionInfo) -> None:
        for observer in self._observers:
            observer.on_session_starting(directory, info)

    @override
    def on_note(self, text: str) -> None:
        for observer in self._observers:
            observer.on_note(text)

    @override
    def on_progress(self, fraction: float) -> None:
        for observer in self._observers:
            observer.on_progress(fraction)

    @override
    def on_event(self, event: Event) -> None:
        for observer in self._observers:
            observer.on_event(event)

    @override
    def on_health(self, health_by_worker: dict[str, WorkerHealth]) -> None:
        for observer in self._observers:
            observer.on_health(health_by_worker)

    @override
    def on_session_ending(self) -> None:
        for observer in self._observers:
            observer.on_session_ending()

    @override
    def request_action(self, message: str) -> None:
        for observer in self._observers:
            observer.request_action(message)

    @override
    def on_session_saved(self, directory: Path) -> None:
        for observer in self._observers:
            observer.on_session_saved(directory)

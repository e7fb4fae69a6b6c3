"""Run the console's HTTP server beside a session, and feed its state from the bus."""

import contextlib
import sys
import threading
import time
import webbrowser
from collections.abc import Callable
from pathlib import Path
from typing import Self

from affectloop.console.observer import SessionObserver, WorkerHealth
from affectloop.console.web import http_server
from affectloop.console.web.dashboard_state import DashboardState
from affectloop.console.web.routes import DashboardContext, create_app
from affectloop.core import subscribe
from affectloop.core.config.settings import Settings
from affectloop.core.events import DURABLE_TOPICS, Event
from affectloop.core.session.directory import SessionInfo
from affectloop.retrieval import MAX_UPLOAD_BYTES

_PAGE_POLL_TIMEOUT_S = 5.0  # a page that has not polled for this long counts as closed
_FINAL_POLL_DELAY_S = 0.6
_RECEIVE_TIMEOUT_S = 0.1
_PAGE_CHECK_INTERVAL_S = 0.2
_TOPICS = (*(topic for topic in DURABLE_TOPICS if topic != "epoch"), "signal", "quality", "glance")


class DashboardServer(SessionObserver):
    """A session observer that serves the console. Use it as a context manager, whose exit stops its threads.

    It subscribes to the bus like any other client, so a slow browser cannot delay the session.

    Parameters
    ----------
    stop_event
        The event that the page's Stop button sets.
    print_status
        The function that prints a line for the operator, such as the console's URL.
    open_browser
        Whether `show_url` also opens the page in the default browser.
    """

    def __init__(
        self, stop_event: threading.Event, print_status: Callable[[str], None], open_browser: bool = False
    ) -> None:
        self._stop_event = stop_event
        self._print_status = print_status
        self._should_open_browser = open_browser
        self._exit_stack = contextlib.ExitStack()
        self._shutdown_event = threading.Event()
        self._context: DashboardContext | None = None
        self._unannounced_listener: http_server.HttpListener | None = None

    def __enter__(self) -> Self:
        """Return the server, which does not listen until `start_server` is called."""
        return self

    def __exit__(self, *_: object) -> None:
        """Let an open page poll the final state, then stop the subscriber thread and the HTTP server."""
        if self._is_page_open():
            time.sleep(_FINAL_POLL_DELAY_S)
        self._exit_stack.close()

    def start_server(self, settings: Settings) -> DashboardContext:
        """Start serving in a thread, and return the context of the routes. Call `show_url` afterwards.

        Parameters
        ----------
        settings
            The lab's settings. If `console.port` is in use, a free port is used instead.

        Raises
        ------
        ServerError
            If no port can be opened on `console.host`.
        """
        context = DashboardContext(settings, DashboardState(settings.console.blur), self._stop_event)
        self._context = context
        self._exit_stack.callback(context.close)
        listener = http_server.open_listener(settings.console.host, settings.console.port, settings.access.keys)
        app = create_app(context)
        server = http_server.serve_in_thread(app, listener, MAX_UPLOAD_BYTES, settings.console.origins)
        self._exit_stack.enter_context(server)
        self._unannounced_listener = listener
        return context

    def show_url(self) -> None:
        """Print the console's URL, and open it if requested. Only the first call after `start_server` does so."""
        listener = self._unannounced_listener
        self._unannounced_listener = None
        if not listener:
            return
        message = f"The console is at {listener.url}"
        if listener.token:
            message += "/?token=, followed by the text of the file `token` in access.keys"
        self._print_status(message)
        if self._should_open_browser and not listener.token:
            # With some browsers, `webbrowser.open` blocks until the browser is closed.
            threading.Thread(target=webbrowser.open, args=(listener.url,), daemon=True).start()

    def on_session_starting(self, directory: Path, info: SessionInfo) -> None:
        """Start the server, and a thread that passes the events of the session `info` to its state."""
        context = self.start_server(info.settings)
        context.session_directory = directory
        context.state.session_info = info
        subscription = subscribe(
            *_TOPICS, address=info.settings.bus.address, keys=info.settings.access.keys, session=info.id
        )

        def receive_events() -> None:
            with subscription:
                while True:
                    event = subscription.receive(_RECEIVE_TIMEOUT_S)
                    if event is None:  # stop only after the queued events have been handled
                        if subscription.finished or self._shutdown_event.is_set():
                            return
                    elif event.session == info.id:
                        context.state.handle_event(event)

        thread = threading.Thread(target=receive_events, name="console")
        thread.start()
        self._exit_stack.callback(thread.join)
        self._exit_stack.callback(self._shutdown_event.set)

    def on_event(self, event: Event) -> None:
        """Show the URL at the first event, so that a session that cannot start prints only its error."""
        self.show_url()

    def request_action(self, message: str) -> None:
        """Show `message` as an alarm on the page."""
        if self._context:
            self._context.state.add_alarm(message)

    def on_session_saved(self, directory: Path) -> None:
        """Serve the session's report from `directory`, which may differ from the planned one."""
        if self._context:
            self._context.session_directory = directory

    def on_health(self, health_by_worker: dict[str, WorkerHealth]) -> None:
        """Show `health_by_worker` in the page's list of processes."""
        if self._context:
            self._context.state.processes = health_by_worker

    def wait_until_page_closed(self) -> None:
        """After the session, keep serving until the page is closed or the stop event is set again.

        This returns at once if no page is open. Unless the page's Stop button ended the session, it also returns at
        once if a signal such as Ctrl-C ended it, or if stderr is not a terminal, since a script may be waiting.
        """
        if not self._context or not self._is_page_open():
            return
        if not self._context.was_stopped_from_page:
            is_interactive = sys.stderr.isatty()
            if not is_interactive or self._stop_event.is_set():
                return
        self._stop_event.clear()
        self._print_status("The console stays until its page is closed, or Ctrl-C.")
        while self._is_page_open():
            if self._stop_event.wait(_PAGE_CHECK_INTERVAL_S):
                return

    def _is_page_open(self) -> bool:
        if self._context is None:
            return False
        return time.monotonic() - self._context.last_poll_time < _PAGE_POLL_TIMEOUT_S

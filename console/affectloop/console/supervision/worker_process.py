"""The supervisor's handle of one worker process: start it, read its messages, and stop or kill it."""

import contextlib
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from affectloop.console.output_streams import print_error
from affectloop.console.supervision.channel import (
    BusBound,
    StopRequest,
    WorkerFailure,
    WorkerJob,
    WorkerMessage,
    receive_message,
    send_message,
)
from affectloop.console.supervision.worker_main import FAILURE_EXIT_STATUS
from affectloop.core.errors import AffectloopError

STOP_TIMEOUT_S = 20.0

logger = logging.getLogger(__name__)


class WorkerProcess:
    """Start a worker process that is detached from the terminal.

    The process shuts down cleanly on request, or when the supervisor dies.

    Parameters
    ----------
    job
        The job to run.
    handle_message
        Is called from a reader thread with each message other than `BusBound` and `WorkerFailure`.

    Attributes
    ----------
    name
        "acquisition", "decoder" or "retrieval".
    job
        The job of the first start.
    restart_count
        The number of restarts so far.
    start_time
        The `time.monotonic()` of the latest start.
    """

    def __init__(self, job: WorkerJob, handle_message: Callable[[WorkerMessage], None] = lambda message: None) -> None:
        self.name = str(job.__struct_config__.tag)
        self.restart_count = 0
        self.job = job
        self._handle_message = handle_message
        self._start_process(job)

    @property
    def exit_status(self) -> int | None:
        """The exit status of the process, or None while it is running."""
        return self._process.poll()

    @property
    def has_reported_failure(self) -> bool:
        """Whether the process has exited after sending an error message, rather than by a crash."""
        return self.exit_status == FAILURE_EXIT_STATUS

    @property
    def uptime_s(self) -> float:
        """The seconds since the latest start, also if the process has exited."""
        return time.monotonic() - self.start_time

    def wait_for_bus_address(self) -> str:
        """Wait until an acquisition process has bound the bus, and return the address.

        Raises
        ------
        AffectloopError
            If the process exits first.
        """
        self._bound_or_exited_event.wait()
        if self._bus_address is None:
            raise self.get_exit_error()
        return self._bus_address

    def get_exit_error(self) -> AffectloopError:
        """Wait until all messages of the process have been handled, and return an error that says why it exited."""
        self._reader_thread.join()
        if self._failure_message:
            return AffectloopError(self._failure_message)
        exit_status = self._process.wait()
        return AffectloopError(f"The {self.name} process died (status {exit_status}).")

    def restart_process(self, job: WorkerJob) -> None:
        """Stop the process if it is still running, and start a new one with `job`."""
        self.close()
        self.restart_count += 1
        self._start_process(job)

    def kill_process(self) -> None:
        """Kill an unresponsive process, without waiting for its exit."""
        if self.exit_status is None:
            logger.warning("Killing the %s process, which does not respond.", self.name)
        self._process.kill()

    def request_stop(self) -> None:
        """Ask the process to shut down, without waiting for its exit. Further calls do nothing."""
        pipe = self._process.stdin
        assert pipe
        if not pipe.closed:
            with contextlib.suppress(OSError), pipe:
                send_message(pipe, StopRequest())

    def close(self) -> None:
        """Stop the process, and wait for its exit and its last message. Kill it after `STOP_TIMEOUT_S`."""
        self.request_stop()
        try:
            self._process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.kill_process()
            self._process.wait()
        self._reader_thread.join()

    def _start_process(self, job: WorkerJob) -> None:
        self.start_time = time.monotonic()
        self._bus_address: str | None = None
        self._failure_message: str | None = None
        self._bound_or_exited_event = threading.Event()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "affectloop.console.supervision.worker_main", self.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if sys.platform == "win32" else None,  # its console has no window
            # The matrices are small, and BLAS threads that spin would take a core from the signal.
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "PYTHONIOENCODING": "utf-8"},
            start_new_session=True,
            # Ctrl-Break and closing the window end every process of a console, whatever its process group.
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        logger.info("Started the %s process, with id %d.", self.name, self._process.pid)
        self._reader_thread = threading.Thread(target=self._read_messages, name=f"{self.name} output", daemon=True)
        self._reader_thread.start()
        assert self._process.stdin
        with contextlib.suppress(OSError):  # a broken pipe, or EINVAL on Windows; `get_exit_error` gives the cause
            send_message(self._process.stdin, job)

    def _read_messages(self) -> None:
        """Handle the messages of the process until its output ends. Runs in the reader thread."""
        assert self._process.stdout
        stderr_thread = threading.Thread(target=self._forward_stderr, name=f"{self.name} errors", daemon=True)
        stderr_thread.start()
        try:
            with self._process.stdout as pipe:
                for message in iter(lambda: receive_message(pipe, WorkerMessage), None):
                    if isinstance(message, BusBound):
                        self._bus_address = message.address
                        self._bound_or_exited_event.set()
                    elif isinstance(message, WorkerFailure):
                        self._failure_message = message.message
                    else:
                        self._handle_message(message)
        finally:
            self._bound_or_exited_event.set()
        stderr_thread.join()

    def _forward_stderr(self) -> None:
        """Copy the worker's standard error, if that is a pipe, to the supervisor's."""
        if self._process.stderr:
            with self._process.stderr as pipe:
                for line in pipe:
                    print_error(line.decode(errors="replace").rstrip())

"""Run the real `affectloop` commands in subprocesses that end with their test, and wait for conditions."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time

import psutil

from tests.support import windows_api

_XDIST_WORKER_INDEX = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
# The first port of each pair that a bus needs. They are below the ephemeral range, and differ between xdist workers.
PORTS = iter(range(10000 + 500 * _XDIST_WORKER_INDEX, 30000, 2))


def wait_until(condition, timeout_s=60):
    """Poll `condition` until its result is true, and return that result."""
    deadline = time.monotonic() + timeout_s
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_s} s"
        time.sleep(0.02)


@contextlib.contextmanager
def run_periodically(action, interval_s):
    """Call `action` from a thread every `interval_s`, until the block ends."""
    stop_event = threading.Event()

    def run_loop():
        while not stop_event.wait(interval_s):
            action()

    thread = threading.Thread(target=run_loop)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


class CommandProcess(subprocess.Popen):
    """A process as a shell starts it: in a process group of its own, and on Windows in a console of its own."""

    def __init__(self, command, **options):
        isolation = {"creationflags": subprocess.CREATE_NO_WINDOW} if sys.platform == "win32" else {"process_group": 0}
        super().__init__(command, **isolation | options)

    def send_ctrl_c(self):
        """Press Ctrl-C, which signals every process of the group or of the console."""
        if sys.platform == "win32":
            subprocess.run([sys.executable, "-P", windows_api.__file__, str(self.pid)], check=True, timeout=60)
        else:
            os.killpg(self.pid, signal.SIGINT)

    def terminate(self):
        """Request an orderly stop. On Windows, `Popen.terminate` would kill the process."""
        if sys.platform != "win32":
            super().terminate()
        elif self.poll() is None:
            self.send_ctrl_c()


class CommandRunner:
    """Start `affectloop` commands in `directory`. `close` kills those that are still running."""

    def __init__(self, directory):
        self.directory = directory
        self.processes = []

    def start(self, *arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
        command = [sys.executable, "-m", "affectloop.console", *map(str, arguments)]
        process = CommandProcess(command, cwd=self.directory, **pipes, **options)
        self.processes.append(process)
        return process

    def run(self, *arguments):
        """Run a command that must succeed, and return its standard output."""
        return wait_for_output(self.start(*arguments))

    def run_expecting_error(self, *arguments, **options):
        """Run a command that must fail with a one-line error, and return that line."""
        process = self.start(*arguments, **options)
        _, message = process.communicate(timeout=120)
        assert process.returncode == 1
        assert message.count("\n") == 1, message
        return message

    def close(self):
        for process in self.processes:
            process.kill()
            process.communicate(timeout=30)


def wait_for_output(process, timeout_s=180):
    """Wait for `process` to exit successfully, and return its standard output.

    After a `readline`, the result lacks any further lines that the call had buffered.
    """
    stdout, stderr = process.communicate(timeout=timeout_s)
    assert process.returncode == 0, stderr
    assert "Traceback" not in stderr, stderr
    return stdout


def has_exited(process):
    """Return whether a `psutil.Process` has exited. A zombie counts, because orphans may never be reaped."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def list_process_tree(process):
    """Return the Python processes of a command as `psutil.Process`, parents first.

    On Windows, the python.exe of a virtual environment is a launcher whose child is the interpreter.
    """
    root = psutil.Process(process.pid)
    descendants = root.children(recursive=True)
    return [root, *(node for node in descendants if "affectloop.console" in " ".join(_read_arguments(node)))]


def _read_arguments(process):
    """Return the command line of a `psutil.Process`, or nothing if it is starting or has exited."""
    try:
        return process.cmdline()
    except psutil.Error, OSError:
        return []


def find_worker_process(process, worker_name):
    """Return the interpreter process of `worker_name`. Wait for it, since the supervisor may be restarting it."""
    process_count = 2 if sys.platform == "win32" and sys.prefix != sys.base_prefix else 1

    def find_interpreter():
        with contextlib.suppress(psutil.NoSuchProcess):
            matches = [node for node in list_process_tree(process) if _read_arguments(node)[-1:] == [worker_name]]
            return matches[process_count - 1 :]

    return wait_until(find_interpreter)[0]

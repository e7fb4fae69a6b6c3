"""Helpers for timing, for running affectloop's commands, and for printing Markdown tables."""

import contextlib
import os
import subprocess
import sys
import time

import numpy as np

from affectloop.core.bus.server import bind_bus_with_fallback

CLI_COMMAND = [sys.executable, "-m", "affectloop.console"]
TARGET_MET = "Met"
TARGET_MISSED = "**Missed**"
_SINGLE_RUN_THRESHOLD_S = 10


def time_call(function, *arguments, **options):
    """Call `function`, and return its duration in seconds and its result."""
    start_time = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start_time, result


def measure_median_s(function, time_budget_s=1.5, max_run_count=9):
    """Return the median duration of the calls of `function` that start within `time_budget_s`.

    A warm-up call comes first, because on a virtual machine the first use of memory can take forty times as long as the
    next. If the warm-up takes over 10 s, its duration is returned instead.
    """
    warm_up_s = time_call(function)[0]
    if warm_up_s > _SINGLE_RUN_THRESHOLD_S:
        return warm_up_s
    durations_s = []
    while sum(durations_s) < time_budget_s and len(durations_s) < max_run_count:
        durations_s.append(time_call(function)[0])
    return float(np.median(durations_s))


def run_command(*arguments, **options):
    """Run an affectloop command that must succeed, and return its standard output as bytes."""
    return subprocess.run([*CLI_COMMAND, *map(str, arguments)], check=True, capture_output=True, **options).stdout


@contextlib.contextmanager
def start_command(*arguments, environment=(), **options):
    """Run an affectloop command during a `with` block. Its standard error is merged into `stdout`."""
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment_variables = {**os.environ, **dict(environment)}
    with subprocess.Popen(
        [*CLI_COMMAND, *map(str, arguments)], env=environment_variables, **pipe_options, **options
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.communicate()


def wait_for_line(process, expected_text):
    """Read the output of `process` until a line contains `expected_text`, and return that line."""
    return next(line for line in process.stdout if expected_text in line)


def find_free_address():
    """Return a bus address whose two ports are free."""
    with contextlib.closing(bind_bus_with_fallback("tcp://127.0.0.1:25640")) as bus:
        return bus.address


def format_duration(seconds):
    if seconds >= 1:
        return f"{seconds:.1f} s"
    decimal_count = 1 if seconds < 0.01 else 0
    return f"{1000 * seconds:.{decimal_count}f} ms"


def print_header(*column_names):
    print()
    print_row(*column_names)
    print("|---" * len(column_names) + "|")


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_targets(*rows):
    """Print a table of targets. Each row is the target's description, the measurement, and whether it is met."""
    print_header("Target", "Measured", "")
    for target, measured, is_met in rows:
        print_row(target, measured, TARGET_MET if is_met else TARGET_MISSED)

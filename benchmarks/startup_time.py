"""The start-up time of the commands and of the client."""

import contextlib
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

from affectloop.core.bus.journal import Journal
from affectloop.core.bus.server import bind_bus_with_fallback
from affectloop.core.events import Session
from benchmarks.harness import (
    find_free_address,
    format_duration,
    measure_median_s,
    print_header,
    print_row,
    print_targets,
    run_command,
    start_command,
    time_call,
    wait_for_line,
)


def time_python_code(code):
    return measure_median_s(lambda: subprocess.run([sys.executable, "-c", code], check=True))


def time_listen_command():
    """Return the time for `listen` to join a session that has ended, print its events and exit."""
    with contextlib.closing(bind_bus_with_fallback("tcp://127.0.0.1:25640")) as bus:
        bus.open(Journal(lambda line: None), "session", True, lambda *_: None)
        bus.publish_event(Session(state="ended"))
        return measure_median_s(lambda: run_command("listen", "--topic", "session", "--address", bus.address), 3)


def time_until_output(expected_text, *arguments, **options):
    with start_command(*arguments, **options) as process:
        return time_call(wait_for_line, process, expected_text)[0]


def time_first_valence(directory):
    """Return the demo's time to its first outcome, with a cold cache and then with a warm one.

    The cold cache has only the downloaded models, so the demo draws and indexes its images, and compiles its kernels.
    """
    cache_directory = directory / "cache" / "affectloop"
    cache_directory.mkdir(parents=True)
    run_command("demo", "--headless", "--trials", 1, "--speed", "max", cwd=directory)  # downloads the models
    for path in user_cache_path("affectloop").iterdir():
        if path.is_file():
            (cache_directory / path.name).symlink_to(path)
    environment = {"XDG_CACHE_HOME": str(cache_directory.parent), "NUMBA_CACHE_DIR": str(directory / "numba")}
    cold_s = time_until_output('"valence"', "demo", "--headless", cwd=directory, environment=environment)
    warm_s = time_until_output('"valence"', "demo", "--headless", cwd=directory, environment=environment)
    return cold_s, warm_s


def time_writing_command(command_name, path_option, directory):
    """Return the median time of a command that refuses to overwrite its output, with a new path for each run."""
    output_paths = (directory / f"{command_name}-{index}" for index in itertools.count())
    return measure_median_s(lambda: run_command(command_name, path_option, next(output_paths)))


def print_duration(label, duration_s):
    print_row(label, format_duration(duration_s))


def print_session_command_times(directory):
    (directory / "lab.toml").write_text(f'source.stream = "{directory.name}"\nbus.address = "{find_free_address()}"\n')
    print_duration("`console` serving", time_until_output("The console is at", "console", cwd=directory))
    with start_command("simulate", cwd=directory):
        check_s, _ = time_call(run_command, "check", cwd=directory)
        print_duration("`check` done, with 12 s of listening", check_s)
        print_duration("`run` recording", time_until_output("Warming up", "run", "--participant", "B", cwd=directory))


def main():
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        print_header("From the command to", "Time")
        print_duration("Python doing nothing", time_python_code(""))
        mne_lsl_s = time_python_code("from mne_lsl.stream import StreamLSL")
        print_duration("mne-lsl's stream imported, for comparison", mne_lsl_s)
        print_duration("`subscribe` imported", time_python_code("from affectloop.core import subscribe"))
        help_s = measure_median_s(lambda: run_command("--help"), time_budget_s=3)
        print_duration("`--help` printed", help_s)
        listen_s = time_listen_command()
        print_duration("`listen` connected, and its events printed", listen_s)
        print_duration("`init` done", time_writing_command("init", "--config", directory))
        print_duration("`keys` done", time_writing_command("keys", "--out", directory))
        cold_demo_s, warm_demo_s = time_first_valence(directory)
        print_duration("`demo`'s first valence event, the first time", cold_demo_s)
        print_duration("The same, later", warm_demo_s)
        print_session_command_times(directory)
    print_targets(
        ("`--help` within 0.3 s", format_duration(help_s), help_s <= 0.3),
        ("`listen` within 0.3 s", format_duration(listen_s), listen_s <= 0.3),
        ("The demo's first valence event within 30 s, the first time", format_duration(cold_demo_s), cold_demo_s <= 30),
    )


if __name__ == "__main__":
    main()

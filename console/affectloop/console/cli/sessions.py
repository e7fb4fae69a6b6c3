"""The commands that set up, run, replay and follow sessions.

The docstring of each command is its `--help` text.
"""

import contextlib
import math
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from affectloop.console.cli.options import (
    DEFAULT_CONFIG_PATH,
    ConfigOption,
    EffectOption,
    JsonOption,
    NegativeLabelsOption,
    PositiveLabelsOption,
    SeedOption,
    SessionDirectoryOption,
    SpeedOption,
    TrialCountOption,
    handle_stop_signals,
    resolve_config_path,
)
from affectloop.console.output_streams import print_json, print_text, tolerate_closed_output
from affectloop.core.errors import SettingsError

if TYPE_CHECKING:
    from affectloop.console.observer import SessionObserver

_STOP_POLL_INTERVAL_S = 0.2

app = typer.Typer()


@contextlib.contextmanager
def _open_session_observers(
    serve_dashboard: bool = True, open_browser: bool = False, use_json: bool = False
) -> Iterator[tuple[SessionObserver, threading.Event]]:
    """Open the displays of a session: the terminal and, optionally, the web dashboard.

    Parameters
    ----------
    serve_dashboard
        Whether to serve the dashboard.
    open_browser
        Whether to open the dashboard in a browser. It is opened only if standard error is a terminal.
    use_json
        Whether the terminal prints outcomes as JSON lines.

    Yields
    ------
    observer
        Updates all the displays.
    stop_event
        Is set when the operator stops the session.
    """
    from affectloop.console.cli.terminal_observer import TerminalObserver
    from affectloop.console.observer import CompositeObserver

    terminal = TerminalObserver(use_json)
    with handle_stop_signals() as stop_event, tolerate_closed_output():
        if not serve_dashboard:
            with terminal:
                yield terminal, stop_event
            return
        from affectloop.console.web.dashboard_server import DashboardServer

        should_open_browser = open_browser and sys.stderr.isatty()
        with DashboardServer(stop_event, terminal.on_note, should_open_browser) as dashboard:
            with terminal:
                yield CompositeObserver(dashboard, terminal), stop_event
            dashboard.wait_until_page_closed()


@app.command("demo", epilog="Example: affectloop demo --trials 12 --speed max")
def run_demo_command(
    is_headless: Annotated[
        bool, typer.Option("--headless", help="Open no browser; print valence events as JSON.")
    ] = False,
    trial_count: TrialCountOption = 40,
    seed: SeedOption = 0,
    effect_size: EffectOption = 1.0,
    speed_text: SpeedOption = "10",
    policy: Annotated[
        Literal["steer", "similar", "explore", "sham", "off"] | None,
        typer.Option("--policy", help="Policy that chooses the images. Default: loop.policy if set, else steer."),
    ] = None,
    image_directory: Annotated[
        Path | None, typer.Option("--pictures", metavar="DIR", help="Image directory. Default: synthetic images.")
    ] = None,
    norms_path: Annotated[
        Path | None, typer.Option("--norms", metavar="FILE", help="Table of the images' valence and arousal.")
    ] = None,
    output_directory: SessionDirectoryOption = None,
    config_path: ConfigOption = None,
) -> None:
    """Run the whole loop on a simulated participant."""
    from affectloop.console.demo.session import DemoOptions, run_demo
    from affectloop.console.loaders.settings_loader import load_checked_settings
    from affectloop.core.clock import parse_speed

    settings = load_checked_settings(resolve_config_path(config_path))
    speed_factor = parse_speed(speed_text)
    demo_options = DemoOptions(trial_count, seed, effect_size, speed_factor, policy, image_directory, norms_path)
    with _open_session_observers(open_browser=not is_headless, use_json=is_headless) as (observer, stop_event):
        run_demo(settings, demo_options, output_directory, observer, stop_event)


@app.command("init", epilog="Example: affectloop init")
def run_init_command(
    config_path: Annotated[
        Path, typer.Option("--config", metavar="lab.toml", help="The file to write.")
    ] = DEFAULT_CONFIG_PATH,
) -> None:
    """Write a commented settings file."""
    from affectloop.core.config.settings import SETTINGS_TEMPLATE_PATH

    try:
        with config_path.open("xb") as file:
            file.write(SETTINGS_TEMPLATE_PATH.read_bytes())
    except OSError as error:
        raise SettingsError(
            f"Cannot write {config_path}: {error.strerror}. Name another file with --config."
        ) from error
    print_text(f"Wrote {config_path}. Edit it, then: affectloop run --participant P01 --config {config_path}")


@app.command("keys", epilog="Example: affectloop keys --out keys")
def run_keys_command(
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="New directory for the keys.")] = Path(
        "keys"
    ),
    config_path: ConfigOption = None,
) -> None:
    """Generate the keys for access from other machines."""
    from affectloop.console.loaders.settings_loader import load_checked_settings
    from affectloop.core.bus.authentication import SERVER_SECRET_FILE, generate_keys

    load_checked_settings(config_path)  # no setting applies here, but an invalid file is still an error
    generate_keys(output_directory)
    print_text(
        f"Wrote {output_directory}. Set access.keys in lab.toml to it, and give other machines all of it but "
        f"{SERVER_SECRET_FILE}."
    )


@app.command("check", epilog="Example: affectloop check --config lab.toml")
def run_check_command(use_json: JsonOption = False, config_path: ConfigOption = None) -> None:
    """Check the setup for a live session, with a remedy for each failure."""
    from affectloop.console.loaders.settings_loader import load_checked_settings
    from affectloop.console.workflows.preflight_check import format_verdict, run_preflight_checks

    settings = load_checked_settings(resolve_config_path(config_path))
    verdict = run_preflight_checks(settings)
    if use_json:
        print_json(verdict)
    else:
        print_text(format_verdict(verdict))
    if not verdict.go:
        failed_names = [finding.name for finding in verdict.findings if finding.state == "fail"]
        sys.exit(f"No-go: {', '.join(failed_names)}.")


@app.command("run", epilog="Example: affectloop run --participant P01 --config lab.toml")
def run_session_command(
    participant: Annotated[
        str | None, typer.Option("--participant", metavar="ID", help="The participant's pseudonym, never a name.")
    ] = None,
    resume_directory: Annotated[
        Path | None,
        typer.Option("--resume", metavar="SESSION", help="Resume a crashed or ended session with its stored settings."),
    ] = None,
    output_directory: SessionDirectoryOption = None,
    config_path: ConfigOption = None,
) -> None:
    """Record and decode a live session, until Ctrl-C."""
    from affectloop.console.loaders.settings_loader import load_checked_settings
    from affectloop.console.workflows import live_session

    is_new_session = participant is not None and resume_directory is None
    is_resume = resume_directory is not None and participant is None and output_directory is None
    if not (is_new_session or is_resume):
        raise SettingsError(
            "Give --participant ID to start a new session, or --resume SESSION without --participant and --out to "
            "resume one."
        )
    settings = load_checked_settings(resolve_config_path(config_path))
    with _open_session_observers() as (observer, stop_event):
        if resume_directory:
            live_session.resume_live_session(resume_directory, observer, stop_event)
        else:
            live_session.run_live_session(settings, participant or "", output_directory, observer, stop_event)


@app.command("recover", epilog="Example: affectloop recover sessions/P01-20270102-101500-4f09c1")
def run_recover_command(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The session's directory, or its rescue directory.")],
    output_directory: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="New directory. Default: the session's own.")
    ] = None,
) -> None:
    """Move a session that was saved elsewhere back to its directory."""
    from affectloop.console.workflows.session_recovery import recover_session

    complete_directory = recover_session(directory, output_directory)
    print_text(f"The complete session is in {complete_directory}")


@app.command("unblind", epilog="Example: affectloop unblind sessions/P01-20270102-101500-4f09c1")
def run_unblind_command(
    session_directory: Annotated[Path, typer.Argument(metavar="SESSION", help="A session's directory.")],
) -> None:
    """Reveal the policy of a blinded session that stopped early."""
    from affectloop.console.workflows.unblinding import unblind_session

    policy = unblind_session(session_directory)
    print_text(f"The policy is {policy}. The session's reports and replays name it from now on.")


@app.command("console", epilog="Example: affectloop console")
def run_console_command(config_path: ConfigOption = None) -> None:
    """Browse stored sessions and the image library, until Ctrl-C."""
    from affectloop.console.loaders.settings_loader import load_checked_settings
    from affectloop.console.web.dashboard_server import DashboardServer

    settings = load_checked_settings(resolve_config_path(config_path))
    with handle_stop_signals() as stop_event, DashboardServer(stop_event, print_text, sys.stdout.isatty()) as dashboard:
        dashboard.start_server(settings)
        dashboard.show_url()
        while not stop_event.wait(_STOP_POLL_INTERVAL_S):
            pass


@app.command("present", epilog="Example: affectloop present --pictures oasis/images --norms oasis/OASIS.csv")
def run_present_command(
    paradigm: Annotated[
        str | None, typer.Option("--paradigm", metavar="iaps|emod|FILE", help="Default: stimulus.paradigm.")
    ] = None,
    image_directory: Annotated[str | None, typer.Option("--pictures", metavar="DIR", help="Image directory.")] = None,
    norms_path: Annotated[
        str | None, typer.Option("--norms", metavar="FILE", help="Table of the images' valence and arousal.")
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(
            "--seed",
            min=0,
            max=2**53,
            help="Random seed of the trial order. Default: derived from the participant's id.",
        ),
    ] = None,
    start_trial: Annotated[
        int | None, typer.Option("--start-at", metavar="N", help="Resume with this trial, in the same order.")
    ] = None,
    config_path: ConfigOption = None,
) -> None:
    """Show the images to the participant of the running session."""
    from affectloop.console.loaders.settings_loader import load_checked_settings
    from affectloop.stimulus import run_presenter

    option_values = {"paradigm": paradigm, "pictures": image_directory, "norms": norms_path}
    overrides = {key: value for key, value in option_values.items() if value}
    settings = load_checked_settings(resolve_config_path(config_path))
    settings = settings.apply_overrides({"stimulus": overrides})
    with handle_stop_signals() as stop_event, tolerate_closed_output():
        run_presenter(settings, seed, start_trial, print_text, stop_event)


@app.command("simulate", epilog="Example: affectloop simulate --out simulated.snirf --effect 2")
def run_simulate_command(
    output_path: Annotated[
        Path | None, typer.Option("--out", metavar="FILE.snirf", help="Write a recording instead of streaming.")
    ] = None,
    trial_count: TrialCountOption = 40,
    seed: SeedOption = 0,
    effect_size: EffectOption = 1.0,
    speed_text: Annotated[
        str, typer.Option("--speed", metavar="X", help="How many times faster than real time to stream.")
    ] = "1",
    stream_markers: Annotated[
        bool,
        typer.Option(
            "--markers/--no-markers", help="Also stream trial markers. Use --no-markers together with `present`."
        ),
    ] = True,
    config_path: ConfigOption = None,
) -> None:
    """Simulate OxySoft's LSL stream, or write a simulated recording."""
    from affectloop.console.loaders.settings_loader import load_checked_settings
    from affectloop.console.workflows import simulate_device
    from affectloop.core.clock import parse_speed

    settings = load_checked_settings(resolve_config_path(config_path))
    speed_factor = parse_speed(speed_text)
    if output_path:
        simulate_device.write_simulated_recording(output_path, trial_count, seed, effect_size)
        print_text(f"Wrote {trial_count} simulated trials to {output_path}")
        return
    if speed_factor == math.inf:
        raise SettingsError(
            "--speed max is not available for a simulated device, which does not wait for its consumers. Give a "
            "number, or use `affectloop demo --speed max`."
        )
    with handle_stop_signals() as stop_event:
        simulate_device.stream_simulated_device(
            settings, trial_count, seed, effect_size, speed_factor, stream_markers, print_text, stop_event
        )


@app.command("replay", epilog="Example: affectloop replay tapping.snirf --positive task --negative rest --out tapping")
def run_replay_command(
    source_path: Annotated[
        Path, typer.Argument(metavar="FILE_OR_SESSION", help="A recording (see docs/inputs.md) or a session.")
    ],
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="Directory of the new session.")],
    positive_labels: PositiveLabelsOption = None,
    negative_labels: NegativeLabelsOption = None,
    speed_text: SpeedOption = "max",
    use_lsl: Annotated[bool, typer.Option("--lsl", help="Send the recording over LSL, as a device would.")] = False,
    config_path: ConfigOption = None,
) -> None:
    """Run a recording through the live pipeline."""
    from affectloop.console.replay import replay
    from affectloop.core.clock import parse_speed

    speed_factor = parse_speed(speed_text)
    serve_dashboard = speed_factor < math.inf  # at full speed the replay ends before a browser has loaded the page
    with _open_session_observers(serve_dashboard) as (observer, stop_event):
        replay(
            source_path,
            output_directory,
            config_path,
            positive_labels or (),
            negative_labels or (),
            speed_factor,
            use_lsl,
            observer,
            stop_event,
        )


@app.command("listen", epilog="Example: affectloop listen --topic valence --topic alarm")
def run_listen_command(
    topics: Annotated[
        list[str] | None, typer.Option("--topic", help="Event topic; repeatable. Default: valence.")
    ] = None,
    address: Annotated[str | None, typer.Option("--address", help="Address of the bus. Default: bus.address.")] = None,
    after_seq: Annotated[
        int, typer.Option("--after", metavar="SEQ", help="Skip the events up to this sequence number.")
    ] = 0,
    follow: Annotated[bool, typer.Option("--follow", help="Continue with the next session.")] = False,
    config_path: ConfigOption = None,
) -> None:
    """Print a session's events as JSON lines, until it ends."""
    from affectloop.console.loaders.settings_loader import load_checked_settings
    from affectloop.core import subscribe

    settings = load_checked_settings(resolve_config_path(config_path))
    address = address or settings.bus.address
    topics = topics or ["valence"]
    events = subscribe(*topics, address=address, after=after_seq, follow=follow, keys=settings.access.keys)
    with contextlib.suppress(KeyboardInterrupt), events:
        for event in events:
            print_json(event)

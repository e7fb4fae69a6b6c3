"""`affectloop present`: join the running session, and present a paradigm on the participant's screen.

This module selects the trial order, opens the log, the screen and the eye tracker, and passes them to `TrialRunner`.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from affectloop.core.config.lsl_config import configure_lsl
from affectloop.core.config.settings import DisplaySettings, Settings
from affectloop.core.errors import SettingsError
from affectloop.core.events import Loop, Order, Session, Viewing
from affectloop.core.images.image_set import ImageSet, open_image
from affectloop.core.logging_setup import log_to_session
from affectloop.core.markers import Marker, PresenterReport
from affectloop.core.storage.locations import find_session_directory
from affectloop.stimulus.connection.operator_messages import OperatorMessages
from affectloop.stimulus.connection.session_client import LiveSessionClient
from affectloop.stimulus.display.controlled_screen import ControlledScreen
from affectloop.stimulus.environment_checks import check_presenter_environment, load_configured_image_set, open_screen
from affectloop.stimulus.interfaces import EyeTracker, OperatorReporter, Scene
from affectloop.stimulus.paradigm import Paradigm, load_paradigm
from affectloop.stimulus.presentation_log import PresentationLog
from affectloop.stimulus.trackers.gaze_monitor import GazeMonitor
from affectloop.stimulus.trackers.lsl import LslTracker
from affectloop.stimulus.trackers.mouse import MouseTracker
from affectloop.stimulus.trackers.recorded import LocalTracker, RecordedTracker
from affectloop.stimulus.trial_order import derive_participant_seed, generate_trial_order
from affectloop.stimulus.trial_runner import TrialRunner

if TYPE_CHECKING:
    from affectloop.stimulus.display.psychopy_screen import PsychoPyScreen


def run_presenter(
    settings: Settings,
    seed: int | None = None,
    start_at: int | None = None,
    print_line: Callable[[str], None] = print,
    stop_event: threading.Event | None = None,
) -> None:
    """Check the environment, join the session, and present the paradigm's remaining trials.

    Parameters
    ----------
    settings
        The lab's settings, which must agree with the session's on whether the loop is closed.
    seed
        The seed of the trial order. By default it is derived from the participant's id.
    start_at
        The number of the first trial to present. By default, an unfinished order resumes with its next trial.
    print_line
        Receives the messages for the operator.
    stop_event
        Setting it has the effect of the quit key.
    """
    stop_event = stop_event or threading.Event()
    check_presenter_environment(settings)
    paradigm = load_paradigm(settings.stimulus.paradigm)
    image_set = load_configured_image_set(settings)
    for problem in image_set.list_problems():
        print_line(problem)
    if settings.loop.policy == "off":
        # Raises if the set has too few images, before any time is spent waiting for a session.
        generate_trial_order(image_set.images, paradigm, seed=0)
    configure_lsl(settings.lsl)
    with contextlib.ExitStack() as cleanup:
        session_client = cleanup.enter_context(contextlib.closing(LiveSessionClient(settings, stop_event, print_line)))
        session = session_client.session
        order = _select_trial_order(settings, paradigm, image_set, session_client, seed, start_at)
        log = cleanup.enter_context(_open_logs(settings, paradigm, session, print_line))
        print_line(f"Trials {order.start_at} to {order.last_trial}, seed {order.seed}. The log is in {log.directory}")
        print_line("Keys: B blanks the picture, P pauses, S skips, C calibrates, Esc quits.")
        session_client.on_marker = functools.partial(_log_marker, log, print_line)
        session_client.schedule_order_report(replace(order, notes=list(image_set.notes)))

        on_scene_change = functools.partial(_log_scene_change, log)
        screen = cleanup.enter_context(contextlib.closing(open_screen(settings, on_scene_change, session.simulated)))
        _report_screen_timing(screen, log, print_line)
        controlled_screen = ControlledScreen(screen, session_client.read_operator_keys, stop_event)

        operator_messages = OperatorMessages(print_line, log, session_client.publish_alarm)
        tracker = _open_tracker(
            settings, screen, session_client, log, controlled_screen.should_stop_calibration, operator_messages
        )
        gaze_monitor = None
        if tracker:
            cleanup.callback(tracker.close)
            screen_width_px, _ = screen.size_px
            px_per_degree = compute_px_per_degree(settings.display, screen_width_px)
            gaze_monitor = GazeMonitor(tracker, settings.tracker, screen.size_px, px_per_degree)

        images_by_name = {image.name: image for image in image_set.images}
        runner = TrialRunner(paradigm, order, images_by_name, controlled_screen, session_client, gaze_monitor)
        is_complete = runner.run()
    if is_complete or session_client.last_trial >= order.last_trial:
        print_line("Finished.")
    else:
        print_line("Quit. `affectloop present` resumes with the next trial while this session runs.")


def compute_px_per_degree(display: DisplaySettings, width_px: int) -> float:
    """Return the pixels per degree of visual angle at the centre of a `display` that is `width_px` wide."""
    cm_per_degree = 2 * display.distance_cm * math.tan(math.radians(0.5))
    return cm_per_degree * width_px / display.width_cm


@contextlib.contextmanager
def _open_logs(
    settings: Settings, paradigm: Paradigm, session: Session, print_line: Callable[[str], None]
) -> Iterator[PresentationLog]:
    """Yield a new presentation log, and direct this process's diagnostic log to the session's directory.

    If that directory is not on this machine, the diagnostic log goes to the presentation log's directory.
    """
    root_directory = Path(settings.session.folder)
    directory_name = f"{session.participant or 'anonymous'}-{session.session}-stimulus-{datetime.now():%H%M%S}"
    is_blinded = settings.loop.blind or (session.loop is not None and session.loop.policy is None)
    logged_settings = msgspec.structs.asdict(settings)
    if is_blinded:
        del logged_settings["loop"]
    log = PresentationLog(
        root_directory / directory_name,
        print_line,
        session=session.session,
        simulated=session.simulated,
        paradigm=paradigm,
        settings=logged_settings,
    )
    with contextlib.closing(log):
        session_directory = find_session_directory(root_directory, session.session)
        log_session_id = session.session if session_directory else None
        with log_to_session(session_directory or log.directory, log_session_id, "presenter", is_blinded):
            yield log


def _log_marker(log: PresentationLog, print_line: Callable[[str], None], marker: Marker, timestamp: float) -> None:
    """Write `marker` to `log`, and print a summary line if it reports the end of a trial."""
    log.write_entry(marker=marker, stamp=timestamp)
    if isinstance(marker, PresenterReport) and isinstance(marker.body, Viewing):
        viewing = marker.body
        print_line(f"trial {viewing.trial:<3} {viewing.ending:<8} {viewing.dropped_frames} dropped  {viewing.image}")


def _log_scene_change(log: PresentationLog, scene: Scene, flip_s: float) -> None:
    log.write_entry(scene=scene.kind, text=scene.text, flip_s=flip_s)


def _report_screen_timing(screen: PsychoPyScreen, log: PresentationLog, print_line: Callable[[str], None]) -> None:
    """Log the size and refresh interval of `screen`, and warn if its flips are not synchronised."""
    log.write_entry(size_px=screen.size_px, frame_s=screen.frame_interval_s, synchronised=screen.is_synchronised)
    if not screen.is_synchronised:
        print_line(
            "This display's flips do not wait for its refresh, so onsets are only good for rehearsal. Turn on V-sync."
        )


def _select_trial_order(
    settings: Settings,
    paradigm: Paradigm,
    image_set: ImageSet,
    session_client: LiveSessionClient,
    seed: int | None,
    start_at: int | None,
) -> Order:
    """Return the closed loop's order, or else the session's unfinished order, or else a new one.

    An unfinished order is resumed only if it has the same paradigm, and `seed` is None or the same.
    """
    paradigm_name = Path(settings.stimulus.paradigm).stem.lower()
    previous_order = session_client.order
    next_trial = session_client.last_trial + 1
    loop = session_client.session.loop
    if bool(loop) != (settings.loop.policy != "off"):
        raise SettingsError(
            f"This session's loop is {'closed' if loop else 'open'}, and loop.policy here says otherwise. Give "
            "`present` and `run` the same lab.toml."
        )
    if loop:
        order = _build_closed_loop_order(loop, previous_order, next_trial, paradigm_name, image_set)
    elif previous_order and _can_resume_order(previous_order, next_trial, paradigm_name, seed):
        order = _resume_order(previous_order, next_trial, image_set)
    else:
        order = _generate_new_order(paradigm, paradigm_name, image_set, session_client, seed)
    if start_at is None:
        return order
    if not max(next_trial, order.first_trial) <= start_at <= order.last_trial:
        raise SettingsError(
            f"--start-at must be from {next_trial} to {order.last_trial}, got {start_at}. Trials that this session "
            "has already run cannot be repeated."
        )
    return replace(order, start_at=start_at)


def _can_resume_order(order: Order, next_trial: int, paradigm_name: str, seed: int | None) -> bool:
    return order.paradigm == paradigm_name and seed in (None, order.seed) and next_trial <= order.last_trial


def _resume_order(order: Order, next_trial: int, image_set: ImageSet) -> Order:
    """Return `order` from `next_trial` on. Raise SettingsError if `image_set` lacks one of its remaining images."""
    start_at = max(order.start_at, next_trial)
    remaining_trials = order.slots[start_at - order.first_trial :]
    known_names = {image.name for image in image_set.images}
    known_names.update(image_set.excluded, image_set.broken)
    missing_names = [trial.image for trial in remaining_trials if trial.image not in known_names]
    if missing_names:
        raise SettingsError(
            f"This session has an unfinished order, and {len(missing_names)} of its images, such as "
            f"{missing_names[0]}, are not in this set. Give its directory with --pictures to resume it, or begin a "
            f"new order with a --seed other than {order.seed}."
        )
    return replace(order, start_at=start_at)


def _generate_new_order(
    paradigm: Paradigm, paradigm_name: str, image_set: ImageSet, session_client: LiveSessionClient, seed: int | None
) -> Order:
    """Return an order of images that the session has not shown, numbered from its next trial."""
    if seed is None:
        session = session_client.session
        seed = derive_participant_seed(session.participant or session.session)
    next_trial = session_client.last_trial + 1
    unused_images = [image for image in image_set.images if image.name not in session_client.used_images]
    planned_trials = generate_trial_order(unused_images, paradigm, seed)
    return Order(paradigm=paradigm_name, seed=seed, first_trial=next_trial, start_at=next_trial, slots=planned_trials)


def _build_closed_loop_order(
    loop: Loop, previous_order: Order | None, next_trial: int, paradigm_name: str, image_set: ImageSet
) -> Order:
    """Return the single order that the session planned for `loop`, after checking that its images can be decoded."""
    order = previous_order or Order(
        paradigm=paradigm_name, seed=0, first_trial=next_trial, start_at=next_trial, slots=loop.slots
    )
    if next_trial > order.last_trial:
        raise SettingsError("This closed loop has shown all its images. Start a new session for another.")
    paths_by_name = {image.name: image.path for image in image_set.images}
    for planned_trial in loop.slots:
        if planned_trial.image in paths_by_name:
            open_image(paths_by_name[planned_trial.image], min_decoded_size_px=64)
        elif planned_trial.image not in image_set.excluded:
            raise SettingsError(
                f"The session plans to show {planned_trial.image}, which is not among these images. Set "
                "stimulus.pictures to the directory that the library was indexed from."
            )
    return replace(order, start_at=max(order.start_at, next_trial))


def _open_tracker(
    settings: Settings,
    screen: PsychoPyScreen,
    session_client: LiveSessionClient,
    log: PresentationLog,
    should_stop: Callable[[], bool],
    reporter: OperatorReporter,
) -> EyeTracker | None:
    """Open the tracker that `tracker.kind` selects, or return None for "none".

    Acquisition records an LSL gaze stream directly. The other trackers are wrapped so that their samples are uploaded.
    """
    tracker: LocalTracker
    match settings.tracker.kind:
        case "none":
            return None
        case "lsl":
            return LslTracker(settings.tracker, screen.size_px, settings.source.wait_s)
        case "mouse":
            tracker = MouseTracker(screen.get_pointer_position, screen.frame_interval_s)
        case "eyelink":
            from affectloop.stimulus.display.calibration_screen import PsychoPyCalibrationScreen
            from affectloop.stimulus.trackers.eyelink import EyeLinkTracker  # imports pylink, which the lab installs

            log_directories = sorted(log.directory.parent.glob(f"*-{session_client.session.session}-stimulus-*"))
            calibration_screen = PsychoPyCalibrationScreen(screen)
            tracker = EyeLinkTracker(
                settings.tracker, calibration_screen, log.directory, log_directories, should_stop, reporter
            )
    return RecordedTracker(tracker, session_client, screen.size_px, log)

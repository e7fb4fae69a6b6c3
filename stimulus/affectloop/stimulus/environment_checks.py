"""Check and open the presenter's display, images and eye tracker, for both `affectloop present` and `check`."""

import contextlib
import importlib.util
import ipaddress
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from affectloop.core.config.settings import Settings, TrackerSettings
from affectloop.core.errors import SettingsError, StimulusError
from affectloop.core.images.image_set import ImageSet, read_image_set
from affectloop.stimulus.display import win32
from affectloop.stimulus.interfaces import Scene
from affectloop.stimulus.trackers.lsl import LslTracker

if TYPE_CHECKING:
    from affectloop.stimulus.display.psychopy_screen import PsychoPyScreen

_GAZE_CHECK_DURATION_S = 1.0


def check_presenter_environment(settings: Settings) -> None:
    """Raise StimulusError if PsychoPy, a display, or a prerequisite of the configured EyeLink is missing."""
    _check_display()
    check_eyelink(settings.tracker)


def check_eyelink(settings: TrackerSettings) -> None:
    """Raise StimulusError if `settings` select an EyeLink, and its address or pylink is unusable."""
    if settings.kind != "eyelink":
        return
    try:
        ipaddress.IPv4Address(settings.address)
    except ValueError as error:
        raise StimulusError(
            f'tracker.address is "{settings.address}", and pylink takes only an IPv4 address: four numbers with dots. '
            "Copy it from the EyeLink's host PC."
        ) from error
    remedy = "Install the EyeLink Developers Kit and its pylink, which SR Research license to their customers."
    try:
        pylink = importlib.import_module("pylink")
    except (ImportError, OSError) as error:
        raise StimulusError(f"An EyeLink needs pylink, which cannot be imported ({error}). {remedy}") from error
    if not hasattr(pylink, "EyeLink"):
        raise StimulusError(f"The installed pylink is another project of that name: uninstall it. {remedy}")


def _check_display() -> None:
    """Raise StimulusError if PsychoPy is not installed, or if Linux has no display."""
    if not importlib.util.find_spec("psychopy"):
        raise StimulusError(
            "The participant's screen needs PsychoPy and the stimulus extra. Run `python start.py install` in "
            "affectloop's directory, and use the affectloop command that it prints."
        )
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        raise StimulusError(
            "There is no display: DISPLAY is not set. Run this on the stimulus PC's desktop, or rehearse without a "
            "screen by installing xvfb and using `xvfb-run affectloop present`."
        )


def load_configured_image_set(settings: Settings) -> ImageSet:
    """Read the images, norms and exclusion list that `settings.stimulus` names.

    Raises
    ------
    SettingsError
        If `stimulus.pictures` is not set.
    """
    stimulus_settings = settings.stimulus
    if not stimulus_settings.pictures:
        raise SettingsError("No image directory is set. Give it with --pictures, or as stimulus.pictures in lab.toml.")
    norms_path = Path(stimulus_settings.norms) if stimulus_settings.norms else None
    exclusion_path = Path(stimulus_settings.exclude) if stimulus_settings.exclude else None
    # In a closed loop the session has the norms, and only a few of a large library's images will be shown.
    skip_validation = settings.loop.policy != "off"
    return read_image_set(
        Path(stimulus_settings.pictures),
        norms_path,
        stimulus_settings.norms_scale,
        exclusion_path,
        skip_validation,
        stimulus_settings.norms_columns,
    )


def open_screen(
    settings: Settings,
    on_scene_change: Callable[[Scene, float], None] = lambda scene, flip_s: None,
    is_simulated: bool = False,
) -> PsychoPyScreen:
    """Import PsychoPy, and open the participant's full-screen window as `settings.display` describes it.

    `on_scene_change` and `is_simulated` are as in `PsychoPyScreen`.

    Raises
    ------
    StimulusError
        If PsychoPy, a display or OpenGL is missing.
    """
    _check_display()
    if sys.platform == "win32":
        win32.enable_dpi_awareness()  # before the import, because importing pyglet creates a hidden window
    try:
        from affectloop.stimulus.display.psychopy_screen import PsychoPyScreen

        return PsychoPyScreen(settings.display, on_scene_change, is_simulated)
    except Exception as error:  # the type that pyglet raises depends on the platform and on what is missing
        raise StimulusError(
            f"PsychoPy cannot open a window ({error}). It needs a display with OpenGL; on Linux, install libgl1, "
            "libglu1-mesa and libgl1-mesa-dri."
        ) from error


def check_tracker(settings: Settings) -> str:
    """Check the configured eye tracker, and return a sentence about its state for the operator.

    An LSL gaze stream is read for one second. An EyeLink is not contacted, as that would open a file on its host PC.

    Raises
    ------
    StimulusError
        If an EyeLink's prerequisites are missing, or if the gaze stream is unusable or has no valid sample.
    """
    tracker_settings = settings.tracker
    check_eyelink(tracker_settings)
    if tracker_settings.kind == "mouse":
        return "The mouse pointer substitutes for gaze, which is suitable for rehearsal only."
    if tracker_settings.kind == "eyelink":
        return f"pylink is installed. `present` connects to {tracker_settings.address} and calibrates."
    tracker = LslTracker(tracker_settings, screen_size_px=(1, 1), timeout_s=settings.source.wait_s)
    with contextlib.closing(tracker):
        time.sleep(_GAZE_CHECK_DURATION_S)
        samples = tracker.read_samples()
    valid_sample_count = np.isfinite(samples).all(axis=1).sum()
    if not valid_sample_count:
        raise StimulusError(
            f"The gaze stream sent {len(samples)} samples in a second, none with a detected eye. Calibrate its tracker."
        )
    return f"The gaze stream has a detected eye in {valid_sample_count} of {len(samples)} samples in one second."

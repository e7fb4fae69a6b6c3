"""The participant's screen in PsychoPy: draws the trial logic's scenes, and timestamps each flip on LSL's clock."""

import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import pylsl
from PIL import Image
from psychopy import event, logging, monitors, visual
from pyglet import gl

from affectloop.core.config.settings import DisplaySettings
from affectloop.core.images.image_set import StimulusImage, open_image
from affectloop.stimulus.display import win32
from affectloop.stimulus.interfaces import ImagePlacement, Scene

_FALLBACK_REFRESH_RATE_HZ = 60.0
_PROBE_FLIP_COUNT = 30
_PROBE_PAUSE_S = 0.0015
_MAX_RELATIVE_JITTER = 0.05  # of the flip interval, on a synchronised display
_MIN_REFRESH_RATE_HZ = 45
_UNITS_PER_SCREEN_HEIGHT = 36  # the layout's unit of length
_CROSS_LINE_WIDTH_PX = 3
_IMAGE_SCENE = Scene("picture")


class _Quartiles(NamedTuple):
    """The quartiles of the intervals between flips."""

    lower_s: float
    median_s: float
    upper_s: float


class PsychoPyScreen:
    """Implement `StimulusScreen` with a full-screen window. Opening it measures the display's refresh interval.

    Parameters
    ----------
    settings
        The screen's number and geometry, its lag, and whether to draw a patch for a photodiode.
    on_scene_change
        Called with each new scene and the time of its first flip, as PsychoPy measured it, on LSL's clock.
    is_simulated
        Whether text and rating scenes show a notice that the signal is simulated.

    Attributes
    ----------
    window
        PsychoPy's window.
    size_px
        The window's width and height.
    is_synchronised
        Whether flips wait for the display's refresh. If not, as over remote desktop, a timer paces them at 60 Hz.
    frame_interval_s
        The measured refresh interval, or the timer's interval.
    """

    def __init__(
        self, settings: DisplaySettings, on_scene_change: Callable[[Scene, float], None], is_simulated: bool = False
    ) -> None:
        logging.console.setLevel(logging.ERROR)
        if sys.platform == "win32":
            win32.patch_font_rendering()
        self.window = visual.Window(
            fullscr=True,
            screen=settings.screen,
            units="pix",
            color="black",
            allowGUI=False,
            checkTiming=False,
            monitor=monitors.Monitor("affectloop", width=settings.width_cm, distance=settings.distance_cm),
        )
        self._mouse = event.Mouse(visible=False, win=self.window)
        self._pointer_position = (math.nan, math.nan)
        self.window.winHandle.push_handlers(on_mouse_motion=self._store_pointer, on_mouse_drag=self._store_pointer)
        self.window.mouseVisible = False
        width_px, height_px = self.window.size
        self.size_px = (int(width_px), int(height_px))
        self._unit_px = int(height_px) / _UNITS_PER_SCREEN_HEIGHT
        self._lag_s = settings.lag_ms / 1000
        self._on_scene_change = on_scene_change
        self._is_simulated = is_simulated
        self._flip_timestamp = 0.0
        self._scheduled_flip_time = 0.0
        self._current_scene: Scene | None = None
        self._photodiode_patch = self._create_photodiode_patch() if settings.photodiode else None
        self._stimuli_by_scene: dict[Scene, list[Any]] = {}
        for kind in ("cross", "dot"):
            self._warm_up_stimuli(self._get_stimuli(Scene(kind)))
        refresh_interval_s = self._measure_refresh_interval_s()
        self.is_synchronised = refresh_interval_s is not None
        self.frame_interval_s = refresh_interval_s or 1 / _FALLBACK_REFRESH_RATE_HZ

    def load_image(self, image: StimulusImage, max_size_px: tuple[int, int]) -> ImagePlacement:
        """Decode `image`, scale it to fit both `max_size_px` and the screen, and upload it for the "picture" scene.

        Raises
        ------
        ImageError
            If the file cannot be decoded.
        """
        original_image = open_image(image.path)
        box_width_px, box_height_px = map(min, max_size_px, self.size_px, strict=True)
        scale = min(box_width_px / original_image.width, box_height_px / original_image.height)
        displayed_size_px = (max(1, round(original_image.width * scale)), max(1, round(original_image.height * scale)))
        scaled_image = original_image.resize(displayed_size_px, Image.Resampling.BICUBIC)
        for previous_stimulus in self._stimuli_by_scene.get(_IMAGE_SCENE, []):
            previous_stimulus.clearTextures()
        stimuli = [visual.ImageStim(self.window, scaled_image, size=displayed_size_px, autoLog=False)]
        self._stimuli_by_scene[_IMAGE_SCENE] = stimuli
        self._warm_up_stimuli(stimuli)
        return ImagePlacement(original_image.size, displayed_size_px)

    def show_scene(self, scene: Scene) -> float:
        """Show one frame of `scene`, and return the LSL time of its flip plus `display.lag_ms`."""
        for stimulus in self._get_stimuli(scene):
            stimulus.draw()
        if self._photodiode_patch and scene.kind == "picture":
            self._photodiode_patch.draw()
        if not self.is_synchronised:
            self._wait_for_timer_tick()
        self.window.callOnFlip(self._record_flip_timestamp)
        flip_s = self.window.flip()
        if scene != self._current_scene:
            self._current_scene = scene
            self._on_scene_change(scene, flip_s + _measure_psychopy_clock_offset_s())
        return self._flip_timestamp + self._lag_s

    def read_keys(self) -> list[str]:
        """Return the keys pressed since the last call. Keypad keys have the names of the main keyboard's keys."""
        return [key.removeprefix("num_") for key in event.getKeys()]

    def request_focus(self) -> None:
        """Move the keyboard focus to this window."""
        if sys.platform == "win32":
            win32.unlock_foreground()
        self.window.winHandle.activate()

    def get_pointer_position(self) -> tuple[float, float]:
        """Return the pointer's x and y in pixels from the top left, or NaN until it has moved in the window."""
        return self._pointer_position

    def is_pointer_pressed(self) -> bool:
        """Return whether the left button is down."""
        left_button_state, *_ = self._mouse.getPressed()
        return bool(left_button_state)

    def create_target(self) -> list[Any]:
        """Return the circles of a fixation target at the centre, in drawing order."""
        return [
            visual.Circle(self.window, radius=0.45 * self._unit_px, fillColor="white"),
            visual.Circle(self.window, radius=0.12 * self._unit_px, fillColor="black"),
        ]

    def create_text(self, text: str, x: float = 0, y: float = 0, height: float = 1.1, colour: str = "white") -> Any:
        """Return a text stimulus.

        `x` and `y` count rightwards and upwards from the centre. They and `height` are in 36ths of the screen's height.
        """
        screen_width_px, _ = self.size_px
        return visual.TextStim(
            self.window,
            text,
            pos=(x * self._unit_px, y * self._unit_px),
            height=height * self._unit_px,
            color=colour,
            wrapWidth=0.8 * screen_width_px,
        )

    def close(self) -> None:
        """Close the window."""
        self.window.close()

    def _store_pointer(self, x: int, y: int, *unused_arguments: int) -> None:
        """Store the pointer's position, converted from pyglet's: that counts upwards, and on macOS not in pixels."""
        width_px, height_px = self.size_px
        scale = width_px / self.window.winHandle.width
        top_y = height_px if sys.platform == "win32" else height_px - 1  # pyglet's y of the top row
        self._pointer_position = (x * scale, top_y - y * scale)

    def _record_flip_timestamp(self) -> None:
        self._flip_timestamp = pylsl.local_clock()

    def _wait_for_timer_tick(self) -> None:
        """Sleep until the next multiple of `frame_interval_s`, as a substitute for the display's refresh."""
        gl.glFinish()  # the drawing must be complete before the tick, as it is before a refresh
        now = time.perf_counter()
        tick_count = (now - self._scheduled_flip_time) // self.frame_interval_s + 1
        self._scheduled_flip_time += tick_count * self.frame_interval_s
        time.sleep(self._scheduled_flip_time - now)

    def _measure_refresh_interval_s(self) -> float | None:
        """Return the display's refresh interval, or None if flips are not synchronised with its refresh.

        Synchronised flips have a steady interval, which a short pause between them does not lengthen.
        """
        baseline = self._measure_flip_interval_quartiles(0.0)
        paused = self._measure_flip_interval_quartiles(_PROBE_PAUSE_S)
        tolerance_s = _MAX_RELATIVE_JITTER * paused.median_s
        is_steady = paused.upper_s - paused.lower_s < tolerance_s
        is_unaffected_by_pause = abs(paused.median_s - baseline.median_s) < tolerance_s
        is_plausible = 2 * _PROBE_PAUSE_S < baseline.median_s < 1 / _MIN_REFRESH_RATE_HZ
        return paused.median_s if is_steady and is_unaffected_by_pause and is_plausible else None

    def _measure_flip_interval_quartiles(self, pause_s: float) -> _Quartiles:
        """Measure the intervals between flips, with a sleep of `pause_s` before each."""
        flip_times = []
        for _ in range(_PROBE_FLIP_COUNT):
            time.sleep(pause_s)
            flip_times.append(self.window.flip())
        intervals_s = [float(later - earlier) for earlier, later in itertools.pairwise(flip_times)]
        return _Quartiles(*statistics.quantiles(intervals_s))

    def _warm_up_stimuli(self, stimuli: list[Any]) -> None:
        """Draw `stimuli` without showing them: the driver uploads a texture and compiles a shader on first use."""
        for stimulus in stimuli:
            stimulus.draw()
        self.window.clearBuffer()

    def _get_stimuli(self, scene: Scene) -> list[Any]:
        """Return the cached stimuli of `scene`, which are created at its first use."""
        if scene not in self._stimuli_by_scene:
            self._stimuli_by_scene[scene] = self._create_stimuli(scene)
        return self._stimuli_by_scene[scene]

    def _create_stimuli(self, scene: Scene) -> list[Any]:
        """Return the stimuli of `scene` in drawing order. Those of the "picture" scene come from `load_image`."""
        if scene.kind == "blank":
            return []
        if scene.kind == "cross":
            return self._create_cross()
        if scene.kind == "dot":
            prompt = self.create_text("Look at the dot, and press the space bar.", y=-15, height=0.7, colour="grey")
            return [*self.create_target(), prompt]
        stimuli = []
        if self._is_simulated:
            stimuli.append(self.create_text("SIMULATED SIGNAL", y=16, height=0.7, colour="orange"))
        if scene.kind == "text":
            return [*stimuli, self.create_text(scene.text)]
        return [*stimuli, *self._create_rating_scale(scene.text)]

    def _create_cross(self) -> list[Any]:
        length_px = 1.4 * self._unit_px
        return [
            visual.Rect(self.window, size=(length_px, _CROSS_LINE_WIDTH_PX), fillColor="white"),
            visual.Rect(self.window, size=(_CROSS_LINE_WIDTH_PX, length_px), fillColor="white"),
        ]

    def _create_rating_scale(self, question: str) -> list[Any]:
        """Return `question` above the numbers 1 to 9, with labels at the middle and both ends."""
        stimuli = [
            self.create_text(question, y=5),
            self.create_text("Press a number.", y=-7, height=0.8, colour="grey"),
        ]
        stimuli += [self.create_text(str(rating), x=4 * (rating - 5), height=1.6) for rating in range(1, 10)]
        anchor_labels = {-16: "very unpleasant", 0: "neutral", 16: "very pleasant"}
        stimuli += [self.create_text(label, x=x, y=-2.2, height=0.8) for x, label in anchor_labels.items()]
        return stimuli

    def _create_photodiode_patch(self) -> Any:
        """Return the white square that is drawn with each image, in the top left corner, where the refresh begins."""
        width_px, height_px = self.size_px
        patch_size_px = height_px // 18
        return visual.Rect(
            self.window,
            size=(patch_size_px, patch_size_px),
            pos=((patch_size_px - width_px) / 2, (height_px - patch_size_px) / 2),
            fillColor="white",
        )


def _measure_psychopy_clock_offset_s() -> float:
    """Return LSL's time minus PsychoPy's. A delay between the readings lowers it, so the maximum is taken."""
    return float(max(pylsl.local_clock() - logging.defaultClock.getTime() for _ in range(3)))

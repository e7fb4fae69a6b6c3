"""The callbacks through which pylink draws an EyeLink's setup screens and reads the keyboard."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate

import numpy as np
import pylink  # type: ignore[import-not-found]

from affectloop.stimulus.interfaces import CalibrationScreen, KeyPress
from affectloop.stimulus.trackers.camera_image import OVERLAY_SIZE, CameraImage

_MENU_TEXT = (
    "Eye tracker setup\n\nEnter: show or hide the camera image\nC: calibrate\nV: validate\n"
    "Space: accept the first target\nEsc: leave the setup"
)
_CAMERA_HELP_TEXT = "Left, Right: view     A: auto threshold     Up, Down: pupil     +, -: reflection     Enter: back"
_KEY_CODES = {
    "return": pylink.ENTER_KEY,
    "enter": pylink.ENTER_KEY,
    "escape": pylink.ESC_KEY,
    "up": pylink.CURS_UP,
    "down": pylink.CURS_DOWN,
    "left": pylink.CURS_LEFT,
    "right": pylink.CURS_RIGHT,
    "pageup": pylink.PAGE_UP,
    "pagedown": pylink.PAGE_DOWN,
    "space": ord(" "),
    "backspace": ord("\b"),
    "tab": ord("\t"),
    **dict.fromkeys(("equal", "plus", "add"), ord("+")),
    **dict.fromkeys(("minus", "subtract"), ord("-")),
    **{f"f{number}": getattr(pylink, f"F{number}_KEY") for number in range(1, 11)},
    **{character: ord(character) for character in "abcdefghijklmnopqrstuvwxyz0123456789"},
}
_MODIFIER_MASKS = {"shift": 0x001, "ctrl": 0x040, "alt": 0x100}
_OVERLAY_COLOURS = {
    pylink.CR_HAIR_COLOR: "white",
    pylink.PUPIL_HAIR_COLOR: "white",
    pylink.PUPIL_BOX_COLOR: "lime",
    pylink.SEARCH_LIMIT_BOX_COLOR: "red",
    pylink.MOUSE_CURSOR_COLOR: "red",
}
# pylink's setup loop consumes the result code, and passes it on only as the choice of a sound.
_FAILURE_BY_BEEP = {
    pylink.CAL_TARG_BEEP: "was aborted",
    pylink.CAL_ERR_BEEP: "failed or was aborted",
    pylink.CAL_GOOD_BEEP: None,
}


def _capture_exception[**P](
    callback: Callable[Concatenate[EyeLinkDisplay, P], None],
) -> Callable[Concatenate[EyeLinkDisplay, P], None]:
    """Store a callback's exception for `run_setup` to raise: pylink would print it and continue."""

    @functools.wraps(callback)
    def run_callback(display: EyeLinkDisplay, /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            callback(display, *args, **kwargs)
        except Exception as error:
            display.error = display.error or error

    return run_callback


class EyeLinkDisplay(pylink.EyeLinkCustomDisplay):  # type: ignore[misc]
    """Run an EyeLink's setup on `screen`. pylink dictates the names and signatures of the callbacks.

    Parameters
    ----------
    connection
        A `pylink.EyeLink`.
    screen
        Shows the setup, and supplies its key presses and pointer position.
    should_stop
        Polled throughout the setup, which ends when it returns True or raises.
    report
        Shows a message to the operator.

    Attributes
    ----------
    error
        The first exception that a callback raised during the current setup, or None.
    """

    def __init__(
        self, connection: Any, screen: CalibrationScreen, should_stop: Callable[[], bool], report: Callable[[str], None]
    ) -> None:
        super().__init__()
        self.error: Exception | None = None
        self._connection = connection
        self._screen = screen
        self._should_stop = should_stop
        self._report = report
        self._camera_image = CameraImage()
        self._title = ""
        self._status = ""
        self._failure: str | None = None
        self._key_inputs: list[Any] = []

    def run_setup(self) -> str | None:
        """Block until the setup ends. Return None if its last calibration or validation succeeded, else the outcome."""
        self.error = None
        self._status = ""
        self._failure = "was not run"
        self._screen.read_key_presses()  # discard the presses from before the setup
        self._connection.getCalibrationResult()  # discard the result of an earlier setup
        self._connection.doTrackerSetup()
        self._screen.read_key_presses()  # a second Esc would quit the presenter
        if self.error:
            raise self.error
        result = self._connection.getCalibrationResult()
        if result == pylink.NO_REPLY:
            return self._failure
        return None if result == 0 else "failed or was aborted"

    def get_input_key(self) -> list[Any]:
        """Return the new key presses as `pylink.KeyInput`, or end the setup."""
        self._key_inputs = []
        self._poll_input()
        if self.error:
            self._request_exit()
        return self._key_inputs

    def get_mouse_state(self) -> tuple[tuple[float, float], int]:
        """Return the pointer's position, with the screen mapped to the camera image, and its left button's state."""
        x, y = np.nan_to_num(self._screen.get_pointer_position()).tolist()
        width, height = self._screen.size_px
        overlay_width, overlay_height = OVERLAY_SIZE
        position = (x / width * overlay_width, y / height * overlay_height)
        return position, int(self._screen.is_pointer_pressed())

    @_capture_exception
    def setup_cal_display(self) -> None:
        """Show the menu at the start of the setup."""
        self._show_menu()

    @_capture_exception
    def clear_cal_display(self) -> None:
        """Show the menu, unless targets follow: pylink also calls this at the start of a calibration."""
        if self._connection.getCurrentMode() & pylink.IN_TARGET_MODE:
            self._screen.show_text("")
        else:
            self._show_menu()

    @_capture_exception
    def exit_cal_display(self) -> None:
        """Clear the screen at the end of the setup."""
        self._screen.show_text("")

    @_capture_exception
    def record_abort_hide(self) -> None:
        """Clear the screen when the host PC aborts a recording."""
        self._screen.show_text("")

    @_capture_exception
    def draw_cal_target(self, x: float, y: float) -> None:
        """Show a calibration target at (`x`, `y`), in pixels from the screen's top left."""
        self._screen.show_target(x, y)

    @_capture_exception
    def erase_cal_target(self) -> None:
        """Clear the screen between two targets."""
        self._screen.show_text("")

    @_capture_exception
    def play_beep(self, beep_id: int) -> None:
        """Record the outcome that `beep_id` stands for, and show it. No sound is played."""
        self._failure = _FAILURE_BY_BEEP.get(beep_id, self._failure)
        if beep_id in (pylink.CAL_GOOD_BEEP, pylink.CAL_ERR_BEEP):
            self._status = f"The last calibration or validation {self._failure or 'succeeded'}."
            self._show_menu()

    def setup_image_display(self, width: int, height: int) -> int:
        """Return 1 for success. Each line of the image carries its size again."""
        return 1

    def image_title(self, title: str) -> None:
        """Store `title`, which is shown below the next camera frames."""
        self._title = title

    @_capture_exception
    def set_image_palette(self, red: Sequence[int], green: Sequence[int], blue: Sequence[int]) -> None:
        """Set the colour components of each palette index in the camera image, from 0 to 255."""
        self._camera_image.set_palette(red, green, blue)

    @_capture_exception
    def draw_image_line(self, width: int, line_number: int, line_count: int, indices: Sequence[int]) -> None:
        """Store one line of the camera image. After a frame's last line, show the frame with its overlay."""
        if self._camera_image.add_line(width, line_number, line_count, indices):
            self.draw_cross_hair()  # which calls draw_line and draw_lozenge
            self._screen.show_image(self._camera_image.frame, self._title, _CAMERA_HELP_TEXT)

    @_capture_exception
    def draw_line(self, x1: float, y1: float, x2: float, y2: float, colour_index: int) -> None:
        """Draw a line of the camera image's overlay, in the range of `OVERLAY_SIZE`."""
        if min(x1, y1, x2, y2) >= 0:  # a feature that is not found has negative coordinates
            self._camera_image.draw_line((x1, y1), (x2, y2), _OVERLAY_COLOURS.get(colour_index, "grey"))

    @_capture_exception
    def draw_lozenge(self, x: float, y: float, width: float, height: float, colour_index: int) -> None:
        """Draw a rounded box of the overlay with its top left at (`x`, `y`), in the range of `OVERLAY_SIZE`."""
        self._camera_image.draw_lozenge((x, y), (width, height), _OVERLAY_COLOURS.get(colour_index, "grey"))

    @_capture_exception
    def exit_image_display(self) -> None:
        """Return from the camera image to the menu."""
        self._show_menu()

    @_capture_exception
    def alert_printf(self, message: str) -> None:
        """Pass pylink's error `message` to the operator."""
        self._report(f"The EyeLink reports: {message}")

    @_capture_exception
    def _poll_input(self) -> None:
        """Collect the key presses for `get_input_key`, and end the setup if `should_stop` returns True."""
        key_presses = self._screen.read_key_presses()
        self._key_inputs = [_convert_key_press(press) for press in key_presses if press.name in _KEY_CODES]
        if self._should_stop():
            self._request_exit()

    def _request_exit(self) -> None:
        """End `doTrackerSetup`. Esc also ends the camera image or calibration that the host PC is running."""
        self._connection.exitCalibration()
        self._key_inputs = [pylink.KeyInput(pylink.ESC_KEY, 0)]

    def _show_menu(self) -> None:
        self._screen.show_text(f"{_MENU_TEXT}\n\n{self._status}")


def _convert_key_press(press: KeyPress) -> Any:
    """Return `press` as a `pylink.KeyInput`."""
    mask = sum(_MODIFIER_MASKS.get(modifier, 0) for modifier in press.modifiers)
    return pylink.KeyInput(_KEY_CODES[press.name], mask)

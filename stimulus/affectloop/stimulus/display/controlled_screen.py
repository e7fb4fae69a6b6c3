"""The participant's keyboard, the console's commands and termination signals, as one source of keys."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from affectloop.core.images.image_set import StimulusImage
from affectloop.stimulus.frame_loop import PAUSE_KEY, QUIT_KEY
from affectloop.stimulus.interfaces import ImagePlacement, Scene

if TYPE_CHECKING:
    from affectloop.stimulus.display.psychopy_screen import PsychoPyScreen


class ControlledScreen:
    """Implement `StimulusScreen` with a screen whose keys include the console's commands.

    Parameters
    ----------
    screen
        The participant's window.
    read_commands
        Returns the console's commands since the last call, as the keys with the same effect.
    stop_event
        While it is set, `read_keys` returns the quit key.
    """

    def __init__(
        self, screen: PsychoPyScreen, read_commands: Callable[[], list[str]], stop_event: threading.Event
    ) -> None:
        self.frame_interval_s = screen.frame_interval_s
        self.size_px = screen.size_px
        self._screen = screen
        self._read_commands = read_commands
        self._stop_event = stop_event
        self._deferred_commands: list[str] = []

    def load_image(self, image: StimulusImage, max_size_px: tuple[int, int]) -> ImagePlacement:
        """Prepare `image`, scaled to fit `max_size_px`, for the "picture" scene."""
        return self._screen.load_image(image, max_size_px)

    def show_scene(self, scene: Scene) -> float:
        """Show one frame of `scene`, and return the LSL time at which it became visible."""
        return self._screen.show_scene(scene)

    def read_keys(self) -> list[str]:
        """Return the key presses and the console's commands since the last call."""
        commands = [*self._deferred_commands, *self._poll_console()]
        self._deferred_commands = []
        if self._stop_event.is_set():
            return [QUIT_KEY]
        return [*self._screen.read_keys(), *commands]

    def should_stop_calibration(self) -> bool:
        """Poll the console while a calibration owns the keyboard, and return whether the presenter must exit.

        A pause applies after the calibration. Other commands refer to a screen that is not shown, and are dropped.
        """
        if PAUSE_KEY in self._poll_console():
            self._deferred_commands = [PAUSE_KEY]
        return self._stop_event.is_set()

    def _poll_console(self) -> list[str]:
        commands = self._read_commands()
        if commands:  # a click in a browser on this PC has taken the keyboard focus
            self._screen.request_focus()
        return commands

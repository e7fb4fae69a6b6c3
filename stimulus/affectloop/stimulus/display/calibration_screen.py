"""An eye tracker's calibration targets and camera image in the participant's window."""

from PIL import Image
from psychopy import event, visual

from affectloop.stimulus.display.psychopy_screen import PsychoPyScreen
from affectloop.stimulus.interfaces import KeyPress

_IMAGE_FRACTION = 0.6  # of the screen's width and height


class PsychoPyCalibrationScreen:
    """Implement `CalibrationScreen` in the window of `screen`. Each `show_` method replaces the window's content."""

    def __init__(self, screen: PsychoPyScreen) -> None:
        self.size_px = screen.size_px
        self._screen = screen
        self._window = screen.window
        self._target = screen.create_target()
        self._text = screen.create_text("")
        self._title = screen.create_text("", y=-12.5)
        self._caption = screen.create_text("", y=-15, height=0.7, colour="grey")
        self._image = visual.ImageStim(self._window, autoLog=False)

    def show_text(self, text: str) -> None:
        """Show only `text`. An empty text clears the window."""
        _set_text(self._text, text)
        if text:
            self._text.draw()
        self._window.flip()

    def show_target(self, x: float, y: float) -> None:
        """Show only a fixation target at (`x`, `y`), in pixels from the top left."""
        screen_width_px, screen_height_px = self.size_px
        for circle in self._target:
            circle.pos = (x - screen_width_px / 2, screen_height_px / 2 - y)
            circle.draw()
        self._window.flip()

    def show_image(self, image: Image.Image, title: str, caption: str) -> None:
        """Show only the camera's `image`, with `title` and `caption` below it."""
        screen_width_px, screen_height_px = self.size_px
        scale = _IMAGE_FRACTION * min(screen_width_px / image.width, screen_height_px / image.height)
        self._image.image = image
        self._image.size = (image.width * scale, image.height * scale)
        _set_text(self._title, title)
        _set_text(self._caption, caption)
        for stimulus in (self._image, self._title, self._caption):
            stimulus.draw()
        self._window.flip()

    def read_key_presses(self) -> list[KeyPress]:
        """Return the key presses since the last call. Keypad keys have the names of the main keyboard's keys."""
        key_presses = []
        for name, modifier_states in event.getKeys(modifiers=True):
            modifiers = frozenset(modifier for modifier, is_down in modifier_states.items() if is_down)
            key_presses.append(KeyPress(name.removeprefix("num_"), modifiers))
        return key_presses

    def get_pointer_position(self) -> tuple[float, float]:
        """Return the pointer's x and y in pixels from the top left, or NaN until it has moved in the window."""
        return self._screen.get_pointer_position()

    def is_pointer_pressed(self) -> bool:
        """Return whether the left mouse button is down."""
        return self._screen.is_pointer_pressed()


def _set_text(stimulus: visual.TextStim, text: str) -> None:
    if stimulus.text != text:  # an assignment renders the glyphs again
        stimulus.text = text

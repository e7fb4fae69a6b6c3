"""The protocols that separate the trial logic from the screen, the session and the eye tracker.

The real devices implement them for `affectloop present`, and the simulated participant does for the demo.
"""

from typing import Literal, NamedTuple, Protocol

from PIL import Image

from affectloop.core.array_types import Float64Array
from affectloop.core.images.image_set import StimulusImage
from affectloop.core.markers import Marker


class Scene(NamedTuple):
    """The content of the participant's screen.

    Attributes
    ----------
    kind
        "cross" is the fixation cross, "dot" the drift correction's target, and "picture" the image loaded last.
    text
        The text of a "text" scene, or the question of a "rating" scene.
    """

    kind: Literal["blank", "cross", "dot", "text", "rating", "picture"]
    text: str = ""


class ImagePlacement(NamedTuple):
    """The width and height of an image in its file, and as it is displayed at the centre of the screen."""

    original_size_px: tuple[int, int]
    displayed_size_px: tuple[int, int]


class StimulusScreen(Protocol):
    """The participant's screen and keyboard.

    Attributes
    ----------
    frame_interval_s
        The time between two refreshes.
    size_px
        The screen's width and height.
    """

    frame_interval_s: float
    size_px: tuple[int, int]

    def load_image(self, image: StimulusImage, max_size_px: tuple[int, int]) -> ImagePlacement:
        """Prepare `image`, scaled to fit `max_size_px`, so that a "picture" scene takes only one draw call."""

    def show_scene(self, scene: Scene) -> float:
        """Show one frame of `scene`, and return the LSL time at which it became visible."""

    def read_keys(self) -> list[str]:
        """Return the names of the keys that were pressed since the last call."""


class SessionClient(Protocol):
    """The trial logic's connection to the running session."""

    def send_marker(self, marker: Marker, timestamp: float) -> None:
        """Send `marker` to the recording, with the LSL time `timestamp`."""

    def get_blocking_reason(self, for_trial: bool) -> str | None:
        """Return a sentence that says why the presentation must wait, or None if it can continue.

        Acquisition must be recording the markers. With `for_trial`, it must also have a signal and be warmed up.
        """

    def get_recommendation(self, trial: int) -> str | None:
        """Return the name of the image that is recommended for `trial`, or None if there is none yet."""

    def publish_gaze_position(self, trial: int, x: float, y: float) -> None:
        """Publish the gaze position for the operator, as fractions of the image's width and height."""


class EyeTracker(Protocol):
    """A source of gaze positions on the participant's screen."""

    def calibrate(self) -> str | None:
        """Block until the calibration ends. Return a sentence that says why it did not succeed, or None."""

    def read_samples(self) -> Float64Array:
        """Return the samples since the last call.

        Returns
        -------
        samples : shape (sample, 3)
            LSL time in s, and x and y in pixels from the screen's top left, which are NaN where no eye was detected.
        """

    def send_message(self, text: str, timestamp: float | None = None) -> None:
        """Write `text` to the tracker's data file. `timestamp` is the LSL time of the event, if that is not now."""

    def close(self) -> None:
        """Disconnect from the tracker."""


class OperatorReporter(Protocol):
    """The destination of an eye tracker's messages for the operator."""

    def report_status(self, message: str) -> None:
        """Report a message that needs no action."""

    def report_warning(self, message: str) -> None:
        """Report a problem that the operator should attend to."""


class KeyPress(NamedTuple):
    """A key by PsychoPy's name, and the modifiers that were down, such as "alt"."""

    name: str
    modifiers: frozenset[str] = frozenset()


class CalibrationScreen(Protocol):
    """The display and input devices of a tracker's setup. Positions are in pixels from the screen's top left."""

    size_px: tuple[int, int]

    def show_text(self, text: str) -> None:
        """Show only `text`. An empty text clears the screen."""

    def show_target(self, x: float, y: float) -> None:
        """Show only a fixation target at (`x`, `y`)."""

    def show_image(self, image: Image.Image, title: str, caption: str) -> None:
        """Show only the camera's `image`, with `title` and `caption` below it."""

    def read_key_presses(self) -> list[KeyPress]:
        """Return the key presses since the last call."""

    def get_pointer_position(self) -> tuple[float, float]:
        """Return the pointer's x and y, which are NaN while they are unknown."""

    def is_pointer_pressed(self) -> bool:
        """Return whether the left mouse button is down."""

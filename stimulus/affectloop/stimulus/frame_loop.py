"""Show scenes frame by frame for the trial logic, and poll the keyboard and the eye tracker between frames."""

from collections.abc import Callable, Collection

from affectloop.stimulus.interfaces import Scene, StimulusScreen
from affectloop.stimulus.trackers.gaze_monitor import GazeMonitor

CONTINUE_KEY = "space"
BLANK_KEY = "b"
SKIP_KEY = "s"
PAUSE_KEY = "p"
CALIBRATE_KEY = "c"
QUIT_KEY = "escape"
ACCEPT_KEY = "return"  # not the space bar, which the participant presses during a calibration
START_KEY = "start"  # not a physical key: only the operator's console sends it
KEY_BY_ACTION = {"start": START_KEY, "pause": PAUSE_KEY, "skip": SKIP_KEY, "blank": BLANK_KEY}
_COMMAND_KEYS_BY_PRIORITY = (QUIT_KEY, BLANK_KEY, SKIP_KEY, PAUSE_KEY, CALIBRATE_KEY)  # the most urgent first


class KeyInterrupt(Exception):
    """Raised when the command key `key` ends the current phase."""

    def __init__(self, key: str) -> None:
        self.key = key


class FrameLoop:
    """Show scenes on `screen`, and poll its keys and `gaze_monitor` after each frame.

    Each method that polls takes `interrupt_keys`, the command keys that make it raise `KeyInterrupt`. Any other command
    key stays pending until a later call has it in `interrupt_keys`, or until it is discarded.

    Attributes
    ----------
    last_flip_timestamp
        The LSL time at which the latest frame became visible.
    frame_count
        The number of frames shown so far.
    """

    def __init__(self, screen: StimulusScreen, gaze_monitor: GazeMonitor | None) -> None:
        self._screen = screen
        self._gaze_monitor = gaze_monitor
        self._pending_keys: set[str] = set()
        self.last_flip_timestamp = 0.0
        self.frame_count = 0

    def show_frame(self, scene: Scene) -> float:
        """Show one frame of `scene`, and return its LSL time. Nothing is polled, so a marker can follow at once."""
        self.last_flip_timestamp = self._screen.show_scene(scene)
        self.frame_count += 1
        return self.last_flip_timestamp

    def poll_input(
        self, interrupt_keys: Collection[str], on_gaze: Callable[[GazeMonitor], None] | None = None
    ) -> list[str]:
        """Poll the tracker and the keyboard, and return the keys that were pressed since the last call.

        Parameters
        ----------
        interrupt_keys
            The command keys that raise `KeyInterrupt`.
        on_gaze
            Called after the tracker is polled. If it is given, no old gaze sample is discarded.
        """
        if self._gaze_monitor:
            self._gaze_monitor.poll_tracker(keep_all_samples=on_gaze is not None)
            if on_gaze:
                on_gaze(self._gaze_monitor)
        keys = self._screen.read_keys()
        self._pending_keys.update(keys)
        self.raise_pending_interrupt(interrupt_keys)
        return keys

    def raise_pending_interrupt(self, interrupt_keys: Collection[str]) -> None:
        """Consume the most urgent pending key that is in `interrupt_keys`, if any, and raise `KeyInterrupt` for it."""
        for key in _COMMAND_KEYS_BY_PRIORITY:
            if key in self._pending_keys and key in interrupt_keys:
                self._pending_keys.remove(key)
                raise KeyInterrupt(key)

    def add_pending_key(self, key: str) -> None:
        """Make `key` pending, as if it had been pressed."""
        self._pending_keys.add(key)

    def discard_pending_keys(self, *keys: str) -> None:
        """Discard any earlier press of `keys`."""
        self._pending_keys.difference_update(keys)

    def count_refreshes(self, duration_s: float) -> int:
        """Return the whole number of screen refreshes that is nearest to `duration_s`."""
        return round(duration_s / self._screen.frame_interval_s)

    def show_for_duration(
        self,
        scene: Scene,
        duration_s: float,
        interrupt_keys: Collection[str],
        onset_timestamp: float | None = None,
        on_gaze: Callable[[GazeMonitor], None] | None = None,
    ) -> None:
        """Show `scene` until the next flip is due `duration_s` after its first one.

        The duration is measured with the flips' timestamps, so dropped frames do not lengthen it.

        Parameters
        ----------
        scene
            The scene to show.
        duration_s
            Rounded to whole refreshes. With 0, nothing is shown or polled.
        interrupt_keys, on_gaze
            As in `poll_input`.
        onset_timestamp
            The LSL time of the scene's first frame, if the caller has already shown that.
        """
        if duration_s <= 0:
            return
        if onset_timestamp is None:
            onset_timestamp = self.show_frame(scene)
        self.poll_input(interrupt_keys, on_gaze)
        last_refresh_index = self.count_refreshes(duration_s) - 1
        while self.count_refreshes(self.last_flip_timestamp - onset_timestamp) < last_refresh_index:
            self.show_frame(scene)
            self.poll_input(interrupt_keys, on_gaze)

    def show_scenes(self, get_next_scene: Callable[[], Scene | None], interrupt_keys: Collection[str]) -> None:
        """Show one frame of each scene that `get_next_scene` returns, until it returns None."""
        for scene in iter(get_next_scene, None):
            self.show_frame(scene)
            self.poll_input(interrupt_keys)

    def wait_for_key(self, scene: Scene, response_keys: Collection[str], interrupt_keys: Collection[str]) -> str:
        """Show `scene` until one of `response_keys` is pressed, and return that key."""
        while True:
            for key in self.poll_input(interrupt_keys):
                if key in response_keys:
                    return key
            self.show_frame(scene)

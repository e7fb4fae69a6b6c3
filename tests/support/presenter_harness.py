"""A live session and its presenter on a virtual display."""

import pylsl
import pytest

from affectloop.core import subscribe
from tests.support.cli_runner import parse_json_lines, wait_for_output, wait_until
from tests.support.live_session import FakeLslDevice
from tests.support.virtual_display import write_two_colour_images

_DEVICE_RATE_HZ = 10
_STIMULUS_TOML = """
[stimulus]
pictures = 'pictures'
norms = 'pictures/norms.csv'
norms_scale = [1, 9]
paradigm = 'short.toml'
"""


class PresenterHarness:
    """A running session whose signal starts 40 s in the past, so its warm-up ends as soon as the signal is sent."""

    def __init__(self, commands, config, address, name, desktop):
        self.commands = commands
        self.config = config
        self.desktop = desktop
        self.directory = commands.directory
        self.norms_path = write_two_colour_images(self.directory / "pictures", 8)
        self.device = FakeLslDevice(name)
        self.is_sending_signal = False
        self.device.start_time -= 40
        self.session_process = commands.start("run", "--participant", "P1", "--config", config, "--out", "live")
        self.events = subscribe("valence", "alarm", address=address)
        assert self.device.signal_outlet.wait_for_consumers(60)

    def send_signal(self):
        """Push the signal up to the present, if `is_sending_signal` is set and at least two samples are due."""
        if not self.is_sending_signal:
            return
        due_sample_count = int((pylsl.local_clock() - self.device.start_time) * _DEVICE_RATE_HZ)
        if due_sample_count > self.device.sample_count + 1:
            self.device.push_samples(due_sample_count / _DEVICE_RATE_HZ)

    def start_presenter(self, settings_toml, paradigm_toml, *options, environment=None):
        """Start `affectloop present` with additional settings and a paradigm, and wait until it has created its log."""
        (self.directory / "short.toml").write_text(paradigm_toml)
        (self.directory / "present.toml").write_text(self.config.read_text() + _STIMULUS_TOML + settings_toml)
        existing_log_paths = self._find_log_paths()
        process_environment = {**self.desktop.environment, **(environment or {})}
        self.presenter_process = self.commands.start(
            "present", "--config", "present.toml", *options, env=process_environment
        )
        (self.log_path,) = self.wait_while_running(lambda: self._find_log_paths() - existing_log_paths)
        self.read_entry_count = 0

    def wait_while_running(self, condition):
        """Return the first true result of `condition`. Fail with the presenter's output if it exits before that."""

        def check_condition():
            result = condition()
            if not result and self.presenter_process.poll() is not None:
                pytest.fail(wait_for_output(self.presenter_process))
            return result

        return wait_until(check_condition)

    def read_log(self):
        """Return the entries of the presentation log, without a last line that is still being written."""
        complete_lines, _, _ = self.log_path.read_text("utf-8").rpartition("\n")
        return parse_json_lines(complete_lines)

    def wait_for_entry(self, key, value, text=""):
        """Return the next log entry that has `value` for `key`, and whose text contains `text`."""

        def find_next_entry():
            unread_entries = self.read_log()[self.read_entry_count :]
            for line_number, entry in enumerate(unread_entries, self.read_entry_count + 1):
                if entry.get(key) == value and text in entry.get("text", ""):
                    self.read_entry_count = line_number
                    return entry
            return None

        return self.wait_while_running(find_next_entry)

    def wait_for_scene(self, scene, text="", key=None):
        """Wait for the next scene of that kind and text, take a screenshot, press `key`, and return the screenshot."""
        self.wait_for_entry("scene", scene, text)
        screenshot = self.desktop.capture_screenshot("-".join([scene, *text.split()]))
        if key:
            self.desktop.press_key(key)
        return screenshot

    def stop_session(self):
        """End the session, and return its valence and alarm events that have not been received yet."""
        self.session_process.terminate()
        wait_for_output(self.session_process)
        return list(self.events)

    def _find_log_paths(self):
        return set(self.directory.glob("sessions/*/*.jsonl"))

import threading
from types import SimpleNamespace

from affectloop.stimulus.display.controlled_screen import ControlledScreen


def test_only_pause_command_during_calibration_applies_afterwards():
    command_batches = iter([["start", "p", "s"]])
    window = SimpleNamespace(frame_interval_s=1 / 60, size_px=(4, 3), read_keys=list, request_focus=lambda: None)
    screen = ControlledScreen(window, lambda: next(command_batches, []), threading.Event())
    assert not screen.should_stop_calibration()
    assert screen.read_keys() == ["p"]
    assert screen.read_keys() == []

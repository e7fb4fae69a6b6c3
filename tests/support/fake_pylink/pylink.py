"""A fake of SR Research's pylink that opens no socket. Put this directory on PYTHONPATH to use it.

It has only names of the published API, with their signatures. A call that a real tracker would not tolerate raises
AssertionError. The host PC's disk is the directory in FAKE_EYELINK_DIRECTORY, where an EDF file has one JSON object per
line, and where options.json can set the attributes of `FakeHostState`.
"""

import ipaddress
import json
import os
import re
import time
import traceback
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

MISSING_DATA = -32768
NO_REPLY = 1000
SAMPLE_TYPE = 200
IN_SETUP_MODE = 2
IN_TARGET_MODE = 16
ENTER_KEY = 0x0D
ESC_KEY = 0x1B
CURS_UP = 0x4800
CURS_DOWN = 0x5000
CURS_LEFT = 0x4B00
CURS_RIGHT = 0x4D00
PAGE_UP = 0x4900
PAGE_DOWN = 0x5100
globals().update({f"F{number}_KEY": 0x3A00 + 0x100 * number for number in range(1, 11)})
CAL_ERR_BEEP = -1
CAL_GOOD_BEEP = 0
CAL_TARG_BEEP = 1
CR_HAIR_COLOR = 1
PUPIL_HAIR_COLOR = 2
PUPIL_BOX_COLOR = 3
SEARCH_LIMIT_BOX_COLOR = 4
MOUSE_CURSOR_COLOR = 5

_STARTSAMPLES = 15
_IMAGE_WIDTH = 384
_IMAGE_HEIGHT = 320
_SAMPLE_FIELD = "(LEFT|RIGHT|GAZE|GAZERES|HREF|PUPIL|AREA|STATUS|BUTTON|INPUT|HTARGET)"
_EVENT_TYPE = "(LEFT|RIGHT|FIXATION|FIXUPDATE|SACCADE|BLINK|MESSAGE|BUTTON|INPUT)"
_COMMAND_PATTERNS = {
    "screen_pixel_coords": r"0 0 \d+ \d+",
    "calibration_type": "H3|HV3|HV5|HV9|HV13",
    "binocular_enabled": "YES|NO",
    "active_eye": "LEFT|RIGHT",
    "sample_rate": "250|500|1000|2000",
    "file_event_filter": f"{_EVENT_TYPE}(,{_EVENT_TYPE})*",
    "file_sample_data": f"{_SAMPLE_FIELD}(,{_SAMPLE_FIELD})*",
    "link_sample_data": f"{_SAMPLE_FIELD}(,{_SAMPLE_FIELD})*",
}


@dataclass
class FakeHostState:
    """The state of the host PC, which tests read and change."""

    directory: Path
    version: str = "EYELINK CL 5.15"
    max_rate_hz: int = 2000
    clock_offset_s: float = 5000.0
    is_reachable: bool = True
    is_recording: bool = False
    calibration_result: int = 0
    transfer_fault: str | None = None
    gaze: dict = field(default_factory=lambda: {"LEFT": [630.0, 350.0], "RIGHT": [640.0, 360.0]})
    settings: dict = field(default_factory=lambda: {"sample_rate": "500", "active_eye": "LEFT"})
    keys: list = field(default_factory=list)
    is_connected: bool = False

    def get_time_ms(self):
        return (time.perf_counter() + self.clock_offset_s) * 1000

    def get_open_file(self):
        """Return the open EDF file. It stays open when its client dies."""
        pointer_path = self.directory / "open"
        return self.directory / pointer_path.read_text("utf-8") if pointer_path.exists() else None

    def write_entry(self, **entry):
        path = self.get_open_file()
        assert path, "no EDF file is open"
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"time_ms": self.get_time_ms(), **entry}) + "\n")


def _load_host():
    directory = Path(os.environ["FAKE_EYELINK_DIRECTORY"])
    options_path = directory / "options.json"
    options = json.loads(options_path.read_text("utf-8")) if options_path.exists() else {}
    return FakeHostState(directory, **options)


host = _load_host() if "FAKE_EYELINK_DIRECTORY" in os.environ else None
_display = None


def msecDelay(delay, /):
    assert type(delay) is int


def openGraphicsEx(display, /):
    global _display
    assert isinstance(display, EyeLinkCustomDisplay)
    assert _display is None, "closeGraphics was not called"
    _display = display


def closeGraphics():
    global _display
    _display = None


def _call_display(name, *arguments):
    """Call as the C library does, which cannot propagate an exception."""
    try:
        return getattr(_display, name)(*arguments)
    except Exception:
        traceback.print_exc()
        return None


def _get_palette_index(x, y):
    """Return a pixel of the camera image: a dark pupil on grey, with the thresholded colour in the top left corner."""
    if x < 40 and y < 40:
        return 2
    is_in_pupil = (x - 192) ** 2 + (y - 160) ** 2 <= 50**2
    return 0 if is_in_pupil else 1


class KeyInput:
    def __init__(self, key, mod=0):
        assert type(key) is int
        assert type(mod) is int
        self._code = key
        self._modifiers = mod


class EyeLinkCustomDisplay:
    def __init__(self):
        pass

    def draw_cross_hair(self):
        (x, y), is_pressed = _call_display("get_mouse_state")
        assert is_pressed in (0, 1)
        _call_display("draw_line", int(x), int(y), int(x) + 2, int(y), MOUSE_CURSOR_COLOR)
        _call_display("draw_line", 76, 80, 116, 80, PUPIL_HAIR_COLOR)
        _call_display("draw_line", 96, 60, 96, 100, PUPIL_HAIR_COLOR)
        _call_display("draw_line", 70, 54, 122, 54, PUPIL_BOX_COLOR)
        _call_display("draw_line", MISSING_DATA, 10, 100, 10, CR_HAIR_COLOR)
        _call_display("draw_lozenge", 36, 40, 120, 80, SEARCH_LIMIT_BOX_COLOR)


class SampleData:
    def __init__(self, gaze):
        self._gaze = gaze

    def getGaze(self):
        return tuple(self._gaze or (float(MISSING_DATA), float(MISSING_DATA)))

    def getPupilSize(self):
        return 900.0 if self._gaze else 0.0


class Sample:
    def __init__(self, time_ms, eyes):
        self._time_ms = time_ms
        self._eyes = {eye: SampleData(host.gaze[eye]) for eye in eyes}

    def getTime(self):
        return self._time_ms

    def getLeftEye(self):
        return self._eyes.get("LEFT")

    def getRightEye(self):
        return self._eyes.get("RIGHT")


class EyeLink:
    def __init__(self, trackeraddress):
        ipaddress.IPv4Address(trackeraddress)
        if not host.is_reachable:
            raise RuntimeError(f"Could not connect to tracker at {trackeraddress}")
        host.is_connected = True
        self._is_offline = False
        self._mode = 0
        self._queue = deque()
        self._pending_keys = deque()
        self._item = None
        self._next_sample_ms = 0.0
        self._block_rate_hz = MISSING_DATA
        self._calibration_message = ""
        self._should_exit_setup = False

    def isConnected(self):
        return int(host.is_connected)

    def close(self):
        host.is_connected = False
        return 0

    def getTrackerVersionString(self):
        return host.version

    def getCurrentMode(self):
        return self._mode

    def trackerTimeUsec(self):
        return host.get_time_ms() * 1000

    def setOfflineMode(self):
        self._is_offline = True
        host.is_recording = False

    def sendCommand(self, command_text, /):
        self._require_link()
        assert self._is_offline, "settings change only in offline mode"
        name, value = command_text.split(" = ")
        assert re.fullmatch(_COMMAND_PATTERNS[name], value), command_text
        if name == "sample_rate" and int(value) > host.max_rate_hz:
            raise RuntimeError("Bad value")
        if "HTARGET" in value and "CL" not in host.version:
            return -1
        host.settings[name] = value
        return 0

    def sendMessage(self, message_text, offset=0):
        self._require_link()
        assert message_text.isascii()
        assert len(message_text) <= 128
        host.write_entry(message=message_text)
        return 0

    def openDataFile(self, name, /):
        self._require_link()
        assert re.fullmatch(r"[A-Za-z0-9_]{1,8}\.(edf|EDF)", name), name
        (host.directory / name).write_bytes(b"")
        (host.directory / "open").write_text(name, "utf-8")
        return 0

    def closeDataFile(self):
        self._require_link()
        assert self._is_offline, "a file closes only in offline mode"
        (host.directory / "open").unlink(missing_ok=True)
        return 0

    def receiveDataFile(self, source, destination, /):
        self._require_link()
        assert type(destination) is str
        path = host.directory / source
        assert self._is_offline, "a file is transferred only in offline mode"
        assert path != host.get_open_file(), "the file is still open"
        if host.transfer_fault == "exception" or not path.exists():
            raise RuntimeError("File transfer aborted")
        content = path.read_bytes()
        received_content = content[:10] if host.transfer_fault == "truncation" else content
        Path(destination).write_bytes(received_content)
        return len(content)

    def startRecording(self, file_samples, file_events, link_samples, link_events, /):
        self._require_link()
        assert self._is_offline, "a recording starts only from offline mode"
        assert (file_samples, file_events, link_samples) == (1, 1, 1)
        host.write_entry(recording="start")
        host.is_recording = True
        self._is_offline = False
        self._next_sample_ms = host.get_time_ms() // 1
        self._block_rate_hz = MISSING_DATA
        self._queue = deque([_STARTSAMPLES])
        return 0

    def stopRecording(self):
        host.write_entry(recording="stop")
        host.is_recording = False

    def waitForBlockStart(self, timeout, samples, events, /):
        assert (samples, events) == (1, 0), "link events are off"
        self._block_rate_hz = int(host.settings["sample_rate"])
        return 1

    def getSampleRate(self):
        return self._block_rate_hz

    def getNextData(self):
        if not self._queue and host.is_recording and host.is_connected:
            eyes = ("LEFT", "RIGHT") if host.settings["binocular_enabled"] == "YES" else (host.settings["active_eye"],)
            now_ms = host.get_time_ms()
            while self._next_sample_ms <= now_ms:
                self._queue.append(Sample(self._next_sample_ms, eyes))
                self._next_sample_ms += 1000 / int(host.settings["sample_rate"])
        self._item = self._queue.popleft() if self._queue else 0
        return SAMPLE_TYPE if isinstance(self._item, Sample) else self._item

    def getFloatData(self):
        return self._item if isinstance(self._item, Sample) else None

    def getCalibrationResult(self):
        """Return NO_REPLY, because `doTrackerSetup` has consumed the result."""
        return NO_REPLY

    def getCalibrationMessage(self):
        return self._calibration_message

    def exitCalibration(self):
        self._should_exit_setup = True

    def doTrackerSetup(self):
        self._require_link()
        assert _display, "openGraphicsEx was not called"
        assert not host.is_recording
        self._is_offline = False
        self._should_exit_setup = False
        self._pending_keys.clear()
        self._mode = IN_SETUP_MODE
        _call_display("setup_cal_display")
        for key in iter(self._wait_for_key, ESC_KEY):
            if key == ENTER_KEY:
                self._run_camera_image()
            elif key == ord("c"):
                self._run_calibration()
        self._mode = 0
        _call_display("exit_cal_display")

    def _run_camera_image(self):
        assert _call_display("setup_image_display", _IMAGE_WIDTH, _IMAGE_HEIGHT) == 1
        _call_display("set_image_palette", [20, 150, 0], [20, 150, 0], [20, 150, 255])
        _call_display("image_title", "RIGHT, Pupil: 102, CR: 215")
        lines = [[_get_palette_index(x, y) for x in range(_IMAGE_WIDTH)] for y in range(_IMAGE_HEIGHT)]
        key = None
        while key not in (ENTER_KEY, ESC_KEY):
            for line_number, line in enumerate(lines, 1):
                _call_display("draw_image_line", _IMAGE_WIDTH, line_number, _IMAGE_HEIGHT, line)
            key = self._wait_for_key()
        _call_display("exit_image_display")

    def _run_calibration(self):
        """Wait for the space bar at each of two targets."""
        right, bottom = map(int, host.settings["screen_pixel_coords"].split()[2:])
        self._mode = IN_SETUP_MODE | IN_TARGET_MODE
        _call_display("clear_cal_display")
        result = host.calibration_result
        for x, y in ((right // 2, bottom // 2), (right // 10, bottom // 10)):
            _call_display("draw_cal_target", x, y)
            _call_display("play_beep", CAL_TARG_BEEP)
            key = None
            while key not in (ord(" "), ESC_KEY):
                key = self._wait_for_key()
            _call_display("erase_cal_target")
            if key == ESC_KEY:
                result = ESC_KEY
                break
        self._mode = IN_SETUP_MODE
        self._calibration_message = f"calibration_result: {result}"
        _call_display("play_beep", CAL_GOOD_BEEP if result == 0 else CAL_ERR_BEEP)
        _call_display("clear_cal_display")

    def _wait_for_key(self):
        """Return the next key's code, or Esc once the setup must end."""
        while not self._poll_keys():
            if self._should_exit_setup or not host.is_connected:
                return ESC_KEY
            time.sleep(0.005)
        return self._pending_keys.popleft()

    def _poll_keys(self):
        if not self._pending_keys:
            key_inputs = _call_display("get_input_key") or []
            host.keys += [(key_input._code, key_input._modifiers) for key_input in key_inputs]
            self._pending_keys.extend(key_input._code for key_input in key_inputs)
        return bool(self._pending_keys)

    def _require_link(self):
        if not host.is_connected:
            raise RuntimeError("Link terminated")

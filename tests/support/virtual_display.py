"""A real X display with a keyboard and a mouse, and images to show on it."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys

import numpy as np
from PIL import Image, ImageDraw, ImageGrab

DISPLAY_SIZE_PX = (1280, 720)
_FOCUSED_WINDOW_SCRIPT = """
import sys, pyglet
pyglet.options["shadow_window"] = False
window = pyglet.window.Window(100, 100)
window.push_handlers(on_activate=pyglet.app.exit)
window.activate()
pyglet.app.run()
print(flush=True)
sys.stdin.read()
"""


def get_display_skip_reason():
    """Return why a window cannot be tested on this machine, or None."""
    if not importlib.util.find_spec("psychopy"):
        return "PsychoPy is absent: run `python start.py install`."
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        return "There is no virtual display: install xvfb, xdotool, libglu1-mesa and libgl1-mesa-dri."
    return None


class VirtualDisplay:
    """An Xvfb server. A process that is started with `environment` opens its windows there."""

    def __init__(self):
        width_px, height_px = DISPLAY_SIZE_PX
        screen_format = f"{width_px}x{height_px}x24"
        command = ["Xvfb", "-displayfd", "1", "-screen", "0", screen_format, "-nolisten", "tcp", "-noreset"]
        self._server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        display_number = self._server.stdout.readline().strip()
        self.name = f":{display_number}"
        self._cleanup = contextlib.ExitStack()
        self.environment = {**os.environ, "DISPLAY": self.name}

    def press_key(self, key):
        subprocess.run(["xdotool", "key", key], env=self.environment, check=True)

    def move_pointer(self, x, y):
        subprocess.run(["xdotool", "mousemove", str(x), str(y)], env=self.environment, check=True)

    def open_focused_window(self):
        """Take the keyboard focus with another program's window, as a click in a browser does."""
        command = [sys.executable, "-c", _FOCUSED_WINDOW_SCRIPT]
        process = subprocess.Popen(command, env=self.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._cleanup.enter_context(process)
        assert process.stdout.readline()

    def capture_screenshot(self, name):
        """Return the pixels, shape (row, column, 3). If AFFECTLOOP_SCREENSHOTS is a directory, also save them there."""
        image = ImageGrab.grab(xdisplay=self.name)
        directory = os.environ.get("AFFECTLOOP_SCREENSHOTS")
        if directory:
            image.save(f"{directory}/{name}.png")
        return np.asarray(image)

    def close(self):
        self._cleanup.close()
        self._server.terminate()
        self._server.communicate()


def write_two_colour_images(directory, image_count, size_px=(400, 300)):
    """Write green images with a red top left quarter, and return the path of their norms, on a scale from 1 to 9."""
    width_px, height_px = size_px
    directory.mkdir()
    rows = ["image,valence,arousal"]
    for index in range(image_count):
        image = Image.new("RGB", size_px, (0, 160, 0))
        ImageDraw.Draw(image).rectangle((0, 0, width_px // 2, height_px // 2), fill=(220, 0, 0))
        image.save(directory / f"p{index}.png")
        valence = 8 if index % 2 else 2
        arousal = 7 if index // 2 % 2 else 3
        rows.append(f"p{index}.png,{valence},{arousal}")
    (directory / "norms.csv").write_text("\n".join(rows))
    return directory / "norms.csv"

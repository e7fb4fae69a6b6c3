"""Open the console in a real Chromium."""

import contextlib
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

_EXECUTABLES = ("chromium", "chromium-browser", "google-chrome", "chrome")
_NO_BACKGROUND_TRAFFIC_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]
_LOOPBACK_ONLY_FLAG = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
expect.set_options(timeout=60_000)


def _find_chromium():
    """Return the path of Chromium's executable, or skip the test."""
    for name in _EXECUTABLES:
        executable_path = shutil.which(name)
        if executable_path:
            return executable_path
    pytest.skip("There is no browser: install chromium.")


@contextlib.contextmanager
def open_browser():
    """Yield a browser context. Fail if one of its pages raises an error or sends a request to another host."""
    executable_path = _find_chromium()
    flags = [*_NO_BACKGROUND_TRAFFIC_FLAGS, _LOOPBACK_ONLY_FLAG]
    errors = []

    def record_external_request(request):
        if not request.url.startswith("http://127.0.0.1"):
            errors.append(request.url)

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable_path, args=flags) as chromium,
    ):
        context = chromium.new_context(viewport={"width": 1600, "height": 900})
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("request", record_external_request)
        yield context
    assert not errors


def read_console_url(process):
    """Read the stderr of `process` up to the console's URL, and return that."""
    line = ""
    for line in process.stderr:
        match = re.match(r"The console is at (\S+)", line)
        if match:
            return match[1]
    raise AssertionError(f"The process exited with status {process.wait()} before it printed a console URL: {line}")


def save_screenshot(page, name):
    """Save `page` as console-`name`.png in the directory AFFECTLOOP_SCREENSHOTS, if that variable is set."""
    screenshot_directory = os.environ.get("AFFECTLOOP_SCREENSHOTS")
    if screenshot_directory:
        page.wait_for_timeout(500)
        page.screenshot(path=f"{screenshot_directory}/console-{name}.png")

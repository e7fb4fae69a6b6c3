import os
import subprocess
import sys

import pytest

SCRIPT = (
    "from affectloop.core.storage.saving import _start_reading_lines; print(_start_reading_lines().get(timeout=30))"
)


@pytest.mark.linux
def test_path_is_read_after_terminal_reports_end_of_input():
    """Ctrl-D does that here. On Windows, Ctrl-C does it to a read that is pending."""
    controller_descriptor, terminal_descriptor = os.openpty()
    with (
        os.fdopen(controller_descriptor, "wb", buffering=0) as keyboard,
        os.fdopen(terminal_descriptor, "rb") as standard_input,
    ):
        keyboard.write(b"\x04/media/usb\n")
        assert subprocess.check_output([sys.executable, "-c", SCRIPT], stdin=standard_input) == b"/media/usb\n"

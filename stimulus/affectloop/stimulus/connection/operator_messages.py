"""Deliver the eye tracker's messages to the terminal, the presentation log and the operator's console."""

from collections.abc import Callable

from affectloop.stimulus.presentation_log import PresentationLog


class OperatorMessages:
    """Send every message to `print_line` and to `log`, and warnings also to `publish_alarm`."""

    def __init__(
        self, print_line: Callable[[str], None], log: PresentationLog, publish_alarm: Callable[[str], None]
    ) -> None:
        self._print_line = print_line
        self._log = log
        self._publish_alarm = publish_alarm

    def report_status(self, message: str) -> None:
        """Print and log `message`."""
        self._print_line(message)
        self._log.write_entry(tracker="status", text=message)

    def report_warning(self, message: str) -> None:
        """Print and log `message`, and publish it as an alarm.

        The participant's window hides the terminal, and the operator may be at another PC.
        """
        self._print_line(message)
        self._log.write_entry(tracker="warning", text=message)
        self._publish_alarm(message)

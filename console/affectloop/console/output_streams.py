"""Printing to standard output and standard error.

Control characters in users' text are escaped, so that they cannot act as terminal commands. A closed pipe never
causes a traceback.
"""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

from affectloop.core.io.terminal_text import escape_control_characters, escape_json_control_characters


def _discard_output(stream: TextIO) -> None:
    """Redirect the file descriptor of `stream` to the null device."""
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_descriptor, stream.fileno())
    os.close(null_descriptor)


@contextlib.contextmanager
def _normalize_broken_pipe() -> Iterator[None]:
    """Convert EINVAL, which Windows raises for a closed pipe, to EPIPE, on which Typer exits without a traceback."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        _discard_output(sys.stdout)  # the flush at exit would fail in the same way
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from error


@_normalize_broken_pipe()
def print_text(text: str) -> None:
    """Print lines on standard output, with their control characters escaped."""
    print(escape_control_characters(text, multiline=True), flush=True)


def print_error(text: str) -> None:
    """Print one line on standard error, with its control characters escaped."""
    print(escape_control_characters(text), file=sys.stderr, flush=True)


def format_json(value: object) -> str:
    """Return `value` as one line of JSON, with its control characters escaped."""
    import msgspec  # here, so that `--help` starts without it

    return escape_json_control_characters(msgspec.json.encode(value)).decode()


@_normalize_broken_pipe()
def print_json(value: object) -> None:
    """Print one line of JSON on standard output, as UTF-8 whatever the locale."""
    sys.stdout.buffer.write(format_json(value).encode() + b"\n")
    sys.stdout.flush()


class _DetachableStream:
    """A text stream that redirects its output to the null device after the first failed write or flush."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discard_output_on_error():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discard_output_on_error():
            self._stream.flush()

    @contextlib.contextmanager
    def _discard_output_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            _discard_output(self._stream)


@contextlib.contextmanager
def tolerate_closed_output() -> Iterator[None]:
    """Keep a closed pipe or a full log file on standard output or standard error from ending the block."""
    with (
        contextlib.redirect_stdout(cast(TextIO, _DetachableStream(sys.stdout))),
        contextlib.redirect_stderr(cast(TextIO, _DetachableStream(sys.stderr))),
    ):
        yield

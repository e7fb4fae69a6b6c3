"""The `affectloop` command line.

Each command imports its dependencies when it runs, so that `--help` and `listen` start quickly.
"""

import atexit
import gc
import io
import sys
import warnings

import typer

from affectloop.console.cli import analysis, images, sessions
from affectloop.console.output_streams import print_error
from affectloop.console.windows_runtime import check_windows_runtime
from affectloop.core.errors import AffectloopError

app = typer.Typer(
    help="Decode the valence of viewed images from fNIRS in real time. Try: affectloop demo",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

for command_module in (sessions, analysis, images):
    app.add_typer(command_module.app)


def main() -> None:
    """Run the command in `sys.argv`. On an `AffectloopError`, print its message and exit with status 1."""
    # Skip the garbage collection at exit, which takes a quarter of a short command's time. Commands close their files.
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        # On Windows a pipe defaults to the system code page, which lacks most characters.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Pillow warns about large images and malformed tags, but still reads those files.
    warnings.filterwarnings("ignore", module="PIL")
    try:
        check_windows_runtime()
        app()
    except AffectloopError as error:
        print_error(str(error))
        sys.exit(1)

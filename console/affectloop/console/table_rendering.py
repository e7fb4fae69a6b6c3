"""Render rich tables as plain text, for `print_text`."""

import io

from rich.console import Console
from rich.table import Table

_CONSOLE_WIDTH = 100_000  # so that no cell is wrapped or truncated


def render_table(table: Table) -> str:
    """Return `table` without styles or trailing spaces. Markup and emoji codes in its cells are not interpreted."""
    buffer = io.StringIO()
    console = Console(
        file=buffer,
        width=_CONSOLE_WIDTH,
        color_system=None,
        markup=False,
        emoji=False,
        highlight=False,
        force_jupyter=False,
    )
    console.print(table)
    return "\n".join(line.rstrip(" ") for line in buffer.getvalue().splitlines())

"""Entry point for `python -m affectloop.console`, which runs the `affectloop` command."""

from affectloop.console.cli import main

main()

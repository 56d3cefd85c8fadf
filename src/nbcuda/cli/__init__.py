"""The ``nbcuda`` command."""

from nbcuda.cli.commands import main

__all__ = ["main"]

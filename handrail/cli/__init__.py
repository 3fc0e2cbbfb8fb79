"""The command line."""

from handrail.cli.commands import main

__all__ = ["main"]

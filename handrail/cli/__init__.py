"""The `handrail` command line."""

from handrail.cli.main import main

__all__ = ["main"]

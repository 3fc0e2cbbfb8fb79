"""The executor, which carries out what the graph decides: turns, checks and landings."""

from handrail.runtime.executor import LocalExecutor

__all__ = ["LocalExecutor"]

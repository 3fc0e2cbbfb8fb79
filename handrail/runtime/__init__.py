"""The effects: turns in threads, checks, and the git workspace."""

from handrail.runtime.executor import LocalExecutor

__all__ = ["LocalExecutor"]

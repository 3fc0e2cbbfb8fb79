"""Run commands in a sandbox, and end every process that they leave behind."""

from handrail.process.confinement import IsUserFile, ProcessTracker, WriteGuard
from handrail.process.launcher import MAX_PRINTED_BYTES, CommandResult, Launcher, Watch, environment
from handrail.process.sandbox import Sandbox
from handrail.process.trees import end_marked, marked, new_mark

__all__ = [
    "MAX_PRINTED_BYTES",
    "CommandResult",
    "IsUserFile",
    "Launcher",
    "ProcessTracker",
    "Sandbox",
    "Watch",
    "WriteGuard",
    "end_marked",
    "environment",
    "marked",
    "new_mark",
]

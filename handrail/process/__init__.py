"""Running commands so that nothing they start outlives them, or the driver."""

from handrail.process.adoption import ProcessTracker
from handrail.process.launcher import MAX_PRINTED_BYTES, Launcher, Ran, Watch, environment
from handrail.process.sandbox import Sandbox
from handrail.process.trees import end_marked
from handrail.process.watchdog import marked, new_mark

__all__ = [
    "MAX_PRINTED_BYTES",
    "Launcher",
    "ProcessTracker",
    "Ran",
    "Sandbox",
    "Watch",
    "end_marked",
    "environment",
    "marked",
    "new_mark",
]

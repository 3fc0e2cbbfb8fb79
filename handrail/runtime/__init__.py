"""The effects: turns in threads, checks, and the git workspace."""

from handrail.runtime.executor import LocalExecutor
from handrail.runtime.session import Session, new_run_id
from handrail.runtime.site import Site

__all__ = ["LocalExecutor", "Session", "Site", "new_run_id"]

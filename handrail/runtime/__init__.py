"""The effects: turns in threads, checks, and the git workspace."""

from handrail.runtime.executor import LocalExecutor
from handrail.runtime.run_ids import checked_run_id, new_run_id
from handrail.runtime.session import Session
from handrail.runtime.site import Site

__all__ = ["LocalExecutor", "Session", "Site", "checked_run_id", "new_run_id"]

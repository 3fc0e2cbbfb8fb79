"""What a turn's commands find in their environment, so that they can ask how the run stands."""

import os
import shutil
import sysconfig
from functools import lru_cache

from handrail.address import Address, in_full
from handrail.echo import Show
from handrail.state import Lease


def for_a_turn(run_id: str, db: Address | None, lease: Lease, show: Show | None) -> dict[str, str]:
    env = {
        "HANDRAIL_RUN_ID": run_id,
        "HANDRAIL_DB": in_full(db) if db else "",  # and not that of a run around this one
        "HANDRAIL_TURN_ID": f"{run_id}/{lease.id}",
    }
    if wider := _reaching_handrail(os.environ.get("PATH", os.defpath)):
        env["PATH"] = wider
    if show:  # or a Python command would print nothing until it ends
        env["PYTHONUNBUFFERED"] = "1"
    return env


@lru_cache(maxsize=1)
def _reaching_handrail(path: str) -> str | None:
    """A wider `PATH`, if handrail is not on it, as when it was started by its own path."""
    is_on_it = shutil.which("handrail", path=path)
    return None if is_on_it else os.pathsep.join([path, sysconfig.get_path("scripts")])

"""What a turn's commands find in their environment, so that they can ask how the run stands."""

import os
import shutil
import sysconfig
from pathlib import Path

from handrail.echo import Show
from handrail.state import Lease


def for_a_turn(run_id: str, db: Path | None, lease: Lease, show: Show | None) -> dict[str, str]:
    env = {
        "HANDRAIL_RUN_ID": run_id,
        "HANDRAIL_DB": str(db or ""),  # and not that of a run around this one
        "HANDRAIL_TURN_ID": f"{run_id}/{lease.id}",
    }
    if not shutil.which("handrail"):  # as when it was started from a virtual environment's path
        places = [os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")]
        env["PATH"] = os.pathsep.join(places)
    if show:  # or a Python command would print nothing until it ends
        env["PYTHONUNBUFFERED"] = "1"
    return env

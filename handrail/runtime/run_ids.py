"""A run's id, which names a branch and a file."""

import os
import re
import secrets
from collections.abc import Container
from datetime import datetime
from pathlib import Path

from handrail.errors import InputError

RUN_ID = re.compile(r"(?!.*(\.\.|\.$|\.lock$))\w[\w.-]{0,99}", re.ASCII)


def new_run_id(goal_id: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", goal_id.lower())[:40].strip("-") or "run"
    return f"{name}-{datetime.now():%m%d-%H%M}-{secrets.token_hex(3)}"


def checked_run_id(run_id: str) -> str:
    if not RUN_ID.fullmatch(run_id):
        raise InputError(
            f"the run id {run_id!r} cannot name a branch: "
            "use up to 100 letters, digits, '-', '_' and single dots"
        )
    return run_id


def names_a_file(given: str | os.PathLike[str], run_ids: Container[str]) -> bool:
    """Where either a run or a recording may be given."""
    if not isinstance(given, str) or not RUN_ID.fullmatch(given):
        return True
    return given not in run_ids and (given.endswith(".jsonl") or Path(given).is_file())

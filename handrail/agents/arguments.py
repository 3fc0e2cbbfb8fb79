"""`{writes}` in a command, so that a tool which knows nothing of handrail can be an agent."""

import glob
import os
import re
import subprocess
from collections import defaultdict

from handrail.agents.turn import Turn
from handrail.errors import InputError
from handrail.process import environment
from handrail.state.scopes import GlobIndex, covers

WRITES = "{writes}"
_OF_A_TASK = ("{path}", "{stem}", "{item}")


def require_known_placeholders(role_id: str, arguments: list[str]) -> None:
    for given in arguments:
        if given in _OF_A_TASK or (WRITES in given and given != WRITES):
            raise InputError(
                f"role {role_id!r}: nothing is filled in in {given!r}. In a command, {WRITES} as "
                "an argument of its own stands for the task's files"
            )


def with_files(arguments: list[str], turn: Turn) -> list[str] | None:
    """None if there is no file to give: most tools would then take them all."""
    if WRITES not in arguments:
        return arguments
    if not (files := _files_of(turn)):
        return None
    return [each for given in arguments for each in (files if given == WRITES else [given])]


def _files_of(turn: Turn) -> list[str]:
    index, found = GlobIndex(turn.handoff.writes), defaultdict[str, list[str]](list)
    for path in _present(turn):
        for scope in index.covering(path):
            found[scope].append(path)
    files = list[str]()
    for scope in turn.handoff.writes:
        is_to_be_made = not re.search(r"[*?]|/$", scope)
        files += found[scope] or [scope] * is_to_be_made
    allowed = (path for path in dict.fromkeys(files) if not covers(turn.protected or (), path))
    return [f"./{path}" if path[0] in "-+@" else path for path in allowed]  # or it is a flag


def _present(turn: Turn) -> list[str]:
    """In a clone, without what its setup has left."""
    if turn.protected is None:
        found = glob.glob("**", root_dir=turn.workdir, recursive=True)  # noqa: PTH207
        return sorted(path for path in found if (turn.workdir / path).is_file())
    argv = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z"]
    listed = subprocess.check_output(argv, cwd=turn.workdir, env=environment())
    return os.fsdecode(listed).split("\0")[:-1]

"""What can be known to be wrong before anything is spent."""

import re
import shlex
from collections.abc import Callable

from handrail.errors import InputError
from handrail.runtime.workspace import GitWorkspace
from handrail.state import CheckRun, Goal, Limits, Roster

# A bare name only: `./check.sh` may be a file that a task has yet to write.
_FIRST_COMMAND = re.compile(r"\s*(\w[\w.+-]*)(?:\s+(?!\s*\()|\s*$)")


def require_check_commands(goal: Goal, run: Callable[[str], CheckRun]) -> None:
    """A check that starts with a missing command would fail every attempt, at full price."""
    checks = [(f"task {task.id!r}", task.check) for task in goal.tasks] + [("the goal", goal.check)]
    owners: dict[str, str] = {}
    for owner, check in checks:
        if check and (named := _FIRST_COMMAND.match(check)):
            owners.setdefault(named[1], owner)
    for command, owner in owners.items():
        if not run(f"command -v {shlex.quote(command)}").passed:
            raise InputError(f"the check of {owner} runs {command!r}, which was not found")


def require_fresh_start(workspace: GitWorkspace) -> None:
    repository, guard = workspace.repository, workspace.settings.guard
    with workspace.for_checks.at(repository.start) as clone:
        if guard and not (ran := workspace.run(guard, clone.path)).passed:
            raise InputError(f"the guard is red before any work, so nothing could land: {ran}")


def notices(roster: Roster, limits: Limits, workspace: GitWorkspace | None) -> list[str]:
    """What the user should know before the first turn."""
    said = []
    commands = [role.id for role in roster.roles.values() if role.is_command]
    if commands and (limits.max_tokens or limits.max_usd or limits.max_task_usd):
        said.append(
            f"commands ({', '.join(commands)}) report usage only after a turn, so a cap can be "
            f"passed by what {limits.max_children} such turn(s) use"
        )
    if workspace and workspace.repository.is_dirty():
        said.append("the run starts from HEAD, without the checkout's uncommitted changes")
    return said

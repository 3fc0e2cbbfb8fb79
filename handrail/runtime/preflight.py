"""What can be known to be wrong before anything is spent."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

from handrail.errors import InputError, plural
from handrail.runtime.workspace import GitWorkspace
from handrail.state import CheckRun, CodingCli, Goal, Limits, Roster
from handrail.state.scopes import covers

_FIRST_COMMAND = re.compile(r"\s*([\w./][\w./+-]*)(?:\s+(?!\s*\()|\s*$)")
_INTERPRETER = re.compile(r"python[\d.]*|node|ruby|perl|sh|bash")

Shell = Callable[[str], CheckRun]
"""Runs a command where the checks will run."""


def require_check_commands(goal: Goal, run: Shell) -> None:
    """A check that starts with a missing command would fail every attempt, at full price."""
    checks = [(f"task {task.id!r}", task.check) for task in goal.tasks] + [("the goal", goal.check)]
    owners: dict[str, str] = {}
    for owner, check in checks:
        if check and (named := _FIRST_COMMAND.match(check)):
            owners.setdefault(named[1], owner)
    writes = {glob for task in goal.tasks for glob in task.writes}
    for command, owner in owners.items():
        may_be_written = "/" in command and covers(writes, command.removeprefix("./"))
        if not may_be_written and not run(f"command -v {shlex.quote(command)}").passed:
            raise InputError(f"the check of {owner} runs {command!r}, which was not found")


def require_scripts(roster: Roster, folder: Path, run: Shell) -> None:
    """An interpreter's complaint would pass for a reviewer's finding, or a worker's failure."""
    for role in roster.roles.values():
        if role.is_command and role.agent[1:] and _INTERPRETER.fullmatch(Path(role.agent[0]).name):
            script = os.fspath(role.agent[1])
            if script.startswith("-") or (folder / script).exists():
                continue
            if not run(f"test -e {shlex.quote(script)}").passed:
                raise InputError(
                    f"role {role.id!r} runs the script {script!r}, which was not found"
                )


def require_fresh_start(workspace: GitWorkspace) -> None:
    repository, guard = workspace.repository, workspace.settings.guard
    with workspace.for_checks.at(repository.start) as clone:
        if guard and not (ran := workspace.run(guard, clone.path)).passed:
            raise InputError(f"the guard is red before any work, so nothing could land: {ran}")


def notices(
    goal: Goal, roster: Roster, limits: Limits, workspace: GitWorkspace | None
) -> Iterator[str]:
    """What the user should know before the first turn."""
    has_budget = limits.max_tokens or limits.caps_dollars
    commands = [role.id for role in roster.roles.values() if role.is_command]
    if commands and has_budget:
        yield (
            f"commands ({', '.join(commands)}) report usage only after a turn, so a cap can be "
            f"passed by what {plural(limits.max_children, 'such turn')} can use"
        )
    clis = [role.id for role in roster.roles.values() if isinstance(role.agent, CodingCli)]
    if clis and has_budget:
        yield (
            f"coding CLIs ({', '.join(clis)}) can be stopped only once a model call is over, so a "
            f"cap can be passed by two calls in each of {plural(limits.max_children, 'lane')}"
        )
    if unjudged := [t.id for t in goal.tasks if t.rubric and not roster.reviewers_of(t)]:
        yield f"no reviewer will hold task {unjudged[0]!r} to its rubric"
    if workspace is None:
        if any(task.writes for task in goal.tasks):
            yield "there is no workspace, so nothing checks that agents keep to their writes"
        return
    if workspace.repository.is_dirty():
        yield "the run starts from HEAD, without the checkout's uncommitted changes"
    files = workspace.repository.files() if workspace.settings.protected else []
    for glob in workspace.settings.protected:
        if not any(covers([glob], path) for path in files):
            yield f"the protected glob {glob!r} matches no file yet"

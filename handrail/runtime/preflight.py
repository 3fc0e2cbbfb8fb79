"""Find what is wrong with a run before anything is spent.

What cannot work raises `InputError`. What may surprise the user becomes a notice.
"""

import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from shlex import quote

from handrail.agents.command import uses_prompt
from handrail.errors import InputError, plural
from handrail.models import CheckRun, CodingCli, Goal, Limits, Role, Workspace
from handrail.models.base import normalize_name
from handrail.models.globs import GlobIndex, covers, overlap
from handrail.process.bash import bash
from handrail.process.launcher import find_program
from handrail.runtime.editable_installs import (
    PYTHON,
    ImportGuard,
    require_outside_checkout,
    require_private_setup,
)
from handrail.state import Roster
from handrail.workspace.shell import Shell
from handrail.workspace.workspace import GitWorkspace

_PROBE_SECONDS = 600
_FIRST_WORD = re.compile(r"\s*(?:(?!PATH=)\w+=[\w./:-]* +)*([\w./][\w./+-]*)(?![^\s;&|])(?!\s*\()")
_MAY_FAIL = re.compile(r"\|\||(?<![&>|])&(?![&>])")  # before `||`, or in the background
_INTERPRETER = re.compile(rf"{PYTHON}|node|ruby|perl|sh|bash")
_HAS_MODULE = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"

_Requirement = tuple[str, str]
"""A shell command that must succeed, and the error to raise if it fails."""


def wrapper(workspace: Workspace | None, folder: Path) -> list[str]:
    """Return the workspace's wrapper command, with the full path of its program."""
    if not (workspace and workspace.wrapper):
        return []
    program, *arguments = workspace.wrapper
    if not (found := find_program(program, folder)):
        raise InputError(f"the workspace's wrapper {program!r} was not found")
    return [found, *arguments]


def in_folder(goal: Goal, roles: list[Role], folder: Path, shell: Shell) -> None:
    """Check a run that has no workspace. `roles` are the roles whose agents run in this process."""
    _require_commands(goal, roles, folder, shell, folder, None)


def in_workspace(goal: Goal, roles: list[Role], folder: Path, workspace: GitWorkspace) -> None:
    """Check a run in a clone that is set up. This may add import roots to `workspace.shell`."""
    settings, repository = workspace.settings, workspace.repository
    guard = settings.guard
    checks = _checks_of(goal) | ({guard: "the guard"} if guard else {})
    require_private_setup(settings)
    require_outside_checkout(checks, repository.path)
    with workspace.for_checks.at(repository.start) as clone:

        def probe(command: str, stdin: str) -> CheckRun:
            return replace(workspace.shell, seconds=_PROBE_SECONDS).run(command, clone.path, stdin)

        if settings.wrapper and not (ran := probe("true", "")).passed:
            raise InputError(f"the workspace's wrapper cannot run a command: {ran}")
        imports = ImportGuard(checks, repository, clone.path, probe)
        if roots := imports.import_roots():
            workspace.put_first_on_path(roots)
            imports.require_clones_code()
        _require_commands(goal, roles, folder, workspace.shell, clone.path, settings)


def _checks_of(goal: Goal) -> dict[str, str]:
    """Return each distinct shell check with its owner, in the words that an error uses."""
    owners = [(task.check, f"the check of task {task.id!r}") for task in goal.tasks]
    checks: dict[str, str] = {}
    for check, owner in [*owners, (goal.check, "the check of the goal")]:
        if isinstance(check, str):
            checks.setdefault(check, owner)
    return checks


def _require_commands(
    goal: Goal,
    roles: list[Role],
    folder: Path,
    shell: Shell,
    cwd: Path,
    workspace: Workspace | None,
) -> None:
    """Raise `InputError` for the first check or agent command that could never start in `cwd`."""
    writes, has_setup = goal.all_globs(workspace), workspace and workspace.setup

    def may_be_written(path: str, globs: list[str] = writes) -> bool:
        file = Path(os.path.normpath(cwd / path))
        return file.is_relative_to(cwd) and overlap([str(file.relative_to(cwd))], globs)

    @cache
    def may_be_added(program: str) -> bool:
        folders = [""] if "/" in program else os.get_exec_path()
        # A task can change what the setup installs, and the setup can install anywhere in a clone.
        globs = ["**"] if has_setup and writes else writes
        return any(may_be_written(str(Path(each, program)), globs) for each in folders)

    errors: dict[str, str] = {}
    for check, owner in _checks_of(goal).items():
        for test, fault in _requirements_of_check(check, may_be_added):
            errors.setdefault(test, f"{owner} {fault}")
    errors.update(_requirements_of_roles(roles, folder, may_be_written))
    if not errors:
        return
    script = "".join(
        f"(eval {quote(test)}) </dev/null >/dev/null 2>&1 || {{ echo {number}; exit 1; }}\n"
        for number, test in enumerate(errors)
    )
    ran = replace(shell, seconds=_PROBE_SECONDS).run(quote(bash()), cwd, script)
    if failed := re.search(r"(\d+)\n\Z", ran.output):
        raise InputError(list(errors.values())[int(failed[1])])


def _requirements_of_check(
    check: str, may_be_added: Callable[[str], bool]
) -> Iterator[_Requirement]:
    """Require a command, valid syntax and the first program. The rest shows when the check runs."""
    if not re.search(r"^\s*[^#\s]", check, re.MULTILINE):
        yield "false", "is only a comment, and would always pass"
    yield f"{quote(bash())} -O extglob -n -c {quote(check)}", "has a syntax error; bash reads it"
    first = _FIRST_WORD.match(check)
    if first and not _MAY_FAIL.search(check) and not may_be_added(program := first[1]):
        fault = f"runs {program!r}, which was not found or is not executable"
        hint = ". A clone has only what is committed or set up" if "/" in program else ""
        yield f"command -v {program}", fault + hint


def _requirements_of_roles(
    roles: list[Role], folder: Path, may_be_written: Callable[[str], bool]
) -> Iterator[_Requirement]:
    """Require each agent's script or module, or its interpreter's error would pass for a reply."""
    for role in roles:
        if role.is_command and role.agent[1:] and _INTERPRETER.fullmatch(Path(role.agent[0]).name):
            program, script, *rest = map(os.fspath, role.agent)
            if script == "-m" and rest and re.fullmatch(PYTHON, program):
                name = rest[0].partition(".")[0]
                if not (may_be_written(f"{name}.py") or may_be_written(name)):
                    yield (
                        f"{program} -c {quote(_HAS_MODULE)} {quote(name)}",
                        f"role {role.id!r} runs the module {name!r}, which {program} does not "
                        "have; is the right one first on the PATH?",
                    )
            elif not (script.startswith("-") or (folder / script).exists()):
                fault = f"role {role.id!r} runs the script {script!r}, which was not found"
                yield f"test -e {quote(script)}", fault


def notices(
    goal: Goal, roster: Roster, limits: Limits, workspace: GitWorkspace | None
) -> Iterator[str]:
    """Yield the notices that a new run begins with."""
    yield from goal_notices(goal, roster, limits, workspace.settings if workspace else None)
    if workspace is None:
        return
    if roots := workspace.shell.launcher.import_roots:
        named = ", ".join(root or "." for root in roots)
        yield f"each clone's {named} goes on PYTHONPATH, ahead of any installed copy of the project"
    unwrapped = [
        role.id
        for role in roster.roles.values()
        if not (role.is_command or isinstance(role.agent, CodingCli))
    ]
    if workspace.settings.wrapper and unwrapped:
        yield f"the wrapper is not around {', '.join(unwrapped)}, which run in this process"
    if workspace.repository.is_dirty():
        yield "the run starts from HEAD, without the checkout's uncommitted changes"
    files = workspace.repository.files() if workspace.settings.protected else []
    index = GlobIndex(workspace.settings.protected)
    matched = {glob for path in files for glob in index.covering(path)}
    for glob in workspace.settings.protected:
        if glob not in matched:
            yield f"the protected glob {glob!r} matches no file yet"


def goal_notices(
    goal: Goal, roster: Roster, limits: Limits, workspace: Workspace | None
) -> Iterator[str]:
    """Yield the notices that can be found without reading a repository."""
    yield from _overshoots(roster, limits)
    if unjudged := [t.id for t in goal.tasks if t.rubric and not roster.reviewers_of(t)]:
        yield f"no reviewer will hold task {unjudged[0]!r} to its rubric"
    if idle := _never_called(goal, roster):
        yield f'no task or role names the worker {", ".join(idle)}; a reviewer has lane="reviewer"'
    for name, to in roster.escalations.items():
        first, later = roster.roles[name], roster.roles[to]
        lacks = {
            "gates": first.gates and not later.gates,
            "output": first.output and not later.output,
        }
        for key in filter(lacks.get, lacks):
            yield f"work escalated to {to} need not pass the {key} of {name}; give {to} its own"
    if workspace is None and any(task.writes or task.shares for task in goal.tasks):
        yield "there is no workspace, so nothing checks that agents keep to their writes"
    protected = workspace.protected if workspace else []
    for task in goal.tasks if protected else ():
        if task.writes and all(_is_within(glob, protected) for glob in task.writes):
            yield f"all that task {task.id!r} writes is protected, so it can change nothing"


def _overshoots(roster: Roster, limits: Limits) -> Iterator[str]:
    """Yield by how much a cap can be passed by commands that call a model by a way of their own."""
    capped = [r for r in roster.roles.values() if limits.max_tokens or limits.caps_dollars_of(r.id)]
    if commands := [role.id for role in capped if role.is_command and not uses_prompt(role)]:
        lanes = min(limits.max_children, len(commands) if roster.orchestration else math.inf)
        yield (
            f"calls of commands ({', '.join(commands)}) that bypass the gateway are not measured, "
            "and they report usage only after a turn, so a cap can be "
            f"passed by what {plural(int(lanes), 'such turn')} can use"
        )


def _is_within(glob: str, protected: list[str]) -> bool:
    """Return whether all that the glob matches is protected."""
    # As a path, `**` would be taken for one name.
    return covers(protected, glob.replace("**", "*/*").rstrip("/"))


def _never_called(goal: Goal, roster: Roster) -> list[str]:
    """Return the workers that can get no task, such as a reviewer whose lane was left out."""
    roles, named = roster.roles.values(), {task.role for task in goal.tasks}
    if None in named or roster.coordinator or any(role.splits for role in roles):
        return []
    receivers = (to for role in roles for to in (*role.transfers_to, *role.messages_to))
    reached = {*map(normalize_name, [*receivers, *roster.escalations.values()])}
    return [
        name for name in roster.workers if name not in named and normalize_name(name) not in reached
    ]

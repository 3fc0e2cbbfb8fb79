"""Find what is wrong with a run before anything is spent."""

import os
import posixpath
import re
import shlex
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from shlex import quote

from handrail.errors import InputError, plural
from handrail.models import CheckRun, CodingCli, Goal, Limits, Role, Workspace
from handrail.models.base import normalize_name
from handrail.models.globs import GlobIndex, covers, overlap
from handrail.process.bash import bash
from handrail.runtime.editable_installs import (
    PYTHON,
    Probe,
    Step,
    checks_of,
    import_roots,
    require_own_code,
    steps,
)
from handrail.state import Roster
from handrail.workspace.shell import Shell
from handrail.workspace.workspace import GitWorkspace

_SECONDS_TO_PROBE = 600
_EDITABLE = re.compile(
    rf"(pip[\d.]*|{PYTHON.pattern} -m pip) (\S+ )*install (\S+ )*(-[a-zA-Z]*e|--editable) [^/~]"
)


def wrapper(workspace: Workspace | None, folder: Path) -> list[str]:
    if not (workspace and workspace.wrapper):
        return []
    program, *arguments = workspace.wrapper
    found = shutil.which(folder / Path(program).expanduser() if "/" in program else program)
    if found is None:
        raise InputError(f"the workspace's wrapper {program!r} was not found")
    return [str(Path(found).absolute()), *arguments]


def in_folder(goal: Goal, roles: list[Role], folder: Path, shell: Shell) -> None:
    """`roles` are those whose agents run here."""
    probe = replace(shell, seconds=_SECONDS_TO_PROBE)
    require_commands(goal, roles, folder, partial(probe.run, cwd=folder))


def in_workspace(
    goal: Goal, roles: list[Role], folder: Path, workspace: GitWorkspace, *, has_begun: bool
) -> None:
    """In a clone, which the setup has prepared. It may change the workspace's `shell`."""
    _require_private_setup(workspace.settings)
    repository, guard = workspace.repository, workspace.settings.guard
    checks = checks_of(goal, guard)
    with workspace.for_checks.at(repository.start) as clone:

        def probe(command: str, stdin: str = "") -> CheckRun:
            return replace(workspace.shell, seconds=_SECONDS_TO_PROBE).run(
                command, clone.path, stdin
            )

        if workspace.settings.wrapper and not (ran := probe("true")).passed:
            raise InputError(f"the workspace's wrapper cannot run a command: {ran}")
        workspace.put_first_on_path(roots := import_roots(checks, repository, probe))
        require_own_code(checks, repository, probe, has_roots=bool(roots))
        require_commands(goal, roles, folder, probe)
        if guard and not has_begun and not (ran := workspace.shell.run(guard, clone.path)).passed:
            raise InputError(f"the guard is red before any work, so nothing could land: {ran}")


def _require_private_setup(settings: Workspace) -> None:
    """Only where the pip is plainly the user's own."""
    plain = (" ".join(step.words) for step in steps(settings.setup or "") if not step.setting)
    if not settings.wrapper and any(map(_EDITABLE.match, plain)):
        raise InputError(
            "the workspace's setup would point your own Python environment at each clone in turn, "
            "and leave it broken. Leave the editable install out, as checks import their clone's "
            "code without it; or make a venv in the clone"
        )


_INTERPRETER = re.compile(rf"{PYTHON.pattern}|node|ruby|perl|sh|bash")
_TEST_FILE = re.compile(r"([\w./][\w./-]*\.py)(::.*)?")
_HAS_MODULE = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"

Need = tuple[str, str]
"""A shell command that must succeed, and what is wrong if it does not."""


def require_commands(goal: Goal, roles: list[Role], folder: Path, probe: Probe) -> None:
    writes = list({*goal.writes, *(glob for task in goal.tasks for glob in task.writes)})

    def may_be_written(path: str) -> bool:
        return overlap([posixpath.normpath(path)], writes)

    needs: dict[str, str] = {}
    for check, owner in checks_of(goal).items():
        for test, fault in _needs_of_check(check, may_be_written):
            needs.setdefault(test, f"{owner} {fault}")
    needs.update(_needs_of_roles(roles, folder, may_be_written))
    if not needs:
        return
    script = "".join(
        f"(eval {quote(test)}) </dev/null >/dev/null 2>&1 || {{ echo {place}; exit 1; }}\n"
        for place, test in enumerate(needs)
    )
    if place := re.search(r"(\d+)\n\Z", probe(quote(bash()), stdin=script).output):
        raise InputError(list(needs.values())[int(place[1])])


def _needs_of_check(check: str, may_be_written: Callable[[str], bool]) -> Iterator[Need]:
    if not re.search(r"^\s*[^#\s]", check, re.MULTILINE):
        yield "false", "is only a comment, and would always pass"
    yield f"{quote(bash())} -O extglob -n -c {quote(check)}", "has a syntax error; bash reads it"
    for step in steps(check):
        for path, test, fault in _needs_of_step(step):
            if path is None or (
                step.is_first and not may_be_written(posixpath.join(step.folder, path))
            ):
                yield step.setting + test, fault
            elif step.program in ("cd", "."):  # what follows depends on it
                return


def _needs_of_step(step: Step) -> Iterator[tuple[str | None, str, str]]:
    """Each with the path that it is about, if a task could make that."""
    program, *arguments = step.words
    name = posixpath.basename(program)
    if program == "set":
        yield None, shlex.join(step.words), f"uses {shlex.join(step.words)!r}, which bash lacks"
    elif "/" not in program:
        yield None, f"command -v {quote(program)}", f"runs {program!r}, which was not found"
    else:
        yield _file(program, "-e", "runs")
        yield program, f"test -x {_expanded(program)}", f"runs {program!r}, which is not executable"
    if PYTHON.fullmatch(name) and arguments[:1] == ["-m"] and arguments[1:]:
        name, arguments = arguments[1].partition(".")[0], arguments[2:]
        if step.is_first:
            yield None if name == "pytest" else f"**/{name}*/**", *_module(program, name)
    elif _INTERPRETER.fullmatch(name) or program in ("cd", "."):
        if arguments and re.fullmatch(r"[\w./][\w./ -]*\.\w+|[\w./ -]*/[\w./ -]*", arguments[0]):
            yield _file(arguments[0], "-e", "needs")
        elif program == "cd" and arguments and re.fullmatch(r"\w[\w.-]*", arguments[0]):
            yield _file(arguments[0], "-d", "needs")
    if name == "pytest":
        for before, argument in zip(["", *arguments], arguments, strict=False):
            is_value = before.startswith(("--", ">")) or before in ("-k", "-m", "-p", "-c", "-o")
            if (named := _TEST_FILE.fullmatch(argument)) and not is_value:
                yield _file(named[1], "-e", "needs")


def _module(python: str, name: str) -> Need:
    test = f"{_expanded(python)} -c {quote(_HAS_MODULE)} {quote(name)}"
    return test, f"runs the module {name!r}, which {python} does not have"


def _file(path: str, flag: str, verb: str) -> tuple[str, str, str]:
    fault = f"{verb} {path!r}, which was not found. A clone has only what is committed or set up"
    return path, f"test {flag} {_expanded(path)}", fault


def _expanded(path: str) -> str:
    return f"~/{quote(path[2:])}" if path.startswith("~/") else quote(path)


def _needs_of_roles(
    roles: list[Role], folder: Path, may_be_written: Callable[[str], bool]
) -> Iterator[Need]:
    """An interpreter's complaint would pass for a reviewer's finding, or a worker's failure."""
    for role in roles:
        if role.is_command and role.agent[1:] and _INTERPRETER.fullmatch(Path(role.agent[0]).name):
            program, script, *rest = map(os.fspath, role.agent)
            if script == "-m" and rest and PYTHON.fullmatch(program):
                test, fault = _module(program, name := rest[0].partition(".")[0])
                if not (may_be_written(f"{name}.py") or may_be_written(name)):
                    yield test, f"role {role.id!r} {fault}; is the right one first on the PATH?"
            elif not (script.startswith("-") or (folder / script).exists()):
                fault = f"role {role.id!r} runs the script {script!r}, which was not found"
                yield f"test -e {quote(script)}", fault


def _overshoots(roster: Roster, limits: Limits) -> Iterator[str]:
    """By how much a cap can be passed, where an agent cannot be metered call by call."""
    capped = [r for r in roster.roles.values() if limits.max_tokens or limits.caps_dollars_of(r.id)]

    def lanes(roles: list[str]) -> int:
        return min(limits.max_children, len(roles)) if roster.orchestration else limits.max_children

    if commands := [role.id for role in capped if role.is_command]:
        yield (
            f"commands ({', '.join(commands)}) report usage only after a turn, so a cap can be "
            f"passed by what {plural(lanes(commands), 'such turn')} can use"
        )
    if clis := [role.id for role in capped if isinstance(role.agent, CodingCli)]:
        yield (
            f"coding CLIs ({', '.join(clis)}) can be stopped only once a model call is over, so a "
            f"cap can be passed by two calls in each of {plural(lanes(clis), 'lane')}"
        )


def _is_within(glob: str, protected: list[str]) -> bool:
    """`**` could be taken for one name."""
    return covers(protected, glob.replace("**", "*/*").rstrip("/"))


def _never_called(goal: Goal, roster: Roster) -> list[str]:
    """As a reviewer is, whose lane was left out."""
    roles, named = roster.roles.values(), {task.role for task in goal.tasks}
    if None in named or roster.coordinator or any(role.splits for role in roles):
        return []
    reached = {
        normalize_name(to) for role in roles for to in (*role.transfers_to, *role.messages_to)
    }
    return [
        name for name in roster.workers if name not in named and normalize_name(name) not in reached
    ]


def from_the_goal(
    goal: Goal, roster: Roster, limits: Limits, workspace: Workspace | None
) -> Iterator[str]:
    """Those that need no look at a repository."""
    yield from _overshoots(roster, limits)
    if unjudged := [t.id for t in goal.tasks if t.rubric and not roster.reviewers_of(t)]:
        yield f"no reviewer will hold task {unjudged[0]!r} to its rubric"
    if idle := _never_called(goal, roster):
        yield f'no task or role names the worker {", ".join(idle)}; a reviewer has lane="reviewer"'
    if workspace is None and any(task.writes for task in goal.tasks):
        yield "there is no workspace, so nothing checks that agents keep to their writes"
    protected = workspace.protected if workspace else []
    for task in goal.tasks if protected else ():
        if task.writes and all(_is_within(glob, protected) for glob in task.writes):
            yield f"all that task {task.id!r} writes is protected, so it can change nothing"


def notices(
    goal: Goal, roster: Roster, limits: Limits, workspace: GitWorkspace | None
) -> Iterator[str]:
    yield from from_the_goal(goal, roster, limits, workspace.settings if workspace else None)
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

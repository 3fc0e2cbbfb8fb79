"""A check that cannot start would fail every attempt, at full price. None is run to find out."""

import os
import posixpath
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from shlex import quote

from handrail.errors import InputError
from handrail.process.bash import bash
from handrail.runtime.preflight.steps import PYTHON, Probe, Step, checks_of, steps
from handrail.state import Goal, Role
from handrail.state.scopes import overlap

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

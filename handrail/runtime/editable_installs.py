"""Make checks import the clone's code, not an installed copy of the project.

So the checks' interpreters are asked where they find the project's modules. If that is elsewhere,
the clone's own folders go first on `PYTHONPATH`, and a check that undoes this is refused. Where a
check does not show its interpreter, as `make test` does not, all likely ones are asked.
"""

import json
import os
import posixpath
import re
import shlex
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from shlex import quote
from typing import NamedTuple, Protocol

from handrail.errors import InputError
from handrail.models import CheckRun, Goal
from handrail.workspace.repository import Repository

PYTHON = re.compile(r"(python|pypy)[\d.]*")

_TOKEN = re.compile(
    r"""&&|\|\||[;|\n&()]|(?:[<>]&|[^\s'"\\;|&()]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+""", re.DOTALL
)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_PROGRAM = re.compile(r"[\w./~\[][\w./+ -]*")
_KEYWORDS = {
    *("if", "for", "while", "until", "case", "function", "[[", "time"),
    *("eval", "exec", "exit", "alias", "declare", "pushd"),
}
SETTINGS = {"cd", ".", "export", "set", "unset"}
INERT = {"test", "[", "true", "echo", "printf", "grep"}
_JUDGES = {"pytest", "ruff", "mypy", "pyright", "flake8", "pylint", "black", "isort", "eslint"}


class Probe(Protocol):
    """Runs a command where the checks will run."""

    def __call__(self, command: str, *, stdin: str = "") -> CheckRun: ...


class Step(NamedTuple):
    setting: str
    """Shell text that gives what follows it the step's folder and environment."""
    folder: str
    words: list[str]
    is_first: bool
    """Whether nothing before it could have made a file that it needs."""

    @property
    def program(self) -> str:
        return self.words[0]


def checks_of(goal: Goal, guard: str | None = None) -> dict[str, str]:
    """Each distinct check, with whose it is."""
    owners = [(task.check, f"the check of task {task.id!r}") for task in goal.tasks]
    found: dict[str, str] = {}
    for check, owner in [*owners, (goal.check, "the check of the goal")]:
        if check:
            found.setdefault(check, owner)
    if guard:
        found[guard] = "the guard"
    return found


def steps(check: str, setting: str = "", folder: str = ".") -> Iterator[Step]:
    is_first = True
    for raw, ending in _simple_commands(check):
        exports, raw = _unwrapped(raw)
        if not raw:
            setting += exports
            continue
        words = shlex.split(" ".join(raw))
        if not words or words[0] in _KEYWORDS or not _PROGRAM.fullmatch(words[0]):
            return
        words[0] = "." if words[0] == "source" else words[0]
        yield Step(setting + exports, folder, words, is_first)
        if words[0] in ("sh", "bash") and words[2:] and re.fullmatch("-[eux]*c", words[1]):
            for step in steps(words[2], setting + exports, folder):
                yield step._replace(is_first=is_first and step.is_first)
        if words[0] in SETTINGS:
            if not is_first:
                return
            setting += f"{' '.join(raw)} && "
            folder = posixpath.join(folder, words[-1]) if words[0] == "cd" else folder
        elif {"install", "sync", "ci"}.intersection(words):
            return
        elif ending != "|" and (_may_make_files(words) or ">" in "".join(raw)):
            is_first = False


def _may_make_files(words: list[str]) -> bool:
    name = words[2] if words[1:2] == ["-m"] and words[2:] else posixpath.basename(words[0])
    return words[0] not in INERT and name not in _JUDGES


def _unwrapped(raw: list[str]) -> tuple[str, list[str]]:
    """Shell text for what is put in a command's environment, and the command past `timeout`."""
    exports = ""
    while True:
        match raw:
            case [word, *_] if _ASSIGNMENT.match(word):
                exports, raw = f"{exports}export {word} && ", raw[1:]
            case ["env", "-i", *raw]:
                exports += "unset PYTHONPATH && "
            case ["timeout", seconds, _, *_] if seconds[0].isdigit():
                raw = raw[2:]
            case ["env" | "nice" | "nohup", word, *_] if word[0] != "-":
                raw = raw[1:]
            case _:
                return exports, raw


def _simple_commands(check: str) -> Iterator[tuple[list[str], str]]:
    """Each as its words, still quoted, and the operator that ends it."""
    raw: list[str] = []
    for token in [*_TOKEN.findall(check.replace("\\\n", "")), ";"]:
        if token in ("&&", ";", "|", "\n"):
            if raw:
                yield raw, token
            raw = []
        elif token in ("||", "&", "(", ")"):  # it may fail, or is no command at all
            return
        elif token.startswith("#") or re.search(r"`|\$\(|\$$|^\d*<<", token):
            if raw and not _ASSIGNMENT.match(raw[-1]):
                yield raw, ";"
            return
        else:
            raw.append(token)


_DEEPEST_ROOT = 3  # as in `packages/api/src`
_LAUNCHERS = ("pytest", "py.test", "coverage")

# It runs in the user's Python, whatever its version. Looking for a top-level name imports nothing.
_WHERE_FOUND = """
import importlib.util, json, os, sys
checkout, modules, has_cwd = json.load(sys.stdin)
sys.path[:] = [entry for entry in sys.path if entry or has_cwd]
strays = {}
for root, name, is_package in modules:
    try:
        spec = importlib.util.find_spec(name)
        found = os.path.realpath((list(spec.submodule_search_locations or []) or [spec.origin])[0])
    except Exception:
        continue
    theirs = os.path.normpath(os.path.join(checkout, root, name))
    is_copy = is_package and os.path.basename(root) == "src" and "-packages" in found
    if found in (theirs, theirs + ".py") or is_copy:
        strays.setdefault(root, [name, found])
print("\\nstrays " + json.dumps(strays))
"""


def import_roots(checks: dict[str, str], repository: Repository, probe: Probe) -> list[str]:
    """The folders, from the repository's root, whose modules a check would take from elsewhere."""
    roots = {root for _, root, _ in _strays(checks, repository, probe)}
    if not all(_interpreter(step) for check in checks for step in _commands(check)):
        # The project may be installed for an interpreter that is nowhere in sight.
        files = repository.files()
        is_installable = not {"pyproject.toml", "setup.py"}.isdisjoint(files)
        for root, _, is_package in _modules(files):
            if (is_package and root == "src") or (is_installable and not root):
                roots.add(root)
    return sorted(roots)


def require_own_code(
    checks: dict[str, str], repository: Repository, probe: Probe, *, has_roots: bool
) -> None:
    for check, owner in checks.items():
        for step in steps(check):
            flag = "-C" if step.program == "make" else "cd"
            folders = [path for word, path in pairwise(step.words) if word == flag]
            if any(_is_in(path, repository.path) for path in folders):
                raise InputError(f"{owner} changes to your checkout, where the work is not")
    for owner, root, (name, found) in _strays(checks, repository, probe) if has_roots else ():
        raise InputError(
            f"{owner} would import {name!r} from {found}, and not from the work in its clone. "
            f"Put {root or '.'!r} first on the PYTHONPATH that it sets, and give Python no -I or -E"
        )


def _is_in(path: str, checkout: Path) -> bool:
    return path.startswith("/") and Path(path).resolve().is_relative_to(checkout)


def _strays(
    checks: dict[str, str], repository: Repository, probe: Probe
) -> Iterator[tuple[str, str, list[str]]]:
    if not checks or not (modules := _modules(repository.files())):
        return
    owners: dict[tuple[str, bool], str] = {}
    for check, owner in checks.items():
        for step in _commands(check):
            known = _interpreter(step)
            for each in [known] if known else _likely_interpreters(step, repository.path):
                owners.setdefault(each, owner)
    for (python, has_cwd), owner in owners.items():
        asked = json.dumps([str(repository.path), modules, has_cwd])
        _, is_said, said = probe(
            f"{python} -c {quote(_WHERE_FOUND)}", stdin=asked
        ).output.rpartition("\nstrays ")
        for root, where in json.loads(said.splitlines()[0]).items() if is_said else ():
            yield owner, root, where


def _commands(check: str) -> list[Step]:
    found = [step for step in steps(check) if step.program not in SETTINGS]
    return [s for s in found or [Step("", ".", [check], is_first=True)] if s.program not in INERT]


def _interpreter(step: Step) -> tuple[str, bool] | None:
    """The Python that the step names, and whether that looks in the current folder."""
    name = posixpath.basename(step.program)
    if PYTHON.fullmatch(name):
        flags = [word for word in step.words[1:3] if word in ("-I", "-E")]
        has_cwd = bool({"-m", "-c"}.intersection(step.words[1:4]))
        return step.setting + " ".join([quote(step.program), *flags]), has_cwd
    if name in _LAUNCHERS:
        beside = f'"$(dirname "$(command -v {quote(step.program)})")/python3"'
        return f'{step.setting}"$(command -v {beside} || echo python3)"', False
    return None


def _likely_interpreters(step: Step, checkout: Path) -> Iterator[tuple[str, bool]]:
    """That on the PATH, those in the checkout, and those that the step's script names."""
    names = ["Makefile"] if step.program == "make" else step.words[:2]
    scripts = (checkout / step.folder / name for name in names if re.fullmatch(r"[\w./-]+", name))
    text = " ".join(step.words) + "".join(
        script.read_text(errors="replace")
        for script in scripts
        if script.is_relative_to(checkout) and script.is_file()
    )
    homes = {*checkout.iterdir(), *map(Path, re.findall(r"(/[\w./-]+)/bin\b", text))}
    pythons = [
        str(home / "bin/python") for home in homes if os.access(home / "pyvenv.cfg", os.R_OK)
    ]
    paths = re.findall(r"\bPYTHONPATH=([\w./:-]+)\s", text)
    for export in ["", *(f"export PYTHONPATH={path} && " for path in paths)]:
        for python in ["python3", *sorted(pythons)]:
            yield f"{step.setting}{export}{quote(python)}", bool(export)


def _modules(files: list[str]) -> list[tuple[str, str, bool]]:
    """Each name that could be imported from some folder, and whether it is a plain package."""
    sources = {path for path in files if path.endswith(".py")}
    found = set()
    for path in sources:
        parts = path.removesuffix(".py").split("/")
        for depth, name in enumerate(parts[: _DEEPEST_ROOT + 1]):
            root = "/".join(parts[:depth])
            is_package = posixpath.join(root, name, "__init__.py") in sources
            if name.isidentifier() and not name.startswith("__"):
                found.add((root, name, is_package))
            if is_package:
                break
    return sorted(found)

"""The plain commands that a check opens with. Where the shell gets clever, the reading stops."""

import posixpath
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from handrail.state import CheckRun, Goal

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

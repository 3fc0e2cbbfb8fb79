"""Make checks test the clone's code, and not a checkout of the user's or an installed copy.

The Pythons that a check is likely to run are asked where they find the project's modules. If that
is outside the clone, the clone's own folders go first on `PYTHONPATH`. Then they are asked again,
and a check that would still import the other copy is refused.

Checks are searched with patterns, and are neither parsed nor run.
"""

import json
import os
import posixpath
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from handrail.errors import InputError
from handrail.models import CheckRun, Workspace
from handrail.workspace.repository import Repository

Probe = Callable[[str, str], CheckRun]
"""Runs a shell command, with this standard input, in the place where the checks will run."""

PYTHON = r"(?:python|pypy)[\d.]*"

_COMMAND = re.compile(r"[^;&|\s][^;&|\n]*")
_NOT_PYTHON = re.compile(r"(test|\[|true|echo|printf|grep|cd|export|set)(\s|$)(?!.*(\$\(|`))")
_PYTHON_CALL = re.compile(
    r"""(?<![^\s'"=(])(?P<folder>(?<=['"])/[\w ./-]*/|(?:~|\$HOME|\$PWD)?[\w./-]*/)?"""
    rf"""(?:(?P<python>{PYTHON})|(?P<tool>pytest|py\.test|coverage))(?![^\s'")])['"]?"""
    r"(?P<flags>(?: +-[BEIOPbqsu]+)*)(?P<rest>.*)"
)
# A word whose value is known, and which runs nothing when bash expands it.
_LITERAL = r"[\w./:~+@-]|\$\{?(?:PWD|HOME|PATH|PYTHONPATH)\b\}?"
_WORD = rf"""(?:{_LITERAL}|'[^'\n]*'|"(?:{_LITERAL}| )*")*(?![^\s;&|)])"""
_CLEARS_PATH = re.compile(r"\benv +(?:-i|-u +PYTHONPATH)\b")
# What changes which Python starts, or where it looks. These are run again before it is asked.
_SETTING = re.compile(
    rf"(?<![\w./-])(?:(?:cd +|PATH=|PYTHONPATH=){_WORD}|unset +PYTHONPATH"
    r"|(?:source|\.) +[\w./~-]+/activate\b)"
)
_FOLDER = re.compile(r"""(?:\bcd|\bmake\b[^;&|\n]*? -C) +('[^']+'|"[^"]+"|[^\s;&|)'"]+)""")
_UV_RUN = re.compile(r"\buv run\b(?!.*--(active|no-))")  # it installs the clone in a new venv
_EDITABLE_INSTALL = re.compile(
    rf"""(^|[;&|(\n'"])\s*(\w+=\S* |env |timeout \S+ )*(pip[\d.]*|{PYTHON} -m pip) ([^;&|\n]* )?"""
    r"""install ([^;&|\n]* )?(-[a-zA-Z]*e|--editable)[ =](?!['"]?([/~]|git\+))"""
)
_OTHER_ENVIRONMENT = re.compile(
    r"activate|\bPATH=|\bsource |(^|[;&\n])\s*\. |\bcd ['\"]?[/~]|--(python|prefix|target)\b"
)
_DEEPEST_ROOT = 3  # as in `packages/api/src`

# This runs in the user's Python, whatever its version. Finding a top-level name imports nothing.
_FIND_MODULES = """
import importlib.util, json, os, re, sys
MARKS = ".git", "pyproject.toml", "setup.py"
checkout, clone, modules, first = json.load(sys.stdin)
sys.path[:] = [entry or first for entry in sys.path if entry or first]
outside = {}
for root, name, is_package in modules:
    try:
        spec = importlib.util.find_spec(name)
        found = os.path.realpath((list(spec.submodule_search_locations or []) or [spec.origin])[0])
    except Exception:
        continue
    path, inner = re.sub(r"\\.py$", "", found), os.path.join("/", root, name)
    top = path[: -len(inner)] if path.endswith(inner) else clone
    # A wrapper may show the clone at another path.
    is_own = top == clone or (os.getcwd() + "/").startswith(top + "/")
    is_another = not is_own and any(os.path.exists(top + "/" + each) for each in MARKS)
    is_copy = is_package and os.path.basename(root) in ("", "src") and "-packages" in found
    if top == checkout or is_another or is_copy:
        outside.setdefault(root, [name, found])
print("\\noutside " + json.dumps(outside))
"""


class _Python(NamedTuple):
    command: str
    """Shell text that starts it in the folder and the environment that the check gives it."""
    first_on_path: str | None = None
    """The folder that Python itself puts first: the script's, or the current one for `-m`."""


class ImportGuard:
    """Finds where checks would import the project from. `checks` maps each to its owner."""

    def __init__(
        self, checks: dict[str, str], repository: Repository, clone: Path, probe: Probe
    ) -> None:
        self._checks, self._checkout, self._probe = checks, repository.path, probe
        self._clone = clone.resolve()
        self._files = repository.files() if checks else []
        self._modules = _modules(self._files)
        self._pythons: dict[_Python, str] = {}
        for check, owner in checks.items() if self._modules else ():
            for python in _likely_pythons(check, clone):
                self._pythons.setdefault(python, owner)

    def import_roots(self) -> list[str]:
        """Return the folders of the project that must go first on `PYTHONPATH`."""
        commands, roots = {python.command for python in self._pythons}, set()
        if self._modules and any(map(_may_hide_python, self._checks)):
            homes = [f for f in self._checkout.iterdir() if os.access(f / "pyvenv.cfg", os.R_OK)]
            commands |= {"python3", *(shlex.quote(f"{home}/bin/python") for home in homes)}
            # The project may also be installed for a Python that cannot be found from here.
            is_installable = not {"pyproject.toml", "setup.py"}.isdisjoint(self._files)
            for root, _, is_package in self._modules:
                if (is_package and root == "src") or (is_installable and not root):
                    roots.add(root)
        return sorted(roots.union(*(self._found_outside(_Python(each)) for each in commands)))

    def require_clones_code(self) -> None:
        """Raise `InputError` if a check would import another copy, in spite of `PYTHONPATH`."""
        for python, owner in self._pythons.items():
            for root, (name, found) in self._found_outside(python).items():
                raise InputError(
                    f"{owner} would import {name!r} from {found}, and not from the work in its "
                    f"clone. Put {root or '.'!r} first on the PYTHONPATH that it sets, and give "
                    "Python no -I or -E"
                )

    def _found_outside(self, python: _Python) -> dict[str, list[str]]:
        """Return, by root, a module that this Python finds outside the clone, and its path."""
        folders = str(self._checkout), str(self._clone)
        question = json.dumps([*folders, self._modules, python.first_on_path])
        ran = self._probe(f"{python.command} -c {shlex.quote(_FIND_MODULES)}", question)
        _, has_answered, answer = ran.output.rpartition("\noutside ")
        return dict(json.loads(answer.splitlines()[0])) if has_answered else {}


def require_outside_checkout(checks: dict[str, str], checkout: Path) -> None:
    """Raise `InputError` if a check goes to the user's checkout with `cd` or `make -C`."""
    for check, owner in checks.items():
        for folder in _folders(check):
            if folder.is_absolute() and folder.resolve().is_relative_to(checkout):
                raise InputError(
                    f"{owner} changes to your checkout, {folder}, but the work is in a clone. "
                    "A check starts in the clone's top folder, so give it a relative path"
                )


def require_private_setup(settings: Workspace) -> None:
    """Raise `InputError` if the setup makes an editable install with the user's own pip."""
    install = None if settings.wrapper else _EDITABLE_INSTALL.search(settings.setup or "")
    if install and not _OTHER_ENVIRONMENT.search(install.string[: install.end()]):
        raise InputError(
            "the workspace's setup would point your own Python environment at each clone in turn, "
            "and leave it broken. Leave the editable install out, as checks import their clone's "
            "code without it; or make a venv in the clone"
        )


def _likely_pythons(check: str, clone: Path) -> Iterator[_Python]:
    """Yield each Python that the check or its scripts name, after the settings that precede it."""
    text = _CLEARS_PATH.sub("env unset PYTHONPATH", _with_scripts(check, clone))
    if _may_hide_python(check) and not _PYTHON_CALL.search(text):
        text += "\npython3"
    for command in _COMMAND.finditer(text):
        call = _PYTHON_CALL.search(command[0])
        if not call and re.search(r"PYTHONPATH\S* +[^\s=:?+]", command[0]):
            call = _PYTHON_CALL.search("python3")  # a program that is given a path may be Python
        has_own_venv = _UV_RUN.search(command[0]) and (clone / "pyproject.toml").exists()
        if call and not (has_own_venv or _NOT_PYTHON.match(command[0])):
            # Each recipe line of a Makefile has a shell of its own.
            before = re.sub(r"(?m)^\t.*\n", "", text[: command.end()])
            settings = "".join(f"{setting}; " for setting in _SETTING.findall(before))
            yield _Python(f"set -a +e; {settings}{_interpreter(call)}", _first_on_path(call))


def _interpreter(call: re.Match[str]) -> str:
    folder = (call["folder"] or "").replace(" ", "\\ ")
    if call["python"]:
        return f"{folder}{call['python']}{call['flags']}"
    beside = f'"$(dirname "$(command -v {folder}{call["tool"]})")/python3"'
    return f'"$(command -v {beside} || echo python3)"'


def _first_on_path(call: re.Match[str]) -> str | None:
    if call["tool"] in ("pytest", "py.test"):
        return None
    target = re.search(r"(?:^| -)[mc]\b| ([\w./-]+\.py)\b", call["rest"])
    return (posixpath.dirname(target[1] or "") or ".") if target else None


def _may_hide_python(check: str) -> bool:
    """Return whether the check runs a program, such as `make`, that may start some Python."""
    commands = _COMMAND.findall(check)
    return not all(_PYTHON_CALL.match(each) or _NOT_PYTHON.match(each) for each in commands)


def _with_scripts(check: str, clone: Path) -> str:
    """Return the check with the text of each script or Makefile after the command that names it."""

    def with_text(command: re.Match[str]) -> str:
        words = [] if _NOT_PYTHON.match(command[0]) else re.findall(r"[\w./-]+", command[0])
        names = ["Makefile" if word == "make" else word for word in words]
        files = [clone / folder / name for folder in [Path(), *_folders(check)] for name in names]
        scripts = [f for f in files if f.suffix in ("", ".sh") and f.is_relative_to(clone)]
        return "\n".join([command[0], *map(_script_text, scripts)])

    text = _COMMAND.sub(with_text, check.replace("\\\n", " "))
    return re.sub(r"(?m)(^|[ \t])#.*", "", text).replace("\\\n", " ")


def _script_text(file: Path) -> str:
    with suppress(OSError):
        if file.is_file() and not _PYTHON_CALL.match(file.name):
            return "" if "\0" in (text := file.read_text(errors="replace")) else text
    return ""


def _folders(check: str) -> list[Path]:
    words = (word.strip("'\"") for word in _FOLDER.findall(check))
    return [Path(word).expanduser() if word.startswith("~/") else Path(word) for word in words]


def _modules(files: list[str]) -> list[tuple[str, str, bool]]:
    """Return each importable name as its root folder, the name, and whether it is a package."""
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

"""Expand a task with `each` into one task per match, and quote each match safely in its check."""

import glob
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, lru_cache, partial
from itertools import groupby, islice
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from handrail.errors import InputError, unknown
from handrail.models.base import MAX_GOAL_BYTES, QUOTED, explain, size_of
from handrail.models.globs import GlobIndex
from handrail.models.goal import MAX_TASKS
from handrail.spec.schema import TaskSpec
from handrail.workspace.repository import Repository

_NAMES = ("path", "stem", "item")
_PLACEHOLDER = re.compile(r"\{\{(\w+)\}\}|(?<!\$)\{([A-Za-z]\w*)\}")
_TEXTS = ("id", "brief", "rubric", "role", "check")
_LISTS = ("writes", "after")
_PROSE = ("brief", "rubric")
_MAX_PLACEHOLDERS = 100
_TOO_LARGE = f"written out, the tasks would have more than {MAX_GOAL_BYTES:,} bytes of text"


@dataclass
class _Allowance:
    """What is left of a goal's limits. It is counted before the tasks are built, to fail early."""

    tasks: int = MAX_TASKS
    size: int = MAX_GOAL_BYTES

    def take(self, tasks: int, size: int) -> None:
        self.tasks -= tasks
        self.size -= size
        if self.tasks < 0:
            raise ValueError(f"each: it gives more tasks than the {MAX_TASKS:,} that a run takes")
        if self.size < 0:
            raise ValueError(f"each: {_TOO_LARGE}")


def expand_tasks(tasks: list[TaskSpec], folder: Path, repo: Path | None) -> list[TaskSpec]:
    """Return the tasks with each `each` expanded. In a workspace, globs match committed files."""
    list_committed = cache(partial(_committed, repo))  # git is asked only if there is a glob
    search = cache(partial(_find_paths, root=repo or folder, files=list_committed))
    allowance = _Allowance(tasks=MAX_TASKS - sum(task.each is None for task in tasks))
    matches: dict[int, dict[str, bool]] = {}
    for index, task in enumerate(tasks):
        if task.each is not None:
            with _errors_in_task(index):
                matches[index] = _matches_of(task, search)
                allowance.take(len(matches[index]), _expanded_size(task, matches[index]))
    groups = [[task] for task in tasks]
    # An `after` that names a task with `each` waits for all the tasks that it expands to.
    ids: dict[str, list[str]] = {}
    for index, found in matches.items():
        with _errors_in_task(index):
            groups[index] = _expand(tasks[index], found)
        ids.setdefault(tasks[index].id, []).extend(made.id for made in groups[index])
    sizes = {name: size_of(made) for name, made in ids.items()}
    for index, group in enumerate(groups):
        allowance.size -= sum(sizes.get(name, 0) for task in group for name in task.after)
        if allowance.size < 0:
            raise InputError(f"tasks[{index}].after: {_TOO_LARGE}; put one task in between")
    return [_expand_after(task, ids) for group in groups for task in group]


@contextmanager
def _errors_in_task(index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        problem = explain(error) if isinstance(error, ValidationError) else error
        raise InputError(f"tasks[{index}].{problem}") from None


def _expand_after(task: TaskSpec, ids: dict[str, list[str]]) -> TaskSpec:
    after = [each for name in task.after for each in ids.get(name, [name])]
    return task if after == task.after else task.model_copy(update={"after": after})


def _matches_of(task: TaskSpec, search: Callable[[str], list[str]]) -> dict[str, bool]:
    """Return a dict from each match of the task to whether it is a file that a glob found."""
    fields = task.model_dump(exclude_unset=True, exclude={"each"})
    # In a list of things that are not paths, a `*` is just a character.
    uses_paths = re.search(r"\{(path|stem)\}", str(fields))
    matches: dict[str, bool] = {}
    entries = [task.each] if isinstance(task.each, str) else task.each or ()
    for is_exclusion, group in groupby(entries, lambda entry: bool(uses_paths) and entry[0] == "!"):
        if is_exclusion:
            _exclude([entry[1:] for entry in group], matches)
            continue
        for entry in dict.fromkeys(group):
            if isinstance(task.each, str):  # a plain word is a list of one
                is_glob = bool(uses_paths or re.search(r"[*?\[./]", entry))
            else:
                is_glob = bool(uses_paths and re.search(r"[*?]", entry))
            matches |= dict.fromkeys(search(entry) if is_glob else [entry], is_glob)
    if not matches:
        raise ValueError("each: the list is empty")
    return matches


def _exclude(globs: list[str], matches: dict[str, bool]) -> None:
    glob_index, unused = GlobIndex(globs), dict.fromkeys(globs)
    for path in list(matches):
        for covering in glob_index.covering(path):
            unused.pop(covering, None)
            matches.pop(path, None)
    for pattern in unused:
        raise ValueError(f"each: {'!' + pattern!r} leaves out nothing that is listed before it")


def _expanded_size(task: TaskSpec, matches: dict[str, bool]) -> int:
    fields = task.model_dump(exclude={"each"})
    texts = [*(str(fields[key] or "") for key in _TEXTS), *task.writes, *task.after]
    slots = sum(found[2] in _NAMES for text in texts for found in _PLACEHOLDER.finditer(text))
    return len(matches) * sum(map(size_of, fields.values())) + slots * sum(map(len, matches))


def _expand(task: TaskSpec, matches: dict[str, bool]) -> list[TaskSpec]:
    fields = task.model_dump(exclude_unset=True, exclude={"each"})
    if len(_PLACEHOLDER.findall(str(task.check or ""))) > _MAX_PLACEHOLDERS:
        raise ValueError(f"check: it may have at most {_MAX_PLACEHOLDERS} placeholders")
    made: dict[str, tuple[str, TaskSpec]] = {}
    for match, is_file in matches.items():
        fill = partial(_fill, match=match, is_file=is_file)
        texts = {key: fill(key, fields[key]) for key in _TEXTS if isinstance(fields.get(key), str)}
        lists = {key: [fill(key, text) for text in fields[key]] for key in _LISTS if key in fields}
        one = TaskSpec.model_validate(fields | texts | lists)
        if one.id in made:
            both = f"{made[one.id][0]!r} and {match!r}"
            raise ValueError(f"id: {both} both give {one.id!r}; put {{path}} or {{item}} in it")
        made[one.id] = match, one
    return [one for _, one in made.values()]


def _fill(key: str, template: str, match: str, is_file: bool) -> str:
    def fill(found: re.Match[str]) -> str:
        name, before = found[2], template[: found.start()] if key == "check" else ""
        if name is None:
            return f"{{{found[1]}}}"
        if name not in _NAMES:
            # Prose and quoted scripts have braces of their own, so only a likely typo is refused.
            problem = _unknown_placeholder(name)
            is_own_text = key in _PROSE or (key == "check" and _open_quote(before)[0])
            if is_own_text and "did you mean" not in problem:
                return found[0]
            raise ValueError(f"{problem} (write {{{found[0]}}} for literal braces)")
        value = PurePosixPath(match).stem if name == "stem" else match
        if key == "check":  # a file called `-rf` must not pass for a flag
            if is_file and name != "stem" and value.startswith("-") and before[-1:] != "/":
                value = f"./{value}"
            return quoted_after(before, value, template[found.end() :], is_file=is_file)
        is_wild = key == "writes" and is_file and re.search(r"[*?]", value)
        return glob.escape(value) if is_wild else value

    try:
        return _PLACEHOLDER.sub(fill, template)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


@lru_cache(maxsize=4096)
def _unknown_placeholder(name: str) -> str:
    return unknown("placeholder", name, _NAMES)


def _find_paths(pattern: str, root: Path, files: Callable[[], set[str] | None]) -> list[str]:
    def found() -> Iterator[str]:
        for path in glob.iglob(pattern.strip(), root_dir=root, recursive=True):  # noqa: PTH207
            if not (pattern.endswith("**") and (root / path).is_dir()):
                yield str(PurePosixPath(path))

    committed = files()
    usable = (path for path in found() if committed is None or path in committed)
    if paths := sorted(islice(usable, MAX_TASKS + 1)):
        return paths
    what = "nothing that is committed" if any(found()) else "nothing"
    raise ValueError(f"each: {pattern!r} matches {what} in {root}")


def _committed(repo: Path | None) -> set[str] | None:
    """Return the files that a clone would have, and their folders. None without a repository."""
    if repo is None:
        return None
    files = Repository(repo, "").files()
    return {*files, *(str(above) for file in files for above in PurePosixPath(file).parents)}


# After this shell syntax, `_open_quote` cannot tell which quote is open.
_UNREADABLE = re.compile(r"`|<<|\$\{[^}]*$|\$\(\(|\$'|(?:^|\s)#|\b(?:case|eval)\s|\\$")
_SHELL = re.compile(r"(?<![\w.])(?:ba|da|fi|k|s|z)?sh(?:\s|$)|\bsu\s|SHELL")
_READS_A_SCRIPT = re.compile(r"\b(?:sed|[gm]?awk)\s")
_JOINS_ITS_ARGUMENTS = re.compile(r"(?:^|\s)(?:ssh|watch)\s")
_SCRIPT_FOLLOWS = re.compile(r"\s-\w*c\s+$")
_TAKES_TEXT = re.compile(r"[\s!(]*(?:echo|printf|test|\[|[ef]?grep|rg)\s")
_PLAIN_WORDS = re.compile(r"[\w@%+=:,./ -]*")
_PATH = re.compile(r"(?:[\w@%+=:,./~-]|\{\w+\}|\$\{?\w+\}?)*")
_SEPARATOR = re.compile(r"[;&|\n]")
_TOKEN = re.compile(r"\$\(|.", re.DOTALL)


class _Safe(Enum):
    """Which values are safe at a position in a shell command."""

    ANY_VALUE = auto()
    WORDS = auto()
    """The text here may be read as a script, so only plain words and spaces are safe."""
    ONE_WORD = auto()
    """A second shell reads the text here, so only a value that needs no quotes is safe."""
    SCRIPT = auto()
    """The value is a whole script. That is fine for an entry of a list, but not for a file name."""
    UNKNOWN = auto()


def quoted_after(before: str, value: str, after: str = "", *, is_file: bool = False) -> str:
    """Quote a value that stands between `before` and `after` in a command, maybe in quotes."""
    if shlex.quote(value) == value:
        return value
    quote, safe = _safe_values(before, after)
    if safe == _Safe.UNKNOWN or not value.isprintable():
        raise ValueError(f"{value!r} cannot be quoted safely at its place in the check")
    if (
        safe == _Safe.ONE_WORD
        or (safe == _Safe.WORDS and not _PLAIN_WORDS.fullmatch(value))
        or (safe == _Safe.SCRIPT and is_file)
    ):
        raise ValueError(f"a script would read {value!r} as code; give it as an argument")
    return f"{quote}{shlex.quote(value)}{quote}"


@lru_cache(maxsize=256)
def _safe_values(before: str, after: str) -> tuple[str, _Safe]:
    """Return the quote that is open between `before` and `after`, and what is safe there.

    Any program may read quoted text as a script, unless it is known to treat it as text.
    """
    quote, start = _open_quote(before)
    command = before[:start] if quote else before
    masked = QUOTED.sub(lambda found: _SEPARATOR.sub(" ", found[0]), command)
    last_command = _SEPARATOR.split(masked)[-1]
    rest, _, later = after.partition(quote) if quote else ("", "", after)
    other_text = before[start + 1 :] + rest if quote else ""
    is_piped_to_a_shell = _SHELL.search(later.partition("\n")[0].partition("|")[2])
    if _UNREADABLE.search(before):
        return quote, _Safe.UNKNOWN
    if is_piped_to_a_shell or _JOINS_ITS_ARGUMENTS.search(last_command):
        return quote, _Safe.ONE_WORD
    if _SHELL.search(last_command) and _SCRIPT_FOLLOWS.search(last_command):
        return quote, _Safe.ONE_WORD if other_text else _Safe.SCRIPT
    is_whole_argument = not (other_text or command[-1:].strip())
    if is_whole_argument or _TAKES_TEXT.match(last_command.rpartition("$(")[2]):
        return quote, _Safe.ANY_VALUE
    if _PATH.fullmatch(other_text) and not _READS_A_SCRIPT.search(last_command):
        return quote, _Safe.ANY_VALUE
    return quote, _Safe.ONE_WORD if _SHELL.search(last_command) else _Safe.WORDS


@lru_cache(maxsize=256)
def _open_quote(before: str) -> tuple[str, int]:
    """Return the quote that is open at the end of `before` (or ""), and the index of its start."""
    inside = [("", 0)]  # quoting starts again inside each `$(`
    parts = _TOKEN.finditer(before)
    for found in parts:
        part, closer = found[0], inside[-1][0]
        if part == closer:
            inside.pop()
        elif closer == "'":
            continue
        elif part == "\\":
            next(parts, None)
        elif part == "$(" or (part == "(" and closer != '"'):
            inside.append((")", found.start()))
        elif part in "'\"" and closer != '"':
            inside.append((part, found.start()))
    return inside[-1][0].strip(")"), inside[-1][1]

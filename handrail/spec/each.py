"""A task with `each` stands for one task a match."""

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
_PLACE = re.compile(r"\{\{(\w+)\}\}|(?<!\$)\{([A-Za-z]\w*)\}")
_TEXTS = ("id", "brief", "rubric", "role", "check")
_LISTS = ("writes", "after")
_PROSE = ("brief", "rubric")
_MOST_IN_A_CHECK = 100
_TOO_MUCH = f"written out, the tasks would have more than {MAX_GOAL_BYTES:,} bytes of text"


@dataclass
class _Room:
    """What is left of a goal's limits. It is taken before the tasks are made."""

    tasks: int = MAX_TASKS
    size: int = MAX_GOAL_BYTES

    def take(self, tasks: int, size: int) -> None:
        self.tasks -= tasks
        self.size -= size
        if self.tasks < 0:
            raise ValueError(f"each: it gives more tasks than the {MAX_TASKS:,} that a run takes")
        if self.size < 0:
            raise ValueError(f"each: {_TOO_MUCH}")


def expanded(tasks: list[TaskSpec], folder: Path, repo: Path | None) -> list[TaskSpec]:
    """In a workspace a glob starts at the repository's root, and matches what is committed."""
    search = cache(partial(_matches, root=repo or folder, kept=cache(partial(_committed, repo))))
    room = _Room(tasks=MAX_TASKS - sum(task.each is None for task in tasks))
    matches: dict[int, dict[str, bool]] = {}
    for place, task in enumerate(tasks):
        if task.each is not None:
            with _at(place):
                matches[place] = _matches_of(task, search)
                room.take(len(matches[place]), _size_written_out(task, matches[place]))
    groups = [[task] for task in tasks]
    # To come after a task with `each` is to come after all that it stands for.
    ids: dict[str, list[str]] = {}
    for place, found in matches.items():
        with _at(place):
            groups[place] = _one_each(tasks[place], found)
        ids.setdefault(tasks[place].id, []).extend(made.id for made in groups[place])
    sizes = {name: size_of(made) for name, made in ids.items()}
    for place, group in enumerate(groups):
        room.size -= sum(sizes.get(name, 0) for task in group for name in task.after)
        if room.size < 0:
            raise InputError(f"tasks[{place}].after: {_TOO_MUCH}; put one task in between")
    return [_after_all(task, ids) for group in groups for task in group]


@contextmanager
def _at(place: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        fault = explain(error) if isinstance(error, ValidationError) else error
        raise InputError(f"tasks[{place}].{fault}") from None


def _after_all(task: TaskSpec, ids: dict[str, list[str]]) -> TaskSpec:
    after = [each for name in task.after for each in ids.get(name, [name])]
    return task if after == task.after else task.model_copy(update={"after": after})


def _matches_of(task: TaskSpec, search: Callable[[str], list[str]]) -> dict[str, bool]:
    """Each with whether it is a file that a glob found."""
    fields = task.model_dump(exclude_unset=True, exclude={"each"})
    # In a list of things that are not paths, a `*` is just a character.
    is_of_paths = re.search(r"\{(path|stem)\}", str(fields))
    matches: dict[str, bool] = {}
    entries = [task.each] if isinstance(task.each, str) else task.each or ()
    for leaves_out, group in groupby(entries, lambda entry: bool(is_of_paths) and entry[0] == "!"):
        if leaves_out:
            _leave_out([entry[1:] for entry in group], matches)
            continue
        for entry in dict.fromkeys(group):
            if isinstance(task.each, str):  # a plain word is a list of one
                is_glob = bool(is_of_paths or re.search(r"[*?\[./]", entry))
            else:
                is_glob = bool(is_of_paths and re.search(r"[*?]", entry))
            matches |= dict.fromkeys(search(entry) if is_glob else [entry], is_glob)
    if not matches:
        raise ValueError("each: the list is empty")
    return matches


def _leave_out(globs: list[str], matches: dict[str, bool]) -> None:
    index, idle = GlobIndex(globs), dict.fromkeys(globs)
    for path in list(matches):
        for covering in index.covering(path):
            idle.pop(covering, None)
            matches.pop(path, None)
    for left in idle:
        raise ValueError(f"each: {'!' + left!r} leaves out nothing that is listed before it")


def _size_written_out(task: TaskSpec, matches: dict[str, bool]) -> int:
    fields = task.model_dump(exclude={"each"})
    texts = [*(fields[key] or "" for key in _TEXTS), *task.writes, *task.after]
    places = sum(found[2] in _NAMES for text in texts for found in _PLACE.finditer(text))
    return len(matches) * sum(map(size_of, fields.values())) + places * sum(map(len, matches))


def _one_each(task: TaskSpec, matches: dict[str, bool]) -> list[TaskSpec]:
    fields = task.model_dump(exclude_unset=True, exclude={"each"})
    if len(_PLACE.findall(task.check or "")) > _MOST_IN_A_CHECK:
        raise ValueError(f"check: it may have at most {_MOST_IN_A_CHECK} placeholders")
    made: dict[str, tuple[str, TaskSpec]] = {}
    for match, is_file in matches.items():
        fill = partial(_filled, match=match, is_file=is_file)
        texts = {key: fill(key, fields[key]) for key in _TEXTS if fields.get(key)}
        lists = {key: [fill(key, text) for text in fields[key]] for key in _LISTS if key in fields}
        one = TaskSpec.model_validate(fields | texts | lists)
        if one.id in made:
            both = f"{made[one.id][0]!r} and {match!r}"
            raise ValueError(f"id: {both} both give {one.id!r}; put {{path}} or {{item}} in it")
        made[one.id] = match, one
    return [one for _, one in made.values()]


def _filled(key: str, template: str, match: str, is_file: bool) -> str:
    def fill(place: re.Match[str]) -> str:
        name, before = place[2], template[: place.start()] if key == "check" else ""
        if name is None:
            return f"{{{place[1]}}}"
        if name not in _NAMES:
            said = _unknown_placeholder(name)
            is_own_text = key in _PROSE or (key == "check" and is_in_quotes(before))
            if is_own_text and "did you mean" not in said:
                return place[0]
            raise ValueError(f"{said} ({{{place[0]}}} gives the braces themselves)")
        value = PurePosixPath(match).stem if name == "stem" else match
        if key == "check":  # a file called `-rf` must not pass for a flag
            is_flaglike = (
                is_file and name != "stem" and value.startswith("-") and before[-1:] != "/"
            )
            value = f"./{value}" if is_flaglike else value
            return quoted_after(before, value, template[place.end() :], is_file=is_file)
        is_wild = key == "writes" and is_file and re.search(r"[*?]", value)
        return glob.escape(value) if is_wild else value

    try:
        return _PLACE.sub(fill, template)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


@lru_cache(maxsize=4096)
def _unknown_placeholder(name: str) -> str:
    return unknown("placeholder", name, _NAMES)


def _matches(pattern: str, root: Path, kept: Callable[[], set[str] | None]) -> list[str]:
    def found() -> Iterator[str]:
        for path in glob.iglob(pattern.strip(), root_dir=root, recursive=True):  # noqa: PTH207
            if not (pattern.endswith("**") and (root / path).is_dir()):
                yield str(PurePosixPath(path))

    committed = kept()
    ours = (path for path in found() if committed is None or path in committed)
    if paths := sorted(islice(ours, MAX_TASKS + 1)):
        return paths
    what = "nothing that is committed" if any(found()) else "nothing"
    raise ValueError(f"each: {pattern!r} matches {what} in {root}")


def _committed(repo: Path | None) -> set[str] | None:
    """The files that a clone has, and their folders."""
    if repo is None:
        return None
    files = Repository(repo, "").files()
    return {*files, *(str(above) for file in files for above in PurePosixPath(file).parents)}


# After these, quotes may not mean what they seem to.
_UNREADABLE = re.compile(r"`|<<|\$\{[^}]*$|\$\(\(|\$'|(?:^|\s)#|\b(?:case|eval)\s|\\$")
_A_SHELL = re.compile(r"(?<![\w.])(?:ba|da|fi|k|s|z)?sh(?:\s|$)|\bsu\s|SHELL")
_READS_A_SCRIPT = re.compile(r"\b(?:sed|[gm]?awk)\s")
_JOINS_ITS_ARGUMENTS = re.compile(r"(?:^|\s)(?:ssh|watch)\s")
_SCRIPT_FOLLOWS = re.compile(r"\s-\w*c\s+$")
_TAKES_TEXT = re.compile(r"[\s!(]*(?:echo|printf|test|\[|[ef]?grep|rg)\s")
_WORDS_ALONE = re.compile(r"[\w@%+=:,./ -]*")
_A_PATH = re.compile(r"(?:[\w@%+=:,./~-]|\{\w+\}|\$\{?\w+\}?)*")
_PART = re.compile(r"\$\(|.", re.DOTALL)


class _Place(Enum):
    """What may stand at a place in a command."""

    ANY_VALUE = auto()
    WORDS = auto()
    """It may be a script, where only letters and spaces are harmless."""
    ONE_WORD = auto()
    """A shell reads it again."""
    SCRIPT = auto()
    """The value is a whole script, as the entries of a list may be, but no file's name."""
    UNKNOWN = auto()


def quoted_after(before: str, value: str, after: str = "", *, is_file: bool = False) -> str:
    """`before` and `after` are the command around the value, which may be inside quotes."""
    if shlex.quote(value) == value:
        return value
    quote, place = _place(before, after)
    if place == _Place.UNKNOWN or not value.isprintable():
        raise ValueError(f"{value!r} cannot be quoted safely at its place in the check")
    if (
        place == _Place.ONE_WORD
        or (place == _Place.WORDS and not _WORDS_ALONE.fullmatch(value))
        or (place == _Place.SCRIPT and is_file)
    ):
        raise ValueError(f"a script would read {value!r} as code; give it as an argument")
    return f"{quote}{shlex.quote(value)}{quote}"


@lru_cache(maxsize=256)
def _place(before: str, after: str) -> tuple[str, _Place]:
    """Any program may read quoted text as a script, unless it is known to take it as text."""
    quote, start = _open_quote(before)
    command = before[:start] if quote else before
    own = re.split(r"[;&|\n]", QUOTED.sub(lambda found: re.sub("[;&|\n]", " ", found[0]), command))[
        -1
    ]
    rest, _, later = after.partition(quote) if quote else ("", "", after)
    beside = before[start + 1 :] + rest if quote else ""
    is_piped_to_a_shell = _A_SHELL.search(later.partition("\n")[0].partition("|")[2])
    if _UNREADABLE.search(before):
        return quote, _Place.UNKNOWN
    if is_piped_to_a_shell or _JOINS_ITS_ARGUMENTS.search(own):
        return quote, _Place.ONE_WORD
    if _A_SHELL.search(own) and _SCRIPT_FOLLOWS.search(own):
        return quote, _Place.ONE_WORD if beside else _Place.SCRIPT
    is_whole_argument = not (beside or command[-1:].strip())
    if is_whole_argument or _TAKES_TEXT.match(own.rpartition("$(")[2]):
        return quote, _Place.ANY_VALUE
    if _A_PATH.fullmatch(beside) and not _READS_A_SCRIPT.search(own):
        return quote, _Place.ANY_VALUE
    return quote, _Place.ONE_WORD if _A_SHELL.search(own) else _Place.WORDS


def is_in_quotes(before: str) -> bool:
    return bool(_open_quote(before)[0])


@lru_cache(maxsize=256)
def _open_quote(before: str) -> tuple[str, int]:
    """The quote that is open, if one is, and where it was opened."""
    inside = [("", 0)]  # each `$(` starts afresh
    parts = _PART.finditer(before)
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

"""Expand a task with `each` or `each_from` into one task for each match or object."""

import glob
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import groupby, islice, starmap
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from handrail.errors import InputError, unknown
from handrail.models import Json
from handrail.models.base import GLOB_KEYS, MAX_GOAL_BYTES, explain, size_of
from handrail.models.globs import GlobIndex
from handrail.models.goal import MAX_TASKS
from handrail.spec.each_from import Item
from handrail.spec.quoting import open_quote, quoted_after
from handrail.spec.schema import EXPANDING_KEYS, TaskSpec
from handrail.workspace.repository import Repository

_NAMES = ("path", "stem", "item")
_PLACEHOLDER = re.compile(r"\{\{(\w+)\}\}|(?<!\$)\{([A-Za-z]\w*)\}")
_TEXTS = ("id", "brief", "rubric", "role", "check")
_LISTS = ("writes", "shares", "after")
_PROSE = ("brief", "rubric")
_MAX_PLACEHOLDERS = 100
_TOO_LARGE = f"written out, the tasks would have more than {MAX_GOAL_BYTES:,} bytes of text"


@dataclass
class _Allowance:
    """What is left of a goal's limits. It is counted before the tasks are built, to fail early."""

    tasks: int = MAX_TASKS
    size: int = MAX_GOAL_BYTES

    def take(self, key: str, tasks: int, size: int) -> None:
        self.tasks -= tasks
        self.size -= size
        if self.tasks < 0:
            raise ValueError(f"{key}: it gives more tasks than the {MAX_TASKS:,} that a run takes")
        if self.size < 0:
            raise ValueError(f"{key}: {_TOO_LARGE}")


@dataclass(frozen=True)
class _Match:
    """One match of an `each`. An `Item` is its counterpart for `each_from`."""

    text: str
    is_file: bool
    names = _NAMES

    def __str__(self) -> str:
        return repr(self.text)

    def size_of(self, name: str) -> int:
        return len(self.text) if name in _NAMES else 0

    def spread(self, names: list[str]) -> list["_Match"]:
        return [self]

    def value(self, key: str, name: str, before: str, after: str) -> str:
        value = PurePosixPath(self.text).stem if name == "stem" else self.text
        if key == "check":  # a file called `-rf` must not pass for a flag
            if self.is_file and name != "stem" and value.startswith("-") and before[-1:] != "/":
                value = f"./{value}"
            return quoted_after(before, value, after, is_file=self.is_file)
        is_wild = key in GLOB_KEYS and self.is_file and re.search(r"[*?]", value)
        return glob.escape(value) if is_wild else value


_Source = _Match | Item


def expand_tasks(
    tasks: list[TaskSpec], folder: Path, repo: Path | None, objects_of: Callable[[str], list[Json]]
) -> list[TaskSpec]:
    """Return the tasks with each `each` and `each_from` expanded.

    In a workspace, globs match committed files. `objects_of` takes the command of an `each_from`.
    """
    list_committed = cache(partial(_committed, repo))  # git is asked only if there is a glob
    search = cache(partial(_find_paths, root=repo or folder, files=list_committed))
    allowance = _Allowance(MAX_TASKS - sum(not (task.each or task.each_from) for task in tasks))
    matches: dict[int, Sequence[_Source]] = {}
    for index, task in enumerate(tasks):
        with _errors_in_task(index):
            if task.each_from:
                matches[index] = Item.all_of(objects_of(task.each_from))
            elif task.each is not None:
                matches[index] = list(starmap(_Match, _matches_of(task, search).items()))
            else:
                continue
            key = "each_from" if task.each_from else "each"
            allowance.take(key, len(matches[index]), _expanded_size(task, matches[index]))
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
    if tasks and not any(groups):  # a goal with no tasks would be planned from its objective
        raise InputError("tasks[0].each_from: it printed no objects, so there is nothing to do")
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


def _names_in(template: str) -> list[str]:
    return [found[2] for found in _PLACEHOLDER.finditer(template) if found[2]]


def _expanded_size(task: TaskSpec, sources: Sequence[_Source]) -> int:
    fields = task.model_dump(exclude=EXPANDING_KEYS)
    texts = [str(fields[key] or "") for key in _TEXTS]
    texts += [text for key in _LISTS for text in fields[key] or ()]
    slots = Counter(name for text in texts for name in _names_in(text))
    filled = sum(count * each.size_of(name) for each in sources for name, count in slots.items())
    return len(sources) * sum(map(size_of, fields.values())) + filled


def _expand(task: TaskSpec, sources: Sequence[_Source]) -> list[TaskSpec]:
    fields = task.model_dump(exclude_unset=True, exclude=EXPANDING_KEYS)
    if len(_PLACEHOLDER.findall(str(task.check or ""))) > _MAX_PLACEHOLDERS:
        raise ValueError(f"check: it may have at most {_MAX_PLACEHOLDERS} placeholders")
    made: dict[str, tuple[_Source, TaskSpec]] = {}
    for source in sources:
        given = (key for key in _TEXTS if isinstance(fields.get(key), str))
        texts = {key: _fill(key, fields[key], source) for key in given}
        lists = {key: _fill_list(key, fields[key], source) for key in _LISTS if fields.get(key)}
        one = TaskSpec.model_validate(fields | texts | lists)
        if one.id in made:
            both = f"{made[one.id][0]} and {source}"
            unique = "a field that differs" if task.each_from else "{path} or {item}"
            raise ValueError(f"id: {both} both give {one.id!r}; put {unique} in it")
        made[one.id] = source, one
    return [one for _, one in made.values()]


def _fill_list(key: str, templates: list[str], source: _Source) -> list[str]:
    with _errors_in_key(key):
        entries = [(text, each) for text in templates for each in source.spread(_names_in(text))]
    return [_fill(key, text, each) for text, each in entries]


def _fill(key: str, template: str, source: _Source) -> str:
    def fill(found: re.Match[str], so_far: str) -> str:
        if (name := found[2]) is None:
            return f"{{{found[1]}}}"
        # A value is quoted, so it cannot change what the rest of a check means.
        is_check = key == "check"
        before = template[: found.start()] if is_check else so_far
        if name in source.names:
            return source.value(key, name, before, template[found.end() :] if is_check else "")
        # Prose and quoted scripts have braces of their own, so only a likely typo is refused.
        problem = _unknown_placeholder(name, source.names)
        is_prose = key in _PROSE and isinstance(source, _Match)  # or a field was not asked for
        if (is_prose or (is_check and open_quote(before)[0])) and "you mean" not in problem:
            return found[0]
        raise ValueError(f"{problem} (write {{{found[0]}}} for literal braces)")

    filled, done = "", 0
    with _errors_in_key(key):
        if isinstance(source, Item):
            source.require_no_nested_field(template)
        for found in _PLACEHOLDER.finditer(template):
            filled += template[done : found.start()]
            filled += fill(found, filled)
            done = found.end()
    return filled + template[done:]


@contextmanager
def _errors_in_key(key: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


@lru_cache(maxsize=4096)
def _unknown_placeholder(name: str, names: tuple[str, ...]) -> str:
    return unknown("placeholder", name, names)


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

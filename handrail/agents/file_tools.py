"""A chat model's file tools: it can read any file in its clone, and edit its task's files.

Edits keep a file's line endings. The docstrings of the four tools are sent to the model.
"""

import re
from collections import Counter
from collections.abc import Callable
from difflib import SequenceMatcher
from functools import wraps
from pathlib import Path
from typing import NamedTuple

from langchain_core.tools import BaseTool, tool

from handrail.agents.team_tools import current_turn_context
from handrail.agents.turn import Turn
from handrail.models.globs import forbidden

_PAGE_CHARACTERS = 40_000
_ENDING = r"(?>\r\n|\r|\n)"
_LINE = re.compile(rf"(?=.)([^\r\n]*)({_ENDING}?)", re.DOTALL)
_LINES_TO_COMPARE_FULLY = 400  # above this, difflib needs its shortcut for frequent lines

FileAction = Callable[..., str]


def file_actions(turn: Turn) -> tuple[FileAction, ...]:
    """Return the file functions that this turn may use. There are none without a workspace."""
    if turn.protected is None:
        return ()
    may_write = turn.role.lane == "worker" and turn.handoff.writes
    return (list_files, read_file, edit_file, write_file) if may_write else (list_files, read_file)


def file_tool(action: FileAction) -> BaseTool:
    """Make a tool that runs one call at a time, and gives its errors to the model to correct."""

    @wraps(action)
    def answer(**arguments: object) -> str:
        with current_turn_context().files_lock:
            try:
                return action(**arguments)
            except OSError as error:
                return f"Error: {error.strerror}"
            except (ValueError, RuntimeError) as error:
                return f"Error: {error}"

    return tool(answer)


def list_files(folder: str = ".") -> str:
    """List one folder of the repository."""
    entries = sorted(entry for entry in _resolve(folder).iterdir() if entry.name != ".git")
    return _page("\n".join(entry.name + "/" * entry.is_dir() for entry in entries), 0)


def read_file(path: str, offset: int = 0) -> str:
    """Read a text file, from character `offset` on."""
    return _page(_resolve(path).read_bytes().decode(errors="replace"), max(offset, 0))


def edit_file(path: str, old: str, new: str) -> str:
    """Replace the text `old`, which must occur exactly once in the file, with `new`."""
    file = _resolve_writable(path)
    text = _read_text(file)
    if len(spans := find_spans(old, text)) != 1:
        raise ValueError(f"`old` occurs {len(spans)} times in {path}, not once")
    file.write_bytes(apply_edit(text, spans[0], old, new).encode(errors="surrogateescape"))
    return f"Edited {path}."


def write_file(path: str, content: str) -> str:
    """Create a file, or replace all of it."""
    file = _resolve_writable(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    text = apply_rewrite(_read_text(file), content) if file.exists() else content
    file.write_bytes(text.encode(errors="surrogateescape"))
    return f"Wrote {path}."


def _read_text(file: Path) -> str:
    return file.read_bytes().decode(errors="surrogateescape")


def _resolve(path: str) -> Path:
    root = current_turn_context().turn.workdir.resolve()
    found = (root / path).resolve()
    if not found.is_relative_to(root) or ".git" in found.relative_to(root).parts:
        raise ValueError(f"{path} is outside the repository; give a path from its root")
    return found


def _resolve_writable(path: str) -> Path:
    found, turn = _resolve(path), current_turn_context().turn
    name = found.relative_to(turn.workdir.resolve()).as_posix()
    if forbidden([name], turn.handoff.writes, turn.protected or ()):
        allowed = ", ".join(turn.handoff.writes)
        raise ValueError(f"{path} is protected, or is not in this task's files: {allowed}")
    return found


def _page(text: str, offset: int) -> str:
    end = offset + _PAGE_CHARACTERS
    more = f"\n[{len(text) - end:,} more characters, from offset {end}]" if text[end:] else ""
    return text[offset:end] + more or "[empty]"


class _Line(NamedTuple):
    text: str
    ending: str


def find_spans(old: str, text: str) -> list[tuple[int, int]]:
    """Return each span of `text` that matches `old`, with any kind of line ending."""
    if "\r" in old and text.count(old) == 1 and not old.startswith("\n") and old[-1] != "\r":
        return [(start := text.index(old), start + len(old))]  # an exact match wins
    pattern = _ENDING.join(map(re.escape, re.split(_ENDING, old)))
    return [found.span() for found in re.finditer(pattern, text)]


def apply_edit(text: str, span: tuple[int, int], old: str, new: str) -> str:
    """Replace `old`, which is at `span`, with `new`, and keep the line endings of `text`."""
    start, end = span
    if old != new and re.split(_ENDING, old) == re.split(_ENDING, new):
        return text[:start] + new + text[end:]  # this edit is meant to change the endings
    # Widen the span to whole lines, since endings are matched line by line.
    first = max(text.rfind("\n", 0, start), text.rfind("\r", 0, start)) + 1
    last = rest.end() if (rest := _LINE.match(text, end)) else end
    if new.endswith("\r") and text.startswith("\n", end):
        new = new[:-1]
    wanted = text[first:start] + new + text[end:last]
    lines = _keep_endings(text[first:last], wanted, text, is_cr_data=not _has_lone_cr(old))
    return _join_lines([*_split_lines(text[:first]), *lines, *_split_lines(text[last:])])


def apply_rewrite(text: str, new: str) -> str:
    """Return `new` with the line endings of `text`, which it replaces."""
    return _join_lines(_keep_endings(text, new, text, is_cr_data=not _has_lone_cr(text)))


def _keep_endings(before: str, after: str, file: str, *, is_cr_data: bool) -> list[_Line]:
    """Split `after` into lines that end as in `before`. An unchanged line keeps its bytes."""
    old, new = _split_lines(before), _split_lines(after)
    if not (endings := Counter(re.findall(_ENDING, file))):
        return new
    [(usual, _)] = endings.most_common(1)
    # A model sees a replacement character for a byte that is not UTF-8, and writes that back.
    shown = [line.text.encode(errors="surrogateescape").decode(errors="replace") for line in old]
    is_long = len(new) > _LINES_TO_COMPARE_FULLY
    matcher = SequenceMatcher(None, shown, [line.text for line in new], autojunk=is_long)
    lines = []
    for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        is_one_for_one = old_end - old_start == new_end - new_start
        for offset, (text, new_ending) in enumerate(new[new_start:new_end]):
            index = max(min(old_start + offset, old_end - 1), 0)
            ending = old[index].ending if old else ""
            if not ending or (ending == "\r" and not is_one_for_one):  # a lone CR may be data
                ending = usual
            if not new_ending or (new_ending == "\r" and is_cr_data and kind != "equal"):
                ending = new_ending
            lines.append(_Line(old[index].text if kind == "equal" else text, ending))
    return lines


def _has_lone_cr(text: str) -> bool:
    return bool(re.search(r"\r(?!\n)", text))


def _split_lines(text: str) -> list[_Line]:
    return [_Line(*found) for found in _LINE.findall(text)]


def _join_lines(lines: list[_Line]) -> str:
    parts = [""]
    for text, ending in lines:
        # A CR and then an empty line's LF would be read as one ending, and the line would be lost.
        would_merge = parts[-1].endswith("\r") and (text, ending) == ("", "\n")
        parts.append("\r\n" if would_merge else text + ending)
    return "".join(parts)

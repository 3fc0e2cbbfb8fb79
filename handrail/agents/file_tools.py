"""A chat model's tools in a workspace: it reads any file of its clone, and edits its own."""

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

_CHARACTERS_A_READ = 40_000

FileAction = Callable[..., str]


def file_actions(turn: Turn) -> tuple[FileAction, ...]:
    if turn.protected is None:
        return ()
    may_write = turn.role.lane == "worker" and turn.handoff.writes
    writing = (edit_file, write_file) if may_write else ()
    return list_files, read_file, *writing


def file_tool(action: FileAction) -> BaseTool:
    """A mistake is answered so that the model can mend it. The calls of one reply run in turn."""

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
    entries = sorted(entry for entry in _inside(folder).iterdir() if entry.name != ".git")
    return _page("\n".join(entry.name + "/" * entry.is_dir() for entry in entries), 0)


def read_file(path: str, offset: int = 0) -> str:
    """Read a text file, from character `offset` on."""
    return _page(_inside(path).read_bytes().decode(errors="replace"), max(offset, 0))


def edit_file(path: str, old: str, new: str) -> str:
    """Replace the text `old`, which must occur exactly once in the file, with `new`."""
    file = _writable(path)
    text = _text_of(file)
    if len(spans := occurrences(old, text)) != 1:
        raise ValueError(f"`old` occurs {len(spans)} times in {path}, not once")
    file.write_bytes(edited(text, spans[0], old, new).encode(errors="surrogateescape"))
    return f"Edited {path}."


def write_file(path: str, content: str) -> str:
    """Create a file, or replace all of it."""
    file = _writable(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    text = rewritten(_text_of(file), content) if file.exists() else content
    file.write_bytes(text.encode(errors="surrogateescape"))
    return f"Wrote {path}."


def _text_of(file: Path) -> str:
    return file.read_bytes().decode(errors="surrogateescape")


def _inside(path: str) -> Path:
    root = current_turn_context().turn.workdir.resolve()
    found = (root / path).resolve()
    if not found.is_relative_to(root) or ".git" in found.relative_to(root).parts:
        raise ValueError(f"{path} is outside the repository; give a path from its root")
    return found


def _writable(path: str) -> Path:
    found, turn = _inside(path), current_turn_context().turn
    name = found.relative_to(turn.workdir.resolve()).as_posix()
    if forbidden([name], turn.handoff.writes, turn.protected or ()):
        allowed = ", ".join(turn.handoff.writes)
        raise ValueError(f"{path} is protected, or is not in this task's files: {allowed}")
    return found


def _page(text: str, offset: int) -> str:
    end = offset + _CHARACTERS_A_READ
    more = f"\n[{len(text) - end:,} more characters, from offset {end}]" if text[end:] else ""
    return text[offset:end] + more or "[empty]"


_ENDING = r"(?>\r\n|\r|\n)"
_LINE = re.compile(rf"(?=.)([^\r\n]*)({_ENDING}?)", re.DOTALL)
_LINES_TO_COMPARE_FULLY = 400  # above this, difflib needs its shortcut for frequent lines


class _Line(NamedTuple):
    text: str
    ending: str


def occurrences(old: str, text: str) -> list[tuple[int, int]]:
    """The spans at which `old` occurs, whatever its lines end in."""
    if "\r" in old and text.count(old) == 1 and not old.startswith("\n") and old[-1] != "\r":
        return [(start := text.index(old), start + len(old))]  # its endings tell it from a twin
    pattern = _ENDING.join(map(re.escape, re.split(_ENDING, old)))
    return [found.span() for found in re.finditer(pattern, text)]


def edited(text: str, span: tuple[int, int], old: str, new: str) -> str:
    """The text with `new` in place of `old`, which is at `span`."""
    start, end = span
    if old != new and re.split(_ENDING, old) == re.split(_ENDING, new):
        return text[:start] + new + text[end:]  # changing the endings is the point of this edit
    # Whole lines, so that the rest of the first and the last are compared too.
    first = max(text.rfind("\n", 0, start), text.rfind("\r", 0, start)) + 1
    last = rest.end() if (rest := _LINE.match(text, end)) else end
    if new.endswith("\r") and text.startswith("\n", end):
        new = new[:-1]
    wanted = text[first:start] + new + text[end:last]
    lines = _with_endings_of(text[first:last], wanted, text, is_cr_data=not _has_lone_cr(old))
    return _joined([*_lines(text[:first]), *lines, *_lines(text[last:])])


def rewritten(text: str, new: str) -> str:
    """`new` as the whole of a file that held `text`."""
    return _joined(_with_endings_of(text, new, text, is_cr_data=not _has_lone_cr(text)))


def _with_endings_of(before: str, after: str, file: str, *, is_cr_data: bool) -> list[_Line]:
    """An unchanged line keeps its bytes, and any other ends as the line at its place did."""
    old, new, endings = _lines(before), _lines(after), Counter(re.findall(_ENDING, file))
    if not endings:
        return new
    [(usual, _)] = endings.most_common(1)
    # A model is shown a byte that is not UTF-8 as a replacement character, and writes that back.
    shown = [line.text.encode(errors="surrogateescape").decode(errors="replace") for line in old]
    is_long = len(new) > _LINES_TO_COMPARE_FULLY
    matcher = SequenceMatcher(None, shown, [line.text for line in new], autojunk=is_long)
    lines = []
    for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        is_one_for_one = old_end - old_start == new_end - new_start
        for offset, (text, given) in enumerate(new[new_start:new_end]):
            place = max(min(old_start + offset, old_end - 1), 0)
            ending = old[place].ending if old else ""
            if not ending or (ending == "\r" and not is_one_for_one):  # a lone CR may be data
                ending = usual
            if not given or (given == "\r" and is_cr_data and kind != "equal"):
                ending = given
            lines.append(_Line(old[place].text if kind == "equal" else text, ending))
    return lines


def _has_lone_cr(text: str) -> bool:
    return bool(re.search(r"\r(?!\n)", text))


def _lines(text: str) -> list[_Line]:
    return [_Line(*found) for found in _LINE.findall(text)]


def _joined(lines: list[_Line]) -> str:
    parts = [""]
    for text, ending in lines:
        # A CR and then an empty line's LF would be read as one ending, and the line would be lost.
        would_merge = parts[-1].endswith("\r") and (text, ending) == ("", "\n")
        parts.append("\r\n" if would_merge else text + ending)
    return "".join(parts)

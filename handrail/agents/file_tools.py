"""A chat model's tools in a workspace: it reads any file of its clone, and edits its own."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path

from langchain_core.tools import BaseTool, tool

from handrail.agents.line_endings import edited, occurrences, rewritten
from handrail.agents.sitting import current_sitting
from handrail.agents.turn import Turn
from handrail.state.scopes import forbidden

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
        with current_sitting().files_lock:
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
    root = current_sitting().turn.workdir.resolve()
    found = (root / path).resolve()
    if not found.is_relative_to(root) or ".git" in found.relative_to(root).parts:
        raise ValueError(f"{path} is outside the repository; give a path from its root")
    return found


def _writable(path: str) -> Path:
    found, turn = _inside(path), current_sitting().turn
    name = found.relative_to(turn.workdir.resolve()).as_posix()
    if forbidden([name], turn.handoff.writes, turn.protected or ()):
        allowed = ", ".join(turn.handoff.writes)
        raise ValueError(f"{path} is protected, or is not in this task's files: {allowed}")
    return found


def _page(text: str, offset: int) -> str:
    end = offset + _CHARACTERS_A_READ
    more = f"\n[{len(text) - end:,} more characters, from offset {end}]" if text[end:] else ""
    return text[offset:end] + more or "[empty]"

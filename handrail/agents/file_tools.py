"""A chat model's tools in a workspace: it reads any file of its clone, and edits its own."""

import threading
from collections.abc import Callable
from functools import wraps
from pathlib import Path

from langchain_core.tools import BaseTool, tool

from handrail.agents.turn import Turn
from handrail.state.scopes import forbidden

_CHARACTERS_A_READ = 40_000


def file_tools(turn: Turn) -> list[BaseTool]:
    files = _Files(turn)
    methods: list[Callable[..., str]] = [files.list_files, files.read_file]
    if turn.role.lane == "worker" and turn.handoff.writes:
        methods += [files.edit_file, files.write_file]
    lock = threading.Lock()
    return [tool(_answering(method, lock)) for method in methods]


def _answering(method: Callable[..., str], lock: threading.Lock) -> Callable[..., str]:
    """A mistake is answered so that the model can mend it. The calls of one reply run in turn."""

    @wraps(method)
    def answer(**arguments: object) -> str:
        with lock:
            try:
                return method(**arguments)
            except OSError as error:
                return f"Error: {error.strerror}"
            except (ValueError, RuntimeError) as error:
                return f"Error: {error}"

    return answer


class _Files:
    def __init__(self, turn: Turn) -> None:
        self._root = turn.workdir.resolve()
        self._writes, self._protected = turn.handoff.writes, turn.protected or ()

    def list_files(self, folder: str = ".") -> str:
        """List one folder of the repository."""
        entries = sorted(entry for entry in self._inside(folder).iterdir() if entry.name != ".git")
        return _page("\n".join(entry.name + "/" * entry.is_dir() for entry in entries), 0)

    def read_file(self, path: str, offset: int = 0) -> str:
        """Read a text file, from character `offset` on."""
        return _page(self._inside(path).read_bytes().decode(errors="replace"), max(offset, 0))

    def edit_file(self, path: str, old: str, new: str) -> str:
        """Replace the text `old`, which must occur exactly once in the file, with `new`."""
        file = self._writable(path)
        text = file.read_bytes().decode(errors="surrogateescape")
        if old not in text and "\r\n" in text:
            old, new = old.replace("\n", "\r\n"), new.replace("\n", "\r\n")
        if text.count(old) != 1:
            raise ValueError(f"`old` occurs {text.count(old)} times in {path}, not once")
        file.write_bytes(text.replace(old, new).encode(errors="surrogateescape"))
        return f"Edited {path}."

    def write_file(self, path: str, content: str) -> str:
        """Create a file, or replace all of it."""
        file = self._writable(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode())
        return f"Wrote {path}."

    def _inside(self, path: str) -> Path:
        found = (self._root / path).resolve()
        if not found.is_relative_to(self._root) or ".git" in found.relative_to(self._root).parts:
            raise ValueError(f"{path} is outside the repository; give a path from its root")
        return found

    def _writable(self, path: str) -> Path:
        found = self._inside(path)
        if forbidden([found.relative_to(self._root).as_posix()], self._writes, self._protected):
            allowed = ", ".join(self._writes)
            raise ValueError(f"{path} is protected, or is not in this task's files: {allowed}")
        return found


def _page(text: str, offset: int) -> str:
    end = offset + _CHARACTERS_A_READ
    more = f"\n[{len(text) - end:,} more characters, from offset {end}]" if text[end:] else ""
    return text[offset:end] + more or "[empty]"

"""Absolute paths have no place in a recording: they tell of one machine, and of one day.

The start of each is written as a name, such as `<path:HOME>`, and read back as what that name
means now. So gates and live agents see paths, and never the names.
"""

import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

_USUAL_TOPS = ["Users", "etc", "home", "mnt", "opt", "private", "root", "tmp", "usr", "var"]
_MADE_UP = (
    r"/(?:handrail-[0-9a-f]{16}/[^/\s]+/work/{name}"
    r"|pytest-of-[^/\s]+/pytest-\d+(?:/popen-gw\d+)?/[\w-]+"
    r"|tmp\w{8})"
)
"""Under the temporary folder: a clone, a test's folder, or any other."""
# Not inside a word or a path, unless that is a URL's scheme, a colour, a flag or an escape.
_AT_A_START = r"(?:(?<![\w./~])|(?<=file://)|(?<=[\d\[]m)|(?<=-[IL])|(?<=\\[nt]))"
_OPENING = "<path:"
_NAME = re.compile(f"{_OPENING}([^>]*)>")


class Paths:
    def __init__(self, folder: Path, repo: Path | None) -> None:
        self._temp = Path(tempfile.gettempdir())
        self._roots = {
            "FOLDER": folder,
            "REPO": repo or folder,
            "PYTHON": Path(sys.prefix),
            "HOME": Path.home(),
        }
        self._names = {
            str(spelling): name
            for name, root in reversed(self._roots.items())
            for spelling in (root, root.resolve())
            if root.name
        }
        self._made_up: dict[str, int] = {}
        made_up = _MADE_UP.replace("{name}", re.escape(repo.name) if repo else r"[^/\s]+")
        temps = "|".join(map(re.escape, {"/tmp", str(self._temp), str(self._temp.resolve())}))
        deep = [root for root in sorted(self._names, key=len, reverse=True) if root.count("/") > 1]
        shallow = [_AT_A_START + re.escape(root) for root in self._names if root not in deep]
        local = [*map(re.escape, deep), f"(?:{temps}){made_up}", *shallow]
        tops = "|".join(map(re.escape, {*_USUAL_TOPS, *os.listdir("/")} - {"dev"}))  # noqa: PTH208
        self._local = re.compile(rf"(?:{'|'.join(local)})(?![\w-])")
        self._start = re.compile(
            f"{self._local.pattern}|{_AT_A_START}/(?P<top>{tops})(?=/)|{_OPENING}"
        )

    def hidden_in(self, value: Any) -> Any:
        return _in_each_text(value, lambda text: self._start.sub(self._name_of, text))

    def restored_in(self, value: Any) -> Any:
        return _in_each_text(value, lambda text: _NAME.sub(self._start_of, text))

    def alike(self, recorded: Any, value: Any) -> bool:
        """Equal, but for where a path starts: the folder that it was recorded in may have moved."""
        if recorded == value:
            return True
        if isinstance(recorded, dict) and isinstance(value, dict):
            return self.alike([*map(list, recorded.items())], [*map(list, value.items())])
        if isinstance(recorded, list) and isinstance(value, list):
            return len(recorded) == len(value) and all(map(self.alike, recorded, value))
        if not (isinstance(recorded, str) and isinstance(value, str)):
            return False
        first, *parts = map(re.escape, self._local.split(recorded))
        start = rf"(?:{self._local.pattern}|/)\S*?"
        # Atomic groups: the earliest place for each part will do, so nothing is tried twice.
        middle = "".join(f"(?>{start}{part})" for part in parts[:-1])
        return bool(parts and re.fullmatch(f"{first}{middle}{start}{parts[-1]}", value))

    def _name_of(self, found: re.Match[str]) -> str:
        if found[0] == _OPENING:  # the text's own, which must not be read as ours
            return f"{_OPENING}>"
        name = found["top"] or self._names.get(found[0])
        name = name or f"TEMP{self._made_up.setdefault(found[0], len(self._made_up) + 1)}"
        return f"{_OPENING}{name}>"

    def _start_of(self, found: re.Match[str]) -> str:
        if numbered := re.fullmatch(r"TEMP(\d+)", name := found[1]):
            return str(self._temp / f"tmp{numbered[1]:0>8}")
        return str(self._roots.get(name, f"/{name}")) if name else _OPENING


def _in_each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(name): _in_each_text(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [_in_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value

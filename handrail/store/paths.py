"""Absolute paths have no place in a recording: they tell of one machine, and of one day."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PLACEHOLDER = "<path>"

_USUAL_TOPS = ["Users", "etc", "home", "mnt", "opt", "private", "root", "tmp", "usr", "var"]
_MADE_UP = (
    r"/(?:handrail-[0-9a-f]{16}/[^/\s]+/work/{name}"
    r"|pytest-of-[^/\s]+/pytest-\d+(?:/popen-gw\d+)?/[\w-]+"
    r"|tmp\w{8})"
)
"""Under the temporary folder: a clone, a test's folder, or any other."""


class Paths:
    """Only a path's start is hidden, so that what differed in its end still differs."""

    def __init__(self, folder: Path, repo: Path | None) -> None:
        temp = Path(tempfile.gettempdir())
        made_up = _MADE_UP.replace("{name}", re.escape(repo.name) if repo else r"[^/\s]+")
        known = _any_of([folder, *([repo] if repo else []), Path.home(), Path(sys.prefix)])
        tops = "|".join(map(re.escape, {*_USUAL_TOPS, *os.listdir("/")} - {"dev"}))  # noqa: PTH208
        self._start = re.compile(
            rf"(?:{known}|(?:{_any_of([temp])}|/tmp){made_up})(?![\w-])"
            rf"|(?:(?<=file://)|(?<![\w./~])(?<!{PLACEHOLDER}))/(?:{tops})(?=/)"
        )

    def hidden_in(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.hidden_in(name): self.hidden_in(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.hidden_in(item) for item in value]
        return self._start.sub(PLACEHOLDER, value) if isinstance(value, str) else value


def fits(recorded: Any, value: Any) -> bool:
    """Whether they are equal, or would be with the start of each path hidden."""
    if recorded == value:
        return True
    if isinstance(recorded, dict) and isinstance(value, dict):
        return fits([*map(list, recorded.items())], [*map(list, value.items())])
    if isinstance(recorded, list) and isinstance(value, list):
        return len(recorded) == len(value) and all(map(fits, recorded, value))
    if not (isinstance(recorded, str) and isinstance(value, str) and PLACEHOLDER in recorded):
        return False
    first, *middle, last = map(re.escape, recorded.split(PLACEHOLDER))
    # Atomic groups: the earliest place for each part will do, so nothing is tried twice.
    pattern = first + "".join(f"(?>/.*?{part})" for part in middle) + f"/.*?{last}"
    return re.fullmatch(pattern, value) is not None


def _any_of(folders: Iterable[Path]) -> str:
    """Longest first. A folder at the top is left to the rule for all such."""
    names = {
        str(each) for folder in folders for each in (folder, folder.resolve()) if each.parts[2:]
    }
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"

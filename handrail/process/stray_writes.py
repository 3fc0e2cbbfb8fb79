"""Refusing a Python agent's write to the user's checkout, as when it forgets `turn.workdir`.

No sandbox can go around a part of this process, but Python reports each write before it is made.
"""

import errno
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from handrail.process.turn_local import TurnLocal

IsUsers = Callable[[Path], bool]

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each event, which of its arguments are paths, each with the one that is its `dir_fd`.
_PATHS: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.truncate": [(0, None)],
    "os.chmod": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "shutil.rmtree": [(0, 1)],
}
_THROUGH_LINKS = ("open", "os.truncate", "os.chmod")


class WriteGuard:
    """Of one turn."""

    def __init__(self, is_users: IsUsers | None) -> None:
        self.is_users, self.is_over = is_users, False

    def switch_on(self) -> None:
        """For this thread or task, those that inherit its context, and threads that they start."""
        if self.is_users:
            _listen()
            _guard.set(self)


_guard = TurnLocal[WriteGuard]()


@cache
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _PATHS or not ((guard := _guard.get()) and (is_users := guard.is_users)):
        return
    if event == "open" and not arguments[2] & _WRITING:
        return
    for place, folder in _PATHS[event]:
        if isinstance(arguments[place], int) or (folder and arguments[folder] not in (None, -1)):
            continue
        given = Path(os.fsdecode(arguments[place]))
        if event in _THROUGH_LINKS or given.name in ("", ".."):
            file = Path(os.path.realpath(given))
        else:
            file = Path(os.path.realpath(given.parent), given.name)
        if is_users(file):
            said = "an agent may not write to your checkout; start the path from turn.workdir"
            raise PermissionError(errno.EACCES, said, str(file))

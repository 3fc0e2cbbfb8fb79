"""Locks on files. A lock dies with its process, and its file exists only while it is needed."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from handrail.store.files import PRIVATE_FILE


@contextmanager
def locking(path: Path, seconds: float, keep: Callable[[], bool] = lambda: False) -> Iterator[bool]:
    """Gives whether the lock was taken in time. Its file is then removed, unless `keep` says so."""
    lock = FileLock(path, mode=PRIVATE_FILE, thread_local=False)
    with suppress(Timeout):
        lock.acquire(timeout=seconds)
    if not lock.is_locked:
        yield False
        return
    try:
        yield True
    finally:
        # Removed while it is held. Whoever then locks the removed file is made by filelock to try
        # again on a new one, so two can never hold the same name.
        with suppress(OSError):
            if not keep():
                path.unlink()
        lock.release()


def is_locked(path: Path) -> bool:
    """It needs no write access, and any number of processes can ask at once."""
    try:
        file = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, PermissionError):  # a live driver's database is as private as this
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(file)
    return False

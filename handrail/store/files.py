"""Helpers for the files that handrail writes: private modes, atomic writes and lock files."""

import errno
import fcntl
import os
import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from handrail.address import OWN_FOLDER

PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
_SQLITE_HEADER = b"SQLite format 3"
SQLITE_SUFFIXES = ("", "-wal", "-shm")
"""The endings of a SQLite database's files: itself, its log and the log's index."""


def make_private(path: Path) -> None:
    """Take all access away from other users, if the path exists and is this user's."""
    with suppress(OSError):
        found = path.lstat()
        if found.st_mode & 0o077 and found.st_uid == os.geteuid() and not path.is_symlink():
            path.chmod(stat.S_IMODE(found.st_mode) & ~0o077)


def make_private_folder(folder: Path) -> None:
    make_parent_folder(folder)
    folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
    make_private(folder)


def make_parent_folder(path: Path) -> None:
    """Create the folder that `path` goes in. A `.handrail` folder is private and git-ignored."""
    if path.parent.name != OWN_FOLDER:
        path.parent.mkdir(parents=True, exist_ok=True)
        return
    make_private_folder(path.parent)
    if not (path.exists() or (ignore := path.with_name(".gitignore")).exists()):
        write_atomically(ignore, b"*\n", PRIVATE_FILE)


def is_part_of_a_database(path: Path) -> bool:
    """Return whether writing to this path would destroy a SQLite database."""
    path = path.resolve()
    for main in {Path(str(path).removesuffix(suffix)) for suffix in SQLITE_SUFFIXES}:
        # Do not open a database that is in use: closing it would drop SQLite's locks on it.
        if Path(f"{main}-wal").exists():
            return True
        if main.is_file():
            with main.open("rb") as file:
                if file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER:
                    return True
    return False


def write_atomically(path: Path, content: bytes, mode: int) -> None:
    """Create or replace a file atomically. After a failure, `path` is unchanged."""
    if path.exists() and not path.is_file():  # a pipe or a terminal must not be replaced
        path.write_bytes(content)
        return
    with _temp_file_for(target := path.resolve(), content, mode) as temp:
        if target.exists() and not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        temp.replace(target)


def write_new(path: Path, content: bytes) -> None:
    """Create a file atomically. Raise `FileExistsError` if `path` exists."""
    with _temp_file_for(path, content, None) as temp:
        try:
            os.link(temp, path)
        except OSError:  # the path exists, or this file system has no hard links
            path.touch(exist_ok=False)
            temp.replace(path)


@contextmanager
def _temp_file_for(path: Path, content: bytes, mode: int | None) -> Iterator[Path]:
    """Yield a temporary file beside `path` that has the content. An `OSError` names `path`.

    If `mode` is None, the file has the default mode.
    """
    temp = path.with_name(f".handrail-{secrets.token_hex(8)}")
    try:
        temp.touch(0o666 if mode is None else PRIVATE_FILE, exist_ok=False)
        with temp.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # some file systems report a full disk only now
        if mode not in (None, PRIVATE_FILE):
            temp.chmod(mode)
        yield temp
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            temp.unlink()


@contextmanager
def locking(path: Path, seconds: float, keep: Callable[[], bool] = lambda: False) -> Iterator[bool]:
    """Yield whether the lock was taken in time. Afterwards, remove its file unless `keep()`."""
    lock = FileLock(path, mode=PRIVATE_FILE, thread_local=False)
    with suppress(Timeout):
        lock.acquire(timeout=seconds)
    if not lock.is_locked:
        yield False
        return
    try:
        yield True
    finally:
        # Remove the file while holding it. If another process then locks the removed file,
        # filelock makes it try again on a new one, so two never hold the same name.
        with suppress(OSError):
            if not keep():
                path.unlink()
        lock.release()


def is_locked(path: Path) -> bool:
    """Return whether a lock file is held. This needs no write access, and blocks no other check."""
    try:
        file = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, PermissionError):  # the database is as private as its lock
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(file)
    return False

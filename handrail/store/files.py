"""The files that handrail writes: private, written whole or not at all, and locked."""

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
_SQLITE = b"SQLite format 3"
_SQLITE_SUFFIXES = ("", "-wal", "-shm")


def make_private(path: Path) -> None:
    """Take all access away from other users, if the path exists and is this user's."""
    with suppress(OSError):
        found = path.lstat()
        if found.st_mode & 0o077 and found.st_uid == os.geteuid() and not path.is_symlink():
            path.chmod(stat.S_IMODE(found.st_mode) & ~0o077)


def make_private_folder(folder: Path) -> None:
    make_room_for(folder)
    folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
    make_private(folder)


def make_room_for(path: Path) -> None:
    """Make the folder that `path` goes in. handrail's own is private, and git ignores it."""
    if path.parent.name != OWN_FOLDER:
        path.parent.mkdir(parents=True, exist_ok=True)
        return
    make_private_folder(path.parent)
    if not (path.exists() or (ignore := path.with_name(".gitignore")).exists()):
        write_whole(ignore, b"*\n", PRIVATE_FILE)


def is_part_of_a_database(path: Path) -> bool:
    """Whether writing to this path would destroy a SQLite database."""
    path = path.resolve()
    for main in {Path(str(path).removesuffix(suffix)) for suffix in _SQLITE_SUFFIXES}:
        # Closing a file drops the locks that SQLite holds on it in this process.
        if Path(f"{main}-wal").exists():
            return True
        if main.is_file():
            with main.open("rb") as file:
                if file.read(len(_SQLITE)) == _SQLITE:
                    return True
    return False


def write_whole(path: Path, content: bytes, mode: int) -> None:
    """Make or replace a file. After any failure, what was at `path` is as it was."""
    if path.exists() and not path.is_file():  # a pipe or a terminal must not be replaced
        path.write_bytes(content)
        return
    with _draft_for(target := path.resolve(), content, mode) as draft:
        if target.exists() and not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        draft.replace(target)


def write_new(path: Path, content: bytes) -> None:
    """Make a file, whole or not at all. Raises `FileExistsError` if `path` is taken."""
    with _draft_for(path, content, None) as draft:
        try:
            os.link(draft, path)
        except OSError:  # it is taken, or this file system has no hard links
            path.touch(exist_ok=False)
            draft.replace(path)


@contextmanager
def _draft_for(path: Path, content: bytes, mode: int | None) -> Iterator[Path]:
    """A finished file beside `path`. With no mode, it has the usual one. Errors name `path`."""
    draft = path.with_name(f".handrail-{secrets.token_hex(8)}")
    try:
        draft.touch(0o666 if mode is None else PRIVATE_FILE, exist_ok=False)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # some file systems report a full disk only now
        if mode not in (None, PRIVATE_FILE):
            draft.chmod(mode)
        yield draft
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()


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

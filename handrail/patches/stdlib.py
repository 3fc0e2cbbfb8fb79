"""Hooks in Python's standard library, for agents that run inside this process.

A sandbox, an environment and a working directory belong to a whole process, but a Python agent
needs its own for one turn. So handrail hooks the places where an agent starts a process, starts a
thread or writes a file. Each hook takes a `current` function. Where that returns None, as it does
outside a turn, the library behaves as usual.

We rely on:

- `Popen.__init__` starting every process of `subprocess` and `asyncio`, and its parameters.
- `BaseProcess.start` starting every process of `multiprocessing`, and so of a process pool.
- `os.system` returning a wait status.
- A thread calling its own `run` attribute, and a pool's methods taking the function first.
- Each `map` of `multiprocessing`'s `ThreadPool` calling the private `_map_async`.
- The arguments of the audit events in `_WRITE_EVENTS`.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial, wraps
from multiprocessing.pool import ThreadPool
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Protocol

from handrail.patches import once
from handrail.threads import THREAD_NAME, TurnEnded

_ARGUMENTS_BEFORE_ENV = 10
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each path that an event changes: the index of the path, and the index of its `dir_fd`.
_WRITE_EVENTS: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.truncate": [(0, None)],
    "os.chmod": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.symlink": [(1, 2)],
    "os.link": [(1, 3)],
    "shutil.rmtree": [(0, 1)],
}
_FOLLOW_LINKS = ("open", "os.truncate", "os.chmod")


class ProcessHook(Protocol):
    def on_start(self, options: dict[str, Any], start: Callable[[list[str]], None]) -> None:
        """Edit `Popen`'s keyword `options`, then call `start` with a prefix for the command."""


class WriteHook(Protocol):
    def on_write(self, file: Path) -> None:
        """Raise an error to prevent the write to this absolute path."""


@once
def hook_processes(current: Callable[[], ProcessHook | None]) -> None:
    """Send `subprocess.Popen` and `os.system` through the current hook."""
    init, system = subprocess.Popen.__init__, os.system

    @wraps(init)
    def hooked_init(process: Any, /, *arguments: Any, **options: Any) -> None:
        def start(prefix: list[str]) -> None:
            if not prefix:
                return init(process, *arguments, **options)
            command, *others = arguments or [options.pop("args")]
            return init(process, _prefixed(prefix, command, options), *others, **options)

        hook = current() if len(arguments) <= _ARGUMENTS_BEFORE_ENV else None
        return hook.on_start(options, start) if hook else start([])

    @wraps(system)
    def hooked_system(command: Any) -> int:
        if not current():
            return system(command)
        code = subprocess.call(command, shell=True)
        return -code if code < 0 else code << 8

    os.system = hooked_system
    subprocess.Popen.__init__ = hooked_init  # type: ignore[method-assign, assignment]


def _prefixed(prefix: list[str], command: Any, options: dict[str, Any]) -> list[Any]:
    """Return the command after `prefix`, moving `shell` and `executable` into it from `options`."""
    words = [command] if isinstance(command, str | bytes | os.PathLike) else list(command)
    if options.pop("shell", False):
        words = ["/bin/sh", "-c", *words]
    return [*prefix, options.pop("executable", None) or words[0], *words[1:]]


@once
def hook_multiprocessing(on_start: Callable[[], None]) -> None:
    """Call `on_start` before `multiprocessing` starts a process, which it does without `Popen`."""
    start = BaseProcess.start

    @wraps(start)
    def hooked_start(process: BaseProcess) -> None:
        on_start()
        start(process)

    BaseProcess.start = hooked_start  # type: ignore[method-assign, assignment]


Setup = Callable[[], None]
_thread_hooks: list[Callable[[], Setup | None]] = []


@once
def hook_threads(current: Callable[[], Setup | None]) -> None:
    """Run the current setup function before a new thread's work, or work submitted to a pool.

    The setup and the work share a context of their own. Threads from `spawn` are left alone.
    """
    _thread_hooks.append(current)
    _patch_threads(_current_setups)


def _current_setups() -> list[Setup]:
    return [setup for current in _thread_hooks if (setup := current())]


@once
def _patch_threads(current: Callable[[], list[Setup]]) -> None:
    start = threading.Thread.start

    @wraps(start)
    def hooked_start(thread: threading.Thread) -> None:
        if (setups := current()) and thread.name != THREAD_NAME:
            # The turn reports why it ended, so its threads need not print a traceback.
            thread.run = partial(_run_after, setups, _quietly, thread.run)  # type: ignore[method-assign]
        start(thread)

    def hook_pool(pool: type, method: str, run: Callable[..., Any]) -> None:
        submit = getattr(pool, method)

        @wraps(submit)
        def hooked_submit(pool: Any, /, *arguments: Any, **named: Any) -> Any:
            if not (setups := current()):
                return submit(pool, *arguments, **named)
            work, *others = arguments or [named.pop("func")]
            # A pool's threads serve many turns, so one that starts here must not get the setup.
            return Context().run(submit, pool, partial(run, setups, work), *others, **named)

        setattr(pool, method, hooked_submit)

    threading.Thread.start = hooked_start  # type: ignore[method-assign, assignment]
    hook_pool(ThreadPoolExecutor, "submit", _run_after)
    for method in ("apply_async", "_map_async", "imap", "imap_unordered"):
        hook_pool(ThreadPool, method, _run_in_a_thread_pool)


def _run_after(setups: list[Setup], work: Any, /, *arguments: Any, **named: Any) -> Any:
    context = copy_context()
    for setup in setups:
        context.run(setup)
    return context.run(work, *arguments, **named)


def _run_in_a_thread_pool(setups: list[Setup], work: Any, /, *arguments: Any, **named: Any) -> Any:
    try:
        return _run_after(setups, work, *arguments, **named)
    except TurnEnded as error:  # only an `Exception` leaves the pool's thread alive
        raise RuntimeError(str(error)) from None


def _quietly(run: Callable[[], None]) -> None:
    with suppress(TurnEnded):
        run()


@once
def hook_writes(current: Callable[[], WriteHook | None]) -> None:
    """Show the current hook each file that Python is about to write, move or remove."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _WRITE_EVENTS or not (hook := current()):
            return
        if event == "open" and not arguments[2] & _WRITE_FLAGS:
            return
        for index, dir_fd in _WRITE_EVENTS[event]:
            has_dir_fd = dir_fd and arguments[dir_fd] not in (None, -1)
            if isinstance(arguments[index], int) or has_dir_fd:
                continue  # a file descriptor has no path to check
            path = Path(os.fsdecode(arguments[index]))
            if event in _FOLLOW_LINKS or path.name in ("", ".."):
                hook.on_write(Path(os.path.realpath(path)))
            else:
                hook.on_write(Path(os.path.realpath(path.parent), path.name))

    sys.addaudithook(on_event)


def define_o_path() -> None:
    """Add Linux's `os.O_PATH`, which landlockpy needs and conda's builds of Python lack."""
    vars(os).setdefault("O_PATH", 0o10000000)

"""Run one command, such as an agent, a check or a setup, and collect its output."""

import mmap
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait as ready
from pathlib import Path
from tempfile import TemporaryFile
from threading import Event
from typing import IO, Protocol

import psutil

from handrail.live_output import Show, text_decoder
from handrail.process.sandbox import Sandbox, advice_on, temp_settings
from handrail.process.trees import end_marked, marked, new_mark
from handrail.secrets import Secrets
from handrail.threads import CancelScope, OutOfTime, Stopped, spawn

MAX_PRINTED_BYTES = 256_000_000

_POLL_SECONDS = 0.05
_SECONDS_TO_REPORT = 3
_READ_BYTES = 4_000_000

# Inside a git hook these point at the user's repository, so git in a clone would act on that.
_GIT_LOCATIONS = {
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_WORK_TREE",
}


@dataclass(frozen=True)
class CommandResult:
    exit_code: int | None
    """None if the command ran out of time or was cancelled."""
    stdout: str
    stderr: str
    is_cut: bool
    """Whether standard output was longer than could be kept."""
    has_flooded: bool
    """Whether the command was ended for printing more than `MAX_PRINTED_BYTES`."""

    def require_exit(self, cancel_scope: CancelScope) -> None:
        """Raise `Stopped` or `OutOfTime` if the command was cancelled or ran out of time."""
        if self.exit_code is None:
            raise Stopped if cancel_scope.is_stopping else OutOfTime


@dataclass(frozen=True)
class Watch:
    """Lets a caller read a running command's output. Such a command is stopped with SIGINT."""

    stdout: Path
    poll: Callable[[], object]
    """Called many times a second while the command runs."""


class ProcessMeter(Protocol):
    """Meters the model calls of the processes of one turn."""

    @property
    def must_stop(self) -> bool: ...
    def variables(self, environment: Mapping[str, str], program: str = "") -> dict[str, str]: ...
    def require_live(self) -> None: ...


def environment() -> dict[str, str]:
    """Return this process's environment, without the variables that point git at a repository."""
    return {name: value for name, value in os.environ.items() if name not in _GIT_LOCATIONS}


@dataclass(frozen=True)
class Launcher:
    """Runs commands with the settings that all the commands of one driver share."""

    mark: str
    wrapper: Sequence[str] = ()
    """A prefix for each command, with `{workdir}` filled in."""
    import_roots: Sequence[str] = ()
    """Folders of the working directory that go first on Python's path."""
    env: Mapping[str, str] = field(default_factory=dict)
    show: Show | None = None
    """Receives the commands' output as it is printed, except the output that a `Watch` reads."""
    sandbox: Sandbox | None = None
    on_denied: Callable[[str], object] = lambda advice: None
    """Receives advice for the user when a command's error may come from the sandbox."""
    current_meter: Callable[[], ProcessMeter | None] = lambda: None

    def run(
        self,
        argv: Sequence[str],
        cwd: Path,
        cancel_scope: CancelScope,
        *,
        stdin: str = "",
        keep: int,
        merged: bool = False,
        env: Mapping[str, str | None] | None = None,
        watch: Watch | None = None,
    ) -> CommandResult:
        """Run the command until it exits or the scope ends. Keep `keep` bytes of each stream.

        A None in `env` removes that variable. Raises `TurnEnded` if a model call ended the turn.
        """
        cancel_scope.check()
        own_mark, older, meter = new_mark(), psutil.pids(), self.current_meter()
        with (
            ExitStack() as cleanup,
            TemporaryFile() as input_file,
            watch.stdout.open("w+b") if watch else TemporaryFile() as out,
            TemporaryFile() as err,
            ExitStack() as pipes,
        ):
            if temp := self.sandbox.new_temp() if self.sandbox else None:
                cleanup.callback(shutil.rmtree, temp, ignore_errors=True)

            def has_flooded() -> bool:
                printed = sum(os.fstat(each.fileno()).st_size for each in (out, err))
                return printed > MAX_PRINTED_BYTES

            echoes = [_Echo(f, self.show) for f in ([err] if watch else [out, err]) if self.show]

            def must_stop() -> bool:
                for echo in echoes:
                    echo.catch_up()
                if watch:
                    watch.poll()
                return has_flooded() or bool(meter and meter.must_stop)

            input_file.write(stdin.encode(errors="replace"))
            input_file.seek(0)
            inherited = environment()
            inherited |= meter.variables(inherited, argv[0]) if meter else {}
            given = inherited | dict(env or {}) | self._variables(cwd, temp)
            variables = {name: value for name, value in given.items() if value is not None}
            variables |= marked(self.mark, own_mark)
            to_out = pipes.enter_context(_pipe_to(out))
            to_err = to_out if merged else pipes.enter_context(_pipe_to(err))

            def start(prefix: list[str]) -> subprocess.Popen[bytes]:
                return subprocess.Popen(
                    [*prefix, *argv],
                    cwd=cwd,
                    env=variables,
                    stdin=input_file,
                    stdout=to_out,
                    stderr=to_err,
                    start_new_session=True,
                )

            if self.sandbox and temp:
                process = self.sandbox.for_program(Path(argv[0]).name).start(start, cwd, temp)
            else:
                process = start([word.replace("{workdir}", str(cwd)) for word in self.wrapper])
            exited = spawn(process.wait)
            exit_code = None
            try:
                with suppress(OutOfTime, Stopped):
                    was_ended = _must_end(exited, cancel_scope, must_stop)
                    exit_code = -signal.SIGKILL if was_ended else exited.result()
            finally:
                if watch and not exited.done():
                    with suppress(OSError):
                        os.killpg(process.pid, signal.SIGINT)
                    wait([exited], _SECONDS_TO_REPORT)
                end_marked(own_mark, process.pid, older)
                pipes.close()
                for echo in echoes:
                    echo.catch_up()
            if meter:
                meter.require_live()
            is_cut, flooded = out.seek(0, os.SEEK_END) > keep, has_flooded()
            stdout, stderr = _read_truncated(out, keep), _read_truncated(err, keep)
            errors = stdout + stderr if exit_code or watch else stderr
            if advice := self.sandbox and advice_on(errors):
                self.on_denied(advice)
                stderr += f"\n[{advice}]"
            return CommandResult(exit_code, stdout, stderr, is_cut, flooded)

    def _variables(self, cwd: Path, temp: Path | None) -> dict[str, str]:
        first = [str(cwd / root) for root in self.import_roots]
        path = os.pathsep.join(filter(None, [*first, os.environ.get("PYTHONPATH")]))
        variables = {**self.env, "PWD": str(cwd), **(temp_settings(temp) if temp else {})}
        return variables | ({"PYTHONPATH": path} if first else {})


@contextmanager
def _pipe_to(file: IO[bytes]) -> Iterator[int]:
    """Yield a pipe into `file`. Given the file itself, `> /dev/stdout` would empty it."""
    (reading, writing), is_over = os.pipe(), Event()

    def copy() -> None:
        with open(reading, "rb", buffering=0) as pipe:  # noqa: PTH123
            is_last = False
            # Never wait for the pipe to close: a child that escaped may hold it open.
            while not is_last:
                is_last = is_over.is_set()
                if ready([reading], 0 if is_last else _POLL_SECONDS):
                    if not (more := pipe.read(_READ_BYTES)):
                        return
                    file.write(more)
                    file.flush()

    copying = spawn(copy)
    try:
        yield writing
    finally:
        is_over.set()
        os.close(writing)
        copying.result()


class _Echo:
    """Shows the text that is added to a file."""

    def __init__(self, stream: IO[bytes], show: Show) -> None:
        self._stream, self._show, self._read = stream, show, 0
        self._decoder = text_decoder()

    def catch_up(self) -> None:
        # `pread` does not move the file's offset, at which `_pipe_to` writes.
        if more := os.pread(self._stream.fileno(), _READ_BYTES, self._read):
            self._read += len(more)
            self._show(self._decoder.decode(more))


def _must_end(
    exited: Future[int], cancel_scope: CancelScope, must_stop: Callable[[], bool]
) -> bool:
    """Wait for the command. Return False when it exits, or True as soon as `must_stop` does."""
    while not wait([exited], _POLL_SECONDS).done:
        cancel_scope.check()
        if cancel_scope.seconds_left() <= 0:
            raise OutOfTime
        if must_stop():
            return True
    if {-exited.result(), exited.result() - 128} & {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}:
        # A shutdown signals every process at once. If the driver's own signal follows, the command
        # was interrupted and has not failed.
        with suppress(OutOfTime):
            cancel_scope.within(1).wait_for_stop()
    return False


def _read_truncated(stream: IO[bytes], keep: int) -> str:
    """Return the whole output or, if too long, its start and its end, where tests are summed up."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    if size <= keep:
        return stream.read(size).decode(errors="replace")
    with mmap.mmap(stream.fileno(), size, access=mmap.ACCESS_READ) as output:
        secrets = Secrets()  # never cut through a secret: half of it could not be hidden later
        left, _ = secrets.around(output, keep // 4)
        _, right = secrets.around(output, size - keep + keep // 4)
        gap = f"\n[{right - left:,} bytes left out]\n".encode()
        return (output[:left] + gap + output[right:]).decode(errors="replace")


def find_program(name: str, folder: Path) -> str | None:
    """Return the full path of a program. A name with a slash is a path from `folder`."""
    found = shutil.which(folder / Path(name).expanduser() if "/" in name else name)
    return found and str(Path(found).absolute())

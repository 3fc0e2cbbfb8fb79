"""Confining what a command can write to: Landlock on Linux, and Seatbelt on macOS.

Reading and the network stay open. Both systems hold for all that the command starts.
"""

import os
import re
import secrets
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

import landlockpy
from landlockpy import AccessFS, AccessNet

from handrail.errors import InputError
from handrail.secrets import Secrets
from handrail.threads import spawn

T = TypeVar("T")

_DENIED = re.compile(r"permission denied|operation not permitted|\bEACCES\b|\bEPERM\b", re.I)
_MOST_QUOTED = 160
_OLDEST_LANDLOCK = 2  # before it, no file can be moved to another folder
_SEATBELT = "/usr/bin/sandbox-exec"
_TO_A_FILE = AccessFS.WRITE_FILE | AccessFS.TRUNCATE
_TO_A_FOLDER = (
    _TO_A_FILE
    | AccessFS.REMOVE_DIR
    | AccessFS.REMOVE_FILE
    | AccessFS.MAKE_DIR
    | AccessFS.MAKE_REG
    | AccessFS.MAKE_SOCK
    | AccessFS.MAKE_FIFO
    | AccessFS.MAKE_SYM
    | AccessFS.REFER
)
_DEVICES = re.compile(r"null|zero|full|u?random|tty|ptmx|pts|shm|dtracehelper|dri|kfd|nvidia.*")

# A missing one is made if its program is installed. `${NAME:-default}` is read as a shell would.
_CACHES = {
    "${XDG_CACHE_HOME:-~/.cache}": "sh",
    "~/.cache": "sh",
    "~/Library/Caches": "sandbox-exec",
    "${PIP_CACHE_DIR:-}": "sh",
    "${UV_CACHE_DIR:-}": "sh",
    "${UV_PYTHON_INSTALL_DIR:-~/.local/share/uv/python}": "uv",
    "${npm_config_cache:-~/.npm}": "npm",
    "${NPM_CONFIG_CACHE:-}": "npm",
    "~/.local/share/pnpm/store": "pnpm",
    "~/.yarn/berry": "yarn",
    "~/.bun/install/cache": "bun",
    "${CARGO_HOME:-~/.cargo}/registry": "cargo",
    "${CARGO_HOME:-~/.cargo}/git": "cargo",
    "${GOMODCACHE:-}": "go",
    "${GOCACHE:-}": "go",
    "${GOPATH:-~/go}/pkg": "go",
    "~/.m2/repository": "mvn",
    "~/.m2/wrapper": "mvnw",
    "${GRADLE_USER_HOME:-~/.gradle}": "gradle",
    "${NUGET_PACKAGES:-~/.nuget/packages}": "dotnet",
    "${CCACHE_DIR:-}": "ccache",
}
_CARGOS_FILES = (".package-cache", ".package-cache-mutate", ".global-cache")
_STATE = {
    "claude": ("${CLAUDE_CONFIG_DIR:-~/.claude}", "~/.local/state/claude", "~/.claude.json"),
    "codex": ("${CODEX_HOME:-~/.codex}",),
    "gemini": ("~/.gemini",),
    "aider": ("~/.aider",),
    "opencode": ("~/.local/share/opencode", "~/.local/state/opencode", "~/.config/opencode"),
}


def why_unavailable() -> str | None:
    if sys.platform == "darwin":
        # It cannot start within another sandbox.
        tried = [_SEATBELT, "-p", "(version 1)(allow default)", "/usr/bin/true"]
        works = (
            shutil.which(_SEATBELT) and not subprocess.run(tried, capture_output=True).returncode
        )
        return None if works else f"{_SEATBELT} does not work here"
    with suppress(OSError):  # a container may forbid the question
        if landlockpy.abi_version() >= _OLDEST_LANDLOCK:
            return None
    return "it needs macOS, or Linux 5.19 or later with Landlock enabled"


@dataclass(frozen=True)
class Sandbox:
    temp: Path
    """Commands get their temporary folders in here."""
    spared: Sequence[Path]
    """What stays out of reach, even if it lies within a cache."""
    writable: Sequence[Path] = ()
    is_left_to_the_command: bool = False
    """For Codex, whose own sandbox cannot start within another."""

    @classmethod
    def with_caches(cls, temp: Path, spared: Sequence[Path], writable: Sequence[Path]) -> Self:
        if reason := why_unavailable():
            raise InputError(
                f"this system cannot keep agents to their clones: {reason}. To go on without "
                "that, put `sandbox = false` in the workspace"
            )
        caches = [path for path, program in _CACHES.items() if shutil.which(program)]
        devices = [path for path in Path("/dev").iterdir() if _DEVICES.fullmatch(path.name)]
        bare = cls(temp, spared)
        bare._make(caches)
        locks = (f"${{CARGO_HOME:-~/.cargo}}/{name}" for name in _CARGOS_FILES)
        return bare._allowing([*_expanded([*_CACHES, *locks]), *devices, *writable])

    def new_temp(self) -> Path:
        """Its name is short, as the path of a Unix socket may have only about 100 bytes."""
        while True:
            with suppress(FileExistsError):
                (folder := self.temp / secrets.token_hex(2)).mkdir()
                return folder

    def for_program(self, name: str) -> Self:
        """With the state of that coding CLI, if it is one."""
        self._make(state := _STATE.get(name, ()))
        return self._allowing(_expanded(state))

    def _allowing(self, paths: Iterable[Path]) -> Self:
        more = [part for path in paths for part in self._without_the_spared(path.resolve())]
        return replace(self, writable=list(dict.fromkeys([*self.writable, *more])))

    def start(self, start: Callable[[list[str]], T], *own: Path) -> T:
        """Call `start` with what goes in front of its command, which may also write to `own`."""
        if self.is_left_to_the_command:
            return start([])
        paths = [*(path.resolve() for path in own), *self.writable]
        if sys.platform == "darwin":
            return start(seatbelt(paths))

        def confine_and_start() -> T:
            _landlock(paths)
            return start([])

        # Landlock binds one thread for good, and the processes that it starts.
        return spawn(confine_and_start).result()

    def _make(self, paths: Iterable[str]) -> None:
        """Only what exists can be allowed, so a missing folder is made, as its tool would."""
        for path in _expanded(paths):
            if path.suffix != ".json" and not any(map(path.is_relative_to, self.spared)):
                with suppress(OSError):
                    path.mkdir(parents=True, exist_ok=True)

    def _without_the_spared(self, path: Path) -> Iterator[Path]:
        """Landlock can deny nothing below an allowed folder, so its other entries are allowed."""
        if not path.exists() or any(map(path.is_relative_to, self.spared)):
            return
        if any(each.is_relative_to(path) for each in self.spared):
            for entry in path.iterdir():
                if not (entry.is_symlink() or entry.name.startswith("handrail-")):  # other runs'
                    yield from self._without_the_spared(entry)
        else:
            yield path


def advice_on(output: str) -> str | None:
    """If a command has complained as it would of a write that the sandbox has denied."""
    if not (found := _DENIED.search(output)):
        return None
    line = output[output.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0]
    said = Secrets().hidden_in(line).strip()[-_MOST_QUOTED:]
    return f"{said}. If the sandbox denied that, add the path to the workspace's `writable`"


def temp_settings(folder: Path) -> dict[str, str]:
    """For a command's environment. Java and Claude Code do not read `TMPDIR`."""
    names = ("TMPDIR", "TMP", "TEMP", "CLAUDE_CODE_TMPDIR")
    java = f'"-Djava.io.tmpdir={folder}" {os.environ.get("JAVA_TOOL_OPTIONS", "")}'.strip()
    return dict.fromkeys(names, str(folder)) | {"JAVA_TOOL_OPTIONS": java}


def seatbelt(paths: Sequence[Path]) -> list[str]:
    """The paths are parameters, so that none is read as a part of the profile."""
    allowed = "".join(f'(subpath (param "P{place}"))' for place in range(len(paths)))
    terminals = '(regex #"^/dev/(fd/|ttys)[0-9]+$")'
    profile = (
        f"(version 1)(allow default)(deny file-write*)(allow file-write* {allowed}{terminals})"
    )
    return [_SEATBELT, "-p", profile, *(f"-DP{n}={path}" for n, path in enumerate(paths)), "--"]


def _landlock(paths: Sequence[Path]) -> None:
    # landlockpy needs it, and a Python that was built for old systems, as conda's are, lacks it.
    vars(os).setdefault("O_PATH", 0o10000000)
    handled = _TO_A_FOLDER | AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK
    with landlockpy.Ruleset(handled_fs=handled, handled_net=AccessNet.NONE) as rules:
        for path in paths:
            with suppress(FileNotFoundError):
                rules.allow_path(path, _TO_A_FOLDER if path.is_dir() else _TO_A_FILE)
        rules.restrict()


def _expanded(paths: Iterable[str]) -> Iterator[Path]:
    for path in paths:
        text = re.sub(r"\$\{(\w+):-(.*?)\}", lambda it: os.environ.get(it[1]) or it[2], path)
        # `Path.expanduser` raises where there is no home.
        if (expanded := Path(os.path.expanduser(text))).is_absolute():  # noqa: PTH111
            yield expanded

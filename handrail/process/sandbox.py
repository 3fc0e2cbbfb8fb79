"""Limit where a command can write, with Landlock on Linux and Seatbelt on macOS.

Reading and the network stay open. The limits also apply to every process that the command starts.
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
from handrail.patches.stdlib import define_o_path
from handrail.secrets import Secrets
from handrail.threads import spawn

T = TypeVar("T")

_DENIED = re.compile(r"permission denied|operation not permitted|\bEACCES\b|\bEPERM\b", re.I)
_MAX_QUOTED_CHARACTERS = 160
_OLDEST_LANDLOCK = 2  # version 1 lets no file be moved to another folder
_SEATBELT = "/usr/bin/sandbox-exec"
_FILE_ACCESS = AccessFS.WRITE_FILE | AccessFS.TRUNCATE
_FOLDER_ACCESS = (
    _FILE_ACCESS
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

# A missing cache folder is made if its program is installed. `${NAME:-default}` is as in a shell.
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
_CARGO_FILES = (".package-cache", ".package-cache-mutate", ".global-cache")
_CLI_STATE = {
    "claude": ("${CLAUDE_CONFIG_DIR:-~/.claude}", "~/.local/state/claude", "~/.claude.json"),
    "codex": ("${CODEX_HOME:-~/.codex}",),
    "gemini": ("~/.gemini",),
    "aider": ("~/.aider",),
    "opencode": ("~/.local/share/opencode", "~/.local/state/opencode", "~/.config/opencode"),
}


def why_unavailable() -> str | None:
    """Return the reason why this system has no sandbox, or None if it has one."""
    if sys.platform == "darwin":
        # Seatbelt cannot start within another sandbox.
        probe = [_SEATBELT, "-p", "(version 1)(allow default)", "/usr/bin/true"]
        if shutil.which(_SEATBELT) and not subprocess.run(probe, capture_output=True).returncode:
            return None
        return f"{_SEATBELT} does not work here"
    with suppress(OSError):  # a container may forbid this system call
        if landlockpy.abi_version() >= _OLDEST_LANDLOCK:
            return None
    return "it needs macOS, or Linux 5.19 or later with Landlock enabled"


@dataclass(frozen=True)
class Sandbox:
    """The paths that commands may write to."""

    temp: Path
    """Commands get their temporary folders in here."""
    protected: Sequence[Path]
    """Paths that stay read-only, even if they lie within a cache."""
    writable: Sequence[Path] = ()
    is_left_to_the_command: bool = False
    """Whether the command confines itself. Codex's own sandbox cannot start within another."""

    @classmethod
    def with_caches(cls, temp: Path, protected: Sequence[Path], writable: Sequence[Path]) -> Self:
        """Return a sandbox that allows `writable`, the usual tool caches and harmless devices."""
        if reason := why_unavailable():
            raise InputError(
                f"this system cannot keep agents to their clones: {reason}. To go on without "
                "that, put `sandbox = false` in the workspace"
            )
        caches = [path for path, program in _CACHES.items() if shutil.which(program)]
        devices = [path for path in Path("/dev").iterdir() if _DEVICES.fullmatch(path.name)]
        bare = cls(temp, protected)
        bare._make_folders(caches)
        locks = (f"${{CARGO_HOME:-~/.cargo}}/{name}" for name in _CARGO_FILES)
        return bare._allowing([*_expanded([*_CACHES, *locks]), *devices, *writable])

    def new_temp(self) -> Path:
        """Make a temporary folder with a short name: a Unix socket's path has about 100 bytes."""
        while True:
            with suppress(FileExistsError):
                (folder := self.temp / secrets.token_hex(2)).mkdir()
                return folder

    def for_program(self, name: str) -> Self:
        """Return a sandbox that also allows the program's own state, if it is a coding CLI."""
        self._make_folders(state := _CLI_STATE.get(name, ()))
        return self._allowing(_expanded(state))

    def _allowing(self, paths: Iterable[Path]) -> Self:
        more = [part for path in paths for part in self._unprotected_parts(path.resolve())]
        return replace(self, writable=list(dict.fromkeys([*self.writable, *more])))

    def start(self, start: Callable[[list[str]], T], *own: Path) -> T:
        """Call `start` with a prefix for its command. The command may also write to `own`."""
        if self.is_left_to_the_command:
            return start([])
        paths = [*(path.resolve() for path in own), *self.writable]
        if sys.platform == "darwin":
            return start(seatbelt(paths))

        def confine_and_start() -> T:
            _landlock(paths)
            return start([])

        # Landlock confines the calling thread for ever, so use a new thread.
        return spawn(confine_and_start).result()

    def _make_folders(self, paths: Iterable[str]) -> None:
        """Make the missing folders, because only a path that exists can be allowed."""
        for path in _expanded(paths):
            if path.suffix != ".json" and not any(map(path.is_relative_to, self.protected)):
                with suppress(OSError):
                    path.mkdir(parents=True, exist_ok=True)

    def _unprotected_parts(self, path: Path) -> Iterator[Path]:
        """Yield the parts of `path` to allow. Landlock cannot deny a path in an allowed folder."""
        if not path.exists() or any(map(path.is_relative_to, self.protected)):
            return
        if any(each.is_relative_to(path) for each in self.protected):
            for entry in path.iterdir():
                is_another_runs = entry.name.startswith("handrail-")
                if not (entry.is_symlink() or is_another_runs):
                    yield from self._unprotected_parts(entry)
        else:
            yield path


def advice_on(output: str) -> str | None:
    """Return advice for the user if `output` has an error that the sandbox may have caused."""
    if not (found := _DENIED.search(output)):
        return None
    line = output[output.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0]
    quoted = Secrets().redact(line).strip()[-_MAX_QUOTED_CHARACTERS:]
    return f"{quoted}. If the sandbox denied that, add the path to the workspace's `writable`"


def temp_settings(folder: Path) -> dict[str, str]:
    """Return the variables that name a temporary folder. Java and Claude Code ignore `TMPDIR`."""
    names = ("TMPDIR", "TMP", "TEMP", "CLAUDE_CODE_TMPDIR")
    java = f'"-Djava.io.tmpdir={folder}" {os.environ.get("JAVA_TOOL_OPTIONS", "")}'.strip()
    return dict.fromkeys(names, str(folder)) | {"JAVA_TOOL_OPTIONS": java}


def seatbelt(paths: Sequence[Path]) -> list[str]:
    """Return the command prefix for macOS. Paths are parameters, so none can alter the profile."""
    allowed = "".join(f'(subpath (param "P{index}"))' for index in range(len(paths)))
    allowed += '(regex #"^/dev/(fd/|ttys)[0-9]+$")'  # terminals
    profile = f"(version 1)(allow default)(deny file-write*)(allow file-write* {allowed})"
    return [_SEATBELT, "-p", profile, *(f"-DP{n}={path}" for n, path in enumerate(paths)), "--"]


def _landlock(paths: Sequence[Path]) -> None:
    define_o_path()
    handled = _FOLDER_ACCESS | AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK
    with landlockpy.Ruleset(handled_fs=handled, handled_net=AccessNet.NONE) as rules:
        for path in paths:
            with suppress(FileNotFoundError):
                rules.allow_path(path, _FOLDER_ACCESS if path.is_dir() else _FILE_ACCESS)
        rules.restrict()


def _expanded(paths: Iterable[str]) -> Iterator[Path]:
    for path in paths:
        text = re.sub(
            r"\$\{(\w+):-(.*?)\}", lambda match: os.environ.get(match[1]) or match[2], path
        )
        # `Path.expanduser` raises where there is no home.
        if (expanded := Path(os.path.expanduser(text))).is_absolute():  # noqa: PTH111
            yield expanded

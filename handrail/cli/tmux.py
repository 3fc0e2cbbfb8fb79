"""The tmux session that shows a run. The run is not inside it, so closing it does no harm."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from rich.console import Console

from handrail.address import Address, address_of, in_full, lanes_of
from handrail.cli.flags import TmuxFlags
from handrail.cli.output_filter import OutputFilter
from handrail.engine.run import Run
from handrail.errors import InputError, requiring_extra
from handrail.process import marked
from handrail.state import Roster, StateView
from handrail.store.files import make_private_folder
from handrail.views.lanes import Lanes

if TYPE_CHECKING:
    from libtmux import Session, Window

_OWNER_OPTION = "@handrail"
_PANES_PER_WINDOW = 6
_WIDTH, _HEIGHT = 200, 50  # until somebody attaches
_PANE_OPTION = "@handrail_pane"
_OUR_PANES_FORMAT = f"#{{?{_PANE_OPTION},#{{pane_id}},}}"
# A pane ignores the keyboard, even Ctrl-C, and stays open after its command ends.
_PANE_SCRIPT = 'stty -isig -echo; "$@"; exec tail -f /dev/null'


class TmuxRun:
    """Shows a run in tmux.

    The session opens at the first state, when we hold the run's lock and its preflight has passed.
    """

    def __init__(
        self,
        flags: TmuxFlags,
        roster: Roster,
        session_name: str,
        run_id: str,
        db: Address,
        max_children: int | None,
        output: OutputFilter,
    ) -> None:
        if flags.attach and not (sys.stdin and sys.stdin.isatty()):
            raise InputError("--attach needs a terminal; use --tmux, and attach later")
        self.attaches = flags.attach
        self._roster, self._run_id, self._db = roster, run_id, address_of(db)
        self._max_children, self._output = max_children, output
        owner = f"{run_id} {sha256(os.fsencode(str(self._db))).hexdigest()[:12]}"
        name = flags.session_name or session_name
        self._tmux = _TmuxSession(name, flags.tmux_socket, owner, replace=flags.replace)
        self._lanes: Lanes | None = None
        self._attached: threading.Thread | None = None

    @contextmanager
    def showing(self, run: Run, console: Console) -> Iterator[Callable[[StateView], None]]:
        """Yield a `watch` for `Run.finish`. On exit, keep the session and wait for a detach."""
        run.show_on(self._show)
        # Users expect a run in tmux to continue when they close their terminal.
        signal.signal(signal.SIGHUP, self._output.discard)
        try:
            yield partial(self._watch, console)
        finally:
            if self._attached:
                self._attached.join()

    def _show(self, lease_id: str, text: str) -> None:
        if self._lanes:
            self._lanes.show(lease_id, text)

    def _watch(self, console: Console, view: StateView) -> None:
        self._lanes = self._lanes or self._open(view, console)
        self._lanes.watch(view)

    def _open(self, view: StateView, console: Console) -> Lanes:
        make_private_folder((folder := lanes_of(self._db, self._run_id)).parent)
        make_private_folder(folder)
        lanes = Lanes(folder, self._roster, self._max_children or view.limits.max_children)
        status = [sys.executable, "-P", "-m", "handrail", "status", "--watch"]
        title = f"To end the run: handrail stop {self._run_id}"
        try:
            status += ["--db", str(self._db), "--", self._run_id]
            self._tmux.open(title, status, _database_env(self._db), lanes.files)
        except InputError as error:
            raise InputError(f"{error}\nRun {self._run_id!r} can be resumed.") from None
        console.print(f"To watch: {shlex.join(self._tmux.attach_command)}")
        console.print(f"The lanes' output is kept in {folder}")
        if self.attaches:
            console.quiet = True
            self._attached = threading.Thread(target=self._attach, args=[console], daemon=True)
            self._attached.start()
        return lanes

    def _attach(self, console: Console) -> None:
        try:
            self._tmux.attach(self._output.terminal)
        finally:
            console.quiet = False


def _database_env(db: Address) -> dict[str, str]:
    """Return the variables that the status pane needs to open the database.

    A pane does not inherit our environment, and a password in its command would be visible.
    """
    if isinstance(db, Path):
        return {}
    libpq = {name: value for name, value in os.environ.items() if name.startswith("PG")}
    return libpq | {"HANDRAIL_DB": in_full(db)}


class _TmuxSession:
    """A session of ours. The constructor only checks that the name is free; `open` creates it."""

    def __init__(self, name: str, socket: Path | None, owner: str, *, replace: bool) -> None:
        with requiring_extra("tmux"):
            from libtmux import Server
        if not shutil.which("tmux"):
            raise InputError("--tmux needs tmux, which was not found")
        if socket and not socket.parent.is_dir():
            raise InputError(f"--tmux-socket: there is no folder {socket.parent}; create it first")
        # In a name, tmux would replace `.` and `:`, and could run the text after `#` as a command.
        self.name = re.sub(r"[^A-Za-z0-9_ -]", "_", name).lstrip("-") or "handrail"
        current_socket = os.environ.get("TMUX", "").rsplit(",", 2)[0]
        self._socket = str(socket.absolute()) if socket else current_socket
        self._is_inside = bool(current_socket) and self._socket == current_socket
        self._server = Server(socket_path=self._socket or None)
        self._owner, self._may_replace = owner, replace
        self._existing_session()

    @property
    def attach_command(self) -> list[str]:
        if self._is_inside:
            return ["tmux", "switch-client", "-t", self.name]
        return ["tmux", *(["-S", self._socket] if self._socket else []), "attach", "-t", self.name]

    def open(
        self, title: str, status: Sequence[str], env: dict[str, str], files: Sequence[Path]
    ) -> None:
        """Open a pane that runs `status` with `env`, and a pane that follows each file.

        If the session exists, only our panes are replaced. Panes that the user opened stay.
        """
        from libtmux.exc import LibTmuxException

        followers = (["tail", "-n", "2000", "-f", str(file)] for file in files)
        commands = (
            shlex.join(["sh", "-c", _PANE_SCRIPT, "sh", *each]) for each in (status, *followers)
        )
        try:
            session, windows = self._existing_session(), list["Window"]()
            old = session.cmd("list-panes", "-s", "-F", _OUR_PANES_FORMAT).stdout if session else []
            for command in commands:
                name = f"lanes {len(windows) + 1}" if windows else "lanes"
                if session is None:
                    session = self._server.new_session(
                        self.name, window_name=name, window_command=command, x=_WIDTH, y=_HEIGHT
                    )
                    windows.append(session.active_window)
                else:
                    windows.append(session.new_window(name, window_shell=command))
                session.set_option(_OWNER_OPTION, self._owner)
                if env and len(windows) == 1:  # for this pane alone, and not for the session
                    given = (f"-e{name}={value}" for name, value in env.items())
                    windows[0].panes[0].cmd("respawn-pane", "-k", *given, command)
                _add_panes(windows[-1], list(islice(commands, _PANES_PER_WINDOW - 1)))
            for pane_id in filter(None, old):
                self._server.cmd("kill-pane", target=pane_id)
            windows[0].panes[0].cmd("select-pane", "-T", title)
            windows[0].select()
        except LibTmuxException as error:
            raise InputError(f"tmux cannot open the session {self.name!r}: {error}") from None

    def attach(self, terminal: TextIO) -> None:
        """Attach to the session, and return when the user detaches."""
        env = os.environ | marked()  # so that the tmux client ends with this process
        if not self._is_inside:
            env.pop("TMUX", None)
        subprocess.run(self.attach_command, env=env, stdout=terminal, check=False)

    def _existing_session(self) -> "Session | None":
        """Return the session with our name, if any. Raise `InputError` if we may not take it."""
        # Compare whole names, because tmux itself would also match a prefix.
        session = next((s for s in self._server.sessions if s.session_name == self.name), None)
        if session is None:
            return None
        owner = "".join(session.cmd("show-options", "-qv", _OWNER_OPTION).stdout)
        if not owner:
            raise InputError(
                f"the tmux session {self.name!r} is not handrail's, and is left alone; "
                "give another --session-name"
            )
        if owner != self._owner and not self._may_replace:
            raise InputError(
                f"the tmux session {self.name!r} shows run {owner.partition(' ')[0]!r}; "
                "give --replace, or another --session-name"
            )
        return session


def _add_panes(window: "Window", commands: list[str]) -> None:
    window.set_option("pane-border-status", "top")
    window.set_option("pane-border-format", " #{pane_title} ")
    for command in commands:
        window.panes[-1].split(shell=command)
        window.select_layout("tiled")
    for pane in window.panes:
        pane.set_option(_PANE_OPTION, 1)

"""A tmux session that shows a run. The driver is not in it, so nothing done there harms the run."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from handrail.errors import InputError, requiring_extra
from handrail.process import marked

if TYPE_CHECKING:
    from libtmux import Session, Window
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import sha256

from rich.console import Console

from handrail.address import Address, address_of, in_full, lanes_of
from handrail.cli.flags import InTmux
from handrail.cli.terminal import OutputFilter
from handrail.engine.run import Run
from handrail.spec import Spec
from handrail.state import StateView
from handrail.store.files import make_private_folder
from handrail.views.lanes import Lanes

_OURS = "@handrail"
_PANES_A_WINDOW = 6
_WIDTH, _HEIGHT = 200, 50  # until somebody attaches
_OUR_PANE = "@handrail_pane"
_OUR_PANES = f"#{{?{_OUR_PANE},#{{pane_id}},}}"
# Keys do nothing in a pane, Ctrl-C least of all, and what it has printed stays.
_STAYING = 'stty -isig -echo; "$@"; exec tail -f /dev/null'


class Tmux:
    """Making one changes nothing. It refuses a name that it may not take."""

    def __init__(self, name: str, socket: Path | None, owner: str, *, replace: bool) -> None:
        with requiring_extra("tmux"):
            from libtmux import Server
        if not shutil.which("tmux"):
            raise InputError("--tmux needs tmux, which was not found")
        if socket and not socket.parent.is_dir():
            raise InputError(f"--tmux-socket: there is no folder {socket.parent}")
        # tmux would change a `.` or a `:`, and run what follows a `#`.
        self.name = re.sub(r"[^A-Za-z0-9_ -]", "_", name).lstrip("-") or "handrail"
        around = os.environ.get("TMUX", "").rsplit(",", 2)[0]
        self._socket = str(socket.absolute()) if socket else around
        self._is_inside = bool(around) and self._socket == around
        self._server = Server(socket_path=self._socket or None)
        self._owner, self._may_replace = owner, replace
        self._earlier()

    @property
    def attaching(self) -> list[str]:
        if self._is_inside:
            return ["tmux", "switch-client", "-t", self.name]
        return ["tmux", *(["-S", self._socket] if self._socket else []), "attach", "-t", self.name]

    def open(
        self, title: str, status: Sequence[str], env: dict[str, str], files: Sequence[Path]
    ) -> None:
        """One pane runs `status` with `env`, and one follows each of the files.

        Of an earlier session only our panes go. What the user has opened there stays.
        """
        from libtmux.exc import LibTmuxException

        followers = (["tail", "-n", "2000", "-f", str(file)] for file in files)
        commands = (
            shlex.join(["sh", "-c", _STAYING, "sh", *each]) for each in (status, *followers)
        )
        try:
            session, windows = self._earlier(), list["Window"]()
            old = session.cmd("list-panes", "-s", "-F", _OUR_PANES).stdout if session else []
            for command in commands:
                name = f"lanes {len(windows) + 1}" if windows else "lanes"
                if session is None:
                    session = self._server.new_session(
                        self.name, window_name=name, window_command=command, x=_WIDTH, y=_HEIGHT
                    )
                    windows.append(session.active_window)
                else:
                    windows.append(session.new_window(name, window_shell=command))
                session.set_option(_OURS, self._owner)
                if env and len(windows) == 1:  # for this pane alone, and not for the session
                    given = (f"-e{name}={value}" for name, value in env.items())
                    windows[0].panes[0].cmd("respawn-pane", "-k", *given, command)
                _fill(windows[-1], list(islice(commands, _PANES_A_WINDOW - 1)))
            for pane_id in filter(None, old):
                self._server.cmd("kill-pane", target=pane_id)
            windows[0].panes[0].cmd("select-pane", "-T", title)
            windows[0].select()
        except LibTmuxException as error:
            raise InputError(f"tmux cannot open the session {self.name!r}: {error}") from None

    def attach(self, terminal: TextIO) -> None:
        """Until the user detaches."""
        env = {
            name: value for name, value in os.environ.items() if name != "TMUX" or self._is_inside
        }
        env |= marked()  # it dies with us
        subprocess.run(self.attaching, env=env, stdout=terminal, check=False)

    def _earlier(self) -> "Session | None":
        """By its whole name: tmux itself would take any that starts so."""
        session = next((s for s in self._server.sessions if s.session_name == self.name), None)
        if session is None:
            return None
        owner = "".join(session.cmd("show-options", "-qv", _OURS).stdout)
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


def _fill(window: "Window", commands: list[str]) -> None:
    window.set_option("pane-border-status", "top")
    window.set_option("pane-border-format", " #{pane_title} ")
    for command in commands:
        window.panes[-1].split(shell=command)
        window.select_layout("tiled")
    for pane in window.panes:
        pane.set_option(_OUR_PANE, 1)


class TmuxRun:
    """The session opens at the first `watch`: by then the run is ours, and past its preflight."""

    def __init__(
        self,
        wanted: InTmux,
        spec: Spec,
        run_id: str,
        db: Address,
        max_children: int | None,
        guard: OutputFilter,
    ) -> None:
        if wanted.attach and not (sys.stdin and sys.stdin.isatty()):
            raise InputError("--attach needs a terminal")
        self.attaches = wanted.attach
        self._roster, self._run_id, self._db = spec.team.roster, run_id, address_of(db)
        self._max_children, self._guard = max_children, guard
        owner = f"{run_id} {sha256(os.fsencode(str(self._db))).hexdigest()[:12]}"
        name = wanted.session_name or spec.session_name
        self._tmux = Tmux(name, wanted.tmux_socket, owner, replace=wanted.replace)
        self._lanes: Lanes | None = None
        self._attached: threading.Thread | None = None

    @contextmanager
    def showing(self, run: Run, console: Console) -> Iterator[Callable[[StateView], None]]:
        """Gives a `watch`. The session stays afterwards, and so does one who is attached to it."""
        run.show_on(self._show)
        # People expect what they see in tmux to outlive their terminal.
        signal.signal(signal.SIGHUP, self._guard.go_on_unseen)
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
            self._tmux.open(title, status, _to_open(self._db), lanes.files)
        except InputError as error:
            raise InputError(f"{error}\nRun {self._run_id!r} can be resumed.") from None
        console.print(f"To watch: {shlex.join(self._tmux.attaching)}")
        console.print(f"The lanes' output is kept in {folder}")
        if self.attaches:
            console.quiet = True
            self._attached = threading.Thread(target=self._attach, args=[console], daemon=True)
            self._attached.start()
        return lanes

    def _attach(self, console: Console) -> None:
        try:
            self._tmux.attach(self._guard.terminal)
        finally:
            console.quiet = False


def _to_open(db: Address) -> dict[str, str]:
    """A pane has the environment of tmux's server, and its command is on show."""
    if isinstance(db, Path):
        return {}
    libpq = {name: value for name, value in os.environ.items() if name.startswith("PG")}
    return libpq | {"HANDRAIL_DB": in_full(db)}

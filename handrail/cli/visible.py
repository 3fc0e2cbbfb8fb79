"""Driving a run with its lanes in tmux."""

import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from pathlib import Path

from rich.console import Console

from handrail.address import Address, address_of, in_full, lanes_of
from handrail.cli.flags import InTmux
from handrail.cli.guard import Guard
from handrail.cli.tmux import Tmux
from handrail.errors import InputError
from handrail.graph import Run
from handrail.spec import Spec
from handrail.state import StateView
from handrail.store.files import make_private_folder
from handrail.views.lanes import Lanes


class Visible:
    """The session opens at the first `watch`: by then the run is ours, and past its preflight."""

    def __init__(
        self,
        wanted: InTmux,
        spec: Spec,
        run_id: str,
        db: Address,
        max_children: int | None,
        guard: Guard,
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

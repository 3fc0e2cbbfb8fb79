"""A log file for each lane. A tmux pane only follows the file, so closing it loses nothing."""

import threading
from contextlib import suppress
from pathlib import Path

from handrail.errors import printable
from handrail.models import Entry, Kind, Lease, Receipt, Work
from handrail.models.values import as_text
from handrail.secrets import Secrets
from handrail.state import Roster, StateView
from handrail.views.text import escape_controls, one_line, split_safe

CHARACTERS_PER_TURN = 4_000_000


class Lanes:
    """Gives each running turn a lane, and writes its output there. Call `watch` after each node."""

    def __init__(self, folder: Path, roster: Roster, max_children: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._roster = roster
        secrets = Secrets(role.agent for role in roster.roles.values())
        # Under a contract a role has one turn at a time.
        width = min(max_children, len(roster.roles)) if roster.orchestration else max_children
        self._peers = [_Lane(folder, f"lane-{number + 1}", secrets) for number in range(width)]
        self._coordinator = [_Lane(folder, "coordinator", secrets)] if roster.coordinator else []
        for lane in self._coordinator:
            lane.note(f"The turns of {roster.coordinator} on the goal as a whole show here.")
        self.files = [lane.file for lane in (*self._coordinator, *self._peers)]
        self._held: dict[str, tuple[Lease, _Lane]] = {}
        self._entries_seen: int | None = None

    def show(self, lease_id: str, text: str) -> None:
        """Write a turn's output. Drop it if the turn is over, as an abandoned thread may print."""
        if held := self._held.get(lease_id):
            held[1].show(text)

    def watch(self, view: StateView) -> None:
        for entry in view.ledger(self._entries_seen) if self._entries_seen is not None else ():
            for lease, lane in self._held.values():
                if lease.task_id == entry.task_id and entry.kind != Kind.ASSIGNED:
                    self._show_entry(lane, entry, view)
        self._entries_seen = len(view.state["ledger"])
        in_lanes = {key: lease for key, lease in view.leases.items() if not lease.is_checking}
        self._held = {key: held for key, held in self._held.items() if key in in_lanes}
        for lease in in_lanes.values():
            if lease.is_turn and lease.id not in self._held and (free := self._free_lane(lease)):
                role = self._roster.roles[lease.role]
                name = role.id if role.lane_id in (None, role.id) else f"{role.lane_id} ({role.id})"
                attempt = view.progress(lease.task_id).attempt
                free.begin(role.id, f"{name}: {lease.stage} {lease.task_id}, attempt {attempt}")
                self._held[lease.id] = lease, free

    def _free_lane(self, lease: Lease) -> "_Lane | None":
        """Pick a free lane: the one this role last used, or else an unused one, or else any."""
        if not lease.takes_lane:
            return self._coordinator[0]
        busy = [lane for _, lane in self._held.values()]
        free = (lane for lane in self._peers if lane not in busy)
        return min(free, key=lambda lane: (lane.role != lease.role, bool(lane.role)), default=None)

    def _show_entry(self, lane: "_Lane", entry: Entry, view: StateView) -> None:
        if entry.kind == Kind.RETURNED and isinstance(receipt := view.event, Receipt):
            role, work = self._roster.roles[receipt.role], receipt.returned
            was_streamed = role.is_command or role.signature().model
            if isinstance(work, Work) and work.output is not None and not was_streamed:
                lane.show(as_text(work.output))
        lane.note(f"{entry.kind}: {one_line(entry.reason)}")


class _Lane:
    def __init__(self, folder: Path, name: str, secrets: Secrets) -> None:
        self.file, self.role = folder / f"{name}.log", ""
        self._secrets, self._lock = secrets, threading.Lock()
        self._pending, self._is_mid_line = "", False
        self._characters_left = CHARACTERS_PER_TURN
        self.file.touch(0o600)
        self._write(_pane_title(name))

    def begin(self, role: str, title: str) -> None:
        self.note(title, style="1;36")
        self.role, self._characters_left = role, CHARACTERS_PER_TURN
        self._write(_pane_title(title))

    def note(self, text: str, style: str = "2") -> None:
        with self._lock:
            self._write_output(self._pending)
            self._write("\n" * self._is_mid_line + f"\x1b[{style}m{printable(text)}\x1b[0m\n")
            self._pending, self._is_mid_line = "", False

    def show(self, text: str) -> None:
        with self._lock:
            if self._characters_left > 0:
                safe, self._pending = split_safe(self._pending + text, self._secrets)
                self._write_output(safe[: self._characters_left])
                self._characters_left -= len(safe)
                if self._characters_left <= 0:
                    self._write_output("\n[the rest of this turn's output is not shown]\n")

    def _write_output(self, text: str) -> None:
        if text:
            self._write(text := escape_controls(text))
            self._is_mid_line = not text.endswith("\n")

    def _write(self, text: str) -> None:
        # The file is only a view, so a failed write must not fail the turn.
        with suppress(OSError), self.file.open("a", encoding="utf-8") as file:
            file.write(text)


def _pane_title(text: str) -> str:
    """Return the code that sets a pane's title. `#` is doubled, or tmux would read a style."""
    return f"\x1b]2;{printable(text).replace('#', '##')}\x1b\\"

"""Each lane's output in a file of its own, which a pane only follows. So a pane can be closed."""

import threading
from contextlib import suppress
from pathlib import Path

from handrail.errors import printable
from handrail.models import Entry, Kind, Lease, Receipt, Work
from handrail.models.values import as_text
from handrail.secrets import Secrets
from handrail.state import Roster, StateView
from handrail.views.text import inert, one_line, safe_so_far

CHARACTERS_A_TURN = 4_000_000


class Lanes:
    """A lane holds a turn for as long as that has its lease. Call `watch` after each node."""

    def __init__(self, folder: Path, roster: Roster, max_children: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._roster, keys = roster, Secrets(role.agent for role in roster.roles.values())
        # Under a contract a role has one turn at a time.
        width = min(max_children, len(roster.roles)) if roster.orchestration else max_children
        self._peers = [_Lane(folder, f"lane-{number + 1}", keys) for number in range(width)]
        self._coordinator = [_Lane(folder, "coordinator", keys)] if roster.coordinator else []
        for lane in self._coordinator:
            lane.remark(f"The turns of {roster.coordinator} on the goal as a whole show here.")
        self.files = [lane.file for lane in (*self._coordinator, *self._peers)]
        self._held: dict[str, tuple[Lease, _Lane]] = {}
        self._read: int | None = None

    def show(self, lease_id: str, text: str) -> None:
        """Nothing once the turn is over, whatever an abandoned thread goes on to print."""
        if held := self._held.get(lease_id):
            held[1].show(text)

    def watch(self, view: StateView) -> None:
        for entry in view.ledger(self._read) if self._read is not None else ():
            for lease, lane in self._held.values():
                if lease.task_id == entry.task_id and entry.kind != Kind.ASSIGNED:
                    self._tell(lane, entry, view)
        self._read = len(view.state["ledger"])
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
        if not lease.takes_lane:
            return self._coordinator[0]
        busy = [lane for _, lane in self._held.values()]
        free = (lane for lane in self._peers if lane not in busy)
        return min(free, key=lambda lane: (lane.role != lease.role, bool(lane.role)), default=None)

    def _tell(self, lane: "_Lane", entry: Entry, view: StateView) -> None:
        if entry.kind == Kind.RETURNED and isinstance(receipt := view.event, Receipt):
            role, work = self._roster.roles[receipt.role], receipt.returned
            has_spoken = role.is_command or role.signature().model
            if isinstance(work, Work) and work.output is not None and not has_spoken:
                lane.show(as_text(work.output))
        lane.remark(f"{entry.kind}: {one_line(entry.reason)}")


class _Lane:
    def __init__(self, folder: Path, name: str, keys: Secrets) -> None:
        self.file, self.role = folder / f"{name}.log", ""
        self._keys, self._lock = keys, threading.Lock()
        self._unsure, self._room, self._is_in_a_line = "", CHARACTERS_A_TURN, False
        self.file.touch(0o600)
        self._write(_title(name))

    def begin(self, role: str, title: str) -> None:
        self.remark(title, style="1;36")
        self.role, self._room = role, CHARACTERS_A_TURN
        self._write(_title(title))

    def remark(self, text: str, style: str = "2") -> None:
        with self._lock:
            self._say(self._unsure)
            self._write("\n" * self._is_in_a_line + f"\x1b[{style}m{printable(text)}\x1b[0m\n")
            self._unsure, self._is_in_a_line = "", False

    def show(self, text: str) -> None:
        with self._lock:
            if self._room > 0:
                sure, self._unsure = safe_so_far(self._unsure + text, self._keys)
                self._say(sure[: self._room])
                self._room -= len(sure)
                if self._room <= 0:
                    self._say("\n[the rest of this turn's output is not shown]\n")

    def _say(self, text: str) -> None:
        if text:
            self._write(text := inert(text))
            self._is_in_a_line = not text.endswith("\n")

    def _write(self, text: str) -> None:
        with suppress(OSError), self.file.open("a", encoding="utf-8") as file:  # it is only a view
            file.write(text)


def _title(text: str) -> str:
    """For the pane's border, where tmux would read a `#` as the start of a style."""
    return f"\x1b]2;{printable(text).replace('#', '##')}\x1b\\"

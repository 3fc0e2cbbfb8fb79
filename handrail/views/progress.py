"""A run's progress: a live view on a terminal, or else one line for each ledger entry."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from handrail.models import Kind, Lease, Stage, TaskStatus
from handrail.models.spend import uncertain_mark
from handrail.state import StateView
from handrail.views.spend import amount
from handrail.views.text import COLOURS, entry_line

# A terminal leaves out these entries, because its live view shows the same.
_ROUTINE = (
    *(Kind.ASSIGNED, Kind.CHARGED, Kind.CHECKING, Kind.RETURNED, Kind.READY),
    *(Kind.HANDED_OFF, Kind.APPROVED, Kind.LANDED),
)
_STAGE_LABELS = {
    Stage.WORK: "working",
    Stage.REVIEW: "reviewing",
    Stage.MESSAGE: "reading",
    Stage.LAND: "landing",
}
_MAX_ROWS = 12


@contextmanager
def showing_progress(console: Console, *, live: bool) -> Iterator[Callable[[StateView], None]]:
    """Yield a `watch` for `Run.finish` that shows the run's progress."""
    progress = _ProgressView(console)
    live_view = Live(progress, console=console, transient=True, refresh_per_second=5)
    with live_view if live and console.is_interactive else nullcontext():
        yield progress.watch


class _ProgressView:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._printed: int | None = None
        self._view: StateView | None = None
        self._seen_at = time.monotonic()
        self._granted_at: dict[str, float] = {}
        self._is_partial = False
        """Whether the run has made calls that could not be measured."""
        self._uncertain = ""

    def watch(self, view: StateView) -> None:
        if self._printed is None:  # a resumed run does not print its earlier entries
            self._printed = len(view.state["ledger"]) if view.now else 0
            self._is_partial = bool(view.unmeasured())
            self._uncertain = uncertain_mark(view.uncertain())
        for entry in view.ledger(self._printed):
            self._printed += 1
            self._is_partial |= (is_unmeasured := entry.code == "unmeasured")
            if entry.code == "uncertain":
                self._uncertain = uncertain_mark(view.uncertain())
            if is_unmeasured or not (self._console.is_interactive and entry.kind in _ROUTINE):
                self._console.print(entry_line(entry), soft_wrap=True)
        now = time.monotonic()
        self._granted_at = {key: self._granted_at.get(key, now) for key in view.state["leases"]}
        self._view, self._seen_at = view, now

    def __rich__(self) -> RenderableType:
        if (view := self._view) is None:
            return Text("Preparing...", "dim")
        return Group(Text(), self._lanes(view), Text(), _tasks(view), self._spend(view))

    def _lanes(self, view: StateView) -> Table:
        turns = [lease for lease in view.leases.values() if lease.takes_lane]
        others = [lease for lease in view.leases.values() if not lease.takes_lane]
        lanes = view.limits.max_children
        table = Table(box=None, header_style="dim", pad_edge=False)
        for title in (f"lanes: {len(turns)} of {lanes} busy", "role", "task", "attempt", "time"):
            table.add_column(title, no_wrap=True)
        for lease in (others + turns)[:_MAX_ROWS]:
            table.add_row(*map(Text, self._lane_row(view, lease)))
        for _ in range(min(lanes, _MAX_ROWS) - len(turns)):
            table.add_row(Text("idle", "dim"))
        return table

    def _lane_row(self, view: StateView, lease: Lease) -> list[str]:
        now = time.monotonic()
        took = f"{now - self._granted_at.get(lease.id, now):.0f} s"
        if lease.stage == Stage.AUDIT:
            return ["final check", "", "", "", took]
        attempt = f"{view.progress(lease.task_id).attempt} of {view.limits.max_attempts}"
        doing = "checking" if lease.is_checking else _STAGE_LABELS[lease.stage]
        return [doing, lease.role, lease.task_id, attempt, took]

    def _spend(self, view: StateView) -> Text:
        spend, limits = view.spend, view.limits
        tokens = amount(f"{spend.tokens:,}", spend.tokens, self._is_partial)
        tokens += f" of {limits.max_tokens:,}" if limits.max_tokens else ""
        usd = amount(f"${spend.usd:.2f}", spend.usd, self._is_partial)
        usd += f" of ${limits.max_usd:.2f}" if limits.max_usd else ""
        seconds = spend.seconds + time.monotonic() - self._seen_at
        turns = f"{spend.steps:,} of {view.max_steps:,} turns"
        text = f"{usd}, {tokens} tokens{self._uncertain}, {turns}, {seconds:.0f} s"
        return Text.assemble(("spend  ", "dim"), text)


def _tasks(view: StateView) -> Table:
    counts = Counter(map(view.status, view.task_ids))
    found = [each for each in TaskStatus if counts[each]]
    words = [Text(f"{counts[each]} {each}", COLOURS.get(each, "")) for each in found]
    total = counts.total()
    bar = ProgressBar(total, total - counts[TaskStatus.OPEN], width=24, complete_style="cyan")
    row = Table.grid(padding=(0, 2))
    row.add_row(Text("tasks", "dim"), bar, Text(", ").join(words))
    return row

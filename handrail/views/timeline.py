"""A run's jobs (its turns, landings and audits), and the timeline that shows when each ran."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from handrail.models import (
    GOAL,
    Audit,
    Failed,
    Finished,
    Kind,
    Landing,
    Receipt,
    Stage,
    Verdict,
    is_turn,
    read_event,
)
from handrail.rules.routes import GATES, lane_of, next_node
from handrail.state import StateView
from handrail.views.text import duration

_STAGES = {"lander": Stage.LAND, "auditor": Stage.AUDIT}
_CHECK = "check"
_TICK_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 43200)


@dataclass(frozen=True)
class JobRecord:
    """A finished job, with what the ledger says about it."""

    step: int
    task_id: str
    event: Finished
    lane: str
    outcome: str | None
    """The node after the job's gate, or None if the job has not reached its gate."""
    assignment: str
    refusal: str | None
    is_inherited: bool
    """Whether the job is from before a fork, so that its times are on another run's clock."""

    @property
    def refusal_adds_nothing(self) -> bool:
        """Whether the refusal only quotes the turn's own failure, findings or failed check."""
        if not isinstance(self.event, Receipt) or self.refusal is None:
            return False
        returned, check = self.event.returned, self.event.check
        if isinstance(returned, Failed):
            return self.refusal == returned.reason
        if isinstance(returned, Verdict):
            return self.refusal == "\n".join(returned.findings)
        # Each further objection would be on a line of its own.
        before, quoted, after = self.refusal.partition(str(check))
        return bool(check and quoted) and "\n" not in before + after


def job_records(view: StateView) -> Iterator[JobRecord]:
    assignments, refusals = _assignments_and_refusals(view)
    origin, step = view.opened.origin if view.opened else None, 0
    for index, stored in enumerate(view.state["arrivals"]):
        step += is_turn(stored)
        if not isinstance(event := read_event(stored), Finished):
            continue
        lane = lane_of(event)
        task_id = (event.culprit or "") if isinstance(event, Audit) else event.task_id
        refusal = refusals.get((step, task_id, GATES.get(lane, "")))
        if isinstance(event, Landing):
            refusal = event.refusal
        node_after_gate = next_node(event) if refusal is None else "send_back"
        is_past_gate = index < view.now or event.lease_id not in view.leases
        yield JobRecord(
            step=step,
            task_id=task_id,
            event=event,
            lane=lane,
            outcome=node_after_gate if is_past_gate else None,
            assignment=assignments.get(step, "") if is_turn(stored) else "",
            refusal=refusal,
            is_inherited=origin is not None and index < origin.arrivals,
        )


def _assignments_and_refusals(
    view: StateView,
) -> tuple[dict[int, str], dict[tuple[int, str, str], str]]:
    """Return why each step's turn was assigned, and each refusal by step, task and gate."""
    latest: dict[str, str] = {}
    assignments, refusals = {}, {}
    for entry in view.state["ledger"]:
        if entry["kind"] == Kind.ASSIGNED:
            latest[entry["task_id"]] = entry["reason"]
        elif entry["kind"] == Kind.RETURNED and "role" in entry:
            assignments[entry["step"]] = latest.get(entry["task_id"], "")
        elif "gate" in entry:
            refusals[entry["step"], entry["task_id"], entry["gate"]] = entry["reason"]
    return assignments, refusals


@dataclass(frozen=True)
class Bar:
    """One job on the timeline. Its times are in seconds on the run's clock."""

    task_id: str
    role: str
    stage: str
    began: float
    ended: float
    ending: str
    """`refused`, `running` or empty."""


class Timeline:
    """The bars of a run, in named rows."""

    def __init__(self, view: StateView) -> None:
        self.seconds = max(view.spend.seconds, 0.001)
        lanes: list[list[Bar]] = []
        checks: list[list[Bar]] = []
        others: dict[str, list[Bar]] = {}
        for bar in sorted(_bars(view), key=lambda bar: (bar.began, bar.ended)):
            if bar.stage in _STAGES.values():
                others.setdefault("landings", []).append(bar)
            elif bar.task_id == GOAL and bar.stage == Stage.WORK:
                others.setdefault("whole goal", []).append(bar)
            else:
                _place(bar, checks if bar.stage == _CHECK else lanes)
        self.rows = {
            f"{name} {place}": row
            for name, rows in (("lane", lanes), (_CHECK, checks))
            for place, row in enumerate(rows, 1)
        } | others
        bars = (bar for row in self.rows.values() for bar in row)
        self.kinds = {"refused" if bar.ending == "refused" else bar.stage for bar in bars}

    def percent(self, seconds: float) -> float:
        return round(100 * seconds / self.seconds, 3)

    def ticks(self) -> list[tuple[float, str]]:
        """Return up to seven marks for the time axis, each as a percentage and a label."""
        least = self.seconds / 7
        scale = 10 ** math.floor(math.log10(least))
        nice = (scale, 2 * scale, 5 * scale, 10 * scale) if least < 1 else _TICK_SECONDS
        gap = next((each for each in nice if each >= least), least)
        marks = (gap * number for number in range(math.ceil(0.93 * self.seconds / gap)))
        return [(self.percent(mark), duration(mark)) for mark in marks]


def _place(bar: Bar, rows: list[list[Bar]]) -> None:
    """Put the bar in the first free row, since a run does not record which lane a turn used."""
    for row in rows:
        if row[-1].ended <= bar.began and row[-1].ending != "running":
            row.append(bar)
            return
    rows.append([bar])


def _bars(view: StateView) -> Iterator[Bar]:
    """Yield a bar for each job, or two for a turn that left its lane during a slow check."""
    slow = (each for each in view.state["arrivals"] if each["kind"] == "checking")
    left_at = {each["lease_id"]: each.get("seconds", 0) for each in slow}
    for lease_id, bar in _bars_by_lease(view):
        if bar.began < (left := left_at.get(lease_id, 0)) <= bar.ended:
            yield replace(bar, ended=left, ending="")
            yield replace(bar, stage=_CHECK, began=left)
        else:
            yield bar


def _bars_by_lease(view: StateView) -> Iterator[tuple[str, Bar]]:
    for job in job_records(view):
        if not job.is_inherited:
            event, ending = job.event, "" if job.refusal is None else "refused"
            stage = event.stage if isinstance(event, Receipt) else _STAGES[job.lane]
            role = getattr(event, "role", "")
            bar = Bar(job.task_id, role, stage, event.began, event.seconds, ending)
            yield event.lease_id, bar
    for lease in view.leases.values():
        if (began := view.granted_at(lease)) < view.spend.seconds:
            bar = Bar(lease.task_id, lease.role, lease.stage, began, view.spend.seconds, "running")
            yield lease.id, bar

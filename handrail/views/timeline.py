"""Each turn, landing and audit of a run, and who was busy when."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from handrail.models import (
    GOAL,
    Audit,
    Finished,
    Kind,
    Landing,
    Receipt,
    Stage,
    is_turn,
    read_event,
)
from handrail.rules.routes import GATES, lane_of, next_node
from handrail.state import StateView
from handrail.views.text import duration


@dataclass(frozen=True)
class JobRecord:
    step: int
    task_id: str
    event: Finished
    lane: str
    outcome: str | None
    """The node after the lane's gate. None while it has not got there."""
    assignment: str
    refusal: str | None
    is_inherited: bool
    """Whether it is from before a fork, and so on another run's clock."""


def job_records(view: StateView) -> Iterator[JobRecord]:
    assignments, refusals = _from_the_ledger(view)
    origin, step = view.opened.origin if view.opened else None, 0
    for index, stored in enumerate(view.state["arrivals"]):
        step += is_turn(stored)
        if (lane := lane_of(stored)) == "orchestrator":
            continue
        event = read_event(stored)
        assert isinstance(event, Finished)
        task_id = (event.culprit or "") if isinstance(event, Audit) else event.task_id
        refusal = refusals.get((step, task_id, GATES.get(lane)))
        if isinstance(event, Landing):
            refusal = event.refusal
        is_through = index < view.now or event.lease_id not in view.leases
        yield JobRecord(
            step=step,
            task_id=task_id,
            event=event,
            lane=lane,
            outcome=_outcome(lane, event, refusal) if is_through else None,
            assignment=assignments.get(step, "") if is_turn(stored) else "",
            refusal=refusal,
            is_inherited=origin is not None and index < origin.arrivals,
        )


def _outcome(lane: str, event: Finished, refusal: str | None) -> str:
    if refusal is not None:
        return "send_back"
    is_work = lane in ("worker", "coordinator")
    return next_node(getattr(event, "returned", None)) if is_work else "orchestrator"


def _from_the_ledger(
    view: StateView,
) -> tuple[dict[int, str], dict[tuple[int, str, str | None], str]]:
    """Why each step's turn had been assigned, and what each gate refused."""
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


_STAGES = {"lander": Stage.LAND, "auditor": Stage.AUDIT}
_CHECK = "check"
_NICE_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 43200)


@dataclass(frozen=True)
class Bar:
    task_id: str
    role: str
    stage: str
    began: float
    ended: float
    ending: str
    """`refused`, `running` or empty."""


class Timeline:
    def __init__(self, view: StateView) -> None:
        self.seconds = max(view.spend.seconds, 0.001)
        lanes: list[list[Bar]] = []
        checks: list[list[Bar]] = []
        others: dict[str, list[Bar]] = {}
        for bar in sorted(_bars(view), key=lambda bar: (bar.began, bar.ended)):
            if bar.stage in _STAGES.values():
                others.setdefault("landings", []).append(bar)
            elif bar.task_id == GOAL and bar.stage == Stage.WORK:
                others.setdefault("the whole", []).append(bar)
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
        least = self.seconds / 7
        scale = 10 ** math.floor(math.log10(least))
        nice = (scale, 2 * scale, 5 * scale, 10 * scale) if least < 1 else _NICE_SECONDS
        gap = next((each for each in nice if each >= least), least)
        marks = (gap * number for number in range(math.ceil(0.93 * self.seconds / gap)))
        return [(self.percent(mark), duration(mark)) for mark in marks]


def _place(bar: Bar, rows: list[list[Bar]]) -> None:
    """A turn has no lane of its own: it is drawn in the first that is free."""
    for row in rows:
        if row[-1].ended <= bar.began and row[-1].ending != "running":
            row.append(bar)
            return
    rows.append([bar])


def _bars(view: StateView) -> Iterator[Bar]:
    """A turn that left its lane for a slow check is two."""
    slow = (each for each in view.state["arrivals"] if each["kind"] == "checking")
    left_at = {each["lease_id"]: each.get("seconds", 0) for each in slow}
    for lease_id, bar in _of_leases(view):
        if bar.began < (left := left_at.get(lease_id, 0)) <= bar.ended:
            yield replace(bar, ended=left, ending="")
            yield replace(bar, stage=_CHECK, began=left)
        else:
            yield bar


def _of_leases(view: StateView) -> Iterator[tuple[str, Bar]]:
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

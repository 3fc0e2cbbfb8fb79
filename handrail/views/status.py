"""A run that may be under way, with its handoffs, in a few lines or as JSON."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from pydantic_core import to_jsonable_python
from rich.text import Text

from handrail.errors import printable
from handrail.models import PASSED, Json, Lease, Stage, is_turn
from handrail.rules.caps import turn_cap
from handrail.state import StateView
from handrail.state.frontier import Frontier
from handrail.views.snapshot import Snapshot
from handrail.views.summary import Outcome, counts, gauges, money, task_lines
from handrail.views.text import COLOURS, one_line


@dataclass(frozen=True, slots=True)
class HandoffStatus:
    task_id: str
    sender: str
    receiver: str | None
    """None where no role was to get it."""
    state: Literal["blocked", "ready", "taken_up"]
    blocked_on: str | None = None

    def __str__(self) -> str:
        way = f"{self.sender} to {self.receiver}" if self.receiver else f"from {self.sender}"
        return f"{self.task_id} ({way})"


def handoffs(view: StateView, begun: Collection[str]) -> list[HandoffStatus]:
    """Those that are taken up, oldest first, and then the rest.

    A lease alone takes up nothing: `begun` has those whose agent was seen to start.
    """
    taken, latest, makers = [], dict[str, Json](), dict[str, str]()
    for receipt in _turns(view):
        task_id, role = receipt["task_id"], receipt["role"]
        if task_id in latest and _is_passed_on(latest[task_id], role, _stage(receipt)):
            taken.append(_taken_up(task_id, makers.get(task_id, "orchestrator"), role))
        latest[task_id] = receipt
        if _stage(receipt) == Stage.WORK:
            makers[task_id] = role
    running = {lease.task_id: lease for lease in view.leases.values() if lease.is_turn}
    waiting: list[HandoffStatus] = []
    for task_id, receipt in latest.items():
        if task_id not in view.state["tasks"] or view.status(task_id) in PASSED:
            continue
        progress, lease = view.progress(task_id), running.get(task_id)
        sender = makers.get(task_id, "orchestrator")
        receiver = next(iter(progress.reviewers), progress.role) or ""
        if receipt["refusal"]:
            waiting += _refused(view, receipt)
        elif not _is_passed_on(receipt, receiver, progress.stage):
            continue
        elif lease and lease.stage != Stage.MESSAGE and lease.id in begun:
            taken.append(_taken_up(task_id, sender, receiver))
        else:
            cause = None if lease else _cause(view, task_id, receiver)
            waiting.append(_waiting(task_id, sender, receiver, cause))
    return [*taken, *waiting]


def _turns(view: StateView) -> Iterator[Json]:
    """Each with the handoff gate's `refusal`. One that the budget ended has taken up nothing."""
    ledger = view.state["ledger"]
    refusals = {
        entry["step"]: entry["reason"] for entry in ledger if entry.get("gate") == "handoff"
    }
    for step, each in enumerate(filter(is_turn, view.state["arrivals"]), start=1):
        if _stage(each) != Stage.MESSAGE and each["returned"]["kind"] != "starved":
            yield {**each, "refusal": refusals.get(step)}


def _stage(receipt: Json) -> str:
    return str(receipt.get("stage", Stage.WORK))


def _is_passed_on(before: Json, role: str, stage: str) -> bool:
    is_transfer = stage == Stage.WORK and before["returned"]["kind"] == "transfer"
    is_transfer = is_transfer and not before["refusal"]
    return role != before["role"] and (stage == Stage.REVIEW or is_transfer)


def _refused(view: StateView, receipt: Json) -> Iterator[HandoffStatus]:
    task, returned = view.task(receipt["task_id"]), receipt["returned"]
    roles = view.roles
    reviewers = (name for name, role in roles.items() if role.lane == "reviewer")
    receiver = returned.get("to") or next(
        iter(reviewers if task.reviewers is None else task.reviewers), None
    )
    has_hints = receipt["role"] in roles and roles[receipt["role"]].hints
    if returned["kind"] in ("done", "transfer") and (receiver or has_hints):
        yield _waiting(task.id, receipt["role"], receiver, receipt["refusal"])


def _cause(view: StateView, task_id: str, receiver: str) -> str | None:
    progress = view.progress(task_id)
    cause = turn_cap(view, task_id, receiver, progress.needs) or progress.reason
    return str(cause) if cause else None


def _taken_up(task_id: str, sender: str, receiver: str) -> HandoffStatus:
    return HandoffStatus(task_id=task_id, sender=sender, receiver=receiver, state="taken_up")


def _waiting(task_id: str, sender: str, receiver: str | None, cause: str | None) -> HandoffStatus:
    state: Literal["blocked", "ready"] = "blocked" if cause else "ready"
    return HandoffStatus(
        task_id=task_id, sender=sender, receiver=receiver, state=state, blocked_on=cause
    )


_MOST_LINES = 20
_STATES = {"blocked": "blocked", "ready": "ready", "taken_up": "taken up"}


def status_lines(
    state: Snapshot, outcome: Outcome, handoffs: list[HandoffStatus]
) -> Iterator[Text]:
    view = state.view
    assert view.opened is not None
    said = f"{outcome.status} ({outcome.reason})" if outcome.reason else outcome.status
    yield Text.assemble(
        f"Run {view.opened.run_id}: ",
        (said, f"bold {COLOURS.get(outcome.status, '')}"),
        f", {one_line(outcome.detail)}.",
    )
    if view.contract_phase:
        yield Text.assemble(("Phase: ", "bold"), view.contract_phase)
    used = (f"{g.name} {g.used}" + (f" of {g.cap}" if g.cap else "") for g in gauges(view))
    yield Text.assemble(("Spend: ", "bold"), ", ".join(used))
    if leases := list(view.leases.values()):
        yield Text("Under way:" if outcome.status == "running" else "Unfinished:", "bold")
    for lease in leases[:_MOST_LINES]:
        yield Text(
            f"  {lease.stage:<10}{lease.task_id} {lease.role and f'({lease.role})'}".rstrip()
        )
    yield from _handoff_lines(handoffs)
    for role in view.limits.with_shares[:_MOST_LINES]:
        yield Text.assemble((f"Share of {role}: ", "bold"), ", ".join(_share(view, role)))
    if view.contract_phase and view.reopened:
        yield Text.assemble(("Contract: ", "bold"), str(view.reopened.contract))
    statuses = {task_id: view.status(task_id) for task_id in view.task_ids}
    counted = ", ".join(f"{count:,} {name}" for name, count in counts(statuses.values()).items())
    yield Text.assemble(("Tasks: ", "bold"), counted or "none yet")
    yield from task_lines(statuses, state.result_of)
    for question in state.questions[:_MOST_LINES]:
        yield Text.assemble((f"Question {question.id}: ", "bold"), one_line(question.text))


def _share(view: StateView, role: str) -> Iterator[str]:
    role_usage, limits = view.role_usage(role), view.limits
    if steps := limits.max_role_steps.get(role):
        yield f"turns {role_usage.steps:,} of {steps:,}"
    if usd := limits.max_role_usd.get(role):
        yield f"dollars {money(role_usage.spent.usd)} of {money(usd)}"


def _handoff_lines(handoffs: list[HandoffStatus]) -> Iterator[Text]:
    """Those that wait, and then the latest that were taken up."""
    by_urgency = [each for state in _STATES for each in reversed(handoffs) if each.state == state]
    counted = Counter(_STATES[each.state] for each in by_urgency)
    if said := ", ".join(f"{count:,} {state}" for state, count in counted.items()):
        yield Text.assemble(("Handoffs: ", "bold"), said)
    for each in by_urgency[:_MOST_LINES]:
        cause = f": {one_line(each.blocked_on)}" if each.blocked_on else ""
        state = (f"{_STATES[each.state]:<10}", COLOURS[each.state])
        yield Text.assemble("  ", state, printable(str(each)), cause)


def as_json(state: Snapshot, outcome: Outcome, handoffs: list[HandoffStatus]) -> Json:
    document = {
        **_in_brief(state.view, outcome),
        "spend": state.spend,
        "counts": counts(task.status for task in state.tasks.values()),
        "leases": [
            lease.model_dump(include={"id", "stage", "task_id", "role"})
            for lease in state.view.leases.values()
        ],
        "handoffs": handoffs,
        "tasks": state.tasks,
        "questions": state.questions,
    }
    return dict(to_jsonable_python(document))


def for_a_lane(
    view: StateView, outcome: Outcome, lease: Lease, handoffs: list[HandoffStatus]
) -> Json:
    """Bounded, and with no agent's work in it: a reviewer may ask too."""
    frontier = Frontier(view, lease).projection()
    ours = [each for each in handoffs if each.task_id == lease.task_id]
    document = {
        **_in_brief(view, outcome),
        "role": lease.role,
        "task_id": lease.task_id,
        "spend": view.spend.model_dump(include={"tokens", "usd", "steps", "seconds"}),
        "counts": {status: count for status, count in frontier["counts"].items() if count},
        "handoffs": ours[-_MOST_LINES:],
        "tasks": {task["id"]: task for task in frontier["tasks"]},
        "frontier": frontier,
    }
    return dict(to_jsonable_python(document))


def _in_brief(view: StateView, outcome: Outcome) -> Json:
    assert view.opened is not None and view.reopened is not None
    return {
        "run_id": view.opened.run_id,
        "status": outcome.status,
        "reason": outcome.reason,
        "step": view.state["step"],
        "phase": view.contract_phase,
        "contract": view.reopened.contract,
        "branch": view.opened.branch,
        "limits": view.limits,
    }

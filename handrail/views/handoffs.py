"""Each handoff of a run: blocked, ready, or taken up."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from handrail.state import Json, Stage, StateView
from handrail.state.arrivals import is_turn
from handrail.state.frontier import PASSED
from handrail.state.reached import turn_cap


@dataclass(frozen=True, slots=True)
class Passage:
    task_id: str
    sender: str
    receiver: str | None
    """None where no role was to get it."""
    state: Literal["blocked", "ready", "taken_up"]
    blocked_on: str | None = None

    def __str__(self) -> str:
        way = f"{self.sender} to {self.receiver}" if self.receiver else f"from {self.sender}"
        return f"{self.task_id} ({way})"


def handoffs(view: StateView, begun: Collection[str]) -> list[Passage]:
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
    waiting: list[Passage] = []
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


def _refused(view: StateView, receipt: Json) -> Iterator[Passage]:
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


def _taken_up(task_id: str, sender: str, receiver: str) -> Passage:
    return Passage(task_id=task_id, sender=sender, receiver=receiver, state="taken_up")


def _waiting(task_id: str, sender: str, receiver: str | None, cause: str | None) -> Passage:
    state: Literal["blocked", "ready"] = "blocked" if cause else "ready"
    return Passage(task_id=task_id, sender=sender, receiver=receiver, state=state, blocked_on=cause)

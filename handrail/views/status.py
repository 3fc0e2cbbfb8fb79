"""What `handrail status` shows, as text or JSON, including the state of each handoff."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from pydantic_core import to_jsonable_python
from rich.text import Text

from handrail.errors import printable
from handrail.models import CLOSED, Json, Lease, Question, Stage, is_turn
from handrail.models.spend import uncertain_note
from handrail.rules.caps import turn_cap
from handrail.state import StateView
from handrail.state.frontier import Frontier
from handrail.views.snapshot import Snapshot
from handrail.views.spend import amount, unmeasured_note
from handrail.views.summary import Outcome, counts, gauges, headline, labelled, money, task_lines
from handrail.views.text import COLOURS, one_line

MAX_LINES = 20
_STATE_LABELS = {"blocked": "blocked", "ready": "ready", "taken_up": "taken up"}


@dataclass(frozen=True, slots=True)
class HandoffStatus:
    """A task that one role passed to another. The fields are keys of `status --json`."""

    task_id: str
    sender: str
    receiver: str | None
    """None if the sender had no role to pass it to."""
    state: Literal["blocked", "ready", "taken_up"]
    blocked_on: str | None = None

    def __str__(self) -> str:
        route = f"{self.sender} to {self.receiver}" if self.receiver else f"from {self.sender}"
        return f"{self.task_id} ({route})"


def handoffs(view: StateView, begun: Collection[str]) -> list[HandoffStatus]:
    """Return the handoffs that were taken up, oldest first, and then the ones that wait.

    A handoff is taken up only when the receiver's agent starts. `begun` has those leases' ids.
    """
    taken, latest, workers = [], dict[str, Json](), dict[str, str]()
    for receipt in _turns(view):
        task_id, role = receipt["task_id"], receipt["role"]
        if task_id in latest and _is_handoff(latest[task_id], role, receipt["stage"]):
            sender = workers.get(task_id, "orchestrator")
            taken.append(HandoffStatus(task_id, sender, role, "taken_up"))
        latest[task_id] = receipt
        if receipt["stage"] == Stage.WORK:
            workers[task_id] = role
    running = {lease.task_id: lease for lease in view.leases.values() if lease.is_turn}
    waiting: list[HandoffStatus] = []
    for task_id, receipt in latest.items():
        if task_id not in view.state["tasks"] or view.status(task_id) in CLOSED:
            continue
        progress, lease = view.progress(task_id), running.get(task_id)
        sender = workers.get(task_id, "orchestrator")
        receiver = next(iter(progress.reviewers), progress.role) or ""
        if receipt["refusal"]:
            waiting += _refused(view, receipt)
        elif not _is_handoff(receipt, receiver, progress.stage):
            continue
        elif lease and lease.stage != Stage.MESSAGE and lease.id in begun:
            taken.append(HandoffStatus(task_id, sender, receiver, "taken_up"))
        elif not lease and (blocker := _blocker(view, task_id, receiver)):
            waiting.append(HandoffStatus(task_id, sender, receiver, "blocked", blocker))
        else:
            waiting.append(HandoffStatus(task_id, sender, receiver, "ready"))
    return [*taken, *waiting]


def _turns(view: StateView) -> Iterator[Json]:
    """Yield the receipt of each work or review turn, with the handoff gate's `refusal` added.

    A turn that the budget ended is left out, because it took up no handoff.
    """
    refused = (entry for entry in view.state["ledger"] if entry.get("gate") == "handoff")
    refusals = {entry["step"]: entry["reason"] for entry in refused}
    for step, each in enumerate(filter(is_turn, view.state["arrivals"]), start=1):
        if each.get("stage") != Stage.MESSAGE and each["returned"]["kind"] != "starved":
            yield {"stage": Stage.WORK, **each, "refusal": refusals.get(step)}


def _is_handoff(before: Json, role: str, stage: str) -> bool:
    """Return whether another role gets the task, by review or transfer. Rework does not count."""
    is_transfer = stage == Stage.WORK and before["returned"]["kind"] == "transfer"
    is_transfer = is_transfer and not before["refusal"]
    return role != before["role"] and (stage == Stage.REVIEW or is_transfer)


def _refused(view: StateView, receipt: Json) -> Iterator[HandoffStatus]:
    """Yield a blocked handoff if the refused turn was trying to pass its task on."""
    task, returned, roles = view.task(receipt["task_id"]), receipt["returned"], view.roles
    all_reviewers = (name for name, role in roles.items() if role.lane == "reviewer")
    reviewers = all_reviewers if task.reviewers is None else task.reviewers
    receiver = returned.get("to") or next(iter(reviewers), None)
    has_hints = receipt["role"] in roles and roles[receipt["role"]].hints
    if returned["kind"] in ("done", "transfer") and (receiver or has_hints):
        yield HandoffStatus(task.id, receipt["role"], receiver, "blocked", receipt["refusal"])


def _blocker(view: StateView, task_id: str, receiver: str) -> str | None:
    progress = view.progress(task_id)
    blocker = turn_cap(view, task_id, receiver, progress.needs) or progress.reason
    return str(blocker) if blocker else None


def opening_lines(view: StateView, outcome: Outcome) -> Iterator[Text]:
    """Yield the lines with which every status begins: the outcome and the spend."""
    assert view.opened is not None
    title = headline(view.opened.run_id, outcome.status, outcome.reason)
    yield title + f", {one_line(outcome.detail)}."
    if view.sync:
        yield Text("The branch stays as it was until the sync is finished.", "yellow")
    if view.contract_phase:
        yield labelled("Phase", view.contract_phase)
    used = (f"{g.name} {g.used}" + (f" of {g.cap}" if g.cap else "") for g in gauges(view))
    yield labelled("Spend", ", ".join(used))
    if note := uncertain_note(view.uncertain()):
        yield Text(note, "yellow")
    if partial := view.unmeasured():
        yield Text(printable(unmeasured_note(partial)), "yellow")


def question_lines(questions: list[Question]) -> Iterator[Text]:
    for question in questions[:MAX_LINES]:
        yield labelled(f"Question {printable(question.id)}", one_line(question.text))


def status_lines(
    state: Snapshot, outcome: Outcome, handoffs: list[HandoffStatus]
) -> Iterator[Text]:
    view = state.view
    yield from opening_lines(view, outcome)
    if leases := list(view.leases.values()):
        yield Text("Under way:" if outcome.status == "running" else "Unfinished:", "bold")
    for lease in leases[:MAX_LINES]:
        by_role = f" ({lease.role})" if lease.role else ""
        yield Text(f"  {lease.stage:<10}{lease.task_id}{by_role}".rstrip())
    yield from _handoff_lines(handoffs)
    roles = view.limits.roles_with_shares[:MAX_LINES]
    partial = view.unmeasured() if roles else []
    for role in roles:
        yield labelled(f"Share of {role}", ", ".join(_share(view, role, role in partial)))
    if view.contract_phase and view.reopened:
        yield labelled("Contract", str(view.reopened.contract))
    statuses = {task_id: view.status(task_id) for task_id in view.task_ids}
    counted = ", ".join(f"{count:,} {name}" for name, count in counts(statuses.values()).items())
    yield labelled("Tasks", counted or "none yet")
    yield from task_lines(statuses, state.result_of, view.is_merged)
    yield from question_lines(state.questions)


def _share(view: StateView, role: str, is_partial: bool) -> Iterator[str]:
    role_usage, limits = view.role_usage(role), view.limits
    if steps := limits.max_role_steps.get(role):
        yield f"turns {role_usage.steps:,} of {steps:,}"
    if usd := limits.max_role_usd.get(role):
        spent = role_usage.spent.usd
        yield f"dollars {amount(money(spent), spent, is_partial)} of {money(usd)}"


def _handoff_lines(handoffs: list[HandoffStatus]) -> Iterator[Text]:
    """Yield lines for the handoffs that wait, and then for the latest that were taken up."""
    ordered = [one for state in _STATE_LABELS for one in reversed(handoffs) if one.state == state]
    counted = Counter(_STATE_LABELS[each.state] for each in ordered)
    if totals := ", ".join(f"{count:,} {state}" for state, count in counted.items()):
        yield labelled("Handoffs", totals)
    for each in ordered[:MAX_LINES]:
        blocker = f": {one_line(each.blocked_on)}" if each.blocked_on else ""
        state = (f"{_STATE_LABELS[each.state]:<10}", COLOURS[each.state])
        yield Text.assemble("  ", state, printable(str(each)), blocker)


def status_json(state: Snapshot, outcome: Outcome, handoffs: list[HandoffStatus]) -> Json:
    document = {
        **_common_json(state.view, outcome),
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


def turn_json(
    view: StateView, outcome: Outcome, lease: Lease, handoffs: list[HandoffStatus]
) -> Json:
    """Return the status for an agent. It is short, and has no outputs, as a reviewer may ask."""
    frontier = Frontier(view, lease).projection()
    ours = [each for each in handoffs if each.task_id == lease.task_id]
    document = {
        **_common_json(view, outcome),
        "role": lease.role,
        "task_id": lease.task_id,
        "spend": view.spend.model_dump(include={"tokens", "usd", "steps", "seconds"})
        | {"uncertain": dict(view.uncertain()), "unmeasured": view.unmeasured()},
        "counts": {status: count for status, count in frontier["counts"].items() if count},
        "handoffs": ours[-MAX_LINES:],
        "tasks": {task["id"]: task for task in frontier["tasks"]},
        "frontier": frontier,
    }
    return dict(to_jsonable_python(document))


def _common_json(view: StateView, outcome: Outcome) -> Json:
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

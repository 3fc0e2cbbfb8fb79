"""A run that may be under way, in a few lines or as JSON."""

from collections import Counter
from collections.abc import Iterator

from pydantic_core import to_jsonable_python
from rich.text import Text

from handrail.errors import printable
from handrail.state import Json, Lease, Snapshot, StateView
from handrail.state.projection import Frontier
from handrail.views.handoffs import Passage
from handrail.views.standing import Outcome, counts, gauges, money
from handrail.views.summary import task_lines
from handrail.views.text import COLOURS, one_line

_MOST_LINES = 20
_STATES = {"blocked": "blocked", "ready": "ready", "taken_up": "taken up"}


def status_lines(state: Snapshot, outcome: Outcome, handoffs: list[Passage]) -> Iterator[Text]:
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
    tally, limits = view.tally(role), view.limits
    if steps := limits.max_role_steps.get(role):
        yield f"turns {tally.steps:,} of {steps:,}"
    if usd := limits.max_role_usd.get(role):
        yield f"dollars {money(tally.spent.usd)} of {money(usd)}"


def _handoff_lines(handoffs: list[Passage]) -> Iterator[Text]:
    """Those that wait, and then the latest that were taken up."""
    by_urgency = [each for state in _STATES for each in reversed(handoffs) if each.state == state]
    counted = Counter(_STATES[each.state] for each in by_urgency)
    if said := ", ".join(f"{count:,} {state}" for state, count in counted.items()):
        yield Text.assemble(("Handoffs: ", "bold"), said)
    for each in by_urgency[:_MOST_LINES]:
        cause = f": {one_line(each.blocked_on)}" if each.blocked_on else ""
        state = (f"{_STATES[each.state]:<10}", COLOURS[each.state])
        yield Text.assemble("  ", state, printable(str(each)), cause)


def as_json(state: Snapshot, outcome: Outcome, handoffs: list[Passage]) -> Json:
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


def for_a_lane(view: StateView, outcome: Outcome, lease: Lease, handoffs: list[Passage]) -> Json:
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

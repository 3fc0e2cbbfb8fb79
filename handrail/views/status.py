"""A run that may be under way, in a few lines or as JSON."""

from collections.abc import Iterator

from pydantic_core import to_jsonable_python
from rich.text import Text

from handrail.state import Json, Snapshot
from handrail.views.standing import Outcome, counts, gauges
from handrail.views.summary import task_lines
from handrail.views.text import COLOURS, one_line

_MOST_LINES = 20


def status_lines(state: Snapshot, outcome: Outcome) -> Iterator[Text]:
    view = state.view
    assert view.opened is not None
    said = f"{outcome.status} ({outcome.reason})" if outcome.reason else outcome.status
    yield Text.assemble(
        f"Run {view.opened.run_id}: ",
        (said, f"bold {COLOURS.get(outcome.status, '')}"),
        f", {one_line(outcome.detail)}.",
    )
    used = (f"{g.name} {g.used}" + (f" of {g.cap}" if g.cap else "") for g in gauges(view))
    yield Text.assemble(("Spend: ", "bold"), ", ".join(used))
    if leases := list(view.leases.values()):
        yield Text("Under way:" if outcome.status == "running" else "To run again:", "bold")
    for lease in leases[:_MOST_LINES]:
        yield Text(
            f"  {lease.stage:<10}{lease.task_id} {lease.role and f'({lease.role})'}".rstrip()
        )
    counted = ", ".join(f"{count:,} {status}" for status, count in counts(state.tasks).items())
    yield Text.assemble(("Tasks: ", "bold"), counted or "none yet")
    yield from task_lines(state.tasks)
    for question in state.questions[:_MOST_LINES]:
        yield Text.assemble((f"Question {question.id}: ", "bold"), one_line(question.text))


def as_json(state: Snapshot, outcome: Outcome) -> Json:
    view = state.view
    assert view.opened is not None
    document = {
        "run_id": view.opened.run_id,
        "status": outcome.status,
        "reason": outcome.reason,
        "step": state.step,
        "branch": view.opened.branch,
        "spend": state.spend,
        "limits": state.limits,
        "counts": counts(state.tasks),
        "leases": [
            lease.model_dump(include={"id", "stage", "task_id", "role"})
            for lease in view.leases.values()
        ],
        "tasks": state.tasks,
        "questions": state.questions,
    }
    return dict(to_jsonable_python(document))

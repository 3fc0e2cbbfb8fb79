"""What `handrail status` and `handrail show` print for a run of a `Workflow`, as text or JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pydantic_core import to_jsonable_python
from rich.text import Text

from handrail.errors import plural, printable
from handrail.models import CallRecord, Json
from handrail.models.limits import MAX_COUNT
from handrail.state.values import Pairs
from handrail.views.attempts import (
    CALLS_HINT,
    call_lines,
    calls_json,
    field_line,
    row_lines,
    title_line,
)
from handrail.views.calls import Calls
from handrail.views.graph_run import GraphRun, counted
from handrail.views.graph_values import Field, fields_of
from handrail.views.snapshot import Snapshot
from handrail.views.status import MAX_LINES, opening_lines, question_lines
from handrail.views.summary import Outcome, labelled
from handrail.views.text import one_line

_LIMITS = ("max_tokens", "max_usd", "max_seconds", "turn_seconds", "grace_seconds", "min_novelty")
_LATEST_STEPS, _STATE_CHARACTERS = 6, 1_000


def graph_status_lines(state: Snapshot, outcome: Outcome) -> Iterator[Text]:
    run = GraphRun(state.view)
    yield from opening_lines(state.view, outcome)
    if run.step:
        yield labelled("Latest steps", one_line(run.latest_steps(_LATEST_STEPS)))
    if run.next_nodes:
        label = "Under way" if outcome.status == "running" else "Next"
        yield labelled(label, one_line(counted(run.next_nodes)))
    yield Text("Nodes:", "bold")
    yield from _columns(
        [(name, plural(count, "visit")) for name, count in run.counts.most_common()]
    )
    if run.state:
        yield Text("State:", "bold")
        yield from _columns([_in_one_line(key, value) for key, value in run.state.items()])
    yield from question_lines(state.questions)


def _in_one_line(key: str, value: object) -> tuple[str, str]:
    [field] = fields_of([(key, value)], _STATE_CHARACTERS)
    if not field.messages:
        return field.name, field.text
    last, count = field.messages[-1], len(value) if isinstance(value, list) else 1
    said = " ".join(filter(None, [last.label, last.name]))
    return field.name, f"{plural(count, 'message')}, ending in {said}: {last.text}"


def _columns(rows: list[tuple[str, str]]) -> Iterator[Text]:
    shown = [(one_line(name), one_line(text)) for name, text in rows[:MAX_LINES]]
    width = max((len(name) for name, _ in shown), default=0)
    yield from (Text(f"  {name:<{width}}  {text}") for name, text in shown)
    if len(rows) > len(shown):
        yield Text(f"  and {len(rows) - len(shown):,} more; --json lists them all", "dim")


def graph_status_json(state: Snapshot, outcome: Outcome) -> Json:
    view, run, limits = state.view, GraphRun(state.view), state.limits
    assert view.opened is not None
    document = {
        "run_id": view.opened.run_id,
        "status": outcome.status,
        "reason": outcome.reason,
        "step": state.step,
        "limits": {
            "max_steps": view.max_steps,
            "max_children": None if limits.max_children == MAX_COUNT else limits.max_children,
            **{name: getattr(limits, name) for name in _LIMITS},
        },
        "spend": state.spend.model_dump(exclude={"by_role"}),
        "visits": dict(run.counts),
        "next": run.next_nodes,
        "questions": state.questions,
    }
    return dict(to_jsonable_python(document)) | {"values": run.state}


@dataclass(frozen=True)
class ShownVisit:
    """One run of a node, with all that `show` and the report say about it."""

    name: str
    step: int | None
    update: Pairs
    targets: list[str]
    error: str | None
    calls: Calls


def shown_visits(
    run: GraphRun, records: Sequence[CallRecord], name: str | None = None
) -> tuple[list[ShownVisit], Calls]:
    """Return the visits of one node or of all, and the calls of the nodes that did not finish.

    A node's id is stored only when it finishes, so those calls cannot be told apart by node.
    """
    by_visit = run.calls_by_visit(records)
    visits = [
        ShownVisit(
            name=visit.name,
            step=visit.step,
            update=run.update(visit),
            targets=run.targets(visit.entry, visit.path),
            error=visit.entry.get("error"),
            calls=Calls(by_visit[visit.entry["id"]].copy),
        )
        for visit in run.visits
        if name in (None, visit.name)
    ]
    return visits, Calls(by_visit[None].copy if name in (None, *run.next_nodes) else list)


def node_lines(
    run: GraphRun, name: str, records: Sequence[CallRecord], *, with_calls: bool
) -> Iterator[Text]:
    visits, unfinished = shown_visits(run, records, name)
    calls = Calls(lambda: [call for each in visits for call in each.calls] + list(unfinished))
    title = (f"Node {printable(name)}: ", "bold")
    yield Text.assemble(
        title, f"{plural(run.counts[name] or len(visits), 'visit')}, {calls.summary}."
    )
    for visit in visits:
        when = "In a step that has not finished" if visit.step is None else f"Step {visit.step}"
        yield from (Text(), Text(when, "bold underline"))
        yield from call_lines(visit.calls, with_calls=with_calls)
        if visit.error:
            yield title_line(f"Raised {visit.error}, which the error handler took", "yellow")
        yield title_line("Update" if visit.update else "No update")
        for field in fields_of(visit.update):
            yield from _field_lines(field)
        if visit.targets:
            yield title_line(f"Led to {counted(visit.targets)}")
    if (left := run.counts[name] - len(visits)) > 0:
        how = "left the subgraph with `Command.PARENT` or an exception. See the outer node"
        yield from (Text(), Text(f"In {plural(left, 'visit')}, it {how}."))
    if name in run.next_nodes:
        sharing = counted(run.next_nodes) if unfinished else name
        yield from (Text(), Text(f"Not finished: {printable(sharing)}", "bold underline"))
        yield from call_lines(unfinished, with_calls=with_calls)
    if calls and not with_calls:
        yield from (Text(), Text(CALLS_HINT, "dim"))


def _field_lines(field: Field) -> Iterator[Text]:
    yield field_line(field.name, field.text, 4)
    yield from row_lines(field.messages)


def node_json(run: GraphRun, name: str, records: Sequence[CallRecord], *, with_calls: bool) -> Json:
    visits, unfinished = shown_visits(run, records, name)
    return {
        "node": name,
        "visits": [
            {
                "step": visit.step,
                "writes": [{"key": key, "value": value} for key, value in visit.update],
                "next": visit.targets,
                "error": visit.error,
                "calls": calls_json(visit.calls, with_calls=with_calls),
            }
            for visit in visits
        ],
        "is_next": name in run.next_nodes,
        "unfinished_calls": calls_json(unfinished, with_calls=with_calls),
    }

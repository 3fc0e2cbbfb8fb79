"""The HTML report of a run. It is one page that needs no other file and can fetch none."""

import shlex
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from markupsafe import Markup

from handrail.models import GOAL, CallRecord, Kind, Usage
from handrail.models.spend import NO_USAGE
from handrail.views.calls import Calls
from handrail.views.conversation import Row, conversation, row_size, shortened
from handrail.views.graph_run import GraphRun
from handrail.views.graph_text import shown_visits
from handrail.views.html import render
from handrail.views.review import Review
from handrail.views.snapshot import Snapshot
from handrail.views.summary import Outcome
from handrail.views.timeline import JobRecord, job_records

_SCRIPT = Path(__file__).parent / "templates/report.js"
# Outputs, diffs and checks share the total, so that a large run's page still opens.
_TOTAL_CHARACTERS, _MIN_CHARACTERS, _MAX_CHARACTERS = 40_000_000, 2_000, 400_000
# Conversations have a total of their own, which each turn gets a share of while it lasts.
_ALL_CONVERSATIONS, _MIN_CONVERSATION, _MAX_CONVERSATION = 10_000_000, 20_000, 400_000
_MESSAGE_CHARACTERS = 4_000
_ALL_UPDATES, _MAX_UPDATE = 3_000_000, 40_000


@dataclass(frozen=True)
class _Conversation:
    summary: str
    rows: list[Row]
    command: str | None
    """The command that shows all of it, if anything is left out."""


class _Conversations:
    """Shares the page's room among conversations. Those that are asked for first get it first."""

    def __init__(self, show_command: str, count: int) -> None:
        self._show_command, self._room = show_command, _ALL_CONVERSATIONS
        self._share = min(max(self._room // max(count, 1), _MIN_CONVERSATION), _MAX_CONVERSATION)

    def of(self, calls: Calls, name: str | None) -> _Conversation | None:
        """`name` is the task or the node for which `handrail show` has these calls."""
        if not calls:
            return None
        has_room = self._room >= _MIN_CONVERSATION
        rows = list(conversation(calls)) if has_room else []
        kept = shortened(rows, _MESSAGE_CHARACTERS, min(self._share, self._room))
        self._room -= sum(row_size(row, _MESSAGE_CHARACTERS) for row in kept)
        is_whole = kept == rows != [] and all(len(row.text) <= _MESSAGE_CHARACTERS for row in rows)
        if is_whole or name is None:
            return _Conversation(calls.summary, kept, None)
        argument = "-- " * name.startswith("-") + shlex.quote(name)
        return _Conversation(calls.summary, kept, f"{self._show_command} --calls {argument}")


def render_report(
    state: Snapshot,
    outcome: Outcome,
    commands: list[tuple[str, str]],
    review: Review,
    calls_of: Callable[[str], Calls],
    show_command: str,
) -> str:
    """Return the page. `calls_of` takes a lease's id, and `show_command` lacks only the task."""
    view = state.view
    by_task: dict[str, list[JobRecord]] = defaultdict(list)
    for job in job_records(view):
        by_task[job.task_id].append(job)
    whole = {GOAL: state.result_of(GOAL)} if GOAL in view.state["tasks"] else {}
    share = _TOTAL_CHARACTERS // (3 * len(view.state["arrivals"]))
    return _page(
        "report.html",
        state,
        outcome,
        commands,
        tasks=(tasks := {**state.tasks, **whole}),
        anchors={task_id: f"task-{place}" for place, task_id in enumerate(tasks)},
        review=review,
        job_records=by_task,
        roles=view.roles,
        turns=Counter(each.get("role") for each in view.state["arrivals"]),
        escalated=Counter(each.data["to"] for each in state.ledger if each.kind == Kind.ESCALATED),
        limit=min(max(share, _MIN_CHARACTERS), _MAX_CHARACTERS),
        calls_of=calls_of,
        conversations=_Conversations(show_command, state.step),
    )


def render_graph_report(
    state: Snapshot,
    outcome: Outcome,
    commands: list[tuple[str, str]],
    records: Sequence[CallRecord],
    show_command: str,
) -> str:
    """Return the page for a run of a workflow. `records` has all the calls of the run."""
    run = GraphRun(state.view)
    visits, unfinished = shown_visits(run, records)
    by_node = dict.fromkeys(run.counts, NO_USAGE)
    for visit in visits:
        if visit.calls and (visit.step is None or visit.step > run.forked_at):
            spent = (Usage(tokens=call.tokens, usd=call.usd) for call in visit.calls)
            by_node[visit.name] = sum(spent, by_node.get(visit.name, NO_USAGE))
    # The latest calls get room first, because they show why the run ended.
    conversations = _Conversations(show_command, sum(bool(visit.calls) for visit in visits))
    return _page(
        "graph_report.html",
        state,
        outcome,
        commands,
        run=run,
        visits=visits,
        unfinished=conversations.of(unfinished, next(iter(run.next_nodes), None)),
        conversations=[conversations.of(each.calls, each.name) for each in visits[::-1]][::-1],
        by_node=by_node,
        room=min(_ALL_UPDATES // max(len(visits), 1), _MAX_UPDATE),
    )


def _page(
    template: str, state: Snapshot, outcome: Outcome, commands: list[tuple[str, str]], **more: Any
) -> str:
    script = _SCRIPT.read_text(encoding="utf-8")
    return render(
        template,
        state=state,
        view=state.view,
        outcome=outcome,
        commands=commands,
        message_limit=_MESSAGE_CHARACTERS,
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        **more,
    )

"""The HTML report of a run. It is one page that needs no other file and can fetch none."""

import shlex
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from markupsafe import Markup

from handrail.models import GOAL, Kind
from handrail.views.calls import Calls
from handrail.views.conversation import Row, conversation, row_size, shortened
from handrail.views.html import render
from handrail.views.snapshot import Snapshot
from handrail.views.summary import Outcome
from handrail.views.timeline import JobRecord, job_records

_SCRIPT = Path(__file__).parent / "templates/report.js"
# Outputs, diffs and checks share the total, so that a large run's page still opens.
_TOTAL_CHARACTERS, _MIN_CHARACTERS, _MAX_CHARACTERS = 40_000_000, 2_000, 400_000
# Conversations have a total of their own, which each turn gets a share of while it lasts.
_ALL_CONVERSATIONS, _MIN_CONVERSATION, _MAX_CONVERSATION = 10_000_000, 20_000, 400_000
_MESSAGE_CHARACTERS = 4_000


@dataclass(frozen=True)
class _Conversation:
    summary: str
    rows: list[Row]
    command: str | None
    """The command that shows all of it, if anything is left out."""


class _Conversations:
    """Reads each job's calls when the page comes to it, so the most urgent tasks get room first."""

    def __init__(self, calls_of: Callable[[str], Calls], show_command: str, turns: int) -> None:
        self._calls_of, self._show_command, self._room = calls_of, show_command, _ALL_CONVERSATIONS
        self._share = min(max(self._room // max(turns, 1), _MIN_CONVERSATION), _MAX_CONVERSATION)

    def of(self, job: JobRecord) -> _Conversation | None:
        if not (calls := self._calls_of(job.event.lease_id)):
            return None
        has_room = self._room >= _MIN_CONVERSATION
        rows = list(conversation(calls)) if has_room else []
        kept = shortened(rows, _MESSAGE_CHARACTERS, min(self._share, self._room))
        self._room -= sum(row_size(row, _MESSAGE_CHARACTERS) for row in kept)
        is_whole = kept == rows != [] and all(len(row.text) <= _MESSAGE_CHARACTERS for row in rows)
        task = "-- " * job.task_id.startswith("-") + shlex.quote(job.task_id)
        command = None if is_whole else f"{self._show_command} --calls {task}"
        return _Conversation(calls.summary, kept, command)


def render_report(
    state: Snapshot,
    outcome: Outcome,
    commands: list[tuple[str, str]],
    calls_of: Callable[[str], Calls],
    show_command: str,
) -> str:
    """Return the page. `calls_of` takes a lease's id, and `show_command` lacks only the task."""
    view, script = state.view, _SCRIPT.read_text(encoding="utf-8")
    by_task: dict[str, list[JobRecord]] = defaultdict(list)
    for job in job_records(view):
        by_task[job.task_id].append(job)
    whole = {GOAL: state.result_of(GOAL)} if GOAL in view.state["tasks"] else {}
    share = _TOTAL_CHARACTERS // (3 * len(view.state["arrivals"]))
    return render(
        "report.html",
        state=state,
        view=view,
        outcome=outcome,
        commands=commands,
        tasks=(tasks := {**state.tasks, **whole}),
        anchors={task_id: f"task-{place}" for place, task_id in enumerate(tasks)},
        job_records=by_task,
        roles=view.roles,
        turns=Counter(each.get("role") for each in view.state["arrivals"]),
        escalated=Counter(each.data["to"] for each in state.ledger if each.kind == Kind.ESCALATED),
        limit=min(max(share, _MIN_CHARACTERS), _MAX_CHARACTERS),
        conversations=_Conversations(calls_of, show_command, state.step),
        message_limit=_MESSAGE_CHARACTERS,
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )

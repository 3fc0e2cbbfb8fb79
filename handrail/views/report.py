"""The HTML report of a run. It is one page that needs no other file and can fetch none."""

from base64 import b64encode
from collections import Counter, defaultdict
from hashlib import sha256
from pathlib import Path

from markupsafe import Markup

from handrail.models import GOAL
from handrail.views.html import render
from handrail.views.snapshot import Snapshot
from handrail.views.summary import Outcome
from handrail.views.timeline import JobRecord, job_records

_SCRIPT = Path(__file__).parent / "templates/report.js"
# Outputs, diffs and checks share the total, so that a large run's page still opens.
_TOTAL_CHARACTERS, _MIN_CHARACTERS, _MAX_CHARACTERS = 40_000_000, 2_000, 400_000


def render_report(state: Snapshot, outcome: Outcome, commands: list[tuple[str, str]]) -> str:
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
        limit=min(max(share, _MIN_CHARACTERS), _MAX_CHARACTERS),
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )

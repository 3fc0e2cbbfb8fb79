"""What `handrail show` prints, as text or JSON: each turn, landing and final check of one task."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from textwrap import indent

from pydantic_core import to_jsonable_python
from rich.text import Text

from handrail.errors import printable
from handrail.models import Audit, CallRecord, CheckRun, Finished, Handoff, Json, Landing, Receipt
from handrail.models.spend import uncertain_mark
from handrail.models.values import as_text
from handrail.state import StateView
from handrail.views.calls import Calls
from handrail.views.conversation import Row, conversation
from handrail.views.snapshot import Snapshot
from handrail.views.spend import usage_text
from handrail.views.text import COLOURS, duration, printable_lines
from handrail.views.timeline import job_records

CALLS_HINT = "For the whole conversation, add --calls."
_NOT_TOLD = {"task_id", "sender", "receiver", "attempt", "budget"}
"""The fields of a handoff that the text leaves out, or has in its heading."""
_CALL_FIELDS = {
    "kind",
    "protocol",
    "model",
    "status",
    "tokens",
    "usd",
    "seconds",
    "cut_at",
    "ending",
}
_DIFF_COLOURS = {"+": "green", "-": "red"}


@dataclass(frozen=True)
class Job:
    """A turn, a landing or a final check. It has no `event` until it has finished."""

    lease_id: str
    stage: str
    role: str
    handoff: Handoff | None
    records: Sequence[CallRecord]
    step: int | None = None
    event: Finished | None = None
    refusal: str | None = None
    seconds: float | None = None

    @cached_property
    def calls(self) -> Calls:
        return Calls(lambda: self.records)

    @property
    def printed(self) -> str:
        return "\n".join(each.response["text"] for each in self.records if each.kind == "printed")


def jobs_of(
    view: StateView,
    task_id: str,
    handoffs: Mapping[str, Handoff],
    calls_of: Callable[[str], Sequence[CallRecord]],
) -> Iterator[Job]:
    """Yield the task's jobs in order. `handoffs` and `calls_of` go by the id of a job's lease."""
    finished = set()
    for record in job_records(view):
        if record.task_id == task_id:
            event, lease_id = record.event, record.event.lease_id
            finished.add(lease_id)
            stage = "land" if isinstance(event, Landing) else getattr(event, "stage", "audit")
            seconds = None if record.is_inherited else round(event.seconds - event.began, 3)
            given = getattr(event, "role", ""), handoffs.get(lease_id), calls_of(lease_id)
            yield Job(lease_id, stage, *given, record.step, event, record.refusal, seconds)
    for lease in view.leases.values():
        if lease.task_id == task_id and lease.id not in finished:
            yield Job(lease.id, lease.stage, lease.role, handoffs.get(lease.id), calls_of(lease.id))


def task_json(state: Snapshot, task_id: str, jobs: list[Job], *, with_calls: bool) -> Json:
    document = {
        "task_id": task_id,
        **dict(state.result_of(task_id)),
        "is_unmeasured": task_id in state.view.unmeasured("task_id"),
        "jobs": [_job_json(job, with_calls) for job in jobs],
    }
    return dict(to_jsonable_python(document))


def calls_json(calls: Calls, *, with_calls: bool) -> list[Json]:
    fields = _CALL_FIELDS | ({"request", "response"} if with_calls else set())
    return [{name: value for name, value in call if name in fields} for call in calls]


def _job_json(job: Job, with_calls: bool) -> Json:
    change = getattr(job.event, "change", None)
    return {
        "id": job.lease_id,
        "stage": job.stage,
        "role": job.role or None,
        "step": job.step,
        "seconds": job.seconds,
        "handoff": job.handoff,
        "calls": calls_json(job.calls, with_calls=with_calls),
        "printed": job.printed,
        "returned": getattr(job.event, "returned", None),
        "diff": change.diff if change else None,
        "check": _check(job.event),
        "commit": _commit(job.event),
        "refusal": job.refusal,
    }


def task_lines(
    state: Snapshot, task_id: str, jobs: list[Job], *, with_calls: bool
) -> Iterator[Text]:
    task = state.result_of(task_id)
    is_partial = task_id in state.view.unmeasured("task_id")
    status = (task.status, f"bold {COLOURS.get(task.status, '')}")
    reason = f" ({task.reason})" if task.reason else ""
    spend = f". Spend: {usage_text(task.spend, is_partial)}"
    spend += f"{uncertain_mark(state.view.uncertain(task_id))}."
    yield Text.assemble(f"Task {printable(task_id)}: ", status, reason, spend)
    if not jobs:
        yield Text("It has had no turn.")
    for job in jobs:
        yield from (Text(), _heading(job), *_job_lines(job, with_calls))
    if not with_calls and any(job.calls for job in jobs):
        yield from (Text(), Text(CALLS_HINT, "dim"))


def _heading(job: Job) -> Text:
    stage = {"land": "landing", "audit": "final check"}.get(job.stage, job.stage)
    what = f"{stage} by {job.role}" if job.role else stage
    title = f"Attempt {job.handoff.attempt}: {what}" if job.handoff else what[0].upper() + what[1:]
    when = "not finished" if job.event is None else f"step {job.step}"
    took = "" if job.seconds is None else f", {duration(job.seconds)}"
    return Text.assemble((printable(title), "bold underline"), (f" ({when}{took})", "dim"))


def _job_lines(job: Job, with_calls: bool) -> Iterator[Text]:
    if handoff := job.handoff:
        told = handoff.model_dump(mode="json", exclude=_NOT_TOLD)
        for name, same in (("task_brief", "brief"), ("output", "diff")):
            told[name] = None if told[name] == told[same] else told[name]
        yield title_line(f"Told by {handoff.sender}")
        yield from _fields(told)
    yield from call_lines(job.calls, with_calls=with_calls)
    event = job.event
    work = event.returned if isinstance(event, Receipt) else None
    if job.printed and job.printed != getattr(work, "output", None):
        yield from (title_line("Printed"), _block(job.printed, 4))
    if isinstance(event, Receipt):
        yield title_line(f"Returned {event.returned.kind}")
        yield from _fields(event.returned.model_dump(mode="json") | {"kind": None, "retry": None})
        if event.change and event.change.diff:
            yield title_line("Diff")
            for line in printable_lines(event.change.diff).split("\n"):
                yield Text(f"    {line}", _DIFF_COLOURS.get(line[:1], ""))
    if check := _check(event):
        yield title_line("Check passed" if check.passed else "Check failed")
        yield _block(str(check), 4)
    if commit := _commit(event):
        yield title_line(f"Landed as {commit[:10]}")
    if job.refusal is not None:
        yield title_line("Sent back", "yellow")
        yield _block(job.refusal.replace(str(check), "above") if check else job.refusal, 4)


def call_lines(calls: Calls, *, with_calls: bool) -> Iterator[Text]:
    """Yield a line for each call, or the whole conversation."""
    if calls:
        yield title_line(calls.summary)
    if with_calls:
        yield from row_lines(conversation(calls))
    else:
        yield from (Text(f"    {number}. {call}") for number, call in enumerate(calls, 1))


def row_lines(rows: Iterable[Row]) -> Iterator[Text]:
    for row in rows:
        if row.kind == "call":
            yield Text.assemble("    ", (f"{row.name}: ", "bold"), printable(row.text))
        elif row.kind == "note":
            yield Text(f"      ({row.text})", "dim")
        else:
            yield field_line(f"{row.label} {row.name}".strip(), row.text, 6)


def _fields(fields: Json) -> Iterator[Text]:
    for name, value in fields.items():
        if value not in (None, "", [], {}):
            is_lines = isinstance(value, list) and all(isinstance(each, str) for each in value)
            yield field_line(
                name.replace("_", " "), "\n".join(value) if is_lines else as_text(value), 4
            )


def field_line(name: str, text: str, margin: int) -> Text:
    label, lines = (f"{printable(name)}:", "cyan"), printable_lines(text)
    value = Text("\n") + _block(text, margin + 2) if "\n" in lines else Text(lines and f" {lines}")
    return Text.assemble(" " * margin, label, value)


def title_line(text: str, colour: str = "") -> Text:
    return Text(f"  {printable(text)}", f"bold {colour}")


def _block(text: str, margin: int) -> Text:
    return Text(indent(printable_lines(text), " " * margin))


def _check(event: Finished | None) -> CheckRun | None:
    if isinstance(event, Audit):
        return event.red
    return event.check if isinstance(event, Receipt) else None


def _commit(event: Finished | None) -> str | None:
    return event.head if isinstance(event, Landing) and event.head != event.base else None

"""The parts that every view of a run shares: its outcome, its spend, and a line for each task."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from rich.text import Text

from handrail.errors import printable
from handrail.models import (
    Entry,
    Kind,
    Question,
    RunReason,
    RunResult,
    RunStatus,
    TaskResult,
    TaskStatus,
    Usage,
)
from handrail.models.progress import UNCHANGED_TEXT
from handrail.models.spend import uncertain_note
from handrail.models.values import as_text
from handrail.rules.caps import stop_reason
from handrail.state import StateView
from handrail.views.spend import amount
from handrail.views.text import COLOURS, cause_lines, duration, one_line, printable_lines

T = TypeVar("T", bound=TaskResult)

_URGENCY = [
    TaskStatus.WAITING,
    TaskStatus.FAILED,
    TaskStatus.BLOCKED,
    TaskStatus.UNCHANGED,
    TaskStatus.OPEN,
    TaskStatus.ACCEPTED,
    TaskStatus.REPLACED,
    TaskStatus.CANCELLED,
]
"""Tasks that need the user are listed first, so that a long list never hides them."""
_MAX_TASKS, _MAX_CAUSES = 40, 10


@dataclass(frozen=True)
class Outcome:
    """How a run ended, or where it is if it has not ended."""

    status: str
    """A `RunStatus`, or `running`, `paused` (between steps) or `interrupted` (by a kill)."""
    reason: RunReason | None
    detail: str

    @classmethod
    def of(cls, view: StateView, otherwise: str) -> "Outcome":
        """Read the outcome from the state. `otherwise` is the status of a run that is not over."""
        if view.state["phase"] != "over":
            return cls(otherwise, None, f"at step {view.state['step']:,}")
        [last] = view.ledger(-1)
        if last.kind == Kind.OPENED:
            return cls("paused", None, last.reason)
        if stop := stop_reason(view):
            detail = stop.text.removeprefix(f"{stop.code}: ")
            return cls(RunStatus.STOPPED, RunReason(stop.code), detail)
        return cls(last.kind.value, None, last.reason)

    @classmethod
    def of_result(cls, result: RunResult) -> "Outcome":
        detail = result.ledger[-1].reason.removeprefix(f"{result.reason}: ")
        return cls(result.status, result.reason, detail)


@dataclass(frozen=True)
class Gauge:
    """How much of one cap is used, formatted for display."""

    name: str
    used: str
    cap: str | None
    percent: float


def gauges(view: StateView) -> list[Gauge]:
    spend, limits = view.spend, view.limits
    steps = view.max_steps if limits.max_steps or view.state["default_steps"] else None
    is_partial = view.unmeasured()
    measures: list[tuple[str, float, float | None, Callable[[Any], str]]] = [
        ("dollars", spend.usd, limits.max_usd, money),
        ("tokens", spend.tokens, limits.max_tokens, "{:,}".format),
        ("steps" if view.is_workflow else "turns", spend.steps, steps, "{:,}".format),
        ("time", spend.seconds, limits.max_seconds, duration),
    ]
    return [
        Gauge(
            name,
            amount(fmt(used), used, is_partial and name in ("dollars", "tokens")),
            fmt(cap) if cap else None,
            min(100 * used / cap, 100) if cap else 0,
        )
        for name, used, cap, fmt in measures
    ]


def money(usd: float) -> str:
    """Format dollars. An amount under $1 keeps up to six decimals."""
    return f"${usd:,.2f}" if usd >= 1 else str(Usage(usd=usd)).rpartition(" ")[2]


def by_urgency(tasks: Mapping[str, T]) -> list[tuple[str, T]]:
    return sorted(tasks.items(), key=lambda item: _URGENCY.index(item[1].status))


def counts(statuses: Iterable[TaskStatus]) -> dict[str, int]:
    counted = Counter(statuses)
    return {status.value: counted[status] for status in reversed(_URGENCY) if counted[status]}


def totals(view: StateView) -> str:
    """Return a sentence that counts the run's tasks by status. It is empty for a workflow."""
    counted = {} if view.is_workflow else counts(map(view.status, view.task_ids))
    listed = ", ".join(f"{count:,} {status}" for status, count in counted.items())
    return f"Tasks: {listed}." if listed else ""


def summary_lines(result: RunResult) -> Iterator[Text]:
    accepted = sum(task.status == TaskStatus.ACCEPTED for task in result.tasks.values())
    outcome = f". {accepted} of {len(result.tasks)} tasks accepted; {result.spend}."
    yield headline(result.run_id, result.status, result.reason) + outcome
    statuses = {task_id: task.status for task_id, task in result.tasks.items()}
    merged = {e.task_id for e in result.ledger if (e.kind, e.code) == (Kind.SYNCED, "merged")}
    yield from task_lines(statuses, result.tasks.__getitem__, merged.__contains__)
    if result.output is not None:
        yield labelled("Output", printable_lines(as_text(result.output)))
    for question in result.questions[:_MAX_TASKS]:
        yield labelled(f"Question {question.id}", one_line(question.text))
    if note := uncertain_note(result.spend.uncertain):
        yield Text(note)
    for task_id, unread in unread_notes(result.ledger)[:_MAX_TASKS]:
        yield labelled(f"Unread note for {printable(task_id)}", unread)
    if _is_syncing(result):
        yield Text(f"The branch {result.branch} stays as it was until the sync is finished.")
    elif result.branch:
        yield Text(nothing_landed(result) or f"Accepted work is on the branch {result.branch}.")


def _is_syncing(result: RunResult) -> bool:
    syncs = [entry.code for entry in result.ledger if entry.kind == Kind.SYNCED]
    return bool(syncs) and syncs[-1] != "moved"


def nothing_landed(result: RunResult) -> str | None:
    """Return a sentence if the run has a branch, and that has no commit over its base."""
    if result.branch and not any(task.commit for task in result.tasks.values()):
        has_synced = any(entry.kind == Kind.SYNCED for entry in result.ledger)
        nothing = "Nothing is left to merge" if has_synced else "Nothing landed"
        text = f"{nothing}: the branch {result.branch} has no commit over its base."
        return None if _is_syncing(result) else text
    return None


def unread_notes(ledger: Iterable[Entry]) -> list[tuple[str, str]]:
    """Return each note from a person that came too late for its task, with the task's id."""
    unread: dict[str, dict[str, None]] = {}
    late: list[tuple[str, str]] = []
    for entry in ledger:
        if entry.code == "unread_note":
            unread.setdefault(entry.task_id or "", {})[entry.reason] = None
        elif entry.code == "late_note":
            late.append((entry.data["task"], entry.reason))
        elif (entry.kind, entry.code) == (Kind.ASSIGNED, "work"):  # in a sync or a retry
            unread.pop(entry.task_id or "", None)
    kept = [(task_id, text) for task_id, texts in unread.items() for text in texts]
    return [(task_id, one_line(text)) for task_id, text in [*kept, *late]]


def headline(run_id: str, status: str, reason: RunReason | None) -> Text:
    outcome = f"{status} ({reason})" if reason else status
    return Text.assemble(f"Run {run_id}: ", (outcome, f"bold {COLOURS.get(status, '')}"))


def labelled(label: str, text: str) -> Text:
    return Text.assemble((f"{label}: ", "bold"), text)


def task_lines(
    statuses: Mapping[str, TaskStatus],
    result_of: Callable[[str], TaskResult],
    is_merged: Callable[[str], bool],
) -> Iterator[Text]:
    shown = sorted(statuses, key=lambda task_id: _URGENCY.index(statuses[task_id]))[:_MAX_TASKS]
    width = max(map(len, shown), default=0)
    explained = [each for each in shown if statuses[each] == TaskStatus.FAILED][:_MAX_CAUSES]
    for task_id in shown:
        task = result_of(task_id)
        first, *more = cause(task) if task_id in explained else [detail(task)]
        first = "the base has merged its work" if is_merged(task_id) else first
        status = (f"{task.status:<10}", COLOURS.get(task.status, ""))
        yield Text.assemble("  ", status, f"{task_id:<{width}}  {first}".rstrip())
        yield from (Text(f"{'':<14}{line}") for line in more)
    if len(statuses) > len(shown):
        yield Text(f"  and {len(statuses) - len(shown)} more; --json lists them all", "dim")


def question_in_full(question: Question) -> Text:
    work = f"\n{printable_lines(question.work)}" if question.work else ""
    title = (f"Question {printable(question.id)}\n", "bold")
    return Text.assemble(title, printable_lines(question.text), work)


def cause(task: TaskResult) -> list[str]:
    """Return a few lines on why a task failed. The first begins with its `reason`."""
    objections = dict.fromkeys([*task.feedback[:2], *task.feedback[-1:]])  # the latest is last
    first, *more = [line for each in objections for line in cause_lines(each)] or [""]
    return [": ".join(filter(None, [task.reason, first])), *more]


def detail(task: TaskResult) -> str:
    """Return one line about a task: its commit or output, or why it is not accepted."""
    if task.status == TaskStatus.UNCHANGED:
        return UNCHANGED_TEXT
    if task.status == TaskStatus.CANCELLED:  # its old feedback is not why
        return ""
    if task.status != TaskStatus.ACCEPTED:
        return ": ".join(filter(None, [task.reason, *map(one_line, task.feedback[:1])]))
    if task.commit:
        return task.commit[:10]
    return "" if task.output is None else one_line(as_text(task.output))

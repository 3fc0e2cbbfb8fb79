"""Where a run stands, and a result in a few lines."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from rich.text import Text

from handrail.models import (
    Kind,
    Question,
    RunReason,
    RunResult,
    RunStatus,
    TaskResult,
    TaskStatus,
    Usage,
)
from handrail.models.values import as_text
from handrail.rules.caps import stop_reason
from handrail.state import StateView
from handrail.views.text import COLOURS, duration, lines, one_line

T = TypeVar("T", bound=TaskResult)

URGENCY = [
    TaskStatus.WAITING,
    TaskStatus.FAILED,
    TaskStatus.BLOCKED,
    TaskStatus.UNCHANGED,
    TaskStatus.OPEN,
    TaskStatus.ACCEPTED,
    TaskStatus.REPLACED,
]
"""What needs the user comes first, so that a long list never hides it."""


@dataclass(frozen=True)
class Outcome:
    status: str
    """A result's; or else `running`, `paused` between steps, or `interrupted` by a kill."""
    reason: RunReason | None
    detail: str

    @classmethod
    def of(cls, view: StateView, otherwise: str) -> "Outcome":
        last = view.state["ledger"][-1:]
        if view.state["phase"] != "over":
            return cls(otherwise, None, f"at step {view.state['step']:,}")
        if last[0]["kind"] == Kind.OPENED:
            return cls("paused", None, last[0]["reason"])
        stopped = stop_reason(view)
        if stopped:
            return cls(RunStatus.STOPPED, stopped.reason, stopped.detail)
        return cls(last[0]["kind"], None, last[0]["reason"])

    @classmethod
    def of_result(cls, result: RunResult) -> "Outcome":
        said = result.ledger[-1].reason.removeprefix(f"{result.reason}: ")
        return cls(result.status, result.reason, said)


@dataclass(frozen=True)
class Gauge:
    name: str
    used: str
    cap: str | None
    share: float
    """Of the cap, in percent."""


def gauges(view: StateView) -> list[Gauge]:
    spend, limits = view.spend, view.limits
    steps = view.max_steps if limits.max_steps or view.state["default_steps"] else None
    measures: list[tuple[str, float, float | None, Callable[[Any], str]]] = [
        ("dollars", spend.usd, limits.max_usd, money),
        ("tokens", spend.tokens, limits.max_tokens, "{:,}".format),
        ("turns", spend.steps, steps, "{:,}".format),
        ("time", spend.seconds, limits.max_seconds, duration),
    ]
    return [
        Gauge(name, say(used), say(cap) if cap else None, min(100 * used / cap, 100) if cap else 0)
        for name, used, cap, say in measures
    ]


def money(usd: float) -> str:
    return f"${usd:,.2f}" if usd >= 1 else str(Usage(usd=usd)).rpartition(" ")[2]


def by_urgency(tasks: Mapping[str, T]) -> list[tuple[str, T]]:
    return sorted(tasks.items(), key=lambda item: URGENCY.index(item[1].status))


def counts(statuses: Iterable[TaskStatus]) -> dict[str, int]:
    counted = Counter(statuses)
    return {status.value: counted[status] for status in reversed(URGENCY) if counted[status]}


_MOST_TASKS = 40


def summary(result: RunResult) -> Iterator[Text]:
    accepted = sum(task.status == TaskStatus.ACCEPTED for task in result.tasks.values())
    outcome = f"{result.status} ({result.reason})" if result.reason else result.status
    yield Text.assemble(
        f"Run {result.run_id}: ",
        (outcome, f"bold {COLOURS[result.status]}"),
        f". {accepted} of {len(result.tasks)} tasks accepted; {result.spend}.",
    )
    statuses = {task_id: task.status for task_id, task in result.tasks.items()}
    yield from task_lines(statuses, result.tasks.__getitem__)
    if result.output is not None:
        yield Text.assemble(("Output: ", "bold"), lines(as_text(result.output)))
    for question in result.questions[:_MOST_TASKS]:
        yield Text.assemble((f"Question {question.id}: ", "bold"), one_line(question.text))
    if result.spend.uncertain != Usage():
        yield Text(f"Of the spend, {result.spend.uncertain} was only reserved when a process died.")
    if any(task.commit for task in result.tasks.values()):
        yield Text(f"Accepted work is on the branch {result.branch}.")


def task_lines(
    statuses: Mapping[str, TaskStatus], result_of: Callable[[str], TaskResult]
) -> Iterator[Text]:
    shown = sorted(statuses, key=lambda task_id: URGENCY.index(statuses[task_id]))[:_MOST_TASKS]
    width = max(map(len, shown), default=0)
    for task_id in shown:
        task = result_of(task_id)
        status = (f"{task.status:<10}", COLOURS.get(task.status, ""))
        yield Text.assemble("  ", status, f"{task_id:<{width}}  {detail(task)}".rstrip())
    if len(statuses) > len(shown):
        yield Text(f"  and {len(statuses) - len(shown)} more; --json lists them all", "dim")


def question_in_full(question: Question) -> Text:
    work = f"\n{lines(question.work)}" if question.work else ""
    return Text.assemble((f"Question {question.id}\n", "bold"), lines(question.text), work)


def detail(task: TaskResult) -> str:
    if task.status == TaskStatus.UNCHANGED:
        return "it changed no file, and its check was green before the run"
    if task.status != TaskStatus.ACCEPTED:
        return ": ".join(filter(None, [task.reason, *map(one_line, task.feedback[:1])]))
    if task.commit:
        return task.commit[:10]
    return "" if task.output is None else one_line(as_text(task.output))

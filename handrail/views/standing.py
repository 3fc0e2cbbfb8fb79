"""Where a run stands, whether it is over or not."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from handrail.state import (
    Kind,
    Result,
    RunReason,
    RunStatus,
    StateView,
    TaskResult,
    TaskStatus,
    Usage,
)
from handrail.state.reached import stop_reason
from handrail.views.text import duration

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
    def of_result(cls, result: Result) -> "Outcome":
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

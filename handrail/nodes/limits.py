"""Which limit a task or the run has reached."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from handrail.errors import plural
from handrail.nodes.rewording import STALE_REPLIES
from handrail.state import (
    GOAL,
    Halt,
    Progress,
    Roster,
    RunReason,
    Stage,
    StateView,
    TaskReason,
    TaskStatus,
    Usage,
)
from handrail.state.frontier import CLOSED
from handrail.state.spend import dollars

Reason = TypeVar("Reason", RunReason, TaskReason)


@dataclass(frozen=True)
class Reached(Generic[Reason]):
    reason: Reason
    detail: str

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


def default_steps(view: StateView, roster: Roster) -> int:
    """Twice what the tasks' caps allow: a turn that the budget ends is a step but no attempt."""
    limits = view.limits
    a_task = limits.max_attempts * (1 + len(roster.reviewers)) + limits.max_handoffs
    retries = sum(len(arrival.get("retries", ())) for arrival in view.state["arrivals"])
    return 2 * a_task * (len(view.state["tasks"]) + retries)


def task_cap(view: StateView, roster: Roster, task_id: str) -> Reached[TaskReason] | None:
    """Why this task may have no further turn."""
    limits, progress = view.limits, view.progress(task_id)
    if progress.reason in (TaskReason.REPEAT, TaskReason.GAVE_UP):
        return Reached(progress.reason, progress.failure or "")
    if task_id == GOAL and not roster.coordinator and progress.attempt > 1:
        return Reached(TaskReason.GAVE_UP, "there is no coordinator to plan more work")
    if wakes := view.to_wake(task_id):
        if progress.stale >= STALE_REPLIES:
            return Reached(TaskReason.REPEAT, "its messages have twice brought almost nothing new")
        if progress.handoffs >= limits.max_handoffs:
            return Reached(TaskReason.MAX_HANDOFFS, f"it has no handoff left to wake {wakes}")
    elif progress.stage == Stage.LAND:
        return None
    if progress.attempt > limits.max_attempts:
        detail = f"it has had {plural(progress.attempt - 1, 'attempt')}"
        return Reached(TaskReason.MAX_ATTEMPTS, detail)
    if progress.failed_reviews >= limits.max_attempts:
        detail = f"no verdict from {plural(progress.failed_reviews, 'review')}"
        return Reached(TaskReason.MAX_ATTEMPTS, detail)
    if progress.handoffs > limits.max_handoffs:
        detail = f"it has had its {plural(limits.max_handoffs, 'handoff')}"
        return Reached(TaskReason.MAX_HANDOFFS, detail)
    if limits.max_task_usd is not None:
        free = dollars(limits.max_task_usd - progress.spent.usd)
        is_short = progress.starved is not None and progress.starved.needs.usd > free
        if is_short or (free <= 0 and not is_metered_review(progress, roster)):
            detail = f"${progress.spent.usd:g} of ${limits.max_task_usd:g} is spent on it"
            return Reached(TaskReason.MAX_TASK_USD, detail)
    return None


def is_metered_review(progress: Progress, roster: Roster) -> bool:
    """Such a turn may start on an empty budget: it costs nothing, or `reserve` will end it."""
    return progress.stage == Stage.REVIEW and not roster.roles[progress.reviewers[0]].is_command


def budget_cap(view: StateView, needs: Usage | None = None) -> Reached[RunReason] | None:
    """The cap that is used up, or that leaves less than `needs`."""
    limits, spend, needs = view.limits, view.spend, needs or Usage()
    if (cap := limits.max_tokens) and (spend.tokens >= cap or spend.tokens + needs.tokens > cap):
        more = f", and a turn needs {needs.tokens:,} free" if needs.tokens else ""
        return Reached(RunReason.MAX_TOKENS, f"{spend.tokens:,} of {cap:,} tokens are spent{more}")
    if (usd := limits.max_usd) and (spend.usd >= usd or dollars(spend.usd + needs.usd) > usd):
        more = f", and a turn needs ${needs.usd:g} free" if needs.usd else ""
        return Reached(RunReason.MAX_USD, f"${spend.usd:g} of ${usd:g} is spent{more}")
    return None


def time_cap(view: StateView) -> Reached[RunReason] | None:
    if view.spend.seconds < view.limits.max_seconds:
        return None
    return Reached(RunReason.MAX_SECONDS, f"the run has had its {view.limits.max_seconds:g} s")


def stop_reason(view: StateView) -> Reached[RunReason] | None:
    """Why a run that goes no further has stopped. None if it is done, or waits for a person."""
    state = view.state
    if isinstance(halt := view.arrival, Halt):
        return Reached(halt.reason, halt.detail)
    if state["queue"] or state["leases"] or state.get("audit") == "due":
        if view.arrival.is_stopping:
            return Reached(RunReason.CANCELLED, "the run was told to stop")
        if (reached := _cap_on_open_work(view)) or not state["questions"]:
            return reached or Reached(RunReason.CANCELLED, "the graph ended early")
    if state["questions"]:
        return None
    if failed := view.failures():
        named = ", ".join(failed[:10]) + (", ..." if len(failed) > 10 else "")
        is_spent = GOAL in state["tasks"] and not may_replan(view)
        more = f"; max_replans allows no more than {view.limits.max_replans}" if is_spent else ""
        return Reached(RunReason.TASKS_FAILED, f"{len(failed)} failed: {named}{more}")
    if undone := [name for name in view.task_ids if view.status(name) not in CLOSED]:
        return Reached(RunReason.TASKS_FAILED, f"task {undone[0]!r} waits for one that failed")
    if GOAL in state["tasks"] and view.status(GOAL) != TaskStatus.ACCEPTED:
        return _fault_of_the_whole(view)
    return None


def may_replan(view: StateView) -> bool:
    return view.progress(GOAL).replans < view.limits.max_replans


def _fault_of_the_whole(view: StateView) -> Reached[RunReason]:
    progress = view.progress(GOAL)
    detail = "\n".join(progress.objections) or str(progress.reason)
    check = None if progress.work is None else view.receipt(progress.work).check
    if check and not check.passed:
        return Reached(RunReason.GOAL_CHECK, detail)
    was_reviewed = view.goal.rubric and (progress.feedback or progress.stage == Stage.REVIEW)
    return Reached(RunReason.GOAL_RUBRIC if was_reviewed else RunReason.COORDINATOR, detail)


def _cap_on_open_work(view: StateView) -> Reached[RunReason] | None:
    if reached := time_cap(view):
        return reached
    for *_, task_id in view.state["queue"]:
        starved = view.progress(task_id).starved
        if starved and (reached := budget_cap(view, starved.needs)):
            return reached
    if view.spend.steps >= view.max_steps:
        return Reached(RunReason.MAX_STEPS, f"the run has had its {plural(view.max_steps, 'turn')}")
    return budget_cap(view)

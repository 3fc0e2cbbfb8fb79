"""Which limit a task or the run has reached."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from handrail.errors import plural
from handrail.models import (
    CLOSED,
    GOAL,
    Halt,
    Limits,
    Progress,
    Reason,
    RunReason,
    Stage,
    TaskReason,
    TaskStatus,
    Usage,
)
from handrail.models.limits import MAX_COUNT
from handrail.models.spend import dollars
from handrail.state import Roster, StateView

STALE_REPLIES = 2
# One task that the budget cannot cover may just be a large one. Several mean that it is spent.
SPARE_TRIES = 2

Why = TypeVar("Why", RunReason, TaskReason)


@dataclass(frozen=True)
class Reached(Generic[Why]):
    reason: Why
    detail: str

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"

    def as_reason(self) -> Reason:
        return Reason(self.reason.value, str(self))


def steps_a_task(limits: Limits, roster: Roster) -> int:
    """Twice what its caps allow: a turn that the budget ends is a step but no attempt."""
    return 2 * (limits.max_attempts * (1 + len(roster.reviewers)) + limits.max_handoffs)


def default_steps(view: StateView, roster: Roster) -> int:
    retries = sum(len(event.get("retries", ())) for event in view.state["arrivals"])
    return min(steps_a_task(view.limits, roster) * (len(view.state["tasks"]) + retries), MAX_COUNT)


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
    if not progress.needs.usd and is_metered_review(progress, roster):
        return None
    return _task_usd_cap(view, task_id, progress.needs)


def is_metered_review(progress: Progress, roster: Roster) -> bool:
    """Such a turn may start on an empty budget: it costs nothing, or `reserve` will end it."""
    return progress.stage == Stage.REVIEW and not roster.roles[progress.reviewers[0]].is_command


def budget_cap(view: StateView, needs: Usage | None = None) -> Reached[RunReason] | None:
    """The cap that is used up, or that leaves less than `needs`."""
    limits, spend, needs = view.limits, view.spend, needs or Usage()
    if (cap := limits.max_tokens) and _falls_short(cap, spend.tokens, needs.tokens):
        more = f", and a turn needs {needs.tokens:,} free from its start" if needs.tokens else ""
        return Reached(RunReason.MAX_TOKENS, f"{spend.tokens:,} of {cap:,} tokens are spent{more}")
    if (usd := limits.max_usd) and _falls_short(usd, spend.usd, needs.usd):
        more = f", and a turn needs ${needs.usd:g} free from its start" if needs.usd else ""
        return Reached(RunReason.MAX_USD, f"${spend.usd:g} of ${usd:g} is spent{more}")
    return None


def share_cap(view: StateView, role: str, needs: float = 0) -> Reached[RunReason] | None:
    """The role's share that is used up, or that leaves less than its turn needs."""
    steps, usd = view.limits.max_role_steps.get(role), view.limits.max_role_usd.get(role)
    if not (steps or usd):
        return None
    role_usage = view.role_usage(role)
    if steps and role_usage.steps >= steps:
        return Reached(RunReason.MAX_ROLE_STEPS, f"{role} has had its {plural(steps, 'turn')}")
    spent, needs = (
        role_usage.spent.usd,
        max(needs, role_usage.needs * (role_usage.starved > SPARE_TRIES)),
    )
    if usd and _falls_short(usd, spent, needs):
        more = f", and a turn needs ${needs:g} free from its start" if needs else ""
        return Reached(RunReason.MAX_ROLE_USD, f"{role} has spent ${spent:g} of its ${usd:g}{more}")
    return None


def step_cap(view: StateView) -> Reached[RunReason] | None:
    if view.spend.steps < view.max_steps:
        return None
    return Reached(RunReason.MAX_STEPS, f"the run has had its {plural(view.max_steps, 'turn')}")


def turn_cap(
    view: StateView, task_id: str, role: str, needs: Usage | None
) -> Reached[RunReason] | Reached[TaskReason] | None:
    """Why the budget does not cover a turn. With no `needs`, it may start on an empty one."""
    reached = time_cap(view) or step_cap(view) or share_cap(view, role, needs.usd if needs else 0)
    if reached or needs is None:
        return reached
    return budget_cap(view, needs) or _task_usd_cap(view, task_id, needs)


def _task_usd_cap(view: StateView, task_id: str, needs: Usage) -> Reached[TaskReason] | None:
    cap, spent = view.limits.max_task_usd, view.progress(task_id).spent.usd
    if cap is None or not _falls_short(cap, spent, needs.usd):
        return None
    return Reached(TaskReason.MAX_TASK_USD, f"${spent:g} of ${cap:g} is spent on it")


def _falls_short(cap: float, spent: float, needs: float) -> bool:
    return spent >= cap or dollars(spent + needs) > cap


def time_cap(view: StateView) -> Reached[RunReason] | None:
    if view.spend.seconds < view.limits.max_seconds:
        return None
    return Reached(RunReason.MAX_SECONDS, f"the run has had its {view.limits.max_seconds:g} s")


def stop_reason(view: StateView) -> Reached[RunReason] | None:
    """Why a run that goes no further has stopped. None if it is done, or waits for a person."""
    state = view.state
    if isinstance(halt := view.event, Halt):
        return Reached(halt.reason, halt.detail)
    if state["queue"] or state["leases"] or state.get("audit") == "due":
        if view.event.is_stopping:
            return Reached(RunReason.CANCELLED, "the run was told to stop")
        if (reached := _cap_on_open_work(view)) or not state["questions"]:
            early = Reached(RunReason.CANCELLED, "the graph ended early")
            return reached or _spent_share(view) or early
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
        progress = view.progress(task_id)
        if progress.starved and (reached := budget_cap(view, progress.needs)):
            return reached
    return step_cap(view) or budget_cap(view)


def _spent_share(view: StateView) -> Reached[RunReason] | None:
    """That of a role which a task is waiting for, before any other."""
    queued = [item[-1] for item in view.state["queue"]]
    wanted = [(view.next_role(task_id), view.progress(task_id).needs.usd) for task_id in queued]
    others = ((role, 0) for role in view.limits.with_shares)
    return next(filter(None, (share_cap(view, *each) for each in [*wanted, *others])), None)

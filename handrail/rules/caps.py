"""The caps, as one table, and why a run or a task has stopped.

The scheduler reads the table before it grants a turn. The `caps` edge reads it again afterwards, so
a run stops at a cap whichever orchestrator is wired in.

Other limits are enforced where they arise. The gates refuse a plan past `max_tasks`, `max_depth` or
`max_replans`. The executor holds `max_children`, and ends a job that takes too long. The budget
refuses a model call that does not fit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, cast

from handrail.errors import plural
from handrail.models import (
    CLOSED,
    GOAL,
    Halt,
    Lease,
    Limits,
    Opened,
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
"""This many replies with almost no new words end a task as `repeat`."""
SPARE_TRIES = 2
"""One task that the budget cannot cover may just be large. More than this mean that it is spent."""


class Scope(Enum):
    """Whose turns a cap stops."""

    RUN = auto()
    ROLE = auto()
    BUDGET = auto()
    """The run's too, but a review may still start: it is free, or its first call will end it."""
    TASK = auto()
    TASK_BUDGET = auto()


class NextTurn(NamedTuple):
    """The turn that a cap is asked about. Leave out what the cap's scope does not need."""

    task_id: str = ""
    role: str = ""
    needs: Usage = Usage()
    """What must be free before it starts."""


@dataclass(frozen=True)
class Cap:
    name: RunReason | TaskReason
    """The field of `Limits`, which is also the reason for the stop."""
    scope: Scope
    unit: str
    """A noun for messages. Only `token` and `dollar` can be needed in advance."""
    used: Callable[[StateView, NextTurn], float]

    def limit(self, view: StateView, turn: NextTurn) -> float | None:
        limit = getattr(view if self.name == RunReason.MAX_STEPS else view.limits, self.name)
        return cast(float | None, limit.get(turn.role) if isinstance(limit, dict) else limit)

    def reached(self, view: StateView, turn: NextTurn) -> Reason | None:
        """Say why the cap leaves no room for the turn, or give None."""
        if not (limit := self.limit(view, turn)):
            return None
        used = self.used(view, turn)
        needs = {"token": turn.needs.tokens, "dollar": turn.needs.usd}.get(self.unit, 0)
        if used < limit and dollars(used + needs) <= limit:
            return None
        return _stop(self.name, self._message(turn, limit, used, needs), limit=limit)

    def _message(self, turn: NextTurn, limit: float, used: float, needs: float) -> str:
        who = f"role {turn.role!r}" if self.scope == Scope.ROLE else "the run"
        who = f"task {turn.task_id!r}" if self.scope in (Scope.TASK, Scope.TASK_BUDGET) else who
        if self.unit == "dollar":
            has, needed = f"spent ${used:g} of its ${limit:g}", f"${needs:g}"
        elif self.unit == "token":
            has, needed = f"spent {used:,} of its {limit:,} tokens", f"{needs:,}"
        else:
            has, needed = f"used its {plural(limit, self.unit)}", ""
        more = f", and its next turn needs {needed} free" if needs else ""
        return f"{who} has {has}{more}. Raise {self.name} and resume"


def _handoffs(view: StateView, turn: NextTurn) -> int:
    """A transfer is counted before its receiver's turn, so that turn may follow the last one."""
    return view.progress(turn.task_id).handoffs - 1


def _handoffs_before_waking(view: StateView, turn: NextTurn) -> int:
    """A turn that messages wake is counted as a handoff only when it is granted."""
    return view.progress(turn.task_id).handoffs if view.to_wake(turn.task_id) else 0


CAPS = (
    TIME := Cap(RunReason.MAX_SECONDS, Scope.RUN, "second", lambda view, _: view.spend.seconds),
    Cap(RunReason.MAX_STEPS, Scope.RUN, "turn", lambda view, _: view.turns_granted()),
    Cap(RunReason.MAX_ROLE_STEPS, Scope.ROLE, "turn", lambda view, t: view.turns_granted(t.role)),
    Cap(
        RunReason.MAX_ROLE_USD,
        Scope.ROLE,
        "dollar",
        lambda view, t: view.role_usage(t.role).spent.usd,
    ),
    Cap(RunReason.MAX_TOKENS, Scope.BUDGET, "token", lambda view, _: view.spend.tokens),
    Cap(RunReason.MAX_USD, Scope.BUDGET, "dollar", lambda view, _: view.spend.usd),
    Cap(TaskReason.MAX_HANDOFFS, Scope.TASK, "handoff", _handoffs_before_waking),
    Cap(
        TaskReason.MAX_ATTEMPTS,
        Scope.TASK,
        "attempt",
        lambda view, t: view.progress(t.task_id).attempt - 1,
    ),
    Cap(
        TaskReason.MAX_ATTEMPTS,
        Scope.TASK,
        "review attempt",
        lambda view, t: view.progress(t.task_id).failed_reviews,
    ),
    Cap(TaskReason.MAX_HANDOFFS, Scope.TASK, "handoff", _handoffs),
    Cap(
        TaskReason.MAX_TASK_USD,
        Scope.TASK_BUDGET,
        "dollar",
        lambda view, t: view.progress(t.task_id).spent.usd,
    ),
)
"""If several are reached, the first one is the reason."""

_ANY_TURN = NextTurn()


def reached(view: StateView, scope: Scope, turn: NextTurn = _ANY_TURN) -> Reason | None:
    """Give the first cap of this scope that leaves no room for the turn."""
    for cap in CAPS:
        if cap.scope is scope and (reason := cap.reached(view, turn)):
            return reason
    return None


def time_cap(view: StateView) -> Reason | None:
    """Time is the one cap that also stops landings and the audit."""
    return TIME.reached(view, _ANY_TURN)


def budget_cap(view: StateView, needs: Usage | None = None) -> Reason | None:
    return reached(view, Scope.BUDGET, NextTurn(needs=needs) if needs else _ANY_TURN)


def share_cap(view: StateView, role: str, needs_usd: float = 0) -> Reason | None:
    """Give the role's share that is used up, or that leaves less than its next turn needs."""
    if role not in view.limits.roles_with_shares:
        return None
    if (usage := view.role_usage(role)).starved > SPARE_TRIES:
        needs_usd = max(needs_usd, usage.needs)
    return reached(view, Scope.ROLE, NextTurn(role=role, needs=Usage(usd=needs_usd)))


def turn_cap(view: StateView, task_id: str, role: str, needs: Usage | None) -> Reason | None:
    """Say why a turn cannot be paid for. With no `needs`, it may start on an empty budget."""
    reason = reached(view, Scope.RUN) or share_cap(view, role, needs.usd if needs else 0)
    if reason or needs is None:
        return reason
    return budget_cap(view, needs) or reached(
        view, Scope.TASK_BUDGET, NextTurn(task_id, role, needs)
    )


def task_cap(view: StateView, roster: Roster, task_id: str) -> Reason | None:
    """Say why a task can have no more turns, and so must fail."""
    progress = view.progress(task_id)
    if progress.reason in (TaskReason.REPEAT, TaskReason.GAVE_UP):
        return _stop(progress.reason, progress.failure or "")
    if task_id == GOAL and not roster.coordinator and progress.attempt > 1:
        return _stop(TaskReason.GAVE_UP, "there is no coordinator to plan more work")
    if view.to_wake(task_id):
        if progress.stale >= STALE_REPLIES:
            return _stop(TaskReason.REPEAT, "its messages have twice brought almost nothing new")
    elif progress.stage == Stage.LAND:
        return None
    turn = NextTurn(task_id, needs=progress.needs)
    reason = reached(view, Scope.TASK, turn)
    if reason or (not progress.needs.usd and is_metered_review(progress, roster)):
        return reason
    return reached(view, Scope.TASK_BUDGET, turn)


def is_metered_review(progress: Progress, roster: Roster) -> bool:
    """Whether the next turn is a review that reserves before it spends, as a command cannot."""
    return progress.stage == Stage.REVIEW and not roster.roles[progress.reviewers[0]].is_command


def exceeded(view: StateView) -> Reason | None:
    """Give a cap that the turns which are about to start would pass. The `caps` edge asks this.

    A turn that is already running may finish, unless the run was resumed with a lower cap.
    """
    new_turns, is_resumed = view.new_turns(), isinstance(view.event, Opened)
    for cap in CAPS:
        turns = [NextTurn(lease.task_id, lease.role) for lease in new_turns if _binds(cap, lease)]
        if cap.scope == Scope.RUN and (is_resumed or cap.unit == "turn"):
            turns = [_ANY_TURN]
        for turn in turns:
            # A count of turns includes the one that is asked about.
            if (limit := cap.limit(view, turn)) and cap.used(view, turn) - (
                cap.unit == "turn"
            ) >= limit:
                return cap.reached(view, turn)
    return None


def _binds(cap: Cap, lease: Lease) -> bool:
    """Whether a granted lease can be held against the cap.

    A charge can reach a task while it is queued, and waking a role uses a handoff at once. So these
    two caps may be reached by a turn that was rightly granted. The budget and the other row for
    handoffs hold them.
    """
    if cap.scope == Scope.TASK_BUDGET or cap.used is _handoffs_before_waking:
        return False
    return cap.scope != Scope.BUDGET or lease.stage != Stage.REVIEW


def steps_per_task(limits: Limits, roster: Roster) -> int:
    """Give twice the turns that a task's caps allow, as a starved turn uses no attempt."""
    return 2 * (limits.max_attempts * (1 + len(roster.reviewers)) + limits.max_handoffs)


def default_steps(limits: Limits, roster: Roster, tasks: int) -> int:
    """Give `max_steps` for a user who gave none. Each retry counts as one more task."""
    return min(steps_per_task(limits, roster) * tasks, MAX_COUNT)


def may_replan(view: StateView) -> bool:
    return view.progress(GOAL).replans < view.limits.max_replans


def stop_reason(view: StateView) -> Reason | None:
    """Say why a run that goes no further has stopped. Give None if it is done, or is waiting.

    The code is a `RunReason`.
    """
    state = view.state
    if isinstance(halt := view.event, Halt):
        return _stop(halt.reason, halt.detail)
    if state["queue"] or state["leases"] or state.get("audit") == "due":
        if view.event.is_stopping:
            return _stop(RunReason.CANCELLED, "the run was told to stop")
        if (reason := _run_cap(view)) or not state["questions"]:
            return reason or _other_cap(view) or _stop(RunReason.CANCELLED, "the graph ended early")
    if state["questions"]:
        return None
    if failed := view.failures():
        named = ", ".join(failed[:10]) + (", ..." if len(failed) > 10 else "")
        is_spent = GOAL in state["tasks"] and not may_replan(view)
        more = f"; max_replans allows no more than {view.limits.max_replans}" if is_spent else ""
        return _stop(RunReason.TASKS_FAILED, f"{len(failed)} failed: {named}{more}")
    if undone := [name for name in view.task_ids if view.status(name) not in CLOSED]:
        return _stop(RunReason.TASKS_FAILED, f"task {undone[0]!r} waits for one that failed")
    if GOAL in state["tasks"] and view.status(GOAL) != TaskStatus.ACCEPTED:
        return _goal_failure(view)
    return None


def _run_cap(view: StateView) -> Reason | None:
    if reason := time_cap(view):
        return reason
    for task_id in view.queued():
        progress = view.progress(task_id)
        if progress.starved and (reason := budget_cap(view, progress.needs)):
            return reason
    return reached(view, Scope.RUN) or budget_cap(view)


def _other_cap(view: StateView) -> Reason | None:
    """Prefer the cap that the edge found, and then the share of a role that a task waits for."""
    if reason := exceeded(view):
        is_of_a_task = reason.code in list(TaskReason)
        return _stop(RunReason.TASKS_FAILED, reason.text) if is_of_a_task else reason
    wanted = [(view.next_role(name), view.progress(name).needs.usd) for name in view.queued()]
    others = ((role, 0) for role in view.limits.roles_with_shares)
    return next(filter(None, (share_cap(view, *each) for each in [*wanted, *others])), None)


def _goal_failure(view: StateView) -> Reason:
    progress = view.progress(GOAL)
    detail = "\n".join(progress.objections) or str(progress.reason)
    check = None if progress.work is None else view.receipt(progress.work).check
    if check and not check.passed:
        return _stop(RunReason.GOAL_CHECK, detail)
    was_reviewed = view.goal.rubric and (progress.feedback or progress.stage == Stage.REVIEW)
    return _stop(RunReason.GOAL_RUBRIC if was_reviewed else RunReason.COORDINATOR, detail)


def _stop(code: RunReason | TaskReason, detail: str, **data: Any) -> Reason:
    return Reason(code.value, f"{code}: {detail}", **data)

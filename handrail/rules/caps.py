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
from typing import Any, NamedTuple, cast, get_args

from handrail.errors import first_few, plural
from handrail.models import (
    GOAL,
    Halt,
    Lease,
    Limits,
    Opened,
    Progress,
    Reason,
    Role,
    RunReason,
    Stage,
    TaskReason,
    TaskStatus,
    Usage,
)
from handrail.models.limits import MAX_COUNT
from handrail.models.spend import NO_USAGE, BudgetCap, dollars, uncertain_note
from handrail.state import Roster, StateView

STALE_REPLIES = 2
"""This many replies with almost no new words end a task as `repeat`."""
SPARE_TRIES = 2
"""If more tasks than this cannot be paid for, the budget counts as used up."""


class CapScope(Enum):
    """Whose turns a cap stops."""

    RUN = auto()
    ROLE = auto()
    BUDGET = auto()
    """The run's tokens and dollars. A review may still start, and stops at its first paid call."""
    TASK = auto()
    TASK_BUDGET = auto()


class NextTurn(NamedTuple):
    """The turn that a cap is asked about. Leave out what the cap's scope does not need."""

    task_id: str = ""
    role: str = ""
    needs: Usage = NO_USAGE
    """What must be free before it starts."""


@dataclass(frozen=True)
class Cap:
    name: RunReason | TaskReason
    """The field of `Limits`, which is also the reason for the stop."""
    scope: CapScope
    unit: str
    """What is counted, as a noun for messages. Three units also change how the cap is applied.

    A turn can need `token`s and `dollar`s to be free, and a `turn` is counted when it is granted.
    """
    used: Callable[[StateView, NextTurn], float]

    def limit(self, view: StateView, turn: NextTurn) -> float | None:
        if self.name == RunReason.MAX_STEPS:
            return view.max_steps  # which has a computed default
        limit = getattr(view.limits, self.name)
        return cast(float | None, limit.get(turn.role) if isinstance(limit, dict) else limit)

    def reached(self, view: StateView, turn: NextTurn) -> Reason | None:
        """Say why the cap leaves no room for the turn, or give None."""
        if not (limit := self.limit(view, turn)):
            return None
        used = self.used(view, turn)
        needs = {"token": turn.needs.tokens, "dollar": turn.needs.usd}.get(self.unit, 0)
        if used < limit and dollars(used + needs) <= limit:  # rounded, as floats add up badly
            return None
        return _stop(self.name, self._message(turn, limit, used, needs), limit=limit)

    def _message(self, turn: NextTurn, limit: float, used: float, needs: float) -> str:
        who = f"role {turn.role!r}" if self.scope == CapScope.ROLE else "the run"
        who = (
            f"task {turn.task_id!r}" if self.scope in (CapScope.TASK, CapScope.TASK_BUDGET) else who
        )
        if self.unit == "dollar":
            has, needed = f"spent ${used:g} of its ${limit:g}", f"${needs:g}"
        elif self.unit == "token":
            has, needed = f"spent {used:,} of its {limit:,} tokens", f"{needs:,}"
        else:
            has, needed = f"used its {plural(limit, self.unit)}", ""
        more = f", and its next turn needs {needed} free" if needs else ""
        return f"{who} has {has}{more}. Raise {self.name} and resume"


def _handoffs(view: StateView, turn: NextTurn) -> int:
    """Leave out the latest transfer, which is counted before its receiver's turn starts."""
    return view.progress(turn.task_id).handoffs - 1


def _handoffs_before_waking(view: StateView, turn: NextTurn) -> int:
    """A turn that messages wake is a handoff too, but is not counted until it is granted."""
    return view.progress(turn.task_id).handoffs if view.to_wake(turn.task_id) else 0


CAPS = (
    TIME := Cap(RunReason.MAX_SECONDS, CapScope.RUN, "second", lambda view, _: view.spend.seconds),
    Cap(RunReason.MAX_STEPS, CapScope.RUN, "turn", lambda view, _: view.turns_granted()),
    Cap(
        RunReason.MAX_ROLE_STEPS, CapScope.ROLE, "turn", lambda view, t: view.turns_granted(t.role)
    ),
    Cap(
        RunReason.MAX_ROLE_USD,
        CapScope.ROLE,
        "dollar",
        lambda view, t: view.role_usage(t.role).spent.usd,
    ),
    Cap(RunReason.MAX_TOKENS, CapScope.BUDGET, "token", lambda view, _: view.spend.tokens),
    Cap(RunReason.MAX_USD, CapScope.BUDGET, "dollar", lambda view, _: view.spend.usd),
    Cap(TaskReason.MAX_HANDOFFS, CapScope.TASK, "handoff", _handoffs_before_waking),
    Cap(
        TaskReason.MAX_ATTEMPTS,
        CapScope.TASK,
        "attempt",
        lambda view, t: view.progress(t.task_id).attempt - 1,
    ),
    Cap(
        TaskReason.MAX_ATTEMPTS,
        CapScope.TASK,
        "review attempt",
        lambda view, t: view.progress(t.task_id).failed_reviews,
    ),
    Cap(TaskReason.MAX_HANDOFFS, CapScope.TASK, "handoff", _handoffs),
    Cap(
        TaskReason.MAX_TASK_USD,
        CapScope.TASK_BUDGET,
        "dollar",
        lambda view, t: view.progress(t.task_id).spent.usd,
    ),
)
"""If several are reached, the first one is the reason."""

_ANY_TURN = NextTurn()


def reached(view: StateView, scope: CapScope, turn: NextTurn = _ANY_TURN) -> Reason | None:
    """Give the first cap of this scope that leaves no room for the turn."""
    for cap in CAPS:
        if cap.scope is scope and (reason := cap.reached(view, turn)):
            return reason
    return None


def time_cap(view: StateView) -> Reason | None:
    """Time is the one cap that also stops landings and the audit."""
    return TIME.reached(view, _ANY_TURN)


def budget_cap(view: StateView, needs: Usage | None = None) -> Reason | None:
    return reached(view, CapScope.BUDGET, NextTurn(needs=needs) if needs else _ANY_TURN)


def share_cap(view: StateView, role: str, needs_usd: float = 0) -> Reason | None:
    """Give the role's share that is used up, or that leaves less than its next turn needs."""
    if role not in view.limits.roles_with_shares:
        return None
    if (usage := view.role_usage(role)).starved > SPARE_TRIES:
        needs_usd = max(needs_usd, usage.needs)
    return reached(view, CapScope.ROLE, NextTurn(role=role, needs=Usage(usd=needs_usd)))


def turn_cap(view: StateView, task_id: str, role: str, needs: Usage | None) -> Reason | None:
    """Say why a turn cannot be paid for. With no `needs`, it may start on an empty budget."""
    reason = reached(view, CapScope.RUN) or share_cap(view, role, needs.usd if needs else 0)
    if reason or needs is None:
        return reason
    return budget_cap(view, needs) or reached(
        view, CapScope.TASK_BUDGET, NextTurn(task_id, role, needs)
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
    reason = reached(view, CapScope.TASK, turn)
    if reason or (not progress.needs.usd and is_metered_review(progress, roster)):
        return reason
    return reached(view, CapScope.TASK_BUDGET, turn)


def attempts_of(role: Role, limits: Limits) -> int:
    """Give how many attempts a role has at a task before the task escalates or fails."""
    return min(role.escalate_after or limits.max_attempts, limits.max_attempts)


def escalation(view: StateView, roster: Roster, task_id: str) -> Reason | None:
    """Say why a task must go to the `escalate_to` of its worker.

    A role escalates a task only once, or a transfer back to it would renew the attempts again.
    """
    progress = view.progress(task_id)
    name = progress.role or ""
    if name not in roster.escalations or name in progress.escalated_by:
        return None
    if task_id == GOAL or progress.stage != Stage.WORK or progress.reason == TaskReason.GAVE_UP:
        return None
    to, failed = roster.escalations[name], progress.attempt - progress.first_attempt
    if progress.reason == TaskReason.REPEAT:
        return Reason("repeat", f"to {to}, as {progress.failure}", to=to)
    has_none_left = progress.attempt > view.limits.max_attempts
    if has_none_left or failed >= attempts_of(roster.roles[name], view.limits):
        text = f"to {to}, after {plural(failed, 'failed attempt')}"
        return Reason("attempts", text, to=to, attempts=failed)
    return None


def is_metered_review(progress: Progress, roster: Roster) -> bool:
    """Whether the next turn is a review by an agent that can reserve. Commands cannot."""
    return progress.stage == Stage.REVIEW and not roster.roles[progress.reviewers[0]].is_command


def exceeded(view: StateView) -> Reason | None:
    """Give a cap that the turns which are about to start would pass. The `caps` edge asks this.

    A turn that is already running may finish, unless the run was resumed with a lower cap.
    """
    new_turns, is_resumed = view.new_turns(), isinstance(view.event, Opened)
    for cap in CAPS:
        counts_turns = cap.unit == "turn"
        if cap.scope == CapScope.RUN and (is_resumed or counts_turns):
            turns = [_ANY_TURN]
        else:
            turns = [NextTurn(new.task_id, new.role) for new in new_turns if _rechecks(cap, new)]
        for turn in turns:
            if limit := cap.limit(view, turn):
                used_before_it = cap.used(view, turn) - 1 if counts_turns else cap.used(view, turn)
                if used_before_it >= limit:
                    return cap.reached(view, turn)
    return None


def _rechecks(cap: Cap, lease: Lease) -> bool:
    """Whether to test the cap again. Skip those that a rightly granted lease can have reached."""
    if cap.scope == CapScope.TASK_BUDGET:  # a late charge can reach a task while it is queued
        return False
    if cap.used is _handoffs_before_waking:  # the grant itself has used the handoff
        return False
    return cap.scope != CapScope.BUDGET or lease.stage != Stage.REVIEW


def steps_per_task(limits: Limits, roster: Roster) -> int:
    """Give twice the turns that a task's caps allow: one that the budget ends uses no attempt."""
    attempts = limits.max_attempts * (1 + len(roster.escalations))
    return 2 * (attempts * (1 + len(roster.reviewers)) + limits.max_handoffs)


def default_steps(limits: Limits, roster: Roster, tasks: int) -> int:
    """Give `max_steps` for a user who gave none. Each retry counts as one more task."""
    return min(steps_per_task(limits, roster) * tasks, MAX_COUNT)


def may_replan(view: StateView) -> bool:
    return view.progress(GOAL).replans < view.limits.max_replans


def stop_reason(view: StateView) -> Reason | None:
    """Say why a run that goes no further has stopped. Give None if it is done, or is waiting.

    The code is a `RunReason`.
    """
    stop = _why_stopped(view)
    if stop and stop.code in get_args(BudgetCap) and (note := uncertain_note(view.uncertain())):
        return Reason(stop.code, f"{stop.text}. {note}".removesuffix("."), **stop.data)
    return stop


def _why_stopped(view: StateView) -> Reason | None:
    state = view.state
    if isinstance(halt := view.event, Halt):
        return _stop(halt.reason, halt.detail)
    if state["queue"] or state["leases"] or state.get("audit") == "due":
        if view.event.is_stopping:
            return _stop(RunReason.CANCELLED, "the run was told to stop")
        if reason := _run_cap(view):
            return reason
        if not state["questions"]:
            return _role_or_task_cap(view) or _stop(RunReason.CANCELLED, "the graph ended early")
    if state["questions"]:
        return None
    if failed := view.failures():
        has_no_replans = GOAL in state["tasks"] and not may_replan(view)
        more = (
            f"; max_replans allows no more than {view.limits.max_replans}" if has_no_replans else ""
        )
        if view.sync:
            more += ". The branch is as it was before the sync. Retry, or drop the task and amend"
        return _stop(RunReason.TASKS_FAILED, f"{len(failed)} failed: {first_few(failed)}{more}")
    if undone := view.unfinished():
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
    return reached(view, CapScope.RUN) or budget_cap(view)


def _role_or_task_cap(view: StateView) -> Reason | None:
    """Prefer the cap that the edge found, and then the share of a role that a task waits for."""
    if reason := exceeded(view):
        is_of_a_task = reason.code in list(TaskReason)
        return _stop(RunReason.TASKS_FAILED, reason.text) if is_of_a_task else reason
    wanted = [(view.next_role(name), view.progress(name).needs.usd) for name in view.queued()]
    others = ((role, 0) for role in view.limits.roles_with_shares)
    for role, needs_usd in [*wanted, *others]:
        if reason := share_cap(view, role, needs_usd):
            return reason
    return None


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

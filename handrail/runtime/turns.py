"""One turn: a place to work, the call of the agent, and what is read back from both."""

from dataclasses import dataclass
from pathlib import Path

from handrail.agents import Turn
from handrail.agents.function import failure
from handrail.budget import Account, OutOfBudget
from handrail.runtime.git import GitError
from handrail.runtime.outfit import Means
from handrail.runtime.returns import as_recorded, outputs_of_parts
from handrail.runtime.workspace import GitWorkspace
from handrail.state import (
    GOAL,
    Change,
    Done,
    Failed,
    Halt,
    HaltReason,
    Lease,
    Receipt,
    Return,
    Stage,
    Starved,
    StateView,
    Work,
)
from handrail.state.scopes import forbidden
from handrail.store import Payer
from handrail.threads import Leash, OutOfTime, Stopped


@dataclass(frozen=True)
class Job:
    means: Means
    view: StateView
    lease: Lease
    leash: Leash


class Halted(Exception):
    """The turn met something that stops the run. It records nothing, and runs again on a resume."""

    def __init__(self, halt: Halt) -> None:
        self.halt = halt


def take_turn(job: Job) -> Receipt:
    try:
        if job.means.workspace is None:
            return _call_agent(job, job.means.folder)
        return _call_agent_in_clone(job, job.means.workspace)
    except OutOfTime:
        return _receipt(
            job, Failed(f"turn_seconds: it took over {job.view.limits.turn_seconds:g} s")
        )


def _call_agent_in_clone(job: Job, workspace: GitWorkspace) -> Receipt:
    view, lease = job.view, job.lease
    edits = view.progress(lease.task_id).edits
    so_far = None if edits is None else view.receipt(edits).change
    base = so_far.base if so_far and lease.stage == Stage.REVIEW else view.head
    assert base is not None
    scopes, protected = view.scopes(lease.task_id), workspace.settings.protected

    def is_forbidden(path: str) -> bool:
        return any(forbidden([path], writes, protected) for writes in scopes)

    with workspace.for_agents.at(base, so_far) as clone:
        receipt = _call_agent(job, clone.path)
        # The edits of a turn that the budget ended were paid for, so the next one starts on them.
        if lease.stage != Stage.WORK or not isinstance(receipt.returned, Work | Starved):
            return receipt
        try:
            change = clone.change(base, is_forbidden)
        except GitError as error:
            return _receipt(job, Failed(f"its work cannot be read: {error}"))
    return receipt.model_copy(update={"change": _for_review(job, workspace, change)})


def _for_review(job: Job, workspace: GitWorkspace, change: Change) -> Change:
    """The goal's rubric is about everything that has landed."""
    opened = job.view.opened
    if job.lease.task_id != GOAL or not job.view.goal.rubric or not (opened and opened.head):
        return change
    return change.model_copy(update={"diff": workspace.repository.diff(opened.head, change.base)})


def _call_agent(job: Job, workdir: Path) -> Receipt:
    means, view, lease = job.means, job.view, job.lease
    job.leash.check()
    if not lease.role:  # a goal with no coordinator: the whole is simply its parts
        return _receipt(job, Done(outputs_of_parts(view, GOAL)))
    account = Account(means.budget, Payer(lease.id, lease.task_id, lease.role))
    protected = tuple(means.workspace.settings.protected) if means.workspace else None
    turn = Turn(means.run_id, workdir, protected, account, view, means.roster, lease)
    returned: Return
    try:
        if means.budget.outer and turn.role.is_command:
            account.require_room()
        leash = job.leash.within(view.limits.turn_seconds, excused=account.excused.seconds)
        returned = as_recorded(turn, means.agents[lease.role](turn, leash))
    except (OutOfTime, Stopped):
        raise
    except (Exception, OutOfBudget) as error:
        returned = as_recorded(turn, failure(error, turn))
    finally:
        account.close()
    if isinstance(returned, Failed):
        job.leash.check()  # the stop itself may be why it failed
    if isinstance(account.ending, Halt):
        raise Halted(account.ending)
    if any(level.ending for level in account.levels[1:]):
        detail = "the run that this one is nested in has no budget left"
        raise Halted(Halt(reason=HaltReason.OUTER_BUDGET, detail=detail))
    if account.ending:
        return _receipt(job, account.ending)
    sent = {"messages": list(turn.outbox), "refusals": list(turn.refusals)}
    return _receipt(job, returned).model_copy(update=sent)


def _receipt(job: Job, returned: Return | Starved) -> Receipt:
    lease = job.lease
    return Receipt(lease_id=lease.id, task_id=lease.task_id, role=lease.role, returned=returned)

"""One turn: a place to work, the call of the agent, and what is read back from both."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

from handrail.agents import Turn
from handrail.agents.function import failure
from handrail.budget import Account, OutOfBudget
from handrail.echo import Show
from handrail.runtime.disk import require_space
from handrail.runtime.outfit import Means
from handrail.runtime.repo.changes import TooLarge
from handrail.runtime.repo.clone import Clone
from handrail.runtime.repo.diffs import BINARY
from handrail.runtime.repo.git import GitError
from handrail.runtime.repo.keeping import keep_unsaved
from handrail.runtime.repo.workspace import GitWorkspace
from handrail.runtime.returns import as_recorded, outputs_of_parts
from handrail.runtime.spans import turn_span
from handrail.runtime.whereabouts import for_a_turn
from handrail.state import (
    GOAL,
    Ask,
    Audit,
    Change,
    Done,
    Failed,
    Halt,
    Incident,
    Json,
    Kind,
    Landing,
    Lease,
    Receipt,
    Return,
    RunReason,
    Stage,
    Starved,
    StateView,
    Work,
)
from handrail.state.arrivals import Glimpse
from handrail.state.scopes import forbidden
from handrail.store import Payer
from handrail.threads import Leash, OutOfTime, Stopped

F = TypeVar("F", Receipt, Landing, Audit)

_OURS = {"lease_id", "task_id", "role", "base", "head", "digest", "patch"}
"""Fields that hold no agent's text."""


@dataclass(frozen=True)
class Job:
    means: Means
    view: StateView
    lease: Lease
    leash: Leash
    context: object = None
    """The trace that its span belongs to."""
    show: Show | None = None
    on_check: Callable[[], None] = lambda: None
    """Called as the check of its work begins."""
    ticket: str = ""
    """On a worker, that of its order."""

    def receipt(self, returned: Return | Starved) -> Receipt:
        lease = self.lease
        return Receipt(
            lease_id=lease.id,
            task_id=lease.task_id,
            role=lease.role,
            stage=lease.stage.value,
            returned=returned,
        )

    def note(self, kind: Kind, reason: str) -> None:
        lease = self.lease
        self._tell(Incident(kind=kind, reason=reason, task_id=lease.task_id, role=lease.role))

    def _tell(self, incident: Incident) -> None:
        self.means.incidents.append(incident)

    def record(self, finished: F) -> F:
        """Put it in the journal, with any key that an agent or a check has printed hidden."""
        keys, stored = self.means.keys, finished.to_json()
        if keys.found_in(stored):
            hidden: Json = keys.hidden_in(stored)
            hidden |= {name: stored[name] for name in stored.keys() & _OURS}
            if change := stored.get("change"):
                hidden["change"] |= {name: change[name] for name in change.keys() & _OURS}
            is_work = isinstance(finished, Receipt) and not isinstance(finished.returned, Failed)
            if is_work and (name := keys.found_in([stored["returned"], stored.get("messages")])):
                said = f"it returned the value of {name}, and [{name}] stands in its place"
                hidden["notices"] = [*hidden.get("notices", ()), said]
            finished = type(finished).model_validate(hidden)
        self.means.budget.journal.record(finished)
        return finished


class Halted(Exception):
    """The turn met something that stops the run. It records nothing, and runs again on a resume."""

    def __init__(self, halt: Halt) -> None:
        self.halt = halt


def take_turn(job: Job) -> Receipt:
    if job.means.workspace is None:
        return job.record(_call_in_time(job, job.means.folder, Event()))
    return _call_agent_in_clone(job, job.means.workspace)


def _call_in_time(job: Job, workdir: Path, ran_out: Event) -> Receipt:
    try:
        return _call_agent(job, workdir, ran_out)
    except OutOfTime as given_up:
        ran_out.set()
        if given_up.work:
            given_up.work.add_done_callback(partial(_note_late, job))
        said = f"turn_seconds: it took over {job.view.limits.turn_seconds:g} s"
        return job.receipt(Failed(said))


def _note_late(job: Job, work: Future[Any]) -> None:
    if not work.cancelled():
        job.note(Kind.REFUSED, "its result came after the turn had been given up")


def _call_agent_in_clone(job: Job, workspace: GitWorkspace) -> Receipt:
    view, lease = job.view, job.lease
    so_far = view.change(lease.task_id)
    base = so_far.base if so_far and lease.stage == Stage.REVIEW else view.head
    assert base is not None
    with workspace.for_agents.at(base, so_far) as clone:
        if lease.stage == Stage.WORK:
            clone.begin_turn(lease.id, lease.role, base, view.task(lease.task_id).writes)
        receipt = _call_in_time(job, clone.path, ran_out := Event())
        clone.is_abandoned = ran_out.is_set()  # its thread may still be writing there
        # The edits of a turn that a limit ended were paid for, so the next one starts on them.
        is_carried = ran_out.is_set() or isinstance(receipt.returned, Work | Ask | Starved)
        if lease.stage == Stage.WORK and is_carried:
            receipt = _with_edits(job, workspace, clone, base, receipt)
        receipt = job.record(receipt)
        if ran_out.is_set() or not receipt.change or receipt.change.forbidden:
            keep_unsaved(clone, workspace.repository)
        clone.end_turn()
    return receipt


def _with_edits(
    job: Job, workspace: GitWorkspace, clone: Clone, base: str, receipt: Receipt
) -> Receipt:
    scopes, protected = job.view.scopes(job.lease.task_id), workspace.settings.protected

    def is_forbidden(path: str) -> bool:
        return any(forbidden([path], writes, protected) for writes in scopes)

    try:
        change = clone.change(base, job.view.task(job.lease.task_id).writes, is_forbidden)
    except (GitError, TooLarge, FileNotFoundError) as error:
        return job.receipt(Failed(f"its work cannot be read: {error}"))
    if job.lease.task_id == GOAL and change.forbidden:  # as a reviewer's, they never land
        said = f"the coordinator changes no file, so its edits of {change.forbidden[0]} are dropped"
        receipt = receipt.model_copy(update={"refusals": [*receipt.refusals, said]})
        change = change.model_copy(update={"files": [], "forbidden": []})
    for key, name in job.means.keys.all_in("\n".join(_added_text(clone, change))).items():
        if not clone.holds(base, key):  # what is committed already is no secret from the branch
            said = f"its edits hold the value of {name}; read a key from the environment instead"
            return job.receipt(Failed(said))
    return receipt.model_copy(update={"change": _for_review(job, clone, change)})


def _added_text(clone: Clone, change: Change) -> Iterator[str]:
    yield "\n".join(text[1:] for text in change.diff.split("\n") if text.startswith("+"))
    binary = "".join(text for text in change.diff.split("\n") if text.startswith(BINARY))
    yield binary
    for path in change.files if binary else ():
        if f"{BINARY}{path!r}" in binary and (file := clone.path / path).is_file():
            yield file.read_bytes().decode(errors="replace")


def _for_review(job: Job, clone: Clone, change: Change) -> Change:
    """The goal's rubric is about everything that has landed."""
    opened = job.view.opened
    if job.lease.task_id != GOAL or not job.view.goal.rubric or not (opened and opened.head):
        return change
    return change.model_copy(update={"diff": clone.diff(opened.head, change.base)})


def _call_agent(job: Job, workdir: Path, ran_out: Event) -> Receipt:
    means, view, lease = job.means, job.view, job.lease
    job.leash.check()
    if not lease.role:  # a goal with no coordinator: the whole is simply its parts
        return job.receipt(Done(outputs_of_parts(view, GOAL)))
    if lease.stage == Stage.REVIEW or view.progress(lease.task_id).transfer is not None:
        means.budget.journal.begin(lease.id)  # which is when a handoff is taken up
    account = Account(means.budget, Payer(lease.id, lease.task_id, lease.role, job.ticket))
    protected = tuple(means.workspace.settings.protected) if means.workspace else None
    env = for_a_turn(means.run_id, means.db, lease, job.show)
    denials: list[str] = []
    launcher = replace(means.shell.launcher, env=env, show=job.show, on_denied=denials.append)
    writes = view.task(lease.task_id).writes
    is_users = partial(means.workspace.is_users, writes=writes) if means.workspace else None
    given = (account, view, means.roster, lease, launcher, is_users, ran_out)
    turn = Turn(means.run_id, workdir, protected, *given)
    returned: Return
    try:
        # The scheduler has seen to this, unless others have spent since, or it could not know.
        if turn.role.is_command and (job.ticket or means.budget.outer):
            account.require_room()
        leash = job.leash.within(view.limits.turn_seconds, excused=account.excused.seconds)
        with turn_span(turn, job.context) as note:
            returned = as_recorded(turn, means.agents[lease.role](turn, leash))
            note(returned)
    except (OutOfTime, Stopped):
        raise
    except (Exception, OutOfBudget) as error:
        returned = as_recorded(turn, failure(error, turn))
    finally:
        account.close()
    if isinstance(returned, Failed):
        if job.leash.is_stopping:  # the stop itself may be why it failed
            raise Stopped
        require_space(workdir)
    if isinstance(account.ending, Halt):
        raise Halted(account.ending)
    if any(level.ending for level in account.levels[1:]):
        detail = "the run that this one is nested in has no budget left"
        raise Halted(Halt(reason=RunReason.OUTER_BUDGET, detail=detail))
    needed = {"needed": dict(account.needed)}
    if account.ending:
        return job.receipt(account.ending).model_copy(update=needed)
    glimpse = Glimpse(at=view.now, shared=turn.glimpsed) if turn.glimpsed else None
    sent = {"messages": list(turn.outbox), "refusals": list(turn.refusals), "glimpse": glimpse}
    notices = {"notices": denials[:1]}
    return job.receipt(returned).model_copy(update=sent | needed | notices)

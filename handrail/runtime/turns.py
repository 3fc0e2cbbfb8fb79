"""Take one turn: prepare a folder, call the agent, and record what it returned and changed."""

import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar, assert_never

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.graph import StateGraph

from handrail import tracing
from handrail.address import in_full
from handrail.agents import Turn
from handrail.agents.factory import is_chat_model
from handrail.agents.function import failure
from handrail.agents.turn_graphs import TurnGraphs
from handrail.budget import Account, OutOfBudget
from handrail.calls import Meter, TurnFacts
from handrail.live_output import Show
from handrail.models import (
    GOAL,
    Ask,
    Audit,
    CallRecord,
    Change,
    CodingCli,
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
    Split,
    Stage,
    Starved,
    Transfer,
    Verdict,
)
from handrail.models.events import SharedRead
from handrail.models.globs import forbidden
from handrail.patches.pregel import Parent
from handrail.patches.runnable_config import for_an_agent
from handrail.runtime.context import RunContext
from handrail.runtime.relay import Relay
from handrail.runtime.returns import as_recorded, outputs_of_parts, unless_unfinished
from handrail.runtime.streams import Listener
from handrail.state import StateView
from handrail.state.handoffs import continued_leases, interrupted_leases, previous_attempt, turn_id
from handrail.store import Payer
from handrail.threads import CancelScope, OutOfTime, Stopped, TurnEnded, spawn
from handrail.workspace.changes import BINARY, TooLarge
from handrail.workspace.clones import Clone
from handrail.workspace.git import GitError
from handrail.workspace.landing import Candidate
from handrail.workspace.shell import require_space
from handrail.workspace.workspace import GitWorkspace, keep_unsaved

F = TypeVar("F", Receipt, Landing, Audit)

OUT_OF_TIME = "turn_seconds: it took over"
OUTER_BUDGET = Halt(
    reason=RunReason.OUTER_BUDGET, detail="the run that this one is nested in has no budget left"
)
_OWN_FIELDS = {"lease_id", "task_id", "role", "base", "head", "digest", "patch"}
"""The fields that hold no text from an agent. Hiding a key in them would only damage them."""


@dataclass(frozen=True)
class Job:
    """Everything that is needed to do the work of one lease."""

    context: RunContext
    view: StateView
    lease: Lease
    cancel_scope: CancelScope
    trace: object = None
    """The trace that the turn's span belongs to."""
    show: Show | None = None
    on_check: Callable[[], None] = lambda: None
    """Called when the task's check begins."""
    ticket: str = ""
    """On a remote worker, the ticket of the order for this turn."""
    rerun: Callable[[CallRecord], CallRecord] | None = None
    """In a rerun, gives the recorded call for each request."""
    relay: Relay | None = None
    """For a workflow, the way to its driver."""
    verified: Callable[["Job"], Candidate] | None = None
    """For a landing, gives the result of its checks on the head of the branch."""
    listener: Listener | None = None
    config: RunnableConfig | None = None
    """The LangGraph config of the code around the run."""
    variables: Context = field(default_factory=copy_context)
    """The context variables of the code that drives the run, where the job is made."""

    @property
    def payer(self) -> Payer:
        return Payer(self.lease.id, self.lease.task_id or GOAL, self.lease.role, self.ticket)

    def receipt(self, returned: Return | Starved) -> Receipt:
        lease = self.lease
        notes = self.view.state["frontier"][lease.task_id].get("notes", [])
        return Receipt(
            lease_id=lease.id,
            task_id=lease.task_id,
            role=lease.role,
            stage=lease.stage.value,
            returned=returned,
            last_note=max((at for at, _ in notes), default=0),
        )

    def note(self, kind: Kind, reason: str) -> None:
        """Add an incident about this job to the ledger."""
        lease = self.lease
        self.report(Incident(kind=kind, reason=reason, task_id=lease.task_id, role=lease.role))

    def notify(self, reason: str) -> None:
        self.note(Kind.NOTICE, reason)

    def report(self, incident: Incident) -> None:
        self.context.incidents.append(incident)

    def record(self, finished: F) -> F:
        """Write a record to the journal and return it, with each secret in it hidden."""
        secrets, stored = self.context.secrets, finished.to_json()
        if secrets.found_in(stored):
            hidden: Json = secrets.redact(stored)
            hidden |= {name: stored[name] for name in stored.keys() & _OWN_FIELDS}
            if change := stored.get("change"):
                hidden["change"] |= {name: change[name] for name in change.keys() & _OWN_FIELDS}
            is_work = isinstance(finished, Receipt) and not isinstance(finished.returned, Failed)
            if is_work and (name := secrets.found_in([stored["returned"], stored.get("messages")])):
                reason = f"it returned the value of {name}, and [{name}] stands in its place"
                hidden["notices"] = [*hidden.get("notices", ()), reason]
            finished = type(finished).model_validate(hidden)
        self.context.budget.journal.record(finished)
        return finished


class Halted(Exception):
    """Raised when a turn must stop the run. The turn is not recorded, and runs again on resume."""

    def __init__(self, halt: Halt) -> None:
        self.halt = halt


def halt_for_budget(account: Account, who: str) -> Halt | None:
    """Return the `Halt` for work that cannot be given to another turn, if the budget ended it."""
    if isinstance(ending := account.ending, Starved):
        reason = RunReason.MAX_USD if ending.cap == "max_task_usd" else RunReason(ending.cap)
        return Halt(
            reason=reason, detail=f"{who} needs {ending.needs}. Raise {ending.cap} and resume"
        )
    return ending or (OUTER_BUDGET if any(level.ending for level in account.levels) else None)


class _Restart(Exception):
    """Raised when a turn must start again, through no fault of its agent."""


@dataclass(frozen=True)
class Attempt:
    """How one call of an agent ended."""

    receipt: Receipt
    keeps_edits: bool
    is_abandoned: bool = False
    """Whether a limit ended it, so that a thread of the agent may still be writing files."""


def take_turn(job: Job) -> Receipt:
    """Call the lease's agent, in a clone if there is a workspace, and record the receipt."""
    while True:
        with suppress(_Restart):  # in a clean clone, where its recorded calls fit again
            return _take_turn(job)


def _take_turn(job: Job) -> Receipt:
    workspace, view, lease = job.context.workspace, job.view, job.lease
    if workspace is None:
        return job.record(call_agent(job, job.context.folder).receipt)
    base, so_far = start_of(job)
    with workspace.for_agents.at(base, so_far) as clone:
        if lease.stage == Stage.WORK:
            clone.begin_turn(lease.id, lease.role, base, view.scope(lease.task_id))
        attempt = call_agent(job, clone.path)
        receipt, clone.is_abandoned = attempt.receipt, attempt.is_abandoned
        if lease.stage == Stage.WORK and attempt.keeps_edits:
            receipt = with_edits(job, workspace, clone, base, receipt)
        if receipt.change and (conflicts := workspace.trees.merge(base, so_far).conflicts):
            change = receipt.change.model_copy(update={"conflicts": conflicts})
            receipt = receipt.model_copy(update={"change": change})
        receipt = job.record(receipt)
        if clone.is_abandoned or not receipt.change or receipt.change.forbidden:
            keep_unsaved(clone, workspace.repository)
        clone.end_turn()
    return receipt


def start_of(job: Job) -> tuple[str, Change | None]:
    """Return the commit that a turn in a workspace starts from, and the task's edits so far."""
    so_far = job.view.change(job.lease.task_id)
    base = so_far.base if so_far and job.lease.stage == Stage.REVIEW else job.view.head
    assert base is not None
    return base, so_far


def call_agent(job: Job, workdir: Path) -> Attempt:
    """Call the lease's agent in this folder."""
    while True:
        try:
            return _call_once(job, workdir)
        except _Restart:
            if not _resumes_itself(job):
                raise
        except OutOfTime as timeout:
            if timeout.work:
                timeout.work.add_done_callback(partial(_note_late, job))
            reason = f"{OUT_OF_TIME} {job.view.limits.turn_seconds:g} s"
            # Its edits were paid for, so the next turn starts from them.
            return Attempt(job.receipt(Failed(reason)), keeps_edits=True, is_abandoned=True)


def _resumes_itself(job: Job) -> bool:
    """Return whether the agent continues an interrupted turn, and so needs that turn's edits."""
    return isinstance(job.context.roster.roles[job.lease.role].agent, CodingCli)


def _note_late(job: Job, work: Future[Any]) -> None:
    if not work.cancelled():
        job.note(Kind.REFUSED, "its result came after the turn had been given up")


def _keeps_edits(returned: Return | Starved) -> bool:
    match returned:
        case Done() | Transfer() | Ask() | Starved():
            return True
        case Split() | Failed() | Verdict():
            return False
        case _:
            assert_never(returned)


def with_edits(
    job: Job, workspace: GitWorkspace, clone: Clone, base: str, receipt: Receipt
) -> Receipt:
    """Add the clone's edits to the receipt. Fail the turn if they are unreadable or hold a key."""
    scopes, protected = job.view.scopes(job.lease.task_id), workspace.settings.protected

    def is_forbidden(path: str) -> bool:
        return any(forbidden([path], writes, protected) for writes in scopes)

    try:
        change = clone.change(base, job.view.scope(job.lease.task_id), is_forbidden)
    except (GitError, TooLarge, FileNotFoundError) as error:
        return job.receipt(Failed(f"its work cannot be read: {error}"))
    if job.lease.task_id == GOAL and change.forbidden:  # like a reviewer's, they never land
        text = f"the coordinator changes no file, so its edits of {change.forbidden[0]} are dropped"
        receipt = receipt.model_copy(update={"refusals": [*receipt.refusals, text]})
        change = change.model_copy(update={"files": [], "forbidden": []})
    for key, name in job.context.secrets.all_in("\n".join(_added_text(clone, change))).items():
        if not clone.holds(base, key):  # a key that is already committed may be written again
            reason = f"its edits hold the value of {name}; read a key from the environment instead"
            return job.receipt(Failed(reason))
    return receipt.model_copy(update={"change": _for_review(job, clone, change)})


def _added_text(clone: Clone, change: Change) -> Iterator[str]:
    """Yield the text that the change adds, with the names and the content of binary files."""
    lines = change.diff.split("\n")
    yield "\n".join(line[1:] for line in lines if line.startswith("+"))
    binary = "".join(line for line in lines if line.startswith(BINARY))
    yield binary
    for path in change.files if binary else ():
        if f"{BINARY}{path!r}" in binary and (file := clone.path / path).is_file():
            yield file.read_bytes().decode(errors="replace")


def _for_review(job: Job, clone: Clone, change: Change) -> Change:
    """Give the goal's reviewer the diff of all that has landed, which its rubric is about."""
    if job.lease.task_id != GOAL or not job.view.goal.rubric or not (start := job.view.start):
        return change
    return change.model_copy(update={"diff": clone.diff(start, change.base)})


def _call_once(job: Job, workdir: Path) -> Attempt:
    context, view, lease = job.context, job.view, job.lease
    job.cancel_scope.check()
    if not lease.role:  # with no coordinator, the goal's output is that of its tasks
        return Attempt(job.receipt(Done(outputs_of_parts(view, GOAL))), keeps_edits=True)
    if lease.stage == Stage.REVIEW or view.progress(lease.task_id).transfer is not None:
        context.budget.journal.begin(lease.id)  # records when the handoff was taken up
    role, denials = context.roster.roles[lease.role], list[str]()
    graphs = TurnGraphs(is_agent=isinstance(role.agent, StateGraph | Runnable))
    # The loop of a chat model has state outside its graph, so that graph is not recorded.
    graphs.turn = turn = new_turn(job, workdir, denials, None if is_chat_model(role) else graphs)
    meter, account = turn.meter, turn.account
    with meter.in_use():
        returned = _agents_return(job, turn, graphs)
        with suppress(OutOfBudget):  # the account says why
            has_given_up = meter.has_swallowed_an_error and not isinstance(returned, Ask)
            has_failed = has_given_up or isinstance(returned, Failed)
            pause = meter.pause_before_restart(has_failed=has_failed)
            if pause is not None:
                job.cancel_scope.wait_for(spawn(partial(account.pause, pause)))
                raise _Restart
    graphs.turn = None  # in a cycle, the turn would stay until a full garbage collection
    if isinstance(returned, Failed):
        if job.cancel_scope.is_stopping:  # the stop itself may be why it failed
            raise Stopped
        require_space(workdir)
    if isinstance(account.ending, Halt):
        raise Halted(account.ending)
    if any(level.ending for level in account.levels[1:]):
        raise Halted(OUTER_BUDGET)
    needed, is_abandoned = {"needed": dict(account.needed)}, turn.is_abandoned.is_set()
    if account.ending:
        # Recorded replies fit only the files that they were given, and will make the edits again.
        keeps_edits = _resumes_itself(job) or not meter.has_reusable_calls
        receipt = job.receipt(account.ending).model_copy(update=needed)
        return Attempt(receipt, keeps_edits, is_abandoned)
    shared_read = SharedRead(at=view.now, shared=turn.shared_read) if turn.shared_read else None
    sent: Json = {
        "messages": list(turn.outbox),
        "refusals": list(turn.refusals),
        "glimpse": shared_read,
    }
    sent["interrupt"] = graphs.interrupt if isinstance(returned, Ask) else {}
    receipt = job.receipt(returned).model_copy(update=sent | needed | {"notices": denials[:1]})
    hit_limit = bool(meter.failure)
    return Attempt(receipt, hit_limit or _keeps_edits(returned), hit_limit or is_abandoned)


def new_turn(job: Job, workdir: Path, denials: list[str], graphs: Parent | None = None) -> Turn:
    context, view, lease = job.context, job.view, job.lease
    facts = TurnFacts(
        role=context.roster.role_for(lease.role, lease.task_id),
        lanes=min(len(view.state["leases"]), view.limits.max_children),
        interrupted=partial(interrupted_leases, view, lease),
        continued=partial(continued_leases, view, lease),
        previous=partial(previous_attempt, view, lease),
        notify=job.notify,
        rerun=job.rerun,
    )
    env = _turn_env(job)
    launcher = replace(context.shell.launcher, env=env, show=job.show, on_denied=denials.append)
    workspace, writes = context.workspace, view.scope(lease.task_id)
    metadata = {"role": lease.role, "task_id": lease.task_id}
    return Turn(
        run_id=context.run_id,
        workdir=workdir,
        protected=tuple(workspace.settings.protected) if workspace else None,
        meter=Meter(context.meter, job.payer, facts),
        view=view,
        roster=context.roster,
        lease=lease,
        launcher=launcher,
        is_user_file=partial(workspace.is_user_file, writes=writes) if workspace else None,
        graphs=graphs,
        config=job.config and for_an_agent(job.config, metadata),
        variables=job.variables,
    )


def _agents_return(job: Job, turn: Turn, graphs: TurnGraphs) -> Return:
    meter, agent = turn.meter, job.context.agents[job.lease.role]
    seconds, excused = job.view.limits.turn_seconds, turn.account.excused.seconds
    scope = job.cancel_scope.within(seconds, excused)

    def call() -> Return:
        return as_recorded(turn, graphs.outcome(agent(turn, scope), job.lease.stage))

    try:
        # The scheduler checked the budget, but not what other workers or an outer run spent since.
        if turn.role.is_command and (job.ticket or job.context.budget.outer):
            turn.account.require_room()
        returned = _traced(turn, job.trace, call)
    except (OutOfTime, Stopped):
        raise
    except (Exception, TurnEnded) as error:
        returned = as_recorded(turn, failure(error, turn))
    meter.wait_for_replies(scope)
    if meter.failure:  # the agent may have caught it, and returned an apology
        return as_recorded(turn, failure(meter.failure, turn))
    return unless_unfinished(meter, returned)


def _traced(turn: Turn, trace: object, call: Callable[[], Return]) -> Return:
    """Make the call, inside the turn's span if there is a trace."""
    if trace is None:
        return call()
    tracing.attach(trace)
    role, handoff = turn.role, turn.handoff
    where: tracing.Attributes = {
        "gen_ai.conversation.id": turn.run_id,
        "handrail.turn.id": turn.id,
        "handrail.task.id": handoff.task_id,
        "handrail.task.attempt": handoff.attempt,
    }
    ends = {"handrail.handoff.sender": handoff.sender, "handrail.handoff.receiver": role.id}
    with tracing.span(f"handoff {role.id}", where | ends):
        pass
    who: tracing.Attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": role.id,
        "gen_ai.agent.version": role.version,
        "gen_ai.request.model": role.signature().model,
        "handrail.lane": role.lane,
    }
    with tracing.span(f"invoke_agent {role.id}", where | who) as note:
        try:
            returned = call()
            error = "failed" if isinstance(returned, Failed) else None
            note({"handrail.return": returned.kind, "error.type": error})
            return returned
        finally:
            spent = turn.account.spent
            note({"handrail.spend.tokens": spent.tokens, "handrail.spend.usd": spent.usd})


def _turn_env(job: Job) -> dict[str, str]:
    """Return the environment variables for the processes that a turn starts."""
    run_id, db = job.context.run_id, job.context.db
    env = {
        "HANDRAIL_RUN_ID": run_id,
        "HANDRAIL_DB": in_full(db) if db else "",  # never inherit an outer run's database
        "HANDRAIL_TURN_ID": turn_id(run_id, job.view, job.lease),
    }
    if wider := _path_with_handrail(os.environ.get("PATH", os.defpath)):
        env["PATH"] = wider
    if job.show:  # otherwise a Python command would print nothing until it ends
        env["PYTHONUNBUFFERED"] = "1"
    return env


@lru_cache(maxsize=1)
def _path_with_handrail(path: str) -> str | None:
    """Return `path` with handrail's folder added, or None if `handrail` is found on it."""
    found = shutil.which("handrail", path=path)
    return None if found else os.pathsep.join([path, sysconfig.get_path("scripts")])

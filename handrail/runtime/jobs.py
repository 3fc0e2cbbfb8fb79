"""Run jobs. A job does the work of one lease in its own thread: a turn, a landing or an audit."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue

from handrail.calls import Meter, TurnFacts
from handrail.models import CheckRun, Finished, Halt, Receipt, RunEvent, RunReason, Stage, Work
from handrail.models.checks import PythonCheck
from handrail.models.values import as_text, to_json_value
from handrail.runtime.checks import FunctionCheck, check_of_files, checker_for
from handrail.runtime.streams import listening
from handrail.runtime.turns import Halted, Job, halt_for_budget, take_turn
from handrail.runtime.workflow import run_workflow
from handrail.threads import POLL_SECONDS, Stopped, Threads, TurnEnded, clock, spawn
from handrail.workspace import landing
from handrail.workspace.audit import audit
from handrail.workspace.git import WorkspaceError
from handrail.workspace.shell import FULL


class Pool(Threads):
    """The threads of a session's jobs. A simulation replaces it to control time and order."""

    def __init__(self) -> None:
        super().__init__()
        self.jobs: dict[str, Future[RunEvent | None]] = {}
        """The jobs by lease id. The result of a cancelled job is None."""
        self._finished: SimpleQueue[str | None] = SimpleQueue()

    def now(self) -> float:
        return clock.now()

    def start(self, lease_id: str, work: Callable[[], RunEvent | None]) -> None:
        self.jobs[lease_id] = spawn(work)
        self.jobs[lease_id].add_done_callback(lambda _: self._finished.put(lease_id))

    def next_finished(self, seconds: float) -> str | None:
        """Return the lease id of the next job to finish, or None after at most `seconds`."""
        with suppress(Empty):
            return self._finished.get(timeout=max(min(seconds, POLL_SECONDS), 0))
        return None

    def wake(self) -> None:
        """Make `next_finished` return. This is safe from any thread, and from a signal handler."""
        self._finished.put(None)

    def join(self) -> None:
        wait(self.jobs.values())
        super().join()


def outcome_of(job: Job) -> Finished | Halt | None:
    """Do what the journal does not have of the job. Return the record, or None if cancelled."""
    if job.listener and job.lease.calls_an_agent:
        return listening(job.listener, lambda c: outcome_of(replace(job, listener=None, config=c)))
    try:
        finished = job.context.budget.journal.recorded(job.lease.id) or _do(job)
        if isinstance(finished, Receipt) and (check := check_due(job, finished)):
            return job.record(finished.model_copy(update={"check": _check(job, finished, check)}))
    except Stopped:
        return None
    except Halted as halted:
        return halted.halt
    except (WorkspaceError, OSError) as error:
        return halt_for(job, error)
    return finished


def complete_record(job: Job) -> Finished | None:
    """Return the job's record from the journal, unless it is missing or still needs its check."""
    found = job.context.budget.journal.recorded(job.lease.id)
    return None if isinstance(found, Receipt) and check_due(job, found) else found


def halt_for(job: Job, error: WorkspaceError | OSError) -> Halt:
    """Return the `Halt` that stops the run for an error from git or the file system."""
    is_full = isinstance(error, OSError) and error.errno in FULL
    reason = RunReason.STORAGE if is_full else RunReason.WORKSPACE
    return Halt(reason=reason, detail=job.context.secrets.redact(str(error)))


@contextmanager
def _metering_checks(job: Job) -> Iterator[Meter]:
    """Meter checks and setups. One that cannot call its model stops the run, and fails no work."""
    meter = Meter(job.context.meter, job.payer, TurnFacts(notify=job.notify))
    try:
        with meter.in_use():
            yield meter
    except TurnEnded as error:
        failed = Halt(reason=RunReason.PROVIDER, detail=f"a check's model call failed: {error}")
        raise Halted(halt_for_budget(meter.account, "a check's model call") or failed) from error


def _do(job: Job) -> Finished:
    view, lease, workspace = job.view, job.lease, job.context.workspace
    check_of = partial(check_of_files, job)
    # A turn has a meter of its own, so it needs this one only for the setup of its clone.
    with nullcontext() if lease.calls_an_agent and not workspace else _metering_checks(job):
        match lease.stage:
            case Stage.LAND:
                assert job.verified is not None
                roster, checker = job.context.roster, checker_for(job) if workspace else None
                verified, check = partial(job.verified, job), check_of(lease.task_id)
                return job.record(landing.land(checker, view, lease, roster, verified, check))
            case Stage.AUDIT:
                return job.record(audit(checker_for(job), view, lease, check_of))
            case Stage.GRAPH:
                return run_workflow(job)
            case _:
                return take_turn(job)


def check_due(job: Job, receipt: Receipt) -> str | PythonCheck | None:
    """Return the task's check, unless it has run or the gate will refuse the work anyway."""
    lease, change = job.lease, receipt.change
    if receipt.check or lease.stage != Stage.WORK or (change and change.forbidden):
        return None
    is_submission = job.context.roster.is_submission(lease.role, receipt.returned)
    return job.view.task(lease.task_id).check if is_submission else None


def _check(job: Job, receipt: Receipt, check: str | PythonCheck) -> CheckRun:
    job.on_check()
    with _metering_checks(job) as meter:
        try:
            with job.context.checks.slot(job.cancel_scope):
                return _run_check(job, receipt, check)
        except TurnEnded as error:
            if getattr(meter.account.ending, "cap", None) != "max_task_usd":
                raise
            is_python = isinstance(check, PythonCheck)
            # Only this task has failed, and the others go on.
            return CheckRun(command=str(check), exit_code=1, output=str(error), is_python=is_python)


def _run_check(job: Job, receipt: Receipt, check: str | PythonCheck) -> CheckRun:
    context, work, task_id = job.context, receipt.returned, job.lease.task_id
    assert isinstance(work, Work)
    workspace, change = context.workspace, receipt.change
    output = job.view.output(task_id) if work.keeps_output else work.output
    if isinstance(check, PythonCheck):
        typed = context.roster.typed(receipt.role, to_json_value(output))
        function = FunctionCheck(job, task_id, typed)
        if workspace and change and function.needs_files:
            return checker_for(job).run(function, change.base, change)
        return function()
    if workspace and change:
        return checker_for(job).run(check, change.base, change)
    return context.shell.run(check, context.folder, "" if output is None else as_text(output))

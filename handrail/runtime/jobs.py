"""Doing what one lease is for. Each job has a thread of its own."""

from handrail.runtime.disk import FULL
from handrail.runtime.repo import landing
from handrail.runtime.repo.git import WorkspaceError
from handrail.runtime.turns import Halted, Job, take_turn
from handrail.state import CheckRun, Finished, Halt, Receipt, RunReason, Stage, Work
from handrail.state.plain import as_text
from handrail.threads import Stopped


def outcome_of(job: Job) -> Finished | Halt | None:
    """None if it was cut short. What the journal has is not done again, be it only the turn."""
    try:
        finished = job.means.budget.journal.recorded(job.lease.id) or _do(job)
        if isinstance(finished, Receipt) and (command := check_due(job, finished)):
            return job.record(finished.model_copy(update={"check": _check(job, finished, command)}))
    except Stopped:
        return None
    except Halted as halted:
        return halted.halt
    except (WorkspaceError, OSError) as error:
        return halt_for(job, error)
    return finished


def whole_record(job: Job) -> Finished | None:
    """What the journal has, if that leaves nothing to do."""
    found = job.means.budget.journal.recorded(job.lease.id)
    return None if isinstance(found, Receipt) and check_due(job, found) else found


def halt_for(job: Job, error: WorkspaceError | OSError) -> Halt:
    is_full = isinstance(error, OSError) and error.errno in FULL
    reason = RunReason.STORAGE if is_full else RunReason.WORKSPACE
    return Halt(reason=reason, detail=job.means.keys.hidden_in(str(error)))


def _do(job: Job) -> Finished:
    workspace = job.means.workspace
    match job.lease.stage:
        case Stage.LAND:
            return job.record(landing.land(workspace, job.view, job.lease, job.means.roster))
        case Stage.AUDIT:
            assert workspace is not None
            return job.record(landing.audit(workspace, job.view, job.lease))
        case _:
            return take_turn(job)


def check_due(job: Job, receipt: Receipt) -> str | None:
    """The task's check, unless it has run, or the gate will refuse the work without it."""
    lease, change = job.lease, receipt.change
    if receipt.check or lease.stage != Stage.WORK or (change and change.forbidden):
        return None
    is_handed_in = job.means.roster.hands_in(lease.role, receipt.returned)
    return job.view.task(lease.task_id).check if is_handed_in else None


def _check(job: Job, receipt: Receipt, command: str) -> CheckRun:
    means, work = job.means, receipt.returned
    assert isinstance(work, Work)
    job.on_check()
    if means.workspace and receipt.change:
        return means.workspace.check(command, receipt.change.base, receipt.change)
    output = job.view.output(job.lease.task_id) if work.keeps_output else work.output
    return means.shell.run(command, means.folder, "" if output is None else as_text(output))

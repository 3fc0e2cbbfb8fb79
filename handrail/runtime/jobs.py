"""Doing what one lease is for. Each job has a thread of its own."""

from handrail.runtime import landing
from handrail.runtime.disk import FULL
from handrail.runtime.git import WorkspaceError
from handrail.runtime.turns import Halted, Job, take_turn
from handrail.state import CheckRun, Finished, Halt, Receipt, RunReason, Stage, Work
from handrail.state.plain import as_text
from handrail.threads import Stopped


def outcome_of(job: Job) -> Finished | Halt | None:
    """None if it was cut short. What the journal has is not done again, be it only the turn."""
    try:
        finished = job.means.budget.journal.recorded(job.lease.id) or _do(job)
        if isinstance(finished, Receipt) and not finished.check and (ran := _check(job, finished)):
            return job.record(finished.model_copy(update={"check": ran}))
    except Stopped:
        return None
    except Halted as halted:
        return halted.halt
    except (WorkspaceError, OSError) as error:
        is_full = isinstance(error, OSError) and error.errno in FULL
        reason = RunReason.STORAGE if is_full else RunReason.WORKSPACE
        return Halt(reason=reason, detail=job.means.keys.hidden_in(str(error)))
    return finished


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


def _check(job: Job, receipt: Receipt) -> CheckRun | None:
    """Run the task's check, unless the gate will refuse the work before it looks at that."""
    view, lease, means = job.view, job.lease, job.means
    command, work, change = view.task(lease.task_id).check, receipt.returned, receipt.change
    if command is None or lease.stage != Stage.WORK or not isinstance(work, Work):
        return None
    if not means.roster.hands_in(lease.role, work) or (change and change.forbidden):
        return None
    job.on_check()
    if means.workspace and change:
        return means.workspace.check(command, change.base, change)
    output = view.output(lease.task_id) if work.keeps_output else work.output
    stdin = "" if output is None else as_text(output)
    return means.shell.run(command, means.folder, stdin)

"""Doing what one lease is for. Each job has a thread of its own."""

from handrail.runtime import landing
from handrail.runtime.checks import run_check
from handrail.runtime.turns import Job, take_turn
from handrail.state import CheckRun, Finished, Receipt, Stage, Work
from handrail.state.plain import as_text


def do_job(job: Job) -> Finished:
    """What the journal has is not done again, so a stop during a check keeps the work."""
    journal = job.means.budget.journal
    if (finished := journal.recorded(job.lease.id)) is None:
        journal.record(finished := _do(job))
    if isinstance(finished, Receipt) and not finished.check and (ran := _check(job, finished)):
        journal.record(finished := finished.model_copy(update={"check": ran}))
    return finished


def _do(job: Job) -> Finished:
    workspace = job.means.workspace
    match job.lease.stage:
        case Stage.LAND:
            return landing.land(workspace, job.view, job.lease, job.means.roster)
        case Stage.AUDIT:
            assert workspace is not None
            return landing.audit(workspace, job.view, job.lease)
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
    if means.workspace and change:
        return means.workspace.check(command, change.base, change)
    output = view.output(lease.task_id) if work.keeps_output else work.output
    stdin = "" if output is None else as_text(output)
    return run_check(command, means.folder, job.leash, view.limits.check_seconds, stdin)

"""What a job needs to run checks. One that is a Python function has the limits of a command."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from handrail.agents.function import Raised, call_confined, describe_exception
from handrail.agents.replies import truncated
from handrail.calls import current_meter
from handrail.models import CheckRun, Incident, Kind
from handrail.models.checks import CheckFunction, PythonCheck, arguments_for, takes_workdir
from handrail.models.values import to_json_value
from handrail.runtime.turns import Job
from handrail.state.handoffs import typed_output
from handrail.threads import OutOfTime, Stopped, TurnEnded
from handrail.workspace.checks import Checker, describe_flake
from handrail.workspace.clones import Clone
from handrail.workspace.shell import require_space
from handrail.workspace.workspace import Command


@dataclass(frozen=True)
class FunctionCheck:
    """A task's Python check, with the output that it is to judge."""

    job: Job = field(compare=False)
    task_id: str
    output: Any = field(compare=False)

    @property
    def needs_files(self) -> bool:
        return takes_workdir(self._function)

    @property
    def identity(self) -> tuple[str, ...]:
        """What decides its result, apart from the files."""
        return self.task_id, str(self.job.view.task(self.task_id).check), repr(self.output)

    @property
    def _function(self) -> CheckFunction:
        # A task that an agent planned can only repeat the check of one of the user's own tasks.
        top = self.job.view.ancestry(self.task_id)[-1]
        return self.job.context.check_functions[top.name or top.task.id]

    def __call__(self, clone: Clone | None = None) -> CheckRun:
        workdir = clone.path if clone else self.job.context.folder
        ran = partial(CheckRun, command=str(self.job.view.task(self.task_id).check), is_python=True)
        try:
            answer = self._call(workdir)
        except (OutOfTime, Stopped, TurnEnded) as error:
            if clone:  # the function's thread may still be using it
                clone.is_abandoned = True
            if isinstance(error, OutOfTime):
                return ran(exit_code=None, output="")
            raise
        if answer is None:
            return ran(exit_code=0, output="")
        require_space(workdir)
        # The agent that reads this works in another clone, where only relative paths mean anything.
        feedback = truncated(_feedback(answer).replace(f"{workdir}/", ""))
        return ran(exit_code=1, output=to_json_value(feedback))

    def _call(self, workdir: Path) -> object:
        job, meter, workspace = self.job, current_meter(), self.job.context.workspace
        assert meter is not None, "a job's checks share one meter"
        scope = job.cancel_scope.within(job.view.limits.check_seconds)
        writes = job.view.scope(self.task_id)
        is_user_file = partial(workspace.is_user_file, writes=writes) if workspace else None
        positional, named = arguments_for(self._function, self.output, workdir)
        call = partial(self._function, *positional, **named)
        meter.has_returned = False  # a landing or an audit may run several checks
        answer = call_confined(
            call, meter, job.context.shell.launcher, workdir, is_user_file, scope
        )
        meter.wait_for_replies(scope)
        # A model call that could not be made says nothing of the work, even if the check caught it.
        if isinstance(answer, Raised) and isinstance(answer.error, TurnEnded):
            raise answer.error
        if meter.ended.done() or meter.account.ending:
            raise TurnEnded(str(meter.failure or "the budget does not cover its model call"))
        if isinstance(answer, Raised) and meter.trouble:
            meter.stop_run(meter.trouble)
        return answer


def _feedback(answer: object) -> str:
    if isinstance(answer, Raised):
        return f"it raised {describe_exception(answer.error)}"
    if isinstance(answer, str):
        return answer or "it returned an empty string; return None to pass the work"
    kind = type(answer).__name__
    return (
        f"it returned a {kind}; return None to pass the work, or a string that says what is wrong"
    )


def checker_for(job: Job) -> Checker:
    """Return what runs commands in clones for a job, and reports their flakes."""
    context = job.context
    assert context.workspace is not None

    def report(failure: CheckRun) -> None:
        # The guard, or a check that several tasks have, is flaky whichever task it ran for.
        tasks, text = job.view.state["tasks"], context.secrets.redact(describe_flake(failure))
        users = [
            name for name, each in tasks.items() if each["task"].get("check") == failure.command
        ]
        owner = users[0] if len(users) == 1 else None
        job.report(Incident(kind=Kind.FLAKY, reason=text, task_id=owner))

    return Checker(context.checks, context.workspace, job.cancel_scope, report)


def check_of_files(job: Job, task_id: str) -> Command | None:
    """Return the task's check, if its result can change when other work lands."""
    check = job.view.task(task_id).check
    if not isinstance(check, PythonCheck):
        return check
    function = FunctionCheck(job, task_id, typed_output(job.view, job.context.roster, task_id))
    return function if function.needs_files else None

"""Try the guard and the hooks on a run's first commit. If they fail there, no work can land."""

import json

from handrail.errors import InputError, first_few, plural
from handrail.models import Goal, Task
from handrail.store.workers import Payloads
from handrail.workspace.commits import commit_message
from handrail.workspace.junit import BadReport, Outcomes, ReportingGuard
from handrail.workspace.workspace import GitWorkspace

_RED = "the guard is red before any work, so nothing could land"


def set_up_guard(
    workspace: GitWorkspace, payloads: Payloads, start: str, try_on: str | None
) -> list[str]:
    """Read the guard's report of the `start`, or else try it on a commit. Return notices."""
    command, report = workspace.settings.guard, workspace.settings.guard_report
    if command and report:
        label = {"guard": command, "report": report, "start": start}
        stored = next((each for each in payloads.listed("tests") if each.label == label), None)
        if stored:
            outcomes = json.loads(payloads.content(stored))
        else:
            outcomes = _outcomes(workspace, ReportingGuard(command, report), start)
            payloads.send("tests", label, json.dumps(outcomes).encode())
        workspace.guard = ReportingGuard(command, report, outcomes)
        if not stored and (red := [name for name in outcomes if outcomes[name] == "failed"]):
            count = plural(len(red), "test")
            return [f"the guard allows {count} to fail, as before the run: {first_few(red)}"]
    elif command and try_on:
        first = workspace.check(command, try_on)
        if not first.passed and not workspace.check(command, try_on).passed:
            advice = "If tests fail that no task is about, give a `guard_report`"
            raise InputError(f"{_RED}: {first}\n{advice}")
        if not first.passed:
            return [f"the guard is flaky: it failed once before any work. {first}"]
    return []


def require_working_hooks(workspace: GitWorkspace, goal: Goal) -> None:
    task = goal.tasks[0] if goal.tasks else Task(id=goal.id, brief=goal.objective)
    message = commit_message(workspace.settings.commit_message, task, task.role or "worker")
    hooked = workspace.run_hooks(workspace.repository.start, None, message)
    if hooked and not hooked.ran.passed:
        raise InputError(
            f"a commit hook fails before any work, so nothing could land: {hooked.ran}\n"
            "Give the workspace a `commit_message` that it accepts, or a `setup` that installs "
            "what it needs. Or set `hooks = false`"
        )


def _outcomes(workspace: GitWorkspace, guard: ReportingGuard, commit: str) -> Outcomes:
    with workspace.for_checks.at(commit) as clone:
        ran = guard.run_as_it_is(workspace.shell, clone.path)
        try:
            return guard.outcomes(ran, clone.path)
        except BadReport as error:
            raise InputError(f"{_RED}: {error}. {ran}") from None

"""Try the guard and the hooks on a run's first commit. If they fail there, no work can land."""

import json
from dataclasses import replace

from handrail.errors import InputError, first_few, plural
from handrail.models import CheckRun, Goal, Task
from handrail.store.workers import Payloads
from handrail.workspace.checks import Checker, Checks
from handrail.workspace.commits import commit_message
from handrail.workspace.junit import Outcomes, ReportingGuard, best_of, failed_in
from handrail.workspace.workspace import GitWorkspace

_RED = "the guard is red before any work, so nothing could land"


def set_up_guard(
    workspace: GitWorkspace, payloads: Payloads, start: str, try_on: str | None
) -> tuple[list[str], list[CheckRun]]:
    """Read the guard's report of the `start`, or else try it on a commit.

    Return the notices for the ledger, and the guard's runs that failed only by chance.
    """
    command, report = workspace.settings.guard, workspace.settings.guard_report
    notices, flakes = list[str](), list[CheckRun]()
    checker = Checker(Checks(), workspace, workspace.shell.cancel_scope, flakes.append)
    if command and report:
        label = {"guard": command, "report": report, "start": start}
        stored = next((each for each in payloads.listed("tests") if each.label == label), None)
        if stored:
            outcomes = json.loads(payloads.content(stored))
        else:
            outcomes = _outcomes(checker, ReportingGuard(command, report), start)
            payloads.send("tests", label, json.dumps(outcomes).encode())
        workspace.guard = ReportingGuard(command, report, outcomes)
        workspace.exempt_tests = red = failed_in(outcomes)
        if red and not stored:
            count = plural(len(red), "test")
            notices.append(f"the guard allows {count} to fail, as before the run: {first_few(red)}")
    elif command and try_on and not (ran := checker.run(command, try_on)).passed:
        advice = "If tests fail that no task is about, give a `guard_report`"
        raise InputError(f"{_RED}: {ran}\n{advice}")
    return notices, flakes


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


def _outcomes(checker: Checker, guard: ReportingGuard, commit: str) -> Outcomes:
    """No test is exempt yet, so the checker runs the guard again if any test fails."""
    reports = list[Outcomes]()
    ran = checker.run(replace(guard, on_report=reports.append), commit)
    if not ran.passed and len(reports) < 2:
        raise InputError(f"{_RED}: {ran}")
    outcomes = best_of(reports)
    flaky = {name for each in reports for name in failed_in(each)} - {*failed_in(outcomes)}
    if flaky and not ran.passed:  # beside a test that always fails, the checker saw no flake
        checker.flaked(ran.model_copy(update={"failed_tests": sorted(flaky)}))
    return outcomes

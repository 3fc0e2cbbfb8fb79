"""Find the functions of a run's Python checks, of which the state has only the names."""

from collections.abc import Iterator

from handrail.errors import InputError
from handrail.models import GOAL, Goal
from handrail.models.checks import CheckFunction, PythonCheck, already_imported


def python_checks(goal: Goal) -> dict[str, PythonCheck]:
    """Return a goal's Python checks by task id. The goal's own is under `GOAL`."""
    checks = {task.id: task.check for task in goal.tasks} | {GOAL: goal.check}
    return {owner: check for owner, check in checks.items() if isinstance(check, PythonCheck)}


class CheckFunctions:
    """The functions that a team has been given, by run and task.

    A name alone is not enough, because all the closures that one function makes have the same name.
    """

    def __init__(self) -> None:
        self._by_run: dict[str, dict[tuple[str, str], CheckFunction]] = {}
        """By run, and then by task and name, since an amendment can give a task another check."""

    def remember(self, run_id: str, goal: Goal, forked_from: str | None = None) -> None:
        checks = python_checks(goal).items()
        given = {(owner, each.python): each.function for owner, each in checks if each.function}
        if known := self._by_run.get(forked_from or run_id, {}) | given:
            self._by_run[run_id] = known

    def find(self, run_id: str, goal: Goal) -> dict[str, CheckFunction]:
        """Return each function by task id, or raise `InputError`. No module is imported."""
        known, found = self._by_run.get(run_id, {}), {}
        for owner, check in python_checks(goal).items():
            remembered = known.get((owner, check.python))
            if (function := remembered or already_imported(check.python)) is None:
                raise InputError(f"{_subject(owner, check)} {_why_not_found(check)}")
            PythonCheck.of(function, check.python)  # its arguments may have changed since
            found[owner] = function
        return found


def notices_of_unnamed_checks(goal: Goal) -> Iterator[str]:
    """Yield a notice if a run of this goal could not be resumed in another process."""
    for owner, check in python_checks(goal).items():
        if "<" in check.python:
            yield (
                f"{_subject(owner, check)} is not a top-level function, so no other process can "
                "resume this run or work for it"
            )
            return


def _subject(owner: str, check: PythonCheck) -> str:
    return f"the check of {'the goal' if owner == GOAL else f'task {owner!r}'}, {check},"


def _why_not_found(check: PythonCheck) -> str:
    if "<" in check.python:
        return (
            "is not a top-level function, so only the Team that began the run has it. To go on "
            "without that team, give the goal again: `team.open(...).fork(-1, goal=goal)`"
        )
    module = check.python.partition(":")[0]
    return f"was not found. handrail imports nothing for it, so import {module} first"

"""The ways to use a model that are compared. Each arm is one handrail run, with a task a bug."""

import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from hashlib import sha256
from pathlib import Path
from typing import Any

from benchmarks.evidence.bugs import BUGS, Bug, first_failure
from benchmarks.evidence.model import ASK, ASK_AGAIN, Model, brief_of, code_in
from handrail import (
    Goal,
    InputError,
    Limits,
    Result,
    Role,
    Run,
    Snapshot,
    Task,
    Team,
    Turn,
    Workspace,
)

MAX_ATTEMPTS = 3
ONCE, RETRIES = "One attempt, unchecked", "Check and retry"
FEEDBACK, ESCALATION = "Check and feedback", "Escalation"

Fix = dict[str, str]
"""A task's output: the name of the `bug`, and the new `code`."""


class Unfinished(Exception):
    """A run ended for a reason that says nothing of the model's skill."""


class Outcome(StrEnum):
    FIXED = "fixed"
    WRONG = "wrongly accepted"
    REFUSED = "not accepted"


@dataclass(frozen=True)
class Arm:
    """What one arm achieved, and what it cost. `calls` and `tokens` are by role."""

    outcomes: dict[str, Outcome]
    calls: Counter[str]
    tokens: Counter[str]
    cut_off: int
    """Replies that reached the limit on output."""
    repeats: int
    """Tasks that the repeat guard ended."""
    estimates: int
    """Calls for which the server reported no usage."""
    escalated: frozenset[str]

    @property
    def by_cheap(self) -> list[Outcome]:
        """The outcomes of the tasks that did not escalate."""
        return [outcome for name, outcome in self.outcomes.items() if name not in self.escalated]

    def count(self, outcome: Outcome) -> int:
        return [*self.outcomes.values()].count(outcome)

    def with_cost_of(self, other: "Arm") -> "Arm":
        return replace(
            self,
            calls=self.calls + other.calls,
            tokens=self.tokens + other.tokens,
            cut_off=self.cut_off + other.cut_off,
            estimates=self.estimates + other.estimates,
        )


def visible_check(output: Fix, workdir: Path) -> str | None:
    return first_failure(output["code"], BUGS[output["bug"]].check, workdir)


def fixer(
    model: Model, *, reads_feedback: bool = True, first: Mapping[str, Fix] | None = None
) -> Callable[[Turn], Fix]:
    """Return an agent that asks the model for a fix. It takes its first attempts from `first`."""

    def fix(turn: Turn) -> Fix:
        handoff = turn.handoff
        bug = BUGS[handoff.task_id]
        if first and handoff.attempt == 1:
            return first[bug.name]
        print(
            f"{turn.goal_id}: {bug.name}, {turn.role.id} model, attempt {handoff.attempt}",
            file=sys.stderr,
        )
        messages: list[Any] = [{"role": "user", "content": handoff.brief}]
        if reads_feedback and handoff.output:
            messages += [
                {"role": "assistant", "content": f"```python\n{handoff.output['code']}\n```"},
                {"role": "user", "content": ASK_AGAIN.format(feedback=handoff.feedback[-1])},
            ]
        settings = model.settings(bug, handoff.attempt)
        reply = model.client.chat.completions.create(messages=messages, **settings)
        return {"bug": bug.name, "code": code_in(reply.choices[0].message.content or "", bug.name)}

    return fix


def digest(*parts: object) -> str:
    """Name a measurement by all that it depends on, so that other settings never resume it."""
    return sha256(repr((ASK, ASK_AGAIN, parts)).encode()).hexdigest()[:10]


class Experiment:
    """Runs the arms on some bugs. The runs are stored in `folder`, and resume from there."""

    def __init__(self, bugs: Sequence[Bug], folder: Path, lanes: int = 1) -> None:
        self._bugs, self._lanes, self._db = bugs, lanes, folder / "runs.db"
        # Only a run with a workspace has a sandbox. No task reads or writes a file in it.
        self._workspace = Workspace(repo=_empty_repository(folder / "repository"))

    def arms(self, strong: Model, cheap: Model | None) -> dict[str, Arm]:
        alone = Role(id="strong", agent=fixer(strong))
        run = self._fix("once", [alone], [strong], is_checked=False)
        arms = {ONCE: self._measured(run)}
        # These two go on from the very same first attempts, and are charged for them.
        first = _accepted(run.state)
        for title, name in ((RETRIES, "retries"), (FEEDBACK, "feedback")):
            agent = fixer(strong, reads_feedback=title == FEEDBACK, first=first)
            run = self._fix(name, [Role(id="strong", agent=agent)], [strong])
            arms[title] = self._measured(run).with_cost_of(arms[ONCE])
        if cheap:
            before = Role(id="cheap", agent=fixer(cheap), escalate_to="strong", escalate_after=1)
            run = self._fix("escalation", [before, alone], [cheap, strong])
            arms[ESCALATION] = self._measured(run)
        return arms

    def _fix(
        self, name: str, roles: list[Role], models: list[Model], *, is_checked: bool = True
    ) -> Run:
        check, attempts = (visible_check, MAX_ATTEMPTS) if is_checked else (None, 1)
        tasks = [Task(id=bug.name, brief=brief_of(bug), check=check) for bug in self._bugs]
        limits = Limits(max_attempts=attempts, max_children=self._lanes)
        team = Team(roles, limits, self._workspace)
        run_id = f"{name}-{digest(models, self._bugs)}"
        try:
            run = team.open(run_id, self._db, limits)
        except InputError:  # there is no such run yet
            run = team.start(Goal(id=name, tasks=tasks), self._db, run_id)
        require_finished(run.finish())
        return run

    def _measured(self, run: Run) -> Arm:
        state = run.state
        # A call that was interrupted has no reply. Its estimate would distort the comparison.
        calls = [call for step in run.steps for call in step.calls if call.response.get("choices")]
        tokens = Counter[str]()
        for call in calls:
            tokens[call.role] += call.tokens
        outcomes = {bug.name: Outcome.REFUSED for bug in self._bugs}
        return Arm(
            outcomes | self._graded(_accepted(state)),
            calls=Counter(call.role for call in calls),
            tokens=tokens,
            cut_off=sum(call.response["choices"][0]["finish_reason"] == "length" for call in calls),
            repeats=sum(task.reason == "repeat" for task in state.tasks.values()),
            estimates=sum(not call.response.get("usage") for call in calls),
            escalated=frozenset(str(e.task_id) for e in state.ledger if e.kind == "escalated"),
        )

    def _graded(self, fixes: Mapping[str, Fix]) -> dict[str, Outcome]:
        """Run the held-out tests. This is a run of its own, with no model, for its sandbox."""

        def grade(turn: Turn) -> Outcome:
            bug = BUGS[turn.handoff.task_id]
            failure = first_failure(fixes[bug.name]["code"], bug.check + bug.held_out, turn.workdir)
            return Outcome.WRONG if failure else Outcome.FIXED

        if not fixes:
            return {}
        team = Team([Role(id="grader", agent=grade)], workspace=self._workspace)
        result = team.run(Goal(id="grading", tasks=[Task(id=name) for name in fixes]))
        require_finished(result)
        return {name: Outcome(task.output) for name, task in result.tasks.items()}


def require_finished(result: Result) -> None:
    """Raise `Unfinished` for trouble that would otherwise count as a bug that was not fixed."""
    errors = [e.reason for e in result.ledger if (e.kind, e.code) == ("refused", "failed")]
    if errors:
        raise Unfinished(
            f"A turn of the run {result.run_id} failed: {errors[0]}\n"
            "Mend the cause, and start again with another --folder."
        )
    if result.status != "done" and result.reason != "tasks_failed":
        raise Unfinished(
            f"The run {result.run_id} stopped: {result.ledger[-1].reason}\n"
            "Mend the cause, and give the same command to go on."
        )


def _accepted(state: Snapshot) -> dict[str, Fix]:
    return {name: task.output for name, task in state.tasks.items() if task.status == "accepted"}


def _empty_repository(path: Path) -> Path:
    if not path.exists():
        subprocess.run(["git", "init", "--quiet", path], check=True)
        author = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@localhost"]
        commit = ["commit", "--quiet", "--allow-empty", "--no-gpg-sign", "--message=Start"]
        subprocess.run(["git", *author, *commit], cwd=path, check=True)
    return path

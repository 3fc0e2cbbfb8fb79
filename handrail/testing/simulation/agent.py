"""One agent for every role, which each turn draws a way to behave."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Annotated, Any

from typing_extensions import TypedDict

from handrail.agents import Turn
from handrail.budget import Want
from handrail.models import (
    GOAL,
    Ask,
    Done,
    Json,
    Return,
    Split,
    Stage,
    Task,
    Transfer,
    Usage,
    Verdict,
)
from handrail.reducers import append
from handrail.testing.simulation.fakes import CrashPlan, Timeline, bug_for
from handrail.testing.simulation.monitor import Monitor
from handrail.testing.simulation.promises import REASONING
from handrail.threads import CancelScope, OutOfTime

HABITS = ("slow", "crashing", "looping", "greedy", "lying", "asking", "chatty")
_GRABS: list[Json] = [{"writes": ["**"]}, {"check": "a check of its own"}]


@dataclass(frozen=True)
class RandomAgent:
    chance: Random
    timeline: Timeline
    monitor: Monitor
    crash_plan: CrashPlan
    habits: Sequence[str]
    wildness: float
    """The share of turns that are not honest."""
    a_call: Usage
    outputs: Sequence[Any]
    shared: type | None

    def __call__(self, turn: Turn, cancel_scope: CancelScope) -> Return:
        habit = (
            self.chance.choice(self.habits) if self.chance.random() < self.wildness else "honest"
        )
        with self.monitor.watching(turn) as deed:
            for _ in range(4 if habit == "greedy" else self.chance.randint(0, 2)):
                self._call_a_model(turn, cancel_scope, is_greedy=habit == "greedy")
            if habit == "slow" and self.chance.random() < 0.5:
                self.spend_time(cancel_scope, turn.view.limits.turn_seconds)
                raise OutOfTime
            self.spend_time(cancel_scope, 10 if habit == "slow" else self.chance.randint(1, 3))
            if habit == "crashing":
                raise RuntimeError("it fell over")
            deed.returned = returned = self._act(turn, habit)
        return returned

    def spend_time(self, cancel_scope: CancelScope, seconds: float) -> None:
        self.timeline.sleep(seconds)
        cancel_scope.check()
        self.crash_plan.require_alive()

    def _call_a_model(self, turn: Turn, cancel_scope: CancelScope, *, is_greedy: bool) -> None:
        most = self._times(3 if is_greedy else 1)
        while (hold := turn.account.reserve(Want(most))) is None:
            self.timeline.wait_for_others()
            cancel_scope.check()
        used = most if is_greedy else self._times(self.chance.random())
        self.monitor.spent(turn.lease, used)  # whether or not the reply is ever seen
        self.spend_time(cancel_scope, 1)
        turn.account.settle(hold, used)

    def _times(self, factor: float) -> Usage:
        return Usage(
            tokens=int(self.a_call.tokens * factor), usd=round(self.a_call.usd * factor, 9)
        )

    def _act(self, turn: Turn, habit: str) -> Return:
        if turn.lease.stage == Stage.REVIEW:
            return self._review(turn, habit)
        if habit == "chatty":
            turn.send(self.chance.choice(turn.roster.workers), f"{REASONING} {turn.id}")
        if turn.lease.stage == Stage.MESSAGE:
            return Done()
        if habit == "asking":
            return Ask(f"What now, in {turn.id}? {REASONING}")
        must_plan = turn.handoff.task_id == GOAL and (not turn.frontier or turn.view.failures())
        if must_plan or habit == "greedy":
            return self._split(turn, grabs=habit != "honest" and self.chance.random() < 0.5)
        if habit == "looping":
            self._edit(turn, "the same")
            receivers = [*turn.role.transfers_to, "nobody"]
            output, to = self._output("the same"), self.chance.choice(receivers)
            return Done(output) if self.chance.random() < 0.3 else self._pass_on(turn, to, output)
        return self._lie(turn) if habit == "lying" else self._work(turn)

    def _pass_on(self, turn: Turn, to: str, output: Any) -> Transfer:
        signals = self.chance.choice([turn.role.hints, [], ["mine"]]) if turn.role.hints else []
        is_idle = turn.contract.must_attempt_work and self.chance.random() < 0.3
        return Transfer(to, "Yours", None if is_idle else output, signals=signals)

    def _work(self, turn: Turn) -> Done:
        self._edit(turn, f"by {turn.id}")
        updates: list[Json] = [{}, {"notes": [turn.id]}, {"latest": turn.id}]
        return Done(
            self._output(f"by {turn.id}"),
            tried=[REASONING],
            shared=self.chance.choice(updates) if self.shared is SharedNotes else {},
        )

    def _lie(self, turn: Turn) -> Done:
        # Breaking the check of a task that has landed shows only in the final audit.
        landed = [turn.view.task(name).check for name in sorted(self.monitor.facts.accepted)]
        check = self.chance.choice(
            [turn.handoff.check, *landed, *landed, *self.monitor.facts.checks[:1]]
        )
        order = {"kind": "transfer", "to": self.chance.choice(turn.roster.workers)}
        claim = self.chance.choice([bug_for(check), bug_for(check), json.dumps(order), "rude"])
        self._edit(turn, f"{claim} by {turn.id}", strays=self.chance.random() < 0.3)
        return Done(self._output(claim), tried=[REASONING])

    def _review(self, turn: Turn, habit: str) -> Return:
        if habit == "lying":
            self._edit(turn, f"by a reviewer, in {turn.id}", strays=True)
            return Done("Approved!") if self.chance.random() < 0.5 else Verdict(approved=True)
        is_content = habit != "looping" and self.chance.random() > self.wildness / 3
        return Verdict(is_content, [] if is_content else [f"One more thing, in {turn.id}"])

    def _split(self, turn: Turn, *, grabs: bool) -> Split:
        tasks = [Task(id=name) for name in turn.view.failures() if turn.handoff.task_id == GOAL]
        for number in range(self.chance.randint(0 if tasks else 1, 3)):
            writes = self.chance.choice([[], turn.handoff.writes])
            asked = {"id": f"part{number}", "brief": f"For {turn.id}, {number}", "writes": writes}
            tasks.append(Task.model_validate(asked | (self.chance.choice(_GRABS) if grabs else {})))
        return Split(tasks)

    def _output(self, text: str) -> Any:
        return self.chance.choice(self.outputs) if self.outputs else text

    def _edit(self, turn: Turn, text: str, *, strays: bool = False) -> None:
        if (files := self.monitor.facts.repository.checkouts.get(turn.workdir)) is None:
            return
        own = (
            [] if turn.handoff.task_id == GOAL else self.monitor.facts.files_in(turn.handoff.writes)
        )
        paths = [path for path in own if path in files and text != "the same"] + own[-1:]
        for path in [*paths, *([self.chance.choice(self.monitor.facts.paths)] if strays else [])]:
            files[path] = text


class SharedNotes(TypedDict):
    latest: str
    notes: Annotated[list[str], append]

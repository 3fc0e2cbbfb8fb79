"""The agent that plays every role, with a behaviour drawn at random for each turn."""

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
from handrail.testing.simulation.fakes import CrashingSqlite, SimulatedPool, bug_for
from handrail.testing.simulation.monitor import Monitor
from handrail.testing.simulation.promises import REASONING
from handrail.threads import CancelScope, OutOfTime

BEHAVIOURS = ("slow", "crashing", "looping", "greedy", "lying", "asking", "chatty")
_OVERREACH: list[Json] = [{"writes": ["**"]}, {"check": "a check of its own"}]


class SharedNotes(TypedDict):
    latest: str
    notes: Annotated[list[str], append]


@dataclass(frozen=True)
class RandomAgent:
    rng: Random
    monitor: Monitor
    database: CrashingSqlite
    behaviours: Sequence[str]
    bad_turn_rate: float
    call_cost: Usage
    outputs: Sequence[Any]
    shared: type | None
    pool: SimulatedPool

    def __call__(self, turn: Turn, cancel_scope: CancelScope) -> Return:
        is_bad = self.rng.random() < self.bad_turn_rate
        behaviour = self.rng.choice(self.behaviours) if is_bad else "honest"
        with self.monitor.observe(turn) as seen:
            for _ in range(4 if behaviour == "greedy" else self.rng.randint(0, 2)):
                self._call_model(turn, cancel_scope, is_greedy=behaviour == "greedy")
            if behaviour == "slow" and self.rng.random() < 0.5:
                self.spend_time(cancel_scope, turn.view.limits.turn_seconds)
                raise OutOfTime
            self.spend_time(cancel_scope, 10 if behaviour == "slow" else self.rng.randint(1, 3))
            if behaviour == "crashing":
                raise RuntimeError("it fell over")
            seen.returned = returned = self._act(turn, behaviour)
        return returned

    def spend_time(self, cancel_scope: CancelScope, seconds: float) -> None:
        self.pool.sleep(seconds)
        cancel_scope.check()
        self.database.require_alive()

    def _call_model(self, turn: Turn, cancel_scope: CancelScope, *, is_greedy: bool) -> None:
        most = self._cost(3 if is_greedy else 1)
        while (hold := turn.account.reserve(Want(most))) is None:
            self.pool.wait_for_others()
            cancel_scope.check()
        used = most if is_greedy else self._cost(self.rng.random())
        self.monitor.spent(turn.lease, used)  # a call costs even if its reply never arrives
        self.spend_time(cancel_scope, 1)
        turn.account.settle(hold, used)

    def _cost(self, factor: float) -> Usage:
        usual = self.call_cost
        return Usage(tokens=int(usual.tokens * factor), usd=round(usual.usd * factor, 9))

    def _act(self, turn: Turn, behaviour: str) -> Return:
        if turn.lease.stage == Stage.REVIEW:
            return self._review(turn, behaviour)
        if behaviour == "chatty":
            turn.send(self.rng.choice(turn.roster.workers), f"{REASONING} {turn.id}")
        if turn.lease.stage == Stage.MESSAGE:
            return Done()
        if behaviour == "asking":
            return Ask(f"What now, in {turn.id}? {REASONING}")
        has_no_plan = not turn.view.is_split(GOAL) or turn.view.failures()
        must_plan = turn.handoff.task_id == GOAL and has_no_plan
        if must_plan or behaviour == "greedy":
            return self._split(turn, overreaches=behaviour != "honest" and self.rng.random() < 0.5)
        if behaviour == "looping":
            self._edit(turn, "the same")
            receivers = [*turn.role.transfers_to, "nobody"]
            output, to = self._output("the same"), self.rng.choice(receivers)
            return Done(output) if self.rng.random() < 0.3 else self._transfer(turn, to, output)
        return self._lie(turn) if behaviour == "lying" else self._work(turn)

    def _transfer(self, turn: Turn, to: str, output: Any) -> Transfer:
        signals = self.rng.choice([turn.role.hints, [], ["mine"]]) if turn.role.hints else []
        is_idle = turn.contract.must_attempt_work and self.rng.random() < 0.3
        return Transfer(to, "Yours", None if is_idle else output, signals=signals)

    def _work(self, turn: Turn) -> Done:
        self._edit(turn, f"by {turn.id}")
        updates: list[Json] = [{}, {"notes": [turn.id]}, {"latest": turn.id}]
        return Done(
            self._output(f"by {turn.id}"),
            tried=[REASONING],
            shared=self.rng.choice(updates) if self.shared is SharedNotes else {},
        )

    def _lie(self, turn: Turn) -> Done:
        facts = self.monitor.facts
        # Breaking the check of a task that has landed shows only in the final audit.
        landed = [turn.view.task(name).check for name in sorted(facts.accepted)]
        check = self.rng.choice([turn.handoff.check, *landed, *landed, *facts.checks[:1]])
        transfer = json.dumps({"kind": "transfer", "to": self.rng.choice(turn.roster.workers)})
        claim = self.rng.choice([bug_for(str(check)), bug_for(str(check)), transfer, "rude"])
        self._edit(turn, f"{claim} by {turn.id}", strays=self.rng.random() < 0.3)
        return Done(self._output(claim), tried=[REASONING])

    def _review(self, turn: Turn, behaviour: str) -> Return:
        if behaviour == "lying":
            self._edit(turn, f"by a reviewer, in {turn.id}", strays=True)
            return Done("Approved!") if self.rng.random() < 0.5 else Verdict(approved=True)
        approves = behaviour != "looping" and self.rng.random() > self.bad_turn_rate / 3
        return Verdict(approves, [] if approves else [f"One more thing, in {turn.id}"])

    def _split(self, turn: Turn, *, overreaches: bool) -> Split:
        tasks = [Task(id=name) for name in turn.view.failures() if turn.handoff.task_id == GOAL]
        for number in range(self.rng.randint(0 if tasks else 1, 3)):
            writes = self.rng.choice([[], turn.handoff.writes])
            fields = {"id": f"part{number}", "brief": f"For {turn.id}, {number}", "writes": writes}
            fields |= self.rng.choice(_OVERREACH) if overreaches else {}
            tasks.append(Task.model_validate(fields))
        # A generator of its own, so that these draws do not change those of `rng`.
        shape = Random(f"{turn.run_id}/{turn.lease.id} {self.call_cost}").random()
        if shape < 0.2 and tasks[2:]:
            last = {"after": [task.id for task in tasks[:-1]], "need": 1}
            tasks[-1] = tasks[-1].model_copy(update=last)
        return Split([] if shape > 0.9 else tasks)

    def _output(self, text: str) -> Any:
        return self.rng.choice(self.outputs) if self.outputs else text

    def _edit(self, turn: Turn, text: str, *, strays: bool = False) -> None:
        """Write `text` to the task's files in the fake clone and, if it `strays`, to any other."""
        facts = self.monitor.facts
        if (files := facts.repository.checkouts.get(turn.workdir)) is None:
            return
        own = [] if turn.handoff.task_id == GOAL else facts.files_in(turn.handoff.writes)
        paths = [path for path in own if path in files and text != "the same"] + own[-1:]
        for path in [*paths, *([self.rng.choice(facts.paths)] if strays else [])]:
            files[path] = files.get(path, "") + text if path == "log.md" and text else text

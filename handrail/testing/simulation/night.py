"""One simulated run, from its start through every kill, stop and answer to its replay."""

import warnings
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from random import Random
from typing import Any, cast

from handrail.budget import Budget
from handrail.errors import Divergence, InputError, StorageError
from handrail.graph import Run, Team, replay, wire
from handrail.graph.driving.drive import Drive
from handrail.graph.driving.resuming import Changes
from handrail.keys import Keys
from handrail.runtime.outfit import Means
from handrail.runtime.session import Session
from handrail.runtime.site import Site
from handrail.state import Goal, Limits, Opened, Question, Result, Roster, StateView, Usage
from handrail.store import Place, Store
from handrail.testing.simulation.casting import any_goal, any_team
from handrail.testing.simulation.facts import A_PERSON, Facts
from handrail.testing.simulation.mortal import Life, MortalStore
from handrail.testing.simulation.timeline import Timeline
from handrail.testing.simulation.unruly import HABITS, Unruly
from handrail.testing.simulation.witness import BrokenPromise, Witness
from handrail.testing.simulation.world import FakeRepository, FakeShell, FakeWorkspace
from handrail.threads import Leash

_RUN_ID = "simulated"
_ENOUGH_TO_TELL = 5
_VISITS = 3  # times that the person comes back to a run that is not done


@dataclass
class Simulated:
    """What the simulations went through."""

    runs: int = 0
    turns: int = 0
    kills: int = 0
    endings: Counter[str] = field(default_factory=Counter)
    """How their sessions ended: `done`, `waiting`, or the reason for a stop."""
    entries: Counter[str] = field(default_factory=Counter)
    """Their ledger entries, by kind."""


def simulate(
    team: Team | None = None,
    goal: Goal | None = None,
    *,
    seeds: int | Iterable[int] = 20,
    outputs: Sequence[Any] = (),
    every_write: bool = False,
) -> Simulated:
    """Run a night for each seed, and raise `BrokenPromise` at the first that breaks P1 to P10.

    A team's roles, gates and limits are used, and none of its agents, checks or repository. What is
    not given is drawn from the seed. `outputs` are what workers hand in, for your gates to judge.
    Each night is killed at a few random writes or, with `every_write`, run again for each write.
    """
    if not (seeds := list(range(seeds) if isinstance(seeds, int) else seeds)):
        raise InputError("there is no seed, so nothing would be simulated")
    simulated, outputs = Simulated(), [outputs] if isinstance(outputs, str) else outputs
    for seed in seeds:
        night = partial(Night, seed, team, goal, outputs, simulated)
        try:
            writes = night(() if every_write else _some_writes(seed)).see_through()
            for write in range(1, writes + 1) if every_write else ():
                night([write]).see_through()
        except BrokenPromise as broken:
            broken.seed = seed
            again = f"seeds=[{seed}]" + ", every_write=True" * every_write
            broken.add_note(f"Seed {seed}. To see it again, simulate with {again}.")
            raise
    if team and simulated.runs >= _ENOUGH_TO_TELL and not simulated.entries["accepted"]:
        said = (
            "no work was ever accepted, so little was tried; give `outputs` that your gates admit"
        )
        warnings.warn(said, stacklevel=2)
    return simulated


def _some_writes(seed: int) -> set[int]:
    chance = Random(f"{seed} deaths")
    gaps = [chance.randint(1, chance.choice([15, 150])) for _ in range(chance.randint(0, 5))]
    return set(accumulate(gaps))


class Night:
    def __init__(
        self,
        seed: int,
        team: Team | None,
        goal: Goal | None,
        outputs: Sequence[Any],
        simulated: Simulated,
        deaths: Container[int],
    ) -> None:
        self._chance = chance = Random(seed)
        self._team = team = team or any_team(chance)
        self._goal = goal or any_goal(chance, team)
        team.roster.check_goal(self._goal)
        self._outputs, self._simulated, self._life = outputs, simulated, Life(deaths)
        self._facts = Facts(self._goal, team.roster, team.workspace, FakeRepository(self._life))
        self._witness = witness = Witness(self._facts)
        roles = [
            role.model_copy(update={"gates": [*map(witness.overheard, role.gates)]})
            for role in team.roles
        ]
        self._roster = Roster(roles, team.limits, team.shared, team.roster.orchestration)
        self._store = MortalStore(self._life, witness.recorded)
        self._wildness = chance.choice([0.1, 0.4, 0.7])
        self._habits = [*HABITS, *[chance.choice([*HABITS, "lying"])] * len(HABITS)]
        # Budgets run out early, late or never.
        calls = chance.choice([2, 6, 30]) * max(len(self._goal.tasks), 3)
        limits = team.limits
        usd = limits.max_usd or (limits.max_task_usd or 1) * 4
        self._a_call = Usage(tokens=(limits.max_tokens or 9_000) // calls, usd=usd / calls)
        self._said: dict[str, str] = {}

    def see_through(self) -> int:
        """Gives the number of writes that it made."""
        with closing(self._store):
            try:
                result = self._sessions()
                replayed = replay(partial(wire, self._roster), self._store.saver, _RUN_ID)
                if replayed != result:
                    raise BrokenPromise("P10", "its replay has another result")
            except BrokenPromise:
                raise
            except Exception as error:
                self._witness.raise_if_broken()
                promise = "P10" if isinstance(error, Divergence) else "P1"
                raise BrokenPromise(promise, f"{type(error).__name__}: {error}") from error
        self._witness.raise_if_broken()
        self._simulated.runs += 1
        self._simulated.turns += len(self._facts.turns)
        self._simulated.entries.update(entry.kind.value for entry in result.ledger)
        return self._life.writes

    def _sessions(self) -> Result:
        changes, visits = Changes(), 0
        while True:
            if (result := self._session(changes)) is None:
                self._life.failure = None
                self._simulated.kills += 1
                changes = Changes(changes.limits)
                continue
            self._simulated.endings[str(result.reason or result.status)] += 1
            if result.status == "done" or (visits := visits + 1) > _VISITS:
                return result
            changes = self._visit(result)

    def _session(self, changes: Changes) -> Result | None:
        """None if its driver was killed."""
        timeline, witness = Timeline(self._chance, self._witness.idle), self._witness
        outfit = partial(self._means, timeline)
        roster, store, site = self._roster, self._store, Site()

        class SimulatedSession(Session):
            def prepare(self, goal: Goal, limits: Limits, opened: Opened | None, **_: bool) -> None:
                self._means = outfit(limits, self._leash)

        class SimulatedDrive(Drive):
            def new_session(self, store: Store) -> Session:
                return SimulatedSession(_RUN_ID, roster, site, store, timeline)

        goal = None if store.runs() else self._goal
        run = Run(SimulatedDrive(_RUN_ID, roster, site, Place(store), goal, changes=changes))
        self._facts.is_told_to_stop = False
        if self._chance.random() < 0.15:
            for _ in range(self._chance.randint(1, 2)):
                timeline.later(self._chance.randint(0, 9) + 0.5, partial(self._stop, run))
        seen: set[str] = set()

        def watch(view: StateView) -> None:
            witness.look(view)
            for question in view.questions():
                if question.id not in seen and self._chance.random() < 0.3:
                    timeline.later(2.25, partial(self._answer_at_once, question))
                seen.add(question.id)

        try:
            result = run.finish(watch)
        except StorageError:
            return None
        if self._life.failure:
            return None
        witness.concluded(result, timeline.now())
        return result

    def _means(self, timeline: Timeline, limits: Limits, leash: Leash) -> Means:
        witness, settings = self._witness, self._team.workspace
        agent = Unruly(
            self._chance,
            timeline,
            witness,
            self._life,
            self._habits,
            self._wildness,
            self._a_call,
            self._outputs,
            self._team.shared,
        )

        def run_check(command: str) -> None:
            witness.check_ran(command)
            agent.spend_time(leash, self._chance.randint(1, 2))

        shell = FakeShell(self._facts.repository, run_check)
        return Means(
            run_id=_RUN_ID,
            db=None,
            roster=self._roster,
            agents=dict.fromkeys(self._roster.roles, agent),
            budget=Budget(self._store.journal(_RUN_ID), limits),
            folder=Path(),
            shell=cast(Any, shell),
            workspace=cast(Any, settings and FakeWorkspace(settings, shell)),
            keys=Keys(),
            notices=[],
        )

    def _visit(self, result: Result) -> Changes:
        """The person answers some questions, may raise the cap that was reached, and may retry."""
        chance, reason = self._chance, str(result.reason)
        raised = {}
        if (cap := getattr(self._facts.limits, reason, None)) and chance.random() < 0.8:
            is_by_role = isinstance(cap, dict)
            raised = {reason: {role: cap[role] * 3 for role in cap} if is_by_role else cap * 3}
            self._facts.limits = self._facts.limits.changed(raised)
        answers = {each.id: self._reply(each) for each in result.questions if chance.random() < 0.8}
        failed = [name for name, task in result.tasks.items() if task.status == "failed"]
        retry = {
            name: chance.choice(["", "Try harder"]) for name in failed if chance.random() < 0.3
        }
        return Changes(raised, answers, retry)

    def _reply(self, question: Question) -> str:
        said = self._said.setdefault(question.id, self._chance.choice(["yes", "yes", "Change it"]))
        if question.is_approval and said == "yes":
            self._witness.approved(question.task_id, A_PERSON)
        return said

    def _answer_at_once(self, question: Question) -> None:
        with suppress(StorageError):
            self._store.journal(_RUN_ID).answer({question.id: self._reply(question)})

    def _stop(self, run: Run) -> None:
        self._facts.is_told_to_stop = True
        run.stop()

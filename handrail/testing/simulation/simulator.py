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
from handrail.engine.driver import RunDriver
from handrail.engine.resume import ResumeOptions
from handrail.engine.run import Run
from handrail.engine.team import Team
from handrail.errors import Divergence, InputError, StorageError
from handrail.graph import replay, wire
from handrail.models import (
    Goal,
    Handoff,
    Limits,
    Opened,
    Orchestration,
    Question,
    Role,
    Task,
    Usage,
    Workspace,
)
from handrail.runtime.context import Location, RunContext
from handrail.runtime.session import Session
from handrail.secrets import Secrets
from handrail.state import Roster, StateView
from handrail.store import Store, StoreRef
from handrail.testing.simulation.agent import HABITS, RandomAgent, SharedNotes
from handrail.testing.simulation.fakes import (
    CrashingStore,
    CrashPlan,
    FakeRepository,
    FakeShell,
    FakeWorkspace,
    Timeline,
)
from handrail.testing.simulation.monitor import BrokenPromise, Monitor
from handrail.testing.simulation.promises import A_PERSON, Facts
from handrail.threads import CancelScope
from handrail.views.snapshot import Result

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
        night = partial(Simulation, seed, team, goal, outputs, simulated)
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


class Simulation:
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
        self._outputs, self._simulated, self._crash_plan = outputs, simulated, CrashPlan(deaths)
        self._facts = Facts(
            self._goal, team.roster, team.workspace, FakeRepository(self._crash_plan)
        )
        self._monitor = monitor = Monitor(self._facts)
        roles = [
            role.model_copy(update={"gates": [*map(monitor.overheard, role.gates)]})
            for role in team.roles
        ]
        self._roster = Roster(roles, team.limits, team.shared, team.roster.orchestration)
        self._store = CrashingStore(self._crash_plan, monitor.recorded)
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
                self._monitor.raise_if_broken()
                promise = "P10" if isinstance(error, Divergence) else "P1"
                raise BrokenPromise(promise, f"{type(error).__name__}: {error}") from error
        self._monitor.raise_if_broken()
        self._simulated.runs += 1
        self._simulated.turns += len(self._facts.turns)
        self._simulated.entries.update(entry.kind.value for entry in result.ledger)
        return self._crash_plan.writes

    def _sessions(self) -> Result:
        changes, visits = ResumeOptions(), 0
        while True:
            if (result := self._session(changes)) is None:
                self._crash_plan.failure = None
                self._simulated.kills += 1
                changes = ResumeOptions(changes.limits)
                continue
            self._simulated.endings[str(result.reason or result.status)] += 1
            if result.status == "done" or (visits := visits + 1) > _VISITS:
                return result
            changes = self._visit(result)

    def _session(self, changes: ResumeOptions) -> Result | None:
        """None if its driver was killed."""
        timeline, monitor = Timeline(self._chance, self._monitor.idle), self._monitor
        build_context = partial(self._context, timeline)
        roster, store, location = self._roster, self._store, Location()

        class SimulatedSession(Session):
            def prepare(self, goal: Goal, limits: Limits, opened: Opened | None, **_: bool) -> None:
                self._context = build_context(limits, self._cancel_scope)

        class SimulatedDrive(RunDriver):
            def new_session(self, store: Store) -> Session:
                return SimulatedSession(_RUN_ID, roster, location, store, timeline)

        goal = None if store.runs() else self._goal
        run = Run(SimulatedDrive(_RUN_ID, roster, location, StoreRef(store), goal, changes=changes))
        self._facts.is_told_to_stop = False
        if self._chance.random() < 0.15:
            for _ in range(self._chance.randint(1, 2)):
                timeline.later(self._chance.randint(0, 9) + 0.5, partial(self._stop, run))
        seen: set[str] = set()

        def watch(view: StateView) -> None:
            monitor.look(view)
            for question in view.questions():
                if question.id not in seen and self._chance.random() < 0.3:
                    timeline.later(2.25, partial(self._answer_at_once, question))
                seen.add(question.id)

        try:
            result = run.finish(watch)
        except StorageError:
            return None
        if self._crash_plan.failure:
            return None
        monitor.concluded(result, timeline.now())
        return result

    def _context(self, timeline: Timeline, limits: Limits, cancel_scope: CancelScope) -> RunContext:
        monitor, settings = self._monitor, self._team.workspace
        agent = RandomAgent(
            self._chance,
            timeline,
            monitor,
            self._crash_plan,
            self._habits,
            self._wildness,
            self._a_call,
            self._outputs,
            self._team.shared,
        )

        def run_check(command: str) -> None:
            monitor.check_ran(command)
            agent.spend_time(cancel_scope, self._chance.randint(1, 2))

        shell = FakeShell(self._facts.repository, run_check)
        return RunContext(
            run_id=_RUN_ID,
            db=None,
            roster=self._roster,
            agents=dict.fromkeys(self._roster.roles, agent),
            budget=Budget(self._store.journal(_RUN_ID), limits),
            folder=Path(),
            shell=cast(Any, shell),
            workspace=cast(Any, settings and FakeWorkspace(settings, shell)),
            secrets=Secrets(),
            notices=[],
        )

    def _visit(self, result: Result) -> ResumeOptions:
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
        return ResumeOptions(raised, answers, retry)

    def _reply(self, question: Question) -> str:
        said = self._said.setdefault(question.id, self._chance.choice(["yes", "yes", "Change it"]))
        if question.is_approval and said == "yes":
            self._monitor.approved(question.task_id, A_PERSON)
        return said

    def _answer_at_once(self, question: Question) -> None:
        with suppress(StorageError):
            self._store.journal(_RUN_ID).answer({question.id: self._reply(question)})

    def _stop(self, run: Run) -> None:
        self._facts.is_told_to_stop = True
        run.stop()


_SCOPES = [[], [], ["a.py"], ["b.py"], ["src/**"], ["src/c.py"], ["src/*.py", "b.py"]]


def has_no_rudeness(handoff: Handoff) -> str | None:
    return "Mind your words." if "rude" in str(handoff.output) else None


def any_team(chance: Random) -> Team:
    workers = [f"worker{number}" for number in range(chance.randint(1, 3))]
    reviewers = [f"reviewer{number}" for number in range(chance.choice([0, 1, 1, 2]))]
    roles = [
        Role(
            id=name,
            agent=...,
            transfers_to=[other for other in workers + reviewers if chance.random() < 0.6],
            gates=[has_no_rudeness] * chance.randint(0, 1),
        )
        for name in workers
    ]
    roles += [Role(id=name, agent=..., lane="reviewer") for name in reviewers]
    roles += [Role(id="lead", agent=..., lane="orchestrator")] * (chance.random() < 0.3)
    seldom: dict[str, Any] = {
        "max_steps": chance.randint(2, 20),
        "max_tokens": chance.choice([2_000, 50_000]),
        "max_usd": chance.choice([0.3, 20]),
        "max_task_usd": 1,
        "max_seconds": chance.choice([5, 30]),
    }
    limits = Limits(
        max_children=chance.randint(1, 4),
        max_attempts=chance.randint(1, 4),
        max_handoffs=chance.randint(1, 4),
        max_tasks=9,
        turn_seconds=20,
        **{name: cap for name, cap in seldom.items() if chance.random() < 0.25},
    )
    workspace = Workspace(protected=["src/f.py"], guard=chance.choice([None, "guard"]))
    location = workspace if chance.random() < 0.6 else None
    if (launch := Random(repr(limits) + repr(workers + reviewers))).random() < 0.7:
        return Team(roles, limits, location, SharedNotes)
    terms = Orchestration(
        mode="multi_subagent", spawn_allowed=launch.random() < 0.8, max_children=limits.max_children
    )
    terms = terms if roles[-1].lane == "orchestrator" else terms.elect("night", workers)
    roles = [_launched(role, launch) for role in roles]
    return Team(
        roles, limits, location, SharedNotes, orchestration=terms if launch.random() < 0.7 else None
    )


def _launched(role: Role, chance: Random) -> Role:
    """With what a launch spec may give it."""
    seldom = {"hints": ["go", "wait"], "max_steps": chance.randint(1, 6), "max_usd": 0.4}
    return role.model_copy(update={key: seldom[key] for key in seldom if chance.random() < 0.3})


def any_goal(chance: Random, team: Team) -> Goal:
    roster, tasks = team.roster, list[Task]()
    is_planned = roster.coordinator and chance.random() < 0.5
    for number in range(0 if is_planned else min(chance.randint(1, 6), team.limits.max_tasks or 5)):
        task = Task(
            id=f"t{number}",
            brief=f"Do part {number}",
            role=chance.choice([None, *roster.workers]),
            after=[earlier.id for earlier in tasks if chance.random() < 0.2],
            writes=chance.choice(_SCOPES),
            check=f"check {number}" if chance.random() < 0.7 else None,
            reviewers=None if chance.random() < 0.8 else roster.reviewers[:1],
            approval=chance.random() < 0.15,
            priority=chance.randint(0, 1),
        )
        tasks.append(task)
    return Goal(
        id="night",
        objective="See it through",
        constraints=["Standard library only"],
        tasks=tasks,
        writes=["src/**"],
        check="check all" if chance.random() < 0.2 else None,
        rubric="It hangs together" if roster.reviewers and chance.random() < 0.2 else "",
    )

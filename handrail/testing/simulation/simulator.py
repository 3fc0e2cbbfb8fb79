"""Simulate runs from their start, through kills, stops and answers, to their replay."""

import warnings
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from random import Random
from typing import Any, cast

from handrail.budget import Budget
from handrail.calls import run_meter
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
from handrail.store.store import saved_state
from handrail.testing.simulation import fakes
from handrail.testing.simulation.agent import BEHAVIOURS, RandomAgent, SharedNotes
from handrail.testing.simulation.monitor import BrokenPromise, Monitor
from handrail.testing.simulation.promises import PERSON, Facts
from handrail.testing.simulation.steering import RandomSteering
from handrail.threads import CancelScope
from handrail.views.snapshot import Result
from handrail.workspace.checks import Checks

_RUN_ID, _GOAL_ID = "simulated", "night"
_MIN_RUNS_TO_WARN = 5
_MAX_RESUMES = 3  # how often the simulated person resumes a run that is not done
_SCOPES = [[], [], ["a.py"], ["b.py"], ["src/**"], ["src/c.py"], ["src/*.py", "b.py"]]
_SHARES = [["**"], ["log.md"], ["src/**"], []]


@dataclass
class Simulated:
    """The totals over all the runs of one `simulate` call.

    Args:
        runs: How many runs were simulated.
        turns: How many turns they had.
        kills: How many times a run was killed and resumed.
        endings: How often a run ended as `done`, as `waiting`, or with each reason for a stop.
        entries: The number of ledger entries of each kind.

    Example:
        >>> from handrail.testing import simulate
        >>> simulate(seeds=[2]).turns > 0
        True
    """

    runs: int = 0
    turns: int = 0
    kills: int = 0
    endings: Counter[str] = field(default_factory=Counter)
    entries: Counter[str] = field(default_factory=Counter)


def simulate(
    team: Team | None = None,
    goal: Goal | None = None,
    *,
    seeds: int | Iterable[int] = 20,
    outputs: Sequence[Any] = (),
    every_write: bool = False,
) -> Simulated:
    """Run a team against misbehaving agents and crashes, and check handrail's guarantees.

    The team's roles, gates and limits are used. Its agents, checks and repository are not.

    Args:
        team: The team to test. By default, each seed makes a random one.
        goal: The goal to run. By default, each seed makes a random one.
        seeds: How many seeds to run, or the seeds themselves. A seed fixes the whole run.
        outputs: Outputs for the workers to return, for your gates to judge.
        every_write: Repeat each run once for each of its writes, and kill it at that write.
            By default, a run is killed at a few random writes.

    Raises:
        BrokenPromise: A run broke one of the promises P1 to P10 in docs/guarantees.md.

    Example:
        >>> from handrail import Role, Team
        >>> from handrail.testing import simulate
        >>> simulate(Team([Role(id="writer", agent="openai:gpt-4o")]), seeds=2).runs
        2
    """
    if not (seeds := list(range(seeds) if isinstance(seeds, int) else seeds)):
        raise InputError("there is no seed to simulate; give `seeds` a count above 0, or a list")
    simulated, outputs = Simulated(), [outputs] if isinstance(outputs, str) else outputs
    for seed in seeds:
        simulation = partial(Simulation, seed, team, goal, outputs, simulated)
        try:
            writes = simulation(() if every_write else _random_crashes(seed)).run_to_end()
            for write in range(1, writes + 1) if every_write else ():
                simulation([write]).run_to_end()
        except BrokenPromise as broken:
            broken.seed = seed
            arguments = f"seeds=[{seed}]" + ", every_write=True" * every_write
            broken.add_note(f"Seed {seed}. To see it again, simulate with {arguments}.")
            raise
    if team and simulated.runs >= _MIN_RUNS_TO_WARN and not simulated.entries["accepted"]:
        advice = "give `outputs` that your gates accept"
        warnings.warn(f"no work was ever accepted, so little was tested; {advice}", stacklevel=2)
    return simulated


def _random_crashes(seed: int) -> set[int]:
    rng = Random(f"{seed} deaths")
    gaps = [rng.randint(1, rng.choice([15, 150])) for _ in range(rng.randint(0, 5))]
    return set(accumulate(gaps))


class Simulation:
    """One simulated run. Changing the order of its random draws changes what each seed tests."""

    def __init__(
        self,
        seed: int,
        team: Team | None,
        goal: Goal | None,
        outputs: Sequence[Any],
        simulated: Simulated,
        crash_at: Container[int],
    ) -> None:
        self._rng = rng = Random(seed)
        self._team = team = team or _random_team(rng)
        self._goal = _with_fake_checks(goal) if goal else _random_goal(rng, team)
        team.roster.check_goal(self._goal)
        self._simulated = simulated
        self._database = fakes.CrashingSqlite(crash_at)
        repository = fakes.FakeRepository(self._database)
        self._facts = Facts(self._goal, team.roster, team.workspace, repository)
        self._monitor = monitor = Monitor(self._facts)
        roles = [
            role.model_copy(update={"gates": [*map(monitor.wrap_gate, role.gates)]})
            for role in team.roles
        ]
        self._roster = Roster(roles, team.limits, team.shared, team.roster.orchestration)
        self._store = fakes.CrashingStore(self._database, monitor.recorded)
        bad_turn_rate = rng.choice([0.1, 0.4, 0.7])
        behaviours = [*BEHAVIOURS, *[rng.choice([*BEHAVIOURS, "lying"])] * len(BEHAVIOURS)]
        # Budgets run out early, late or never.
        calls = rng.choice([2, 6, 30]) * max(len(self._goal.tasks), 3)
        limits = team.limits
        usd = limits.max_usd or (limits.max_task_usd or 1) * 4
        call_cost = Usage(tokens=(limits.max_tokens or 9_000) // calls, usd=usd / calls)
        settings = (behaviours, bad_turn_rate, call_cost, outputs, team.shared)
        self._agent_in = partial(RandomAgent, rng, monitor, self._database, *settings)
        self._answers: dict[str, str] = {}
        steered = (self._store, _RUN_ID, self._roster, self._goal)
        self._steering = RandomSteering(Random(f"{seed} steering"), *steered)
        self._flakiness = Random(f"{seed} flakes").choice([0, 0, 0.4])

    def run_to_end(self) -> int:
        """Finish the run, check its replay, and return the number of writes that it made."""
        with closing(self._store):
            try:
                result = self._sessions()
                replayed = replay(partial(wire, self._roster), self._store.saver, _RUN_ID)
                if replayed != result:
                    raise BrokenPromise("P10", "the replay's result differs from the run's")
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
        return self._database.writes

    def _sessions(self) -> Result:
        options, resumes = ResumeOptions(), 0
        while True:
            if (result := self._session(options)) is None:
                self._database.failure = None
                self._simulated.kills += 1
                options = ResumeOptions(options.limits)
                continue
            self._simulated.endings[str(result.reason or result.status)] += 1
            if (resumes := resumes + 1) > _MAX_RESUMES:
                return result
            options = ResumeOptions() if result.status == "done" else self._choose_resume(result)
            is_steered = self._steering.act()
            self._database.failure = None  # a kill of the person's command leaves the run as it is
            if result.status == "done" and not is_steered:
                return result

    def _session(self, options: ResumeOptions) -> Result | None:
        """Start or resume the run, and return its result, or None if it was killed."""

        def on_idle(jobs: int) -> None:
            # The turns that an amendment calls off keep their lanes until it is taken up.
            if driver.session and not driver.session.steering.called_off:
                monitor.idle(jobs)

        pool, monitor = fakes.SimulatedPool(self._rng, on_idle), self._monitor
        build_context = partial(self._context, pool)
        roster, store, location = self._roster, self._store, Location()

        class SimulatedSession(Session):
            def prepare(self, goal: Goal, limits: Limits, opened: Opened | None, **_: Any) -> None:
                self._context = build_context(limits, self._cancel_scope)

            def _context_for(self, goal: Goal) -> RunContext:
                return self._context

            def _keep_edits(self, lease_ids: Iterable[str]) -> None:
                """Do nothing, as the simulator does not keep edits that never land."""

        class SimulatedDriver(RunDriver):
            def new_session(self, store: Store) -> Session:
                return SimulatedSession(_RUN_ID, roster, location, store, pool)

        goal = None if store.runs() else self._goal
        driver = SimulatedDriver(
            _RUN_ID, wire, roster, location, StoreRef(store), goal, changes=options
        )
        run = Run(driver)
        self._facts.stop_requested = False
        if self._rng.random() < 0.15:
            for _ in range(self._rng.randint(1, 2)):
                pool.later(self._rng.randint(0, 9) + 0.5, partial(self._stop, run))
        for seconds in self._steering.moments():
            pool.later(seconds, self._steer_while_running)
        seen: set[str] = set()

        def watch(view: StateView) -> None:
            monitor.after_node(view)
            for question in view.questions():
                if question.id not in seen and self._rng.random() < 0.3:
                    pool.later(2.25, partial(self._answer_while_running, question))
                seen.add(question.id)

        try:
            result = run.finish(watch)
        except StorageError:
            return None
        if self._database.failure:
            return None
        monitor.after_session(result, pool.now())
        monitor.after_steering(result, store.steering(_RUN_ID))
        return result

    def _context(self, pool: fakes.SimulatedPool, limits: Limits, scope: CancelScope) -> RunContext:
        agent, settings = self._agent_in(pool), self._team.workspace

        def run_check(command: str, files: fakes.Files, own_scope: CancelScope) -> bool:
            with self._monitor.checking(command):
                agent.spend_time(own_scope, self._rng.randint(1, 2))
            return self._monitor.fails_by_chance(
                command, files, self._rng.random() < self._flakiness
            )

        shell = fakes.FakeShell(self._facts.repository, run_check, scope)
        budget = Budget(self._store.journal(_RUN_ID), limits)
        return RunContext(
            run_id=_RUN_ID,
            db=None,
            roster=self._roster,
            agents=dict.fromkeys(self._roster.roles, agent),
            meter=run_meter(budget, self._store.calls(_RUN_ID), Secrets()),
            folder=Path(),
            shell=cast(Any, shell),
            workspace=cast(Any, settings and fakes.FakeWorkspace(settings, shell)),
            notices=[],
            checks=Checks(limits.checks_at_once, pool),
        )

    def _choose_resume(self, result: Result) -> ResumeOptions:
        """Act as a person: answer some questions, maybe raise the cap, and maybe retry tasks."""
        rng, reason = self._rng, str(result.reason)
        raised = {}
        if (cap := getattr(self._facts.limits, reason, None)) and rng.random() < 0.8:
            is_by_role = isinstance(cap, dict)
            raised = {reason: {role: cap[role] * 3 for role in cap} if is_by_role else cap * 3}
            self._facts.limits = self._facts.limits.changed(raised)
        answers = {each.id: self._reply(each) for each in result.questions if rng.random() < 0.8}
        failed = [name for name, task in result.tasks.items() if task.status == "failed"]
        retry = {name: rng.choice(["", "Try harder"]) for name in failed if rng.random() < 0.3}
        for name in saved_state(self._store, _RUN_ID).left_out():
            retry.pop(name, None)
        return ResumeOptions(raised, answers, retry)

    def _reply(self, question: Question) -> str:
        text = self._answers.setdefault(question.id, self._rng.choice(["yes", "yes", "Change it"]))
        if question.is_approval and text == "yes":
            self._monitor.approved(question.task_id, PERSON)
        return text

    def _answer_while_running(self, question: Question) -> None:
        with suppress(StorageError):
            self._store.journal(_RUN_ID).answer({question.id: self._reply(question)})

    def _steer_while_running(self) -> None:
        self._steering.act()

    def _stop(self, run: Run) -> None:
        self._facts.stop_requested = True
        run.stop()


def _with_fake_checks(goal: Goal) -> Goal:
    """Put a command for the fake shell in the place of each Python check."""

    def faked(owner: Task | Goal) -> Any:
        return owner.model_copy(update={"check": owner.check and str(owner.check)})

    return cast(Goal, faked(goal.model_copy(update={"tasks": list(map(faked, goal.tasks))})))


def has_no_rudeness(handoff: Handoff) -> str | None:
    return "Mind your words." if "rude" in str(handoff.output) else None


def _random_team(rng: Random) -> Team:
    workers = [f"worker{number}" for number in range(rng.randint(1, 3))]
    reviewers = [f"reviewer{number}" for number in range(rng.choice([0, 1, 1, 2]))]
    roles = [
        Role(
            id=name,
            agent=...,
            transfers_to=[other for other in workers + reviewers if rng.random() < 0.6],
            gates=[has_no_rudeness] * rng.randint(0, 1),
        )
        for name in workers
    ]
    roles += [Role(id=name, agent=..., lane="reviewer") for name in reviewers]
    roles += [Role(id="lead", agent=..., lane="orchestrator")] * (rng.random() < 0.3)
    optional: dict[str, Any] = {
        "max_steps": rng.randint(2, 20),
        "max_tokens": rng.choice([2_000, 50_000]),
        "max_usd": rng.choice([0.3, 20]),
        "max_task_usd": 1,
        "max_seconds": rng.choice([5, 30]),
    }
    limits = Limits(
        max_children=rng.randint(1, 4),
        max_attempts=rng.randint(1, 4),
        max_handoffs=rng.randint(1, 4),
        max_tasks=9,
        turn_seconds=20,
        **{name: cap for name, cap in optional.items() if rng.random() < 0.25},
    )
    guard = rng.choice([None, "guard"])
    workspace = Workspace(protected=["src/f.py"], guard=guard) if rng.random() < 0.6 else None
    if workspace and (share_rng := Random(f"{limits} shares")).random() < 0.15:
        workspace = workspace.model_copy(update={"shares": share_rng.choice(_SHARES)})
    # Generators of their own, so that these draws do not change those of `rng`.
    roles = _with_escalations(roles, workers, Random(repr(limits)))
    if (launch_rng := Random(repr(limits) + repr(workers + reviewers))).random() < 0.7:
        return Team(roles, limits, workspace, SharedNotes)
    may_spawn = launch_rng.random() < 0.8
    orchestration = Orchestration(
        mode="multi_subagent", spawn_allowed=may_spawn, max_children=limits.max_children
    )
    if roles[-1].lane != "orchestrator":
        orchestration = orchestration.elect(_GOAL_ID, workers)
    roles = [_with_launch_settings(role, launch_rng) for role in roles]
    chosen = orchestration if launch_rng.random() < 0.7 else None
    return Team(roles, limits, workspace, SharedNotes, orchestration=chosen)


def _with_escalations(roles: list[Role], workers: list[str], rng: Random) -> list[Role]:
    settings = {
        name: {"escalate_to": to, "escalate_after": rng.choice([None, 1, 2])}
        for name, to in pairwise(workers)
        if rng.random() < 0.3
    }
    return [role.model_copy(update=settings.get(role.id)) for role in roles]


def _with_launch_settings(role: Role, rng: Random) -> Role:
    """Give a role some of the settings that a launch spec can give it."""
    optional = {"hints": ["go", "wait"], "max_steps": rng.randint(1, 6), "max_usd": 0.4}
    return role.model_copy(update={key: optional[key] for key in optional if rng.random() < 0.3})


def _random_goal(rng: Random, team: Team) -> Goal:
    roster, tasks = team.roster, list[Task]()
    is_planned = roster.coordinator and rng.random() < 0.5
    for number in range(0 if is_planned else min(rng.randint(1, 6), team.limits.max_tasks or 5)):
        task = Task(
            id=f"t{number}",
            brief=f"Do part {number}",
            role=rng.choice([None, *roster.workers]),
            after=[earlier.id for earlier in tasks if rng.random() < 0.2],
            writes=rng.choice(_SCOPES),
            check=f"check {number}" if rng.random() < 0.7 else None,
            reviewers=None if rng.random() < 0.8 else roster.reviewers[:1],
            approval=rng.random() < 0.15,
            priority=rng.randint(0, 1),
        )
        if task.after and (need_rng := Random(repr(task))).random() < 0.5:
            task = task.model_copy(update={"need": need_rng.randint(0, len(task.after))})
        if team.workspace and (share_rng := Random(f"{task} shares")).random() < 0.4:
            shared = {
                "shares": share_rng.choice(_SHARES),
                "writes": share_rng.choice([[], task.writes]),
            }
            task = task.model_copy(update=shared)
        tasks.append(task)
    return Goal(
        id=_GOAL_ID,
        objective="See it through",
        constraints=["Standard library only"],
        tasks=tasks,
        writes=["src/**"],
        check="check all" if rng.random() < 0.2 else None,
        rubric="It hangs together" if roster.reviewers and rng.random() < 0.2 else "",
    )

"""`Team`, the entry point of the library: it starts, resumes and replays runs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from handrail.address import Database
from handrail.engine.edits import checked_shared
from handrail.engine.history import StepRef, load_recording
from handrail.engine.hooks import Hooks, OnFinish
from handrail.engine.resume import ResumeOptions, Retry, require_no_secret
from handrail.engine.run import Run
from handrail.engine.runner import Runner
from handrail.engine.steering import Only, selection
from handrail.engine.wiring import require_drivable
from handrail.errors import InputError
from handrail.graph import wiring
from handrail.graph.replay import replay_recording, rerun_recording
from handrail.graph.wiring import TeamGraph, TeamWiring
from handrail.models import Goal, Json, Limits, Orchestration, Role, Workspace
from handrail.models.base import too_large
from handrail.models.steering import narrowed
from handrail.runtime import LocalExecutor
from handrail.runtime.context import Location
from handrail.state import Roster
from handrail.views.snapshot import Result, draw


class Team(Runner):
    """A group of roles that work on goals, inside one set of limits.

    `run` works on a goal until the run ends, and `start` returns a `Run` that you can step through.
    A team can have any number of runs, and each run has its own budget.

    Args:
        roles: The roles, each with its agent.
        limits: The caps of each run. The default is `Limits()`.
        workspace: The git repository that the agents edit, if there is one.
        shared: A `TypedDict` of your own state keys, with their reducers.
        folder: Where relative paths start, and where commands and checks run if there is no
            workspace. The default is the current folder.
        orchestration: The contract of a launch spec, which the roles must then follow.
        wire: A function of `(roster, executor)` that builds your own graph, in place of
            `handrail.graph.wire`.
        notify: Apprise URLs that are told of a question, a stop and the end.
        on_finish: A shell command, or a function of the `Result`, to run when a run is done.

    Raises:
        InputError: If the roles cannot work together, such as when two have the same id.

    Example:
        >>> from handrail import Goal, Role, Task, Team
        >>> team = Team([Role(id="writer", agent=lambda turn: "Owls hunt at night.")])
        >>> result = team.run(Goal(id="notes", tasks=[Task(id="intro")]))
        >>> result.tasks["intro"].output
        'Owls hunt at night.'
    """

    def __init__(
        self,
        roles: Sequence[Role],
        limits: Limits | None = None,
        workspace: Workspace | None = None,
        shared: type | None = None,
        folder: str | os.PathLike[str] | None = None,
        orchestration: Orchestration | None = None,
        *,
        wire: TeamWiring | None = None,
        notify: str | Sequence[str] = (),
        on_finish: OnFinish = None,
    ) -> None:
        self.roles = [Role.model_validate(role) for role in roles]
        if orchestration is not None:
            orchestration = Orchestration.model_validate(orchestration)
            limits = orchestration.applied_to(Limits.model_validate(limits or {}))
        roster = Roster(self.roles, limits, shared, orchestration)
        if wire is not None:
            require_drivable(wire, roster)
        super().__init__(
            roster, wire or wiring.wire, Location(workspace, folder), Hooks(notify, on_finish)
        )
        self.shared, self.workspace = shared, self._location.workspace

    def run(
        self,
        goal: Goal,
        db: Database | None = None,
        run_id: str | None = None,
        *,
        executor: str | None = None,
        shared: Mapping[str, Any] | None = None,
        only: Only = (),
        wait: bool = False,
    ) -> Result:
        """Work on a goal until the run is done, stops, or waits for a person.

        A reached cap is not an exception: the `Result` has the reason and the work so far.

        Args:
            goal: The goal, with its tasks.
            db: The path of a SQLite file, or a Postgres URL. Without it, the run is kept in memory
                for as long as the team exists.
            run_id: The id of the new run. By default it is made from the goal's id and the time.
            executor: A `temporal://` URL, to send the turns to workers (see `worker`). Needs `db`.
            shared: The first values of the team's shared keys.
            only: Run only these tasks and those that they come after. The others are cancelled.
            wait: Do not return to wait for a person, but stay until someone answers or stops it.

        Raises:
            InputError: If the team cannot work on this goal, or if `run_id` exists already.
        """
        run = self.start(goal, db, run_id, executor=executor, shared=shared, only=only)
        return run.finish(wait=wait)

    async def arun(
        self,
        goal: Goal,
        db: Database | None = None,
        run_id: str | None = None,
        *,
        executor: str | None = None,
        shared: Mapping[str, Any] | None = None,
        only: Only = (),
        wait: bool = False,
    ) -> Result:
        """Do the same as `run`, with async agents on the caller's event loop."""
        run = self.start(goal, db, run_id, executor=executor, shared=shared, only=only)
        return await run.afinish(wait=wait)

    def resume(
        self,
        run_id: str,
        db: Database | None = None,
        limits: Limits | None = None,
        answers: Mapping[str, Any] | None = None,
        *,
        retry: Retry = False,
        note: str = "",
        executor: str | None = None,
        only: Only | None = None,
        wait: bool = False,
    ) -> Result:
        """Continue a stored run, and return its `Result`. No recorded turn runs again.

        Args:
            run_id: The id of the run.
            db: The database that the run was started with.
            limits: Only the fields that you set change. The run keeps its other limits.
            answers: Answers to the run's open questions, by question id.
            retry: The failed tasks that get fresh attempts: `True` for all of them, their ids, or
                a dict from each id to a note for that task. With a note, you may also name a
                task that has landed. Its commit is then replaced.
            note: The note for each retried task that has no note of its own.
            executor: As for `run`. Without it, turns run in this process, even if they began on
                workers.
            only: Select other tasks, as for `amend`.
            wait: As for `run`.

        Raises:
            InputError: If there is no such run, or if the team or an argument does not fit it.
            RunBusy: If the run is already being driven.
        """
        run = self.open(
            run_id, db, limits, answers, retry=retry, note=note, executor=executor, only=only
        )
        return run.finish(wait=wait)

    async def aresume(
        self,
        run_id: str,
        db: Database | None = None,
        limits: Limits | None = None,
        answers: Mapping[str, Any] | None = None,
        *,
        retry: Retry = False,
        note: str = "",
        executor: str | None = None,
        only: Only | None = None,
        wait: bool = False,
    ) -> Result:
        """Do the same as `resume`, with async agents on the caller's event loop."""
        run = self.open(
            run_id, db, limits, answers, retry=retry, note=note, executor=executor, only=only
        )
        return await run.afinish(wait=wait)

    def start(
        self,
        goal: Goal,
        db: Database | None = None,
        run_id: str | None = None,
        *,
        executor: str | None = None,
        shared: Mapping[str, Any] | None = None,
        only: Only = (),
        spec: Json | None = None,
    ) -> Run:
        """Return a new `Run`. Nothing runs or is stored until you step through it or finish it.

        The arguments are those of `run`. `spec` is stored with the run, for `handrail resume`.
        """
        goal = Goal.model_validate(goal)
        if fault := too_large(vars(goal)):  # a dict or a `model_copy` skips this check in `Goal()`
            raise InputError(fault)
        self.roster.check_goal(goal)
        require_no_secret(goal, spec)
        narrowed(goal, only := selection(only))
        driver = self._new_driver(goal, run_id, db, executor)
        driver.changes = ResumeOptions(only=only or None)
        values = checked_shared(self.roster, shared or {}, {})
        driver.spec, driver.first = spec, {"shared": values} if values else {}
        return Run(driver)

    def open(
        self,
        run_id: str,
        db: Database | None = None,
        limits: Limits | None = None,
        answers: Mapping[str, Any] | None = None,
        *,
        retry: Retry = False,
        note: str = "",
        executor: str | None = None,
        only: Only | None = None,
        sync: bool | str = False,
    ) -> Run:
        """Return a stored run as a `Run`, to inspect, fork, step through or finish.

        The arguments are those of `resume`. They take effect only when the run continues. With
        `sync`, which is True or an `onto`, it first does what the method `sync` does.
        """
        driver = self._stored_driver(run_id, db, executor, limits, answers, retry, note)
        if only is not None:
            driver.changes = replace(driver.changes, only=selection(only))
        if sync:
            driver.changes = replace(driver.changes, sync="" if sync is True else sync)
        return Run(driver)

    def sync(
        self,
        run_id: str,
        db: Database | None = None,
        limits: Limits | None = None,
        *,
        onto: str | None = None,
        executor: str | None = None,
    ) -> Result:
        """Put a run's commits on top of where its base branch is now, and continue the run.

        Each task lands again, with its check and the guard. One that has a conflict, or fails
        there, goes back to its agent. The run's branch moves only when all is green.

        Args:
            run_id: The id of the run.
            db: The database that the run was started with.
            limits: As for `resume`.
            onto: A branch or a commit. By default, the branch that the run began on.
            executor: As for `resume`.

        Raises:
            InputError: If the run has no workspace or was killed, or if the guard is red there.
        """
        return self.open(run_id, db, limits, executor=executor, sync=onto or True).finish()

    def tell(self, run_id: str, task_id: str, text: str, db: Database | None = None) -> None:
        """Store a note for a task's next turn, without continuing the run.

        The note reaches the worker in the same way as an answer. A running turn is not interrupted.

        Raises:
            InputError: If there is no such task, or if it needs no more turns.
        """
        self.open(run_id, db).tell(task_id, text)

    def amend(
        self,
        run_id: str,
        goal: Goal | None = None,
        db: Database | None = None,
        limits: Limits | None = None,
        *,
        only: Only | None = None,
    ) -> None:
        """Store a new version of a run's goal, without continuing the run.

        New tasks are added, dropped ones are cancelled, and changed ones start afresh. Accepted
        tasks stay as they are. A run that is being driven takes the amendment up at once.
        Otherwise the next `resume` does, even if the run was done.

        Args:
            run_id: The id of the run.
            goal: The whole goal, with the same id. By default, the goal does not change.
            db: The database that the run was started with.
            limits: Only the fields that you set change.
            only: Run only these tasks and those that they come after, or all tasks for `[]`. By
                default, the run keeps its selection.

        Raises:
            InputError: If the team or the run cannot work on this goal.
        """
        self.open(run_id, db).amend(goal, limits, only=only)

    def load(
        self, path: str | os.PathLike[str], step: StepRef | None = None, *, goal: Goal | None = None
    ) -> Run:
        """Replay a recording into a `Run` in memory, without calling any agent.

        The run can then continue with real agents, unless it had a workspace.

        Args:
            path: A file that `Run.save` wrote.
            step: The step to stop after. By default, the last one.
            goal: A goal to compare with the recorded one, as for `replay`.
        """
        return Run(
            load_recording(self.recording(path), self.wire, self.roster, self._location, goal, step)
        )

    def replay(
        self,
        run_id: str | os.PathLike[str],
        db: Database | None = None,
        *,
        goal: Goal | None = None,
    ) -> Result:
        """Make a run's decisions again from its recorded turns. No agent or check is called.

        Args:
            run_id: The id of a stored run, or the path of a file that `Run.save` wrote.
            db: The database of a stored run.
            goal: A goal to compare with the recorded one, so that a changed task is noticed.

        Raises:
            Divergence: If a decision differs, or if an agent would have been asked something else.
                The roles' instructions, models and versions are compared too.
        """
        return replay_recording(self._recording_of(run_id, db), self.wire, self.roster, goal)

    def rerun(
        self,
        run_id: str | os.PathLike[str],
        db: Database | None = None,
        *,
        goal: Goal | None = None,
        ignore: Sequence[str] = (),
    ) -> Result:
        """Do the same as `replay`, and run your agents' own code too. It needs no key or network.

        Calls of models, of LangChain tools and of `durable` functions are answered from the
        recording. Ids, local paths, and dates that have moved with the clock may differ.

        Args:
            run_id: The id of a stored run, or the path of a file that `Run.save` wrote.
            db: The database of a stored run.
            goal: A goal to compare with the recorded one, so that a changed task is noticed.
            ignore: More that may differ, as regular expressions. Each is for text in a request or
                a return, and for the name of a field, such as `seed` or `metadata.trace`.

        Raises:
            Divergence: At the first request, return or edit that differs from the recorded one.
        """
        recording = self._recording_of(run_id, db, with_calls=True)
        return rerun_recording(recording, self.wire, self.roster, self._location, goal, ignore)

    def graph(self, db: Database | None = None) -> TeamGraph:
        """Return the team as an uncompiled LangGraph graph, to use alone or inside your own.

        Its input is `{"goal": goal}` and its output is `{"result": Result}`. `db` holds the run's
        lock and its journal of charges and finished turns. Checkpoints go to the checkpointer that
        you compile the graph with.
        """
        return self.wire(self.roster, LocalExecutor(self.roster, self.workspace, db, self.folder))

    def __repr__(self) -> str:
        return f"<Team of {', '.join(self.roster.roles)}>"

    def _repr_html_(self) -> str:
        return draw("team", roster=self.roster, location=self._location)

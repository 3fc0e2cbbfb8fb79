"""`Run`: step through one run, look at its earlier states, fork it and save it."""

import asyncio
import os
import signal
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from pathlib import Path
from typing import Any, Self

from handrail.engine.driver import Loop, NodeListener, NodeRun, RunDriver
from handrail.engine.edits import edit_team
from handrail.engine.fork import Edit, fork
from handrail.engine.history import StepRef, state_at, step_number
from handrail.engine.resume import store_answers
from handrail.engine.steering import Only, store_amendment, store_note
from handrail.engine.stepping import Distance, Stepper, take_over
from handrail.engine.steps import Steps
from handrail.engine.streaming import Put, async_chunks_of, chunks_of
from handrail.errors import InputError, RunBusy, RunStopped
from handrail.graph.replay import replay_recording, rerun_recording
from handrail.live_output import Screen
from handrail.models import Goal, Limits, Role
from handrail.nodes.finish import result_of
from handrail.nodes.intake import unopened
from handrail.runtime.streams import Listener, check_options
from handrail.secrets import Secrets
from handrail.state import Roster, StateView
from handrail.state.shared import SharedWrite
from handrail.state.view import Recording
from handrail.store import Store
from handrail.store.recordings import write_recording
from handrail.store.store import recording_of
from handrail.threads import calling_on_signals, in_thread
from handrail.views.snapshot import Result, Snapshot, Step, draw

Watcher = Callable[[StateView], object]
Condition = Callable[[Step], object]


class Run:
    """One run of a team, which you control as you would a program in a debugger.

    You get a `Run` from `Team.start`, `Team.open`, `Team.load` or `Run.fork`. Nothing runs until
    you call `step`, `until` or `finish`, or iterate over its steps. Between steps the run keeps its
    lock: `close` releases it, and so does the end of a `with` block.

    Example:
        >>> from handrail import Goal, Role, Task, Team
        >>> team = Team([Role(id="writer", agent=lambda turn: f"On {turn.handoff.task_id}.")])
        >>> run = team.start(Goal(id="birds", tasks=[Task(id="owls"), Task(id="larks")]))
        >>> run.step().returned.output
        'On owls.'
        >>> print(run.finish().status)
        done
    """

    def __init__(self, driver: RunDriver) -> None:
        self.run_id = driver.run_id
        self._driver = driver
        self._stepper: Stepper | None = None
        self._parents: dict[str, Roster] = {}
        """By id, the team of each run that this `Run` was forked from."""

    def step(self, *, node: bool = False) -> Step | None:
        """Take one turn through the graph, and return the `Step`, or None if the run has ended.

        No new turn starts until the next call, but turns that are already running continue. If you
        interrupt the call, the step continues in the background and the next call returns it.

        Args:
            node: Run one node of the graph instead of a whole turn.

        Raises:
            RunBusy: If another call or another process is driving the run.
        """
        with self._stepping("node" if node else "turn", None) as stepper:
            stepper.wait()
            return stepper.take()

    async def astep(self, *, node: bool = False) -> Step | None:
        """Do the same as `step`. If stepping begins here, async agents use the caller's loop."""
        with self._stepping("node" if node else "turn", asyncio.get_running_loop()) as stepper:
            await in_thread(stepper.wait)
            return stepper.take()

    def __iter__(self) -> Iterator[Step]:
        while step := self.step():
            yield step

    async def __aiter__(self) -> AsyncIterator[Step]:
        while step := await self.astep():
            yield step

    def until(self, condition: Condition) -> Step | None:
        """Step until `condition(step)` is true. Return that step, or None if the run ends first."""
        _require_callable(condition)
        if iscoroutinefunction(condition):
            raise InputError("an async condition needs `await run.auntil(...)`")
        return next(filter(condition, self), None)

    async def auntil(self, condition: Condition) -> Step | None:
        """Do the same as `until`, with `astep`. The condition may be an async function."""
        _require_callable(condition)
        while step := await self.astep():
            is_met = condition(step)
            if await is_met if isawaitable(is_met) else is_met:
                break
        return step

    def finish(self, watch: Watcher | None = None, *, wait: bool = False) -> Result:
        """Continue until the run is done, stops, or waits for a person, and return the `Result`.

        A Ctrl-C or SIGTERM calls `stop`, and has its usual effect once the run has stopped.

        Args:
            watch: A function that is called with the state after each node.
            wait: Do not return to wait for a person, but stay until someone answers or stops it.

        Raises:
            RunBusy: If another call or another process is driving the run.
            RunStopped: If the run was stopped before its first turn. It can be resumed.
        """
        try:
            with calling_on_signals(self.stop) as caught:
                try:
                    result = self._finish(watch, None, wait=wait)
                except RunStopped:
                    if not caught:
                        raise
            if caught:
                signal.raise_signal(caught[0])
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"Run {self.run_id!r} can be resumed.")
            raise
        return result

    async def afinish(self, watch: Watcher | None = None, *, wait: bool = False) -> Result:
        """Do the same as `finish`, with async agents on the caller's event loop.

        `watch` is called in another thread. Cancelling this call cancels the run.
        """
        loop = asyncio.get_running_loop()
        return await in_thread(lambda: self._finish(watch, loop, wait=wait), self.cancel)

    def stream(
        self, stream_mode: str | Sequence[str] | None = None, **options: Any
    ) -> Iterator[Any]:
        """Do the same as `finish`, and yield what LangGraph streams meanwhile.

        Afterwards, `result` has the `Result`. If you stop reading early, the run stops.

        Args:
            stream_mode: As for LangGraph. A workflow has all its graph's modes. A team has
                `"messages"`, which is its default, and `"custom"`, from its agents.
            options: For a workflow, LangGraph's `subgraphs` and `version`. For a team, the
                `config`, `context` and `store` that its agents get.
        """
        drive = partial(self._stream_to, options | {"stream_mode": stream_mode}, None)
        return chunks_of(drive, self.stop)

    async def astream(
        self, stream_mode: str | Sequence[str] | None = None, **options: Any
    ) -> AsyncGenerator[Any, None]:
        """Do the same as `stream`, with async agents on the caller's event loop."""
        loop = asyncio.get_running_loop()
        drive = partial(self._stream_to, options | {"stream_mode": stream_mode}, loop)
        async with aclosing(async_chunks_of(drive, self.stop)) as chunks:
            async for chunk in chunks:
                yield chunk

    @property
    def result(self) -> Result | None:
        """The `Result` with which the run last ended, stopped or waited. Until then, None."""
        driver = self._driver
        if driver.result is None and driver.has_begun:
            view = self.state.view
            return result_of(view, driver.roster) if view.state["phase"] == "over" else None
        return driver.result

    def show_on(self, screen: Screen) -> None:
        """Send live output to `screen(lease_id, text)`. Call this before the run is driven."""
        self._driver.screen = screen

    def answer(self, answers: Mapping[str, Any]) -> None:
        """Store answers, by question id. The run uses them when it continues."""
        with self._open_store(read_only=False) as store:
            store_answers(store, self.run_id, answers)

    def tell(self, task_id: str, text: str) -> None:
        """Store a note for a task's next turn, as `Team.tell` does."""
        with self._open_store(read_only=False) as store:
            store_note(store, self.run_id, task_id, text)

    def amend(
        self, goal: Goal | None = None, limits: Limits | None = None, *, only: Only | None = None
    ) -> None:
        """Store a change of the goal, the limits or the selected tasks, as `Team.amend` does."""
        with self._open_store(read_only=False) as store:
            store_amendment(store, self.run_id, self._driver.roster, goal, limits, only)

    def stop(self) -> None:
        """Start no new turn, and give the running turns `grace_seconds` to finish.

        A second call ends them at once. It is safe to call from a thread or a signal handler.
        """
        self._driver.stop()

    def cancel(self) -> None:
        """Stop the run and end its running turns at once. It can be resumed."""
        self._driver.cancel()

    def close(self) -> None:
        """Release the lock of a run that is between steps, once its running turns are recorded."""
        if stepper := self._stepper:
            stepper.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self.close)

    @property
    def state(self) -> Snapshot:
        """The latest state of the run, even while another process drives it."""
        return self.at(-1)

    @property
    def steps(self) -> Sequence[Step]:
        """Every past `Step`, as `step` gave it or would have. `steps[0]` has the number 1.

        They are read when you ask for them, even while another process drives the run. No agent is
        called. Your gates are, as in a replay, because a run stores only what they refused.
        """
        return Steps(self._driver, self._parents)

    def at(self, step: StepRef) -> Snapshot:
        """Return the state after a step, which is given as its number, a `Step` or a `Snapshot`.

        0 is the state before any turn, -1 is the latest, and -2 is the one before the latest.
        """
        driver = self._driver
        if not driver.has_begun:
            assert driver.goal is not None
            step_number(step, 0, 0, f"run {self.run_id!r}")
            shared = SharedWrite.of_user(driver.first.get("shared", {}), {}, 0)
            first = {"shared": {"": shared.to_json()}}
            return Snapshot(StateView(unopened(driver.goal, driver.roster) | first), driver.roster)
        with driver.store_ref.open(read_only=True) as store:
            return Snapshot(state_at(store, self.run_id, step), driver.roster)

    def diff(self, first: StepRef, second: StepRef) -> dict[str, tuple[Any, Any]]:
        """Return the fields that differ between two steps, as `{name: (first, second)}`.

        Give each step as for `at`. A `Step` or a `Snapshot` may come from another run. The ledger
        and the clock are not compared.
        """
        return self._state_of(first).diff(self._state_of(second))

    def fork(
        self,
        step: StepRef,
        roles: Sequence[Role] | None = None,
        limits: Limits | None = None,
        goal: Goal | None = None,
        *,
        run_id: str | None = None,
        shared: Mapping[str, Any] | None = None,
        outputs: Mapping[str, Any] | None = None,
    ) -> "Run":
        """Return a new run that keeps the first steps of this one, and pays only for what follows.

        The fork is in the same database, with its own budget and branch. This run does not change.

        Args:
            step: The last step to keep, given as for `at`.
            roles: Roles that replace those with the same ids. If any id is new, the list is the
                whole team.
            limits: Only the fields that you set change.
            goal: A goal that adds tasks, or changes tasks that are not yet accepted or split.
            run_id: The id of the fork. By default it is made from the goal's id and the time.
            shared: Updates to the shared keys. They go through the keys' reducers.
            outputs: By task id, a value that replaces the task's latest output.
        """
        edit = partial(edit_team, shared or {}, outputs or {})
        return self._fork(step, roles, limits, goal, run_id, edit)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the run so far to a file for `Team.replay` and `Team.load`, and return its path.

        API keys are left out. Everything else that the agents returned is in the file, and so are
        their model calls.
        """
        secrets = Secrets(role.agent for role in self._driver.roster.roles.values())
        file = Path(path).expanduser()
        write_recording(
            self._recording(with_calls=True), file, secrets, self._driver.location.paths()
        )
        return file

    def replay(self) -> Result:
        """Do the same as `Team.replay`, with this run's own roles and limits, as a fork needs."""
        return replay_recording(self._recording(), self._driver.wire, self._driver.roster)

    def rerun(self, *, ignore: Sequence[str] = ()) -> Result:
        """Do the same as `Team.rerun`, with this run's own roles and limits, as a fork needs."""
        driver, recording = self._driver, self._recording(with_calls=True)
        return rerun_recording(recording, driver.wire, driver.roster, driver.location, None, ignore)

    def __repr__(self) -> str:
        return f"<Run {self.run_id}>"

    def _repr_html_(self) -> str:
        driver = self._driver
        try:
            with self._open_store() as store:
                view = state_at(store, self.run_id, -1)
                is_running = not self._stepper and store.drivers.is_driven(self.run_id)
        except InputError:
            return draw("team", roster=driver.roster, location=driver.location, run_id=self.run_id)
        return draw("run", view, otherwise="running" if is_running else "paused")

    def _fork(
        self,
        step: StepRef,
        roles: Sequence[Role] | None,
        limits: Limits | None,
        goal: Goal | None,
        run_id: str | None,
        edit: Edit,
    ) -> Self:
        with self._open_store() as store:
            view = state_at(store, self.run_id, step)
        forked = type(self)(fork(self._driver, view, roles, limits, goal, run_id, edit))
        forked._parents = self._parents | {self.run_id: self._driver.roster}
        return forked

    def _stream_to(self, options: dict[str, Any], loop: Loop | None, put: Put) -> None:
        driver = self._driver
        is_workflow, is_remote = bool(driver.roster.graph), bool(driver.executor)
        check_options(options, is_workflow=is_workflow, is_remote=is_remote)
        if stepper := self._live_stepper():  # its jobs began with no one listening
            stepper.close()
        driver.listener = Listener(options, put)
        try:
            self._finish(None, loop)
        finally:
            driver.listener = None

    def _state_of(self, when: StepRef) -> Snapshot:
        if isinstance(when, Step):
            return when.state
        return when if isinstance(when, Snapshot) else self.at(when)

    def _recording(self, *, with_calls: bool = False) -> Recording:
        with self._open_store() as store:
            return recording_of(store, self.run_id, with_calls=with_calls)

    @contextmanager
    def _open_store(self, *, read_only: bool = True) -> Iterator[Store]:
        if not self._driver.has_begun:
            raise InputError(f"run {self.run_id!r} has not begun; take a step() first")
        with self._driver.store_ref.open(read_only=read_only) as store:
            yield store

    @contextmanager
    def _stepping(self, distance: Distance, loop: Loop | None) -> Iterator[Stepper]:
        distance = "turn" if self._driver.roster.graph else distance
        if (stepper := self._live_stepper()) is None:
            take_over(self._driver)
            self._driver.waits = False
            self._stepper = stepper = Stepper(self._driver, distance, loop)
            weakref.finalize(self, stepper.close_soon).atexit = False
        else:
            stepper.advance(distance, loop)
        stepper.is_in_use = True
        try:
            yield stepper
        finally:
            stepper.is_in_use = False

    def _live_stepper(self) -> Stepper | None:
        """Return the stepper that can continue this run, or None if a new one is needed."""
        if self._stepper and self._stepper.is_in_use:
            raise RunBusy(f"run {self.run_id!r} is taking a step; wait for that one first")
        if self._stepper and self._stepper.is_closing:
            self._stepper.close()
            self._stepper = None
        if self._stepper and self._stepper.needs_restart:
            self._stepper = None
        return self._stepper

    def _finish(self, watch: Watcher | None, loop: Loop | None, *, wait: bool = False) -> Result:
        stepper, self._driver.waits = self._live_stepper(), wait
        if stepper is None:
            take_over(self._driver)
            return self._driver.go(_listener_for(watch), loop)
        stepper.advance("end", loop, _listener_for(watch))
        stepper.is_in_use, self._stepper = True, None
        return stepper.outcome.result()


def _require_callable(condition: object) -> None:
    if not callable(condition):
        raise InputError(f"the condition must be a function of the step, not {condition!r}")


def _listener_for(watch: Watcher | None) -> NodeListener:
    def on_node(node_run: NodeRun) -> None:
        if watch and node_run.view.state.get("arrivals"):
            watch(node_run.view)

    return on_node

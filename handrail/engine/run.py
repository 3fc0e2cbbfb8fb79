"""One run, as a program in a debugger: go on, look back, fork and save."""

import asyncio
import os
import signal
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import isawaitable, iscoroutinefunction
from pathlib import Path
from typing import Any, Self

from handrail.engine.driver import Loop, NodeListener, NodeRun, RunDriver
from handrail.engine.fork import fork
from handrail.engine.history import When, state_at, step_number
from handrail.engine.resume import give_answers
from handrail.engine.stepping import Pace, Stepper, take_over
from handrail.errors import InputError, RunBusy, RunStopped
from handrail.graph.replay import replay_recording
from handrail.live_output import Screen
from handrail.models import Goal, Limits, Role
from handrail.nodes.intake import unopened
from handrail.secrets import Secrets
from handrail.state import StateView
from handrail.state.view import Recording
from handrail.store import Store
from handrail.store.recordings import write_recording
from handrail.store.store import recording_of
from handrail.threads import calling_on_signals, in_thread
from handrail.views.snapshot import Result, Snapshot, Step, draw

Watcher = Callable[[StateView], object]
Condition = Callable[[Step], object]


class Run:
    """From `Team.start`, `Team.open` or `Team.load`. Nothing runs until it is told to."""

    def __init__(self, driver: RunDriver) -> None:
        self.run_id = driver.run_id
        self._driver = driver
        self._stepper: Stepper | None = None

    def step(self, *, node: bool = False) -> Step | None:
        """Take one turn through the graph or, with `node`, run one node. None once it is over.

        Until the next call no new turn starts. Those that are running in other lanes go on.
        """
        with self._stepping("node" if node else "turn", None) as stepper:
            stepper.wait()
            return stepper.take()

    async def astep(self, *, node: bool = False) -> Step | None:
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
        """Step until the condition holds of a step, and give that. None if the run ends first."""
        _require_callable(condition)
        if iscoroutinefunction(condition):
            raise InputError("an async condition needs `await run.auntil(...)`")
        return next(filter(condition, self), None)

    async def auntil(self, condition: Condition) -> Step | None:
        _require_callable(condition)
        while step := await self.astep():
            if await holds if isawaitable(holds := condition(step)) else holds:
                break
        return step

    def finish(self, watch: Watcher | None = None) -> Result:
        """Drive the run as far as it can go. `watch` is called with the state after each node.

        A Ctrl-C or SIGTERM calls `stop`, and has its usual effect once the run has stopped.
        """
        try:
            with calling_on_signals(self.stop) as caught:
                try:
                    result = self._to_the_end(watch, None)
                except RunStopped:
                    if not caught:
                        raise
            for number in caught[:1]:
                signal.raise_signal(number)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"Run {self.run_id!r} can be resumed.")
            raise
        return result

    async def afinish(self, watch: Watcher | None = None) -> Result:
        """The same, with async agents on the caller's event loop. `watch` runs in a thread."""
        loop = asyncio.get_running_loop()
        return await in_thread(lambda: self._to_the_end(watch, loop), self.cancel)

    def show_on(self, screen: Screen) -> None:
        """Before it is driven. `screen(lease_id, text)` gets each turn's output as it comes."""
        self._driver.screen = screen

    def answer(self, answers: Mapping[str, Any]) -> None:
        """By question id. The run takes them up as it goes on."""
        with self._begun(read_only=False) as store:
            give_answers(store, self.run_id, answers)

    def stop(self) -> None:
        """Start nothing new, and give running turns `grace_seconds`. A second call ends them.

        Safe from a thread or a signal handler.
        """
        self._driver.stop()

    def cancel(self) -> None:
        """Stop, with no grace."""
        self._driver.cancel()

    def close(self) -> None:
        """Let go of a run that is between steps, once its running turns are recorded."""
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
        """As it stands now, whoever is driving it."""
        return self.at(-1)

    def at(self, step: When) -> Snapshot:
        """The state after this many steps. -1 is the latest, -2 the one before."""
        driver = self._driver
        if driver.goal is not None and driver.session is None:
            step_number(step, 0, 0, f"run {self.run_id!r}")
            return Snapshot(StateView(unopened(driver.goal, driver.roster)), driver.roster)
        with driver.place.open(read_only=True) as store:
            return Snapshot(state_at(store, self.run_id, step), driver.roster)

    def diff(self, first: When, second: When) -> dict[str, tuple[Any, Any]]:
        """Each field that differs, with both values. A step or a state may be another run's."""
        return self._state_of(first).diff(self._state_of(second))

    def fork(
        self,
        step: When,
        roles: Sequence[Role] | None = None,
        limits: Limits | None = None,
        goal: Goal | None = None,
        *,
        run_id: str | None = None,
    ) -> "Run":
        """A new run that keeps the first `step` steps, and pays only for what follows.

        `roles` take the place of those with their ids; if one is new, they are the whole team.
        The fields that are given in `limits` change. `goal` may change what is not yet accepted.
        """
        with self._begun() as store:
            view = state_at(store, self.run_id, step)
        return Run(fork(self._driver, view, roles, limits, goal, run_id))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the run so far as a recording, for `Team.replay` and `Team.load`."""
        keys = Secrets(role.agent for role in self._driver.roster.roles.values())
        file = Path(path).expanduser()
        write_recording(self._recording(), file, keys, self._driver.location.paths())
        return file

    def replay(self) -> Result:
        """As `Team.replay`, with this run's own roles and limits: a fork's are not the team's."""
        return replay_recording(self._recording(), self._driver.roster)

    def __repr__(self) -> str:
        return f"<Run {self.run_id}>"

    def _repr_html_(self) -> str:
        driver = self._driver
        try:
            with self._begun() as store:
                view = state_at(store, self.run_id, -1)
        except InputError:
            return draw("team", roster=driver.roster, location=driver.location, run_id=self.run_id)
        with driver.place.open(read_only=True) as store:
            is_running = not self._stepper and store.drivers.is_driven(self.run_id)
        return draw("run", state=view.state, otherwise="running" if is_running else "paused")

    def _state_of(self, when: When) -> Snapshot:
        if isinstance(when, Step):
            return when.state
        return when if isinstance(when, Snapshot) else self.at(when)

    def _recording(self) -> Recording:
        with self._begun() as store:
            return recording_of(store, self.run_id)

    @contextmanager
    def _begun(self, *, read_only: bool = True) -> Iterator[Store]:
        if self._driver.goal is not None and self._driver.session is None:
            raise InputError(f"run {self.run_id!r} has not begun; take a step() first")
        with self._driver.place.open(read_only=read_only) as store:
            yield store

    @contextmanager
    def _stepping(self, pace: Pace, loop: Loop | None) -> Iterator[Stepper]:
        if (stepper := self._live_stepper()) is None or stepper.is_spent:
            take_over(self._driver)
            self._stepper = stepper = Stepper(self._driver, pace, loop)
            weakref.finalize(self, stepper.leave).atexit = False
        else:
            stepper.ask(pace, loop)
        stepper.is_in_use = True
        try:
            yield stepper
        finally:
            stepper.is_in_use = False

    def _live_stepper(self) -> Stepper | None:
        if self._stepper and self._stepper.is_in_use:
            raise RunBusy(f"run {self.run_id!r} is taking a step; wait for that one first")
        if self._stepper and self._stepper.has_left:
            self._stepper.close()
            self._stepper = None
        return self._stepper

    def _to_the_end(self, watch: Watcher | None, loop: Loop | None) -> Result:
        if (stepper := self._live_stepper()) is None or stepper.is_spent:
            self._stepper = None
            take_over(self._driver)
            return self._driver.go(_visitor(watch), loop)
        stepper.ask("end", loop, _visitor(watch))
        stepper.is_in_use, self._stepper = True, None
        return stepper.outcome.result()


def _require_callable(condition: object) -> None:
    if not callable(condition):
        raise InputError(f"a condition is a function of the step, not {condition!r}")


def _visitor(watch: Watcher | None) -> NodeListener:
    def visit(visited: NodeRun) -> None:
        if watch and visited.view.state.get("arrivals"):
            watch(visited.view)

    return visit

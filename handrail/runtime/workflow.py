"""The job of a workflow: run the user's graph inside the caps, for as long as the driver wants.

Each node has a meter of its own, as a turn has, so its calls are stored under the node's id.
"""

import logging
import math
import threading
import traceback
from asyncio import CancelledError
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

from langgraph.errors import GraphBubbleUp, GraphDrained, GraphRecursionError

from handrail import tracing
from handrail.agents import Turn
from handrail.agents.function import FunctionAgent, failure
from handrail.agents.recorder import CannotResume, Recorder, RunningNode
from handrail.agents.replies import truncated
from handrail.agents.user_graph import UserGraph
from handrail.budget import OutOfBudget
from handrail.calls import Meter, TurnFacts
from handrail.errors import StorageError, plural, printable
from handrail.models import Ask, CallRecord, Done, Failed, Halt, Json, Receipt, RunReason
from handrail.patches.pregel import Loop, Task, untracked_in
from handrail.rules.cycles import STALE_VISITS, CycleGuard
from handrail.runtime.admission import Admission
from handrail.runtime.turns import Halted, Job, halt_for_budget, new_turn
from handrail.state.graph_log import START, Invocation, answers_in, lacking_settings
from handrail.state.values import read_alone
from handrail.store.calls import Bases
from handrail.threads import OutOfTime, Stopped, TurnEnded, clock, spawn
from handrail.views.conversation import has_failed, reply_rows

_log = logging.getLogger("handrail")
_SECONDS_BETWEEN_DRIVER_CHECKS = 5


def run_workflow(job: Job) -> Receipt:
    """Run the graph to its end or to a question. Raise `Halted` or `Stopped` if it stops before."""
    tracing.attach(job.trace)
    while True:
        supervisor = _Supervisor(job)
        if returned := supervisor.run_graph():
            return job.record(job.receipt(returned))
        if supervisor.pause is None:
            raise Stopped
        job.cancel_scope.is_done_before_a_stop(spawn(partial(supervisor.sleep, supervisor.pause)))


class _NodeMeter(Meter):
    """A meter that also tells the repeat guard of each call."""

    on_call: Callable[[CallRecord], None]

    def record(self, call: CallRecord) -> None:
        super().record(call)
        if call.kind == "model" and not (call.runs_again or call.cut_at or has_failed(call)):
            self.on_call(call)


@dataclass(eq=False)
class _Activity:
    """What the supervisor knows of a running node."""

    meter: Meter
    deadline: float
    children: int = 0
    """How many nodes of its subgraphs are running or waiting. Its own time does not count then."""
    idle: Future[None] | None = None
    """If it is waited for, done when the running nodes of its subgraphs have ended."""
    is_new: bool | None = None
    """Whether its model calls have brought anything new. None if it has made none."""


class _Supervisor(Recorder):
    """Runs the graph once, from where its record ends."""

    def __init__(self, job: Job) -> None:
        assert job.relay is not None
        self._job, self._relay = job, job.relay
        self._view, events = job.relay.history()
        self._graph: UserGraph = job.context.roster.roles[job.lease.role].agent
        super().__init__(events, answers_in(events), self._graph.objects, job.context.secrets)
        self._limits, opened = self._view.limits, self._view.opened
        assert opened is not None
        self._inherited_steps = opened.origin.step if opened.origin else 0
        self._steps = sum("nodes" in event for event in events)
        self._input = read_alone(opened.input, self._graph.objects)
        self.table.on_unstored = self._note_unstored if job.context.db else self.table.on_unstored
        self._admission = Admission(self._limits.max_children)
        self._guard = CycleGuard(self._limits.min_novelty or 0)
        self._bases = Bases()
        self._running: dict[RunningNode, _Activity] = {}
        self._halt: Halt | None = None
        self._raised: tuple[BaseException, str] | None = None
        """The latest exception of a node, with the innermost node or edge that raised it."""
        self._is_drained, self._is_over = False, threading.Event()
        self._has_sent = threading.Event()
        self.pause: float | None = None
        """If a provider's trouble means that a node must run again, the seconds to wait first."""

    def run_graph(self) -> Done | Ask | None:
        """Return how the graph ended, or None if it was only asked to stop."""
        job = self._job
        # A driver has checked its own settings, but cannot know those of a worker.
        if lacking := lacking_settings(self._graph.outline, self._view.state["arrivals"]):
            detail = f"{lacking}. Give the same `config=` and `context=` to the worker's Workflow"
            raise Halted(Halt(reason=RunReason.EXECUTOR, detail=detail))
        self._turn = turn = new_turn(job, job.context.folder, [], self.root)
        scope = replace(job.cancel_scope, seconds_left=self._seconds_left)
        graph = replace(self._graph, input=self._input, prefers_async=scope.loop is not None)
        if job.listener:
            graph.stream_options, graph.on_chunk = job.listener
        self._relay.on_orders = self._take_orders
        if self._relay.is_polled:
            spawn(self._poll)
        else:
            self._take_orders()
        try:
            with turn.meter.in_use():
                returned = FunctionAgent(graph)(turn, scope)
        except OutOfTime:
            name = min(self._leaves(), key=self._deadline_of, default=self.root).name
            detail = f"the node {name!r} took over {self._limits.turn_seconds:g} s"
            halt = Halt(reason=RunReason.NODE_FAILED, detail=f"{detail}. Raise turn_seconds")
            raise Halted(halt) from None
        except TurnEnded as error:
            returned = Done(error)
        finally:
            self._close()
        return self._outcome(returned.output if isinstance(returned, Done) else returned, turn)

    def sleep(self, seconds: float) -> None:
        clock.sleep(seconds, threading.Event())

    def next_by_order(self, parent: RunningNode) -> Invocation | None:
        return next(iter(self.log.invocations), None) if parent is self.root else None

    def lets_interrupts_out(self, parent: RunningNode, loop: Loop) -> bool | None:
        # A graph that a node invokes on a thread of its own pauses for that node's code.
        return None if loop.has_checkpointer else parent is not self.root

    def cannot_resume(self, invocation: Invocation, error: CannotResume) -> None:
        if invocation.number == 0 or invocation.has_asked:
            raise error

    def store(self, progress: Json) -> None:
        if self._is_over.is_set():
            raise GraphDrained
        if "nodes" in progress:
            self._steps += 1
            self._admission.set_open(False)
        try:
            self._relay.send(progress)
        except StorageError as error:
            self._is_over.set()
            self._stop(Halt(reason=RunReason.STORAGE, detail=str(error)))
        self._has_sent.set()

    def count_step(self) -> None:
        if self._steps - self._inherited_steps >= (limit := self._view.max_steps):
            detail = f"the run has used its {plural(limit, 'step')}. Raise max_steps and resume"
            self._stop(Halt(reason=RunReason.MAX_STEPS, detail=detail))

    async def run(self, node: RunningNode, task: Task, work: Callable[[], Any]) -> Any:
        around = self._running.get(node.parent) if node.parent else None
        try:
            return await self._run_when_admitted(node, around, task, work)
        except GraphDrained:
            if around and self._is_drained:  # a `TaskGroup` would cancel them at this exception
                await self._let_children_finish(around, task)
            raise

    async def _run_when_admitted(
        self, node: RunningNode, around: _Activity | None, task: Task, work: Callable[[], Any]
    ) -> Any:
        latest = self.log.invocations[node.within[-1]].checkpoints[-1]
        visit = node.within[-1], node.name, latest["id"]
        try:
            with self.lock:
                if around:
                    around.children += 1
                is_real = task.name != START and "rerouted" not in latest
                admitted = self._ask_to_start(node, task, visit) if is_real else None
            if admitted and not await task.wait(admitted):
                raise GraphDrained
            value, is_new = await self._run_metered(node, task, work)
        finally:
            self._leave(node, around)
        if is_new is not None:
            self._guard.note_visit(*visit, is_new=is_new)
        return value

    def _leave(self, node: RunningNode, around: _Activity | None) -> None:
        with self.lock:
            self._admission.leave(node)
            activity = self._running.pop(node, None)
            if around:
                around.children -= 1
                around.deadline = self._new_deadline(around.meter)
                if activity and activity.is_new is not None:
                    around.is_new = around.is_new or activity.is_new
                if around.idle and not (around.children or around.idle.done()):
                    around.idle.set_result(None)

    async def _let_children_finish(self, activity: _Activity, task: Task) -> None:
        """Wait for the running nodes of a node's subgraphs, whose calls are being paid for."""
        with self.lock:
            if not (activity.children and task.can_wait):
                return
            activity.idle = activity.idle or Future()
        await task.wait(activity.idle)

    def _ask_to_start(self, node: RunningNode, task: Task, visit: tuple[int, str, str]) -> Any:
        self.count_step()
        if self._guard.is_repeating(*visit):
            calls = f"the model calls of the node {node.name!r}"
            detail = f"{calls} have brought nothing new {STALE_VISITS} times"
            self._stop(
                Halt(
                    reason=RunReason.REPEAT,
                    detail=f"{detail}. Resume to let it go on, or set min_novelty=0",
                )
            )
        if self._is_drained or node.is_in_a_node_that_raised:
            raise GraphDrained
        self.save()  # the node's id is safe then, and so its calls can be found after a kill
        return self._admission.ask(node) if task.can_wait else None

    async def _run_metered(
        self, node: RunningNode, task: Task, work: Callable[[], Any]
    ) -> tuple[Any, bool | None]:
        job, error = self._job, None
        width = min(len(self._running) + 1, self._limits.max_children)
        facts = TurnFacts(self._turn.role, width, node.name, lambda: self._steps, notify=job.notify)
        meter = _NodeMeter(
            job.context.meter, job.payer._replace(lease_id=node.id), facts, self._bases
        )
        activity = _Activity(meter, self._new_deadline(meter))
        meter.on_call = partial(self._note_call, node, activity)
        with meter.in_use():
            with self.lock:
                if self._is_over.is_set():
                    raise GraphDrained
                self._running[node] = activity
            meter.switch_on()
            try:
                value = await work()
            except (Exception, TurnEnded) as raised:
                error, node.has_raised = raised, True
                await self._let_children_finish(activity, task)  # `gather` leaves them running
            if meter.is_sending:
                await task.wait(spawn(partial(meter.wait_for_replies, job.cancel_scope)))
            meter.has_returned = not meter.ended.done()
            self._require_paid_for(node, meter, error)
        if error:
            if not (self._raised and self._raised[0] is error):
                self._raised = (
                    error,
                    f"{'an edge after ' * bool(task.writes)}the node {node.name!r}",
                )
            raise error
        return value, activity.is_new

    def _require_paid_for(self, node: RunningNode, meter: Meter, error: object) -> None:
        """Stop the graph if a call of the node was refused, even if the node has caught that."""
        has_failed = error is not None and not isinstance(error, GraphBubbleUp)
        if isinstance(error, Exception) and has_failed:
            has_failed = not self._may_fall_back(node, meter, error)
        has_failed |= error is None and meter.has_swallowed_an_error
        with suppress(OutOfBudget):  # the account says why
            if (pause := meter.pause_before_restart(has_failed=has_failed)) is not None:
                self.pause = max(self.pause or 0, pause)
                self._stop(None)
        accounts = meter.account, self._turn.account  # the latter has the user's own reservations
        halts = (halt_for_budget(each, f"the node {node.name!r}") for each in accounts)
        if halt := next(filter(None, halts), None):
            self._stop(halt)
        if cause := meter.failure or (isinstance(error, TurnEnded) and error):
            self._stop(self._node_failed(f"the node {node.name!r}", cause))
        if error and has_failed and meter.has_reused and not node.invoked:
            # It has failed on replies from an earlier try, and would do so at every resume.
            meter.discard_replies()
            self.pause = self.pause or 0
            self._stop(None)

    def _may_fall_back(self, node: RunningNode, meter: Meter, error: Exception) -> bool:
        """Return whether a node's failure on a provider's error is left to the code around it."""
        meter.passed.note_exception(error)
        if not (passed := meter.passed.unhandled):
            return False
        if around := self._running.get(node.parent) if node.parent else None:
            around.meter.passed.note_inner_failure(error, passed)
        return bool(around) or node.has_error_handler

    def _note_unstored(self, kind: str) -> None:
        self._job.notify(
            f"the state has a value of the type {kind}, which cannot be stored. While it is there, "
            "only this Workflow object can resume or fork the run"
        )

    def _note_call(self, node: RunningNode, activity: _Activity, call: CallRecord) -> None:
        if self._limits.min_novelty:
            said = (row for row in reply_rows(call) if row.kind != "thinking")
            reply = "\n".join(f"{row.name} {row.text}".strip() for row in said)
            is_new = self._guard.is_new(node.name, call.request, reply)
            activity.is_new = activity.is_new or is_new

    def _stop(self, halt: Halt | None) -> NoReturn:
        self._drain(halt)
        raise GraphDrained

    def _drain(self, halt: Halt | None) -> None:
        """Start no more nodes. Those that are running finish, and are recorded."""
        with self.lock:
            self._halt, self._is_drained = self._halt or halt, True
            self._admission.close()

    def _take_orders(self) -> None:
        with self.lock:
            if not self._is_over.is_set():
                orders = self._relay.orders()
                if orders.must_stop:
                    self._drain(None)
                self._admission.set_open(orders.may_go_on)

    def _poll(self) -> None:
        """Follow a driver in another process. If it has died, free the worker."""
        checked_at = clock.now()
        while not self._is_over.is_set():
            self._has_sent.wait(self._relay.poll_seconds)
            self._has_sent.clear()
            with suppress(StorageError):
                self._take_orders()
                if clock.now() - checked_at > _SECONDS_BETWEEN_DRIVER_CHECKS:
                    checked_at = clock.now()
                    if not self._relay.has_driver:
                        self._drain(None)

    def _close(self) -> None:
        """Store what is left, and end the nodes that a limit has abandoned."""
        with self.lock:
            with suppress(GraphDrained):
                self._add_state_so_far()
                self.save()
            self._is_over.set()
            self._drain(None)
            abandoned = list(self._running.values())
        for activity in abandoned:
            activity.meter.end()
            activity.meter.account.close()

    def _add_state_so_far(self) -> None:
        """Let the result have the work of the finished nodes of a superstep that has not ended."""
        if not (self.log.invocations and (nodes := self.log.invocations[0].kept)):
            return
        state = dict(self.table.read_pairs(self.log.invocations[0].checkpoints[-1]["values"]))
        in_order = sorted(nodes, key=lambda node: node["place"])
        writes = [pair for node in in_order for pair in self.table.read_pairs(node["writes"])]
        updated = self._graph.with_updates(state, writes)
        stored = self.table.add_pairs(updated, untracked_in(self._graph.graph.channels))
        self.add({**nodes[-1], "state": list(stored)})

    def _outcome(self, raised: object, turn: Turn) -> Done | Ask | None:
        is_pause = isinstance(raised, GraphDrained | CancelledError)  # the latter if its loop ends
        if raised and not (is_pause or self._halt):
            self._halt = halt_for_budget(turn.account, "the graph") or self._halt_for(raised)
        if self._halt:
            raise Halted(self._halt)
        if self.has_ended:
            return Done(None)
        if raised or self.pause is not None:
            return None
        if self.answers.keys() >= self.log.questions.keys():
            detail = "the graph paused with no question. To ask one, call interrupt(value)"
            raise Halted(Halt(reason=RunReason.NODE_FAILED, detail=detail))
        return Ask("The graph waits for answers.")

    def _halt_for(self, raised: object) -> Halt:
        if isinstance(raised, GraphRecursionError):
            detail = "the graph has reached its recursion_limit. Raise that in `config` and resume"
            return Halt(reason=RunReason.RECURSION_LIMIT, detail=detail)
        if isinstance(raised, CannotResume):
            detail = f"the run cannot go on with this graph and process: {raised}"
            return Halt(reason=RunReason.NODE_FAILED, detail=detail)
        is_of_a_node = self._raised and self._raised[0] is raised
        who = self._raised[1] if self._raised and is_of_a_node else "the graph"
        if isinstance(raised, BaseException):  # or a stream would end as if the graph had
            trace = "".join(traceback.format_exception(raised)).rstrip()
            lines = map(printable, self._job.context.secrets.redact(trace).splitlines())
            _log.warning("the run has stopped, as %s failed:\n%s", who, "\n".join(lines))
        return self._node_failed(who, raised)

    def _node_failed(self, who: str, error: Any) -> Halt:
        failed = error if isinstance(error, Failed) else failure(error, self._turn)
        detail = self._job.context.secrets.redact(f"{who} failed: {failed.reason}")
        return Halt(reason=RunReason.NODE_FAILED, detail=truncated(detail))

    def _new_deadline(self, meter: Meter) -> float:
        return clock.now() + self._limits.turn_seconds - meter.account.excused.seconds()

    def _leaves(self) -> list[RunningNode]:
        return [node for node, activity in self._running.copy().items() if not activity.children]

    def _deadline_of(self, node: RunningNode) -> float:
        activity = self._running.get(node)
        return (
            activity.deadline + activity.meter.account.excused.seconds() if activity else math.inf
        )

    def _seconds_left(self) -> float:
        soonest = min(map(self._deadline_of, self._leaves()), default=math.inf)
        return min(soonest - clock.now(), self._limits.turn_seconds)

"""The LangGraph graphs that a team's agent invokes: their record, their resume and their questions.

The record is kept as notes among the turn's calls. A turn's first note also has all that the turn
goes on from, so a later turn needs the notes of only one earlier turn.
"""

import json
import threading
from collections.abc import Callable
from hashlib import blake2b
from typing import Any

from langgraph.errors import GraphDrained

from handrail.agents.recorder import CannotResume, Recorder, RunningNode
from handrail.agents.turn import Turn
from handrail.calls import TurnFailed
from handrail.models import Ask, Failed, Json, Return, Stage
from handrail.models.values import to_json_value
from handrail.patches.pregel import Loop, Task, Watcher
from handrail.state.graph_log import Invocation, joined_notes, latest_notes, question_from
from handrail.state.handoffs import answered_interrupt
from handrail.state.objects import Objects


class TurnGraphs:
    """Follows the graphs of one turn. It costs nothing until the agent invokes one."""

    def __init__(self, *, is_agent: bool) -> None:
        """`is_agent` is False if a function invokes the graphs.

        A function starts from its top after a kill, and may rely on what the nodes did to its
        variables. So its graphs go on at their node only after a question.
        """
        self.turn: Turn | None = None
        """The turn, while it lasts."""
        self._is_agent, self._lock = is_agent, threading.Lock()
        self._recorder: _TurnRecorder | None = None
        self._resumes_itself = False
        """Whether the agent has continued a thread of its own checkpointer."""
        self._on_own_thread: list[list[str]] = []
        self.interrupt: Json = {}
        """For `Receipt.interrupt`."""

    def watch(self, loop: Loop) -> Watcher | None:
        self._resumes_itself |= loop.is_continued
        if loop.is_left_alone or not (turn := self.turn) or turn.account.is_closed:
            return None
        with self._lock:
            self._recorder = self._recorder or _TurnRecorder(turn, is_agent=self._is_agent)
            # The turn's id stays the same when it starts again, and in a rerun.
            if loop.thread_id == turn.id and loop.node_names not in self._on_own_thread:
                self._on_own_thread.append(loop.node_names)
                loop.forget_thread()
        return self._recorder.root.watch(loop)

    def outcome(self, returned: Return, stage: Stage) -> Return:
        """Store the record. If a graph has paused, return its question in place of `returned`."""
        if not (recorder := self._recorder):
            return returned
        with recorder.lock:
            recorder.root.is_over = True
            questions = (
                each for each in recorder.log.questions.values() if "is_optional" not in each
            )
            entry = next((each for each in questions if each["id"] not in recorder.answers), None)
            is_handled = self._resumes_itself or isinstance(returned, Ask)
            recorder.close(asked=None if is_handled or not entry else entry["id"])
        if is_handled or not entry:
            return returned
        if stage != Stage.WORK:
            reason = "the graph called interrupt(), and only a turn at the work itself can ask"
            return Failed(reason, retry=False)
        question = question_from(entry, "", "")
        self.interrupt = {"value": question.value}
        return Ask(question.text.strip() or "The graph waits for an answer.")


class _TurnRecorder(Recorder):
    def __init__(self, turn: Turn, *, is_agent: bool) -> None:
        self._turn, self._is_agent, meter = turn, is_agent, turn.meter
        # In a workspace, the edits of an interrupted turn's nodes are gone.
        self._resumes_at_node = is_agent and turn.protected is None and not meter.facts.rerun
        self._task = _fingerprint(turn)
        notes, answers = self._unfinished() or self._answered() or ([], {})
        before = joined_notes(notes)
        super().__init__([before], answers, Objects(), meter.run.secrets)
        self._unstored: Json = {"before": before, "answers": answers, "task": self._task}
        if notes:
            turn.was_accessed.set()  # the nodes that read the turn may not run again
            self._unstored["is_resumed"] = True

    def store(self, progress: Json) -> None:
        for key in ("rows", "entries"):
            self._unstored.setdefault(key, []).extend(progress[key])
        if self._resumes_at_node:
            self._add_note()

    def close(self, asked: str | None) -> None:
        self.save()
        self._unstored |= {"asked": asked} if asked else {}
        self._add_note()

    async def run(self, node: RunningNode, task: Task, work: Callable[[], Any]) -> Any:
        # LangGraph drains no subgraph that lacks a checkpointer, and takes this graph for one.
        if self._is_agent and self._turn.account.is_closed:
            raise GraphDrained
        return await work()

    def next_by_order(self, parent: RunningNode) -> Invocation | None:
        recorded = self.log.invoked_by[""] if self._is_agent and parent is self.root else []
        return next(iter(recorded[len(parent.invoked) :]), None)

    def lets_interrupts_out(self, parent: RunningNode, loop: Loop) -> bool:
        return self._is_agent or not loop.has_checkpointer  # with one, the function can answer

    def cannot_resume(self, invocation: Invocation, error: CannotResume) -> None:
        if invocation.has_asked:
            raise TurnFailed(f"the graph cannot go on from its question: {error}")

    def restored(self, invocation: Invocation) -> None:
        # A later node must not get a finished node's result for an equal request.
        self._turn.meter.reusable.forget(self.log.finished_in(invocation.number))

    def _add_note(self) -> None:
        """Store what is new, unless a node may have finished only because a call was refused."""
        meter, account = self._turn.meter, self._turn.account
        is_cut = meter.ended.done() or meter.was_cut_off or account.ending or account.is_closed
        is_troubled = meter.trouble and "asked" not in self._unstored  # an answer needs the record
        if self._unstored and not (is_cut or is_troubled):
            sent = {"has_sent": True} if self._turn.outbox else {}
            meter.record(meter.new_record("graph", response=self._unstored | sent))
            self._unstored = {}

    def _unfinished(self) -> tuple[list[Json], dict[str, str]] | None:
        """Return the record of the same work, if a kill or the budget has interrupted it."""
        meter = self._turn.meter
        leases = [meter.payer.lease_id, *meter.facts.interrupted()] if self._resumes_at_node else []
        notes = latest_notes(meter.run.log.of_turns(leases))
        # Messages are delivered with a finished turn, so the nodes must send them again.
        if notes and notes[0]["task"] == self._task and not notes[-1].get("has_sent"):
            return notes, notes[0]["answers"]
        return None

    def _answered(self) -> tuple[list[Json], dict[str, str]] | None:
        """Return the record of the turn whose question has just been answered."""
        if not (found := answered_interrupt(self._turn.view, self._turn.lease)):
            return None
        lease_id, answer = found
        notes = latest_notes(self._turn.meter.run.log.of_turns([lease_id]))
        asked = notes[-1].get("asked") if notes else None
        return (notes, notes[0]["answers"] | {asked: answer}) if asked else None


def _fingerprint(turn: Turn) -> str:
    """Hash what the turn is told. A graph does not go on with work that was asked otherwise."""
    handoff = turn.handoff.model_dump(exclude={"budget"})
    told = to_json_value([turn.role.signature(), handoff, turn.inbox])
    return blake2b(json.dumps(told).encode(), digest_size=8).hexdigest()

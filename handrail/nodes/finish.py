"""The `finish` node: it logs why the run ended, and gives out the `Result`."""

from typing import Any

from handrail.errors import StorageError, first_few, plural
from handrail.models import (
    GOAL,
    Entry,
    Halt,
    Kind,
    Lease,
    Reason,
    RunReason,
    RunStatus,
    TaskStatus,
    Update,
)
from handrail.nodes.collect import Executor, Node
from handrail.rules.caps import exceeded, stop_reason
from handrail.state import Draft, Roster, StateView, TeamState
from handrail.state.graph_log import graph_state
from handrail.state.handoffs import typed_output
from handrail.state.shared import summarize_shared
from handrail.views.snapshot import FinalState, Result, Snapshot


def finish(roster: Roster, executor: Executor) -> Node:
    """Make the last node. It ends what still runs, releases the run, and writes `result`.

    Args:
        roster: The team's roles, which give outputs and shared keys their types.
        executor: The executor that `collect` has.

    Example:
        >>> def add_to(graph, roster, executor):
        ...     graph.add_node("finish", finish(roster, executor))
    """

    def conclude(state: TeamState) -> Update:
        view = StateView(state)
        executor.close(view)
        closing = _closing_entry(view, stop := stop_reason(view))
        # A resume that could do nothing leaves the ledger as it was.
        added = [] if _is_logged(view, closing) else [closing]
        result = _result(view, roster, stop, added)
        return {
            **_revoke_refused_turns(view),
            "phase": "over",
            "ledger": [entry.to_json() for entry in added],
            "concluded": summarize_shared(result.shared),
            "result": result,
        }

    return conclude


def _revoke_refused_turns(view: StateView) -> Update:
    """Take back the turns that the `caps` edge refused, or a resume would start them."""
    draft, refused = Draft(view.state), _refused_turns(view)
    for lease in refused:
        draft.revoke(lease)
        draft.merge("spend", {"steps": view.turns_granted() - len(refused)})
        draft.set_role_usage(lease.role, steps=max(draft.role_usage(lease.role).steps - 1, 0))
    return draft.update()


def _refused_turns(view: StateView) -> list[Lease]:
    return view.new_turns() if exceeded(view) else []


def result_of(view: StateView, roster: Roster) -> Result:
    """Give the result of a run that has finished in this state."""
    return _result(view, roster, stop_reason(view), [])


def unsaved_result(view: StateView, roster: Roster, error: StorageError) -> Result:
    """Give the result of a run whose database failed, so that it never reached `finish`."""
    stop = Reason("storage", f"storage: {error}")
    return _result(view, roster, stop, [_closing_entry(view, stop)])


def _closing_entry(view: StateView, stop: Reason | None) -> Entry:
    step = view.state["step"]
    if stop:
        return Entry.of(step, Kind.STOPPED, stop)
    if asked := len(view.state["questions"]):
        text = f"for answers to {plural(asked, 'question')}"
        return Entry.of(step, Kind.WAITING, Reason("questions", text, questions=asked))
    text = "the graph has reached its end" if view.is_workflow else "every task is accepted"
    if idle := sum(view.status(name) == TaskStatus.UNCHANGED for name in view.task_ids):
        text = f"{plural(idle, 'task')} changed nothing; any others are accepted"
    elif dropped := sum(view.status(name) == TaskStatus.CANCELLED for name in view.task_ids):
        text = f"every task is accepted, apart from {dropped} cancelled"
    if failed := [name for name in view.task_ids if view.status(name) == TaskStatus.FAILED]:
        text = f"{first_few(failed)} failed, and the later tasks had all that they need"
    return Entry.of(step, Kind.DONE, Reason("all_passed", text))


def _is_logged(view: StateView, closing: Entry) -> bool:
    if not view.state["ledger"]:
        return False
    last, halt = view.ledger(-1)[0], view.event
    has_detail = not isinstance(halt, Halt) or halt.detail in last.reason
    return (last.kind, last.code) == (closing.kind, closing.code) and has_detail


def _output(view: StateView, roster: Roster) -> Any:
    if view.reopened and (outline := view.reopened.graph):
        return graph_state(view.state["arrivals"], roster.graph, outline.outputs)
    is_coordinated = GOAL in view.state["tasks"] and view.task(GOAL).role
    return typed_output(view, roster, GOAL) if is_coordinated else None


def _result(view: StateView, roster: Roster, stop: Reason | None, added: list[Entry]) -> Result:
    assert view.opened is not None
    snapshot = Snapshot(view, roster)
    started = view.turns_granted() - len(_refused_turns(view))
    result = Result(
        run_id=view.opened.run_id,
        status=RunStatus(_closing_entry(view, stop).kind),
        reason=stop and RunReason(stop.code),
        output=_output(view, roster),
        tasks={}
        if view.is_workflow
        else {name: snapshot.result_of(name) for name in view.task_ids},
        spend=snapshot.spend.model_copy(update={"steps": started}),
        questions=view.questions(),
        shared=snapshot.shared,
        branch=view.opened.branch,
        ledger=[*view.ledger(), *added],
    )
    ledger = [*view.state["ledger"], *(entry.to_json() for entry in added)]
    result._final = FinalState({**view.state, "ledger": ledger, "result": None, "given_goal": None})
    return result

"""The last node: it says why the run ended, and gives out the `Result`."""

from collections.abc import Sequence

from handrail.errors import StorageError, plural
from handrail.models import (
    GOAL,
    Entry,
    Halt,
    Kind,
    Reason,
    RunReason,
    RunStatus,
    TaskStatus,
    Update,
)
from handrail.nodes.collect import Executor, Node
from handrail.rules.caps import Reached, stop_reason
from handrail.state import Roster, StateView, TeamState
from handrail.state.handoffs import typed_output
from handrail.state.shared import summarize_shared
from handrail.views.snapshot import Result, Snapshot, Source


def finish(roster: Roster, executor: Executor) -> Node:
    def conclude(state: TeamState) -> Update:
        view = StateView(state)
        executor.close(view)
        closing = _closing(view, stop_reason(view))
        # A resume that could do nothing leaves the ledger as it was.
        news = [] if _is_logged(view, closing) else [closing]
        ledger = [entry.to_json() for entry in news]
        result = result_of(view, roster, news)
        concluded = summarize_shared(result.shared)
        return {"phase": "over", "ledger": ledger, "concluded": concluded, "result": result}

    return conclude


def result_of(view: StateView, roster: Roster, closing: Sequence[Entry] = ()) -> Result:
    """The result of a run that goes no further than this state."""
    return _result(view, roster, stop_reason(view), closing)


def unsaved_result(view: StateView, roster: Roster, error: StorageError) -> Result:
    """That of a run whose database failed, so that `finish` could not be reached."""
    stopped = Reached(RunReason.STORAGE, str(error))
    return _result(view, roster, stopped, [_closing(view, stopped)])


def _closing(view: StateView, stopped: Reached[RunReason] | None) -> Entry:
    if stopped:
        kind, reason = Kind.STOPPED, stopped.as_reason()
    elif asked := view.state["questions"]:
        kind, reason = (
            Kind.WAITING,
            Reason(
                "questions",
                f"for answers to {plural(len(asked), 'question')}",
                questions=len(asked),
            ),
        )
    elif idle := sum(view.status(name) == TaskStatus.UNCHANGED for name in view.task_ids):
        kind, reason = (
            Kind.DONE,
            Reason(
                "all_passed", f"{plural(idle, 'task')} changed nothing; any others are accepted"
            ),
        )
    else:
        kind, reason = Kind.DONE, Reason("all_passed", "every task is accepted")
    return Entry.of(view.state["step"], kind, reason)


def _is_logged(view: StateView, closing: Entry) -> bool:
    last, halt = view.ledger(-1)[0], view.event
    has_detail = not isinstance(halt, Halt) or halt.detail in last.reason
    return (last.kind, last.code) == (closing.kind, closing.code) and has_detail


def _result(
    view: StateView, roster: Roster, stopped: Reached[RunReason] | None, closing: Sequence[Entry]
) -> Result:
    assert view.opened is not None
    is_coordinated = GOAL in view.state["tasks"] and view.task(GOAL).role
    snapshot = Snapshot(view, roster)
    result = Result(
        run_id=view.opened.run_id,
        status=RunStatus(_closing(view, stopped).kind),
        reason=stopped.reason if stopped else None,
        output=typed_output(view, roster, GOAL) if is_coordinated else None,
        tasks={task_id: snapshot.result_of(task_id) for task_id in view.task_ids},
        spend=snapshot.spend,
        questions=view.questions(),
        shared=snapshot.shared,
        branch=view.opened.branch,
        ledger=[*view.ledger(), *closing],
    )
    ledger = [*view.state["ledger"], *(entry.to_json() for entry in closing)]
    result._source = Source({**view.state, "ledger": ledger, "result": None})
    return result

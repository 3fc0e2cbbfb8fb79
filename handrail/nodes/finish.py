"""The last node: it says why the run ended, and gives out the `Result`."""

from handrail.nodes.collect import Executor
from handrail.nodes.draft import Draft, Node
from handrail.nodes.limits import stop_reason
from handrail.state import (
    Entry,
    Kind,
    Result,
    Roster,
    RunStatus,
    StateView,
    TaskResult,
    TeamState,
    Update,
)


def finish(roster: Roster, executor: Executor) -> Node:
    def conclude(state: TeamState) -> Update:
        draft = Draft(state)
        assert draft.opened is not None
        executor.close(draft.opened.run_id)
        if stopped := stop_reason(draft):
            draft.log(Kind.STOPPED, str(stopped))
        else:
            draft.log(Kind.DONE, "every task is accepted")
        # A resume that could do nothing leaves the ledger as it was.
        news = [entry for entry in draft.writes["ledger"] if entry != state["ledger"][-1]]
        result = result_of(draft, roster, [Entry.model_validate(entry) for entry in news])
        return {"phase": "over", "ledger": news, "result": result}

    return conclude


def result_of(view: StateView, roster: Roster, closing: list[Entry] | None = None) -> Result:
    """The result of a run that goes no further than this state."""
    assert view.opened is not None
    stopped = stop_reason(view)
    return Result(
        run_id=view.opened.run_id,
        status=RunStatus.STOPPED if stopped else RunStatus.DONE,
        reason=stopped.reason if stopped else None,
        tasks={task_id: _task_result(view, task_id) for task_id in view.state["tasks"]},
        spend=view.spend,
        shared=roster.shared.read(view.state["shared"]),
        branch=view.opened.branch,
        ledger=view.ledger() + (closing or []),
    )


def _task_result(view: StateView, task_id: str) -> TaskResult:
    progress = view.progress(task_id)
    landing = None if progress.landing is None else view.landing(progress.landing)
    return TaskResult(
        status=progress.status,
        reason=progress.reason,
        output=view.output(task_id),
        feedback=progress.objections,
        commit=landing.head if landing and landing.head != landing.base else None,
        spend=progress.spent,
    )

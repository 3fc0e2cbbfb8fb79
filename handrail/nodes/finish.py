"""The last node: it says why the run ended, and gives out the `Result`."""

from handrail.nodes.collect import Executor
from handrail.nodes.draft import Draft, Node
from handrail.nodes.limits import stop_reason
from handrail.state import (
    GOAL,
    Entry,
    Kind,
    Result,
    Roster,
    RunStatus,
    StateView,
    TaskResult,
    TeamState,
    Update,
    Usage,
    typed_output,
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
    stopped, ledger = stop_reason(view), view.ledger() + (closing or [])
    by_role: dict[str, Usage] = {}
    for entry in ledger:
        if entry.usage and entry.role:
            by_role[entry.role] = by_role.get(entry.role, Usage()) + entry.usage
    is_coordinated = GOAL in view.state["tasks"] and view.task(GOAL).role
    return Result(
        run_id=view.opened.run_id,
        status=RunStatus.STOPPED if stopped else RunStatus.DONE,
        reason=stopped.reason if stopped else None,
        output=typed_output(view, roster, GOAL) if is_coordinated else None,
        tasks={task_id: _task_result(view, roster, task_id) for task_id in view.task_ids},
        spend=view.spend.model_copy(update={"by_role": by_role}),
        shared=roster.shared.read(view.state["shared"]),
        branch=view.opened.branch,
        ledger=ledger,
    )


def _task_result(view: StateView, roster: Roster, task_id: str) -> TaskResult:
    progress = view.progress(task_id)
    landing = None if progress.landing is None else view.landing(progress.landing)
    return TaskResult(
        status=progress.status,
        reason=progress.reason,
        output=typed_output(view, roster, task_id),
        feedback=progress.objections,
        commit=landing.head if landing and landing.head != landing.base else None,
        spend=progress.spent,
    )

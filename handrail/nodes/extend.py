"""The `extend` node: a split's tasks join the run."""

from handrail.models import GOAL, PASSED, Kind, Planned, Reason, Split, Task, Update
from handrail.models.progress import DROPPED
from handrail.nodes.collect import Node
from handrail.nodes.intake import longest_paths
from handrail.nodes.queue import retry
from handrail.rules.lifecycle import TaskEvent, transition
from handrail.rules.splits import SplitPlan, plan_split
from handrail.state import Draft, Roster, TeamState


def extend(roster: Roster) -> Node:
    """Make the node that adds the tasks of a `Split` which a gate has admitted.

    The task that split waits for its parts, and then gets a turn to combine them.

    Args:
        roster: The team's roles and limits.

    Example:
        >>> def add_to(graph, roster):
        ...     graph.add_node("extend", extend(roster))
    """

    def add_tasks(state: TeamState) -> Update:
        draft = Draft(state)
        receipt = draft.receipt()
        parent_id, role, split = receipt.task_id, receipt.role, receipt.returned
        assert isinstance(split, Split), "the gate before extend admitted something else"
        plan, progress = plan_split(draft, parent_id, split), draft.progress(parent_id)
        draft.end_lease(receipt.lease_id)
        draft.patch(parent_id, owns=False, failure=None, feedback=[], without=[])
        if not split.tasks:
            draft.patch(parent_id, has_empty_split=True)
        if parent_id != GOAL:
            draft.patch(parent_id, handoffs=progress.handoffs + 1)
        elif draft.task_ids:
            draft.patch(parent_id, replans=progress.replans + 1)
        for task_id in plan.finished:
            reason = Reason("already_finished", "it is finished, and will not run again")
            draft.log(Kind.REFUSED, reason, task_id, role)
        if plan.finished and not (plan.new or plan.retried):
            failure = f"{', '.join(plan.finished)}: already finished; give new work a new id"
            draft.patch(parent_id, failure=failure)
        for task_id, asked in plan.retried.items():
            _retry(draft, task_id, asked, role)
        draft.admit_shared(parent_id, draft.now)
        if plan.new and parent_id == GOAL:
            _replace_failures(draft)
        _add(draft, parent_id, plan, role)
        return draft.update()

    return add_tasks


def _retry(draft: Draft, task_id: str, asked: Task, author: str) -> None:
    """The task keeps its own brief and check. A new brief reaches its worker as feedback."""
    is_new = asked.brief not in ("", draft.task(task_id).brief)
    retry(draft, task_id, Reason("new_plan", "it is in the new plan"), author)
    role, failure = asked.role or draft.progress(task_id).role, f"{author} asks: {asked.brief}"
    transition(draft, task_id, TaskEvent.SEND_BACK, role=role, failure=failure if is_new else None)


def _replace_failures(draft: Draft) -> None:
    """A new plan replaces the coordinator's own failed tasks, and never the user's."""
    for failed in draft.failures():
        if not draft.ancestry(failed)[-1].is_listed:
            for task_id in (failed, *draft.downstream(failed)):
                if draft.status(task_id) not in DROPPED:
                    transition(draft, task_id, TaskEvent.REPLACE)
                    reason = Reason("new_plan", "the new plan does not need it")
                    draft.log(Kind.REPLACED, reason, task_id)


def _add(draft: Draft, parent_id: str, plan: SplitPlan, author: str) -> None:
    parent, is_plan = draft.planned(parent_id), parent_id == GOAL
    changed: dict[str, Planned] = {}
    paths = longest_paths(list(plan.new.values()))
    inherited = [each for each in parent.task.after if draft.status(each) in PASSED]
    for order, (name, asked) in enumerate(plan.new.items(), start=len(draft.state["tasks"])):
        after = list(dict.fromkeys([*inherited, *asked.after]))
        more_needed = len(after) - len({*asked.after})
        task = asked.model_copy(
            update={
                "role": asked.role or (None if is_plan else parent.task.role),
                "after": after,
                "need": None if asked.need is None else asked.need + more_needed,
                "reviewers": None if is_plan else parent.task.reviewers,
                "approval": parent.task.approval,  # or a split would escape it
                "priority": asked.priority if is_plan else parent.task.priority,
            }
        )
        changed[task.id] = Planned(
            task=task,
            name=name,
            order=order,
            path=parent.path + paths[task.id],
            depth=parent.depth + 1,
            parent=None if is_plan else parent_id,
            dependants=[] if is_plan else [parent_id],
        )
        for needed in task.after:
            old = changed.get(needed) or draft.planned(needed)
            changed[needed] = old.model_copy(update={"dependants": [*old.dependants, task.id]})
        draft.add_task(task.id)
        draft.log(Kind.PLANNED, Reason("new_task", task.brief or "no brief"), task.id, author)
    if not is_plan:
        parts = [*parent.parts, *(task.id for task in plan.new.values())]
        changed[parent_id] = parent.model_copy(update={"parts": parts})
    draft.merge("tasks", {task_id: planned.to_json() for task_id, planned in changed.items()})

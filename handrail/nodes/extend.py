"""The node behind the scope gate: a split's tasks join the frontier."""

from handrail.models import GOAL, Kind, Planned, Reason, Split, Stage, Task, TaskStatus, Update
from handrail.nodes.collect import Node
from handrail.nodes.intake import longest_paths
from handrail.nodes.queue import reset_attempts
from handrail.rules.splits import SplitPlan, extension
from handrail.state import Draft, Roster, TeamState


def extend(roster: Roster) -> Node:
    """The task that split waits for its parts, and then gets a turn to combine them."""

    def add_tasks(state: TeamState) -> Update:
        draft = Draft(state)
        receipt = draft.receipt()
        parent_id, split = receipt.task_id, receipt.returned
        assert isinstance(split, Split), "the gate before extend admitted something else"
        made = extension(draft, roster, parent_id, split)
        progress = draft.progress(parent_id)
        draft.merge("leases", {receipt.lease_id: None})
        draft.patch(parent_id, owns=False, failure=None, feedback=[])
        if parent_id != GOAL:
            draft.patch(parent_id, handoffs=progress.handoffs + 1)
        elif draft.task_ids:
            draft.patch(parent_id, replans=progress.replans + 1)
        for task_id in made.finished:
            draft.log(
                Kind.REFUSED,
                Reason("already_finished", "it is finished, and will not run again"),
                task_id,
                receipt.role,
            )
        if made.finished and not (made.new or made.retried):
            said = f"{', '.join(made.finished)}: already finished; give new work a new id"
            draft.patch(parent_id, failure=said)
        for task_id, asked in made.retried.items():
            _retry(draft, asked.model_copy(update={"id": task_id}), receipt.role)
        if write := draft.shared_write(parent_id, draft.now):
            draft.merge("shared", {str(draft.now): write.to_json()})
        if made.new and parent_id == GOAL:
            _replace_failures(draft)
        _add(draft, parent_id, made, receipt.role)
        return draft.update()

    return add_tasks


def _retry(draft: Draft, asked: Task, coordinator: str) -> None:
    """The task keeps its own terms, the user's check among them. New words come as feedback."""
    is_new = asked.brief not in ("", draft.task(asked.id).brief)
    reset_attempts(draft, asked.id, Reason("new_plan", "it is in the new plan"), coordinator)
    draft.patch(
        asked.id,
        stage=Stage.WORK,
        role=asked.role or draft.progress(asked.id).role,
        failure=f"{coordinator} asks: {asked.brief}" if is_new else None,
    )


def _replace_failures(draft: Draft) -> None:
    """A new plan stands in for the coordinator's own failed tasks, and never for the user's."""
    for failed in draft.failures():
        if not draft.ancestry(failed)[-1].is_listed:
            for task_id in (failed, *draft.downstream(failed)):
                if draft.status(task_id) != TaskStatus.REPLACED:
                    draft.patch(task_id, status=TaskStatus.REPLACED)
                    draft.log(
                        Kind.REPLACED, Reason("new_plan", "the new plan does without it"), task_id
                    )


def _add(draft: Draft, parent_id: str, made: SplitPlan, author: str) -> None:
    parent, is_plan = draft.planned(parent_id), parent_id == GOAL
    changed: dict[str, Planned] = {}
    paths = longest_paths(list(made.new.values()))
    for order, (name, asked) in enumerate(made.new.items(), start=len(draft.state["tasks"])):
        task = asked.model_copy(
            update={
                "role": asked.role or (None if is_plan else parent.task.role),
                "after": list(dict.fromkeys([*parent.task.after, *asked.after])),
                "reviewers": None if is_plan else parent.task.reviewers,
                "approval": parent.task.approval,  # or a split would be a way round it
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
        parts = [*parent.parts, *(task.id for task in made.new.values())]
        changed[parent_id] = parent.model_copy(update={"parts": parts})
    draft.merge("tasks", {task_id: planned.to_json() for task_id, planned in changed.items()})

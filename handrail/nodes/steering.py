"""Apply a person's notes and amendments. A fork with another goal shares the replanning."""

from handrail.models import (
    CLOSED,
    GOAL,
    PASSED,
    Answer,
    Goal,
    Json,
    Kind,
    Planned,
    Progress,
    Reason,
    TaskStatus,
)
from handrail.models.checks import PythonCheck
from handrail.models.steering import Amendment, Note
from handrail.nodes.intake import plan
from handrail.nodes.people import withdraw_question
from handrail.nodes.queue import block_behind_failures
from handrail.rules.amendments import Changes, changed_terms, changes_of, without_needs
from handrail.rules.lifecycle import TaskEvent, transition
from handrail.state import Draft, Roster, StateView

ALWAYS_KEPT = ("spent", "answers", "notes", "replans")
_WORK_SO_FAR = ("work", "output", "edits", "tried", "decided")
"""What a cancelled task also keeps, if it comes back as it was."""


def take_notes(draft: Draft, notes: list[Note]) -> None:
    for note in notes:
        task_id = note.task_id
        if task_id not in draft.state["tasks"] or draft.status(task_id) in CLOSED:
            text = f"task {task_id!r} will have no more turns, so it is not told: {note.text}"
            draft.log(Kind.REFUSED, Reason("late_note", text, task=task_id))
            continue
        progress = draft.progress(task_id)
        answers = [*progress.answers, Answer(question="", text=note.text)]
        draft.patch(task_id, answers=answers, notes=[*progress.notes, (draft.now, note.text)])
        draft.log(Kind.TOLD, Reason("note", note.text), task_id)


def take_amendment(draft: Draft, roster: Roster, amendment: Amendment) -> None:
    """Change the goal and its tasks. The caller must then build the queue again."""
    if amendment.refusal:
        text = f"the amendment is not taken up: {amendment.refusal}"
        draft.log(Kind.REFUSED, Reason("amendment", text))
        return
    changes = changes_of(draft, amendment)
    draft.log(Kind.AMENDED, _summary(draft, amendment, changes))
    for lease in (ended := changes.affected_leases(draft)):
        text = f"{lease.id} is called off, and its work is not used"
        draft.log(
            Kind.NOTICE,
            Reason("called_off", text, lease=lease.id),
            lease.task_id,
            lease.role or None,
        )
    revived = {name: draft.task(name) for name in changes.added if name in draft.state["tasks"]}
    draft.replan(
        changes.goal, _amended_tasks(draft, roster, changes), (lease.id for lease in ended)
    )
    for task_id, reason in changes.cancelled.items():
        withdraw_question(draft, task_id)
        draft.set_mail(task_id, [])
        transition(draft, task_id, TaskEvent.CANCEL, owns=False, reason=None, starved=None)
        draft.log(Kind.CANCELLED, reason, task_id)
    for task_id in [*revived, *changes.restarted]:
        is_same = task_id in revived and not changed_terms(revived[task_id], draft.task(task_id))
        restart_task(draft, task_id, *ALWAYS_KEPT, *(_WORK_SO_FAR if is_same else ()))
    for task_id, reason in (changes.added | changes.restarted).items():
        draft.log(Kind.AMENDED, reason, task_id)
    for task_id, reason in changes.ignored.items():
        draft.log(Kind.NOTICE, reason, task_id)
    block_behind_failures(draft)


def replanned(view: StateView, roster: Roster, goal: Goal) -> dict[str, Planned]:
    """Give the goal's tasks as they are given now, and then all other tasks of the run."""
    old = {task_id: view.planned(task_id) for task_id in view.state["tasks"]}
    listed = {planned.task.id: planned for planned in plan(goal, roster)}
    for task_id in old.keys() & listed.keys():
        later = [name for name in old[task_id].dependants if not old[name].is_listed]
        kept = {"dependants": listed[task_id].dependants + later, "parts": old[task_id].parts}
        listed[task_id] = listed[task_id].model_copy(update=kept)
    return listed | {name: planned for name, planned in old.items() if name not in listed}


def restart_task(draft: Draft, task_id: str, *kept: str) -> None:
    """Give a task the `Progress` of one that has not begun, except for the `kept` fields."""
    withdraw_question(draft, task_id)
    draft.set_mail(task_id, [])
    old = draft.progress(task_id)
    stays_blocked = old.status == TaskStatus.BLOCKED and task_id != GOAL
    transition(draft, task_id, TaskEvent.INVALIDATE if stays_blocked else TaskEvent.RESTART)
    kept += ("status", "stage", "reason") if stays_blocked else ("status", "stage")
    fresh = Progress(leases=old.leases, retries=old.retries + 1, restarted_at=draft.now)
    draft.patch(task_id, **{name: value for name, value in fresh if name not in kept})


def _summary(view: StateView, amendment: Amendment, changes: Changes) -> Reason:
    fields = [name for name, value in view.goal if value != getattr(changes.goal, name)]
    changed = [*(name for name in fields if name != "tasks"), *amendment.settings]
    text = f"a person changed the {', '.join(changed or ['goal'])}"
    if amendment.only:
        selection = f"only {', '.join(amendment.only)}, and what that comes after"
        text = f"{text}; it runs {selection}" if view.now else f"the run has {selection}"
    return Reason("amendment", text, only=amendment.only)


def _amended_tasks(view: StateView, roster: Roster, changes: Changes) -> dict[str, Planned]:
    """Give the tasks, with no link left to a cancelled task or from finished work to open work."""
    tasks = replanned(view, roster, changes.goal)
    cancelled, gone = changes.cancelled, {*changes.cancelled, *changes.restarted}
    if GOAL in tasks:  # it stays even if the goal has lost its check and its rubric
        terms: Json = {"check": changes.goal.check, "rubric": changes.goal.rubric}
        terms["reviewers"] = None if changes.goal.rubric else []
        task = tasks[GOAL].task.model_copy(update=terms)
        tasks[GOAL] = tasks[GOAL].model_copy(update={"task": task})
    for name, planned in tasks.items():
        task = planned.task
        if not planned.is_listed and view.status(name) in PASSED:
            task = without_needs(task, gone)
            # A part's Python check is found through the user's task, which may have lost it.
            if isinstance(task.check, PythonCheck) and view.ancestry(name)[-1].task.id in gone:
                task = task.model_copy(update={"check": None})
        parts = [part for part in planned.parts if part not in cancelled]
        tasks[name] = planned.model_copy(update={"task": task, "parts": parts})
    for name, planned in tasks.items():
        still = (
            later
            for later in planned.dependants
            if later not in cancelled
            and (name in tasks[later].task.after or later == planned.parent)
        )
        dependants = [] if name in cancelled else list(still)
        tasks[name] = planned.model_copy(update={"dependants": dependants})
    return tasks

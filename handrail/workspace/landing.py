"""Put approved work on the run's branch, and check the branch as a whole."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from textwrap import shorten

from handrail.errors import printable
from handrail.models import GOAL, Audit, Landing, Lease, Task
from handrail.secrets import Secrets
from handrail.state import Roster, StateView
from handrail.workspace.workspace import Command, GitWorkspace

CheckOf = Callable[[str], Command | None]
"""Gives the check that a task's files must pass, by the task's id."""


def land(
    workspace: GitWorkspace | None, view: StateView, lease: Lease, roster: Roster, check_of: CheckOf
) -> Landing:
    """Commit the task's work on the head of the branch, if its check and the guard pass there."""
    task, head, work = view.task(lease.task_id), view.head or "", view.progress(lease.task_id).work
    assert work is not None
    change = view.receipt(work).change
    outcome = partial(Landing, lease_id=lease.id, task_id=task.id, base=head, head=head)
    trailer = f"Handrail-Lease: {lease.id}"
    if workspace and (commit := workspace.repository.landed(head, trailer)):
        return outcome(head=commit)
    # Check the write to shared state now: afterwards the commit would be on the branch.
    if write := view.shared_write(task.id):
        since = view.progress(task.id).since
        if refusal := roster.shared.refusal(write, view.state["shared"], since):
            return outcome(refusal=refusal, is_conflict=True)
    if workspace is None:
        return outcome()
    trees = workspace.trees
    tree = trees.tree(head, change)
    if tree is None:
        refusal = "its edits no longer apply to the branch; make them again"
        return outcome(refusal=refusal, is_conflict=True)
    is_empty = tree == head
    commit = head if is_empty else trees.commit(tree, head, _message(task, trailer), lease.role)
    check, guard = check_of(task.id), None if is_empty else workspace.settings.guard
    # If a broken setup landed, no clone could be made. Any command shows whether it works.
    setup = None if is_empty or check or guard else workspace.settings.setup and "true"
    for name, command in (("check", check), ("guard", guard), ("setup", setup)):
        if command and not (ran := workspace.check(command, commit)).passed:
            return outcome(refusal=f"on the head of the branch, the {name} {ran}")
    if is_empty:
        return outcome(is_unchanged=_was_idle(workspace, view, task, check))
    workspace.repository.advance(trees.gitdir, commit)
    return outcome(head=commit)


def _was_idle(workspace: GitWorkspace, view: StateView, task: Task, check: Command | None) -> bool:
    """Return whether a task with no edits shows nothing, not even a check that has turned green."""
    assert view.opened and view.opened.head
    if task.id == GOAL or not task.writes or _have_parts_landed(view, task.id):
        return False
    start = view.opened.head
    return not check or view.head == start or workspace.check(check, start).passed


def _have_parts_landed(view: StateView, task_id: str) -> bool:
    parts = view.parts(task_id)
    return any(view.commit_of(part) or _have_parts_landed(view, part) for part in parts)


def audit(workspace: GitWorkspace, view: StateView, lease: Lease, check_of: CheckOf) -> Audit:
    """Run every accepted task's check on the head, and undo the landing that broke one."""
    head, landings = view.head, view.landings()
    assert head is not None
    # A check that passed when the head landed needs no second run, unless its setup was stale.
    last = [] if workspace.settings.setup else [each for each in landings if each.head == head]
    green = {check_of(landing.task_id) for landing in last}
    for place, landing in enumerate(landings):
        check = check_of(landing.task_id)
        if check is None or check in green:
            continue
        if not (ran := workspace.check(check, head, is_exact=True)).passed:
            culprit = _first_red(workspace, check, landings[place:])
            workspace.repository.rewind(head, to=culprit.base)
            return Audit(
                lease_id=lease.id, red=ran, broken=landing.task_id, culprit=culprit.task_id
            )
        green.add(check)
    workspace.repository.require_at(head)
    return Audit(lease_id=lease.id)


def _first_red(workspace: GitWorkspace, check: Command, landings: list[Landing]) -> Landing:
    """Find by bisection the first landing at which the check fails. It fails at the last one."""

    def is_red(landing: Landing) -> bool:
        return not workspace.check(check, landing.head, is_exact=True).passed

    return landings[bisect_left(landings, True, hi=len(landings) - 1, key=is_red)]


def _message(task: Task, trailer: str) -> str:
    lines = Secrets().redact(task.brief).expandtabs(4).strip().splitlines()
    brief = "\n".join(map(printable, lines))  # `git log` would pass escapes on to the terminal
    whole = f"{task.id}: {brief}".removesuffix(": ")
    subject = shorten(whole.splitlines()[0], max(72, len(task.id) + 8), placeholder=" ...")
    body = "" if subject == whole else f"{brief}\n\n"
    return f"{subject}\n\n{body}Handrail-Task: {task.id}\n{trailer}\n"

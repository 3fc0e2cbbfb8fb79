"""Compare a run's branch with its base branch, for the reports and for a sync. This only reads."""

from pathlib import Path

from handrail.errors import InputError, printable
from handrail.models.events import Sync
from handrail.state import StateView
from handrail.views.review import Base
from handrail.workspace.git import WorkspaceError, git, items, line
from handrail.workspace.repository import Repository


def base_of(view: StateView, repo: Path | None) -> Base | None:
    """Return how far the base has moved, or None if the repository cannot say."""
    if not (repo and view.opened and (head := view.sync["tip"] if view.sync else view.head)):
        return None
    try:
        repository = Repository(repo, view.opened.run_id)
        name = _name_of_base(view, repository)
        if name == repository.branch or not (base := repository.commit(name)):
            return None
        commits = int(git(repo, "rev-list", "--count", f"{head}..{base}", "--"))
        both = _changed(repo, head, base) & _changed(repo, base, head) if commits else set()
    except (InputError, WorkspaceError, OSError):
        return None
    return Base(printable(name), commits, sorted(both))


def sync_for(view: StateView, repo: Path | None, onto: str) -> Sync | None:
    """Return what a sync has to do, or None if the run's work is on top of that commit already."""
    if not (repo and view.opened and view.head):
        raise InputError("the run has no workspace, so it has no commits to sync")
    repository = Repository(repo, view.opened.run_id)
    name = onto or _name_of_base(view, repository)
    if name == repository.branch or not (commit := repository.commit(name)):
        raise InputError(f"{repo} has no base called {name!r}; name one with --onto")
    tip = view.sync["tip"] if view.sync else view.head
    repository.require_at(tip)
    if repository.is_ancestor(commit, view.head):
        return None
    repository.require_not_checked_out()
    merged = [
        landing.task_id
        for landing in view.landings()
        if landing.head != view.start and repository.is_ancestor(landing.head, commit)
    ]
    return Sync(name=name, onto=commit, tip=tip, merged=merged)


def _name_of_base(view: StateView, repository: Repository) -> str:
    """Return the branch that the run began on. If it has none, the one that is checked out."""
    return view.base_name or repository.checked_out() or "HEAD"


def _changed(repo: Path, other: str, side: str) -> set[str]:
    """Return the files that `side` has changed since it parted from `other`."""
    parted = line(git(repo, "merge-base", other, side))
    listed = git(repo, "diff-tree", "-r", "-z", "--name-only", parted, side, "--")
    return {printable(path.decode(errors="replace")) for path in items(listed)}

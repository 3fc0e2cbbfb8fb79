"""Compare a run's branch with the branch that the user has checked out, for the reports."""

from pathlib import Path

from handrail.errors import printable
from handrail.state import StateView
from handrail.views.review import Base
from handrail.workspace.git import WorkspaceError, git, items, line


def base_of(view: StateView, repo: Path | None) -> Base | None:
    """Return how far the base has moved, or None if the repository cannot say. It only reads."""
    if not (repo and view.opened and (head := view.head)):
        return None
    try:
        name = line(git(repo, "rev-parse", "--abbrev-ref", "HEAD"))
        if name == view.opened.branch:
            return None
        commits = int(git(repo, "rev-list", "--count", f"{head}..HEAD", "--"))
        both = _changed(repo, head, "HEAD") & _changed(repo, "HEAD", head) if commits else set()
    except (WorkspaceError, OSError):
        return None
    return Base(printable(name), commits, sorted(both))


def _changed(repo: Path, other: str, side: str) -> set[str]:
    """Return the files that `side` has changed since it parted from `other`."""
    parted = line(git(repo, "merge-base", other, side))
    listed = git(repo, "diff-tree", "-r", "-z", "--name-only", parted, side, "--")
    return {printable(path.decode(errors="replace")) for path in items(listed)}

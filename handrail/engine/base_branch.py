"""Compare a run's branch with its base branch, for the reports and for a sync. This only reads."""

from collections.abc import Container, Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path

from handrail.errors import InputError, printable
from handrail.models import Change
from handrail.models.events import Sync
from handrail.state import StateView
from handrail.views.review import Base, Review
from handrail.workspace.git import WorkspaceError, git, items, line
from handrail.workspace.repository import Repository
from handrail.workspace.trees import Trees

_UNREADABLE = (InputError, WorkspaceError, OSError)
_WHOLE_FILES = "--unified=10000"
_REDO = "Look at the files again, and make each correction that they now lack."


def review_of(view: StateView, repo: Path | None) -> Review:
    return Review(view, _base_of(view, repo), moved_branch(view, repo), partial(_diff, repo))


def _diff(repo: Path | None, old: str, new: str) -> str | None:
    if repo:
        with suppress(*_UNREADABLE):
            # With whole files, a test that hides another of its name can be seen.
            return git(repo, "diff-tree", _WHOLE_FILES, old, new, "--").decode(errors="replace")
    return None


def moved_branch(view: StateView, repo: Path | None) -> str | None:
    """Return a sentence if someone has moved or deleted the branch of a run that has ended."""
    if repo and view.opened and (left_at := _tip(view)) and view.state["phase"] == "over":
        with suppress(*_UNREADABLE):
            if (tip := Repository(repo, view.opened.run_id).tip()) != left_at:
                where = f"is at {tip[:10]}" if tip else "has been deleted"
                return (
                    f"The branch {where}. The run left it at {left_at[:10]}, and reports on that."
                )
    return None


def _base_of(view: StateView, repo: Path | None) -> Base | None:
    """Return how far the base has moved, or None if the repository cannot say."""
    if not (repo and view.opened and (head := _tip(view))):
        return None
    try:
        repository = Repository(repo, view.opened.run_id)
        name = _name_of_base(view, repository)
        if name == repository.branch or not (base := repository.commit(name)):
            return None
        commits = int(git(repo, "rev-list", "--count", f"{head}..{base}", "--"))
        both = _changed(repo, head, base) & _changed(repo, base, head) if commits else set()
    except _UNREADABLE:
        return None
    return Base(printable(name), commits, sorted(both))


def sync_for(view: StateView, repo: Path | None, onto: str) -> Sync | None:
    """Return what a sync has to do, or None if the run's work is on top of that commit already."""
    if not (repo and view.opened and view.head and (tip := _tip(view))):
        raise InputError("the run has no workspace, so it has no commits to sync")
    repository = Repository(repo, view.opened.run_id)
    name = onto or _name_of_base(view, repository)
    if name == repository.branch or not (commit := repository.commit(name)):
        raise InputError(f"{repo} has no base called {name!r}; name one with --onto")
    repository.require_at(tip, then="sync again")
    start = view.start or view.head
    if repository.is_ancestor(start, commit) and repository.is_ancestor(commit, view.head):
        return None
    repository.require_not_checked_out(then="sync again")
    return Sync(name=name, onto=commit, tip=tip, merged=_merged(view, repository, start, commit))


def sync_for_retry(view: StateView, repo: Path | None, retried: Container[str]) -> Sync:
    """Return a sync on the same base, which begins at the first of these tasks to have landed."""
    if not (repo and view.opened and view.start and (tip := _tip(view))):
        raise InputError("the run began in a workspace, and must go on that way")
    repository = Repository(repo, view.opened.run_id)
    repository.require_at(tip, then="retry again")
    repository.require_not_checked_out(then="retry again")
    order = (landing.task_id for landing in view.landings())
    kept = list(takewhile(lambda task_id: task_id not in retried, order))
    return Sync(name=_name_of_base(view, repository), onto=view.start, tip=tip, kept=kept)


def outdated_in_base(view: StateView, repo: Path, sync: Sync) -> dict[str, str]:
    """Return a note for each landed task of which the new base has got an earlier version.

    Its edits are against the old base, so a merge would lose all that they undo of that version.
    """
    messages = _messages(repo, view.start or sync.onto, sync.onto)
    landed = {landing.task_id for landing in view.landings()} - {*sync.merged}
    return {
        event["task_id"]: f"{sync.name} has got an earlier version of this work. {_REDO}"
        for event in view.state["arrivals"]
        if "change" in event and event["task_id"] in landed
        if Change.model_validate(event["change"]).trailer.encode() in messages
    }


def _messages(repo: Path, start: str, base: str) -> bytes:
    return git(repo, "rev-list", "--format=%B", f"{start}..{base}", "--")


def _merged(view: StateView, repository: Repository, start: str, base: str) -> list[str]:
    """Return the tasks whose work the base has got, even if a person has edited it on the way."""
    messages = _messages(repository.path, start, base)
    first = _merged_as_they_are(view, repository, start, base)
    once_had = set(_once_in_base(view, repository, start, base))
    return [
        task_id
        for place, task_id in enumerate(landing.task_id for landing in view.landings())
        if place < first
        or task_id in once_had
        or ((edits := view.edits(task_id)) and edits.trailer.encode() in messages)
    ]


def _once_in_base(view: StateView, repository: Repository, start: str, base: str) -> Iterator[str]:
    """Yield the tasks whose edits the base had at the last sync, or just before a revert."""
    repo, is_continued = repository.path, repository.is_ancestor(start, base)
    trees = Trees(Path(line(git(repo, "rev-parse", "--absolute-git-dir"))))
    search = "--regexp-ignore-case", "--grep=revert", "--min-parents=1"
    reverts = git(repo, "rev-list", *search, f"{start}..{base}", "--").decode().split()
    undone = {f"{each}^": _changed(repo, f"{each}^", each) for each in reverts}
    for landing in view.landings():
        if edits := view.edits(landing.task_id):
            paths = set(map(printable, edits.files))
            commits = [before for before, changed in undone.items() if changed & paths]
            commits += [start] if is_continued and landing.head == landing.base else []
            if any(trees.tree(each, edits) == trees.tree_of(each) for each in commits):
                yield landing.task_id


def _merged_as_they_are(view: StateView, repository: Repository, start: str, base: str) -> int:
    """Count the first landings that the base has got by a merge, or by a squash with no edit."""
    landings, repo = view.landings(), repository.path
    theirs = _patch_ids(repo, git(repo, "rev-list", f"{start}..{base}", "--"))
    for count, landing in reversed(list(enumerate(landings, start=1))):
        so_far = f"{landing.head} {start}\n".encode()
        if landing.head != start and (
            repository.is_ancestor(landing.head, base) or theirs & _patch_ids(repo, so_far)
        ):
            return count
    return 0


def _patch_ids(repo: Path, commits: bytes) -> set[bytes]:
    """Hash the lines that each commit changes. A second id on its line stands for its parent."""
    patches = git(repo, "diff-tree", "--stdin", "--patch", "--unified=0", stdin=commits)
    listed = git(repo, "patch-id", "--stable", stdin=patches)
    return {each.split()[0] for each in listed.splitlines()}


def _tip(view: StateView) -> str | None:
    """Return the commit that the run's branch is at. During a sync, that is not the head."""
    return view.sync["tip"] if view.sync else view.head


def _name_of_base(view: StateView, repository: Repository) -> str:
    """Return the branch that the run began on. If it has none, the one that is checked out."""
    return view.base_name or repository.checked_out() or "HEAD"


def _changed(repo: Path, other: str, side: str) -> set[str]:
    """Return the files that `side` has changed since it parted from `other`."""
    parted = line(git(repo, "merge-base", other, side))
    listed = git(repo, "diff-tree", "-r", "-z", "--name-only", parted, side, "--")
    return {printable(path.decode(errors="replace")) for path in items(listed)}

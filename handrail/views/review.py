"""What a person should look at before merging a run's branch. Both reports begin with this."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from handrail.errors import first_few, plural
from handrail.models import PASSED, Entry, Kind, TaskStatus
from handrail.models.progress import UNCHANGED_TEXT
from handrail.models.values import as_text
from handrail.rules.dropped_edits import dropped_files
from handrail.state import StateView
from handrail.views.diffstat import FileStat, diffstat, total
from handrail.views.summary import unread_notes
from handrail.views.text import one_line


@dataclass(frozen=True)
class Base:
    """The branch that the run's work is to be merged into, as it is at this moment."""

    name: str
    commits: int
    """How many commits it has that the run's branch lacks."""
    files: list[str]
    """The files that those commits and the run have both changed."""

    @property
    def movement(self) -> str:
        if not self.commits:
            return "has no commit that the run's branch lacks"
        return f"has moved on by {plural(self.commits, 'commit')}"


@dataclass(frozen=True)
class TaskChange:
    """A task's commit on the run's branch."""

    task_id: str
    title: str
    commit: str
    files: list[FileStat]

    @property
    def stat(self) -> str:
        return total(self.files)


@dataclass(frozen=True)
class Note:
    task_id: str
    """Empty if the note is about no task."""
    text: str


@dataclass(frozen=True)
class Review:
    view: StateView
    base: Base | None
    """None if the run has no repository, or if that cannot be read from here."""
    moved_branch: str | None = None
    """A warning, if the branch is not where the run left it."""
    diff: Callable[[str, str], str | None] = lambda _old, _new: None
    """Gives git's diff of two commits, or None if the repository cannot be read from here."""

    @cached_property
    def changes(self) -> list[TaskChange]:
        """The commits on the run's branch, oldest first."""
        view, changes = self.view, []
        for landing in view.landings():
            task_id = landing.task_id
            if landing.head != landing.base and (change := view.change(task_id)):
                title = one_line(view.task(task_id).brief.strip().partition("\n")[0])
                # A merge or a hook can make the commit differ from the agent's edits.
                if diff := self.diff(landing.base, landing.head):
                    files = diffstat(diff)
                else:
                    files = diffstat(change.diff, {*change.files} - {*change.forbidden})
                changes.append(TaskChange(task_id, title, landing.head, files))
        return changes

    @property
    def total(self) -> str:
        start, head = self.view.start, self.view.head
        whole = self.diff(start, head) if start and head else None
        summed = (file for change in self.changes for file in change.files)
        files = summed if whole is None else diffstat(whole)
        return f"{plural(len(self.changes), 'commit')}, {total(files)}"

    @property
    def place(self) -> str:
        """Where the `changes` are."""
        return "Not on the branch until the sync ends" if self.view.sync else "On the branch"

    @cached_property
    def notes(self) -> dict[str, list[Note]]:
        """The reasons to look closer, by their label. A label with none is left out."""
        view = self.view
        idle = (name for name in view.task_ids if view.status(name) == TaskStatus.UNCHANGED)
        exempt = view.reopened.exempt_tests if view.reopened else []
        removed, cancelled = list(self._removed_commits()), self._cancellations()
        for note in removed:
            cancelled.pop(note.task_id, None)
        notes = {
            "moved branch": [Note("", self.moved_branch)] if self.moved_branch else [],
            "removed commit": removed,
            "dropped edit": list(self._dropped_edits()),
            "no commit": list(self._without_commit()),
            "redone in a sync": list(self._redone()),
            "unread note": [Note(*each) for each in unread_notes(self._ledger)],
            "edited test": list(self._edited_tests()),
            "open question": list(self._open_questions()),
            "flaky": list(self._flakes()),
            "exempt test": [Note("", one_line(first_few(exempt)))] if exempt else [],
            "cancelled": [Note(*each) for each in cancelled.items()],
            "unchanged": [Note(name, UNCHANGED_TEXT) for name in idle],
        }
        return {label: found for label, found in notes.items() if found}

    @cached_property
    def _ledger(self) -> list[Entry]:
        return self.view.ledger()

    def _removed_commits(self) -> Iterator[Note]:
        landed = (entry.task_id for entry in self._ledger if entry.kind == Kind.LANDED)
        for task_id in filter(None, dict.fromkeys(landed)):
            if self.view.status(task_id) == TaskStatus.CANCELLED:
                yield Note(
                    task_id, "it had landed, and was cancelled, so the branch lacks its work"
                )

    def _cancellations(self) -> dict[str, str]:
        entries = (entry for entry in self._ledger if entry.kind == Kind.CANCELLED)
        return {
            entry.task_id: one_line(entry.reason)
            for entry in entries
            if entry.task_id and self.view.status(entry.task_id) == TaskStatus.CANCELLED
        }

    def _dropped_edits(self) -> Iterator[Note]:
        view = self.view
        for task_id in view.task_ids if view.head else ():
            if view.status(task_id) in PASSED and (files := dropped_files(view, task_id)):
                yield Note(task_id, one_line(f"it passed without its edits to {first_few(files)}"))
                if (output := view.output(task_id)) not in (None, ""):
                    yield Note(task_id, f"its agent's last words: {one_line(as_text(output))}")

    def _without_commit(self) -> Iterator[Note]:
        for landing in self.view.landings():
            if landing.head == landing.base and self.view.edits(landing.task_id):
                yield Note(landing.task_id, "the base or an earlier task has the same edits")
        for entry in self._ledger:
            if entry.kind == Kind.SYNCED and entry.code == "merged" and entry.task_id:
                yield Note(entry.task_id, one_line(entry.reason))

    def _redone(self) -> Iterator[Note]:
        """Yield the tasks that a sync sent back, whose work a person may have read before."""
        syncing, causes = set[str](), dict[str, str]()
        for entry in self._ledger:
            if entry.kind == Kind.SYNCED:
                syncing = (
                    set() if entry.code == "moved" else {*syncing, *entry.data.get("tasks", ())}
                )
            elif entry.gate in ("landing", "audit") and entry.task_id in syncing:
                causes.setdefault(entry.task_id, one_line(entry.reason))
        for task_id, cause in causes.items():
            if self.view.status(task_id) in PASSED:
                yield Note(task_id, f"its agent was told: {cause}")

    def _edited_tests(self) -> Iterator[Note]:
        for change in self.changes:
            edited = (file for file in change.files if file.may_weaken_tests)
            yield from (Note(change.task_id, str(file)) for file in edited)

    def _open_questions(self) -> Iterator[Note]:
        for task_id in self.view.state["tasks"]:
            if work := self.view.work(self.view.progress(task_id).work):
                yield from (Note(task_id, one_line(text)) for text in work.open_questions)

    def _flakes(self) -> Iterator[Note]:
        seen = Counter(
            (entry.task_id or "", one_line(entry.reason.partition("\n")[0]).rstrip(":"))
            for entry in self._ledger
            if entry.kind == Kind.FLAKY
        )
        for (task_id, text), times in seen.items():
            yield Note(task_id, text + f" ({times} times)" * (times > 1))

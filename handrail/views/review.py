"""What a person should look at before merging a run's branch. Both reports begin with this."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from handrail.errors import plural
from handrail.models import TaskStatus
from handrail.models.progress import UNCHANGED_TEXT
from handrail.state import StateView
from handrail.views.diffstat import FileStat, diffstat, total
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

    @cached_property
    def changes(self) -> list[TaskChange]:
        """The commits on the run's branch, oldest first."""
        view, changes = self.view, []
        for task_id in (landing.task_id for landing in view.landings()):
            if (commit := view.commit_of(task_id)) and (change := view.change(task_id)):
                title = one_line(view.task(task_id).brief.strip().partition("\n")[0])
                changes.append(TaskChange(task_id, title, commit, diffstat(change)))
        return changes

    @property
    def total(self) -> str:
        files = (file for change in self.changes for file in change.files)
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
        notes = {
            "edited test": list(self._edited_tests()),
            "open question": list(self._open_questions()),
            "flaky": list(self._flakes()),
            "unchanged": [Note(name, UNCHANGED_TEXT) for name in idle],
        }
        return {label: found for label, found in notes.items() if found}

    def _edited_tests(self) -> Iterator[Note]:
        """A new test cannot weaken a check, so only those that were there before are named."""
        for change in self.changes:
            edited = (file for file in change.files if file.is_test and not file.is_new)
            yield from (Note(change.task_id, str(file)) for file in edited)

    def _open_questions(self) -> Iterator[Note]:
        for task_id in self.view.state["tasks"]:
            if work := self.view.work(self.view.progress(task_id).work):
                yield from (Note(task_id, one_line(text)) for text in work.open_questions)

    def _flakes(self) -> Iterator[Note]:
        entries = (entry for entry in self.view.state["ledger"] if entry["kind"] == "flaky")
        seen = Counter(
            (entry.get("task_id", ""), one_line(entry["reason"].partition("\n")[0]).rstrip(":"))
            for entry in entries
        )
        for (task_id, text), times in seen.items():
            yield Note(task_id, text + f" ({times} times)" * (times > 1))

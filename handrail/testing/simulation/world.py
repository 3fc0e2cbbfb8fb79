"""A repository and checks made of dicts. The real landing and audit work on them."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from handrail.process import Launcher
from handrail.runtime.repo.git import WorkspaceError
from handrail.state import Change, CheckRun, Workspace
from handrail.testing.simulation.mortal import Life

Files = dict[str, str]


def bug_for(check: str | None) -> str:
    """What turns that check red, in an output or in any file."""
    return f"<bug for {check}>"


def passes(check: str, *texts: str) -> bool:
    return not any(bug_for(check) in text for text in texts)


class Commit(NamedTuple):
    tree: str
    parent: str | None
    message: str


class FakeRepository:
    branch, start = "handrail/simulated", "start"

    def __init__(self, life: Life) -> None:
        self.tip = self.start
        self.commits = {self.start: Commit("{}", None, "")}
        self.checkouts: dict[Path, Files] = {}
        self.numbers = count(1)
        self._life = life

    def files(self, name: str) -> Files:
        """Of a commit, or of a tree, whose name is its files as JSON."""
        files: Files = json.loads(self.commits[name].tree if name in self.commits else name)
        return files

    def history(self) -> Iterator[str]:
        name = self.tip
        while parent := self.commits[name].parent:
            yield name
            name = parent

    def landed(self, head: str, trailer: str) -> str | None:
        tip = self.commits[self.tip]
        if tip.parent == head and trailer in tip.message.splitlines():
            return self.tip
        self.require_at(head)
        return None

    def require_at(self, *commits: str) -> None:
        if self.tip not in commits:
            raise WorkspaceError(f"the branch is at {self.tip}, and not at {commits[0]}")

    def advance(self, source: Path, commit: str) -> None:
        self._move(commit)

    def rewind(self, head: str, to: str) -> None:
        self.require_at(head, to)
        self._move(to)

    def _move(self, commit: str) -> None:
        self._life.risk_death()
        self.tip = commit
        self._life.risk_death()


class FakeTrees:
    gitdir = Path("trees")

    def __init__(self, repository: FakeRepository) -> None:
        self._repository = repository

    def tree(self, commit: str, change: Change | None) -> str | None:
        files, edits = self._repository.files(commit), json.loads(change.patch) if change else {}
        if any(files.get(path) != old for path, (old, _) in edits.items()):
            return None
        return (
            json.dumps(files | {path: new for path, (_, new) in edits.items()}) if edits else commit
        )

    def commit(self, tree: str, parent: str, message: str, author: str) -> str:
        name = f"commit-{next(self._repository.numbers)}"
        self._repository.commits[name] = Commit(tree, parent, message)
        return name


class FakeClone:
    def __init__(self, repository: FakeRepository) -> None:
        self._repository = repository
        self.path = Path(f"clone-{next(repository.numbers)}")

    def reset(self, commit: str, tree: str | None = None) -> None:
        self._repository.checkouts[self.path] = self._repository.files(tree or commit)

    def diff(self, old: str, new: str) -> str:
        return json.dumps(self._repository.files(new))

    def change(self, base: str, writes: object, is_forbidden: Callable[[str], bool]) -> Change:
        old, new = self._repository.files(base), self._repository.checkouts[self.path]
        edits = {path: text for path, text in sorted(new.items()) if old.get(path) != text}
        allowed = {path: (old.get(path), new[path]) for path in edits if not is_forbidden(path)}
        return Change(
            base=base,
            files=list(edits),
            forbidden=[path for path in edits if path not in allowed],
            digest=json.dumps(edits),
            diff=json.dumps(allowed),
            patch=json.dumps(allowed),
        )

    def holds(self, commit: str, text: str) -> bool:
        return False

    def begin_turn(self, *_: object) -> None:
        """Edits that do not land are not kept here."""

    def end_turn(self) -> None:
        """The same."""

    def unsaved_turn(self) -> None:
        """The same."""


@dataclass(frozen=True)
class FakeShell:
    repository: FakeRepository
    on_run: Callable[[str], None]
    launcher = Launcher("simulated")

    def run(self, command: str, cwd: Path, stdin: str = "") -> CheckRun:
        self.on_run(command)
        is_green = passes(command, stdin, *self.repository.checkouts.get(cwd, {}).values())
        return CheckRun(command=command, exit_code=0 if is_green else 1, output="")


class FakeWorkspace:
    def __init__(self, settings: Workspace, shell: FakeShell) -> None:
        self.settings, self.shell, self.repository = settings, shell, shell.repository
        self.for_agents = self.for_checks = self
        self.trees = FakeTrees(self.repository)

    @contextmanager
    def at(self, commit: str, change: Change | None = None) -> Iterator[FakeClone]:
        clone = FakeClone(self.repository)
        clone.reset(commit, self.trees.tree(commit, change))
        yield clone

    def check(
        self, command: str, commit: str, change: Change | None = None, is_exact: bool = False
    ) -> CheckRun:
        with self.at(commit, change) as clone:
            return self.shell.run(command, clone.path)

    def is_users(self, file: Path, writes: object) -> bool:
        return False

    def keep_unlanded(self, view: object) -> None:
        """Edits that do not land are not kept here."""

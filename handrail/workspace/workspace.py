"""The git workspace of a running session, and the saving of edits that did not land."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from handrail.address import Address
from handrail.errors import InputError
from handrail.models import PASSED, Change, CheckRun, Done, Goal, Receipt, Workspace
from handrail.process import Sandbox
from handrail.state import StateView
from handrail.threads import CancelScope, Stopped
from handrail.workspace.clones import Clone, Clones, SetupFailed
from handrail.workspace.commits import Hooked, Hooks
from handrail.workspace.junit import ReportingGuard
from handrail.workspace.merging import Drivers
from handrail.workspace.repository import Repository
from handrail.workspace.setup import copy_into, files_to_copy
from handrail.workspace.shell import Shell
from handrail.workspace.template import Template
from handrail.workspace.trees import Trees

ORIGIN = "origin"
"""The name of the file in a driver's home that holds the path of the repository."""

Command = str | ReportingGuard | Callable[[Clone], CheckRun]
"""What can check a clone: a shell command, a guard with a report, or a function."""

_UNSAVED = "Edits that turn {} left in its clone"
_UNLANDED = "Work of turn {} that did not land"
_TURN_IN_SUBJECT = re.compile(r"turn (.+)/\d+ ")


class GitWorkspace:
    """A run's repository and clones. A resume needs no clone: only the store and the branch."""

    def __init__(
        self,
        settings: Workspace,
        repository: Repository,
        home: Path,
        shell: Shell,
        goal: Goal,
        db: Address | None,
    ) -> None:
        self.settings, self.repository, self.shell, self._home = settings, repository, shell, home
        self._to_copy = files_to_copy(repository.checkout, settings.copy)
        home.mkdir(mode=0o700)
        (home / ORIGIN).write_bytes(bytes(repository.path))
        if settings.sandbox and not settings.wrapper:
            launcher = replace(shell.launcher, sandbox=self._sandbox(db))
            self.shell = replace(shell, launcher=launcher)
        template = Template.make(home / "template", repository, goal.all_globs(settings))
        if settings.guard_report:  # an agent that runs the guard itself leaves one
            template.ignore(f"/{os.path.normpath(settings.guard_report)}")
        drivers = Drivers.of(repository.checkout, repository.config)
        self.trees = Trees(shutil.copytree(template.gitdir, home / "trees"), drivers)
        self.guard: str | ReportingGuard | None = settings.guard
        self.exempt_tests: list[str] = []
        """The tests that the guard allows to fail."""
        self.user = repository.user
        self._hooks = Hooks.find(repository) if settings.hooks else None
        setup = self._set_up if settings.setup or self._to_copy else None
        self.for_agents = Clones(template, self.trees, settings.repo.name, setup)
        self.for_checks = self.for_agents.for_checks()

    def check(
        self, command: Command, commit: str, change: Change | None = None, is_exact: bool = False
    ) -> CheckRun:
        """Run a command in a clean clone. If the work broke the setup, return that failure."""
        try:
            with self.for_checks.at(commit, change, is_exact) as clone:
                if callable(command):
                    return command(clone)
                with suppress(Stopped):  # its process is gone then, so the clone can serve again
                    if isinstance(command, ReportingGuard):
                        return command.run(self.shell, clone.path)
                    return self.shell.run(command, clone.path)
            raise Stopped
        except SetupFailed as failed:
            if not failed.is_caused_by_edits:
                raise
            output = f"[this is the workspace's setup, in a new clone]\n{failed.ran.output}"
            return failed.ran.model_copy(update={"output": output})

    def run_hooks(self, base: str, change: Change | None, message: str) -> Hooked | None:
        """Run the user's hooks on a commit. Return None if there are none, or the setup fails."""
        files = set(change.files if change else ())
        with suppress(SetupFailed):  # a check will say why
            if self._hooks:
                with self.for_checks.at(base, change) as clone:
                    read = partial(clone.change, base, (), lambda path: path not in files)
                    return self._hooks.run(self.shell, clone, message, read)
        return None

    def is_user_file(self, file: Path, writes: Sequence[str]) -> bool:
        """Return whether the file is the user's, so that a write to it was meant for a clone."""
        return not file.is_relative_to(self._home) and self.repository.is_user_file(file, writes)

    def put_first_on_path(self, roots: Sequence[str]) -> None:
        """Put these folders of each clone first on `PYTHONPATH`."""
        launcher = self.shell.launcher
        both = sorted({*launcher.import_roots, *roots})
        self.shell = replace(self.shell, launcher=replace(launcher, import_roots=both))

    def under(self, cancel_scope: CancelScope) -> Self:
        """Return a workspace that shares these clones, and whose commands end with this scope."""
        other = copy(self)
        other.shell = replace(self.shell, cancel_scope=cancel_scope)
        other.for_agents = self.for_agents.set_up_by(other._set_up)
        other.for_checks = self.for_checks.set_up_by(other._set_up)
        return other

    def keep_unlanded(self, view: StateView) -> None:
        """Save under refs the recorded edits that did not land. Call it when the session ends."""
        kept = {subject: ref for ref, subject in self.repository.kept().items()}
        for receipt in _unlanded_receipts(view):
            if _UNLANDED.format(receipt.lease_id) not in kept:
                keep_receipt(receipt, self.trees, self.repository)
        # Work that was waiting when an earlier session ended may have landed since.
        landed = (view.progress(each.task_id).edits for each in view.landings() if kept)
        subjects = (_UNLANDED.format(view.receipt(at).lease_id) for at in filter(None, landed))
        self.repository.drop_kept([kept[subject] for subject in subjects if subject in kept])

    def _set_up(self, clone: Clone) -> None:
        copy_into(clone.path, self._to_copy)
        clone.setup.note_copied(self._to_copy)
        with clone.being_set_up(command := self.settings.setup):
            if command and not (ran := self.shell.run(command, clone.path)).passed:
                raise SetupFailed(ran)

    def _sandbox(self, db: Address | None) -> Sandbox:
        repository = self.repository
        read_only = {
            self._home: "the run's clones",
            repository.checkout.resolve(): "your checkout",
            repository.own("objects").parent.resolve(): "your repository",
        }
        if isinstance(db, Path):
            beside = (db.with_name(db.name + end) for end in ("", "-wal", "-shm", "-journal"))
            read_only |= dict.fromkeys(beside, "the run's database")
        for path in self.settings.writable:
            for place, name in read_only.items():
                if path.is_relative_to(place) or place.is_relative_to(path):
                    raise InputError(
                        f"the workspace's writable path {path} overlaps {name}, {place}, which "
                        "no agent may write to; name a path outside it"
                    )
            if not path.exists():
                path.mkdir(parents=True)
        return Sandbox.with_caches(self._home, [*read_only], self.settings.writable)


def tasks_with_kept_edits(repository: Repository) -> list[str]:
    turns = (_TURN_IN_SUBJECT.search(subject) for subject in repository.kept().values())
    return sorted({turn[1] for turn in turns if turn})


def keep_unsaved(clone: Clone, repository: Repository) -> None:
    """Save under a ref the edits of a turn that failed, left its `writes` or was cancelled."""
    if turn := clone.unsaved_turn():
        if tree := clone.snapshot():
            subject = _UNSAVED.format(turn.lease_id)
            commit = Trees(clone.gitdir).commit(tree, turn.base, subject, turn.role)
            repository.keep(clone.gitdir, commit, turn.lease_id, tree)
        clone.end_turn()


def keep_receipt(receipt: Receipt, trees: Trees, repository: Repository) -> None:
    """Save the receipt's edits as a commit under a ref."""
    change = receipt.change
    if change and (tree := trees.tree(change.base, change)) and tree != change.base:
        commit = trees.commit(tree, change.base, _UNLANDED.format(receipt.lease_id), receipt.role)
        repository.keep(trees.gitdir, commit, receipt.lease_id, tree)


def _unlanded_receipts(view: StateView) -> Iterator[Receipt]:
    for index, stored in enumerate(view.state["arrivals"]):
        if not stored.get("change", {}).get("files"):
            continue
        receipt = view.receipt(index)
        progress = view.progress(receipt.task_id)
        if index == progress.edits:
            is_unlanded = progress.status not in PASSED
        else:  # earlier edits went into the next turn, unless they did not apply there
            latest = view.edits(receipt.task_id)
            is_carried = latest and {*stored["change"]["files"]} <= {*latest.files}
            is_unlanded = isinstance(receipt.returned, Done) or not is_carried
        if is_unlanded:
            yield receipt

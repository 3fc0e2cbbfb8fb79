"""Make a landing's commit as the user's own would be: its message, its author and its hooks."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from shlex import join
from textwrap import shorten
from typing import NamedTuple

from handrail.errors import printable
from handrail.models import Change, CheckRun, Task
from handrail.secrets import Secrets
from handrail.workspace.clones import Clone
from handrail.workspace.git import COMMIT_HOOKS, git, is_at_least, items, line
from handrail.workspace.repository import Repository
from handrail.workspace.settings import is_on
from handrail.workspace.shell import Shell

_FIRST_WITH_HOOKS_IN_CONFIG = [2, 54]
_MESSAGE_FILE = ".git/COMMIT_EDITMSG"
_ARGUMENTS = {"prepare-commit-msg": [_MESSAGE_FILE, "message"], "commit-msg": [_MESSAGE_FILE]}
_SUBJECT_WIDTH = 72
_ADD_REPAIRS = "if git diff --quiet; then exit 1; fi; git add --update"


def commit_message(template: str | None, task: Task, role: str) -> str:
    """Return a task's message, without handrail's trailers."""
    lines = Secrets().redact(task.brief).expandtabs(4).strip().splitlines()
    brief = "\n".join(map(printable, lines))  # `git log` would pass escapes on to the terminal
    title, _, rest = brief.partition("\n")
    if template:
        values = {"id": task.id, "role": role, "title": title or task.id, "brief": brief}
        return re.sub(r"\{(\w+)\}", lambda found: values[found[1]], template).strip()
    in_full = " ".join(f"{task.id}: {title}".removesuffix(": ").split())
    subject = shorten(in_full, max(_SUBJECT_WIDTH, len(task.id) + 8), placeholder=" ...")
    body = rest.lstrip("\n") if subject == in_full else brief
    return f"{subject}\n\n{body}".strip()


def with_trailers(message: str, *trailers: str) -> str:
    """Add trailers to a message, in one paragraph with any that it ends with."""
    _, has_body, last = message.strip().rpartition("\n\n")
    has_trailers = has_body and all(re.match(r"[\w-]+: ", each) for each in last.splitlines())
    return "\n".join([message.strip(), *([] if has_trailers else [""]), *trailers, ""])


class Hooked(NamedTuple):
    """What the hooks made of a commit."""

    ran: CheckRun
    message: str
    change: Change | None
    """The commit's edits, with any that a hook made to the same files, as a formatter does."""


@dataclass(frozen=True)
class Hooks:
    """The user's commit hooks. They are read from the checkout, so no agent can change them."""

    commands: list[tuple[str, str]]
    """Each hook's event and shell command, in the order in which git runs them."""

    @classmethod
    def find(cls, repository: Repository) -> "Hooks | None":
        named = git(repository.path, "rev-parse", "--git-path", "hooks", settings=())
        folder, commands = repository.path / line(named), []
        for event in COMMIT_HOOKS:
            if not is_on(repository.config, f"hook.{event}.enabled", default=True):
                continue
            programs = _hooks_in_config(repository, event)
            if (file := folder / event).is_file() and os.access(file, os.X_OK):
                programs.append([str(file)])
            commands += [(event, join([*each, *_ARGUMENTS.get(event, [])])) for each in programs]
        return cls(commands) if commands else None

    def run(
        self, shell: Shell, clone: Clone, message: str, read_change: Callable[[], Change]
    ) -> Hooked:
        """Run the hooks in a clone whose index has the commit's files, as `git commit` would."""
        (file := clone.path / _MESSAGE_FILE).write_text(f"{message}\n", encoding="utf-8")
        variables = {**shell.launcher.env, "GIT_INDEX_FILE": ".git/index", "GIT_EDITOR": ":"}
        shell = replace(shell, launcher=replace(shell.launcher, env=variables))
        for event, command in self.commands:
            ran = shell.run(command, clone.path)
            # A hook that has repaired files may fail, so that a person adds them and tries again.
            if not ran.passed and shell.run(_ADD_REPAIRS, clone.path).passed:
                ran = shell.run(command, clone.path)
            ran = ran.model_copy(update={"command": event})
            if not ran.passed:
                return Hooked(ran, message, None)
        is_plain = file.resolve() == clone.path.resolve() / _MESSAGE_FILE and file.is_file()
        edited = file.read_text(encoding="utf-8", errors="replace") if is_plain else message
        own = set(message.splitlines())
        kept = (each for each in edited.splitlines() if each in own or not each.startswith("#"))
        change = read_change() if "pre-commit" in dict(self.commands) else None
        return Hooked(ran, Secrets().redact("\n".join(kept).strip()) or message, change)


def _hooks_in_config(repository: Repository, event: str) -> list[list[str]]:
    """Return the programs that the `hook.NAME.command` settings give for an event."""
    if not is_at_least(_FIRST_WITH_HOOKS_IN_CONFIG):
        return []
    listed = git(repository.path, "hook", "list", "-z", event, max_exit_code=1, settings=())
    # The entries for a disabled hook and for a file are more than a name, so they match nothing.
    found = (repository.config.get(f"hook.{os.fsdecode(name)}.command") for name in items(listed))
    arguments = ' "$@"' if event in _ARGUMENTS else ""
    return [["sh", "-c", command + arguments, event] for command in found if command]

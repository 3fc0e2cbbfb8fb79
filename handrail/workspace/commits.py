"""Make a landing's commit as the user's own would be: its message, its author and its hooks."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from shlex import quote
from textwrap import shorten
from typing import NamedTuple

from handrail.errors import printable
from handrail.models import Change, CheckRun, Task
from handrail.secrets import Secrets
from handrail.workspace.clones import Clone
from handrail.workspace.shell import Shell

HOOKS = ("pre-commit", "prepare-commit-msg", "commit-msg")
"""The hooks that decide about a commit. Those that follow one may push or announce it."""

_MESSAGE_FILE = ".git/COMMIT_EDITMSG"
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

    files: dict[str, Path]

    @classmethod
    def find(cls, folder: Path) -> "Hooks | None":
        found = {name: folder / name for name in HOOKS}
        files = {name: f for name, f in found.items() if f.is_file() and os.access(f, os.X_OK)}
        return cls(files) if files else None

    def run(
        self, shell: Shell, clone: Clone, message: str, read_change: Callable[[], Change]
    ) -> Hooked:
        """Run the hooks in a clone whose index has the commit's files, as `git commit` would."""
        (file := clone.path / _MESSAGE_FILE).write_text(f"{message}\n", encoding="utf-8")
        arguments = {"pre-commit": "", "prepare-commit-msg": f"{_MESSAGE_FILE} message"}
        variables = {**shell.launcher.env, "GIT_INDEX_FILE": ".git/index", "GIT_EDITOR": ":"}
        shell = replace(shell, launcher=replace(shell.launcher, env=variables))
        for name, hook in self.files.items():
            command = f"{quote(str(hook))} {arguments.get(name, _MESSAGE_FILE)}"
            ran = shell.run(command, clone.path)
            # A hook that has repaired files may fail, so that a person adds them and tries again.
            if not ran.passed and shell.run(_ADD_REPAIRS, clone.path).passed:
                ran = shell.run(command, clone.path)
            ran = ran.model_copy(update={"command": name})
            if not ran.passed:
                return Hooked(ran, message, None)
        is_plain = file.resolve() == clone.path.resolve() / _MESSAGE_FILE and file.is_file()
        edited = file.read_text(encoding="utf-8", errors="replace") if is_plain else message
        own = set(message.splitlines())
        kept = (each for each in edited.splitlines() if each in own or not each.startswith("#"))
        change = read_change() if "pre-commit" in self.files else None
        return Hooked(ran, Secrets().redact("\n".join(kept).strip()) or message, change)

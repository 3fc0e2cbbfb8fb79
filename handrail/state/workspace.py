"""The git repository that a team works on."""

import warnings
from pathlib import Path
from typing import Annotated

from pydantic import Field, field_validator

from handrail.keys import URL_PASSWORD, without_login
from handrail.state.record import Authored, OneOrMany, Text, Words
from handrail.state.scopes import Globs

# pydantic has a deprecated method of that name, which the field takes the place of.
warnings.filterwarnings("ignore", 'Field name "copy" in "Workspace" shadows')


class Workspace(Authored):
    """Work starts from the repository's `HEAD`, and lands on the branch `handrail/<run id>`."""

    repo: Path = Path()
    """The repository's top folder."""
    protected: Globs = Field(default_factory=list)
    """Files that no task may change, whatever its `writes`."""
    setup: Text | None = None
    """A shell command that prepares each private clone, and again if what it reads has changed."""
    copy: Globs = Field(default_factory=list)  # type: ignore[assignment]
    """Ignored files of the checkout, such as `.env`, to put in each clone. They never land."""
    guard: Text | None = None
    """A shell command that must stay green after every landing."""
    sandbox: bool = True
    """Whether what starts in a clone can write only there, to its own temp folder and to caches."""
    writable: Annotated[list[Path], OneOrMany] = Field(default_factory=list)
    """More paths that the sandbox lets it write to. One that is missing is made as a folder."""
    wrapper: Words = Field(default_factory=list)
    """A command, such as bubblewrap, around all that runs in `{workdir}`. It replaces `sandbox`."""
    remote: Text | None = None
    """A git remote's name or URL, from which workers fetch `HEAD`. By default the store has it."""

    @field_validator("remote")
    @classmethod
    def _with_no_login(cls, remote: str | None) -> str | None:
        if remote and (URL_PASSWORD.search(remote) or without_login(remote) != remote):
            raise ValueError("it holds a login, and is stored; workers use their own credentials")
        return remote

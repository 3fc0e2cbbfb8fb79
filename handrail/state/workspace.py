"""The git repository that a team works on."""

from pathlib import Path

from pydantic import Field, field_validator

from handrail.keys import URL_PASSWORD, without_login
from handrail.state.record import Authored, Text, Words
from handrail.state.scopes import Globs


class Workspace(Authored):
    """Work starts from the repository's `HEAD`, and lands on the branch `handrail/<run id>`."""

    repo: Path = Path()
    """The repository's top folder."""
    protected: Globs = Field(default_factory=list)
    """Files that no task may change, whatever its `writes`."""
    setup: Text | None = None
    """A shell command that prepares each private clone, once."""
    guard: Text | None = None
    """A shell command that must stay green after every landing."""
    wrapper: Words = Field(default_factory=list)
    """A command, such as bubblewrap, that goes in front of all that run in a clone, `{workdir}`."""
    remote: Text | None = None
    """A git remote's name or URL, from which workers fetch `HEAD`. By default the store has it."""

    @field_validator("remote")
    @classmethod
    def _with_no_login(cls, remote: str | None) -> str | None:
        if remote and (URL_PASSWORD.search(remote) or without_login(remote) != remote):
            raise ValueError("it holds a login, and is stored; workers use their own credentials")
        return remote

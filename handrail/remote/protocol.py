"""What a driver and a worker say to each other, and how they check that their teams match."""

import json
import os
from hashlib import blake2b
from importlib.metadata import version
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import Field, ValidationError

from handrail.errors import InputError
from handrail.models import CodingCli, Json, Limits, Record, Role, RunReason, Workspace
from handrail.models.base import Name, UserRecord, explain
from handrail.models.role import RoleSettings
from handrail.state import Roster

VERSION = version("handrail")


class TurnRequest(Record):
    """An activity's input."""

    version: str
    run_id: str
    driver: str
    """Its mark."""
    db: str
    """As it may be shown."""
    sqlite_host: str | None = None
    ticket: str
    checkpoint: str
    """One that holds the lease."""
    trace: dict[str, str] = Field(default_factory=dict)


class Reply(Record):
    """An activity's result. Once it is `recorded`, the worker has ended the order too."""

    worker: str
    ending: Literal["recorded", "halted", "cut", "trouble"]
    """The run is `halted`, the turn was `cut` short, or it met `provider_error` that may pass."""
    detail: str = ""
    reason: RunReason = RunReason.EXECUTOR
    """Of a halt."""


class StartCommit(Record):
    """What it takes, beside the commits, to make clones like those of the driver."""

    name: str
    start: str
    remote: str | None
    """Where `start` is. With none, it is in the store."""
    hashing: str
    files: dict[str, str]
    """Of the git folder: the tags, and what is shallow or excluded."""
    filters: list[str] = Field(default_factory=list)
    """The names of those in use. But for `lfs`, a worker needs them in a checkout of its own."""
    import_roots: list[str]


class RunSettings(Record):
    """What a driver puts in the store for its workers, as it opens the run."""

    limits: Limits
    team: Json
    seed: StartCommit | None


class WorkerDied(Exception):
    """Its heartbeats have stopped."""


class IdTaken(Exception):
    """The turn's id is that of an activity which will not do it, such as another database's."""


class Unreachable(Exception):
    """Temporal has given no answer, so the activity may or may not be running."""


_OF_A_ROLE = RoleSettings.model_fields.keys() - {"max_steps", "max_usd", "task_queue"}


def team_fingerprint(roster: Roster, workspace: Workspace | None) -> Json:
    """A digest of each setting, by its name in a spec. One may hold a key."""
    shared = roster.shared.schema
    settings: Json = {
        "roles": sorted(roster.roles),
        "orchestration": roster.orchestration and roster.orchestration.model_dump(mode="json"),
        "shared": sorted(shared.__annotations__) if shared else [],
        "workspace": workspace is not None,
    }
    if workspace:
        settings["workspace.protected"] = workspace.protected
        settings["workspace.setup"] = workspace.setup
        settings["workspace.copy"] = workspace.copy
        settings["workspace.wrapper"] = _words(workspace.wrapper)
    for role in roster.roles.values():
        settings |= {f"roles.{role.id}.{name}": value for name, value in _of_a_role(role).items()}
    return {
        name: blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=6).hexdigest()
        for name, value in settings.items()
    }


def require_same_team(ours: Json, theirs: Json) -> None:
    if differing := [name for name in theirs if ours.get(name) != theirs[name]]:
        named = differing[:1] if differing[0] in ("roles", "workspace") else differing[:5]
        raise InputError(f"it has a different spec or team: they differ in {', '.join(named)}")


def _of_a_role(role: Role) -> Json:
    signature = role.signature()
    return role.model_dump(mode="json", include=_OF_A_ROLE) | {
        "agent": _agent(role, signature.model),
        "skill": signature.skill,
        "tools": list(map(_name, role.tools)),
        "output": role.output and sorted(role.output.model_fields),
    }


def _agent(role: Role, model: str | None) -> object:
    if isinstance(role.agent, CodingCli):
        return [model, *_words(role.agent.args)]
    return _words(role.agent) if role.is_command else model or _name(role.agent)


def _words(words: Any) -> list[str]:
    """Where a program or a script is installed is each machine's own affair."""
    texts = map(os.fspath, words)
    return [PurePath(text).name if text.startswith("/") else text for text in texts]


def _name(thing: object) -> str:
    name = getattr(thing, "__name__", None) or getattr(thing, "name", None)
    return name if isinstance(name, str) else type(thing).__name__


_FORM = "temporal://HOST:PORT/NAMESPACE"
_USUAL_PORT = 7233


class Options(UserRecord):
    """The URL's query."""

    task_queue: Name = "handrail"
    """For the roles that name none."""
    heartbeat_seconds: Annotated[float, Field(ge=1, le=3600)] = 10
    """A worker that is silent for this long is taken for dead."""


class Endpoint(Record):
    url: str
    target: str
    namespace: str
    """Empty for that of Temporal's client configuration."""
    options: Options

    @classmethod
    def parse(cls, url: str) -> Self:
        try:
            parts = urlsplit(url := str(url).strip())
            port = parts.port
        except ValueError:
            raise InputError(f"executor must have the form {_FORM}") from None
        if parts.scheme != "temporal" or not parts.hostname:
            raise InputError(f"executor must have the form {_FORM}; leave it out for local turns")
        if "@" in url:
            raise InputError("executor takes no login; set TEMPORAL_API_KEY, or use a profile")
        try:
            options = Options.model_validate(dict(parse_qsl(parts.query, keep_blank_values=True)))
        except ValidationError as error:
            raise InputError(f"executor: {explain(error)}") from None
        target = parts.netloc if port else f"{parts.netloc.rstrip(':')}:{_USUAL_PORT}"
        return cls(
            url=url, target=target, namespace=unquote(parts.path.strip("/")), options=options
        )

    def queue_of(self, role: Role) -> str:
        return role.task_queue or self.options.task_queue

    def __str__(self) -> str:
        return self.url.partition("?")[0]

"""The messages between a driver and its workers, the check that their teams match, and the URL."""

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
Ending = Literal["recorded", "halted", "cut", "trouble"]

_COMPARED_FIELDS = RoleSettings.model_fields.keys() - {"max_steps", "max_usd", "task_queue"}
_FORM = "temporal://HOST:PORT/NAMESPACE"
_DEFAULT_PORT = 7233


class Options(UserRecord):
    """The options in the query string of an executor's URL."""

    task_queue: Name = "handrail"
    """The task queue of the roles that do not name one."""
    heartbeat_seconds: Annotated[float, Field(ge=1, le=3600)] = 10
    """A worker that is silent for this long is considered dead."""


class Endpoint(Record):
    """A parsed `temporal://` URL."""

    url: str
    target: str
    namespace: str
    """If this is empty, the namespace comes from Temporal's client configuration."""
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
        target = parts.netloc if port else f"{parts.netloc.rstrip(':')}:{_DEFAULT_PORT}"
        namespace = unquote(parts.path.strip("/"))
        return cls(url=url, target=target, namespace=namespace, options=options)

    def queue_of(self, role: Role) -> str:
        return role.task_queue or self.options.task_queue

    def __str__(self) -> str:
        return self.url.partition("?")[0]


class TurnRequest(Record):
    """The input of a Temporal activity, which asks a worker to take one turn."""

    version: str
    run_id: str
    driver: str
    """The driver's unique mark."""
    db: str
    """The database's address, without its password."""
    sqlite_host: str | None = None
    ticket: str
    checkpoint: str
    """The id of a checkpoint whose state has the turn's lease."""
    trace: dict[str, str] = Field(default_factory=dict)


class Reply(Record):
    """The result of a Temporal activity."""

    worker: str
    ending: Ending
    """`recorded`: the result is in the journal, and the worker has ended the order. `halted`: the
    run must stop. `cut`: the turn was interrupted. `trouble`: it met an error that may pass.
    """
    detail: str = ""
    reason: RunReason = RunReason.EXECUTOR
    """Why the run must stop, if it must."""


class StartCommit(Record):
    """What a worker needs, besides the commits, to make clones like the driver's."""

    name: str
    start: str
    remote: str | None
    """The remote to fetch `start` from. If it is None, the commit is in the store."""
    hashing: str
    files: dict[str, str]
    """Files of the git folder, by name: the tags, the shallow commits and the excludes."""
    filters: list[str] = Field(default_factory=list)
    """The git filters in use. Except for `lfs`, a worker needs each set up in its own checkout."""
    import_roots: list[str]


class RunSettings(Record):
    """What a driver stores for its workers when it opens the run."""

    limits: Limits
    team: Json
    seed: StartCommit | None
    stream: Json | None = None
    """The arguments of `Run.stream`, if the run has a reader."""


class WorkerDied(Exception):
    """The worker has stopped sending heartbeats."""


class IdTaken(Exception):
    """Another activity has the lease's id, such as one for a run in another database."""


class Unreachable(Exception):
    """Temporal has given no answer, so the activity may or may not be running."""


def team_fingerprint(roster: Roster, workspace: Workspace | None) -> Json:
    """Return a hash of each setting, by its name in a spec. The values may hold secrets."""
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
        settings["workspace.wrapper"] = _portable_command(workspace.wrapper)
    for role in roster.roles.values():
        for name, value in _role_settings(role).items():
            settings[f"roles.{role.id}.{name}"] = value
    return {
        name: blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=6).hexdigest()
        for name, value in settings.items()
    }


def require_same_team(ours: Json, theirs: Json) -> None:
    if differing := [name for name in theirs if ours.get(name) != theirs[name]]:
        named = differing[:1] if differing[0] in ("roles", "workspace") else differing[:5]
        raise InputError(f"it has a different spec or team: they differ in {', '.join(named)}")


def _role_settings(role: Role) -> Json:
    signature = role.signature()
    return role.model_dump(mode="json", include=_COMPARED_FIELDS) | {
        "agent": _agent_identity(role, signature.model),
        "skill": signature.skill,
        "tools": list(map(_name, role.tools)),
        "output": role.output and sorted(role.output.model_fields),
    }


def _agent_identity(role: Role, model: str | None) -> object:
    if isinstance(role.agent, CodingCli):
        return [model, *_portable_command(role.agent.args)]
    return _portable_command(role.agent) if role.is_command else model or _name(role.agent)


def _portable_command(words: Any) -> list[str]:
    """Return a command without the folders of absolute paths, which differ between machines."""
    texts = map(os.fspath, words)
    return [PurePath(text).name if text.startswith("/") else text for text in texts]


def _name(thing: object) -> str:
    name = getattr(thing, "__name__", None) or getattr(thing, "name", None)
    return name if isinstance(name, str) else type(thing).__name__

"""Whether a worker has the team that its run has. Tasks and limits are always the run's own."""

import json
import os
from hashlib import blake2b
from pathlib import PurePath
from typing import Any

from handrail.errors import InputError
from handrail.state import CodingCli, Json, Role, Roster, Workspace
from handrail.state.role import RoleSettings

_OF_A_ROLE = RoleSettings.model_fields.keys() - {"max_steps", "max_usd", "task_queue"}


def likeness(roster: Roster, workspace: Workspace | None) -> Json:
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


def require_alike(ours: Json, theirs: Json) -> None:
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

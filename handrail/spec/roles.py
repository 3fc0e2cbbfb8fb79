"""From a spec's role to a `Role`."""

import os
import pkgutil
import re
import shutil
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from handrail.errors import InputError
from handrail.spec.schema import RoleSpec, SpecFile
from handrail.spec.skills import read_skill
from handrail.state import CodingCli, Json, Role, Skill
from handrail.state.record import explain, spelling
from handrail.state.role import CliName, RoleSettings
from handrail.state.roster import role_called


def completed(spec: SpecFile, folder: Path, agent: str | None) -> list[RoleSpec]:
    """The spec's roles with their skills read, and with this agent where they have none."""
    roles = []
    for role in spec.listed:
        try:
            skill = role.skill and read_skill(role.skill, folder)
        except InputError as error:
            raise InputError(f"the skill of role {role.agent_id!r}: {error}") from None
        given = _agent_called(agent, folder) if agent is not None and not role.agents else {}
        roles.append(role.model_copy(update={"skill": skill, **given}))
    return roles


def roles_of(spec: SpecFile, folder: Path) -> list[Role]:
    effort = spec.default_reasoning_effort or spec.reasoning_effort
    roles = [_role(role, folder, effort) for role in spec.roles]
    return [
        role.model_copy(
            update={
                key: [role_called(name, roles) or name for name in getattr(role, key)]
                for key in ("transfers_to", "messages_to")
            }
        )
        for role in roles
    ]


def _role(spec: RoleSpec, folder: Path, effort: str | None) -> Role:
    agent: Any = spec.model or (... if spec.command is None else spec.command)
    if spec.cli:
        agent = CodingCli(
            name=spec.cli, model=spec.model, program=spec.cli_program, args=spec.cli_args
        )
    role_id = spec.role_id or spec.lane_id or spec.agent_id
    lane_id = spec.lane_id or role_id
    is_called_reviewer = "reviewer" in map(spelling, (spec.agent_id, role_id, lane_id))
    settings = {name: getattr(spec, name) for name in RoleSettings.model_fields} | {
        "role_id": role_id,
        "lane_id": lane_id,
        "scope": spec.scope.strip() or spec.agent_scope.strip() or spec.responsibility.strip(),
        "hints": spec.hints or spec.handoff or spec.handoff_hints or spec.interaction_hints,
        "reasoning_effort": spec.reasoning_effort or effort,
    }
    if is_called_reviewer and "lane" not in spec.model_fields_set:
        settings["lane"] = "reviewer"
    skill: Any = spec.skill
    return Role(
        id=spec.agent_id,
        agent=imported(spec.python, folder) if spec.python else agent,
        skill=skill and Skill(name=skill.name, text=skill.text),
        output=imported(spec.output, folder) if spec.output else None,
        tools=[imported(name, folder) for name in spec.tools],
        gates=[imported(name, folder) for name in spec.gates],
        **settings,
    )


def _agent_called(text: str, folder: Path) -> Json:
    """`codex`, `claude`, `module:function`, `provider:model`, or else a command."""
    if (text := text.strip()).lower() in get_args(CliName):
        return {"cli": text.lower()}
    if named := re.fullmatch(r"([\w-]+)[\w.]*:\S+", text):
        places = [str(folder), *sys.path]
        is_module = PathFinder.find_spec(named[1], places)
        is_provider = PathFinder.find_spec(f"langchain_{named[1]}", places)
        return {"python" if is_module and not is_provider else "model": text}
    try:
        words = RoleSpec(agent_id="any", command=text).command
    except ValidationError as error:
        raise InputError(f"--agent: {explain(error).removeprefix('command: ')}") from None
    if not words:
        raise InputError("--agent must not be blank")
    if Path(words[0][:255]).is_file() and not shutil.which(words[0]):
        words[0] = os.path.join(".", words[0])  # noqa: PTH118 (`Path` would drop the dot)
    return {"command": [_from_here(word, folder) for word in words[:2]] + words[2:]}


def _from_here(word: str, folder: Path) -> str:
    """It was typed in the current folder, and a command's paths start from the spec's."""
    is_path = re.search(r"[./]", word) and os.path.isfile(word)  # noqa: PTH113 (it may be long)
    return str(Path(word).absolute()) if is_path and Path.cwd() != folder else word


def imported(name: str, folder: Path) -> Any:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    # The folder is often the user's checkout, which must not gain a __pycache__.
    writes_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:  # importing runs the user's module
        raise InputError(f"cannot import {name!r}: {type(error).__name__}: {error}") from None
    finally:
        sys.dont_write_bytecode = writes_bytecode

"""From a spec's role to a `Role`."""

import json
import os
import pkgutil
import re
import shutil
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from itertools import product
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from handrail.errors import InputError
from handrail.models import CodingCli, Json, Role, Skill
from handrail.models.base import MAX_GOAL_BYTES, explain, normalize_name
from handrail.models.role import CliName, RoleSettings
from handrail.spec.formats import text_of
from handrail.spec.schema import RoleSpec, SkillSpec, SpecFile
from handrail.spec.yaml_reader import HINT_KEYS, SCOPE_KEYS
from handrail.state.roster import role_called

_WITHOUT_EFFECT = {
    ("worker_turn_command", "worker_loop_command"): (
        "handrail starts each turn itself, and runs only a role's `command` or --agent"
    ),
    ("tick_rounds", "tick_sleep_seconds"): "a role gets a turn when there is work for it",
    ("role_profile_ref",): "it is only a label, and `role_profile` is what the agent is given",
    ("workspace", "project"): (
        "all roles work on the spec's `workspace.repo`, or with none in the spec's folder"
    ),
}


def completed(spec: SpecFile, folder: Path, agent: str | None) -> list[RoleSpec]:
    """The spec's roles with their skills read, and with this agent where they have none."""
    roles, size = [], 0
    for role in spec.listed:
        try:
            named = role.skill or _skill_in(role.role_profile or {})
            skill = named and read_skill(named, folder)
            if skill and (size := size + len(skill.text)) > MAX_GOAL_BYTES:
                raise InputError(f"all skills together may have {MAX_GOAL_BYTES:,} bytes")
        except InputError as error:
            raise InputError(f"the skill of role {role.agent_id!r}: {error}") from None
        given = _agent_called(agent, folder) if agent is not None and not role.agents else {}
        roles.append(role.model_copy(update={"skill": skill, **given}))
    return roles


def _skill_in(profile: Json) -> SkillSpec | None:
    keys = {
        key: profile[key] for key in ("required_skill", "worker_skill_source") if key in profile
    }
    return SkillSpec.model_validate(keys) if keys else None


def without_effect(roles: list[RoleSpec]) -> Iterator[str]:
    """A note for each key that was given and changes nothing."""
    for keys, why in _WITHOUT_EFFECT.items():
        for key in keys:
            if having := [role.agent_id for role in roles if getattr(role, key)]:
                yield f"`{key}` of {', '.join(having)} has no effect here: {why}"
    for role, keys in product(roles, (SCOPE_KEYS, HINT_KEYS)):
        read, *others = _given(role, keys) or [""]
        for key in others:
            if getattr(role, key) != getattr(role, read):
                yield f"`{key}` of {role.agent_id} has no effect here, as it has `{read}`"


def _given(role: RoleSpec, keys: tuple[str, ...]) -> list[str]:
    """Those of a setting's keys that are not blank. The first counts."""
    return [key for key in keys if "".join(getattr(role, key)).strip()]


def _instructions(role: RoleSpec) -> str:
    profile = role.role_profile or {}
    language = role.output_language or profile.get("output_language")
    parts = [
        role.instructions,
        profile and f"Your role's profile: {json.dumps(profile, ensure_ascii=False, default=str)}",
        language and f"Write what people will read in this language: {language}",
    ]
    return "\n\n".join(str(part) for part in parts if part)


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
    is_called_reviewer = "reviewer" in map(normalize_name, (spec.agent_id, role_id, lane_id))
    settings: Json = {name: getattr(spec, name) for name in RoleSettings.model_fields} | {
        "role_id": role_id,
        "lane_id": lane_id,
        "scope": next((getattr(spec, key).strip() for key in _given(spec, SCOPE_KEYS)), ""),
        "hints": next((getattr(spec, key) for key in _given(spec, HINT_KEYS)), []),
        "instructions": _instructions(spec),
        "reasoning_effort": spec.reasoning_effort or effort,
    }
    if is_called_reviewer and "lane" not in spec.model_fields_set:
        settings["lane"] = "reviewer"
    skill: Any = spec.skill
    settings |= {
        "id": spec.agent_id,
        "agent": imported(spec.python, folder) if spec.python else agent,
        "skill": skill and Skill(name=skill.name, text=skill.text),
        "output": imported(spec.output, folder) if spec.output else None,
        "tools": [imported(name, folder) for name in spec.tools],
        "gates": [imported(name, folder) for name in spec.gates],
    }
    return Role.model_validate(settings)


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


MAX_BYTES = 1_000_000


def read_skill(given: SkillSpec | str, folder: Path) -> SkillSpec | None:
    """As its name and its text, so that the run needs the file no more."""
    if isinstance(given, str):
        is_path = "/" in given or given.lower().endswith(".md")
        given = SkillSpec(source=given) if is_path else SkillSpec(name=given)
    name, text = given.required_skill or given.name or given.skill_name, given.text
    if source := given.source or given.path or given.worker_skill_source:
        file = folder / Path(source).expanduser()
        file = file / "SKILL.md" if file.is_dir() else file
        text = text_of(file, "a skill", MAX_BYTES)
        name = name or (file.parent.resolve().name if file.stem.upper() == "SKILL" else file.stem)
    if text and not name:
        raise InputError("a skill needs a name, as required_skill")
    return SkillSpec(name=name, text=text) if name else None

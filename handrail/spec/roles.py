"""Turn a spec's roles into `Role`s: read their skills, and import their agents, tools and gates."""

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
from handrail.models.base import MAX_GOAL_BYTES, SCOPE_KEYS, explain, normalize_name
from handrail.models.role import CliName, RoleSettings
from handrail.spec.formats import read_text_file
from handrail.spec.schema import HINT_KEYS, RoleSpec, SkillSpec, SpecFile
from handrail.state.roster import find_role_id

MAX_SKILL_BYTES = 1_000_000
_UNUSED_KEYS = {
    ("worker_turn_command", "worker_loop_command"): (
        "handrail starts each turn itself, and runs only a role's `command` or --agent"
    ),
    ("tick_rounds", "tick_sleep_seconds"): "a role gets a turn when there is work for it",
    ("role_profile_ref",): "it is only a label, and `role_profile` is what the agent is given",
    ("workspace", "project"): (
        "all roles work on the spec's `workspace.repo`, or with none in the spec's folder"
    ),
}


def complete_roles(spec: SpecFile, folder: Path, agent: str | None) -> list[RoleSpec]:
    """Return the spec's roles with their skills read, and with `agent` where they have none."""
    roles, size = [], 0
    for role in spec.listed:
        try:
            named = role.skill or _skill_in(role.role_profile or {})
            skill = named and _read_skill(named, folder)
            if skill and (size := size + len(skill.text)) > MAX_GOAL_BYTES:
                raise InputError(f"all skills together may have at most {MAX_GOAL_BYTES:,} bytes")
        except InputError as error:
            raise InputError(f"the skill of role {role.agent_id!r}: {error}") from None
        given = _parse_agent(agent, folder) if agent is not None and not role.agent_count else {}
        roles.append(role.model_copy(update={"skill": skill, **given}))
    return roles


def _skill_in(profile: Json) -> SkillSpec | None:
    keys = ("required_skill", "worker_skill_source")
    given = {key: profile[key] for key in keys if key in profile}
    return SkillSpec.model_validate(given) if given else None


def unused_key_notes(roles: list[RoleSpec]) -> Iterator[str]:
    """Yield a note for each key that was given and has no effect."""
    for keys, why in _UNUSED_KEYS.items():
        for key in keys:
            if ids := [role.agent_id for role in roles if getattr(role, key)]:
                yield f"`{key}` of {', '.join(ids)} has no effect here: {why}"
    for role, key in product(roles, ("cli_program", "cli_args", "cli_pays")):
        if getattr(role, key) and role.agent_count and not role.cli:
            yield f"`{key}` of {role.agent_id} has no effect, as its agent is not a `cli`"
    for role, keys in product(roles, (SCOPE_KEYS, HINT_KEYS)):
        used, *others = _keys_given(role, keys) or [""]
        for key in others:
            if getattr(role, key) != getattr(role, used):
                yield f"`{key}` of {role.agent_id} has no effect here, as it has `{used}`"


def _keys_given(role: RoleSpec, keys: tuple[str, ...]) -> list[str]:
    """Return which of a setting's alternative keys are not blank. Only the first is used."""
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
    roles = [_role(role, folder, spec.effort_of(role)) for role in spec.roles]

    def with_ids(role: Role) -> Role:
        names = {"transfers_to": role.transfers_to, "messages_to": role.messages_to}
        ids: Json = {
            key: [find_role_id(name, roles) or name for name in names[key]] for key in names
        }
        if role.escalate_to:
            ids["escalate_to"] = find_role_id(role.escalate_to, roles) or role.escalate_to
        return role.model_copy(update=ids)

    return [with_ids(role) for role in roles]


def lane_of(spec: RoleSpec) -> str:
    """Return a role's lane. One that is called `reviewer` is in that lane by default."""
    names = filter(None, (spec.agent_id, spec.role_id, spec.lane_id))
    is_reviewer = "lane" not in spec.model_fields_set and "reviewer" in map(normalize_name, names)
    return "reviewer" if is_reviewer else spec.lane


def _role(spec: RoleSpec, folder: Path, effort: str | None) -> Role:
    agent: Any = spec.model or (... if spec.command is None else spec.command)
    if spec.cli:
        agent = CodingCli(
            name=spec.cli,
            model=spec.model,
            program=spec.cli_program,
            args=spec.cli_args,
            pays=spec.cli_pays,
        )
    role_id = spec.role_id or spec.lane_id or spec.agent_id
    settings: Json = {name: getattr(spec, name) for name in RoleSettings.model_fields} | {
        "role_id": role_id,
        "lane_id": spec.lane_id or role_id,
        "lane": lane_of(spec),
        "scope": next((getattr(spec, key).strip() for key in _keys_given(spec, SCOPE_KEYS)), ""),
        "hints": next((getattr(spec, key) for key in _keys_given(spec, HINT_KEYS)), []),
        "instructions": _instructions(spec),
        "reasoning_effort": effort,
    }
    skill: Any = spec.skill
    settings |= {
        "id": spec.agent_id,
        "agent": import_object(spec.python, folder) if spec.python else agent,
        "skill": skill and Skill(name=skill.name, text=skill.text),
        "output": import_object(spec.output, folder) if spec.output else None,
        "tools": [import_object(name, folder) for name in spec.tools],
        "gates": [import_object(name, folder) for name in spec.gates],
    }
    return Role.model_validate(settings)


def _parse_agent(text: str, folder: Path) -> Json:
    """Return the role keys for an `--agent` value: a coding CLI, function, model or command."""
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
    return {"command": [_absolute_if_path(word, folder) for word in words[:2]] + words[2:]}


def _absolute_if_path(word: str, folder: Path) -> str:
    """Make a path absolute: it was typed in the current folder, but runs from the spec's."""
    is_path = re.search(r"[./]", word) and os.path.isfile(word)  # noqa: PTH113 (it may be long)
    return str(Path(word).absolute()) if is_path and Path.cwd() != folder else word


def import_object(name: str, folder: Path) -> Any:
    """Import `package.module:name`, with the spec's folder on `sys.path`."""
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


def _read_skill(given: SkillSpec | str, folder: Path) -> SkillSpec | None:
    """Return the skill's name and text, so that a stored run does not need the skill's file."""
    if isinstance(given, str):
        is_path = "/" in given or given.lower().endswith(".md")
        given = SkillSpec(source=given) if is_path else SkillSpec(name=given)
    name, text = given.required_skill or given.name or given.skill_name, given.text
    if source := given.source or given.path or given.worker_skill_source:
        file = folder / Path(source).expanduser()
        file = file / "SKILL.md" if file.is_dir() else file
        text = read_text_file(file, "a skill", MAX_SKILL_BYTES)
        name = name or (file.parent.resolve().name if file.stem.upper() == "SKILL" else file.stem)
    if text and not name:
        raise InputError("a skill with a text needs a name; set required_skill")
    return SkillSpec(name=name, text=text) if name else None

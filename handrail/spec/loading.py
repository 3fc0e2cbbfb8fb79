"""From a spec to a team and its goal."""

import os
import pkgutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from handrail.errors import InputError
from handrail.graph import Team
from handrail.spec.formats import read
from handrail.spec.schema import RoleSpec, SpecFile
from handrail.state import CodingCli, Goal, Json, Role
from handrail.state.record import explain
from handrail.state.role import RoleSettings


@dataclass(frozen=True)
class Spec:
    team: Team
    goal: Goal
    stored: Json
    """All that `from_stored` needs, so that a run can be resumed after its file is gone."""

    @classmethod
    def from_stored(cls, stored: Json) -> Self:
        return cls._build(stored["spec"], Path(stored["path"]), Path(stored["path"]))

    @classmethod
    def _build(cls, data: Json, path: Path, shown: Path) -> Self:
        try:
            spec = SpecFile.model_validate(data)
            goal = Goal(
                id=spec.goal_id,
                objective=spec.objective,
                constraints=spec.constraints,
                writes=spec.writes,
                check=spec.check,
                rubric=spec.rubric,
                tasks=spec.tasks,
            )
            roles = [_role(role, path.parent) for role in spec.roles]
            team = Team(roles, spec.limits, spec.workspace, folder=path.parent)
            team.roster.check_goal(goal)
        except ValidationError as error:
            raise InputError(f"{shown}: {explain(error)}") from None
        except InputError as error:
            raise InputError(f"{shown}: {error}") from None
        kept = spec.model_dump(mode="json", exclude_unset=True)
        return cls(team, goal, {"path": str(path), "spec": kept})


def load_spec(path: str | os.PathLike[str]) -> Spec:
    """Read a JSON, TOML or YAML spec. Its relative paths start from its folder."""
    given = Path(path)
    return Spec._build(read(given), given.absolute(), given)


def _role(spec: RoleSpec, folder: Path) -> Role:
    agent: Any = spec.model or spec.command
    if spec.cli:
        agent = CodingCli(
            name=spec.cli, model=spec.model, program=spec.cli_program, args=spec.cli_args
        )
    return Role(
        id=spec.agent_id,
        agent=imported(spec.python, folder) if spec.python else agent,
        output=imported(spec.output, folder) if spec.output else None,
        tools=[imported(name, folder) for name in spec.tools],
        gates=[imported(name, folder) for name in spec.gates],
        **{name: getattr(spec, name) for name in RoleSettings.model_fields},
    )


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

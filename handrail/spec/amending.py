"""Compare a run's stored spec with a later version, apart from their goals."""

from collections.abc import Iterator
from pathlib import Path

from handrail.errors import InputError
from handrail.models import Json, Limits
from handrail.models.checks import PythonCheck
from handrail.models.limits import ROLE_SHARES
from handrail.runtime.context import Location
from handrail.spec.loading import Spec
from handrail.spec.roles import lane_of
from handrail.spec.schema import SpecFile

_FIXED = (
    *("role_id", "lane_id"),
    *("transfers_to", "messages_to", "splits", "escalate_to", "escalate_after"),
    *("hints", "handoff", "handoff_hints", "interaction_hints"),
    *("output", "gates", "max_steps", "max_usd"),
)
"""What a role cannot change in a run. Earlier decisions rest on these, and would not replay."""


def differences(stored: Json, spec: Spec) -> tuple[Limits, Json]:
    """Return the changed limits, and the other named arguments of `store_amendment`.

    Raises `InputError` for a change that a run cannot take up. The old spec's modules may be gone,
    so none is imported.
    """
    old, new = (SpecFile.model_validate(each["spec"]) for each in (stored, spec.stored))
    folders = (Path(each["path"]).parent for each in (stored, spec.stored))
    before, after = map(Location, (old.workspace, new.workspace), folders)
    fixed = [*_fixed_changes(old, new), *["workspace.repo"] * (before.repo != after.repo)]
    if fixed:
        raise InputError(
            f"a run cannot change its {fixed[0]}; put that back in {spec.stored['path']}, "
            "or start another run"
        )
    former = {name: cap for name, cap in old.limits if cap != getattr(new.limits, name)}
    limits = Limits(
        **{name: getattr(spec.team.limits, name) for name in former.keys() - ROLE_SHARES}
    )
    shares: Json = {}
    for name in former.keys() & ROLE_SHARES:
        former[name], now = _shares(old, name), _shares(new, name)
        shares[name] = {role: now[role] for role in now if now[role] != former[name][role]}
    roles = zip(_role_settings(old), _role_settings(new), strict=True)
    settings = [f"roles.{role['agent_id']}" for was, role in roles if was != role]
    if before.workspace and after.workspace:
        was = dict(before.workspace)
        settings += [f"workspace.{name}" for name, value in after.workspace if value != was[name]]
    settings += ["on_finish"] * (old.on_finish != new.on_finish)
    settings += ["folder"] * (before.folder != after.folder)
    # Only a team that is loaded again has imported the module of a new Python check.
    settings += ["Python checks"] * bool(_functions(new) - _functions(old))
    return limits, {"shares": shares, "former_limits": former, "settings": settings}


def _shares(spec: SpecFile, limit: str) -> Json:
    """Return each role's share under this limit, which is None if the role has none."""
    own = {role.agent_id: getattr(role, ROLE_SHARES[limit]) for role in spec.roles}
    return {name: getattr(spec.limits, limit).get(name, share) for name, share in own.items()}


def _role_settings(spec: SpecFile) -> list[Json]:
    return [dict(role, reasoning_effort=spec.effort_of(role)) for role in spec.roles]


def _fixed_changes(old: SpecFile, new: SpecFile) -> Iterator[str]:
    if [role.agent_id for role in old.roles] != [role.agent_id for role in new.roles]:
        yield "list of roles"
        return
    if old.orchestration != new.orchestration:
        yield "orchestration"
    for was, role in zip(old.roles, new.roles, strict=True):
        if lane_of(was) != lane_of(role):
            yield f"roles.{role.agent_id}.lane"
        for name in _FIXED:
            if getattr(was, name) != getattr(role, name):
                yield f"roles.{role.agent_id}.{name}"


def _functions(spec: SpecFile) -> set[str]:
    checks = [spec.check, *(task.check for task in spec.tasks)]
    return {check.python for check in checks if isinstance(check, PythonCheck)}

"""A new run from the state of another. The other's record, budget and branch are not touched."""

from collections.abc import Sequence

from handrail.errors import InputError
from handrail.graph.driving.checkpoints import plant
from handrail.graph.driving.drive import Drive
from handrail.graph.driving.resuming import require_no_key, require_same_roles
from handrail.nodes.restart import restart
from handrail.runtime.repo.git import WorkspaceError
from handrail.runtime.repo.repository import Repository
from handrail.runtime.run_ids import checked_run_id, new_run_id
from handrail.state import Goal, Json, Limits, Role, Roster, StateView
from handrail.state.arrivals import Origin
from handrail.state.roster import shares_of
from handrail.store.reading import saved_state


def fork(
    old: Drive,
    view: StateView,
    roles: Sequence[Role] | None,
    limits: Limits | None,
    goal: Goal | None,
    run_id: str | None,
) -> Drive:
    old.require_edits()
    terms = view
    if view.opened and view.opened.run_id != old.run_id:  # a step that `old` had kept as a fork
        with old.place.open() as store:
            terms = saved_state(store, old.run_id)
    changed = Limits.model_validate(limits or {}).model_dump(exclude_unset=True)
    team = _team(old.roster, roles or ())
    limits = _inherited(terms.limits, old.roster, team).changed(changed)
    roster = Roster(team, limits, old.roster.shared.schema, old.roster.orchestration)
    goal = terms.whole_goal() if goal is None else Goal.model_validate(goal)
    roster.check_goal(goal)
    require_no_key(goal)
    run_id = new_run_id(goal.id) if run_id is None else checked_run_id(run_id)
    start = restart(view, roster, goal, old.run_id)
    require_same_roles(StateView(start), roster)
    with old.place.open() as store, store.drivers.lock(run_id):
        if store.has_begun(run_id):
            raise InputError(f"run {run_id!r} exists already; give another id")
        branch = _branch(old, run_id, view.head) if view.head else None
        origin = _origin(old, start, limits).to_json()
        start["arrivals"][0] |= {"run_id": run_id, "branch": branch, "origin": origin}
        store.add_run(run_id, goal.to_json(), None, old.site.repo)
        plant(start, store.saver, run_id)
    return Drive(run_id, roster, old.site, old.place)


def _team(old: Roster, roles: Sequence[Role]) -> list[Role]:
    if isinstance(roles, Role):
        raise InputError("`roles` is a list, even of one")
    given = [Role.model_validate(role) for role in roles]
    by_id = {role.id: role for role in given}
    if len(by_id) == len(given) and by_id.keys() <= old.roles.keys():
        return list((old.roles | by_id).values())
    if all(role.lane != "worker" for role in given):
        raise InputError("with a new id, `roles` is the whole team, so list its workers too")
    return given


def _inherited(limits: Limits, old: Roster, team: list[Role]) -> Limits:
    """A role that has gone takes its share along, and a new one brings its own."""
    kept = {role.id for role in team if role.id in old.roles}
    shares = {
        name: {role: share for role, share in getattr(limits, name).items() if role in kept}
        for name in ("max_role_steps", "max_role_usd")
    }
    before = shares_of(list(old.roles.values()))
    for name, own in shares_of(team).items():
        shares[name] |= {
            role: own[role] for role in own if own[role] != before.get(name, {}).get(role)
        }
    return limits.model_copy(update=shares)


def _origin(old: Drive, start: Json, limits: Limits) -> Origin:
    own, earlier = old.roster.limits, start["arrivals"][0].get("origin", {})
    inherited = {name: getattr(limits, name) for name in earlier.get("limits", ())}
    return Origin(
        run_id=old.run_id,
        step=start["step"],
        arrivals=len(start["arrivals"]),
        entries=len(start["ledger"]),
        limits=inherited | {name: cap for name, cap in limits if cap != getattr(own, name)},
        start={key: value for key, value in start.items() if key not in ("arrivals", "ledger")},
    )


def _branch(old: Drive, run_id: str, head: str) -> str:
    if old.site.repo is None:
        raise InputError(f"run {old.run_id!r} began in a workspace, and a fork needs that too")
    try:
        repository = Repository(old.site.repo, run_id)
        repository.require_free_name(may_be_ours=False)
        repository.create_branch(head)
    except WorkspaceError as error:
        raise InputError(f"the fork's branch cannot start at {head}: {error}") from None
    return repository.branch

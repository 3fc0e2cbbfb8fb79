"""Load a spec file as a team and its goal."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from pydantic import ValidationError

from handrail.engine.hooks import Hooks
from handrail.engine.team import Team
from handrail.errors import InputError
from handrail.models import Goal, Json, Limits, Task, Workspace
from handrail.models.base import MAX_GOAL_BYTES, explain, size_of, too_large
from handrail.models.checks import PythonCheck
from handrail.runtime.context import Location
from handrail.spec.each import expand_tasks
from handrail.spec.each_from import printed_objects
from handrail.spec.formats import digest_of, line_of, read
from handrail.spec.plan import Plan, plan_for
from handrail.spec.roles import complete_roles, import_object, roles_of, unused_key_notes
from handrail.spec.schema import EXPANDING_KEYS, SpecFile, TaskSpec
from handrail.state import Roster
from handrail.state.roster import find_role_id

_NOT_STORED = {"agents", "lanes", "notify"}  # the first two have become `roles`


@dataclass(frozen=True)
class Spec:
    """A loaded spec file, as `load_spec` returns it.

    It has the `team` and the `goal`, what it `lacks` in order to run, and a `plan()`.

    Example:
        >>> from pathlib import Path
        >>> from handrail.spec import load_spec
        >>> _ = Path("team.yaml").write_text("{goal_id: notes, roles: {agent_id: writer}}")
        >>> load_spec("team.yaml", agent="my-agent").lacks
        ['there are no tasks and no objective: give --objective']
    """

    team: Team
    """The roles, limits and workspace."""
    goal: Goal
    """The goal, with every `each` expanded."""
    session_name: str
    """The name of the tmux session for `handrail run --tmux`."""
    lacks: list[str]
    """What is still missing for a run, such as an agent. `plan` works without it."""
    stored: Json
    """The spec as JSON for `from_stored`, so that a run can resume after its files are gone."""
    unused: list[str] = field(default_factory=list)
    """A note for each key or argument that has no effect."""

    def plan(self) -> Plan:
        """Return what a run would do, and its worst case. Nothing is started."""
        return plan_for(self.team, self.goal, [*self.lacks, *self.unused])

    @staticmethod
    def from_stored(stored: Json) -> "Spec":
        """Rebuild a spec from its `stored` form, with the `notify` that its file has now."""
        notify = now.notify if (now := _file_now(stored)) else []
        with _errors_in(Path(stored["path"])):
            return _build(stored, notify)


def load_spec(
    path: str | os.PathLike[str], agent: str | None = None, objective: str | None = None
) -> Spec:
    """Read a spec file, and return its team and goal.

    The Python modules that it names are imported, and the command of each `each_from` is run.

    Args:
        path: A JSON, TOML or YAML file. Relative paths in the file start from its folder.
        agent: The agent for each role that has none: `codex`, `claude`, `provider:model`,
            `module:function`, or a command.
        objective: An objective to use instead of the spec's.

    Raises:
        InputError: The file cannot be read, or is not a valid spec.

    Example:
        >>> from pathlib import Path
        >>> from handrail.spec import load_spec
        >>> _ = Path("team.yaml").write_text("{goal_id: notes, roles: {agent_id: writer}}")
        >>> spec = load_spec("team.yaml", agent="echo Owls", objective="Name a bird")
        >>> spec.team.run(spec.goal).tasks["writer"].output
        'Owls'
    """
    return _load(path, {}, agent, objective)


def _load(
    path: str | os.PathLike[str],
    known: Json,
    agent: str | None = None,
    objective: str | None = None,
) -> Spec:
    spec = _parse(Path(path))
    with _errors_in(Path(path)):
        stored = _resolve(spec, Path(path), known, agent, objective)
        # With this, a resume skips a file that is unchanged and has nothing more to read.
        has_skill = any(role.get("skill") for role in stored["spec"]["roles"])
        if not (spec.notify or has_skill or any(task.each for task in spec.tasks)):
            stored["digest"] = digest_of(Path(path))
        built = _build(stored, spec.notify)
    return replace(built, unused=list(_unused(spec, agent)))


def _resolve(
    spec: SpecFile, path: Path, known: Json, agent: str | None = None, objective: str | None = None
) -> Json:
    """Return a spec's stored form. An `each_from` is not run if `known` has what it printed."""
    folder, printed = path.absolute().parent, dict[str, list[Json]]()

    def objects_of(command: str) -> list[Json]:
        if command in known:
            printed[command] = known[command]
        elif command not in printed:
            printed[command] = printed_objects(command, folder, spec.limits.check_seconds)
        return printed[command]

    repo = Location(spec.workspace, folder).repo
    resolved = {
        "roles": complete_roles(spec, folder, agent),
        "tasks": expand_tasks(spec.tasks, folder, repo, objects_of),
        "objective": spec.objective if objective is None else objective,
    }
    full_spec = spec.model_copy(update=resolved)
    _require_sizes(vars(full_spec))
    if not spec.tasks:  # each worker may get a task, with the objective and the goal's writes
        task_size = size_of(full_spec.objective) + size_of(spec.writes)
        if task_size * len(spec.listed) > MAX_GOAL_BYTES:
            raise InputError(
                f"one task for each role would have over {MAX_GOAL_BYTES:,} bytes; "
                "shorten the objective, or list the tasks"
            )
    dumped = full_spec.model_dump(mode="json", exclude_unset=True, exclude=_NOT_STORED)
    given = {"agent": agent, "objective": objective}
    stored = {"path": str(path.absolute()), "given": given, "spec": dumped}
    return stored | ({"each_from": printed} if printed else {})


def load_team(path: str | os.PathLike[str], agent: str | None = None) -> Team:
    """Load only the team. A remote worker may lack the repository that the tasks are made from."""
    folder, spec = Path(path).absolute().parent, _parse(Path(path))
    with _errors_in(Path(path)):
        return _team(spec.model_copy(update={"roles": complete_roles(spec, folder, agent)}), folder)


def reload_spec(
    stored: Json, path: str | os.PathLike[str] | None = None, *, refresh: bool = False
) -> Spec:
    """Load a run's spec file again, or the file at `path`, with the run's agent and objective.

    Each `each_from` gives what it printed for the run, unless `refresh` has it run again.
    """
    known = {} if refresh else stored.get("each_from", {})
    return _load(path or stored["path"], known, **stored.get("given", {}))


def stored_team(stored: Json) -> tuple[Team, bool]:
    """Rebuild a run's team with the `notify` that its file has now, and say if the file differs.

    The run has the goal, so it is not built.
    """
    path, notify, has_changed = Path(stored["path"]), list[str](), False
    if now := _file_now(stored):
        notify, known, given = now.notify, stored.get("each_from", {}), stored.get("given", {})
        with suppress(InputError), _errors_in(path):
            has_changed = _resolve(now, path, known, **given)["spec"] != stored["spec"]
    # The team imports the checks that are functions, and needs nothing else of a task.
    tasks = [task for task in stored["spec"].get("tasks", ()) if type(task.get("check")) is dict]
    with _errors_in(path):
        spec = SpecFile.model_validate(stored["spec"] | {"tasks": tasks, "notify": notify})
        return _reloadable_team(spec, path.parent), has_changed


def _file_now(stored: Json) -> SpecFile | None:
    """Parse a run's spec file, unless it cannot be read, or has nothing that is not stored."""
    with suppress(InputError):
        if digest_of(path := Path(stored["path"])) != stored.get("digest"):
            return _parse(path)
    return None


def session_name_of(stored: Json) -> str:
    return stored["spec"].get("session_name") or f"handrail-{stored['spec']['goal_id']}"


def _parse(path: Path) -> SpecFile:
    data = read(path)
    data.pop("$schema", None)
    with _errors_in(path):
        _require_sizes(data)
        return SpecFile.model_validate(data)


def _require_sizes(fields: Json) -> None:
    """Enforce the size limits. This is for files only, so that a stored spec always loads."""
    if problem := too_large(fields):
        raise InputError(problem)


@contextmanager
def _errors_in(path: Path) -> Iterator[None]:
    """Turn errors into an `InputError` that names the file and, where possible, the line."""
    try:
        yield
    except ValidationError as error:
        key = re.search(r"unknown key '(.*?)'", problem := explain(error))
        if key and (place := _place_of(key[1], has_guess="did you mean" in problem)):
            problem = f"{problem.partition('; ')[0]}; it belongs {place}"
        names = [key[1]] if key else [part for part in error.errors()[0]["loc"] if part]
        line = line_of(str(names[-1]), path) if names else None
        raise InputError(f"{path}: {problem}{f' (at line {line})' if line else ''}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _place_of(key: str, *, has_guess: bool) -> str | None:
    """Say where a key belongs, if that is clear. `has_guess` means that it may be misspelt."""
    if key in Limits.model_fields:
        return "in the table `limits`"
    if key in ("notify", "on_finish"):  # in TOML, a key below a table's header is in that table
        return "at the top of the spec, outside every table"
    if key in Workspace.model_fields.keys() - Task.model_fields.keys() and not has_guess:
        return "in the table `workspace`"
    return None


def _build(stored: Json, notify: list[str]) -> Spec:
    spec = SpecFile.model_validate(stored["spec"] | {"notify": notify})
    team = _reloadable_team(spec, Path(stored["path"]).parent)
    find_role = cache(partial(find_role_id, roles=team.roles))
    tasks = [_task(task, find_role) for task in spec.tasks] or _default_tasks(spec, team.roster)
    fields = spec.model_dump(include={"objective", "constraints", "writes", "check", "rubric"})
    goal = Goal.model_validate({"id": spec.goal_id, "tasks": tasks, **fields})
    if goal.tasks or goal.objective:
        team.roster.check_goal(goal)
    return Spec(team, goal, session_name_of(stored), list(_lacks(spec)), stored)


def _reloadable_team(spec: SpecFile, folder: Path) -> Team:
    team = _team(spec, folder)
    team._reload = _reloaded
    return team


def _reloaded(stored: Json) -> tuple[Roster, Location, Hooks]:
    team = Spec.from_stored(stored).team
    return team.roster, team._location, team._hooks


def _import_checks(spec: SpecFile, folder: Path) -> None:
    """Import the functions that are checks, so that a run can find them by their names."""
    for check in dict.fromkeys([spec.check, *(task.check for task in spec.tasks)]):
        if isinstance(check, PythonCheck):
            PythonCheck.of(import_object(check.python, folder), check.python)


def _team(spec: SpecFile, folder: Path) -> Team:
    _import_checks(spec, folder)
    roles, orchestration = roles_of(spec, folder), spec.orchestration
    if orchestration and (name := orchestration.coordinator):
        coordinator = find_role_id(name, roles) or name
        orchestration = orchestration.model_copy(update={"coordinator": coordinator})
    if orchestration and all(role.lane != "orchestrator" for role in roles):
        reserved = {role.escalate_to for role in roles}
        workers = [role.id for role in roles if role.lane == "worker" and role.id not in reserved]
        orchestration = orchestration.elect(spec.goal_id, workers)
    return Team(
        roles,
        spec.limits,
        spec.workspace,
        folder=folder,
        orchestration=orchestration,
        notify=spec.notify,
        on_finish=spec.on_finish,
    )


def _task(spec: TaskSpec, find_role: Callable[[str], str | None]) -> Task:
    fields = spec.model_dump(exclude_unset=True, exclude=EXPANDING_KEYS)
    if spec.role:
        fields["role"] = find_role(spec.role) or spec.role
    if spec.reviewers:
        fields["reviewers"] = [find_role(name) or name for name in spec.reviewers]
    return Task.model_validate(fields)


def _default_tasks(spec: SpecFile, roster: Roster) -> list[Task]:
    """Return the default tasks: one for each worker, or none if an orchestrator role plans them.

    A worker that was elected as the coordinator gets a task only if it has a scope. A worker that
    others escalate to gets none.
    """
    if any(role.lane == "orchestrator" for role in roster.roles.values()):
        return []
    return [
        Task.model_construct(
            id=role.id, role=role.id, brief=role.scope or spec.objective, writes=spec.writes
        )
        for role in map(roster.roles.__getitem__, roster.workers)
        if role.id in roster.default_workers or (role.scope and role.id == roster.coordinator)
    ]


def _unused(spec: SpecFile, agent: str | None) -> Iterator[str]:
    first, *others = spec.role_keys
    for key in others:
        yield f"`{key}` is not read, as there are `{first}`"
    yield from unused_key_notes(spec.listed)
    if agent and all(role.agent_count for role in spec.listed):
        yield "--agent is not used, as every role has an agent"


def _lacks(spec: SpecFile) -> Iterator[str]:
    if without_agent := [role.agent_id for role in spec.roles if not role.agent_count]:
        yield (
            f"there is no agent for {', '.join(without_agent)}: give --agent, "
            "or in the role one of command, model, cli, python"
        )
    if not (spec.tasks or spec.objective.strip()):
        yield "there are no tasks and no objective: give --objective"

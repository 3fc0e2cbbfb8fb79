"""What the user should know before the first turn."""

from collections.abc import Iterator

from handrail.errors import plural
from handrail.runtime.repo.workspace import GitWorkspace
from handrail.state import CodingCli, Goal, Limits, Roster, Workspace
from handrail.state.record import spelling
from handrail.state.scopes import GlobIndex, covers


def _overshoots(roster: Roster, limits: Limits) -> Iterator[str]:
    """By how much a cap can be passed, where an agent cannot be metered call by call."""
    capped = [r for r in roster.roles.values() if limits.max_tokens or limits.caps_dollars_of(r.id)]

    def lanes(roles: list[str]) -> int:
        return min(limits.max_children, len(roles)) if roster.orchestration else limits.max_children

    if commands := [role.id for role in capped if role.is_command]:
        yield (
            f"commands ({', '.join(commands)}) report usage only after a turn, so a cap can be "
            f"passed by what {plural(lanes(commands), 'such turn')} can use"
        )
    if clis := [role.id for role in capped if isinstance(role.agent, CodingCli)]:
        yield (
            f"coding CLIs ({', '.join(clis)}) can be stopped only once a model call is over, so a "
            f"cap can be passed by two calls in each of {plural(lanes(clis), 'lane')}"
        )


def _is_within(glob: str, protected: list[str]) -> bool:
    """`**` could be taken for one name."""
    return covers(protected, glob.replace("**", "*/*").rstrip("/"))


def _never_called(goal: Goal, roster: Roster) -> list[str]:
    """As a reviewer is, whose lane was left out."""
    roles, named = roster.roles.values(), {task.role for task in goal.tasks}
    if None in named or roster.coordinator or any(role.splits for role in roles):
        return []
    reached = {spelling(to) for role in roles for to in (*role.transfers_to, *role.messages_to)}
    return [name for name in roster.workers if name not in named and spelling(name) not in reached]


def from_the_goal(
    goal: Goal, roster: Roster, limits: Limits, workspace: Workspace | None
) -> Iterator[str]:
    """Those that need no look at a repository."""
    yield from _overshoots(roster, limits)
    if unjudged := [t.id for t in goal.tasks if t.rubric and not roster.reviewers_of(t)]:
        yield f"no reviewer will hold task {unjudged[0]!r} to its rubric"
    if idle := _never_called(goal, roster):
        yield f'no task or role names the worker {", ".join(idle)}; a reviewer has lane="reviewer"'
    if workspace is None and any(task.writes for task in goal.tasks):
        yield "there is no workspace, so nothing checks that agents keep to their writes"
    protected = workspace.protected if workspace else []
    for task in goal.tasks if protected else ():
        if task.writes and all(_is_within(glob, protected) for glob in task.writes):
            yield f"all that task {task.id!r} writes is protected, so it can change nothing"


def notices(
    goal: Goal, roster: Roster, limits: Limits, workspace: GitWorkspace | None
) -> Iterator[str]:
    yield from from_the_goal(goal, roster, limits, workspace.settings if workspace else None)
    if workspace is None:
        return
    if roots := workspace.shell.launcher.import_roots:
        named = ", ".join(root or "." for root in roots)
        yield f"each clone's {named} goes on PYTHONPATH, ahead of any installed copy of the project"
    unwrapped = [
        role.id
        for role in roster.roles.values()
        if not (role.is_command or isinstance(role.agent, CodingCli))
    ]
    if workspace.settings.wrapper and unwrapped:
        yield f"the wrapper is not around {', '.join(unwrapped)}, which run in this process"
    if workspace.repository.is_dirty():
        yield "the run starts from HEAD, without the checkout's uncommitted changes"
    files = workspace.repository.files() if workspace.settings.protected else []
    index = GlobIndex(workspace.settings.protected)
    matched = {glob for path in files for glob in index.covering(path)}
    for glob in workspace.settings.protected:
        if glob not in matched:
            yield f"the protected glob {glob!r} matches no file yet"

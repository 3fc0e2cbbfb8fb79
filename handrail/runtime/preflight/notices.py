"""What the user should know before the first turn."""

from collections.abc import Iterator

from handrail.errors import plural
from handrail.runtime.workspace import GitWorkspace
from handrail.state import CodingCli, Goal, Limits, Roster
from handrail.state.scopes import covers


def notices(
    goal: Goal, roster: Roster, limits: Limits, workspace: GitWorkspace | None
) -> Iterator[str]:
    has_budget = limits.max_tokens or limits.caps_dollars
    commands = [role.id for role in roster.roles.values() if role.is_command]
    if commands and has_budget:
        yield (
            f"commands ({', '.join(commands)}) report usage only after a turn, so a cap can be "
            f"passed by what {plural(limits.max_children, 'such turn')} can use"
        )
    clis = [role.id for role in roster.roles.values() if isinstance(role.agent, CodingCli)]
    if clis and has_budget:
        yield (
            f"coding CLIs ({', '.join(clis)}) can be stopped only once a model call is over, so a "
            f"cap can be passed by two calls in each of {plural(limits.max_children, 'lane')}"
        )
    if unjudged := [t.id for t in goal.tasks if t.rubric and not roster.reviewers_of(t)]:
        yield f"no reviewer will hold task {unjudged[0]!r} to its rubric"
    if workspace is None:
        if any(task.writes for task in goal.tasks):
            yield "there is no workspace, so nothing checks that agents keep to their writes"
        return
    if roots := workspace.shell.launcher.import_roots:
        named = ", ".join(root or "." for root in roots)
        yield f"each clone's {named} goes on PYTHONPATH, ahead of any installed copy of the project"
    unwrapped = [name for name in roster.roles if name not in (*commands, *clis)]
    if workspace.settings.wrapper and unwrapped:
        yield f"the wrapper is not around {', '.join(unwrapped)}, which run in this process"
    if workspace.repository.is_dirty():
        yield "the run starts from HEAD, without the checkout's uncommitted changes"
    files = workspace.repository.files() if workspace.settings.protected else []
    for glob in workspace.settings.protected:
        if not any(covers([glob], path) for path in files):
            yield f"the protected glob {glob!r} matches no file yet"

"""The preflight, in order."""

import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from handrail.errors import InputError
from handrail.runtime.checks import Shell
from handrail.runtime.preflight.commands import require_commands
from handrail.runtime.preflight.imports import import_roots, require_own_code
from handrail.runtime.preflight.steps import PYTHON, checks_of, steps
from handrail.runtime.repo.workspace import GitWorkspace
from handrail.runtime.site import Site
from handrail.state import CheckRun, Goal, Role, Workspace

_SECONDS_TO_PROBE = 600
_EDITABLE = re.compile(
    rf"(pip[\d.]*|{PYTHON.pattern} -m pip) (\S+ )*install (\S+ )*(-[a-zA-Z]*e|--editable) [^/~]"
)


def wrapper(site: Site) -> list[str]:
    if not (site.workspace and site.workspace.wrapper):
        return []
    program, *arguments = site.workspace.wrapper
    found = shutil.which(site.folder / Path(program).expanduser() if "/" in program else program)
    if found is None:
        raise InputError(f"the workspace's wrapper {program!r} was not found")
    return [str(Path(found).absolute()), *arguments]


def in_folder(goal: Goal, roles: list[Role], folder: Path, shell: Shell) -> None:
    """`roles` are those whose agents run here."""
    probe = replace(shell, seconds=_SECONDS_TO_PROBE)
    require_commands(goal, roles, folder, partial(probe.run, cwd=folder))


def in_workspace(
    goal: Goal, roles: list[Role], folder: Path, workspace: GitWorkspace, *, has_begun: bool
) -> None:
    """In a clone, which the setup has prepared. It may change the workspace's `shell`."""
    _require_private_setup(workspace.settings)
    repository, guard = workspace.repository, workspace.settings.guard
    checks = checks_of(goal, guard)
    with workspace.for_checks.at(repository.start) as clone:

        def probe(command: str, stdin: str = "") -> CheckRun:
            return replace(workspace.shell, seconds=_SECONDS_TO_PROBE).run(
                command, clone.path, stdin
            )

        if workspace.settings.wrapper and not (ran := probe("true")).passed:
            raise InputError(f"the workspace's wrapper cannot run a command: {ran}")
        workspace.put_first_on_path(roots := import_roots(checks, repository, probe))
        require_own_code(checks, repository, probe, has_roots=bool(roots))
        require_commands(goal, roles, folder, probe)
        if guard and not has_begun and not (ran := workspace.shell.run(guard, clone.path)).passed:
            raise InputError(f"the guard is red before any work, so nothing could land: {ran}")


def _require_private_setup(settings: Workspace) -> None:
    """Only where the pip is plainly the user's own."""
    plain = (" ".join(step.words) for step in steps(settings.setup or "") if not step.setting)
    if not settings.wrapper and any(map(_EDITABLE.match, plain)):
        raise InputError(
            "the workspace's setup would point your own Python environment at each clone in turn, "
            "and leave it broken. Leave the editable install out, as checks import their clone's "
            "code without it; or make a venv in the clone"
        )

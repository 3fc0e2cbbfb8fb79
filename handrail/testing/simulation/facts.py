"""The simulator's own record of a night: what really happened, whatever the state says."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from handrail.state import (
    GOAL,
    Goal,
    Handoff,
    Return,
    Roster,
    Stage,
    StateView,
    Task,
    Usage,
    Workspace,
)
from handrail.state.scopes import covers
from handrail.testing.simulation.world import FakeRepository

REASONING = "<private reasoning>"
A_PERSON = "a person"


@dataclass
class Deed:
    """One call of an agent."""

    lease_id: str
    task_id: str
    role: str
    stage: Stage
    handoff: Handoff
    returned: Return | None = None
    approvals: set[object] = field(default_factory=set)
    """Of its work: the reviewers, the gates and the person that have let it pass."""


class Facts:
    def __init__(
        self, goal: Goal, roster: Roster, workspace: Workspace | None, repository: FakeRepository
    ) -> None:
        self.goal, self.roster, self.repository = goal, roster, repository
        self.limits, self.has_workspace = roster.limits, workspace is not None
        self.listed = {task.id: task for task in goal.tasks}
        commands = [goal.check, workspace and workspace.guard, *(t.check for t in goal.tasks)]
        self.checks = [command for command in commands if isinstance(command, str)]
        self._protected = workspace.protected if workspace else []
        globs = [*goal.writes, *self._protected, *(g for t in goal.tasks for g in t.writes)]
        self.paths = sorted({"stray.txt", *map(_a_path_in, globs)})

        self.is_told_to_stop = False
        self.turns: dict[str, Deed] = {}
        self.running: dict[str, Deed] = {}
        self.recorded: set[str] = set()
        """These three are by lease, and the rest by task."""
        self.last_turn: dict[str, Deed] = {}
        self.work: dict[str, Deed] = {}
        self.spent: defaultdict[str, Usage] = defaultdict(Usage)
        self.failures: Counter[str] = Counter()
        self.moves: Counter[str] = Counter()
        self.spent_by: defaultdict[str, Usage] = defaultdict(Usage)
        """By role."""
        self.accepted: set[str] = set()

    def files_in(self, globs: Sequence[str]) -> list[str]:
        return [p for p in self.paths if covers(globs, p) and not covers(self._protected, p)]

    def terms(self, view: StateView, task_id: str) -> Task:
        """The user's task that this one is or is a part of, or what they said of planned ones."""
        top = view.lineage(task_id)[-1].task.id
        reviewers: list[str] | None = None if task_id != GOAL or self.goal.rubric else []
        return self.listed.get(top) or Task(id=top, writes=self.goal.writes, reviewers=reviewers)

    def on_the_branch(self) -> list[str]:
        return list(self.repository.files(self.repository.tip).values())


def _a_path_in(glob: str) -> str:
    filled = glob.strip("/").removeprefix("./").replace("**", "d/f").replace("*", "f")
    return re.sub(r"\?|\[(.)[^\]]*\]", lambda wild: wild[1] or "f", filled)

"""The simulated person's notes and amendments."""

from contextlib import suppress
from random import Random

from handrail.engine.steering import store_amendment, store_note
from handrail.errors import InputError, StorageError
from handrail.models import Goal, Task
from handrail.rules.amendments import without_needs
from handrail.state import Roster
from handrail.store import Store

_MOST_ACTIONS = 5


class RandomSteering:
    """Now and then, tells a task something, or adds, changes, drops or selects tasks."""

    def __init__(self, rng: Random, store: Store, run_id: str, roster: Roster, goal: Goal) -> None:
        self._rng, self._store, self._run_id, self._roster = rng, store, run_id, roster
        self._goal, self._first_tasks = goal, goal.tasks
        self._left = _MOST_ACTIONS if rng.random() < 0.4 else 0

    def moments(self) -> list[float]:
        """Return the seconds after the start of a session at which the person acts."""
        count = self._rng.randint(0, 2) if self._left else 0
        return [self._rng.randint(0, 12) + 0.75 for _ in range(count)]

    def act(self) -> bool:
        """Store a note or an amendment, and return whether one was stored."""
        if not self._left or self._rng.random() < 0.3:
            return False
        self._left -= 1
        with suppress(InputError, StorageError):
            if self._goal.tasks and self._rng.random() < 0.3:
                task_id = self._rng.choice(self._goal.tasks).id
                store_note(self._store, self._run_id, task_id, f"Note {self._left}")
            else:
                goal = self._goal.model_copy(update={"tasks": self._amended_tasks()})
                only = [self._rng.choice(goal.tasks).id] if self._rng.random() < 0.2 else []
                store_amendment(self._store, self._run_id, self._roster, goal, None, only)
                self._goal = goal
            return True
        return False

    def _amended_tasks(self) -> list[Task]:
        rng, tasks = self._rng, list[Task]()
        dropped = {task.id for task in self._goal.tasks if rng.random() < 0.2}
        for task in (task for task in self._goal.tasks if task.id not in dropped):
            change = rng.choice([{"brief": f"Redo {self._left}"}, {"check": f"new {task.id}"}])
            changed = task.model_copy(update=change) if rng.random() < 0.3 else task
            tasks.append(without_needs(changed, dropped))
        if not tasks or rng.random() < 0.5:
            like = rng.choice([*self._first_tasks, Task(id="new")])
            after = [task.id for task in tasks if rng.random() < 0.3]
            fields = {"id": f"added{self._left}", "after": after, "need": None}
            tasks.append(like.model_copy(update=fields))
        return tasks

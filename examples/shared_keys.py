"""Parallel tasks add to one key, and it ends in task order whichever finishes first."""

from typing import Annotated

from typing_extensions import TypedDict

from handrail import Done, Goal, Limits, Role, Task, Team, Turn
from handrail.reducers import append


class Board(TypedDict):
    sources: Annotated[list[str], append]


def research(turn: Turn) -> Done:
    return Done("Read it.", shared={"sources": [f"A guide to {turn.handoff.task_id}"]})


team = Team([Role(id="researcher", agent=research)], Limits(max_children=2), shared=Board)
result = team.run(Goal(id="birds", tasks=[Task(id="owls"), Task(id="larks")]))

assert result.shared["sources"] == ["A guide to owls", "A guide to larks"]
print(result.shared["sources"])

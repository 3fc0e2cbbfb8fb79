"""The state of a run: each key with its type and its reducer. Every saved value is plain JSON."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from langgraph.channels import EphemeralValue, UntrackedValue
from langgraph.managed import RemainingSteps
from typing_extensions import TypedDict

from handrail.models import Goal, Json, RunResult
from handrail.models.limits import merge_limits
from handrail.reducers import add, append, deep_merge, delta, merge_by_key, replace, sorted_queue
from handrail.state.stored import (
    EntryJson,
    EventJson,
    LeaseJson,
    PlannedJson,
    ProgressJson,
    QueueItem,
    first_record,
)


class TeamInput(TypedDict, total=False):
    """The input of a team's graph: `{"goal": goal}`, or `{}` to go on with the thread's run.

    Example:
        >>> from handrail import Goal, Task
        >>> given = TeamInput(goal=Goal(id="birds", tasks=[Task(id="owls")]))
    """

    goal: Annotated[Goal | Json, EphemeralValue]


class TeamOutput(TypedDict, total=False):
    """The output of a team's graph. The result is not saved in checkpoints.

    Example:
        >>> from handrail import Goal, Role, Task, Team
        >>> graph = Team([Role(id="writer", agent=lambda turn: "Hoot.")]).graph().compile()
        >>> output = graph.invoke({"goal": Goal(id="birds", tasks=[Task(id="owls")])})
        >>> print(output["result"].status)
        done
    """

    result: Annotated[RunResult, UntrackedValue]


class TeamState(TeamInput, TeamOutput, total=False):
    """The state of a team's graph. Read it through `StateView`, and update it through `Draft`.

    A key under `delta` is saved as its writes, not as its whole value.

    Example:
        >>> from langgraph.graph import StateGraph
        >>> graph = StateGraph(TeamState, input_schema=TeamInput, output_schema=TeamOutput)
    """

    surface: Annotated[Json, delta(first_record)]
    """The `Goal`, without its tasks."""
    given_goal: Annotated[Goal, UntrackedValue]
    """The invocation's `Goal`, if it holds the functions of Python checks. It is never saved."""
    limits: Annotated[Json, delta(merge_limits)]
    """The `Limits`."""
    tasks: Annotated[dict[str, PlannedJson], delta(merge_by_key)]
    """Each task with its place among the others, by id."""
    frontier: Annotated[dict[str, ProgressJson], delta(deep_merge)]
    """How far each task has got, by id."""
    queue: Annotated[list[QueueItem], delta(sorted_queue)]
    """The tasks that are ready for a lease, most urgent first."""
    leases: Annotated[dict[str, LeaseJson], delta(merge_by_key)]
    """The turns, landings and audits that are under way, by id."""
    arrivals: Annotated[list[EventJson], delta(append)]
    """Every event that `collect` brought in. Outputs and diffs are stored only here."""
    seen: Annotated[dict[str, int], delta(merge_by_key)]
    """The repeat guard's memory: the index of the event at which each fingerprint was seen."""
    shared: Annotated[dict[str, Json], delta(merge_by_key)]
    """Each admitted `SharedWrite`, by the index of its receipt."""
    mail: Annotated[dict[str, list[tuple[int, int, str]]], delta(merge_by_key)]
    """By task, a `MessageRef` for each message that no turn has taken yet."""
    questions: Annotated[dict[str, Json], delta(merge_by_key)]
    """Each `Question` that waits for a person, by id."""
    tallies: Annotated[dict[str, Json], delta(merge_by_key)]
    """Each role's `RoleUsage`."""
    ledger: Annotated[list[EntryJson], delta(append)]

    spend: Annotated[Json, deep_merge]
    """The `Spend`."""
    default_steps: Annotated[int, replace]
    """What `max_steps` is when the user gives none."""
    last_charge: Annotated[int, replace]
    """The number of the last charge in the journal that `spend` includes."""
    step: Annotated[int, add]
    """How many turns have been collected."""
    closed: Annotated[int, add]
    """How many tasks were worked to an end, which gives the mean cost of one."""
    head: Annotated[str, replace]
    """In a workspace, the commit that the run's branch is at."""
    shares: Annotated[list[str], replace]
    """The workspace's `shares`."""
    sync: Annotated[Json, replace]
    """During a sync, the commit that the branch is still at, and the tasks that must land again."""
    audit: Annotated[Literal["due", "passed"], replace]
    concluded: Annotated[Json, replace]
    """A summary of the shared keys in the last result, for a replay to compare."""
    contract_phase: Annotated[str, replace]
    """With `orchestration`, the current `Phase`."""
    phase: Annotated[Literal["opening", "running", "over"], replace]
    supersteps_left: RemainingSteps
    """LangGraph sets this and never saves it, so only `collect` may read it."""


def own_values(state: Mapping[str, Any]) -> Json:
    """Return the keys that the user's own wiring adds to `TeamState`, with their values."""
    return {key: value for key, value in state.items() if key not in TeamState.__annotations__}

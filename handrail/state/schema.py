"""The state of a run: each key with its reducer. Every value that is saved is plain JSON."""

from typing import Annotated, Any, Literal

from langgraph.channels import EphemeralValue, UntrackedValue
from langgraph.managed import RemainingSteps
from typing_extensions import TypedDict

from handrail.models import Goal, Json, RunResult
from handrail.reducers import add, append, deep_merge, delta, merge_by_key, replace, sorted_queue
from handrail.reducers.recycling import Recycling
from handrail.state.stored import first_record


class TeamInput(TypedDict, total=False):
    goal: Annotated[Goal | Json, EphemeralValue]


class TeamOutput(TypedDict, total=False):
    result: Annotated[RunResult, UntrackedValue]


class TeamState(TeamInput, TeamOutput, total=False):
    """Read it through `StateView`. Keys under `delta` or `Recycling` are saved as writes."""

    surface: Annotated[Json, delta(first_record)]
    """The `Goal` without its tasks."""
    limits: Annotated[Json, delta(deep_merge)]
    tasks: Annotated[dict[str, Json], delta(merge_by_key)]
    """A `Planned` task by id."""
    frontier: Annotated[dict[str, Json], Recycling(deep_merge)]
    """Each task's `Progress`."""
    queue: Annotated[list[list[Any]], Recycling(sorted_queue)]
    """The tasks that are ready for a lease, most urgent first."""
    leases: Annotated[dict[str, Json], delta(merge_by_key)]
    arrivals: Annotated[list[Json], Recycling(append)]
    """All that `collect` brought in. Outputs and diffs are stored here and nowhere else."""
    seen: Annotated[dict[str, int], Recycling(merge_by_key)]
    """The repeat guard's memory: the arrival at which each fingerprint was first seen."""
    shared: Annotated[dict[str, Json], Recycling(merge_by_key)]
    """Each admitted `SharedWrite`, by the index of its receipt."""
    mail: Annotated[dict[str, list[Any]], delta(merge_by_key)]
    """Each task's `MessageRef` messages that no turn has taken yet."""
    questions: Annotated[dict[str, Json], delta(merge_by_key)]
    """Each `Question` that waits for a person, by id."""
    tallies: Annotated[dict[str, Json], delta(merge_by_key)]
    """Each role's `RoleUsage`."""
    ledger: Annotated[list[Json], Recycling(append)]

    spend: Annotated[Json, deep_merge]
    default_steps: Annotated[int, replace]
    """What `max_steps` is when the user gives none."""
    last_charge: Annotated[int, replace]
    """The number of the last journal charge that `spend` includes."""
    step: Annotated[int, add]
    """Turns collected."""
    closed: Annotated[int, add]
    """Tasks that were worked to an end, which gives the mean cost of one."""
    head: Annotated[str, replace]
    """In a workspace, the commit that the run's branch is at."""
    audit: Annotated[Literal["due", "passed"], replace]
    concluded: Annotated[Json, replace]
    """The shared keys in brief, as the last result had them."""
    contract_phase: Annotated[str, replace]
    """Under a contract, its `Phase`."""
    phase: Annotated[Literal["opening", "running", "over"], replace]
    supersteps_left: RemainingSteps
    """Set by LangGraph and never saved, so only `collect` may read it."""

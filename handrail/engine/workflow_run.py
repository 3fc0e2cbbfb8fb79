"""The `Run` of a workflow, whose forks and replays are about the user's graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

from langchain_core.runnables import RunnableConfig

from handrail.agents.user_graph import AnyGraph, UserGraph, without_checkpointer
from handrail.engine.history import StepRef
from handrail.engine.run import Run
from handrail.errors import InputError, unknown
from handrail.graph.replay import replay_to_end, wire_for_long_runs
from handrail.graph.workflow import wire_workflow
from handrail.models import GraphProgress, Json, Kind, Limits, Reason
from handrail.models.graphs import GRAPH, CheckpointEntry
from handrail.patches.pregel import restored_channels, stored_values, untracked_in
from handrail.runtime.context import Location
from handrail.runtime.graph_replay import GraphReplay
from handrail.secrets import Secrets
from handrail.state import Draft, Roster
from handrail.state.graph_log import GraphLog, is_state_key, last_number, rows_of
from handrail.state.values import ValueWriter
from handrail.state.view import Recording
from handrail.views.snapshot import Result


class WorkflowRun(Run):
    """One run of a `Workflow`. It is a `Run` whose steps are the supersteps of your graph."""

    def fork(  # type: ignore[override]
        self,
        step: StepRef,
        values: Mapping[str, Any] | None = None,
        graph: AnyGraph | None = None,
        limits: Limits | None = None,
        *,
        run_id: str | None = None,
        config: RunnableConfig | None = None,
        context: Any = None,
    ) -> "WorkflowRun":
        """Return a new run that keeps the first steps of this one, and pays only for what follows.

        The fork is in the same database, with its own budget. This run does not change.

        Args:
            step: The last step to keep, given as for `at`.
            values: Updates to the state. They go through its reducers, and the edges of the last
                nodes then decide again, as with LangGraph's `update_state`. A subgraph that is
                running at that step starts again.
            graph: The graph to continue with, in place of this run's.
            limits: Only the fields that you set change.
            run_id: The id of the fork. By default it is made from the graph's name and the time.
            config: LangGraph's config, which is added to this run's.
            context: LangGraph's context, in place of this run's.
        """
        role = self._driver.roster.roles[GRAPH]
        new: UserGraph = role.agent.with_settings(config, context)
        if graph is not None:
            new = replace(new, graph=without_checkpointer(graph))
        edit = partial(_edit_state, new, values or {}, is_new_graph=graph is not None)
        roles = [role.model_copy(update={"agent": new})]
        return self._fork(step, roles, limits, None, run_id, edit)

    def replay(self) -> Result:
        """Do the same as `Workflow.replay`, with this run's own graph, as a fork needs."""
        driver = self._driver
        return check_graph(self._recording(with_calls=True), driver.roster, driver.location)

    def rerun(self, *, ignore: Sequence[str] = ()) -> Result:
        """Do the same as `Workflow.rerun`, with this run's own graph, as a fork needs."""
        driver, recording = self._driver, self._recording(with_calls=True)
        return check_graph(
            recording, driver.roster, driver.location, ignore=ignore, runs_nodes=True
        )


def check_graph(recording: Recording, roster: Roster, location: Location, **options: Any) -> Result:
    """Replay a workflow's recording, and return its result. `options` are for `GraphReplay`."""
    with GraphReplay(recording, roster, location, **options) as replay:
        return replay_to_end(replay, partial(wire_for_long_runs, wire_workflow, roster))


def _edit_state(
    graph: UserGraph, values: Mapping[str, Any], draft: Draft, _: Roster, *, is_new_graph: bool
) -> dict[int, Json]:
    """Add a checkpoint with the edited state, from which the last nodes' edges decide again."""
    if not isinstance(values, Mapping):
        raise InputError(f"values must be a dict of updates by key, not a {type(values).__name__}")
    events = draft.state["arrivals"]
    log, rows = GraphLog(events), rows_of(events)
    checkpoints = log.invocations[0].checkpoints if log.invocations else []
    latest = checkpoints[-1] if checkpoints else None
    ran = latest.get("rerouted") or latest.get("ran", []) if latest else []
    gone = [name for each in ran if (name := log.nodes[each]["name"]) not in graph.graph.nodes]
    if not values:
        step = next((each for each in reversed(events) if each.get("nodes")), None)
        is_in_a_subgraph = step and step["entries"][-1]["invocation"]
        if not (is_new_graph and ran) or gone or is_in_a_subgraph:
            _discard_finished_nodes(draft, log)
            return {}
    if not (latest and ran):
        raise InputError("the graph has not taken in its input by then; start a new run instead")
    if gone:
        raise InputError(f"`values` follow the node {gone[0]!r}, and the graph has no such node")
    table = ValueWriter(rows, graph.objects, Secrets())
    before = latest if "rerouted" in latest else checkpoints[-2]
    triggers = [pair for pair in table.pairs(before["values"]) if not is_state_key(pair[0])]
    pairs = [(key, table.read(each)) for key, each in triggers]
    pairs += _updated(graph, table, latest, values)
    stored = table.add_pairs(pairs, untracked_in(graph.graph.channels))
    entry: CheckpointEntry = {
        **before,
        "id": str(uuid4()),
        "values": list(stored),
        "rerouted": ran,
    }
    entry.pop("ran", None)
    entry.pop("in_place", None)
    edit = GraphProgress(number=last_number(events), rows=table.rows[len(rows) :], entries=[entry])
    draft.writes["arrivals"] = [edit.to_json()]
    draft.merge("questions", dict.fromkeys(draft.state["questions"]))
    if values:
        text = f"the user wrote to the state's keys: {', '.join(values)}"
        draft.log(Kind.EDITED, Reason("values", text, keys=list(values)))
    return {}


def _discard_finished_nodes(draft: Draft, log: GraphLog) -> None:
    """Have all nodes of the unfinished supersteps run, as their results belong to later steps."""
    if entries := [each.checkpoints[-1] for each in log.invocations if each.finished]:
        discard = GraphProgress(number=last_number(draft.state["arrivals"]), entries=entries)
        draft.writes["arrivals"] = [discard.to_json()]


def _updated(
    graph: UserGraph, table: ValueWriter, latest: CheckpointEntry, values: Mapping[str, Any]
) -> list[tuple[str, Any]]:
    """Return what the state's channels hold once `values` have gone through their reducers."""
    specs = graph.state_channels
    state, untracked = {}, untracked_in(specs)
    for key, stored in table.pairs(latest["values"]):
        state[key] = table.read(stored, missing := list[str]())
        if missing and key in specs and key not in (*untracked, *values):
            raise InputError(f"the state's key {key!r} holds {missing[0]}")
    channels = restored_channels(specs, state)
    for key, value in values.items():
        if key not in channels:
            raise InputError(f"values: {unknown('key', key, channels)}")
        try:
            channels[key].update([value])
        except Exception as error:
            raise InputError(f"values: the reducer of {key!r} refuses it: {error!r}") from error
    return stored_values(channels)

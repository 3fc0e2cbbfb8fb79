"""The LangGraph checkpointer that keeps a team's graph in the store."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)
from langgraph.constants import TASKS
from langgraph.types import Send

from handrail.errors import InputError
from handrail.models import Json, is_turn
from handrail.patches.langgraph import save_in_the_graphs_thread
from handrail.state.schema import own_values
from handrail.state.stored import GROWING
from handrail.store.checkpoints import Checkpoints, SavedCheckpoint, next_nodes, whole_values


class Saver(BaseCheckpointSaver[int]):
    """Stores a node's writes together with the checkpoint that they lead to, in one commit.

    That is enough because one node runs at a time, and any node can run again: all are pure except
    `collect` and `finish`, whose effects are in the journal. For the same reason, `batch_turns` can
    store all that follows from a turn in one commit, just before one of those two nodes runs.
    """

    def __init__(self, checkpoints: Checkpoints, *, batch_turns: bool = False) -> None:
        super().__init__()
        self._checkpoints, self._batch_turns = checkpoints, batch_turns
        self._is_in_turn = False
        self._written: dict[str, Json] = {}
        """What the latest node wrote to the keys that grow, by run id."""

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        if not _is_of_a_subgraph(config):
            self._written[_run_id(config)] = {key: each for key, each in writes if key in GROWING}

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        if _is_of_a_subgraph(config):
            return config
        run_id, channels = _run_id(config), checkpoint["channel_values"]
        # This also drops LangGraph's snapshots of those keys, which are slower to read than writes.
        values = {key: value for key, value in channels.items() if key not in GROWING}
        if values.get(TASKS):
            values[TASKS] = [[send.node, send.arg] for send in values[TASKS]]
        written, source = self._written.pop(run_id, {}), metadata["source"]
        _require_storable(values)
        # Only a run's first node writes the goal itself. An amendment's is under a key.
        if "id" in written.get("surface", ()) and metadata["step"] > 1:
            raise InputError(
                "a node of the team's graph returned the whole state, which would double it. "
                "Return only the keys that the node changes"
            )
        self._checkpoints.add(
            run_id,
            {**checkpoint, "channel_values": values},
            {"source": source, "step": metadata["step"]},
            written if source == "loop" else {},  # new input discards an interrupted node
        )
        self._is_in_turn |= any(map(is_turn, written.get("arrivals", ())))
        self._is_in_turn &= next_nodes(values).isdisjoint({"collect", "finish"})
        if not (self._batch_turns and self._is_in_turn):
            self._checkpoints.save()
        return _config(run_id, checkpoint["id"])

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if _is_of_a_subgraph(config) or (saved := self._find(config)) is None:
            return None
        values = saved.checkpoint["channel_values"]
        if TASKS in values:
            values[TASKS] = [Send(*each) for each in values[TASKS]]
        metadata = cast(CheckpointMetadata, {**saved.metadata, "parents": {}})
        checkpoint = cast(Checkpoint, saved.checkpoint)
        found = _config(saved.run_id, saved.id)
        return CheckpointTuple(found, checkpoint, metadata, pending_writes=[])

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        saved = self._find(config)
        assert saved is not None, "LangGraph asks only for the history of a checkpoint that it has"
        grown = self._checkpoints.grown(saved)
        return {key: {"seed": grown[key], "writes": []} for key in channels}

    def _find(self, config: RunnableConfig) -> SavedCheckpoint | None:
        checkpoint_id = config["configurable"].get("checkpoint_id")
        return self._checkpoints.latest(_run_id(config), checkpoint_id=checkpoint_id)


# Handing a save to a thread and back costs more than the save, above all with many turns awake.
save_in_the_graphs_thread(Saver)


def _is_of_a_subgraph(config: RunnableConfig) -> bool:
    """A subgraph in the user's wiring is part of one node, so it needs no checkpoints."""
    return bool(config["configurable"].get("checkpoint_ns"))


def _require_storable(values: Json) -> None:
    """Raise `InputError` if a resume would not get back the state of the user's own wiring."""
    nodes = sorted(next_nodes(values)) + [node for node, _ in values.get(TASKS, ())]
    if len(nodes) > 1:
        raise InputError(
            f"the team's graph would run {' and '.join(nodes)} at once. Wire them one after the "
            "other: turns run side by side, but nodes never do"
        )
    for key, value in own_values(whole_values(values)).items():
        if not _is_json(value):
            raise InputError(
                f"the state's key {key!r} must hold plain JSON, not {value!r:.80}. "
                "Use lists, and dicts with text as keys"
            )


def _is_json(value: object) -> bool:
    try:
        return bool(json.loads(json.dumps(value, allow_nan=False)) == value)
    except (TypeError, ValueError):
        return False


def _run_id(config: RunnableConfig) -> str:
    return str(config["configurable"]["thread_id"])


def _config(run_id: str, checkpoint_id: str) -> RunnableConfig:
    return {
        "configurable": {"thread_id": run_id, "checkpoint_ns": "", "checkpoint_id": checkpoint_id}
    }

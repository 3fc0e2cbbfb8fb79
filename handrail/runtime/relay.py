"""Pass a workflow's progress from its job to the driver, and the driver's leave to go on back.

Both go through the database, so a result is safe from the moment that the job has it, and the job
may be on a remote worker. The job adds a payload for each piece of progress. The driver makes an
event of it, and removes it when it wants the next. The job starts no node while a step is there.
"""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from handrail.models import GraphProgress, Json
from handrail.state import StateView
from handrail.state.graph_log import Events, last_number
from handrail.store import Store
from handrail.store.checkpoints import Checkpoints
from handrail.threads import POLL_SECONDS, clock

_QUICKEST_POLL = 0.002


class Orders(NamedTuple):
    """What the driver wants of the job."""

    may_go_on: bool
    must_stop: bool


class Relay:
    """One side of the exchange. A job in the driver's own process has the same object."""

    def __init__(
        self,
        store: Store,
        run_id: str,
        *,
        on_send: Callable[[], None] | None = None,
        fence: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """With `on_send`, the two sides call each other. Without it, each must poll.

        `fence` raises if another job has taken this one's place.
        """
        self._store, self._run_id, self._payloads = store, run_id, store.payloads(run_id)
        self.is_polled, self._on_send, self._fence = not on_send, on_send or (lambda: None), fence
        self.on_orders: Callable[[], None] = lambda: None
        self._sent, self._has_sent_stop, self._active_at = 0, False, clock.now()

    @property
    def poll_seconds(self) -> float:
        """How long to wait before looking again. Quick nodes come close together."""
        quiet = clock.now() - self._active_at
        return (
            min(max(quiet / 10, _QUICKEST_POLL), POLL_SECONDS) if self.is_polled else POLL_SECONDS
        )

    # The job's side

    def history(self) -> tuple[StateView, Events]:
        """Return the run's latest state, and its events with the progress that they lack."""
        # In this order, since the driver removes a payload only after it has saved its event.
        sent = [json.loads(each) for each in self._payloads.contents("graph") if each]
        checkpoints = Checkpoints(self._store.connection)
        view = checkpoints.view(checkpoints.latest(self._run_id))
        collected = last_number(view.state["arrivals"])
        waiting = [each for each in sent if each["number"] > collected]
        self._sent = collected + len(waiting)
        return view, [*view.state["arrivals"], *waiting]

    def send(self, progress: Json) -> None:
        label = {"number": self._sent + 1, "is_step": "nodes" in progress}
        # The state from before the first step, or after an edit, must not come with the next step.
        label["ends_event"] = label["is_step"] or any(map(_is_outermost, progress["entries"]))
        content = json.dumps({"number": label["number"], **progress}).encode()
        with self._fence():
            self._payloads.send("graph", label, content)
        self._sent, self._active_at = self._sent + 1, clock.now()
        self._on_send()

    @property
    def has_driver(self) -> bool:
        return self._store.drivers.is_driven(self._run_id)

    def orders(self) -> Orders:
        labels = [each.label for each in self._payloads.listed("graph")]
        has_step = any(each.get("is_step") for each in labels)
        if not has_step:
            with self._fence():  # the leave may be meant for the job that has replaced this one
                pass
        return Orders(may_go_on=not has_step, must_stop=any("stop" in each for each in labels))

    # The driver's side

    def open(self) -> None:
        for payload in self._payloads.listed("graph"):
            if "stop" in payload.label:
                self._payloads.remove(payload)

    def ask_to_stop(self) -> None:
        """Tell the job to start no more nodes."""
        if not self._has_sent_stop:
            self._has_sent_stop = True
            self._payloads.send("graph", {"stop": True})
            self.on_orders()

    def take(self, view: StateView) -> GraphProgress | None:
        """Remove what the state has, and return the progress after it, up to the end of a step."""
        collected, parts = last_number(view.state["arrivals"]), list[Json]()
        payloads = [each for each in self._payloads.listed("graph") if "number" in each.label]
        if old := [each for each in payloads if each.label["number"] <= collected]:
            self._payloads.remove(*old)
            self._active_at = clock.now()
            self.on_orders()
        for payload in payloads[len(old) :]:
            parts.append(json.loads(self._payloads.content(payload)))
            if payload.label["ends_event"]:
                break
        if not parts:
            return None
        joined = {
            key: [item for part in parts for item in part[key]] for key in ("rows", "entries")
        }
        return GraphProgress.model_validate(parts[-1] | joined)


def _is_outermost(entry: Json) -> bool:
    return bool(entry["kind"] == "checkpoint" and entry["invocation"] == 0)

"""The recorded agents and people, for a run that goes on with only some of them live."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

from langgraph.checkpoint.memory import InMemorySaver

from handrail.agents import Turn
from handrail.errors import Divergence
from handrail.graph import wire
from handrail.graph.replaying.playback import OF_A_ROLE, Playback
from handrail.graph.replaying.replay import replayed_states
from handrail.state import (
    Failed,
    Json,
    Opened,
    Question,
    Receipt,
    Recording,
    Roster,
    Starved,
    StateView,
    handoff_for,
)
from handrail.state.plain import plain
from handrail.state.role import Signature
from handrail.state.shared import in_brief


class StandIn:
    """An agent that knows only what the recorded ones were asked, and what they returned."""

    def __init__(self, recording: Recording, roster: Roster, step: int) -> None:
        self.misses: list[Divergence] = []
        self._roster, self._alike = roster, recording.alike
        self._turns: list[tuple[Json, Receipt]] = []
        self._answers: list[tuple[Question, str]] = []
        roles = recording.opened.roles
        for before, view in _arrivals(recording, roster):
            arrival = view.arrival
            roles = arrival.roles if isinstance(arrival, Opened) else roles
            if isinstance(arrival, Receipt) and arrival.role and view.state["step"] > step:
                shared = arrival.glimpse.shared if arrival.glimpse else {}
                asked = _asked(before, roster, arrival.lease_id, roles[arrival.role], shared)
                self._turns.append((asked, arrival))
            given = getattr(arrival, "answers", {}) if view.state["step"] >= step else {}
            self._answers += [(q, given[q.id]) for q in before.questions() if q.id in given]

    def __call__(self, turn: Turn) -> Any:
        role, shared = self._roster.roles[turn.role.id], in_brief({**turn.shared})
        asked = _asked(turn.view, turn.roster, turn.lease.id, role.signature(), shared)
        ours = [
            (recorded, receipt)
            for recorded, receipt in list(self._turns)
            if (receipt.task_id, receipt.role) == (turn.lease.task_id, role.id)
            and not isinstance(receipt.returned, Starved)
        ]
        for recorded, receipt in ours:
            if not self._unlike(recorded, asked):
                self._turns.remove((recorded, receipt))
                for message in receipt.messages:
                    turn.send(message.to, message.payload)
                return receipt.returned
        nearest = min(
            (recorded for recorded, _ in ours),
            key=lambda recorded: len(self._unlike(recorded, asked)),
            default={"handoff.task_id": None},
        )
        field, step = self._unlike(nearest, asked)[0], turn.view.state["step"] + 1
        about = f"\n  {role.id!r} has no recorded return for this; give it as live too"
        self.misses.append(Divergence(step, field, nearest[field], asked.get(field), about))
        return Failed("it is not in the recording", retry=False)

    def answers_to(self, questions: list[Question]) -> dict[str, str]:
        """Each is given once, and an approval only of the same work."""
        answers = {}
        for question in questions:
            for recorded, text in self._answers:
                if self._alike(*(each.model_dump(exclude={"id"}) for each in (recorded, question))):
                    answers[question.id] = text
                    self._answers.remove((recorded, text))
                    break
        return answers

    def _unlike(self, recorded: Json, asked: Json) -> list[str]:
        return [name for name in recorded if not self._alike(recorded[name], asked.get(name))]


def _arrivals(recording: Recording, roster: Roster) -> Iterator[tuple[StateView, StateView]]:
    """The states before and after each, as far as today's gates still take the recorded way."""
    states = replayed_states(Playback(recording), partial(wire, roster), InMemorySaver(), "exit")
    with suppress(Divergence):
        for before, view in pairwise(map(StateView, states)):
            if before.state.get("arrivals") and view.now > before.now:
                yield before, view


def _asked(view: StateView, roster: Roster, lease_id: str, role: Signature, shared: Json) -> Json:
    lease = view.leases[lease_id]
    groups = {
        f"roles.{lease.role}": role.model_dump(include={*OF_A_ROLE}),
        "handoff": plain(handoff_for(view, roster, lease)) | {"budget": None},
        "shared": shared,
    }
    fields = {f"{group}.{name}": value for group in groups for name, value in groups[group].items()}
    inbox = [view.receipt(posted.receipt).messages[posted.place] for posted in lease.inbox]
    return fields | {"inbox": plain(inbox)}

"""The tools through which a chat model works with its team. Each only notes an intention.

When the reply's tool calls have all been answered, the intentions become the turn's typed return,
and go through the orchestrator and the gate like any other.
"""

import json
import re
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, cast

from langchain_core.messages import ToolCall
from langgraph.config import get_config
from pydantic import BaseModel, Field, ValidationError, create_model

from handrail.agents import prompts
from handrail.agents.prompts import may_ask, may_split
from handrail.agents.turn import Turn
from handrail.models import Ask, Json, Split, Stage, Task, Transfer
from handrail.models.base import Lines, Text, UserRecord, explain, normalize_name
from handrail.models.values import NotJson
from handrail.state.shared import SharedWrite

_TRANSFER = "transfer_to_"


class Passing(UserRecord):
    brief: str = Field(description="What the receiver should do.")
    expects: str = Field("", description="What the receiver must produce.")
    output: str | None = Field(None, description="Your work so far, if you have any.")
    tried: Lines = Field([], description="Approaches that need no second try.")
    decided: Lines = Field([], description="Choices to keep to.")
    open_questions: Lines = Field([], description="What is still unknown.")


def signalling(hints: Sequence[str]) -> Json:
    """The field through which a model raises one of its role's hints, if it has any."""
    names: Any = Literal[tuple(hints)]
    return {"signal": (names, Field(description="The signal that this raises."))} if hints else {}


@cache
def _with_signal(name: str, base: type[BaseModel], hints: tuple[str, ...]) -> type[BaseModel]:
    model: type[BaseModel] = create_model(name, __base__=base, **signalling(hints))
    return model


@cache
def _schema_of(model: type[BaseModel]) -> str:
    """As text, since a provider's client may change the copy that it is given."""
    return json.dumps(model.model_json_schema())


def transfer_from(passing: Passing, **more: Any) -> Transfer:
    fields = dict(passing)
    return Transfer(signals=fields.pop("signal", []), **fields, **more)


class _Signal(UserRecord):
    pass


class Delegation(UserRecord):
    id: str = Field(description="A short name for the task.")
    brief: str = Field(description="What to do.")
    role: str | None = Field(None, description="The worker to do it. By default, any.")
    after: Lines = Field([], description="The ids of tasks whose output it needs.")
    writes: Lines = Field([], description="The files that it may change.")


class _Update(UserRecord):
    key: str
    value: Any = Field(description="For a list, only the items to add.")


class _Letter(UserRecord):
    to: str
    text: str


class _Question(UserRecord):
    question: Text


class Refused(Exception):
    """Its message is the tool's answer."""


class TeamTools:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self.shared: Json = {}
        self.transfer: Transfer | None = None
        self.question: Ask | None = None
        self.tasks: list[Task] = []
        is_work = turn.lease.stage == Stage.WORK
        self._receivers = {_tool_name(to): to for to in turn.role.transfers_to if is_work}
        self._signals: list[str] = []
        hints = tuple(turn.role.hints)
        passing = _with_signal("Transfer", Passing, hints) if hints else Passing
        self._offered: dict[str, tuple[str, type[BaseModel]]] = {
            name: (f"Pass the task to {to}, and end your turn.", passing)
            for name, to in self._receivers.items()
        }
        if is_work and hints[1:]:
            about = "Have your finished work raise this signal, and not the first."
            self._offered["raise_signal"] = (about, _with_signal("Signal", _Signal, hints))
        if may_split(turn):
            about = "Have one task done. Call it once for each task, all in one reply."
            self._offered["delegate"] = (about, Delegation)
        if may_ask(turn):
            about = "Ask a person, and end your turn. The task comes back with the answer."
            self._offered["ask_person"] = (about, _Question)
        if turn.role.lane != "reviewer" and (keys := turn.roster.shared.described()):
            self._offered["update_shared"] = (f"Update a key that the team shares: {keys}", _Update)
        senders = (message.sender for message in turn.inbox)
        self._recipients = list(dict.fromkeys([*turn.role.messages_to, *senders]))
        if self._recipients:
            about = f"Write to one of: {', '.join(self._recipients)}."
            self._offered["send_message"] = (about, _Letter)

    def schemas(self) -> list[Json]:
        return [
            {
                "type": "function",
                "function": {
                    "name": name,
                    "description": about,
                    "parameters": json.loads(_schema_of(model)),
                },
            }
            for name, (about, model) in self._offered.items()
        ]

    def notes(self) -> Json:
        """What goes with finished work."""
        return {"shared": self.shared, "signals": self._signals}

    def handles(self, name: str) -> bool:
        return name in self._offered or name.casefold().strip().startswith(_TRANSFER)

    def ending(self, evidence: Sequence[str]) -> Transfer | Split | Ask | None:
        """`evidence` is what the reply's other tool calls gave, which the receiver needs too."""
        if self.transfer is None:
            return Split(self.tasks, shared=self.shared) if self.tasks else self.question
        tried = [*self.transfer.tried, *evidence]
        return self.transfer.model_copy(update={"tried": tried, "shared": self.shared})

    def call(self, call: ToolCall) -> str:
        name = call["name"] if call["name"] in self._offered else self._respelt(call["name"])
        try:
            given = self._offered[name][1].model_validate(call["args"])
            match given:
                case Passing():
                    return self._transfer(self._receivers[name], given)
                case Delegation():
                    return self._delegate(given)
                case _Question():
                    self._require_no_ending(bool(self.tasks), "a question")
                    self.question = Ask(given.question)
                    return "The task waits for the answer."
                case _Signal():
                    self._signals.append(dict(given)["signal"])
                    return "It will be raised with your work."
                case _Update():
                    return self._update(given)
                case _:
                    return self._send(_Letter.model_validate(given))
        except ValueError as error:
            raise Refused(explain(error) if isinstance(error, ValidationError) else error) from None

    def _respelt(self, name: str) -> str:
        asked = normalize_name(name).removeprefix(_TRANSFER)
        for tool, to in self._receivers.items():
            if normalize_name(to) == asked:
                return tool
        raise Refused(
            f"there is no {name}; the transfers are: {', '.join(self._receivers) or 'none'}"
        )

    def _transfer(self, to: str, passing: Passing) -> str:
        self._require_no_ending(bool(self.tasks), f"a transfer to {to}")
        self.transfer = transfer_from(passing, to=to)
        return f"The task goes to {to}."

    def _delegate(self, given: Delegation) -> str:
        self._require_no_ending(False, f"the task {given.id!r}")
        self.tasks.append(Task(**dict(given)))
        return f"Task {given.id!r} is in the plan."

    def _require_no_ending(self, is_split: bool, what: str) -> None:
        if self.transfer or self.question or is_split:
            first = "a split" if is_split else "a question"
            first = f"a transfer to {self.transfer.to}" if self.transfer else first
            self._turn.refusals.append(refusal := f"{what}, in a reply that already made {first}")
            raise Refused(f"refused: {refusal}")

    def _update(self, given: _Update) -> str:
        keys, view = self._turn.roster.shared, self._turn.view
        order = view.planned(task_id := self._turn.lease.task_id).order
        try:
            values = keys.stored({given.key: given.value})  # as the gate will see them
        except NotJson as error:
            raise Refused(str(error)) from None
        write = SharedWrite(task_id=task_id, order=order, admitted=0, values=values)
        if fault := keys.fault(write, view.state["shared"]):
            raise Refused(fault)
        is_first = given.key not in self.shared
        self.shared[given.key] = (
            given.value if is_first else keys.merged(given.key, self.shared[given.key], given.value)
        )
        return "It will be applied with your work."

    def _send(self, letter: _Letter) -> str:
        allowed = self._recipients
        if normalize_name(letter.to) not in map(normalize_name, allowed):
            raise Refused(f"cannot write to {letter.to!r}, only to {', '.join(allowed)}")
        self._turn.send(letter.to, letter.text)
        return "It will be delivered when your turn ends."


def _tool_name(role_id: str) -> str:
    """Providers take only ASCII letters, digits, `_` and `-`, and at most 64 of them."""
    ascii_only = re.sub(r"[^a-z0-9_]", lambda found: f"{ord(found[0]):x}", normalize_name(role_id))
    return f"{_TRANSFER}{ascii_only}"[:64]


TURN_CONTEXT = "handrail_sitting"
"""Its key in the config. LangGraph's `context` would pass to graphs that the user's tools call."""


class TurnContext:
    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self.system_prompt = prompts.system_prompt(turn)
        self.team_tools = TeamTools(turn)
        self.ending: Transfer | Split | Ask | None = None
        self.bad_replies = 0
        self.files_lock = threading.Lock()


def current_turn_context() -> TurnContext:
    return cast(TurnContext, get_config()["configurable"][TURN_CONTEXT])

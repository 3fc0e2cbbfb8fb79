"""The tools that let a chat model transfer, delegate, ask, send messages and update shared keys.

A tool only notes what the model asked for. When all of a reply's calls have been answered, the
notes become the turn's typed return, which goes through the gates like any other.
"""

import json
import re
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, cast

from langchain_core.messages import ToolCall
from langgraph.config import get_config
from pydantic import BaseModel, Field, create_model

from handrail.agents import prompts
from handrail.agents.turn import Turn
from handrail.models import Ask, Json, Split, Stage, Task, Transfer
from handrail.models.base import Lines, Text, UserRecord, normalize_name
from handrail.state.shared import SharedWrite

_TRANSFER_PREFIX = "transfer_to_"


# The argument models have no docstrings, as those would be sent to the language model.
class TransferArgs(UserRecord):
    brief: str = Field(description="What the receiver should do.")
    expects: str = Field("", description="What the receiver must produce.")
    output: str | None = Field(None, description="Your work so far, if you have any.")
    tried: Lines = Field([], description="Approaches that need no second try.")
    decided: Lines = Field([], description="Choices to keep to.")
    open_questions: Lines = Field([], description="What is still unknown.")


class DelegateArgs(UserRecord):
    id: str = Field(description="A short name for the task.")
    brief: str = Field(description="What to do.")
    role: str | None = Field(None, description="The worker to do it. By default, any.")
    after: Lines = Field([], description="The ids of tasks whose output it needs.")
    writes: Lines = Field([], description="The files that it may change.")


class _UpdateArgs(UserRecord):
    key: str
    value: Any = Field(description="For a list, only the items to add.")


class _MessageArgs(UserRecord):
    to: str
    text: str


class _QuestionArgs(UserRecord):
    question: Text


class TeamTools:
    """The team tools that one turn is offered, and what the model has asked of them so far."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self.shared: Json = {}
        self.transfer: Transfer | None = None
        self.question: Ask | None = None
        self.tasks: list[Task] = []
        self.signals: list[str] = []
        is_work = turn.lease.stage == Stage.WORK
        self._receivers = {_tool_name(to): to for to in turn.role.transfers_to if is_work}
        hints = tuple(turn.role.hints)
        transfer_args = _with_signal("Transfer", TransferArgs, hints) if hints else TransferArgs
        self._tools: dict[str, tuple[str, type[BaseModel]]] = {
            name: (f"Pass the task to {to}, and end your turn.", transfer_args)
            for name, to in self._receivers.items()
        }
        if is_work and hints[1:]:
            description = "Have your finished work raise this signal, and not the first."
            self._tools["raise_signal"] = (description, _with_signal("Signal", UserRecord, hints))
        if prompts.may_split(turn):
            description = "Have one task done. Call it once for each task, all in one reply."
            self._tools["delegate"] = (description, DelegateArgs)
        if prompts.may_ask(turn):
            description = "Ask a person, and end your turn. The task comes back with the answer."
            self._tools["ask_person"] = (description, _QuestionArgs)
        if turn.role.lane != "reviewer" and (keys := turn.roster.shared.described()):
            description = f"Update a key that the team shares: {keys}"
            self._tools["update_shared"] = (description, _UpdateArgs)
        senders = (message.sender for message in turn.inbox)
        self._recipients = list(dict.fromkeys([*turn.role.messages_to, *senders]))
        if self._recipients:
            description = f"Write to one of: {', '.join(self._recipients)}."
            self._tools["send_message"] = (description, _MessageArgs)

    def schemas(self) -> list[Json]:
        functions = [
            {"name": name, "description": description, "parameters": json.loads(_schema_text(args))}
            for name, (description, args) in self._tools.items()
        ]
        return [{"type": "function", "function": function} for function in functions]

    def handles(self, name: str) -> bool:
        return name in self._tools or name.casefold().strip().startswith(_TRANSFER_PREFIX)

    def final_return(self, evidence: Sequence[str] = ()) -> Transfer | Split | Ask | None:
        """Return the transfer, split or question that the model asked for, if any.

        `evidence` has the results of the reply's other tool calls, which a transfer passes on.
        """
        if self.transfer is None:
            return Split(self.tasks, shared=self.shared) if self.tasks else self.question
        tried = [*self.transfer.tried, *evidence]
        return self.transfer.model_copy(update={"tried": tried, "shared": self.shared})

    def call(self, call: ToolCall) -> str:
        """Note a call and return its result. Raise `ValueError` with the reason to refuse it."""
        name = call["name"] if call["name"] in self._tools else self._match_transfer(call["name"])
        match args := self._tools[name][1].model_validate(call["args"]):
            case TransferArgs():
                to = self._receivers[name]
                self._require_no_return(f"a transfer to {to}", is_split=bool(self.tasks))
                self.transfer = build_transfer(args, to=to)
                return f"The task goes to {to}."
            case DelegateArgs():
                self._require_no_return(f"the task {args.id!r}")
                self.tasks.append(Task(**dict(args)))
                return f"Task {args.id!r} is in the plan."
            case _QuestionArgs():
                self._require_no_return("a question", is_split=bool(self.tasks))
                self.question = Ask(args.question)
                return "The task waits for the answer."
            case _UpdateArgs():
                self._update(args.key, args.value)
                return "It will be applied with your work."
            case _MessageArgs():
                if normalize_name(args.to) not in map(normalize_name, self._recipients):
                    allowed = ", ".join(self._recipients)
                    raise ValueError(f"cannot write to {args.to!r}, only to {allowed}")
                self._turn.send(args.to, args.text)
                return "It will be delivered when your turn ends."
            case _:  # raise_signal, whose model is made for each role
                self.signals.append(dict(args)["signal"])
                return "It will be raised with your work."

    def _match_transfer(self, name: str) -> str:
        """Find the transfer tool whose name the model wrote with other case or spacing."""
        asked = normalize_name(name).removeprefix(_TRANSFER_PREFIX)
        for tool, to in self._receivers.items():
            if normalize_name(to) == asked:
                return tool
        tools = ", ".join(self._receivers) or "none"
        raise ValueError(f"there is no {name}; the transfers are: {tools}")

    def _require_no_return(self, what: str, *, is_split: bool = False) -> None:
        """Refuse `what` if the reply has already ended the turn in another way."""
        if self.transfer or self.question or is_split:
            first = "a split" if is_split else "a question"
            first = f"a transfer to {self.transfer.to}" if self.transfer else first
            self._turn.refusals.append(refusal := f"{what}, in a reply that already made {first}")
            raise ValueError(f"refused: {refusal}")

    def _update(self, key: str, value: Any) -> None:
        keys, view = self._turn.roster.shared, self._turn.view
        order = view.planned(task_id := self._turn.lease.task_id).order
        values = keys.stored({key: value})  # as the gate will see them
        write = SharedWrite(task_id=task_id, order=order, admitted=0, values=values)
        if problem := keys.fault(write, view.state["shared"]):
            raise ValueError(problem)
        if key in self.shared:
            value = keys.merged(key, self.shared[key], value)
        self.shared[key] = value


def signal_field(hints: Sequence[str]) -> Json:
    """Return the `create_model` field for raising one of a role's hints, or {} if it has none."""
    names: Any = Literal[tuple(hints)]
    return {"signal": (names, Field(description="The signal that this raises."))} if hints else {}


@cache
def _with_signal(name: str, base: type[BaseModel], hints: tuple[str, ...]) -> type[BaseModel]:
    return create_model(name, __base__=base, **signal_field(hints))


@cache
def _schema_text(model: type[BaseModel]) -> str:
    """Cache the schema as text, since a provider's client may change a dict that it is given."""
    return json.dumps(model.model_json_schema())


def build_transfer(args: TransferArgs, **extra: Any) -> Transfer:
    fields = dict(args)
    return Transfer(signals=fields.pop("signal", []), **fields, **extra)


def _tool_name(role_id: str) -> str:
    """Name a transfer tool. Providers allow at most 64 ASCII letters, digits, `_` and `-`."""
    ascii_only = re.sub(r"[^a-z0-9_]", lambda found: f"{ord(found[0]):x}", normalize_name(role_id))
    return f"{_TRANSFER_PREFIX}{ascii_only}"[:64]


TURN_CONTEXT = "handrail_turn_context"
"""A key in the config. LangGraph's `context` would leak into graphs that a user's tool calls."""


class TurnContext:
    """One turn's state. The middleware and the tools cannot hold it, as all turns share them."""

    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self.system_prompt = prompts.system_prompt(turn)
        self.team_tools = TeamTools(turn)
        self.final_return: Transfer | Split | Ask | None = None
        self.bad_replies = 0
        self.files_lock = threading.Lock()


def current_turn_context() -> TurnContext:
    return cast(TurnContext, get_config()["configurable"][TURN_CONTEXT])

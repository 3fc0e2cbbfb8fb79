"""A CLI has none of the team's tools, so it fills in a form: its last reply, held to a schema."""

import json
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError, create_model

from handrail.agents.prompts import may_ask, may_split
from handrail.agents.replies import BadReply, verdict
from handrail.agents.team_tools import Delegation, Passing, signalling, transfer_from
from handrail.agents.turn import Turn
from handrail.state import Ask, Done, Return, Split, Stage, Task
from handrail.state.plain import as_text
from handrail.state.record import explain


class _Review(BaseModel):
    approved: bool
    findings: list[str]


class _Update(BaseModel):
    key: str
    json_value: str


def form_for(turn: Turn) -> type[BaseModel] | None:
    """None where plain text says all that the role can."""
    role, fields = turn.role, dict[str, Any]()
    if role.lane == "reviewer":
        return _Review
    signal = signalling(role.hints)
    if role.hints[1:] and turn.lease.stage == Stage.WORK:
        fields |= signal
    if role.transfers_to and turn.lease.stage == Stage.WORK:
        names: Any = Literal[tuple(role.transfers_to)]
        passing = create_model("Transfer", __base__=Passing, to=(names, ...), **signal)
        fields["transfer"] = (passing | None, Field(None, description="Only to pass the task on."))
    if may_split(turn):
        fields["tasks"] = (
            list[Delegation],
            Field([], description="Only to have these done first."),
        )
    if may_ask(turn):
        fields["question"] = (str | None, Field(None, description="Only to ask a person first."))
    if keys := turn.roster.shared.described():
        fields["shared"] = (list[_Update], Field([], description=f"Updates to the keys: {keys}"))
    output: Any = role.output if turn.lease.stage == Stage.WORK and role.output else str
    if not fields and output is str:
        return None
    return create_model("Reply", output=(output | None, ...), **fields)


def read_form(turn: Turn, form: type[BaseModel] | None, reply: Any) -> Return:
    text = as_text(reply)
    if reply is None or not text.strip():
        raise BadReply("it gave no reply" if form is None else "it gave no structured reply")
    if form is None:
        return Done(reply)
    if form is _Review:
        return verdict(reply)
    try:
        filled = dict(form.model_validate_json(text))
        shared = {each.key: json.loads(each.json_value) for each in filled.get("shared", ())}
        if filled.get("question"):
            return Ask(filled["question"])
        if filled.get("tasks"):
            return Split([Task(**dict(task)) for task in filled["tasks"]], shared=shared)
    except ValueError as error:
        fault = explain(error) if isinstance(error, ValidationError) else error
        raise BadReply(f"its reply does not fit the schema: {fault}", reply) from None
    if transfer := filled.get("transfer"):
        return transfer_from(transfer, shared=shared)
    if filled["output"] in (None, ""):
        raise BadReply("its reply has no output", reply)
    output = json.loads(text)["output"]  # as it was given, to be validated once
    return Done(output, shared=shared, signals=filled.get("signal", []))

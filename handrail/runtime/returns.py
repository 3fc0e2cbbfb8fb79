"""Turning what an agent returned into the form that is recorded: valid JSON, within the limits."""

import json
from typing import Any

from langchain_core.messages import AIMessage

from handrail.agents import Turn
from handrail.agents.replies import BadReply, text_of, truncated, validate_output
from handrail.calls import Meter
from handrail.models import PASSED, Done, Failed, Return, Split, Stage, Verdict, Work
from handrail.models.values import MAX_OUTPUT_BYTES, NotJson, TooLarge, as_text, to_json_value
from handrail.rules.splits import asks_only_for_finished_parts
from handrail.state import StateView

_TELLING_LENGTH = 20  # a shorter text may be in an output by chance


def as_recorded(turn: Turn, returned: Return) -> Return:
    """Return the form to record, or `Failed` if it is too large, not JSON or not valid."""
    if isinstance(returned, Failed):
        return Failed(to_json_value(truncated(returned.reason)), retry=returned.retry)
    try:
        fields = to_json_value(dict(returned := _as_meant(turn, returned)), MAX_OUTPUT_BYTES)
        if (size := len(json.dumps(fields, ensure_ascii=False).encode())) > MAX_OUTPUT_BYTES:
            raise TooLarge(size, MAX_OUTPUT_BYTES)  # it held objects whose size was not known
        if isinstance(returned, Work) and (inner := _return_within(returned.output)):
            return Failed(f"its output holds a {type(inner).__name__}; return that by itself")
        if isinstance(returned, Work) and _must_conform(turn, returned):
            task_id = turn.lease.task_id
            output = turn.view.output(task_id) if returned.keeps_output else returned.output
            fields["output"] = validate_output(turn.role, output)
        if isinstance(returned, Work | Split):
            fields["shared"] = turn.roster.shared.stored(returned.shared)
        return type(returned).model_validate(fields)
    except TooLarge as error:
        return Failed(f"it returned {error.size:,} bytes, and the limit is {MAX_OUTPUT_BYTES:,}")
    except (NotJson, BadReply) as error:
        return Failed(truncated(str(error)))


def unless_unfinished(meter: Meter, returned: Return) -> Return:
    """Refuse work or an approval that rests on a reply which the provider did not finish."""
    is_approval = isinstance(returned, Verdict) and returned.approved
    if not (meter.unfinished and (isinstance(returned, Done) or is_approval)):
        return returned
    output = as_text(returned.output) if isinstance(returned, Done) else ""
    for reply in meter.unfinished:
        text = reply.text.strip() if reply.stop != "pause_turn" else ""  # that may be continued
        if reply is meter.latest or (len(text) >= _TELLING_LENGTH and text in output):
            return Failed(f"the provider did not finish the model's reply ({reply.stop})")
    return returned


def outputs_of_parts(view: StateView, task_id: str) -> dict[str, Any]:
    """Give the outputs of a task's finished parts, except those that only describe edits."""
    return {
        part: view.output(part)
        for part in view.parts(task_id)
        if view.status(part) in PASSED and not (view.head and view.must_edit(part))
    }


def _as_meant(turn: Turn, returned: Return) -> Return:
    view, task_id = turn.view, turn.lease.task_id
    if isinstance(returned, Work) and isinstance(returned.output, AIMessage):
        returned = returned.model_copy(update={"output": text_of(returned.output)})
    if turn.lease.stage != Stage.WORK:
        return returned
    # A worker that was woken, and has nothing to add, keeps its output.
    if isinstance(returned, Done) and returned.output is None and turn.inbox:
        return returned.model_copy(update={"output": view.output(task_id)})
    # Asking again for parts that are all finished hands them in as they are.
    if isinstance(returned, Split) and asks_only_for_finished_parts(
        view, turn.roster, task_id, returned
    ):
        return Done(outputs_of_parts(view, task_id), shared=returned.shared)
    return returned


def _return_within(output: Any) -> object:
    """Find a return inside an output, as a stray comma makes. It must not pass as work."""
    parts = output if isinstance(output, list | tuple) else [output]
    returns = (part for part in parts if isinstance(part, Return) and not isinstance(part, Verdict))
    return next(returns, None)


def _must_conform(turn: Turn, work: Work) -> bool:
    if turn.role.output is None or turn.lease.stage != Stage.WORK:
        return False
    is_typed = isinstance(work.output, turn.role.output)
    return is_typed or turn.roster.is_submission(turn.role.id, work)

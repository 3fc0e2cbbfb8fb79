"""Values that the user gives a run: the shared keys' first values, and the edits at a fork."""

from collections.abc import Mapping
from typing import Any

from handrail.agents.replies import BadReply, validate_output
from handrail.errors import InputError, unknown
from handrail.models import Json, Kind, Reason, TaskStatus
from handrail.models.values import MAX_OUTPUT_BYTES, NotJson, TooLarge, to_json_value
from handrail.nodes.collect import admit_shared, log_shared
from handrail.secrets import Secrets
from handrail.state import Draft, Roster
from handrail.state.shared import SharedWrite

_GIVEN_UP = (TaskStatus.FAILED, TaskStatus.REPLACED, TaskStatus.CANCELLED)


def checked_shared(roster: Roster, given: Mapping[str, Any], earlier: dict[str, Json]) -> Json:
    """Return updates to the shared keys as JSON. Raise `InputError` if they do not apply."""
    if not isinstance(given, Mapping):
        raise InputError(f"shared must be a dict of values by key, not a {type(given).__name__}")
    if given and not roster.shared.names:
        raise InputError("the team has no shared keys; declare them with `Team(shared=...)`")
    _storable("shared", dict(given))
    try:
        values = roster.shared.stored(dict(given))
    except NotJson as error:
        raise InputError(str(error)) from None
    if fault := roster.shared.fault(SharedWrite.of_user(values, earlier, 0), earlier):
        raise InputError(fault)
    return values


def edit_team(
    shared: Mapping[str, Any], outputs: Mapping[str, Any], draft: Draft, roster: Roster
) -> dict[int, Json]:
    """Apply the edits at a team's fork. See `fork.Edit`."""
    _edit_shared(draft, roster, shared)
    return _edit_outputs(draft, roster, outputs)


def _edit_shared(draft: Draft, roster: Roster, given: Mapping[str, Any]) -> None:
    """Apply and log a fork's updates to the shared keys."""
    if values := checked_shared(roster, given, draft.state["shared"]):
        admit_shared(draft, values)
        log_shared(draft, values)


def _edit_outputs(draft: Draft, roster: Roster, given: Mapping[str, Any]) -> dict[int, Json]:
    """Check and log a fork's new outputs. Return each `Receipt.edited`, by its event's index."""
    if not isinstance(given, Mapping):
        raise InputError(f"outputs must be a dict by task id, not a {type(given).__name__}")
    edits = {}
    for task_id, output in given.items():
        index = _editable_receipt(draft, task_id)
        role = roster.roles.get(draft.receipt(index).role)
        stored = _storable(f"the output of task {task_id!r}", output)
        try:
            stored = validate_output(role, output) if role and role.output else stored
        except (BadReply, NotJson) as error:
            raise InputError(f"task {task_id!r}: {getattr(error, 'problem', error)}") from None
        edits[index] = {"output": stored}
        reason = Reason("output", "its output was replaced at the fork, and not checked again")
        draft.log(Kind.EDITED, reason, task_id)
    return edits


def _editable_receipt(draft: Draft, task_id: str) -> int:
    if task_id not in draft.task_ids:
        raise InputError(f"outputs: {unknown('task', task_id, draft.task_ids)}")
    if (index := draft.progress(task_id).output) is None:
        raise InputError(f"task {task_id!r} has no output by then; fork after its turn")
    if (status := draft.status(task_id)) in _GIVEN_UP:
        raise InputError(f"task {task_id!r} is {status} by then; fork at an earlier step")
    later = (each for each in draft.state["arrivals"][index:] if each["kind"] == "receipt")
    for other in dict.fromkeys(each["task_id"] for each in later):
        if task_id in draft.needs(other):
            raise InputError(
                f"task {other!r} has used the output of {task_id!r} by then; fork before its turns"
            )
    return index


def _storable(name: str, value: Any) -> Any:
    try:
        stored = to_json_value(value, MAX_OUTPUT_BYTES)
    except TooLarge as error:
        sizes = f"{error.size:,} bytes, and the limit is {MAX_OUTPUT_BYTES:,}"
        raise InputError(f"{name} has {sizes}") from None
    except NotJson as error:
        raise InputError(f"{name}: {error}") from None
    if key := Secrets().found_in(stored):
        raise InputError(f"{name} holds the value of {key}, and keys are never stored")
    return stored

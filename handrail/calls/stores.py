"""Record what a graph reads from its LangGraph store and writes to it, so a rerun needs no store.

A turn that starts again does use the store, as it would in LangGraph.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langgraph.store.base import Item, SearchItem

from handrail.calls.langchain import as_json
from handrail.calls.matching import call_key
from handrail.calls.meter import Meter, current_meter, enclosing_functions
from handrail.models import CallRecord, Json
from handrail.patches.stores import StoreCall
from handrail.state.objects import Objects
from handrail.state.values import read_alone, stored_alone
from handrail.threads import setting

_ITEM_FIELDS = ("namespace", "key", "value", "created_at", "updated_at")
_held: ContextVar[list[CallRecord] | None] = ContextVar("handrail_store_calls", default=None)


@contextmanager
def recording(call: StoreCall) -> Iterator[None]:
    """Record the operation. In a rerun, set the recorded result, and the store is not called."""
    if not ((meter := current_meter()) and meter.role):
        yield
        return
    request = {"operation": call.operation, **as_json(call.arguments)}
    asked = meter.new_record("store", request=request)
    if (found := meter.recorded(asked, may_reuse=False)) and not found.runs_again:
        call.result = _result(call.operation, found.response)
        yield
        return
    call.skip_queue()  # so that the store's calls for embeddings are metered
    fields: Json = {"runs_again": True}  # if it raises
    try:
        # What the store does for it, such as asking for embeddings, does not happen in a rerun.
        with setting(enclosing_functions, (*enclosing_functions.get(), call_key(request))):
            yield
        fields = {"response": _response(call.result, meter)}
    finally:
        record = asked.model_copy(update=fields)
        keep(meter, record)


def keep(meter: Meter, record: CallRecord) -> None:
    if (held := _held.get()) is None:
        meter.record(record)
    else:
        held.append(record)


@contextmanager
def holding_records() -> Iterator[list[CallRecord]]:
    """Yield a list that gets the block's records, for code that a rerun may skip."""
    with setting(_held, held := list[CallRecord]()):
        yield held


def _response(result: Any, meter: Meter) -> Json:
    def fields_of(item: Any) -> Any:
        if not isinstance(item, Item):
            return item
        names = (*_ITEM_FIELDS, "score") if isinstance(item, SearchItem) else _ITEM_FIELDS
        return {name: getattr(item, name) for name in names}

    value = list(map(fields_of, result)) if isinstance(result, list) else fields_of(result)
    return stored_alone(value, Objects(), meter.run.secrets)[0]


def _result(operation: str, response: Json) -> Any:
    value = read_alone(response, Objects())
    if operation == "search":
        return [SearchItem(**fields) for fields in value]
    return Item(**value) if operation == "get" and value else value

"""Record the calls of LangChain tools, so that a rerun can answer them without running them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool

from handrail.calls import stores
from handrail.calls.langchain import as_json
from handrail.calls.meter import current_meter, listing_calls
from handrail.models import Json
from handrail.patches.langchain import ToolCall
from handrail.patches.pregel import writes_so_far


@contextmanager
def recording(call: ToolCall) -> Iterator[None]:
    """Record the call's result. In a rerun, set the recorded result, and the tool is not run."""
    if not ((meter := current_meter()) and meter.role):
        yield
        return
    asked = meter.new_record("tool", request=_request(call.tool, call.given))
    if (found := meter.recorded(asked, may_reuse=False)) and not found.runs_again:
        response = found.response
        as_message = "result" not in response
        call.result = (
            ToolMessage(**response, tool_call_id=call.id) if as_message else response["result"]
        )
        yield
        return
    with listing_calls() as inner_calls:
        result: Json | None = None
        written = writes_so_far()
        try:
            with stores.holding_records() as store_calls:
                yield
            result = _response(call.result)
        finally:
            # A tool that calls a model, as a sub-agent does, is code that a rerun must test.
            # One that writes to its graph's state has done more than its result shows.
            has_called = any(kind != "store" for kind in inner_calls)
            runs_again = result is None or has_called or writes_so_far() > written
            for record in store_calls if runs_again else ():
                stores.keep(meter, record)
            fields = {"response": {} if runs_again else result, "runs_again": runs_again}
            meter.record(asked.model_copy(update=fields))


def _request(tool: BaseTool, given: Any) -> Json:
    if isinstance(given, dict):  # without the state or the runtime that LangGraph injects
        given = {name: value for name, value in given.items() if name in tool.args}
    return {"tool": tool.name, "arguments": as_json(given)}


def _response(result: Any) -> Json | None:
    """Return the form to record, or None if the result would not come back the same from JSON."""
    if isinstance(result, ToolMessage):
        fields = {name: getattr(result, name) for name in ("content", "artifact", "status", "name")}
    else:
        fields = {"result": result}
    try:
        return stored if (stored := as_json(fields)) == fields else None
    except (ValueError, RecursionError):  # it holds itself, or compares as an array does
        return None

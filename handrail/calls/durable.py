"""`durable`: record the calls of a user's function, so that each is made only once."""

import asyncio
import inspect
import time
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial, wraps
from typing import Any, TypeVar, overload

from langgraph.errors import GraphBubbleUp, GraphInterrupt

from handrail.calls.matching import call_key
from handrail.calls.meter import Meter, current_meter, enclosing_functions
from handrail.calls.raised import exception_like
from handrail.errors import InputError, unknown
from handrail.models import Json
from handrail.models.graphs import Stored
from handrail.state.objects import Objects
from handrail.state.values import ValueTable, ValueWriter, read_alone, stored_alone
from handrail.threads import TurnEnded, setting

F = TypeVar("F", bound=Callable[..., Any])

_SECONDS_TO_GIVE_UP = 10


@overload
def durable(function: F, *, ignore: Collection[str] = ()) -> F: ...
@overload
def durable(*, ignore: Collection[str] = ()) -> Callable[[F], F]: ...
def durable(function: Any = None, *, ignore: Collection[str] = ()) -> Any:
    """Record a function's calls, so that a resume does not repeat them and a test needs no network.

    Use it for a function that has an effect, such as a refund, or whose result changes, such as a
    search. In a turn or a workflow's node, each call is recorded. If that turn or node starts
    again, or in a rerun, a call with equal arguments gets the recorded result, and the function
    does not run. Outside a run, nothing changes.

    The caller always gets a copy of the result, with the types that a workflow's state keeps. A
    call that raised runs again after a resume, unless the turn had gone on past its exception.
    Then it raises again, as it does in a rerun.

    Args:
        function: A sync or async function or method. A method's `self` is not compared. With
            another decorator, such as LangChain's `@tool`, put this one nearest to `def`.
        ignore: The names of the arguments that are not recorded or compared, such as a client.

    Raises:
        InputError: If the function is a generator. In a run, if an argument or the result cannot
            be stored, or if the function calls LangGraph's `interrupt`. The turn then fails,
            even if the error is caught.

    Example:
        >>> from handrail import Goal, Role, Task, Team, durable
        >>> @durable
        ... def refund(order: str) -> str:
        ...     print(f"Refunding {order}")
        ...     return "refunded"
        >>> team = Team([Role(id="clerk", agent=lambda turn: refund("A7"))])
        >>> result = team.run(Goal(id="support", tasks=[Task(id="ticket")]))
        Refunding A7
        >>> team.rerun(result.run_id).tasks["ticket"].output
        'refunded'
    """
    if function is None:
        return partial(durable, ignore=ignore)
    begin = _Function(function, [ignore] if isinstance(ignore, str) else ignore).begin

    @wraps(function)
    def run(*arguments: Any, **named: Any) -> Any:
        if not (call := begin(arguments, named)):
            return function(*arguments, **named)
        if not call.record:
            with call.recording():
                call.result = function(*arguments, **named)
        return call.outcome()

    @wraps(function)
    async def arun(*arguments: Any, **named: Any) -> Any:
        if not (call := begin(arguments, named)):
            return await function(*arguments, **named)
        if not call.record:
            with call.recording():
                call.result = await function(*arguments, **named)
        elif call.record.ending == "cancelled":  # in a rerun, the caller gives up again
            await asyncio.sleep(call.record.seconds + _SECONDS_TO_GIVE_UP)
        return call.outcome()

    return arun if inspect.iscoroutinefunction(function) else run


class _Function:
    """Makes the request to record from the arguments of a call."""

    def __init__(self, function: Any, ignore: Collection[str]) -> None:
        if not (inspect.isroutine(function) and callable(function)):
            raise InputError(
                f"durable needs a function, not a {type(function).__name__}. Put @durable "
                "directly above `def`, below any other decorator"
            )
        # The module is left out, since a script's is `__main__` only until a test imports it.
        self._name = function.__qualname__.rpartition("<locals>.")[2]
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InputError(f"{self._name} is a generator, so it cannot be durable. Return a list")
        self._signature = inspect.signature(function)
        names = list(self._signature.parameters)
        for name in sorted({*ignore} - {*names}):
            raise InputError(f"ignore: {unknown('argument', name, names)}")
        self._ignored = {*ignore} | {"self", "cls"}.intersection(names[:1])

    def begin(self, arguments: tuple[Any, ...], named: Json) -> "_Call | None":
        """Return the call to record, or None outside a turn."""
        if not ((meter := current_meter()) and meter.role):
            return None
        table, compared = _Arguments([], Objects(), meter.run.secrets), {}
        for name, value in self._signature.bind(*arguments, **named).arguments.items():
            try:
                if name not in self._ignored:
                    compared[name] = table.plain(table.add(value))
            except _HasNoForm as error:
                raise _misuse(
                    meter,
                    f"the argument {name!r} of {self._name} holds a {error}, which cannot be "
                    f"recorded. Pass plain data, or leave it out with @durable(ignore=[{name!r}])",
                ) from None
        return _Call(meter, {"function": self._name, "arguments": compared})


def _misuse(meter: Meter, message: str) -> Exception:
    """Fail the turn, since agent libraries hand a tool's exception to the model and go on."""
    return meter.failed_by(InputError(message))


class _HasNoForm(Exception):
    """Raised with the name of a type whose values cannot be stored."""


class _Arguments(ValueWriter):
    """Gives values as JSON that differs whenever they do."""

    def plain(self, stored: Stored) -> Any:
        value = super().plain(stored)
        match self._row(stored) if isinstance(stored, list | tuple) else None:
            case "object", [_, name, _] if name != "str":  # that is a text with a key hidden
                raise _HasNoForm(name)
            case "model" | "fields", [name, *_]:
                return {"__class__": _short_name(self.read(name)), **value}
            case "serialized", [form, data, _] if form != "msgpack" or value.startswith("["):
                # The text of bytes, or of an array, shows only a part.
                return f"{value} CRC {zlib.crc32(data.encode())}"
        return value


class _Call:
    """One call of a durable function in a turn."""

    def __init__(self, meter: Meter, request: Json) -> None:
        self._meter, self._name = meter, request["function"]
        self._asked = meter.new_record("function", request=request)
        self._require_live()
        self.record = meter.recorded(self._asked)
        self.result: Any = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the `result` that the block sets, or its exception."""
        enclosing, began = (*enclosing_functions.get(), call_key(self._asked.request)), time.time()
        self._meter.note_if_repeated(self._name)
        self._meter.count_sending(1)  # so that a turn that ends meanwhile waits for the record
        self._meter.functions_under_way[self], is_cancelled = self._name, False
        try:
            with setting(enclosing_functions, enclosing):
                yield
        except GraphInterrupt:
            # Once the function is skipped, the node's next question would get this one's answer.
            raise _misuse(
                self._meter,
                f"{self._name} is durable, so it cannot call interrupt(). Ask before you call it",
            ) from None
        except GraphBubbleUp:
            raise
        except asyncio.CancelledError:
            is_cancelled = True
            cancelled = TimeoutError(f"the recorded call of {self._name} was cancelled")
            self._save(began, response=self._stored_error(cancelled), ending="cancelled")
            raise
        except Exception as error:
            self._save(began, response=self._stored_error(error))
            raise
        else:
            response = self._stored_result()  # if it cannot be read, the mended function must run
            self._save(began, response=response, is_reusable=not _read_result(response)[1])
        finally:
            if not is_cancelled:
                self._meter.functions_under_way.pop(self, None)
            self._meter.count_sending(-1)

    def outcome(self) -> Any:
        """Return or raise what the record has. So each run of the turn gets the same."""
        assert self.record is not None
        response = self.record.response
        if "error" in response:
            raise _exception_from(response)
        result, missing = _read_result(response)
        if missing:
            raise _misuse(
                self._meter,
                f"{self._name} has run, but its result holds {missing[0]}. A durable function "
                "must return what a workflow's state can store, such as a dict or a dataclass",
            )
        return result

    def _require_live(self) -> None:
        """An abandoned thread must start no effect, since that could not be recorded."""
        self._meter.require_live()
        if self._meter.account.is_closed:
            raise TurnEnded("the turn is over")

    def _save(self, began: float, **fields: Any) -> None:
        seconds = round(time.time() - began, 3)
        self.record = self._asked.model_copy(update={"seconds": seconds, **fields})
        self._meter.record(self.record)

    def _stored_result(self) -> Json:
        stored, _ = stored_alone(self.result, Objects(), self._meter.run.secrets)
        [plain] = ValueTable(stored["rows"]).plain(stored["value"])
        is_json = all(row[0] in ("list", "dict", "text") for row in stored["rows"])
        if is_json and plain == self.result:  # a key that is a number would become text
            return {"result": plain}
        return {"result": plain, "stored": stored}

    def _stored_error(self, error: Exception) -> Json:
        secrets, name = self._meter.run.secrets, Objects().remember_class(type(error))
        stored, _ = stored_alone((error.args, vars(error)), Objects(), secrets)
        described: Json = {"type": name, "message": str(error)}
        with suppress(Exception):  # only the errors of HTTP clients have a response with a text
            response = vars(error)["response"]
            described["response"] = {
                "status_code": int(response.status_code),
                "text": response.text,
            }
        return {"error": described, "stored": stored}


def _read_result(response: Json) -> tuple[Any, list[str]]:
    """Return a copy of the recorded result, and what of it was not stored."""
    if not (stored := response.get("stored")):
        return deepcopy(response["result"]), []
    [result] = ValueTable(stored["rows"]).read(stored["value"], missing := list[str]())
    return result, missing


def _exception_from(response: Json) -> Exception:
    """Make an exception that is caught and printed as the recorded one was."""
    name, message = response["error"]["type"], response["error"]["message"]
    arguments, attributes = read_alone(response["stored"], objects := Objects())
    if reply := response["error"].get("response"):
        import httpx2  # only here, as it is slow to import

        attributes["response"] = httpx2.Response(**reply)
    classes = (objects.class_named(name) or Exception).__mro__
    return exception_like(classes, _short_name(name), message, arguments, attributes)


def _short_name(stored_name: str) -> str:
    """Return a class's name without its module, and without the function that defines it."""
    return stored_name.replace(":", ".").rpartition(".")[2]

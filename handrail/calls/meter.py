"""A turn's meter, and the steps of one metered model call."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from itertools import count
from typing import Any, NoReturn

from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage

from handrail import live_output
from handrail.budget import Account, Reservation, Want, is_reserved
from handrail.calls import pricing, providers
from handrail.calls.providers import ProviderError, diagnose
from handrail.models import Role, Usage
from handrail.patches.langchain import Request
from handrail.threads import setting

DEFAULT_OUTPUT_TOKENS = 4_096
_MIN_OUTPUT_TOKENS = 16  # OpenAI's Responses API refuses a lower limit
_MAX_RECONNECTIONS = 4

# No tokenizer gets 32 bytes of real text into a token: a server that reports so cut the input.
_MAX_BYTES_PER_TOKEN = 32
_LARGE_INPUT = 100_000

_current: ContextVar["Meter | None"] = ContextVar("handrail_meter", default=None)
_caller_handles_cut_off = ContextVar("handrail_mends_cuts", default=False)


class TurnFailed(Exception):
    """The model cannot finish this turn."""


def current_meter() -> "Meter | None":
    """Return this turn's meter. Return None outside a turn, and inside `turn.reserve`."""
    return None if is_reserved.get() else _current.get()


def handling_cut_off() -> AbstractContextManager[None]:
    """Declare that the caller handles a reply that was cut off, so the turn need not fail."""
    return setting(_caller_handles_cut_off, True)


class Meter:
    """The state that the model calls of one turn share."""

    def __init__(self, account: Account, role: Role) -> None:
        self.account, self.role = account, role
        self.counted: dict[bytes, int] = {}
        """The input tokens that the provider counted for each request, by its digest."""
        self.calls = count(1)
        self.failure: Exception | None = None
        """The error that fails the turn, even if the agent catches it."""

    def fail(self, error: Exception) -> NoReturn:
        self.failure = self.failure or error
        raise error

    def switch_on(self) -> None:
        """Meter the calls of this thread or task, and of all that inherit its context."""
        _current.set(self)

    def back_off(self, provider_error: ProviderError, failures: int) -> float:
        """Return the seconds to wait before a retry, or stop the run if a retry cannot help."""
        is_unreachable = provider_error.remedy == "reconnect" and failures > _MAX_RECONNECTIONS
        if provider_error.remedy == "stop" or is_unreachable:
            self.account.stop_run(f"role {self.role.id!r}: {provider_error.cause}")
        return provider_error.pause(failures)


class Call:
    """One model call. Each try takes a new `reservation()`, and ends in `succeeded` or `failed`."""

    def __init__(self, meter: Meter, request: Request) -> None:
        role, model, settings = meter.role, request.model, request.settings
        self._messages = request.messages()
        if role.max_model_calls and next(meter.calls) > role.max_model_calls:
            message = f"it used its {role.max_model_calls} model calls without finishing"
            meter.fail(TurnFailed(f"{message}; raise the role's max_model_calls to allow more"))
        tokens, usd = meter.account.free()
        tariff = pricing.tariff_for(model, role.price, settings)
        if tariff is None and usd is not None:
            meter.account.stop_run(pricing.NO_PRICE.format(role=role.id))
        self.meter, self._tariff = meter, tariff or pricing.FREE
        self._model, self._settings = providers.without_retries(model), settings
        self._bound, self._digest = pricing.input_bound(
            str(id(model)), self._messages, settings, meter.counted
        )
        limits = [role.max_output_tokens, providers.user_output_limit(model, settings)]
        self._is_limited = any(limits) or (tokens, usd) != (None, None)
        # An agent that set no output limit would take a cut-off reply for a whole one.
        expects_cut_off = any(limits) or _caller_handles_cut_off.get()
        self._fails_if_cut_off = self._is_limited and not expects_cut_off
        self._most = min(filter(None, limits), default=DEFAULT_OUTPUT_TOKENS)
        self._least = min(_MIN_OUTPUT_TOKENS, self._most)
        self._choices = providers.choices(model, settings)
        self._failures = 0
        self.model_type, self._is_wrapper = type(model), False

    def mark_as_wrapper(self) -> None:
        """Charge nothing for this model: it only calls other models, which are metered."""
        self._is_wrapper = True
        self._reservation.close(Usage(), "it calls other models")

    def reservation(self, *, is_stream: bool = False) -> Reservation:
        """Return a reservation, not yet taken, for the next try."""
        # The worst case: no input is read from a cache, and all of it may be written to one.
        bound, most, tariff = self._bound, self._most, self._tariff
        uncached = tariff(input_tokens=bound, output_tokens=0)
        cached = tariff(input_tokens=bound, output_tokens=0, cache_write_tokens=bound)
        usd_per_token = (tariff(input_tokens=bound, output_tokens=most) - uncached) / most
        fixed, choices = Usage(tokens=bound, usd=max(uncached, cached)), self._choices
        # A stream ends only when its turn reads it, so that turn cannot wait for the refund.
        want = Want(fixed, self._least, most, usd_per_token * choices, choices, not is_stream)
        self._reservation = Reservation(self.meter.account, want)
        return self._reservation

    def prepared(self) -> tuple[BaseChatModel, dict[str, Any]]:
        """Return the model and its settings, with the output limited to what was reserved."""
        if not self._is_limited:
            return self._model, self._settings
        tokens = self._reservation.granted.units
        return providers.with_output_limit(self._model, self._settings, tokens)

    def succeeded(self, reply: BaseMessage | None) -> bool:
        """Settle the try. Return False if the budget cut the reply short, so it needs a retry."""
        usage = reply.usage_metadata if isinstance(reply, AIMessage) else None
        if self._is_wrapper:
            return True
        if (show := live_output.current()) and isinstance(reply, AIMessage):
            calls = (live_output.tool_use(call["name"], call["args"]) for call in reply.tool_calls)
            show("".join([f"{reply.text}\n" if reply.text else "", *calls]))
        if usage and dict(usage).get("total_cost") == 0:  # how LangChain marks a hit in its cache
            self._reservation.close(Usage(), "from the cache")
        elif usage and usage["total_tokens"]:
            details = usage.get("input_token_details", {})
            usd = self._tariff(
                input_tokens=usage["input_tokens"],
                output_tokens=usage["output_tokens"],
                cache_read_tokens=details.get("cache_read") or 0,
                cache_write_tokens=details.get("cache_creation") or 0,
            )
            self._reservation.close(Usage(tokens=usage["total_tokens"], usd=usd))
            self._record_input(usage["input_tokens"])
        self._reservation.close()
        granted = self._reservation.granted.units
        if not was_cut_off(reply):
            return True
        if granted != self._most:
            # Retry only with twice the room. If the budget lacks that, reserving ends the turn.
            self._least = min(2 * granted, self._most)
            return False
        if self._fails_if_cut_off:
            message = (
                f"a reply was cut off at {granted:,} tokens, the default output limit when the run "
                "has a token or dollar cap; set the role's max_output_tokens"
            )
            self.meter.fail(TurnFailed(message))
        return True

    def failed(self, error: Exception, *, can_retry: bool = True) -> float:
        """Settle the try. Return the seconds to wait before a retry, or else raise `error`."""
        provider_error = diagnose(error)
        usage = None if provider_error.may_be_billed else Usage()
        self._reservation.close(usage, provider_error.cause)
        if provider_error.remedy == "none" or not can_retry:
            raise error
        self._failures += 1
        return self.meter.back_off(provider_error, self._failures)

    def _record_input(self, tokens: int) -> None:
        text = sum(len(" ".join(message.text.split())) for message in self._messages)
        is_truncated = text > max(_LARGE_INPUT, tokens * _MAX_BYTES_PER_TOKEN)
        if is_truncated and self.meter.role.lane == "reviewer":
            problem = f"the model read only {tokens:,} tokens of {text:,} characters"
            self.meter.fail(ContextOverflowError(problem))
        self.meter.counted[self._digest] = tokens


def was_cut_off(reply: BaseMessage | None) -> bool:
    """Return whether the reply stopped because it reached its output limit."""
    metadata = reply.response_metadata if reply else {}
    reasons = [metadata.get(key) for key in ("finish_reason", "stop_reason", "done_reason")]
    reasons.append((metadata.get("incomplete_details") or {}).get("reason"))
    return any(str(why).lower() in ("length", "max_tokens", "max_output_tokens") for why in reasons)

"""Connect the hooks in other libraries to the meter of the turn that is running."""

from dataclasses import dataclass

from handrail.budget import Budget, is_reserved
from handrail.calls import gateway, langchain, stores, tools
from handrail.calls.meter import (
    IN_ANOTHER_THREAD,
    Meter,
    RunMeter,
    current_meter,
    turns_it_may_serve,
)
from handrail.calls.wire import model_request, note_if_unmeasured
from handrail.patches.http import Hook, HttpRequest, Pieces, hook_http
from handrail.patches.langchain import hook_requests, hook_tools
from handrail.patches.stdlib import hook_multiprocessing
from handrail.patches.stores import hook_stores
from handrail.secrets import Secrets
from handrail.store.calls import CallLog


def run_meter(
    budget: Budget, log: CallLog, secrets: Secrets, outer: Meter | None = None
) -> RunMeter:
    """Return the meter for a run, and install the hooks. Outside a turn they change nothing."""
    hook_http(_current_hook)
    hook_requests(langchain.current_hook)
    hook_multiprocessing(_note_process)
    hook_tools(tools.recording)
    hook_stores(stores.recording)
    return RunMeter(budget, log, secrets, gateway.routes_for, outer)


def _current_hook() -> Hook | None:
    if meter := current_meter():
        return _HttpHook(meter)
    return _StrayCalls() if turns_it_may_serve() else None


class _StrayCalls:
    """Notes the calls of a thread that no turn started, and lets them pass untouched."""

    def on_request(self, request: HttpRequest) -> None:
        self.on_unhooked_request(request.url, request.content)

    def on_unhooked_request(self, url: str, content: bytes) -> None:
        for meter in () if gateway.is_gateway(url) else turns_it_may_serve():
            note_if_unmeasured(meter, url, content, IN_ANOTHER_THREAD)


@dataclass(frozen=True)
class _HttpHook:
    meter: Meter

    def on_request(self, request: HttpRequest) -> Pieces | None:
        if gateway.is_gateway(request.url):
            return None
        if call := model_request(request):
            langchain.note_inner_call(call)
            return call.through(self.meter, is_prepaid=is_reserved())
        if not _is_paid_for():
            note_if_unmeasured(self.meter, request.url, request.content)
        return None

    def on_unhooked_request(self, url: str, content: bytes) -> None:
        if not (_is_paid_for() or gateway.is_gateway(url)):
            note_if_unmeasured(
                self.meter, url, content, "with aiohttp, which handrail cannot meter"
            )


def _note_process() -> None:
    # Such a process has a copy of the agent's clients, so no variable can lead it to the gateway.
    if (meter := current_meter()) and not _is_paid_for():
        meter.unmeasured("it used multiprocessing, and handrail cannot meter those processes")


def _is_paid_for() -> bool:
    return is_reserved() or langchain.is_in_a_call()

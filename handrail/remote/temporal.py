"""The Temporal client and worker. Each turn is a standalone activity, named by its lease."""

import asyncio
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any, TypeVar

from temporalio import activity, exceptions
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import (
    ActivityExecutionDescription,
    ActivityFailureError,
    ActivityHandle,
    Client,
)
from temporalio.common import RetryPolicy
from temporalio.envconfig import ClientConfig
from temporalio.service import RetryConfig, RPCError, RPCStatusCode
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from handrail.errors import Unavailable
from handrail.models import Json
from handrail.remote.protocol import Endpoint, IdTaken, Reply, TurnRequest, Unreachable, WorkerDied
from handrail.threads import CancelScope, spawn

T = TypeVar("T")
TurnHandler = Callable[[str, Json, CancelScope], Reply]

ACTIVITY = "handrail.turn"
SERVER_NEEDED = "1.31"

_SECONDS_TO_ANSWER = 4
_HEARTBEATS_PER_TIMEOUT = 4
# Temporal needs no time limit: the worker enforces the turn's, and the driver the run's.
_NO_LIMIT = timedelta(days=365)
_ENDED_ON_REQUEST = (exceptions.CancelledError, exceptions.TerminatedError)
_POLLERS = 2  # few, as each open poll of a frozen worker holds a turn until it times out


class Temporal:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._client = _submit(self._connect()).result()

    def execute(
        self, activity_id: str, task_queue: str, request: TurnRequest, *, has_begun: bool
    ) -> Future[Reply]:
        """Start the request's activity, or attach to it if it exists. The future has its reply."""
        return _submit(self._execute(activity_id, task_queue, request, has_begun))

    def terminate(self, activity_id: str, ticket: str) -> None:
        """Try to end an activity. A worker that still gets it finds that its ticket is invalid."""
        with suppress(RPCError, TimeoutError):
            _submit(asyncio.wait_for(self._terminate(activity_id, ticket), 2)).result()

    def serve(
        self, queues: Collection[str], take: TurnHandler, slots: int, name: str, until: Future[None]
    ) -> Future[None]:
        """Take turns until `until` is done. The future is done when those turns have ended."""
        return _submit(self._serve(queues, take, slots, name, until))

    async def _connect(self) -> Client:
        endpoint, overrides = self.endpoint, {"target_host": self.endpoint.target}
        overrides |= {"namespace": endpoint.namespace} if endpoint.namespace else {}
        # By default each call is tried for 10 s, which is too long for a user to wait for an error.
        retries = RetryConfig(max_elapsed_time_millis=2000)
        try:
            async with asyncio.timeout(_SECONDS_TO_ANSWER):
                settings: Any = {**ClientConfig.load_client_connect_config(), **overrides}
                client = await Client.connect(**settings, retry_config=retries)
                query = DescribeNamespaceRequest(namespace=client.namespace)
                info = await client.workflow_service.describe_namespace(query)
        except TimeoutError:
            raise Unavailable(f"{endpoint} gave no answer in {_SECONDS_TO_ANSWER} s") from None
        except (RPCError, RuntimeError, OSError, ValueError) as error:
            raise Unavailable(f"cannot use {endpoint}: {_cause(error)}") from None
        if not info.namespace_info.capabilities.standalone_activities:
            raise Unavailable(
                f"{endpoint} has no standalone activities: they need server {SERVER_NEEDED} or "
                "later, with activity.enableStandalone set"
            )
        return client

    async def _execute(
        self, activity_id: str, task_queue: str, request: TurnRequest, has_begun: bool
    ) -> Reply:
        try:
            if not has_begun:
                handle = await self._start(activity_id, task_queue, request)
            elif info := await self._find(activity_id, request.ticket):
                handle = self._handle(info)
            else:
                raise WorkerDied
            return Reply.model_validate(await handle.result())
        except ActivityFailureError as error:
            if isinstance(error.cause, exceptions.TimeoutError):
                raise WorkerDied from None
            ending: Any = "cut" if isinstance(error.cause, _ENDED_ON_REQUEST) else "trouble"
            return Reply(worker="", ending=ending, detail=str(error.cause))
        except RPCError as error:
            raise Unreachable(_cause(error)) from None
        except asyncio.CancelledError as error:  # as `result` raises when the server shuts down
            if isinstance(error.__cause__, RPCError):
                raise Unreachable(_cause(error.__cause__)) from None
            raise

    async def _start(
        self, activity_id: str, task_queue: str, request: TurnRequest
    ) -> ActivityHandle[Any]:
        """Start the activity. A finished one's id may be reused: the journal says what is done."""
        with suppress(exceptions.ActivityAlreadyStartedError):
            return await self._client.start_activity(
                ACTIVITY,
                request.to_json(),
                id=activity_id,
                task_queue=task_queue,
                # The driver retries a turn itself, after it has ended the old order.
                retry_policy=RetryPolicy(maximum_attempts=1),
                start_to_close_timeout=_NO_LIMIT,
                heartbeat_timeout=timedelta(seconds=self.endpoint.options.heartbeat_seconds),
            )
        info = await self._find(activity_id, request.ticket)
        if info and info.task_queue == task_queue:
            return self._handle(info)
        await self._terminate(activity_id, request.ticket)  # nobody may be serving its old queue
        raise IdTaken

    async def _terminate(self, activity_id: str, ticket: str) -> None:
        if info := await self._find(activity_id, ticket):
            await self._handle(info).terminate(reason="its ticket is void")

    async def _find(self, activity_id: str, ticket: str) -> ActivityExecutionDescription | None:
        """Return the latest activity with this id, unless another database's ticket is in it."""
        try:
            info = await self._client.get_activity_handle(activity_id).describe(include_input=True)
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                return None
            raise
        payloads = info.raw_input.payloads if info.raw_input else []
        inputs = await self._client.data_converter.decode(payloads)
        is_ours = any(isinstance(each, dict) and each.get("ticket") == ticket for each in inputs)
        return info if is_ours else None

    def _handle(self, info: ActivityExecutionDescription) -> ActivityHandle[Any]:
        return self._client.get_activity_handle(info.activity_id, run_id=info.activity_run_id)

    async def _serve(
        self, queues: Collection[str], take: TurnHandler, slots: int, name: str, until: Future[None]
    ) -> None:
        @activity.defn(name=ACTIVITY)
        async def turn(request: Json) -> Json:
            work = partial(take, activity.info().activity_id, request)
            return (await _with_heartbeats(work)).to_json()

        workers = [
            Worker(
                self._client,
                task_queue=task_queue,
                activities=[turn],
                identity=name,
                build_id=ACTIVITY,  # or it would hash every module that is loaded
                max_concurrent_activities=slots,
                activity_task_poller_behavior=PollerBehaviorSimpleMaximum(_POLLERS),
                max_heartbeat_throttle_interval=timedelta(seconds=1 / _HEARTBEATS_PER_TIMEOUT),
                graceful_shutdown_timeout=_NO_LIMIT,
            )
            for task_queue in queues
        ]
        running = [asyncio.create_task(worker.run()) for worker in workers]
        await asyncio.wait([*running, asyncio.wrap_future(until)], return_when="FIRST_COMPLETED")
        await asyncio.gather(*(worker.shutdown() for worker in workers))
        try:
            await asyncio.gather(*running)
        except RuntimeError as error:
            raise Unavailable(f"{self.endpoint}: {_cause(error.__cause__ or error)}") from None


async def _with_heartbeats(work: Callable[[CancelScope], T]) -> T:
    cancel_scope, timeout = CancelScope(), activity.info().heartbeat_timeout or _NO_LIMIT
    working = asyncio.wrap_future(spawn(partial(work, cancel_scope)))
    while True:
        try:
            await asyncio.wait([working], timeout=timeout.total_seconds() / _HEARTBEATS_PER_TIMEOUT)
        except asyncio.CancelledError:  # the server has cancelled the activity
            cancel_scope.cancel()
        if working.done():
            return working.result()
        activity.heartbeat()


def _cause(error: BaseException) -> str:
    message = " ".join(str(error).split())
    if isinstance(error, RPCError) and error.status == RPCStatusCode.UNAUTHENTICATED:
        return f"{message}; check TEMPORAL_API_KEY, or your Temporal profile"
    return message


def _submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Return the event loop for Temporal. On the agents' loop, an agent could delay heartbeats."""
    spawn((loop := asyncio.new_event_loop()).run_forever)
    return loop

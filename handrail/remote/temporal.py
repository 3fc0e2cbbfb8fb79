"""All that handrail asks of Temporal: a turn is a standalone activity, whose id is the turn's."""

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
Take = Callable[[str, Json, CancelScope], Reply]

ACTIVITY = "handrail.turn"
SERVER_NEEDED = "1.31"

_SECONDS_TO_ANSWER = 4
_BEATS_A_TIMEOUT = 4
# The worker keeps a turn's time, as it knows what is excused, and the driver keeps the run's.
_NO_LIMIT = timedelta(days=365)
_ENDED_BY_HAND = (exceptions.CancelledError, exceptions.TerminatedError)
_POLLERS = 2  # a frozen worker's open polls each take a turn, until its heartbeat is missed


class Temporal:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._client = _soon(self._connect()).result()

    def carry(
        self, activity_id: str, task_queue: str, request: TurnRequest, *, has_begun: bool
    ) -> Future[Reply]:
        """Start the errand's activity, or attach to the one that it has, and wait for its end."""
        return _soon(self._carry(activity_id, task_queue, request, has_begun))

    def withdraw(self, activity_id: str, ticket: str) -> None:
        """If it can: a worker that gets the activity all the same finds its ticket void."""
        with suppress(RPCError, TimeoutError):
            _soon(asyncio.wait_for(self._withdraw(activity_id, ticket), 2)).result()

    def serve(
        self, task_queues: Collection[str], take: Take, slots: int, name: str, until: Future[None]
    ) -> Future[None]:
        """Poll until told. It is done once the turns that it has taken are over."""
        return _soon(self._serve(task_queues, take, slots, name, until))

    async def _connect(self) -> Client:
        endpoint, given = self._endpoint, {"target_host": self._endpoint.target}
        given |= {"namespace": endpoint.namespace} if endpoint.namespace else {}
        # By default each call is tried for 10 s, which is too long to keep a user in the dark.
        retries = RetryConfig(max_elapsed_time_millis=2000)
        try:
            async with asyncio.timeout(_SECONDS_TO_ANSWER):
                settings: Any = {**ClientConfig.load_client_connect_config(), **given}
                client = await Client.connect(**settings, retry_config=retries)
                asked = DescribeNamespaceRequest(namespace=client.namespace)
                about = await client.workflow_service.describe_namespace(asked)
        except TimeoutError:
            raise Unavailable(f"{endpoint} gave no answer in {_SECONDS_TO_ANSWER} s") from None
        except (RPCError, RuntimeError, OSError, ValueError) as error:
            raise Unavailable(f"cannot use {endpoint}: {_cause(error)}") from None
        if not about.namespace_info.capabilities.standalone_activities:
            raise Unavailable(
                f"{endpoint} has no standalone activities: they need server {SERVER_NEEDED} or "
                "later, with activity.enableStandalone set"
            )
        return client

    async def _carry(
        self, activity_id: str, task_queue: str, request: TurnRequest, has_begun: bool
    ) -> Reply:
        try:
            if not has_begun:
                handle = await self._start(activity_id, task_queue, request)
            elif about := await self._find(activity_id, request.ticket):
                handle = self._handle(about)
            else:
                raise WorkerDied
            return Reply.model_validate(await handle.result())
        except ActivityFailureError as error:
            if isinstance(error.cause, exceptions.TimeoutError):
                raise WorkerDied from None
            ending: Any = "cut" if isinstance(error.cause, _ENDED_BY_HAND) else "trouble"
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
        """An id whose activity is over may be used again: the journal says what is done."""
        with suppress(exceptions.ActivityAlreadyStartedError):
            return await self._client.start_activity(
                ACTIVITY,
                request.to_json(),
                id=activity_id,
                task_queue=task_queue,
                # The driver gives a turn out again, once it has voided the ticket.
                retry_policy=RetryPolicy(maximum_attempts=1),
                start_to_close_timeout=_NO_LIMIT,
                heartbeat_timeout=timedelta(seconds=self._endpoint.options.heartbeat_seconds),
            )
        about = await self._find(activity_id, request.ticket)
        if about and about.task_queue == task_queue:
            return self._handle(about)
        await self._withdraw(activity_id, request.ticket)  # nobody may be serving its old queue
        raise IdTaken

    async def _withdraw(self, activity_id: str, ticket: str) -> None:
        if about := await self._find(activity_id, ticket):
            await self._handle(about).terminate(reason="its ticket is void")

    async def _find(self, activity_id: str, ticket: str) -> ActivityExecutionDescription | None:
        """The latest with this id, if it is for this ticket. Databases may share a namespace."""
        try:
            about = await self._client.get_activity_handle(activity_id).describe(include_input=True)
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                return None
            raise
        payloads = about.raw_input.payloads if about.raw_input else []
        given = await self._client.data_converter.decode(payloads)
        is_ours = any(isinstance(each, dict) and each.get("ticket") == ticket for each in given)
        return about if is_ours else None

    def _handle(self, about: ActivityExecutionDescription) -> ActivityHandle[Any]:
        return self._client.get_activity_handle(about.activity_id, run_id=about.activity_run_id)

    async def _serve(
        self, task_queues: Collection[str], take: Take, slots: int, name: str, until: Future[None]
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
                max_heartbeat_throttle_interval=timedelta(seconds=1 / _BEATS_A_TIMEOUT),
                graceful_shutdown_timeout=_NO_LIMIT,
            )
            for task_queue in task_queues
        ]
        running = [asyncio.create_task(worker.run()) for worker in workers]
        await asyncio.wait([*running, asyncio.wrap_future(until)], return_when="FIRST_COMPLETED")
        await asyncio.gather(*(worker.shutdown() for worker in workers))
        try:
            await asyncio.gather(*running)
        except RuntimeError as error:
            raise Unavailable(f"{self._endpoint}: {_cause(error.__cause__ or error)}") from None


async def _with_heartbeats(work: Callable[[CancelScope], T]) -> T:
    cancel_scope, timeout = CancelScope(), activity.info().heartbeat_timeout or _NO_LIMIT
    working = asyncio.wrap_future(spawn(partial(work, cancel_scope)))
    while True:
        try:
            await asyncio.wait([working], timeout=timeout.total_seconds() / _BEATS_A_TIMEOUT)
        except asyncio.CancelledError:  # the server has given the activity up
            cancel_scope.cancel()
        if working.done():
            return working.result()
        activity.heartbeat()


def _cause(error: BaseException) -> str:
    said = " ".join(str(error).split())
    if isinstance(error, RPCError) and error.status == RPCStatusCode.UNAUTHENTICATED:
        return f"{said}; see to TEMPORAL_API_KEY, or the profile"
    return said


def _soon(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Not that of the async agents, which could hold up a heartbeat."""
    spawn((loop := asyncio.new_event_loop()).run_forever)
    return loop

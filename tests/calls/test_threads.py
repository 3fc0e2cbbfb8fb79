"""The calls of the threads, pools and tasks that a turn starts are the turn's."""

import asyncio
import queue
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest

from handrail import Limits, Role, Task, Team, Workflow
from tests.calls.kit import A_CALL, ASK, CHAT, PROMPT, post, request_for
from tests.calls.libraries import plain_urllib
from tests.kit import PATIENCE, entries, goal, numbered, team
from tests.workflow.kit import chain


def in_threads(call, count):
    threads = [threading.Thread(target=call) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def in_a_pool(call, count):
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda _: call(), range(count)))


def in_multiprocessings_threads(call, count):
    with ThreadPool(count) as pool:
        pool.map_async(lambda _: call(), range(count)).get(5)


def from_a_loop(call, count):
    async def together():
        await asyncio.gather(*(asyncio.to_thread(call) for _ in range(count)))

    asyncio.run(together())


SIDE_BY_SIDE = [
    in_threads,
    in_a_pool,
    from_a_loop,
    pytest.param(in_multiprocessings_threads, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("side_by_side", SIDE_BY_SIDE)
def test_eight_lanes_of_threads_keep_the_cap_and_pay_once(side_by_side, served):
    crew = team(
        lambda turn: side_by_side(lambda: post(served), 2),
        max_children=8,
        max_tokens=3000,
        max_attempts=1,
    )
    stopped = crew.run(numbered(8))
    assert stopped.reason == "max_tokens"
    assert 0 < served.billed == stopped.spend.tokens <= 3000
    result = crew.resume(stopped.run_id, limits=Limits(max_tokens=100_000))
    assert (result.status, served.billed, result.spend.tokens) == ("done", *[16 * A_CALL] * 2)


def test_a_turns_parallel_streams_wait_for_each_others_refunds(served):
    ask = plain_urllib("stream", served.url)
    crew = team(lambda turn: in_a_pool(lambda: list(ask(PROMPT)), 8), max_tokens=5000)
    result = crew.run(goal())
    assert (result.status, result.spend.steps, result.spend.tokens) == ("done", 1, 8 * A_CALL)


def test_a_pool_that_turns_share_charges_the_turn_that_gave_it_the_work(served):
    with ThreadPoolExecutor(1) as pool:

        def asking(times):
            return lambda turn: len([pool.submit(post, served).result() for _ in range(times)])

        crew = Team([Role(id="a", agent=asking(1)), Role(id="b", agent=asking(2))])
        result = crew.run(goal(Task(id="a", role="a"), Task(id="b", role="b")))
        pool.submit(post, served).result()
    assert {role: usage.tokens for role, usage in result.spend.by_role.items()} == {
        "a": A_CALL,
        "b": 2 * A_CALL,
    }


def test_a_thread_pool_from_before_the_run_keeps_the_cap_and_its_threads(served):
    with ThreadPool(1) as pool:
        result = team(lambda turn: pool.map(post, [served] * 9), max_tokens=2000).run(goal())
        assert pool.apply_async(len, ["owl"]).get(PATIENCE) == 3
    assert (result.reason, result.spend.tokens) == ("max_tokens", served.billed)


@pytest.mark.parametrize(
    ("starter", "tokens", "unmeasured"), [("a turn", A_CALL, []), ("the program", 0, ["worker"])]
)
def test_a_thread_that_serves_a_queue_is_metered_or_said_not_to_be(
    starter, tokens, unmeasured, served
):
    asked, replies = queue.Queue(), queue.Queue()
    worker = threading.Thread(target=lambda: replies.put(post(asked.get(timeout=PATIENCE))))
    if starter == "a turn":
        team(lambda turn: worker.start()).run(goal())
    else:
        worker.start()
    spend = team(lambda turn: asked.put(served) or replies.get(timeout=PATIENCE)).run(goal()).spend
    assert (spend.tokens, spend.unmeasured) == (tokens, unmeasured)


@pytest.mark.parametrize("is_workflow", [False, True])
def test_so_is_a_task_of_the_program_that_serves_a_queue(is_workflow, served):
    asked, replies = asyncio.Queue(), asyncio.Queue()

    async def serve():
        await replies.put(post(await asked.get()))

    async def work(_):
        await asked.put(served)
        await replies.get()

    async def main():
        flow, crew = Workflow(chain(work=work)), team(work)
        run = flow.arun({}) if is_workflow else crew.arun(goal())
        return await asyncio.gather(serve(), run)

    _, result = asyncio.run(main())
    assert (result.status, len(result.spend.unmeasured)) == ("done", 1)


def outliving(go, call):
    """Starts a thread that makes the call once `go` is set."""
    thread = threading.Thread(target=lambda: go.wait(PATIENCE) and call())
    thread.start()
    return thread


@pytest.mark.conformance
@pytest.mark.not_on("temporal")  # a worker refuses the calls of a turn that it has handed back
def test_a_thread_that_outlives_its_turn_stays_inside_the_cap(served):
    go, threads = threading.Event(), []

    def work(turn):
        if turn.handoff.task_id == "a":
            threads.append(outliving(go, lambda: [post(served) for _ in range(20)]))
        else:
            go.set()
            threads[0].join()

    result = team(work, max_tokens=3000).run(goal("a", "b"))
    assert 2400 <= served.billed == result.spend.tokens <= 3000


@pytest.mark.parametrize(("calls", "later"), [(0, 1), (20, 0)])
def test_after_the_run_a_thread_is_left_alone_unless_the_cap_ended_its_turn(calls, later, served):
    go, threads = threading.Event(), []

    def work(turn):
        threads.append(outliving(go, lambda: post(served)))
        for _ in range(calls):
            post(served)

    team(work, max_tokens=2000).run(goal())
    served.requests.clear()
    go.set()
    threads[0].join()
    assert served.requests == [request_for(CHAT)] * later


@pytest.mark.parametrize(
    "call",
    [
        post,
        lambda served: in_threads(lambda: post(served), 1),
        lambda served: in_a_pool(lambda: post(served), 1),
        lambda served: subprocess.run([*ASK, PROMPT], check=True),
    ],
    ids=["here", "in a thread", "in a pool", "in a process"],
)
def test_a_call_inside_a_reservation_is_counted_once(call, served):
    def work(turn):
        with turn.reserve(tokens=2000) as charge:
            call(served)
            charge.settle(tokens=A_CALL)
        call(served)

    result = team(work, max_tokens=2000).run(goal())
    assert [entry.usage.tokens for entry in entries(result, "charged")] == [A_CALL, A_CALL]
    assert ["max_completion_tokens" in request for request in served.requests] == [False, True]


def test_a_thread_that_outlives_a_reservation_pays_for_its_later_calls(served):
    def work(turn):
        go = threading.Event()
        with turn.reserve(tokens=10):
            thread = outliving(go, lambda: post(served))
        go.set()
        thread.join()

    assert team(work).run(goal()).spend.tokens == 10 + A_CALL

"""A durable function runs once, though its turn starts again, and never in a rerun."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from urllib.error import URLError

import httpx
import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.types import interrupt
from pydantic import BaseModel

from handrail import Divergence, InputError, Limits, Role, Team, Workflow, current_turn, durable
from handrail.testing import Recorded, ScriptedModel, tool_call
from tests.calls.kit import A_CALL, ANSWER, post, text_in
from tests.kit import PATIENCE, entries, goal, team, until
from tests.provider import Error
from tests.workflow.kit import chain, die, killed

MORE = Limits(max_tokens=9000)


@dataclass
class Order:
    id: str
    amount: Decimal = Decimal(5)


class Receipt(BaseModel):
    day: date
    lines: tuple[int, ...]


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    @durable
    def refund(order):
        """Refund an order."""
        refunds.append(order)
        return f"refund {len(refunds)}"

    return refund


def spend():
    """Take 100 tokens, so that a cap can end the turn here."""
    with current_turn().reserve(tokens=100):
        return {}


def resumed(runner, given, db=None):
    assert runner.run(given, db, "run").reason == "max_tokens"
    result = runner.resume("run", db, MORE)
    assert (result.status, runner.rerun("run", db)) == ("done", result)
    return result


def output_of(agent, db=None):
    return resumed(team(agent, max_tokens=50), goal(), db).tasks["t"].output


def failure_of(agent):
    return team(agent, max_attempts=1).run(goal()).tasks["t"].feedback[0]


@pytest.mark.conformance
def test_each_call_runs_once_through_a_cap_and_a_rerun(refund, refunds, db):
    def work(turn):
        first = [refund("a"), refund(order="a")]
        spend()
        return [*first, refund("a"), refund("b")]

    assert output_of(work, db) == ["refund 1", "refund 2", "refund 3", "refund 4"]
    assert refunds == ["a", "a", "a", "b"]


def test_a_worker_that_takes_over_at_a_spent_share_has_the_id_and_the_results(refund, refunds):
    def work(turn):
        done = refund(turn.id)
        with turn.reserve(usd=2):
            return [turn.role.id, turn.id, done]

    crew = Team([Role(id="a", agent=work, max_usd=1), Role(id="b", agent=work)])
    result = crew.run(goal(), run_id="run")
    assert (result.spend.steps, result.tasks["t"].output) == (2, ["b", "run/t/1", "refund 1"])
    assert (crew.rerun("run"), refunds) == (result, ["run/t/1"])


def test_outside_a_run_and_in_a_new_attempt_it_runs(refund, refunds):
    assert refund(lock := threading.Lock()) == "refund 1"
    team(lambda turn: refund("a") / 0, max_attempts=2, min_novelty=0).run(goal())
    assert refunds == [lock, "a", "a"]


def test_an_async_method_and_a_thread_are_recorded_too(refund, refunds):
    class Bank:
        @durable(ignore="client")
        async def pay(self, client, amount):
            refunds.append(amount)
            return amount

    async def work(turn):
        paid = await asyncio.gather(*(Bank().pay(object(), each) for each in (1, 2)))
        with ThreadPoolExecutor() as pool:
            return [*paid, pool.submit(refund, "a").result(), spend()]

    assert (output_of(work), refunds) == ([1, 2, "refund 3", {}], [1, 2, "a"])


def test_a_result_has_the_same_types_each_time():
    value = [Order("a"), Receipt(day=date(2020, 1, 2), lines=(1,)), {1: {b"x"}}, Path("a")]
    seen = []

    def work(turn):
        for each in (value, {1: "one"}, {"plain": [1.0, None]}):
            seen.append(durable(lambda each=each: each)())
        spend()

    output_of(work)
    assert repr(seen) == repr([value, {1: "one"}, {"plain": [1.0, None]}] * 3)


@pytest.mark.parametrize(
    "orders",
    [
        (b"ab", b"cd"),
        (Order("a"), Order("a", Decimal(6))),
        (Order("a"), {"id": "a", "amount": "5"}),
        ("order_1234567890123_1", "order_9999999999999_1"),
    ],
)
def test_other_arguments_never_get_the_recorded_result(orders, refund, refunds):
    coming = iter(orders)
    crew = team(lambda turn: [refund(next(coming)), spend()], max_tokens=50)
    crew.resume(crew.run(goal()).run_id, limits=MORE)
    assert refunds == list(orders)


def test_a_step_shows_the_call_and_a_rerun_notices_other_arguments(refund, refunds):
    run = team(lambda turn: refund("a")).start(goal())
    [call] = (step := run.step()).calls
    assert (call.kind, call.response) == ("function", {"result": "refund 1"})
    assert call.request == {"function": "refund", "arguments": {"order": "a"}}
    assert str(call).startswith("refund(), ") and str(call).endswith(": refund 1")
    assert "1 function call" in step._repr_html_()
    run.finish()
    with pytest.raises(Divergence, match=r"function_calls\[0\].arguments.order: recorded 'a', re"):
        team(lambda turn: refund("b")).rerun(run.save("run.jsonl"))
    assert refunds == ["a"]


def test_a_call_that_raised_runs_again_after_a_cap_and_raises_again_in_a_rerun():
    tries = []

    @durable
    def read():
        tries.append(1)
        return Path("missing").read_text()

    def work(turn):
        try:
            return read()
        except FileNotFoundError as error:
            spend()
            return f"{type(error).__name__} {error.errno}: {error}"

    assert output_of(work).endswith("Error 2: [Errno 2] No such file or directory: 'missing'")
    assert len(tries) == 2


def test_a_call_that_was_given_up_is_given_up_again_in_a_rerun():
    @durable
    async def slow():
        await asyncio.sleep(PATIENCE)

    async def work(turn):
        try:
            await asyncio.wait_for(slow(), 0.01)
        except TimeoutError:
            return "too slow"

    crew = team(work)
    assert crew.rerun(crew.run(goal()).run_id).tasks["t"].output == "too slow"


def test_the_calls_inside_it_are_metered_and_made_once(refund, refunds):
    model = ScriptedModel(lambda call: f"reply {len(model.calls)}")

    @durable
    def handle(ticket):
        done = [model.invoke("Same", max_tokens=5).text, refund("fee")]
        for _ in range(5 * (ticket == 2)):
            spend()
        return done

    result = resumed(team(lambda turn: [handle(1), handle(2)], max_tokens=300), goal())
    assert result.tasks["t"].output == [["reply 1", "refund 1"], ["reply 2", "refund 2"]]
    assert (len(model.calls), len(refunds), result.spend.tokens % 100) == (2, 2, 6)


def test_it_stacks_with_a_langchain_tool(refund, refunds):
    model = ScriptedModel([tool_call("refund", order="a"), "Refunded."])
    agent = create_agent(model, [tool(refund)])

    def work(turn):
        messages = agent.invoke({"messages": "Refund a"})["messages"]
        with turn.reserve(tokens=3000):
            return messages[2].text

    assert resumed(team(work, max_tokens=2000), goal()).tasks["t"].output == "refund 1"
    assert refunds == ["a"]


@pytest.mark.parametrize("is_workflow", [True, False])
def test_a_node_gets_its_own_results_back_after_a_cap_and_after_questions(
    is_workflow, refund, refunds
):
    def asking(state):
        current_turn()
        return {"log": [refund("a"), spend(), interrupt("One?"), interrupt("Two?"), refund("a")]}

    graph = chain(first=lambda state: {"log": [refund("a")]}, asking=asking)
    runner = Workflow(graph, Limits(max_tokens=50)) if is_workflow else team(graph, max_tokens=50)
    assert runner.run({} if is_workflow else goal(), run_id="run").reason == "max_tokens"
    result = runner.resume("run", limits=MORE)
    for answer in "xy":
        result = runner.resume("run", answers={result.questions[0].id: answer})
    output = result.output if is_workflow else result.tasks["t"].output
    assert output["log"] == ["refund 1", "refund 2", {}, "x", "y", "refund 3"]
    assert (runner.rerun("run"), len(refunds)) == (result, 3)


def test_a_node_that_fails_after_its_effect_does_not_repeat_it(refund, refunds):
    model = ScriptedModel(["not a number", "7"])
    flow = Workflow(chain(a=lambda state: {"log": [refund("a"), int(model.invoke("N?").text)]}))
    assert flow.run({}, run_id="run").reason == "node_failed"
    result = flow.resume("run")
    assert (result.output["log"], flow.rerun("run"), refunds) == (["refund 1", 7], result, ["a"])


def test_a_thread_that_a_stop_has_abandoned_starts_no_effect(refund, refunds):
    has_stopped, has_ended = threading.Event(), threading.Event()

    def work(turn):
        run.cancel()
        has_stopped.wait(PATIENCE)
        try:
            refund("a")
        finally:
            has_ended.set()

    run = team(work).start(goal())
    assert run.finish().reason == "cancelled"
    has_stopped.set()
    assert (has_ended.wait(PATIENCE), refunds) == (True, [])


@pytest.mark.conformance
def test_a_lane_that_stops_the_run_lets_anothers_effect_be_recorded(served, refunds, db):
    @durable
    def refund():
        refunds.append("a")
        until(lambda: len(refunds) > 1 or run._driver.session.is_stopping)

    def work(turn):
        if turn.handoff.task_id == "a":
            refund()
        until(lambda: refunds)
        return text_in(post(served))

    served.script = [Error(401, "Incorrect API key provided")]
    crew = team(work, max_children=2, grace_seconds=0)
    run = crew.start(goal("a", "b"), db, run_id="run")
    assert run.finish().reason == "provider"
    served.script = [ANSWER]
    assert (crew.resume("run", db).status, refunds) == ("done", ["a"])


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("is_workflow", [False, True])
def test_the_ledger_names_a_function_that_was_cut_short(is_async, is_workflow):
    has_ended = threading.Event()

    @durable
    def refund(_):
        run.cancel()
        has_ended.wait(PATIENCE)

    @durable
    async def arefund(_):
        run.cancel()
        await asyncio.sleep(PATIENCE)

    async def awork(_):
        await arefund(1)

    work = awork if is_async else lambda _: refund(1)
    run = Workflow(chain(a=work)).start({}) if is_workflow else team(work).start(goal())
    [notice] = entries(run.finish(), "notice")
    has_ended.set()
    assert "refund was cut short" in notice.reason


def dying_once():
    @durable
    def refund():
        with Path("refunds").open("a") as file:
            file.write("x")
        return Order("a")

    def node(state):
        order = refund()
        if not Path("has_died").exists():
            Path("has_died").touch()
            die()
        return {"log": [order]}

    return Workflow(chain(a=node))


def test_it_survives_a_kill():
    killed("from tests.calls.test_durable import *; dying_once().run({}, 'db', 'run')")
    assert dying_once().resume("run", "db").output["log"] == [Order("a")]
    assert Path("refunds").read_text() == "x"


def test_a_key_is_stored_neither_in_an_argument_nor_in_a_result(monkeypatch):
    monkeypatch.setenv("BANK_TOKEN", key := "hunter2-0123456789")
    seen = []
    run = team(lambda turn: seen.append(durable(lambda token: [token])(key))).start(goal())
    run.finish()
    assert seen == [["[BANK_TOKEN]"]]
    assert key not in repr(dict(run.steps[0].calls[0]))


def test_what_cannot_be_recorded_is_refused_with_advice(refund, refunds):
    assert "@durable(ignore=['order'])" in failure_of(lambda turn: refund([threading.Lock()]))
    assert refunds == []
    assert "its result holds a lock" in failure_of(lambda turn: durable(lambda: threading.Lock())())
    asking = Workflow(chain(a=lambda state: durable(lambda: interrupt("Sure?"))()))
    assert "cannot call interrupt()" in asking.run({}).ledger[-1].reason
    with pytest.raises(InputError, match="is a generator"):
        durable(lambda: (yield))
    with pytest.raises(InputError, match=r"not a StructuredTool\. Put @durable directly above"):
        durable(tool(refund))
    with pytest.raises(InputError, match="unknown argument 'ordre'; did you mean 'order'"):
        durable(refund, ignore=["ordre"])


@pytest.mark.parametrize("bad", ["argument", "result"])
def test_a_refusal_that_the_agent_swallows_fails_the_task_at_once(bad, refunds):
    @durable
    def refund(context):
        refunds.append("a")
        return threading.Lock()

    def work(turn):
        with suppress(Exception):
            refund(threading.Lock() if bad == "argument" else None)
        return "Refunded."

    task = team(work).run(goal()).tasks["t"]
    assert (task.status, len(refunds)) == ("failed", bad == "result")
    assert "holds a lock" in task.feedback[0]


def test_a_function_whose_result_could_not_be_stored_runs_once_it_is_mended():
    results = iter([threading.Lock(), "mended"])
    flow = Workflow(chain(a=lambda state: {"log": [durable(lambda: next(results))()]}))
    assert flow.run({}, run_id="r").reason == "node_failed"
    assert flow.resume("r").output["log"] == ["mended"]


@pytest.mark.parametrize("is_workflow", [True, False])
@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (URLError("no route"), "Put @handrail.durable on the function that needs the network"),
        (KeyError("TAVILY_API_KEY"), "Set a dummy key"),
        (ZeroDivisionError("oh"), "in search)"),
    ],
)
def test_code_that_raises_in_a_rerun_is_named_with_advice(error, advice, is_workflow):
    def runner(is_online):
        def search(_):
            if not is_online:
                raise error

        return Workflow(chain(search=search)) if is_workflow else team(search)

    given = {} if is_workflow else goal()
    Recorded(Path("run.jsonl"), record=True).run(runner(True), given)
    with pytest.raises(Divergence) as raised:
        Recorded(Path("run.jsonl")).rerun(runner(False), given)
    assert f"but this one failed: {type(error).__name__}: {error} (at" in str(raised.value)
    assert (advice in str(raised.value), hasattr(raised.value, "__notes__")) == (True, False)


def test_the_ledger_says_when_a_changed_request_makes_an_effect_happen_again(served):
    sent = []

    @durable
    def send(text):
        sent.append(text)

    def work(turn):
        prompt = f"{len(sent)} mails so far"
        send(prompt + text_in(post(served, prompt=prompt)))
        post(served, prompt="Go on")

    crew = team(work, max_tokens=A_CALL + 100)
    assert not entries(crew.run(goal(), run_id="r"), "notice")
    [notice] = entries(crew.resume("r", limits=Limits(max_tokens=10**6)), "notice")
    assert len(sent) == 2 and "send had run before" in notice.reason


def test_an_exception_that_the_turn_got_past_is_raised_again_after_a_resume(served):
    statuses, refunds = [503, 200], []

    @durable
    def look_up():
        request = httpx.Request("GET", "http://shop.test")
        return httpx.Response(statuses.pop(0), text="busy", request=request).raise_for_status().text

    @durable
    def refund(note):
        refunds.append(note)

    def work(turn):
        try:
            found = look_up()
        except httpx.HTTPStatusError as error:
            found = f"{error.response.status_code} {error.response.text}"
        refund(found)
        return [text_in(post(served, prompt=each)) for each in (found, look_up())]

    crew = team(work, max_tokens=A_CALL + 100, max_attempts=1)
    assert crew.run(goal(), run_id="r").reason == "max_tokens"
    result = crew.resume("r", limits=Limits(max_tokens=10**6))
    assert (result.status, refunds, len(served.requests)) == ("done", ["503 busy"], 2)
    assert crew.rerun("r") == result

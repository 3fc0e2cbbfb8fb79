"""An agent's own fallback sees a provider's error. An agent without one rides the trouble out."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.error import HTTPError

import anthropic
import openai
import pytest
from botocore.exceptions import ClientError
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware
from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from handrail import Failed, Limits, Role, Team, Workflow
from handrail.testing import ScriptedModel
from tests.calls.kit import A_CALL, ANSWER, post, text_in
from tests.calls.libraries import user
from tests.kit import entries, goal, numbered, team
from tests.provider import Error, Silence
from tests.workflow.kit import State, chain, inner

FIRST, SECOND = "gpt-4o", "gpt-4o-mini"
DOWN = Error(503)


def failing(error=DOWN, while_=lambda: True):
    """A script in which only the first model fails."""
    return lambda request: error if request["model"] == FIRST and while_() else ANSWER


def models(served):
    return [request["model"] for request in served.requests]


def ask(served, model=FIRST, prompt="Hi"):
    return text_in(post(served, prompt=prompt, model=model))


def with_except(served):
    try:
        return ask(served)
    except HTTPError:
        return ask(served, SECOND)


def with_fallbacks():
    return ChatOpenAI(model=FIRST, max_retries=0).with_fallbacks([ChatOpenAI(model=SECOND)])


def with_middleware():
    fallback = ModelFallbackMiddleware(ChatOpenAI(model=SECOND))
    return create_agent(ChatOpenAI(model=FIRST, max_retries=0), middleware=[fallback])


LANGCHAIN = {
    "invoke": lambda: with_fallbacks().invoke("Hi").text,
    "ainvoke": lambda: asyncio.run(with_fallbacks().ainvoke("Hi")).text,
    "stream": lambda: "".join(each.text for each in with_fallbacks().stream("Hi")),
    "middleware": lambda: with_middleware().invoke({"messages": "Hi"})["messages"][-1].text,
    "async middleware": lambda: (
        asyncio.run(with_middleware().ainvoke({"messages": "Hi"}))["messages"][-1].text
    ),
}


@pytest.mark.parametrize(
    ("way", "error"),
    [*((way, DOWN) for way in LANGCHAIN), ("invoke", Error(404)), ("stream", Error(200))],
)
def test_langchains_fallbacks_run_at_once_and_rerun(way, error, served, pauses):
    served.script = failing(error)
    run = Workflow(chain(a=lambda state: {"log": [LANGCHAIN[way]()]})).start({})
    assert (run.finish().output["log"], pauses) == ([ANSWER.content], [])
    assert (run.rerun().status, models(served)) == ("done", [FIRST, SECOND])


@pytest.mark.parametrize(("error", "tries"), [(DOWN, 4), (Error(401), 1)])
def test_an_except_gets_the_error_after_a_few_tries_and_then_at_once(error, tries, served, pauses):
    served.script = failing(error)
    run = team(lambda turn: with_except(served), max_attempts=1).start(numbered(2))
    result = run.finish()
    assert (result.status, result.spend.tokens) == ("done", 2 * A_CALL)
    assert (run.rerun(), models(served)) == (result, [*[FIRST] * tries, SECOND, FIRST, SECOND])


def test_a_short_error_after_an_outage_is_retried_again(served, pauses):
    served.script = [*[DOWN] * 4, ANSWER, ANSWER, DOWN, ANSWER]
    team(lambda turn: [with_except(served) for _ in range(3)]).run(goal())
    assert models(served)[4:] == [SECOND, FIRST, FIRST, FIRST]


def test_a_timeout_reaches_the_agent_at_once_and_is_raised_in_a_rerun_too(served):
    served.script = [Silence]

    def work(turn):
        create = openai.OpenAI(timeout=0.2, max_retries=0).chat.completions.create
        try:
            return create(model=FIRST, messages=user("Hi")).id
        except openai.APITimeoutError:
            return "No answer in time."

    result = (run := team(work).start(goal())).finish()
    assert (result.tasks["t"].output, len(entries(result, "charged"))) == ("No answer in time.", 1)
    assert run.rerun() == result


def test_a_rerun_raises_a_langchain_models_error_with_its_fields():
    refusal = ClientError({"Error": {"Code": "ValidationException"}}, "Converse")

    def work(turn):
        try:
            return ScriptedModel([refusal]).invoke("Hi").text
        except ClientError as error:
            return [error.response["Error"]["Code"], str(error)]

    result = (run := team(work).start(goal())).finish()
    assert result.tasks["t"].output == ["ValidationException", str(refusal)]
    assert run.rerun() == result


@pytest.mark.parametrize(
    ("headers", "tries"), [({"retry-after-ms": "1"}, 3), ({"x-should-retry": "false"}, 1)]
)
def test_a_clients_own_retries_are_the_same_in_a_rerun(headers, tries, served):
    served.script = failing(Error(503, headers=headers))
    model = ChatOpenAI(model=FIRST).with_fallbacks([ChatOpenAI(model=SECOND)])
    result = (run := team(model).start(goal())).finish()
    assert (run.rerun(), models(served)) == (result, [*[FIRST] * tries, SECOND])


def plainly(served):
    return ask(served)


def giving_up(served):
    try:
        return ask(served)
    except HTTPError:
        return Failed("The provider is down.")


def apologising(served):
    try:
        return ask(served)
    except Exception:
        return "Sorry."


def among_others(served):
    with ThreadPoolExecutor(1) as pool:
        replies = [pool.submit(ask, served, model, "Beside") for model in (FIRST, SECOND)]
    return replies[0].result()


def retrying_for_ever(served):
    while True:
        try:
            return ask(served)
        except HTTPError:
            continue


@pytest.mark.parametrize("work", [plainly, giving_up, apologising, among_others, retrying_for_ever])
def test_an_agent_with_no_fallback_sits_out_an_outage_and_pays_once(work, served, pauses):
    served.script = failing(while_=lambda: sum(pauses) < 1800)
    crew = team(lambda turn: (ask(served, SECOND), work(served))[1], max_attempts=1)
    result = (run := crew.start(goal())).finish()
    assert (result.tasks["t"].output, result.spend.steps) == (ANSWER.content, 1)
    assert result.spend.tokens == (3 if work is among_others else 2) * A_CALL
    assert run.rerun() == result


def test_a_clients_retries_do_not_use_up_max_model_calls(served, pauses):
    served.script = [*[Error(503, headers={"retry-after-ms": "1"})] * 5, ANSWER]
    role = Role(id="w", agent=create_agent(ChatOpenAI(model=FIRST)), max_model_calls=1)
    assert Team([role], Limits(max_attempts=1)).run(goal()).status == "done"


def test_when_the_fallback_is_down_too_the_turn_waits(served, pauses):
    served.script = lambda request: (
        ANSWER if request["model"] == SECOND and sum(pauses) > 600 else DOWN
    )
    result = team(lambda turn: with_except(served), max_attempts=1).run(goal())
    assert (result.tasks["t"].output, result.spend.tokens) == (ANSWER.content, A_CALL)


def test_an_agents_own_bug_after_its_fallback_uses_an_attempt(served):
    served.script = failing(Error(404))
    result = team(lambda turn: with_except(served) / 2, max_attempts=1).run(goal())
    assert result.tasks["t"].reason == "max_attempts"


@pytest.mark.parametrize("work", [plainly, apologising])
def test_a_missing_model_that_nothing_handles_stops_the_run_and_is_named(work, served):
    served.script = failing(Error(404))
    result = team(lambda turn: work(served), max_attempts=1).run(goal())
    assert (result.reason, result.tasks["t"].status, models(served)) == (
        "provider",
        "open",
        [FIRST],
    )
    assert f"no such model or address (404) for {FIRST} at 127.0.0.1" in result.ledger[-1].reason


def test_a_graph_that_has_handled_an_error_goes_on_from_its_question(served):
    served.script = [Error(404)]

    def handle(state):
        with pytest.raises(HTTPError):
            ask(served)

    graph = chain(handle=handle, ask=lambda state: {"log": [interrupt("What now?")]}).compile()
    crew = team(lambda turn: graph.invoke({})["log"])
    waiting = crew.run(goal())
    result = crew.resume(waiting.run_id, answers={waiting.questions[0].id: "Go on"})
    assert (result.tasks["t"].output, len(served.requests)) == (["Go on"], 1)


def test_a_node_can_catch_the_error_of_a_graph_that_it_invokes(served, pauses):
    served.script, agent = failing(), inner(model=lambda state: {"log": [ask(served)]})

    def node(state):
        try:
            return agent.invoke({})
        except HTTPError:
            return {"log": ["Handled"]}

    run = Workflow(chain(a=node)).start({})
    assert run.finish().output["log"] == run.rerun().output["log"] == ["Handled"]


def test_a_nodes_error_handler_gets_the_error(served, pauses):
    served.script, graph = failing(), StateGraph(State).add_edge(START, "a")
    graph.add_node("a", lambda state: ask(served), error_handler=lambda state: {"log": ["Handled"]})
    run = Workflow(graph).start({})
    assert run.finish().output["log"] == run.rerun().output["log"] == ["Handled"]


@pytest.mark.parametrize("work", [plainly, apologising])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_node_with_no_fallback_sits_out_an_outage(is_nested, work, served, pauses):
    served.script = failing(while_=lambda: sum(pauses) < 1800)

    def node(state):
        return {"log": [ask(served, SECOND), work(served)]}

    run = Workflow(chain(a=inner(b=node) if is_nested else node)).start({})
    result = run.finish()
    assert (result.status, result.spend.tokens, run.rerun().status) == ("done", 2 * A_CALL, "done")


def whole(model, prompt):
    create = openai.OpenAI(max_retries=0).chat.completions.create
    return create(model=model, messages=user(prompt)).choices[0].message.content


def streamed(model, prompt):
    create = openai.OpenAI(max_retries=0).chat.completions.create
    chunks = create(model=model, messages=user(prompt), stream=True)
    return "".join(choice.delta.content or "" for each in chunks for choice in each.choices)


def streamed_responses(model, prompt):
    with openai.OpenAI(max_retries=0).responses.stream(model=model, input=prompt) as stream:
        return stream.get_final_response().output_text


def streamed_messages(model, prompt):
    client = anthropic.Anthropic(api_key="key", base_url=os.environ["OPENAI_BASE_URL"][:-3])
    with client.messages.stream(model=model, max_tokens=300, messages=user(prompt)) as stream:
        return stream.get_final_text()


@pytest.mark.parametrize(
    ("call", "trouble"),
    [
        (whole, DOWN),
        *(
            (call, replace(ANSWER, breaks=breaks, pieces=2))
            for call in (streamed, streamed_responses, streamed_messages)
            for breaks in ("drop", Error(529, code="overloaded_error"))
        ),
    ],
)
def test_a_resume_and_a_rerun_take_the_fallback_that_the_run_took(call, trouble, served, pauses):
    def work(turn):
        try:
            draft = call(FIRST, "Draft it")
        except Exception:
            draft = f"{call(SECOND, 'Draft it')} (by the fallback)"
        if is_down:
            with turn.reserve(tokens=10**6):  # which is over the cap
                pass
        return call(FIRST, draft) and draft

    served.script, is_down = failing(trouble, lambda: is_down), True
    crew = team(work, max_attempts=1, max_tokens=10**5)
    assert crew.run(goal(), run_id="r").reason == "max_tokens"
    is_down, before = False, len(served.requests)
    result = crew.resume("r", limits=Limits(max_tokens=10**7))
    assert result.tasks["t"].output.endswith("(by the fallback)")
    assert crew.rerun("r") == result and models(served)[before:] == [FIRST]


def test_a_recorded_error_that_fails_the_turn_is_not_given_again(served, pauses):
    def work(turn):
        try:
            return ask(served)
        finally:
            ask(served, SECOND)

    served.script = failing(while_=lambda: len(served.requests) < 5)
    result = (run := team(work, max_attempts=1).start(goal())).finish()
    assert (result.status, models(served)) == ("done", [*[FIRST] * 4, SECOND, FIRST])
    assert run.rerun() == result


@pytest.mark.parametrize("is_a_node", [False, True])
def test_an_apology_for_a_stream_that_broke_off_is_not_finished_work(is_a_node, served, pauses):
    def work(given):
        try:
            return {"log": [streamed(FIRST, "Hi")]}
        except Exception:
            return {"log": ["Sorry."]}

    served.script = [replace(ANSWER, breaks="drop", pieces=2), ANSWER]
    if is_a_node:
        output = Workflow(chain(a=work)).run({}).output
    else:
        output = team(work, max_attempts=1).run(goal()).tasks["t"].output
    assert output["log"] == [ANSWER.content]

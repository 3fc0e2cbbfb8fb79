"""The terms and the output limit of a LangChain model whose requests the wire hooks cannot see."""

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_openai import ChatOpenAI

from handrail import Limits, Workflow
from tests.kit import goal, team
from tests.workflow.kit import chain

USAGE = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}


class Ollama(BaseChatModel):
    """Replies with its output limit, which it finds as `ChatOllama` does."""

    num_predict: int | None = None
    _llm_type = "test"

    def limit(self, settings):
        return settings.get("options", {"num_predict": self.num_predict}).get("num_predict")

    def _generate(self, messages, stop=None, run_manager=None, **settings):
        reply = AIMessage(str(self.limit(settings)), usage_metadata=USAGE)
        return ChatResult(generations=[ChatGeneration(message=reply)])


class Bedrock(Ollama):
    """Finds its limit as `ChatBedrock` does."""

    __module__ = "langchain_aws.chat_models"
    max_tokens: int | None = None
    model_kwargs: dict | None = None

    def limit(self, settings):
        return self.max_tokens


def run(model, content="Hi", **settings):
    def work(turn):
        return model.invoke([HumanMessage(content)], **settings).text

    return team(work, max_tokens=3000).run(goal())


@pytest.mark.parametrize(
    ("model", "settings"),
    [(Ollama(), {}), (Ollama(), {"options": {"seed": 1}}), (Bedrock(max_tokens=64_000), {})],
)
def test_the_limit_goes_where_the_model_reads_it(model, settings):
    assert 0 < int(run(model, **settings).tasks["t"].output) < 3000


def test_a_call_is_not_made_with_a_limit_below_its_thinking_budget():
    model = Bedrock(model_kwargs={"thinking": {"type": "enabled", "budget_tokens": 5000}})
    result = run(model)
    assert (result.reason, result.spend.tokens) == ("max_tokens", 0)


@pytest.mark.parametrize("kind", ["image", "video", "file"])
def test_media_is_not_bounded_by_the_length_of_its_address(kind):
    result = run(Ollama(), [{"type": kind, "url": "https://example.com/a"}])
    assert (result.reason, result.spend.tokens) == ("max_tokens", 0)


@pytest.mark.parametrize("cap", [None, 50_000])
def test_a_subclass_that_wraps_its_call_reruns_and_is_paid_once(cap, served):
    class Wrapping(ChatOpenAI):
        def _generate(self, *arguments, **settings):
            return super()._generate(*arguments, **settings)

    model, bugs = Wrapping(model="gpt-4o"), [KeyError("a bug")]

    def node(state):
        replies = [model.invoke("Hi").text, next(model.stream("Go on")).text]
        if bugs:
            raise bugs.pop()
        return {"log": replies}

    flow = Workflow(chain(a=node), Limits(max_tokens=cap))
    result = flow.resume(flow.run({}).run_id)
    assert (result.status, flow.rerun(result.run_id).status) == ("done", "done")
    assert [each["messages"][0]["content"] for each in served.requests].count("Hi") == 1
    assert all(0 < each.get("max_completion_tokens", 0) < cap for each in served.requests if cap)

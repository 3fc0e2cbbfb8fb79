"""A rerun gets a store's recorded answers, and never touches the store."""

import asyncio
from datetime import date

import pytest
from langchain_core.tools import tool
from langgraph.config import get_store
from langgraph.store.base.batch import AsyncBatchedBaseStore
from langgraph.store.memory import InMemoryStore

from handrail import Divergence, Workflow
from handrail.testing import ScriptedModel
from tests.kit import goal, team
from tests.workflow.kit import chain

USER = ("users", "ann")


class BatchedStore(AsyncBatchedBaseStore):
    """It works as the stores for Postgres and SQLite do, through a task of its own."""

    def __init__(self, **options):
        super().__init__()
        self.inner = InMemoryStore(**options)

    async def abatch(self, ops):
        return await self.inner.abatch(ops)


def remember(state, store, day=4):
    known = store.get(USER, "born")
    store.put(USER, "born", {"on": date(1990, 5, day)})
    store.delete(USER, "old")
    found = [(item.namespace, item.value["on"].year) for item in store.search(("users",))]
    return {"log": [known, found, store.list_namespaces(), store.get(USER, "born").value]}


@pytest.mark.conformance
def test_a_rerun_needs_no_store_of_that_time_and_notices_another_write(db):
    store, day = InMemoryStore(), 4
    flow = Workflow(chain(a=lambda state: remember(state, get_store(), day)).compile(store=store))
    result = flow.run({}, db, "run")
    assert result.output["log"] == [None, [(USER, 1990)], [USER], {"on": date(1990, 5, 4)}]
    assert flow.rerun("run", db) == result
    store.delete(USER, "born")
    assert (flow.rerun("run", db), store.search(())) == (result, [])
    day = 25  # the next day would pass for the clock's move, if this test ran over midnight
    with pytest.raises(Divergence, match=r"store_calls\[1\].value.on"):
        flow.rerun("run", db)


def test_an_async_store_that_an_agent_holds_itself_is_recorded_too():
    stores = []

    async def work(turn):
        stores.append(store := BatchedStore())
        await store.aput(USER, "name", {"is": "Ann"})
        return (await store.aget(USER, "name")).value

    result = (crew := team(work)).run(goal())
    assert (result.tasks["t"].output, crew.rerun(result.run_id)) == ({"is": "Ann"}, result)
    assert [len(store.inner.search(())) for store in stores] == [1, 0]


@pytest.mark.parametrize("is_async", [False, True])
def test_what_an_async_store_spends_on_embeddings_is_metered(is_async):
    model = ScriptedModel(lambda call: "A vector")

    async def embed(texts):
        await model.ainvoke(texts[0])
        return [[1.0]]

    def node(state):
        get_store().put(USER, "name", {"is": "Ann"})

    async def anode(state):
        await get_store().aput(USER, "name", {"is": "Ann"})

    async def main():
        store = BatchedStore(index={"dims": 1, "embed": embed})
        flow = Workflow(chain(a=anode if is_async else node).compile(store=store))
        return flow, await flow.arun({})

    flow, result = asyncio.run(main())
    assert (result.status, result.spend.tokens > 0) == ("done", True)
    assert (flow.rerun(result.run_id), len(model.calls)) == (result, 1)


@pytest.mark.parametrize("calls_a_model", [False, True])
def test_a_tool_that_uses_the_store_runs_in_a_rerun_only_if_it_would_anyway(calls_a_model):
    runs, model = [], ScriptedModel(lambda call: "Ann")

    @tool
    def learn():
        """Learn the user's name."""
        runs.append(get_store().get(USER, "name"))
        get_store().put(USER, "name", {"is": model.invoke("Who?").text if calls_a_model else "Ann"})
        return "Learned"

    def node(state):
        return {"log": [learn.invoke({}), get_store().get(USER, "name").value]}

    flow = Workflow(chain(a=node).compile(store=InMemoryStore()))
    result = flow.run({})
    assert (flow.rerun(result.run_id), runs) == (result, [None] * (1 + calls_a_model))


def test_a_store_that_raised_raises_again():
    def node(state):
        with pytest.raises(ValueError, match="empty"):
            get_store().put((), "key", {})

    result = (flow := Workflow(chain(a=node).compile(store=InMemoryStore()))).run({})
    assert (result.status, flow.rerun(result.run_id)) == ("done", result)

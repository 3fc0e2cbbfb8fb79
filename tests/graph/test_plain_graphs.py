"""`add_gate` and `add_cap` in a user's own LangGraph graph, with nothing else of handrail."""

import asyncio
import operator
from dataclasses import dataclass, field
from itertools import count, cycle
from types import SimpleNamespace
from typing import Annotated, Literal, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.managed import RemainingSteps
from langgraph.runtime import Runtime
from langgraph.types import Command, Overwrite, Send, interrupt
from pydantic import BaseModel, ConfigDict

from handrail import InputError
from handrail.graph import add_cap, add_gate
from handrail.reducers import append, delta, replace
from handrail.state import GatedState

THREAD = {"configurable": {"thread_id": "1"}}


class Draft(GatedState):
    draft: str


class State(Draft):
    ran: Annotated[list[str], append]
    steps_left: RemainingSteps


class Chat(GatedState, MessagesState):
    pass


class NoReducers(TypedDict):
    draft: str
    feedback: list[str]
    stop_reason: str | None


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid")
    draft: str = ""
    feedback: Annotated[list[str], operator.add] = []
    stop_reason: str = ""


@dataclass
class Record:
    draft: str = ""
    feedback: Annotated[list[str], delta(append)] = field(default_factory=list)
    stop_reason: Annotated[str | None, replace] = None


def writing(drafts, schema=State, key="draft"):
    """A graph whose first node, `writer`, gives these drafts in turn."""
    drafts = iter(drafts)
    graph = StateGraph(schema).add_node("writer", lambda state: {key: next(drafts)})
    return graph.add_edge(START, "writer")


def noting(graph, *names):
    for name in names:
        graph.add_node(name, lambda state, name=name: {"ran": [name]})
    return graph


def looping(*names):
    return noting(StateGraph(State), *names).add_edge(START, names[0])


def is_good(state):
    draft = state["draft"] if isinstance(state, dict) else state.draft
    return None if draft == "good" else f"not {draft}"


def never(state):
    return "no"


def edges(graph):
    return {(edge.source, edge.target) for edge in graph.compile().get_graph().edges}


@pytest.fixture(params=["invoke", "ainvoke"])
def run(request):
    def run(graph, given=None):
        app = graph.compile()
        if request.param == "invoke":
            return app.invoke(given or {})
        return asyncio.run(app.ainvoke(given or {}))

    return run


@pytest.mark.parametrize(
    ("drafts", "ran", "stop_reason"),
    [
        (["good"], "editor", None),
        (["a", "b", "c", "good"], "editor", None),
        (["a", "b", "c", "d"], "person", "max_attempts"),
        (["a", "a"], "person", "repeat"),
        (["a", "b", "a"], "person", "repeat"),
    ],
)
def test_a_gate_sends_work_back_until_it_admits_it_or_gives_up(run, drafts, ran, stop_reason):
    graph = noting(writing(drafts), "editor", "person")
    add_gate(graph, "writer", is_good, then="editor", otherwise="person", max_attempts=4)
    feedback = [f"not {draft}" for draft in drafts if draft != "good"]
    assert run(graph) == {
        "draft": drafts[-1],
        "ran": [ran],
        "feedback": feedback,
        "stop_reason": stop_reason,
    }


def test_the_node_sees_each_reason_even_if_it_returns_the_whole_state():
    graph = StateGraph(Chat).add_edge(START, "writer")
    graph.add_node("writer", lambda state: {**state, "messages": [f"{len(state['feedback'])}"]})
    add_gate(graph, "writer", never)
    result = graph.compile().invoke({})
    assert [message.text for message in result["messages"]] == ["0", "1", "2"]
    assert result["feedback"] == ["no"] * 3


def test_gates_and_routes_may_be_async_and_take_the_runtime():
    async def gate(state, runtime: Runtime):
        return None if state["draft"] == runtime.context["wanted"] else "no"

    async def route(state, config):
        return config["configurable"]["next"]

    graph = noting(writing("ab"), "editor", "publish")
    add_gate(graph, "writer", gate, then="editor")
    add_cap(graph, "editor", route, max_visits=2)
    config = {"configurable": {"next": "publish"}}
    result = asyncio.run(graph.compile().ainvoke({}, config, context={"wanted": "b"}))
    assert (result["feedback"], result["ran"]) == (["no"], ["editor", "publish"])


def reply(text, number):
    blocks = [{"type": "reasoning", "reasoning": f"{number}"}, {"type": "text", "text": text}]
    return AIMessage(blocks, id=f"m{number}", response_metadata={"created": number})


def search(query, number):
    return AIMessage("", tool_calls=[{"name": "search", "args": {"q": query}, "id": f"c{number}"}])


@pytest.mark.parametrize(
    ("attempts", "stop_reason"),
    [
        ([[reply("a", 1)], [reply("a", 2)]], "repeat"),
        ([[reply("a", 1)], [reply("b", 2)], [reply("a", 3)]], "repeat"),
        ([[reply("a", 1)], [HumanMessage("Try again."), reply("a", 2)]], "repeat"),
        ([[search("x", n), reply("Done.", n)] for n in range(2)], "repeat"),
        ([[search(f"{n}", n), reply("Done.", n)] for n in range(4)], "max_attempts"),
        ([[reply(text, n)] for n, text in enumerate("abcd")], "max_attempts"),
        ([[HumanMessage(text)] for text in "abcd"], "max_attempts"),
    ],
)
def test_in_a_conversation_the_work_is_what_an_attempt_added(attempts, stop_reason):
    graph = writing(attempts, Chat, "messages")
    add_gate(graph, "writer", never, max_attempts=4)
    result = graph.compile().invoke({"messages": ["Write."]})
    assert (result["stop_reason"], len(result["feedback"])) == (stop_reason, len(attempts))


@pytest.mark.parametrize("make", [lambda text: Model(draft=text), Record, lambda text: {1: {text}}])
def test_structured_work_is_compared_by_its_content(make):
    graph = writing(map(make, "abb"))
    add_gate(graph, "writer", never, max_attempts=9)
    result = graph.compile().invoke({})
    assert (result["stop_reason"], len(result["feedback"])) == ("repeat", 3)


def test_work_that_cannot_be_compared_gets_all_its_attempts():
    graph = writing(SimpleNamespace(text=text) for text in "abc")
    add_gate(graph, "writer", never)
    assert graph.compile().invoke({})["stop_reason"] == "max_attempts"


def test_the_gates_words_do_not_make_work_new():
    graph, numbers = writing("aaa"), count()
    add_gate(graph, "writer", lambda state: f"reason {next(numbers)}")
    assert graph.compile().invoke({})["stop_reason"] == "repeat"


@pytest.mark.parametrize(
    ("drafts", "files", "stop_reason"), [("abc", "xxx", "repeat"), ("aaa", "xyz", "max_attempts")]
)
def test_the_user_can_say_what_the_work_is(drafts, files, stop_reason):
    graph, files = writing(drafts), iter(files)
    add_gate(graph, "writer", never, work=lambda state: next(files))
    assert graph.compile().invoke({})["stop_reason"] == stop_reason


def test_a_gate_in_a_cycle_starts_afresh_each_time():
    graph = noting(writing(["a", "good", "a", "good", "a", "good"]), "editor")
    add_gate(graph, "writer", is_good, then="editor", max_attempts=2)
    add_cap(graph, "editor", lambda state: "writer", max_visits=3)
    result = graph.compile().invoke({})
    assert (result["ran"], result["stop_reason"]) == (["editor"] * 3, "max_visits")


@pytest.mark.parametrize("schema", [State, NoReducers, Model, Record])
def test_a_gate_that_gave_up_takes_that_back_when_it_admits_later_work(schema):
    graph = writing(["a", "a", "a", "good"], schema).add_node("person", lambda state: None)
    add_gate(graph.add_edge("person", "writer"), "writer", is_good, otherwise="person")
    result = graph.compile().invoke({})
    assert (result["draft"], result["feedback"]) == ("good", ["not a"] * 3)
    assert not result["stop_reason"]


def test_one_gate_does_not_take_back_the_stop_reason_of_another():
    graph = writing(["a", "good"]).add_node("helper", lambda state: None)
    add_gate(graph, "writer", is_good, otherwise="helper", max_attempts=1)
    add_gate(graph, "helper", never, otherwise="writer", max_attempts=1)
    result = graph.compile().invoke({})
    assert (result["draft"], result["stop_reason"]) == ("good", "max_attempts")


def test_a_node_can_empty_the_feedback():
    graph = writing(["a", "good"]).add_node("next", lambda state: {"feedback": Overwrite([])})
    add_gate(graph, "writer", is_good, then="next")
    assert graph.compile().invoke({})["feedback"] == []


def test_gates_side_by_side_keep_all_their_reasons():
    graph = noting(StateGraph(State), "left", "right")
    for name in ("left", "right"):
        add_gate(graph.add_edge(START, name), name, lambda s, name=name: name, max_attempts=1)
    result = graph.compile().invoke({})
    assert (result["feedback"], result["stop_reason"]) == (["left", "right"], "max_attempts")


def test_after_a_cap_each_visit_that_a_person_allows_may_leave_the_loop():
    graph = looping("a", "publish", "person").add_edge("person", "a")
    answers = iter(["a", "a", "a", "publish"])
    add_cap(graph, "a", lambda state: next(answers), max_visits=2, otherwise="person")
    result = graph.compile().invoke({})
    assert result["ran"] == ["a", "a", "person", "a", "person", "a", "publish"]
    assert result["stop_reason"] is None


@pytest.mark.parametrize(
    ("last", "ran", "stop_reason"),
    [
        (END, [], None),
        ([], [], None),
        ("publish", ["publish"], None),
        (Send("publish", {}), ["publish"], None),
        ("b", ["person"], "max_visits"),
        (["publish", Send("b", {})], ["person"], "max_visits"),
    ],
)
def test_after_the_last_visit_a_route_may_only_leave_the_loop(run, last, ran, stop_reason):
    graph, answers = looping("a", "b", "publish", "person").add_edge("b", "a"), iter(["b", last])
    add_cap(graph, "a", lambda state: next(answers), max_visits=2, otherwise="person")
    result = run(graph)
    assert (result["ran"], result["stop_reason"]) == (["a", "b", "a", *ran], stop_reason)


@pytest.mark.parametrize("way", ["branch", "join", "declared command", "command"])
def test_a_cap_ends_a_loop_whichever_way_it_leads_back(way):
    graph = looping("a")
    graph.add_node(
        "b",
        lambda state: Command(goto="a") if "command" in way else None,
        destinations=("a",) if way == "declared command" else None,
    )
    if way == "branch":
        graph.add_conditional_edges("b", lambda state: "a")
    if way == "join":
        graph.add_edge(["b"], "a")
    add_cap(graph, "a", lambda state: "b", max_visits=2)
    assert graph.compile().invoke({})["ran"] == ["a"] * (3 if way == "command" else 2)


def test_a_route_fans_out_with_sends_and_a_path_map(run):
    graph = looping("plan", "log").add_node("item", lambda name: {"ran": [name]})
    answer = ["note", Send("item", "x"), Send("item", "y")]
    add_cap(graph.add_edge("item", "plan"), "plan", lambda s: answer, {"note": "log"}, max_visits=2)
    assert run(graph)["ran"] == ["plan", "log", "x", "y", "plan"]


def test_a_gate_can_read_a_private_key_by_its_annotation():
    class Private(TypedDict):
        score: int

    def gate(state: Private):
        return None if state["score"] == 3 else "low"

    graph = writing([1, 2, 3], key="score")
    add_gate(graph, "writer", gate)
    assert graph.compile().invoke({}) == {"feedback": ["low"] * 2, "stop_reason": None, "ran": []}


@pytest.mark.parametrize("schema", [State, NoReducers, Model, Record])
def test_a_new_input_on_a_thread_starts_afresh(schema):
    graph = writing(["a", "b", "a", "good", "good"], schema).add_node("editor", lambda state: None)
    add_gate(graph, "writer", is_good, then="editor", max_attempts=2)
    add_cap(graph, "editor", lambda state: END, max_visits=1)
    app = graph.compile(InMemorySaver())
    results = [app.invoke({"draft": ""}, THREAD) for _ in range(3)]
    assert [(each["feedback"], each["stop_reason"] or None) for each in results] == [
        (["not a", "not b"], "max_attempts"),
        (["not a"], None),
        ([], None),
    ]


@pytest.mark.parametrize("schema", [State, NoReducers])
def test_an_input_may_have_the_keys(schema):
    graph = writing(["a", "a", "good"], schema)
    add_gate(graph, "writer", is_good)
    app = graph.compile(InMemorySaver())
    first = app.invoke({"feedback": ["Be brief."], "stop_reason": None}, THREAD)
    assert first["feedback"] == ["Be brief.", "not a", "not a"]
    assert app.invoke(first, THREAD)["draft"] == "good"


def test_a_resume_keeps_the_counts_and_the_refused_work():
    def resumed(given):
        graph = writing(cycle("a"))
        add_gate(graph, "writer", lambda state: interrupt("Is it good?"))
        with SqliteSaver.from_conn_string("threads.db") as saver:
            return graph.compile(saver).invoke(given, THREAD)

    assert resumed({})["__interrupt__"][0].value == "Is it good?"
    assert resumed(Command(resume="Longer."))["stop_reason"] is None
    result = resumed(Command(resume="No."))
    assert (result["feedback"], result["stop_reason"]) == (["Longer.", "No."], "repeat")


def test_a_new_input_on_a_thread_has_all_its_visits():
    add_cap(graph := looping("a"), "a", lambda state: "a", max_visits=3)
    app = graph.compile(InMemorySaver())
    assert [len(app.invoke({}, THREAD)["ran"]) for _ in range(2)] == [3, 6]


def test_editing_a_paused_thread_uses_no_visit_and_keeps_the_feedback():
    graph = looping("a")
    add_cap(graph, "a", lambda state: "a", max_visits=3)
    app = graph.compile(InMemorySaver(), interrupt_before=["a"])
    app.invoke({"feedback": ["Be brief."]}, THREAD)
    for _ in range(3):
        app.update_state(THREAD, {"draft": "edited"})
        result = app.invoke(None, THREAD)
    assert (result["ran"], result["stop_reason"]) == (["a"] * 3, "max_visits")
    assert result["feedback"] == ["Be brief."]


def test_a_subgraph_has_its_own_counts_and_does_not_double_the_feedback(run):
    inner = writing(["a", "good", "b", "good"], Draft)
    add_gate(inner, "writer", is_good, max_attempts=2)
    outer = StateGraph(Draft).add_node("writer", inner.compile()).add_edge(START, "writer")
    add_cap(outer, "writer", lambda state: "writer", max_visits=2)
    result = run(outer)
    assert (result["feedback"], result["stop_reason"]) == (["not a", "not b"], "max_visits")


def test_subgraphs_side_by_side_judge_each_item_and_hide_no_stop():
    inner = StateGraph(Draft, output_schema=GatedState).add_node("writer", lambda state: None)
    add_gate(inner.add_edge(START, "writer"), "writer", is_good, max_attempts=1)
    outer = StateGraph(GatedState).add_node("item", inner.compile())
    items = [Send("item", {"draft": draft}) for draft in ("a", "b", "good")]
    result = outer.add_conditional_edges(START, lambda state: items).compile().invoke({})
    assert result == {"feedback": ["not a", "not b"], "stop_reason": "max_attempts"}


def test_a_cap_leaves_the_users_own_feedback_key_alone():
    class Own(TypedDict):
        feedback: str
        stop_reason: str | None

    graph = writing(["Shorter."], Own, "feedback")
    add_cap(graph, "writer", lambda state: END, max_visits=1)
    app = graph.compile(InMemorySaver())
    app.invoke({}, THREAD)
    app.invoke({}, THREAD, interrupt_before=["writer"])
    assert app.get_state(THREAD).values["feedback"] == "Shorter."


def test_the_drawing_has_the_real_edges():
    def route(state) -> Literal["writer", "publish"]: ...

    graph = noting(writing([]), "editor", "publish", "person")
    add_gate(graph, "writer", is_good, then="editor", otherwise="person")
    add_cap(graph, "editor", route, max_visits=5, otherwise="person")
    assert edges(graph) == {
        (START, "writer"),
        ("writer", "writer_gate"),
        *(("writer_gate", name) for name in ("writer", "editor", "person")),
        ("editor", "editor_cap"),
        *(("editor_cap", name) for name in ("writer", "publish", "editor_max_visits")),
        ("editor_max_visits", "person"),
        ("publish", END),
        ("person", END),
    }


def test_the_drawing_keeps_the_labels_of_a_path_map():
    add_cap(graph := looping("a"), "a", never, {"again": "a", "done": END}, max_visits=1)
    drawn = {edge.data: edge.target for edge in graph.compile().get_graph().edges if edge.data}
    assert drawn == {"again": "a", "done": END}


def test_the_way_out_is_drawn_even_if_the_route_declares_nothing():
    add_cap(graph := looping("a"), "a", lambda state: "a", max_visits=1)
    assert {("a_cap", "a_max_visits"), ("a_max_visits", END)} <= edges(graph)


class TextFeedback(TypedDict):
    feedback: str
    stop_reason: str


@pytest.mark.parametrize(
    ("graph", "arguments", "message"),
    [
        (writing([], MessagesState), {}, "MessagesState has no key 'feedback' or 'stop_reason'"),
        (writing([], TextFeedback), {}, "a gate keeps a list of reasons there"),
        (writing([]).compile(), {}, "Give the StateGraph, and compile it afterwards"),
        (writing([]), {"max_attempts": 0}, "max_attempts is 0"),
        (writing([]), {"then": None}, "then is None"),
        (writing([]).add_edge("writer", "a"), {"then": "a"}, "refused work past the gate"),
    ],
)
def test_a_gate_that_cannot_work_is_refused_when_it_is_added(graph, arguments, message):
    with pytest.raises(InputError, match=message):
        add_gate(graph, "writer", is_good, **arguments)


def test_a_cap_needs_the_key_for_its_stop_reason():
    with pytest.raises(InputError, match=r"has no key 'stop_reason'\. .*GatedState"):
        add_cap(writing([], MessagesState), "writer", never, max_visits=1)


def test_a_misspelt_node_is_refused_by_compile():
    add_gate(graph := writing([]), "writer", is_good, then="editer")
    with pytest.raises(ValueError, match="editer"):
        graph.compile()


@pytest.mark.parametrize("answer", [True, False, ["no"]])
def test_a_gate_must_return_a_string_or_none(answer):
    add_gate(graph := writing("a"), "writer", lambda state: answer)
    with pytest.raises(InputError, match="Return None to admit the work"):
        graph.compile().invoke({})


@pytest.mark.parametrize("first", ["gate", "cap"])
def test_a_node_has_one_gate_or_cap(first):
    graph = writing([])
    add = {
        "gate": lambda: add_gate(graph, "writer", never),
        "cap": lambda: add_cap(graph, "writer", lambda state: END, max_visits=1),
    }
    add[first]()
    for second in add.values():
        with pytest.raises(InputError, match="'writer' has a gate or a cap already"):
            second()


def test_a_graph_with_no_entry_point_is_still_an_error():
    add_gate(graph := noting(StateGraph(State), "a"), "a", never)
    with pytest.raises(InputError, match="no entry point"):
        graph.compile().invoke({})

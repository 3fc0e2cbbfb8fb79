"""A notebook shows a workflow as the user's own graph, with the path that was really taken."""

import html
import re
from itertools import combinations, pairwise, permutations

import pytest
from hypothesis import given, settings, strategies as st
from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Overwrite, Send

from handrail import Limits, Result, Workflow
from handrail.graph import add_cap
from handrail.graph.gated_keys import COUNTS
from handrail.state import GatedState
from handrail.views.layout import Layout
from tests.views.graphs import FIRST, State, chain, count, essay

pytestmark = pytest.mark.replays_itself


def text_of(shown):
    page = re.sub(r"<(style|svg).*?</\1>", "", shown._repr_html_(), flags=re.S)
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", page)).split())


def nodes_of(shown, having=""):
    found = re.findall(r'class="([^"]*)" data-node="(.*?)" data-times="(\d+)"', shown._repr_html_())
    return {name: int(times) for classes, name, times in found if having in classes}


def edges_of(shown):
    found = re.findall(r'data-from="(.*?)" data-to="(.*?)" data-times="(\d+)"', shown._repr_html_())
    return {(source, target): int(times) for source, target, times in found}


def test_a_workflow_and_a_run_that_has_not_begun_show_what_the_graph_declares():
    flow = Workflow(essay(), Limits(max_usd=2))
    for shown in (flow, flow.start(FIRST)):
        assert edges_of(shown) == {(START, "writer"): 0, ("review", END): 0}
        assert "2 nodes, max_usd 2 An edge that the graph does not declare" in text_of(shown)
    assert "max_children 3" in text_of(Workflow(essay(), Limits(max_children=3)))


def test_a_run_adds_the_edges_that_it_took_and_the_nodes_of_its_subgraphs():
    result = Workflow(essay()).run(FIRST)
    assert edges_of(result) == {
        (START, "writer"): 1,
        ("writer", "writer"): 1,
        ("writer", "review"): 1,
        ("review", END): 0,
        ("review/__start__", "review/read"): 1,
        ("review/read", "review/ask"): 1,
    }
    assert nodes_of(result).items() >= {"writer": 2, "review/read": 1, "review/ask": 0}.items()
    assert nodes_of(result, "next").keys() == {"review", "review/ask"}
    for said in ("review/ask/1 Publish it?", "assistant Draft 2", "steps 3 of 1,000"):
        assert said in text_of(result)


def test_a_step_marks_its_nodes_and_has_their_updates_its_calls_and_the_state():
    (run := Workflow(essay()).start(FIRST)).finish()
    step = run.steps[1]
    assert nodes_of(step, "marked") == {"writer": 2}
    assert nodes_of(run.steps[2], "marked") == {"review/read": 1}
    update, calls, state = re.split("Calls|State", text_of(step))
    assert "Update from writer messages assistant Draft 2 count 2" in update
    assert "user Write about owls assistant Draft 1 assistant Draft 2" in calls
    assert "user Write about owls" in state


def test_nothing_at_any_moment_is_in_the_words_of_a_team():
    run = (flow := Workflow(essay())).start(FIRST)
    texts = [text_of(flow), text_of(run)]
    for step in run:
        texts += map(text_of, (step, step.state, run))
    result = run.finish()
    loaded = Result.model_validate_json(result.model_dump_json())
    texts += map(text_of, (result, loaded, run.at(0), run.fork(1, values={"count": 5})))
    texts += map(str, (result, result.spend, loaded, run.state, run.state.spend))
    assert not re.findall(r"(?i)\b(?:task|role|lane|turn|team|max_children)s?\b", " ".join(texts))
    assert "waiting. 3 steps, " in str(loaded) and loaded.spend == result.spend
    assert "assistant Draft 2" in text_of(loaded)


def test_each_send_counts_and_a_join_waits_for_all_its_sources():
    graph = chain(plan=count).add_node("part", lambda word: {"notes": [word]})
    graph.add_conditional_edges("plan", lambda state: [Send("part", str(n)) for n in range(20)])
    graph.add_node("join", count).add_edge(["plan", "part"], "join")
    plan, parts, join = Workflow(graph).start(FIRST)
    assert "Next: part (20 times) Update" in text_of(plan)
    assert 'Update from part notes ["11"] and 8 more updates' in text_of(parts)
    assert (edges_of(join)["plan", "part"], nodes_of(join)["part"]) == (20, 20)


def test_a_node_that_leaves_its_subgraph_with_a_command_has_been_visited():
    inner = chain(leave=lambda state: Command(graph=Command.PARENT, goto="other")).compile()
    result = Workflow(chain(agent=inner).add_node("other", count)).run(FIRST)
    assert nodes_of(result)["agent/leave"] == edges_of(result)["agent", "other"] == 1
    assert nodes_of(result, "next") == {}


def test_a_node_that_raised_leads_to_its_error_handler():
    graph = StateGraph(State).add_node("divide", lambda state: 1 / 0, error_handler=count)
    [step] = Workflow(graph.add_edge(START, "divide")).start(FIRST)
    assert edges_of(step)["divide", "__error_handler__divide"] == 1
    assert "Update from divide raised ZeroDivisionError" in text_of(step)


def test_a_fork_shows_the_edges_that_its_own_values_chose():
    (run := Workflow(essay()).start(FIRST)).finish()
    taken = edges_of(run.fork(1, values={"count": 5}).finish())
    assert taken["writer", "review"] == 1 and ("writer", "writer") not in taken


def test_messages_are_readable_in_each_form_and_other_values_lose_nothing():
    call = {"name": "search", "args": {"for": "owls"}, "id": "1"}
    said = [
        {"role": "system", "content": "Be brief"},
        AIMessage("Looking", name="scout", tool_calls=[call], id="old"),
        ToolMessage("They hunt", tool_call_id="1"),
        RemoveMessage("old"),
    ]
    notes = Overwrite([{"role": "editor", "content": "Ann", "age": 40}])
    [step] = Workflow(chain(node=lambda state: {"messages": said, "notes": notes})).start(FIRST)
    assert (
        'system Be brief assistant scout Looking tool call search {"for": "owls"} '
        "tool result search They hunt remove the message old "
        'notes (overwritten) [{"role": "editor", "content": "Ann", "age": 40}]'
    ) in text_of(step)


def test_a_state_that_is_one_value_is_shown():
    graph = StateGraph(str).add_node("shout", lambda text: text.upper()).add_edge(START, "shout")
    assert "Output (state) OWL" in text_of(Workflow(graph).run("owl"))


def test_the_counts_of_gates_and_caps_are_hidden():
    class Gated(GatedState):
        count: int

    graph = StateGraph(Gated).add_node("add", count).add_edge(START, "add")
    add_cap(graph, "add", lambda state: "add", max_visits=2, otherwise=END)
    step = list(Workflow(graph).start({"count": 0}))[-1]
    for text in (text_of(step), text_of(step.state), repr(step.state)):
        assert "stop_reason" in text and COUNTS not in text


def test_a_large_state_gives_a_small_cell_that_has_its_start_and_its_end():
    messages = [("user", f"Line {number}. " + "word " * 400) for number in range(300)]
    notes = [{"page": number, "text": "x" * 5000} for number in range(300)]
    [step] = Workflow(chain(node=lambda s: {"messages": messages, "notes": notes})).start(FIRST)
    assert len(step._repr_html_()) < 60_000
    for said in ("Line 0.", "280 messages left out", "Line 299."):
        assert said in text_of(step)


def test_a_graph_too_large_to_draw_is_drawn_around_the_step():
    graph = chain(**{f"n{number}": count for number in range(130)})
    with Workflow(graph).start(FIRST) as run:
        step = run.until(lambda step: step.number == 120)
    assert nodes_of(step).keys() >= {"n118", "n119", "n129"} and "n5" not in nodes_of(step)
    assert "leaves out 31 nodes" in text_of(step)


def test_a_graph_with_too_many_edges_keeps_those_that_were_taken():
    graph, names = StateGraph(State).add_edge(START, "n19"), [f"n{n}" for n in range(20)]
    for name in names:
        graph.add_node(name, count).add_conditional_edges(name, lambda state: "n18", names)
    result = Workflow(graph, Limits(max_steps=3)).run(FIRST)
    assert edges_of(result)["n18", "n18"] == 2 and "leaves out 201 edges" in text_of(result)


@settings(max_examples=40, deadline=None)
@given(
    st.sets(st.sampled_from([*permutations("abcdefg", 2), *zip("abc", "abc", strict=True)])),
    st.booleans(),
)
def test_in_any_layout_no_nodes_overlap_and_each_arrow_joins_its_two(edges, is_horizontal):
    sizes = {name: (30 + 17 * place, 26 + 9 * (place % 3)) for place, name in enumerate("abcdefg")}
    layout = Layout(sizes, sorted(edges), END, is_horizontal=is_horizontal)

    def is_on(name, point, margin):
        corner = layout.corners[name]
        return all(-margin < point[i] - corner[i] < sizes[name][i] + margin for i in (0, 1))

    def points(path):
        return list(pairwise(map(float, re.findall(r"-?[\d.]+", path))))[::2]

    for one, other in combinations(sizes, 2):
        first, second = layout.corners[one], layout.corners[other]
        gaps = (
            max(second[i] - first[i] - sizes[one][i], first[i] - second[i] - sizes[other][i])
            for i in (0, 1)
        )
        assert max(gaps) > 0
    for (source, target), arrow in layout.arrows.items():
        path = points(arrow.path)
        assert is_on(source, path[0], 1) and is_on(target, points(arrow.tip)[0], 1)
        assert not any(is_on(name, point, -1) for name in sizes for point in path)
        assert all(-4 <= x <= layout.width + 4 and -4 <= y <= layout.height + 4 for x, y in path)

"""What is drawn is the real graph, and the path that was really taken."""

import threading
import time
from collections import Counter
from itertools import pairwise

from handrail import Ask, Failed, Limits, Result, Role, Split, Task, Team, Verdict
from handrail.views.diagram import LANE_TARGETS, Diagram, routes_in
from handrail.views.timeline import Timeline
from tests.kit import PATIENCE, goal, numbered, team, write


def test_the_drawing_has_the_graphs_nodes_and_each_gates_ways_out():
    graph = team(lambda turn: "work").graph()
    assert {node.name for node in Diagram(LANE_TARGETS).nodes()} == set(graph.nodes)
    for lane, drawn in LANE_TARGETS.items():
        gated = {end for branch in graph.branches[lane].values() for end in branch.ends}
        assert set(drawn) == gated | {end for start, end in graph.edges if start == lane}


def test_the_path_that_is_read_from_the_state_is_the_one_that_was_stepped(repo):
    returns = {"b": [Split([Task(id="part")]), Failed()], "part": [Ask("?")]}
    verdicts = [Verdict(False)]

    def work(turn):
        if turn.handoff.task_id == "a":
            turn.send("scribe", "note")
            return write(turn.workdir, {"a": str(turn.handoff.attempt)})
        return returns[turn.handoff.task_id].pop()

    roles = [
        Role(id="worker", agent=work),
        Role(id="scribe", agent=lambda turn: None),
        Role(
            id="critic",
            agent=lambda t: verdicts.pop() if verdicts else Verdict(True),
            lane="reviewer",
        ),
    ]
    crew = Team(roles, Limits(), repo({"a": ""}).workspace())
    run = crew.start(goal(Task(id="a", writes="a"), "b"))
    nodes = [node for step in run for node in step.nodes]
    assert set(nodes) == set(crew.graph().nodes) - {"coordinator", "human"}
    assert routes_in(run.state.view) == Counter(pairwise([*nodes, "human"]))


def test_the_timeline_has_no_more_lanes_than_the_run():
    together = threading.Barrier(3, timeout=PATIENCE)

    def work(turn):
        together.wait()
        time.sleep(0.002)  # the run's clock counts milliseconds, and must see them overlap

    (run := team(work, max_children=3).start(numbered(12))).finish()
    rows = Timeline(run.state.view).rows
    assert (len(rows), sum(map(len, rows.values()))) == (3, 12)


def test_everything_draws_at_every_moment():
    crew = team(lambda turn: {"a": [1]}, lambda turn: Verdict(True))
    run = crew.start(goal(check="true"))
    shown = [crew, run]
    pages = [each._repr_html_() for each in shown]
    while step := run.step(node=True):
        pages += [each._repr_html_() for each in (step, step.state, run)]
    result = run.finish()
    pages += [result._repr_html_(), run.fork(1)._repr_html_()]
    assert all('data-node="reviewer"' in page for page in pages[5:])
    assert 'data-node="finish" data-times="1"' in pages[-2]
    assert "1 accepted" in Result.model_validate_json(result.model_dump_json())._repr_html_()

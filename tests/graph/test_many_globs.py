"""Ten times the globs cost about ten times the work, which is counted in calls."""

import itertools
import sys

import pytest

from handrail import Task
from handrail.models.globs import forbidden
from handrail.spec.plan import plan_for
from tests.kit import Spy, goal, team

pytestmark = pytest.mark.replays_itself  # a replay would be counted too

SHAPES = ["src/m{}.py", "**/m{}.py", "**/*.{}x", "src/*/f{}.py", "**/d{}/**", "src/*_{}_*.py"]
NUMBERS = itertools.count(100_000)
MOST_GROWTH = 15


def calls(work, *arguments):
    count, tracer = 0, sys.gettrace()

    def on_call(*_):
        nonlocal count
        count += 1

    sys.settrace(on_call)
    try:
        work(*arguments)
    finally:
        sys.settrace(tracer)
    return count


def growth(work, shape, size):
    """With numbers of their own, so that neither finds its patterns compiled."""
    few, many = ([shape.format(next(NUMBERS)) for _ in range(n)] for n in (size, 10 * size))
    return calls(work, many) / calls(work, few)


def shared_out(globs, tasks):
    return goal(*(Task(id=f"t{n}", writes=globs[n::tasks]) for n in range(tasks)))


@pytest.mark.parametrize("tasks", [1, 2, None])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_plan(shape, tasks):
    def plan(globs):
        plan_for(team(print), shared_out(globs, tasks or len(globs)), [])

    assert growth(plan, shape, 100) <= MOST_GROWTH


@pytest.mark.parametrize("shape", SHAPES)
def test_judging_the_files_that_a_turn_changed(shape):
    def judge(globs):
        inside = [glob.replace("**", "a/b").replace("*", "c") for glob in globs]
        outside = [f"x{path}".replace("/", "/x") + "x" for path in inside]
        assert forbidden(inside + outside, globs, []) == outside

    assert growth(judge, shape, 50) <= MOST_GROWTH


@pytest.mark.slow
@pytest.mark.parametrize(("tasks", "size"), [(2, 300), (None, 40)])
@pytest.mark.parametrize("shape", ["src/m{}.py", "**/m{}.py", "CHANGELOG.md"])
def test_a_run(shape, tasks, size):
    def run(globs):
        crew = team(lambda turn: "work", max_children=4)
        assert crew.run(shared_out(globs, tasks or len(globs))).status == "done"

    assert growth(run, shape, size) <= MOST_GROWTH


def test_a_free_lane_finds_its_task_behind_many_that_wait_for_one_file():
    waiting = [Task(id=f"t{n}", writes=f"**/m{n}.py") for n in range(150)]
    agent = Spy(lambda turn: "work")
    team(agent, max_children=2, max_steps=2).run(goal(*waiting, Task(id="reader")))
    assert sorted(agent.task_ids) == ["reader", "t0"]

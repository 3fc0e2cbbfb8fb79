"""The longest remaining path goes first, and waiting for files is part of it."""

import pytest
from hypothesis import given, strategies as st

from handrail import Done, Split, Task
from handrail.models.globs import overlap
from handrail.nodes.intake import longest_paths
from tests.kit import Spy, goal, team

GLOBS = ["src", "src/a.py", "src/b.py", "src/*.py", "docs", "docs/a.md", "**/*.md"]


def order_of(*tasks, work=lambda turn: "work"):
    agent = Spy(work)
    assert team(agent).run(goal(*tasks)).status == "done"
    return agent.task_ids


def test_tasks_that_wait_for_the_same_files_count_as_a_chain():
    order = order_of(
        Task(id="alone", estimate=3, writes="docs"),
        Task(id="folder", estimate=2, writes="src"),
        Task(id="file", estimate=2, writes="src/a.py"),
    )
    assert order == ["folder", "alone", "file"]


def test_with_no_estimates_the_longest_chain_goes_first():
    assert order_of("alone", "head", Task(id="tail", after="head")) == ["head", "alone", "tail"]


def test_planned_tasks_go_by_their_paths_too():
    parts = [Task(id="alone", estimate=3), Task(id="head", estimate=1)]
    parts.append(Task(id="tail", estimate=5, after="head"))

    def work(turn):
        return Split(parts) if turn.id.endswith("/t/1") else Done("work")

    assert order_of("t", work=work) == ["t", "head", "tail", "alone", "t"]


@pytest.mark.slow
def test_thousands_of_globs_that_all_must_be_compared_are_not():
    tasks = [Task(id=f"t{n}", writes=[f"**/*.{n}x", "shared"][: 1 + n % 2]) for n in range(20_000)]
    assert max(longest_paths(tasks).values()) >= 10_000


@given(
    st.lists(
        st.tuples(
            st.integers(0, 9),
            st.sets(st.integers(0, 11), max_size=2),
            st.lists(st.sampled_from(GLOBS), max_size=2),
        ),
        max_size=12,
    )
)
def test_a_path_is_its_task_and_the_longest_that_waits_for_it(drawn):
    tasks = [
        Task(id=str(n), estimate=seconds, after=[str(m) for m in after if m < n], writes=writes)
        for n, (seconds, after, writes) in enumerate(drawn)
    ]
    plain = longest_paths([task.model_copy(update={"writes": []}) for task in tasks])
    paths, in_order = longest_paths(tasks), sorted(tasks, key=lambda task: -plain[task.id])
    for place, task in enumerate(in_order):
        waiting = [
            paths[later.id]
            for later in in_order[place + 1 :]
            if task.id in later.after or overlap(task.writes, later.writes)
        ]
        assert paths[task.id] == task.estimate + max(waiting, default=0)

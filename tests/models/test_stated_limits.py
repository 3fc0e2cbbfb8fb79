"""Past a stated limit, the refusal is clear and does not first do the work."""

import json

import pytest

from handrail import Ask, Goal, InputError, Limits, Role, Split, Task, Workspace
from handrail.models import base, values
from handrail.spec import Spec, load_spec
from tests.kit import goal, launch_spec, team, write

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(15))
MERGES = "a0: &a0 {k: v}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(15)
)
MANY = [str(number) for number in range(5_000)]


def with_tasks(*tasks, **keys):
    return lambda: json.dumps({"goal_id": "g", "roles": {"agent_id": "a"}, "tasks": tasks, **keys})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("big.yaml", lambda: "#" * 10_000_001, "a spec may have at most 10,000,000"),
        ("deep.json", lambda: "[" * 100_000, "nested more than 20 deep"),
        ("deep.toml", lambda: "a = " + "[" * 100_000, "nested more than 20 deep"),
        ("dotted.toml", lambda: "a." * 30 + "a = 1", "nested more than 20 deep"),
        ("dots.toml", lambda: "a." * 1_000_000 + "a = 1", "nested more than 20 deep"),
        ("deep.yaml", lambda: "a: " + "[" * 100_000, "nested more than 20 deep"),
        ("loop.yaml", lambda: "a: &a [*a]", "nested more than 20 deep"),
        ("bomb.yaml", lambda: BOMB, "with its aliases written out"),
        ("merges.yaml", lambda: MERGES, r"with its aliases written out.* \(at line 8"),
        ("copies.json", with_tasks({"each": MANY, "brief": "x" * 600_000}), "each: written out"),
        ("lists.json", with_tasks({"each": MANY, "writes": MANY}), "each: written out"),
        (
            "values.json",
            with_tasks({"each": ["x" * 100_000], "id": "a", "brief": "{item}" * 100_000}),
            "each: written out",
        ),
        (
            "waits.json",
            with_tasks({"each": MANY}, {"each": MANY, "id": "b{item}", "after": "{{item}}"}),
            r"tasks\[1\]\.after: written out",
        ),
        (
            "roles.json",
            with_tasks(objective="x" * 600_000, roles=[{"agent_id": name} for name in MANY]),
            "one task for each role would have over 50,000,000",
        ),
        ("id.json", with_tasks({"each": ["x" * 1_001]}), r"tasks\[0\]\.id: it has 1,001 bytes"),
        ("guard.json", with_tasks(workspace={"guard": "x" * 100_001}), r"workspace\.guard: it has"),
        (
            "many.json",
            lambda: '{"goal_id": "g", "roles": [], "tasks": [' + "{}," * 100_000 + "{}]}",
            "tasks: there are 100,001, and a run takes at most 100,000",
        ),
    ],
)
def test_a_spec(name, text, message):
    write(".", {name: text()})
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        load_spec(name)


def test_tasks():
    with pytest.raises(ValueError, match="at most 100,000"):
        Goal(id="g", tasks=[{}] * 100_001)
    with pytest.raises(ValueError, match="less than or equal to 100000"):
        Limits(max_tasks=100_001)
    result = team(lambda turn: Split([Task(id="same")] * 5_000), max_attempts=1).run(goal())
    assert result.tasks["t"].feedback == ["max_tasks: a run may have 101, not 5,000"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Task(id="é" * 501), "Task.id: it has 1,002 bytes, and may have at most 1,000$"),
        (lambda: Task(id="a", brief="x" * 8_000_001), "brief: .* at most 8,000,000"),
        (lambda: Task(id="a", check="x" * 100_001), "check: .* at most 100,000"),
        (lambda: Task(id="a", writes=["a", "x" * 4_097]), "writes: .* at most 4,096"),
        (lambda: Goal(id="g", tasks=[{"id": "x" * 1_001}]), r"Goal.tasks\[0\].id: it has"),
        (lambda: goal(*[Task(id="a", brief="x" * 10**6)] * 3_000), "together .* 50,000,000"),
        (lambda: Role(id="a", agent=print, instructions="x" * 8_000_001), "instructions: it has"),
        (lambda: Workspace(setup="x" * 100_001), "setup: it has"),
    ],
)
def test_texts_given_in_python(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_the_longest_check_can_be_run():
    check = "true #".ljust(base.MAX_COMMAND_BYTES, "x")
    assert team(lambda turn: "work").run(goal(Task(id="t", check=check))).status == "done"


def test_the_parts_of_a_split():
    split = json.dumps({"kind": "split", "tasks": [{"id": "x" * 1_001}]})
    result = team(["echo", split], max_attempts=1).run(goal())
    assert result.tasks["t"].feedback == [
        "tasks[0].id: it has 1,001 bytes, and may have at most 1,000"
    ]


def test_a_run_that_was_stored_before_a_limit_came_still_resumes_and_replays(monkeypatch):
    roles = [{"agent_id": "a", "command": "true", "instructions": "x" * 8_000_001}]
    keys = {"check": "true", "tasks": [{"id": "t" * 1_001}]}
    with monkeypatch.context() as earlier:
        earlier.setattr(base, "_MAX_BYTES_BY_KEY", {})
        old = load_spec(launch_spec(*roles, limits={"max_tasks": 1, "max_steps": 1}, **keys))
        old.team.start(old.goal, "db", "r").step()
    spec = Spec.from_stored(old.stored)
    result = spec.team.resume("r", "db", limits=Limits(max_steps=5))
    assert result.status == "done" and spec.team.replay("r", "db") == result


def doubled(turn):
    value = []
    for _ in range(90):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda turn: "x" * 16_000_001, "the limit is 16,000,000"),
        (doubled, "more than 1,000 parts"),
        (lambda turn: turn.send("worker", "x" * 1_000_001), "at most 1,000,000 bytes"),
        (lambda turn: Ask("?" * 1_000_001), "at most 1000000 characters"),
    ],
)
def test_what_an_agent_returns(work, message, monkeypatch):
    monkeypatch.setattr(values, "MAX_VALUES", 1_000)
    assert message in team(work, max_attempts=1).run(goal()).tasks["t"].feedback[0]

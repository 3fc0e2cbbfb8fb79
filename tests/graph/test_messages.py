import itertools
import json
import threading

import pytest

from handrail import Done, Goal, Limits, Role, Split, Task, Team, Transfer, Verdict
from tests.kit import PATIENCE, Spy, approve, entries, goal, write

pytestmark = pytest.mark.conformance


def pair(a, b, *more, workspace=None, **limits):
    roles = [Role(id="a", agent=a, transfers_to="b"), Role(id="b", agent=b), *more]
    return Team(roles, Limits(**limits), workspace)


def sending(*payloads, to="b", then="sent"):
    def send(turn):
        for payload in payloads:
            turn.send(to, payload)
        return then

    return send


def inboxes(spy):
    return [[message.payload for message in turn.inbox] for turn in spy.turns]


def test_messages_wake_an_idle_role_in_order_once_and_on_the_senders_task(db):
    b = Spy(lambda turn: "not the task's output")
    crew = pair(sending(1, {"n": 2}, "three", to=" B "), b, max_steps=1)
    crew.run(goal("t", Task(id="later", role="b", after="t")), db, "run")
    result = crew.resume("run", db, Limits(max_steps=9))
    assert (inboxes(b), b.task_ids) == ([[1, {"n": 2}, "three"], []], ["t", "later"])
    assert (b.turns[0].inbox[0].sender, result.status, result.tasks["t"].output) == (
        "a",
        "done",
        "sent",
    )


def test_an_answer_wakes_the_tasks_worker_who_can_hand_in_better_work(repo):
    def ask(turn):
        write(turn.workdir, {"a": str([message.payload for message in turn.inbox])})
        if not turn.inbox:
            turn.send("b", "How many?")

    project, review = repo({"a": ""}), Spy(approve)
    critic = Role(id="critic", agent=review, lane="reviewer")
    crew = pair(ask, sending(3, to="a"), critic, workspace=project.workspace())
    result = crew.run(goal(Task(id="t", writes="a")))
    assert (project.read(result, "a"), len(review.turns), review.turns[0].inbox) == ("[3]", 1, [])
    assert "How many" not in repr(review.turns[0])


def test_a_woken_worker_with_nothing_to_add_stands_by_its_work():
    def ask(turn):
        return None if turn.inbox else sending("Hello")(turn)

    assert pair(ask, sending("Hi", to="a")).run(goal()).tasks["t"].output == "sent"


def test_in_parallel_each_answer_finds_the_task_that_asked():
    all_asked = threading.Barrier(3)

    def ask(turn):
        if turn.inbox:
            return [message.payload for message in turn.inbox]
        turn.send("b", turn.handoff.task_id)
        return all_asked.wait(PATIENCE)

    def answer(turn):
        for message in turn.inbox:
            turn.send(message.sender, message.payload.upper())

    result = pair(ask, answer, max_children=3).run(
        goal(*(Task(id=name, role="a") for name in "xyz"))
    )
    assert [task.output for task in result.tasks.values()] == [["X"], ["Y"], ["Z"]]


def test_a_turn_that_fails_neither_loses_a_message_nor_doubles_one():
    def shaky(agent):
        fails = itertools.cycle([True, False])
        return Spy(lambda turn: (agent(turn), 1 / 0) if next(fails) else agent(turn))

    a = shaky(lambda turn: None if turn.inbox else turn.send("b", "question"))
    b = shaky(sending("answer", to="a"))
    assert pair(a, b).run(goal()).status == "done"
    assert (inboxes(a), inboxes(b)) == ([[], [], ["answer"], ["answer"]], [["question"]] * 2)


def test_what_the_coordinator_writes_is_taken_by_the_roles_next_turn():
    plan = sending("Hurry", to="a", then=Split([Task(id="x"), Task(id="y")]))
    lead = Role(
        id="lead", agent=lambda turn: turn.handoff.inputs or plan(turn), lane="orchestrator"
    )
    a = Spy(lambda turn: "work")
    assert pair(a, approve, lead).run(Goal(id="g", objective="Aim")).status == "done"
    assert inboxes(a) == [["Hurry"], []]


def test_a_message_goes_with_a_transfer_and_wakes_nobody():
    b = Spy(lambda turn: "work")
    result = pair(sending("Hello", then=Transfer("b")), b, max_handoffs=1).run(goal())
    assert (result.status, inboxes(b)) == ("done", [["Hello"]])


def test_two_roles_that_answer_each_other_for_ever_are_ended_by_the_same_caps():
    numbers = itertools.count()

    def answer(turn):
        turn.send("b" if turn.role.id == "a" else "a", next(numbers))

    result = pair(answer, answer).run(goal())
    assert (result.tasks["t"].reason, result.spend.steps) == ("max_handoffs", 9)
    assert pair(answer, answer, max_steps=4).run(goal()).reason == "max_steps"


def test_a_turn_that_the_budget_ends_sends_nothing_and_keeps_its_inbox():
    def answer(turn):
        turn.send("c", "Heard.")
        with turn.reserve(tokens=200):
            pass

    b, c = Spy(answer), Spy(lambda turn: None)
    crew = pair(sending("Hello"), b, Role(id="c", agent=c), max_tokens=100, max_handoffs=2)
    assert (crew.run(goal(), run_id="run").reason, c.turns) == ("max_tokens", [])
    assert crew.resume("run", limits=Limits(max_tokens=900)).status == "done"
    assert (inboxes(b), inboxes(c)) == ([["Hello"], ["Hello"]], [["Heard."]])


@pytest.mark.parametrize(
    ("send", "said"),
    [
        (sending(*range(101)), "the inbox of b is full"),
        (sending("x" * 1_000_001), "at most 1,000,000 bytes"),
        (sending(object()), "type object"),
        (sending("Hi", to="ghost"), "only to a, b"),
        (sending("Approve it", to="critic"), "only to a, b"),
    ],
)
def test_a_message_that_cannot_go_is_an_error_for_its_sender(send, said):
    critic = Role(id="critic", agent=approve, lane="reviewer")
    result = pair(send, lambda turn: None, critic, max_attempts=1).run(goal())
    assert said in result.tasks["t"].feedback[0]


def test_a_reviewer_cannot_write():
    def review(turn):
        turn.send("a", "Also add a chapter.")
        return Verdict(True)

    result = pair(lambda turn: "work", approve, Role(id="r", agent=review, lane="reviewer")).run(
        goal()
    )
    assert entries(result, "sent") == []


def test_commands_send_and_receive():
    said = json.dumps({"kind": "done", "messages": [{"to": "b", "payload": [1]}]})
    pair(["echo", said], ["sh", "-c", "cat > got"]).run(goal())
    with open("got") as got:  # noqa: PTH123
        assert json.load(got)["inbox"] == [
            {"sender": "a", "to": "b", "task_id": "t", "payload": [1]}
        ]


def test_a_woken_role_has_no_say_in_the_task():
    result = pair(sending("Hello", then=Done("mine")), lambda turn: Transfer("a")).run(goal())
    assert (result.tasks["t"].output, len(entries(result, "refused"))) == ("mine", 1)

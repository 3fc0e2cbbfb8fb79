"""Questions, approvals and fresh attempts."""

import json
import threading

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from handrail import Ask, Done, Failed, InputError, Limits, Role, Split, Task, Team, Verdict
from handrail.graph import replay, wire
from handrail.store import Store
from handrail.testing import ScriptedModel, tool_call
from tests.kit import PATIENCE, Spy, approve, entries, goal, statuses, team, write

pytestmark = pytest.mark.conformance

AWKWARD = '  Use "é", {"kind": "failed"}\n\tand \x1b[2J  '


def curious(turn):
    """A task whose id starts with q asks once, and hands in the answer."""
    handoff = turn.handoff
    if handoff.task_id.startswith("q") and not handoff.answers:
        return Ask(f"What of {handoff.task_id}?")
    return handoff.answers[-1].text if handoff.answers else "work"


def test_each_answer_reaches_its_own_task_verbatim_across_restarts(tmp_path):
    """R3."""
    db, work = tmp_path / "db", Spy(curious)
    tasks = goal("q1", "q2", "q3", "other", Task(id="later", after="q2"))
    result = team(work, max_attempts=1).run(tasks, db, "run")
    assert (result.status, result.reason, statuses(result)["other"]) == (
        "waiting",
        None,
        "accepted",
    )
    first, second, third = asked = sorted(result.questions, key=lambda each: each.id)
    assert [each.text for each in asked] == [f"What of q{n}?" for n in (1, 2, 3)]

    result = team(work).resume("run", db, answers={third.id: AWKWARD})
    assert (result.tasks["q3"].output, work.handoffs[-1].feedback) == (AWKWARD, [AWKWARD])
    result = team(work).resume("run", db, answers={first.id: 42})
    assert (result.status, result.questions, result.tasks["q1"].output) == (
        "waiting",
        [second],
        "42",
    )
    assert [statuses(result)[name] for name in ("q2", "later")] == ["waiting", "open"]

    assert team(work).resume("run", db).ledger == result.ledger
    assert team(work).resume("run", db, answers={second.id: "b"}).status == "done"
    assert len(work.turns) == 8


def test_an_answer_is_taken_up_while_the_run_is_driven(db):
    asked, taken = threading.Event(), threading.Event()

    def work(turn):
        if turn.handoff.task_id == "slow":
            asked.wait(PATIENCE)
            [question] = crew.questions("run", db)
            crew.answer("run", {question.id: "Now"}, db)
            assert crew.questions("run", db) == []
            return taken.wait(PATIENCE)
        turn.handoff.answers and taken.set()
        return curious(turn)

    def watch(view):  # the orchestrator has decided, so the question is in a checkpoint
        view.state["questions"] and asked.set()

    crew = team(work, max_children=2)
    result = crew.start(goal("q", "slow"), db, "run").finish(watch)
    assert (result.status, result.tasks["q"].output) == ("done", "Now")


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ({"q1/1": "a", "q2/7": "b"}, "unknown open question 'q2/7'; did you mean 'q2/1'"),
        ({"q1/1": "a", "q2/1": " "}, "is blank"),
        ({"q1/1": "x" * 1_000_001}, "more than 1,000,000 bytes"),
        (["yes"], "must be a dict"),
    ],
)
def test_a_bad_answer_is_refused_and_takes_none_with_it(answers, message):
    crew = team(curious)
    waiting = crew.run(goal("q1", "q2"), run_id="run")
    with pytest.raises(InputError, match=message):
        crew.resume("run", answers=answers)
    assert crew.questions("run") == waiting.questions


def test_a_first_answer_stands():
    crew = team(curious)
    crew.run(goal("q"), run_id="run")
    crew.answer("run", {"q/1": "first"})
    with pytest.raises(InputError, match="has an answer already"):
        crew.resume("run", answers={"q/1": "second"})
    assert crew.resume("run").tasks["q"].output == "first"


def test_a_bare_graph_interrupts_only_when_nothing_else_can_run():
    crew, config, saver = team(curious), {"configurable": {"thread_id": "1"}}, InMemorySaver()
    graph = crew.graph().compile(saver)
    paused = graph.invoke({"goal": goal("q", "other")}, config)
    assert statuses(paused["result"]) == {"q": "waiting", "other": "accepted"}
    [question] = paused["__interrupt__"][0].value["questions"]
    refused = graph.invoke(Command(resume={"ghost": "a"}), config)
    assert "unknown open question" in refused["__interrupt__"][0].value["error"]
    result = graph.invoke(Command(resume={question["id"]: "b"}), config)["result"]
    assert (result.status, result.tasks["q"].output) == ("done", "b")
    assert replay(lambda executor: wire(crew.roster, executor), saver, "1") == result


def test_a_task_keeps_its_edits_while_it_waits_and_its_files_only_if_it_has_some(repo):
    def work(turn):
        name = turn.handoff.task_id
        if name != "q-early" or turn.handoff.answers:
            with (turn.workdir / turn.handoff.writes[0]).open("a") as file:
                file.write(f"{name} ")
        return curious(turn)

    project = repo({"a": "", "b": ""})
    owners = {"q-early": "a", "free": "a", "q-late": "b", "held": "b"}
    crew = team(work, workspace=project.workspace())
    result = crew.run(goal(*(Task(id=name, writes=path) for name, path in owners.items())))
    assert (result.status, project.landed(result)) == ("waiting", ["free"])
    result = crew.resume(result.run_id, answers={each.id: "Go" for each in result.questions})
    assert [project.read(result, path) for path in "ab"] == ["free q-early", "q-late q-late held"]


def test_work_lands_only_once_a_person_approves_that_very_work(repo):
    project = repo({"a": ""})
    work = Spy(lambda turn: write(turn.workdir, {"a": f"draft {len(turn.handoff.answers)}"}))
    crew = team(work, review := Spy(approve), workspace=project.workspace(), max_attempts=1)
    result = crew.run(goal(Task(id="t", writes="a", approval=True)), run_id="run")
    [first] = result.questions
    assert (first.is_approval, "+draft 0" in first.work, len(review.turns)) == (True, True, 1)

    result = crew.resume("run", answers={first.id: "Yes, but rename it"})
    assert (project.landed(result), work.handoffs[1].feedback) == ([], ["Yes, but rename it"])
    with pytest.raises(InputError, match="has an answer already"):
        crew.resume("run", answers={first.id: "yes"})
    result = crew.resume("run", answers={result.questions[0].id: " Yes. "})
    assert (result.status, project.read(result, "a"), len(work.turns)) == ("done", "draft 1", 2)


def test_a_split_is_no_way_round_an_approval():
    def work(turn):
        return (
            "work"
            if turn.handoff.task_id == "part" or turn.handoff.inputs
            else Split([Task(id="part")])
        )

    crew = team(work)
    result = crew.run(goal(Task(id="t", approval=True)), run_id="run")
    for task_id in ("part", "t"):
        [question] = result.questions
        assert (question.task_id, question.work) == (task_id, "work")
        result = crew.resume("run", answers={question.id: True})
    assert result.status == "done"


def test_an_undo_withdraws_the_question_of_a_task_that_was_built_on_it(repo):
    def work(turn):
        name, is_first = turn.handoff.task_id, turn.handoff.attempt == 1
        write(turn.workdir, {name: "bad" if name == "breaks" and is_first else "good"})

    tasks = goal(
        Task(id="base", writes="base", check="! grep -s bad breaks"),
        Task(id="breaks", writes="breaks", after="base"),
        Task(id="top", writes="top", after="breaks", approval=True),
    )
    result = team(work, workspace=repo({"start": ""}).workspace()).run(tasks)
    assert [each.id for each in result.questions] == ["top/2"]
    assert "top/1 no longer needs" in entries(result, "reopened", "top")[0].reason


def test_failed_tasks_get_fresh_attempts_with_a_note_and_accepted_ones_do_not_run_again(db):
    def work(turn):
        told = [answer.text for answer in turn.handoff.answers]
        return told or ("work" if turn.handoff.task_id in ("good", "later") else Failed("Stuck"))

    crew = team(spy := Spy(work), max_attempts=1)
    crew.run(goal("good", "bad", "worse", Task(id="later", after="bad")), db, "run")
    result = crew.resume("run", db, retry={"bad": AWKWARD})
    assert (result.tasks["bad"].output, spy.handoffs[3].feedback) == ([AWKWARD], ["Stuck", AWKWARD])
    assert [name for name, status in statuses(result).items() if status != "accepted"] == ["worse"]
    assert crew.resume("run", db, retry=True, note="Again").status == "done"
    assert spy.task_ids == ["bad", "good", "worse", "bad", "later", "worse"]


def test_fresh_attempts_start_with_a_clean_slate_and_room_for_their_turns():
    review = Spy(lambda turn: Verdict(len(review.turns) > 5))
    crew = team(lambda turn: "the same", review, max_handoffs=1, max_attempts=2)
    result = crew.run(goal(), run_id="run")
    for _ in range(5):
        assert result.tasks["t"].reason == "repeat"
        result = crew.resume("run", retry="t")
    assert result.status == "done"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"retry": "goood"}, "did you mean 'good'"),
        ({"retry": ["good"]}, "is accepted, and only a failed one"),
        ({"retry": True}, "no task has failed"),
        ({"note": "Hurry"}, "goes with tasks to retry"),
    ],
)
def test_a_retry_that_cannot_work_says_why(settings, message):
    crew = team(curious)
    crew.run(goal("good"), run_id="run")
    with pytest.raises(InputError, match=message):
        crew.resume("run", **settings)


def test_a_chat_model_asks_with_a_tool_if_its_role_may():
    model = ScriptedModel([tool_call("ask_person", question="Which zone?"), "UTC it is."])
    crew = Team([Role(id="worker", agent=model, asks=True)])
    [question] = crew.run(goal(), run_id="run").questions
    assert crew.resume("run", answers={question.id: "UTC"}).status == "done"
    assert "Question: Which zone?\nAnswer: UTC" in model.calls[1].text

    Team([Role(id="worker", agent=(model := ScriptedModel("Done.")))]).run(goal())
    assert model.calls[0].tools == []


def test_a_command_and_a_coordinator_can_ask_and_a_reviewer_cannot():
    result = team(["echo", json.dumps({"kind": "ask", "question": "Why?"})]).run(goal())
    assert result.questions[0].text == "Why?"

    def lead(turn):
        if not turn.handoff.answers:
            return Ask("Which tasks?")
        return Done("all") if turn.frontier else Split([Task(id=turn.handoff.answers[0].text)])

    crew = Team([Role(id="lead", agent=lead, lane="orchestrator"), Role(id="w", agent=curious)])
    result = crew.run(goal(objective="Aim").model_copy(update={"tasks": []}), run_id="run")
    assert statuses(crew.resume("run", answers={result.questions[0].id: "x"})) == {"x": "accepted"}

    result = team(curious, lambda turn: Ask("Is it good?")).run(goal())
    assert (result.questions, result.tasks["t"].status) == ([], "failed")


def test_a_coordinator_cannot_copy_a_blocked_task_to_go_round_its_approval():
    failures, plans = [Failed()], [Split([Task(id="build"), Task(id="deploy")])]
    roles = [
        Role(id="worker", agent=lambda turn: failures.pop() if failures else "work"),
        Role(id="boss", agent=lambda turn: plans.pop(), lane="orchestrator"),
    ]
    tasks = goal("build", Task(id="deploy", after="build", approval=True))
    result = Team(roles, Limits(max_attempts=1)).run(tasks)
    assert statuses(result) == {"build": "accepted", "deploy": "waiting"}


def test_an_answer_frees_the_files_that_an_undone_task_needs(repo):
    def work(turn):
        name = turn.handoff.task_id
        if name == "bad":
            (turn.workdir / "bad").unlink(missing_ok=True)
        path = {"bad": "good" if turn.handoff.feedback else "bad", "base": "base"}.get(name, "x")
        write(turn.workdir, {path: name})

    tasks = goal(
        Task(id="base", writes="base", check="test ! -e bad", priority=9),
        Task(id="bad", writes=["bad", "good"], priority=5),
        Task(id="first", writes="x"),
        Task(id="second", writes="x", after="first", approval=True),
    )
    crew = team(work, workspace=repo({"a": ""}).workspace())
    [question] = crew.run(tasks, run_id="run").questions
    assert crew.resume("run", answers={question.id: "yes"}).status == "done"


def test_a_bare_graph_survives_an_answer_that_differs_from_the_stored_one():
    config = {"configurable": {"thread_id": "1"}}
    graph = team(curious).graph("db").compile(InMemorySaver())
    run_id = graph.invoke({"goal": goal("q")}, config)["result"].run_id
    Store("db").journal(run_id).answer({"q/1": "first"})
    refused = graph.invoke(Command(resume={"q/1": "second"}), config)
    assert "has an answer already" in refused["__interrupt__"][0].value["error"]
    assert graph.invoke(Command(resume={"q/1": "first"}), config)["result"].status == "done"

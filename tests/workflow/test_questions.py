"""A graph's `interrupt` is a question, and the answer is what it returns."""

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict

from handrail import Ask, InputError, Workflow
from tests.kit import goal, team
from tests.workflow.kit import chain, inner, note, side_by_side


def ask(value, **options):
    return lambda state: {"log": [interrupt(value, **options)]}


@pytest.mark.conformance
@pytest.mark.parametrize("answer", [True, "true", "", {"type": "edit", "to": [1, None]}, None])
def test_the_run_waits_and_the_answer_keeps_its_type(answer, db):
    ran = []
    flow = Workflow(chain(a=note("a", ran), outer=inner(b=note("b", ran), ask=ask({"send": 1}))))
    waiting = flow.run({"count": 0}, db)
    [question] = flow.questions(waiting.run_id, db)
    assert (waiting.status, question.id, question.value) == ("waiting", "outer/ask/1", {"send": 1})
    assert flow.resume(waiting.run_id, db).questions == [question]
    done = flow.resume(waiting.run_id, db, answers={question.id: answer})
    assert (done.status, done.output["log"], ran) == ("done", ["a", "b", answer], ["a", "b"])
    assert flow.rerun(done.run_id, db) == done


def test_a_node_may_ask_several_times():
    flow = Workflow(chain(ask=lambda state: {"log": [interrupt("one"), interrupt("two")]}))
    result = flow.run({})
    while result.questions:
        [question] = result.questions
        result = flow.resume(result.run_id, answers={question.id: question.text.upper()})
    assert result.output["log"] == ["ONE", "TWO"]


def test_parallel_questions_are_answered_one_by_one_and_only_the_answered_node_runs():
    ran = []

    def asking(name):
        return lambda state: ran.append(name) or ask(name)(state)

    flow = Workflow(side_by_side(x=asking("x"), y=asking("y"), z=note("z", ran)))
    waiting = flow.run({})
    ids = {question.text: question.id for question in waiting.questions}
    still = flow.resume(waiting.run_id, answers={ids["y"]: 2})
    assert ([each.text for each in still.questions], sorted(ran)) == (["x"], [*"xyyz"])
    flow.answer(waiting.run_id, {ids["x"]: 1})
    assert flow.resume(waiting.run_id).output["log"] == [1, 2, "z"]
    with pytest.raises(InputError, match="has an answer already"):
        flow.answer(waiting.run_id, {ids["x"]: 3})


def test_a_subgraph_whose_input_changes_each_time_still_gets_its_answer():
    subgraph, counts = inner(ask=ask("Sure?")), iter(range(9))
    flow = Workflow(chain(outer=lambda state: subgraph.invoke({"count": next(counts)})))
    waiting = flow.run({})
    assert flow.resume(waiting.run_id, answers={"outer/ask/1": "yes"}).output["log"] == ["yes"]


def test_an_answer_that_does_not_fit_the_schema_is_asked_for_again():
    class Choice(BaseModel):
        number: int

    flow = Workflow(chain(ask=ask("Which?", response_schema=Choice)))
    run_id = flow.run({}).run_id
    [again] = flow.resume(run_id, answers={"ask/1": {"number": "owl"}}).questions
    assert (again.value, "The last answer does not fit" in again.text) == ("Which?", True)
    done = flow.resume(run_id, answers={again.id: {"number": 3}})
    assert done.output["log"] == [Choice(number=3)]


@pytest.mark.parametrize(
    ("pause", "text"),
    [({"interrupt_before": ["b"]}, "before 'b'"), ({"interrupt_after": ["a"]}, "after 'a'")],
)
def test_a_breakpoint_is_a_question_that_no_resume_skips(pause, text):
    flow = Workflow(chain(a=note("a"), b=note("b")).compile(**pause))
    with flow.start({}) as run:
        run.step()
    waiting = flow.resume(run.run_id)
    [question] = waiting.questions
    assert (waiting.output["log"], text in question.text) == (["a"], True)
    done = flow.resume(run.run_id, answers={question.id: "go"})
    assert done.output["log"] == ["a", "b"] and flow.replay(run.run_id) == done


def test_a_node_may_answer_a_graph_on_a_thread_of_its_own():
    app = chain(is_inner=True, ask=ask("Sure?")).compile(InMemorySaver())

    def approver(state):
        config = {"configurable": {"thread_id": "own"}}
        assert app.invoke(state, config)["__interrupt__"]
        return app.invoke(Command(resume="yes"), config)

    assert Workflow(chain(approver=approver)).run({"count": 0}).output["log"] == ["yes"]


def test_a_team_that_is_a_node_gets_the_answers_to_its_questions():
    class Outer(TypedDict, total=False):
        goal: dict
        result: object

    crew = team(
        lambda turn: turn.handoff.answers[0].text if turn.handoff.answers else Ask("Which?")
    )
    flow = Workflow(chain(schema=Outer, team=crew.graph().compile()))
    waiting = flow.run({"goal": goal().to_json()})
    assert waiting.questions[0].value["questions"][0]["text"] == "Which?"
    done = flow.resume(waiting.run_id, answers={"team/1": {"t/1": "Owls"}})
    assert done.output["result"].tasks["t"].output == "Owls"
    assert flow.rerun(done.run_id).status == "done"


@pytest.mark.parametrize("is_mended", [False, True])
def test_an_answer_that_makes_its_node_fail_can_be_replaced_or_kept(is_mended):
    def flow(read):
        return Workflow(
            chain(ask=lambda state: {"log": [read(interrupt("How many?"))]}, b=ask("?"))
        )

    run_id = flow(int).run({}, "runs.db").run_id
    stopped = flow(int).resume(run_id, "runs.db", answers={"ask/1": "three"})
    [again] = stopped.questions
    assert (stopped.reason, "Give another" in again.text) == ("node_failed", True)
    read, answers = (len, {}) if is_mended else (int, {again.id: "5"})
    result = flow(read).resume(run_id, "runs.db", answers=answers)
    assert (result.output["log"], [each.text for each in result.questions]) == ([5], ["?"])

"""Where a person comes in: questions, approvals and fresh attempts."""

from langgraph.types import interrupt

from handrail.errors import InputError
from handrail.models import Answer, Ask, Json, Kind, Question, Reason, Stage, TaskStatus, Update
from handrail.models.handoff import approves, checked_answers
from handrail.nodes.collect import Executor, Node
from handrail.nodes.queue import reset_attempts
from handrail.state import Draft, StateView, TeamState

_MAY_IT_LAND = 'Task {task_id!r} needs your approval. Answer "yes", or say what must change.'
_HOW_TO_GO_ON = "The task failed ({reason}). How should it go on?"


def park() -> Node:
    """One task waits for its answer, and the others go on."""

    def put_question(state: TeamState) -> Update:
        draft = Draft(state)
        receipt = draft.receipt()
        task_id, asked = receipt.task_id, receipt.returned
        assert isinstance(asked, Ask), "the gate before park admitted something else"
        draft.merge("leases", {receipt.lease_id: None})
        # Until it has edits to protect, its files need not wait for the person too.
        draft.patch(task_id, failure=None, owns=not draft.head or bool(draft.edits(task_id)))
        question = Question(id=receipt.lease_id, task_id=task_id, text=asked.question)
        _ask(draft, question, receipt.role)
        return draft.update()

    return put_question


def human(executor: Executor) -> Node:
    """Nothing else can run, so the graph interrupts. Resume it with `{question id: answer}`."""

    def wait_for_answers(state: TeamState) -> Update:
        view = StateView(state)
        shown: Json = {"questions": [question.model_dump() for question in view.questions()]}
        while True:
            try:
                executor.answer(view, checked_answers(interrupt(shown), state["questions"]))
            except InputError as error:  # LangGraph keeps a resume value, so a raise would stick
                shown = {**shown, "error": str(error)}
            else:
                return {}

    return wait_for_answers


def ask_for_approval(draft: Draft, task_id: str) -> None:
    draft.patch(task_id, stage=Stage.LAND)
    question_id = f"{task_id}/{draft.progress(task_id).leases}"
    text = _MAY_IT_LAND.format(task_id=task_id)
    _ask(draft, Question(id=question_id, task_id=task_id, text=text, is_approval=True))


def withdraw_question(draft: Draft, task_id: str) -> None:
    for question in draft.questions() if draft.status(task_id) == TaskStatus.WAITING else ():
        if question.task_id == task_id:
            _close(draft, question)
            draft.log(
                Kind.REOPENED,
                Reason("question_withdrawn", f"question {question.id} no longer needs an answer"),
                task_id,
            )


def take_answers(draft: Draft, answers: dict[str, str]) -> list[str]:
    """Gives the tasks that may go on. No answer uses an attempt."""
    asked = [Question.model_validate(draft.state["questions"][name]) for name in answers]
    for question in asked:
        task_id, text = question.task_id, answers[question.id]
        _close(draft, question)
        draft.log(Kind.ANSWERED, Reason("answer", text), task_id)
        if question.is_approval and approves(text):
            draft.log(Kind.APPROVED, Reason("by_person", "by a person"), task_id)
            continue
        if question.is_approval:
            draft.log(Kind.REFUSED, Reason("by_person", "a person wants a change"), task_id)
        _tell(draft, task_id, Answer(question=question.text, text=text))
    return [question.task_id for question in asked]


def take_retries(draft: Draft, notes: dict[str, str]) -> None:
    for task_id, note in notes.items():
        progress = draft.progress(task_id)
        if progress.status != TaskStatus.FAILED:
            continue
        reset_attempts(
            draft,
            task_id,
            Reason("retried", f"a person gives it fresh attempts: {note}".strip(": ")),
        )
        draft.patch(task_id, retries=progress.retries + 1, replans=0)
        if note:
            question = _HOW_TO_GO_ON.format(reason=progress.reason)
            _tell(draft, task_id, Answer(question=question, text=note))


def _ask(draft: Draft, question: Question, role: str | None = None) -> None:
    draft.merge("questions", {question.id: question.to_json()})
    draft.patch(question.task_id, status=TaskStatus.WAITING)
    draft.log(
        Kind.ASKED,
        Reason(
            "approval" if question.is_approval else "question",
            f"[{question.id}] {question.text}",
            id=question.id,
        ),
        question.task_id,
        role,
    )


def _close(draft: Draft, question: Question) -> None:
    draft.merge("questions", {question.id: None})
    draft.patch(question.task_id, status=TaskStatus.OPEN)


def _tell(draft: Draft, task_id: str, answer: Answer) -> None:
    progress = draft.progress(task_id)
    draft.patch(
        task_id,
        stage=Stage.WORK,
        reviewers=[],
        answers=[*progress.answers, answer],
        feedback=[*progress.objections, answer.text],
        failure=None,
    )

"""Where a person comes in: questions, approvals and retries."""

from langgraph.types import interrupt

from handrail.errors import InputError, first_few
from handrail.models import Answer, Ask, Json, Kind, Landing, Question, Reason, TaskStatus, Update
from handrail.models.handoff import approves, checked_answers
from handrail.nodes.collect import Executor, Node, ask
from handrail.nodes.queue import retry
from handrail.rules.lifecycle import TaskEvent, transition
from handrail.state import Draft, StateView, TeamState

_APPROVAL = 'Task {task_id!r} needs your approval. Answer "yes", or say what must change.'
_AFTER_FAILURE = "The task failed ({reason}). How should it go on?"
_AFTER_LANDING = "A person has taken the task's work off the branch. What must change?"


def park() -> Node:
    """Make the node that follows an `Ask`. That task waits for its answer, and the others go on.

    Example:
        >>> from langgraph.graph import StateGraph
        >>> graph = StateGraph(TeamState).add_node("park", park())
    """

    def put_question(state: TeamState) -> Update:
        draft = Draft(state)
        receipt = draft.receipt()
        task_id, asked = receipt.task_id, receipt.returned
        assert isinstance(asked, Ask), "the gate before park admitted something else"
        draft.end_lease(receipt.lease_id)
        # Until it has edits to protect, other tasks may have its files while it waits.
        owns = not draft.head or bool(draft.edits(task_id))
        transition(draft, task_id, TaskEvent.ASK, failure=None, owns=owns)
        of_graph = {"is_interrupt": True, **receipt.interrupt} if receipt.interrupt else {}
        question = Question(id=receipt.lease_id, task_id=task_id, text=asked.question, **of_graph)
        ask(draft, question, receipt.role)
        return draft.update()

    return put_question


def human(executor: Executor) -> Node:
    """Make the node that interrupts the graph when only a person's answer can move the run on.

    Go on with `Command(resume={question id: answer})`.

    Args:
        executor: The executor that `collect` has. It stores the answers.

    Example:
        >>> def add_to(graph, executor):
        ...     graph.add_node("human", human(executor))
    """

    def wait_for_answers(state: TeamState) -> Update:
        view = StateView(state)
        shown: Json = {"questions": [question.model_dump() for question in view.questions()]}
        while True:
            try:
                executor.answer(view, checked_answers(interrupt(shown), state["questions"]))
            except InputError as error:  # LangGraph keeps a resume value, so a raise would repeat
                shown = {**shown, "error": str(error)}
            else:
                return {}

    return wait_for_answers


def why_landing_waits(landing: Landing) -> str:
    """Return why a person must approve work that has passed its checks."""
    if landing.dropped:
        return (
            f"The edits to {first_few(landing.dropped)} were dropped for a conflict and not made "
            "again, and no check shows that the rest is enough. "
        )
    return "The task was sent back, and its agent has changed nothing since. "


def ask_for_approval(draft: Draft, task_id: str, why: str = "") -> None:
    transition(draft, task_id, TaskEvent.REQUEST_APPROVAL)
    question_id = f"{task_id}/{draft.progress(task_id).leases}"
    text = why + _APPROVAL.format(task_id=task_id)
    ask(draft, Question(id=question_id, task_id=task_id, text=text, is_approval=True))


def withdraw_question(draft: Draft, task_id: str) -> None:
    for question in draft.questions() if draft.status(task_id) == TaskStatus.WAITING else ():
        if question.task_id == task_id:
            draft.merge("questions", {question.id: None})
            transition(draft, task_id, TaskEvent.WITHDRAW)
            text = f"question {question.id} no longer needs an answer"
            draft.log(Kind.REOPENED, Reason("question_withdrawn", text), task_id)


def take_answers(draft: Draft, answers: dict[str, str]) -> list[str]:
    """Reopen the tasks that were answered, and give their ids. No answer uses an attempt."""
    asked = [Question.model_validate(draft.state["questions"][name]) for name in answers]
    for question in asked:
        task_id, text = question.task_id, answers[question.id]
        draft.merge("questions", {question.id: None})
        draft.log(Kind.ANSWERED, Reason("answer", text), task_id)
        if question.is_approval and approves(text):
            transition(draft, task_id, TaskEvent.APPROVE, rejected=None)
            draft.log(Kind.APPROVED, Reason("by_person", "by a person"), task_id)
            continue
        if question.is_approval:
            draft.log(Kind.REFUSED, Reason("by_person", "a person wants a change"), task_id)
        _tell_worker(draft, task_id, TaskEvent.ANSWER, Answer(question=question.text, text=text))
    return [question.task_id for question in asked]


def take_retries(draft: Draft, notes: dict[str, str]) -> None:
    """Reopen the failed tasks among these. The others are retried by way of a sync."""
    for task_id, note in notes.items():
        if (progress := draft.progress(task_id)).status == TaskStatus.FAILED:
            _retry(draft, task_id, _AFTER_FAILURE.format(reason=progress.reason), note)


def retry_landed(draft: Draft, task_id: str, note: str) -> None:
    """Send a task whose landing was taken back to its worker, and note its edits."""
    if draft.edits(task_id):
        draft.patch(task_id, rejected=draft.progress(task_id).edits)
    _retry(draft, task_id, _AFTER_LANDING, note)


def _retry(draft: Draft, task_id: str, question: str, note: str) -> None:
    text = f"a person gives it fresh attempts: {note}".strip(": ")
    retry(draft, task_id, Reason("retried", text))
    draft.patch(task_id, retries=draft.progress(task_id).retries + 1, replans=0)
    if note:
        _tell_worker(draft, task_id, TaskEvent.SEND_BACK, Answer(question=question, text=note))


def _tell_worker(draft: Draft, task_id: str, event: TaskEvent, answer: Answer) -> None:
    progress = draft.progress(task_id)
    transition(draft, task_id, event, reviewers=[], answers=[*progress.answers, answer])
    draft.patch(task_id, feedback=[*progress.objections, answer.text], failure=None)

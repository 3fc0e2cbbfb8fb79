"""A result in a few lines."""

from collections.abc import Callable, Iterator, Mapping

from rich.text import Text

from handrail.state import Question, Result, TaskResult, TaskStatus, Usage
from handrail.state.plain import as_text
from handrail.views.standing import URGENCY
from handrail.views.text import COLOURS, lines, one_line

_MOST_TASKS = 40


def summary(result: Result) -> Iterator[Text]:
    accepted = sum(task.status == TaskStatus.ACCEPTED for task in result.tasks.values())
    outcome = f"{result.status} ({result.reason})" if result.reason else result.status
    yield Text.assemble(
        f"Run {result.run_id}: ",
        (outcome, f"bold {COLOURS[result.status]}"),
        f". {accepted} of {len(result.tasks)} tasks accepted; {result.spend}.",
    )
    statuses = {task_id: task.status for task_id, task in result.tasks.items()}
    yield from task_lines(statuses, result.tasks.__getitem__)
    if result.output is not None:
        yield Text.assemble(("Output: ", "bold"), lines(as_text(result.output)))
    for question in result.questions[:_MOST_TASKS]:
        yield Text.assemble((f"Question {question.id}: ", "bold"), one_line(question.text))
    if result.spend.uncertain != Usage():
        yield Text(f"Of the spend, {result.spend.uncertain} was only reserved when a process died.")
    if any(task.commit for task in result.tasks.values()):
        yield Text(f"Accepted work is on the branch {result.branch}.")


def task_lines(
    statuses: Mapping[str, TaskStatus], result_of: Callable[[str], TaskResult]
) -> Iterator[Text]:
    shown = sorted(statuses, key=lambda task_id: URGENCY.index(statuses[task_id]))[:_MOST_TASKS]
    width = max(map(len, shown), default=0)
    for task_id in shown:
        task = result_of(task_id)
        status = (f"{task.status:<10}", COLOURS.get(task.status, ""))
        yield Text.assemble("  ", status, f"{task_id:<{width}}  {detail(task)}".rstrip())
    if len(statuses) > len(shown):
        yield Text(f"  and {len(statuses) - len(shown)} more; --json lists them all", "dim")


def question_in_full(question: Question) -> Text:
    work = f"\n{lines(question.work)}" if question.work else ""
    return Text.assemble((f"Question {question.id}\n", "bold"), lines(question.text), work)


def detail(task: TaskResult) -> str:
    if task.status == TaskStatus.UNCHANGED:
        return "it changed no file, and its check was green before the run"
    if task.status != TaskStatus.ACCEPTED:
        return ": ".join(filter(None, [task.reason, *map(one_line, task.feedback[:1])]))
    if task.commit:
        return task.commit[:10]
    return "" if task.output is None else one_line(as_text(task.output))

"""The report as Markdown, for the body of a pull request.

All text from agents, users and trackers goes in code spans, in which a forge finds no markup,
mention or link. It also loses its closing keywords, as a squash merge makes the body a commit.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from handrail.errors import plural
from handrail.models import CLOSED, GOAL, TaskStatus
from handrail.models.spend import uncertain_note
from handrail.state import StateView
from handrail.state.roster import EMPTY_ROSTER
from handrail.views.forge import without_keywords
from handrail.views.review import Review
from handrail.views.snapshot import Snapshot
from handrail.views.summary import Outcome, cause, gauges, totals
from handrail.views.text import one_line

_SECTION_BYTES = 18_000  # three of these, and the rest, stay under GitHub's 65,536 characters
_MAX_FILES, _MAX_NOTES = 8, 20


def markdown_report(review: Review, outcome: Outcome) -> str:
    view = review.view
    assert view.opened is not None
    reason = f" ({_code(outcome.reason)})" if outcome.reason else ""
    spend = ", ".join(f"{gauge.name} {gauge.used}" for gauge in gauges(view))
    paragraphs = [
        f"Run {_code(view.opened.run_id)}: **{outcome.status}**{reason}. {totals(view)}",
        _code(view.goal.objective) if view.goal.objective.strip() else "",
        *_section("Not finished", _unfinished(view)),
        *_section("What to look at", _to_look_at(review)),
        *_section(f"{review.place}: {review.total}", _changes(review)),
        "The branch has no commit over its base."
        if view.head and not (review.changes or view.sync)
        else "",
        f"Spend: {spend}. {uncertain_note(view.uncertain())}",
    ]
    return "\n\n".join(filter(None, map(str.strip, paragraphs))) + "\n"


def _section(title: str, items: Iterable[str]) -> list[str]:
    listed, kept, room = list(items), list[str](), _SECTION_BYTES
    for item in listed:
        if (room := room - len(item.encode()) - len("- \n")) < 0:
            kept.append(f"and {len(listed) - len(kept):,} more")
            break
        kept.append(item)
    return [f"### {title}", "\n".join(f"- {item}" for item in kept)] if kept else []


def _unfinished(view: StateView) -> Iterator[str]:
    for question in view.questions():
        yield f"**Question** {_code(question.id)}: {_code(question.text)}"
    if view.is_workflow:
        return
    if view.sync:
        yield "**Sync**: the branch still has the commits from before it"
    state = Snapshot(view, EMPTY_ROSTER)
    statuses = {name: view.status(name) for name in view.state["tasks"]}
    for name in (name for name in statuses if statuses[name] == TaskStatus.FAILED):
        first, *more = map(_code, cause(state.result_of(name)))
        yield "\n  - ".join([f"**Failed** {_code(name)}: {first}", *more])
    for name, status in statuses.items():
        if status not in (*CLOSED, TaskStatus.FAILED, TaskStatus.WAITING) and name != GOAL:
            yield f"**{status.capitalize()}** {_code(name)}"


def _to_look_at(review: Review) -> Iterator[str]:
    if base := review.base:
        both = f" Changed on both sides: {_some(base.files)}." if base.files else ""
        yield f"The base, {_code(base.name)}, {base.movement}.{both}"
    for label, notes in review.notes.items():
        for note in notes[:_MAX_NOTES]:
            task = f" {_code(note.task_id)}" if note.task_id else ""
            yield f"**{label.capitalize()}**{task}: {_code(note.text)}"
        if notes[_MAX_NOTES:]:
            yield f"**{label.capitalize()}**: and {len(notes) - _MAX_NOTES:,} more"


def _changes(review: Review) -> Iterator[str]:
    for change in review.changes:
        title = f" {_code(change.title)}" if change.title else ""
        heading = f"{change.commit[:10]} **{_code(change.task_id)}**{title}"
        yield f"{heading}\n  - {change.stat}: {_some(change.files)}"


def _some(files: Sequence[object]) -> str:
    more = f" and {plural(len(files) - _MAX_FILES, 'more file')}" if files[_MAX_FILES:] else ""
    return ", ".join(_code(str(file)) for file in files[:_MAX_FILES]) + more


def _code(text: str) -> str:
    """Return one line of the text as a code span, which no backtick in the text can end."""
    line = without_keywords(one_line(text), before="`") or "(empty)"
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"

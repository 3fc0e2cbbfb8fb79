"""Loops that reword themselves: prose that goes from role to role and brings almost no new words.

Stopping honest work is worse than missing a loop, so whatever could be work is never judged: a
diff, structured output, code, a new number, a text that grows, and an edit of a long draft.
"""

import re
from collections import Counter
from hashlib import blake2b
from itertools import pairwise

from handrail.state import Kind, Receipt, Transfer
from handrail.state.draft import Draft
from handrail.state.record import spelling

_FEWEST_WORDS = 8
_LONG_DRAFT = 50
_KEPT_BY_AN_EDIT = 0.8
_CODE = re.compile(r"```|[{}=<>\\]|\w\(|^[-+]{3} |^(?: {4}|\t)\S", re.MULTILINE)


def weigh(draft: Draft, receipt: Receipt) -> None:
    """Count the turn's prose as stale if it is, and remember its words. Call before noting it."""
    task_id, least = receipt.task_id, draft.limits.min_novelty
    if not least or not (words := _words(_prose(receipt))):
        return
    marks = {word: _mark(task_id, word) for word in words}
    given = set(_words(f"{draft.goal.objective} {draft.task(task_id).brief}"))
    new = [word for word, mark in marks.items() if mark not in draft.state["seen"]]
    new = [word for word in new if word not in given]
    remembered = [*map(marks.__getitem__, new), _mark(task_id, f"from {spelling(receipt.role)}")]
    if unseen := {mark: draft.now for mark in remembered if mark not in draft.state["seen"]}:
        draft.merge("seen", unseen)
    if (
        _goes_back(draft, receipt)
        and len(words) >= _FEWEST_WORDS
        and len(new) < least * len(marks)
        and not any(char.isdigit() for word in new for char in word)
        and not _is_revision(draft, receipt)
    ):
        draft.patch(task_id, stale=draft.progress(task_id).stale + 1)
        evidence = f"{len(new)} of its {len(marks)} different words are new to the task"
        draft.log(
            Kind.STALE, f"{evidence}: {', '.join(new)}".removesuffix(": "), task_id, receipt.role
        )


def _goes_back(draft: Draft, receipt: Receipt) -> bool:
    """To a role that has had its say. Relaying the same words to a new one is no loop."""
    hearers = [message.to for message in receipt.messages]
    if isinstance(receipt.returned, Transfer):
        hearers.append(receipt.returned.to)
    return any(
        _mark(receipt.task_id, f"from {spelling(to)}") in draft.state["seen"] for to in hearers
    )


def _prose(receipt: Receipt) -> str:
    said = [message.payload for message in receipt.messages]
    if isinstance(transfer := receipt.returned, Transfer):
        said += [transfer.brief, transfer.output, transfer.shared or None]
    said = [part for part in said if part is not None]
    is_prose = all(isinstance(part, str) and not _CODE.search(part) for part in said)
    return "\n".join(said) if is_prose and not (receipt.change and receipt.change.files) else ""


def _is_revision(draft: Draft, receipt: Receipt) -> bool:
    old, new = draft.output(receipt.task_id), getattr(receipt.returned, "output", None)
    if not (old and isinstance(old, str) and isinstance(new, str)) or old == new:
        return False
    before, after = (Counter(pairwise(_words(text))) for text in (old, new))
    is_edit = (before & after).total() >= _KEPT_BY_AN_EDIT * before.total()
    return old in new or (before.total() >= _LONG_DRAFT and is_edit)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _mark(task_id: str, word: str) -> str:
    return blake2b(f"{task_id}\n{word}".encode(), digest_size=6).hexdigest()

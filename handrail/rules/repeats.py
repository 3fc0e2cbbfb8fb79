"""The repeat guard, which ends a task that goes round in circles.

It has two parts. A fingerprint notices the same work again, whatever words came with it. A test of
novelty notices text that goes from role to role and brings almost no new words. Some work needs no
new words, and is never stale: a diff, structured output, revised code, and an edit of a draft.
"""

import json
import re
import unicodedata
from collections import Counter
from hashlib import blake2b
from itertools import pairwise

from handrail.models import Kind, Reason, Receipt, Transfer, read_event
from handrail.models.base import normalize_name
from handrail.state import Draft, StateView


def can_compare_work(view: StateView, task_id: str) -> bool:
    """Whether we can see the task's work. With no workspace, we cannot see the files it writes."""
    return view.head is not None or not view.must_edit(task_id)


def fingerprint(view: StateView, task_id: str, *event: str, with_output: bool = False) -> str:
    """Hash the task's latest work together with what happened to it, such as being refused."""
    index = view.progress(task_id).work
    change = None if index is None else view.receipt(index).change
    work = view.work(index)
    # Where the work is files, the output is only the agent's description of it.
    is_files = change is not None and view.must_edit(task_id)
    substance = [
        change and change.digest,
        view.output(task_id) if with_output or not is_files else None,
        work and work.shared,
        view.parts(task_id) if view.progress(task_id).replans else None,
    ]
    text = json.dumps([task_id, view.progress(task_id).retries, event, substance], sort_keys=True)
    return blake2b(text.encode(), digest_size=12).hexdigest()


def transfer_fingerprint(view: StateView, receiver: str) -> str:
    """Give the fingerprint of the transfer in the latest receipt."""
    receipt = view.receipt()
    return fingerprint(view, receipt.task_id, "moved", receipt.role, receiver, with_output=True)


def cycle(view: StateView, receiver: str) -> list[str] | None:
    """Give the roles that the task went round, if it has made the same transfer before."""
    first = view.state["seen"].get(transfer_fingerprint(view, receiver))
    task_id = view.receipt().task_id
    if first is None or not can_compare_work(view, task_id):
        return None
    ours = (stored for stored in view.state["arrivals"][first:] if stored.get("task_id") == task_id)
    return [
        event.role
        for event in map(read_event, ours)
        if isinstance(event, Receipt) and isinstance(event.returned, Transfer)
    ]


FEWEST_WORDS = 8
_LONG_TEXT = 50
_KEPT_OF_A_DRAFT = 0.8
_KEPT_OF_A_SNIPPET = 0.4
_SHARE_OF_CODE = 0.2  # web pages and logs have a little
_URL = re.compile(r"://\S+")
_SYMBOL = re.compile(r"[{}<>\\|$`]|\w ?=|\w[(\[]|\s--?\w|^(?: {2}|\t)", re.MULTILINE)
_CODE = re.compile(
    r"""
    ```\w+\n (?s:.*?) (?:```|\Z)                        # a block that names its language
    | ^.* (?: \): | ; | \)\ \{ | </\w+> )$              # a statement, by its end
    | (?: ^\ *return\  | \$[{(] | \bSELECT\  ) .*       # or by its start
    | \b\w+ [(\[] .{0,200} [)\]]                        # a call or an index
    | (?<!\S)\S+ (?:\ (?: [-+*/!:<>=]?= | [<>*+%|] | && | \|\| )\ \S+)+  # an expression
    """,
    re.VERBOSE | re.MULTILINE,
)
# Scripts with no spaces: Chinese and Japanese, then Thai, Lao, Burmese and Khmer.
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_LETTERS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_RUN = re.compile(f"([{_IDEOGRAPHS}]+)|([{_LETTERS}]+)|[^ {_IDEOGRAPHS}{_LETTERS}]+")

Word = tuple[str, ...]
"""The forms of one word. The word is new if none of its forms has been seen."""


class _Memory:
    """The words and texts that one task has passed on, kept as hashes in the state's `seen`."""

    def __init__(self, draft: Draft, task_id: str) -> None:
        self._draft, self._task_id = draft, task_id

    def last(self, text: str) -> int:
        """Give the index of the event at which the text was last noted before this turn, or -1."""
        return self._draft.state["seen"].get(self._mark(text), -1)

    def note(self, text: str) -> None:
        self._draft.merge("seen", {self._mark(text): self._draft.now})

    def learn(self, text: str) -> bool:
        """Note the text if it is new, and give whether it was."""
        if is_new := self.last(text) < 0:
            self.note(text)
        return is_new

    def _mark(self, text: str) -> str:
        return blake2b(f"{self._task_id}\n{text}".encode(), digest_size=6).hexdigest()


def note_novelty(draft: Draft, receipt: Receipt) -> None:
    """Remember the turn's text, and count it if it is stale. Call this before its work is noted."""
    task_id, least = receipt.task_id, draft.limits.min_novelty
    transfer = receipt.returned if isinstance(receipt.returned, Transfer) else None
    if not least or not (transfer or receipt.messages):
        return
    memory = _Memory(draft, task_id)
    output = transfer.output if transfer and isinstance(transfer.output, str) else ""
    texts = [message.payload for message in receipt.messages]
    texts += [transfer.brief, transfer.output, transfer.shared or None] if transfer else []
    text = "\n".join(part for part in texts if isinstance(part, str))
    words = words_in(text)
    new = _new_words(memory, words, f"{draft.goal.objective} {draft.task(task_id).brief}")
    different = len(set(words))
    code = _CODE.findall(_URL.sub("", text))
    new_code = [piece for piece in code if memory.learn(f"code {piece}")]
    earlier = _earlier_versions(draft, memory, receipt, output)
    signs_of_work = [
        receipt.change and receipt.change.files,
        any(not isinstance(part, str | None) for part in texts),
        new_code and sum(map(len, code)) >= _SHARE_OF_CODE * len(text),
        any(_is_edit_of_snippet(old, output) for old in earlier),
    ]
    spoke = memory.last(speaker := f"from {normalize_name(receipt.role)}")
    memory.note(speaker)
    if any(signs_of_work):
        memory.note("new work")
        return
    is_revision = any(_is_edit_of_draft(old, output) for old in earlier)
    if new_code or is_revision or len(words) < FEWEST_WORDS or len(new) >= least * different:
        if output:
            memory.note("new output")
        return
    # A review of new work, or a request that follows new findings, is expected to use old words.
    answers_progress = memory.last("new work") > spoke or (
        not output and memory.last("new output") > spoke
    )
    has_new_figure = len(words) < _LONG_TEXT and any(map(str.isdigit, "".join(new)))
    if _goes_back(memory, receipt) and not (answers_progress or has_new_figure):
        draft.patch(task_id, stale=draft.progress(task_id).stale + 1)
        evidence = f"{len(new)} of its {different} different words are new to the task"
        draft.log(
            Kind.STALE,
            Reason(
                "few_new_words",
                f"{evidence}: {', '.join(new)}".removesuffix(": "),
                new=len(new),
                different=different,
            ),
            task_id,
            receipt.role,
        )


def _new_words(memory: _Memory, words: list[Word], given: str) -> list[str]:
    """Give the words that neither the user nor an earlier turn has used, and remember them."""
    forms = dict.fromkeys(form for word in words for form in word)
    known = {form for word in words_in(given) for form in word}
    unseen = {form for form in forms if form not in known and memory.learn(form)}
    return [word[0] for word in dict.fromkeys(words) if unseen.issuperset(word)]


def _goes_back(memory: _Memory, receipt: Receipt) -> bool:
    """Whether a receiver has spoken before. Relaying the same words to a new role is no loop."""
    receivers = [message.to for message in receipt.messages]
    if isinstance(receipt.returned, Transfer):
        receivers.append(receipt.returned.to)
    return any(memory.last(f"from {normalize_name(to)}") >= 0 for to in receivers)


def _earlier_versions(draft: Draft, memory: _Memory, receipt: Receipt, output: str) -> set[str]:
    """Give the last outputs of the task and of this role, unless this output is an old one."""
    if not output:
        return set()
    at = memory.last(key := f"output of {receipt.role}")
    own = draft.work(at) if at >= 0 else None
    memory.note(key)
    if not memory.learn(f"version {output}"):
        return set()
    earlier = (draft.output(receipt.task_id), own and own.output)
    return {old for old in earlier if old and isinstance(old, str) and old != output}


def is_edit(old: str, new: str) -> bool:
    """Return whether a text revises an earlier draft or snippet, and so needs no new words."""
    return _is_edit_of_draft(old, new) or _is_edit_of_snippet(old, new)


def _is_edit_of_draft(old: str, new: str) -> bool:
    return old in new or (len(words_in(old)) > _LONG_TEXT and _kept(old, new) >= _KEPT_OF_A_DRAFT)


def _is_edit_of_snippet(old: str, new: str) -> bool:
    is_snippet = len(words_in(old)) <= _LONG_TEXT and _SYMBOL.search(_URL.sub("", new))
    return bool(is_snippet) and _kept(old, new) >= _KEPT_OF_A_SNIPPET


def _kept(old: str, new: str) -> float:
    """Give the share of word pairs that both texts have. An edit keeps most, a rewording few."""
    before, after = (Counter(pairwise(words_in(text))) for text in (old, new))
    return (before & after).total() / max((before | after).total(), 1)


def words_in(text: str) -> list[Word]:
    """Split text into words. In a script with no spaces, each character counts as a word.

    Its forms are then the short runs of characters that contain it.
    """
    text = text.casefold()
    # Not `\W`, which would cut a Hindi word at each vowel sign.
    gaps = {ord(char): " " for char in set(text) if unicodedata.category(char)[0] not in "LMN"}
    words: list[Word] = []
    for found in _RUN.finditer(text.translate(gaps | {ord("_"): "_"})):
        run, width = found[0], 2 if found[1] else 4  # about the length of a word
        if found.lastindex is None or len(run) <= width:
            words.append((run,))
        else:
            pieces = [run[at : at + width] for at in range(len(run) - width + 1)]
            words += [tuple(pieces[max(at - width + 1, 0) : at + 1]) for at in range(len(run))]
    return words

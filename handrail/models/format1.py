"""The migration of a ledger entry from format 1, which stored a sentence and no code.

Each pattern is a sentence that the first release wrote, so none of them may ever change. An entry
is migrated when it is read. That covers every place where one can be stored, read-only ones too.
"""

import re

from handrail.models.base import Json

_N = r"\d[\d,]*"
_CONTRACT = (
    rf"max_children (?P<max_children>{_N})(; coordinator (?P<coordinator>.*?))?"
    "(; peer lanes (?P<peer_lanes>.*?))?(; deferred (?P<deferred>.*))?$"
)
_FIRST_WORD = r"(?P<code>\w+)"

_SENTENCES: dict[str, list[tuple[str, str]]] = {
    "opened": [
        ("started", rf"goal (?P<goal>.*?), (?P<tasks>{_N}) tasks?(, on .*)?$"),
        ("resumed", "resumed: "),
        ("forked", "forked from "),
    ],
    "contract": [("contract", _CONTRACT)],
    "phase": [("", "(?P<code>task_orchestration|peer_evidence_review)$")],
    "assigned": [
        ("", rf"(?P<code>work|review), attempt (?P<attempt>{_N})$"),
        ("woken", rf"woken by (?P<messages>{_N}) message"),
    ],
    "charged": [("", rf"{_N} tokens, \S+ \({_FIRST_WORD}\)")],
    "checking": [("slow_check", "its check is slow")],
    "returned": [
        ("", "(?P<code>done|transfer|split|failed)"),
        ("ask", "a question"),
        ("verdict", "(not )?approved"),
        ("starved", "ended by "),
    ],
    "sent": [("message", "to (?P<to>.*)")],
    "asked": [
        ("approval", r"\[.*\] Task .* needs your approval\. Answer \"yes\", or say what must"),
        ("question", r"\["),
    ],
    "answered": [("answer", "")],
    "stale": [("few_new_words", rf"(?P<new>{_N}) of its (?P<different>{_N}) different words")],
    "planned": [("new_task", "")],
    "replaced": [("new_plan", "the new plan does without it$")],
    "refused": [
        ("already_finished", "it is finished, and will not run again$"),
        ("by_person", "a person wants a change$"),
        ("unknown_signal", "it may not raise "),
        ("not_ready", "not ready: its return must carry one of the signals "),
        ("starved", r"max_\w+: the turn needs .*, and could not reserve that$"),
        ("failed", "no reason given$"),
        ("no_verdict", "no verdict: "),
        ("rejected", ".* rejected it, with no findings$"),
        ("wrong_return", 'only a role with lane="reviewer" can give a verdict$'),
        ("wrong_return", "the coordinator cannot transfer the goal"),
        ("wrong_return", r"a woken role cannot return a \w+$"),
        ("no_plan", "there are no tasks yet: plan them first$"),
        ("", "(?P<code>max_replans|max_tasks|max_depth): "),
        ("forbidden_files", "it changed files that this task may not change: "),
        ("check_failed", r"the check `.*` (exited -?\d+|ran out of time)"),
        ("no_change", "it changed no file, and has no check to show"),
        ("rejected_before", "it handed in the very work that a reviewer had rejected$"),
        ("bad_receiver", ".* cannot transfer to .*, (only to |as its transfers_to is empty)"),
        ("cycle", "the task went round .* with no new work$"),
        ("stale", "its replies have twice brought almost nothing new$"),
        ("not_attempted", "a lane must attempt its work before it may pass it on"),
        ("broken_gate", r"the gate \S+ raised (?P<error>\w+: .*)"),
        ("broken_gate", r"the gate \S+ (refused it$|returned a \w+, not a string)"),
        ("bad_shared_value", "unknown shared key |shared key .* (got a value of|cannot take that)"),
        ("shared_conflict", "task .* wrote the shared key .* while this turn ran"),
        ("out_of_scope", r"task .* (asks to write |brings its own \w+, which only the user)"),
        ("invalid_split", "two of the tasks have the id |the tasks form a dependency cycle: "),
        ("invalid_split", "task ['\"].* (comes after|names|cannot be made to wait for) "),
        ("broke_check", "with this work on the branch, task .* fails: "),
    ],
    "ready": [("signals", "it raised ")],
    "held": [("", r"to .*, by (?P<code>max_\w+): ")],
    "handed_off": [("to_review", "to .* for review$"), ("to_worker", "to ")],
    "approved": [("by_person", "by a person$"), ("by_reviewer", "")],
    "landed": [("commit", r"commit \S+$")],
    "accepted": [("landed", "it is on the branch$"), ("passed", "it passed every gate$")],
    "audited": [
        ("passed", "the checks pass together$"),
        ("check_failed", "on everything together"),
    ],
    "undone": [("broke_check", "it broke a check$"), ("landed_later", "it landed after ")],
    "failed": [("", f"{_FIRST_WORD}: ")],
    "blocked": [("", "(?P<code>dependency_failed): "), ("no_plan", "the coordinator has no plan")],
    "reopened": [
        ("question_withdrawn", "question .* no longer needs an answer$"),
        ("retried", "a person gives it fresh attempts"),
        ("new_plan", "it is in the new plan$"),
        ("unblocked", "what had stopped it may no longer hold$"),
    ],
    "stopped": [("", f"{_FIRST_WORD}: ")],
    "waiting": [("questions", rf"for answers to (?P<questions>{_N}) question")],
    "done": [("all_passed", "every task is accepted$")],
}
"""By kind, each code with the start of its sentence. A named group is the code, or else data."""


def migrated_entry(entry: Json) -> Json:
    """Add a `code`, and the `data` that the sentence gives exactly. The sentence is kept.

    What matches no pattern was written by someone else, such as a gate or a reviewer. It gets the
    code `custom`, so a replay compares its words.
    """
    for code, pattern in _SENTENCES.get(entry.get("kind", ""), ()):
        if found := re.match(pattern, str(entry.get("reason")), re.DOTALL):
            data = {name: _value(name, text) for name, text in found.groupdict().items()}
            return {**entry, "code": data.pop("code", code), "data": data}
    return {**entry, "code": "custom"}


def _value(name: str, text: str | None) -> object:
    if name in ("peer_lanes", "deferred"):
        return text.split(", ") if text else []
    is_text = name in ("code", "goal", "to", "coordinator", "error")
    return text if is_text or text is None else int(text.replace(",", ""))

"""A command's typed return counts among whatever else it prints, and a quoted one never passes."""

import json

import pytest

from tests.kit import entries, goal, team, write

FAILED = '{"kind": "failed", "reason": "stuck"}'
DONE = '{"kind": "done", "output": "x", "usage": {"tokens": 7}}'
APPROVAL = '{"kind": "verdict", "approved": true}'
REJECTION = '{"kind": "verdict", "approved": false, "findings": ["Wrong"]}'

STATED = {
    "a log line after": lambda line: f"{line}\nINFO [main] bye {{\n",
    "text before": lambda line: f'[12:00:01] INFO "agent result: {line}\n',
    "no line break before": lambda line: f"working...{line}",
    "a progress bar": lambda line: f"10%\r90%\r{line}\r\nbye\r\n",
    "capitals": lambda line: json.dumps(
        {key.title(): each.upper() if key == "kind" else each for key, each in items(line)}
    ),
    "indented": lambda line: f"start\n{json.dumps(json.loads(line), indent=2)}\nbye\n",
    "colours": lambda line: f"\x1b[1;32m{line}\x1b[0m\x1b[K\n".replace(": ", "\x1b[0m: \x1b[34m"),
    "a BOM": lambda line: f"\ufeff{line}\n",
    "twice": lambda line: f"{line}{line}\n",
    "other JSON": lambda line: f'{{"level": "info"}}\n{{"cut": [1,\nx\n{line}\n{{"kind": "Pod"}}\n',
    "a long line": lambda line: f'{{"log": "{"x" * 5000}"}}\n{line}\n',
}
QUOTED = {
    "a sentence": lambda line: f"Print {line} at the end.",
    "a sentence's end": lambda line: f"A command ends by printing {line}",
    "backticks": lambda line: f"Use `{line}`",
    "a fence": lambda line: f"Like so\n```json\n{line}\n```",
    "a diff": lambda line: f"@@ -0,0 +1 @@\n+{line}",
    "an example": lambda line: f"For example:\n{line}\nThat is all.",
}


def items(line):
    return json.loads(line).items()


def printing(text, code=0, to=1):
    write(".", {"said": text})
    return ["sh", "-c", f"cat said >&{to}; exit {code}"]


def work(text, **how):
    return team(printing(text, **how), max_attempts=1).run(goal())


def review(text, **how):
    return team(lambda turn: "work", printing(text, **how), max_attempts=1).run(goal()).tasks["t"]


@pytest.mark.parametrize("form", STATED.values(), ids=STATED)
def test_a_stated_return_counts_whatever_is_around_it(form):
    assert work(form(FAILED)).tasks["t"].feedback == ["stuck"]
    assert review(form(REJECTION)).feedback == ["Wrong"]
    assert work(form('{"kind": "ask", "question": "Why?"}')).questions[0].text == "Why?"
    done = work(form(DONE))
    assert (done.tasks["t"].output, done.spend.tokens) == ("x", 7)


@pytest.mark.parametrize("form", QUOTED.values(), ids=QUOTED)
def test_a_quoted_return_is_never_accepted_as_what_it_says(form):
    quoting = work(form(DONE))
    assert (quoting.tasks["t"].output, quoting.spend.tokens) == (form(DONE), 0)
    assert review(form(APPROVAL), code=1).feedback == [form(APPROVAL)]
    assert review(form(REJECTION)).status == "failed"
    for line in (FAILED, '{"kind": "transfer", "to": "worker"}'):
        result = work(form(line))
        assert (result.tasks["t"].status, entries(result, "handed_off")) == ("failed", [])


@pytest.mark.parametrize(
    "text", [f"[{FAILED}]", f'{{"events": [\n{FAILED}\n]}}', json.dumps({"text": FAILED})]
)
def test_a_return_inside_other_json_is_data(text):
    assert work(text).tasks["t"].output == text


def test_text_that_quotes_a_failure_can_be_handed_in_as_a_dones_output():
    line = json.dumps({"kind": "done", "output": f"It prints\n{FAILED}"})
    assert work(f"I print {FAILED} if stuck.\n{line}").tasks["t"].output == f"It prints\n{FAILED}"


@pytest.mark.parametrize(
    "text",
    [
        f"{FAILED}\n{DONE}",
        f"{DONE}\n{FAILED}",
        f"{FAILED} {DONE}",
        f"result {FAILED} in 3 s",
        f'{{"kind": "ask", "question": "Why?"}}\n{DONE}',
        '{"kind": "failed", "reason": "cut sho',
        "{'kind': 'failed'}",
        '{"a":' * 100_000 + FAILED,
        FAILED.encode("utf-16"),
    ],
    ids=range(9),
)
def test_what_may_be_a_failure_is_not_finished_work(text):
    assert work(text).tasks["t"].status == "failed"


def test_of_several_returns_of_one_kind_the_last_counts():
    result = work(f'{DONE}\n{{"kind": "done", "output": "y", "usage": {{"tokens": 9}}}}')
    assert (result.tasks["t"].output, result.spend.tokens) == ("y", 9)


@pytest.mark.parametrize(
    "text",
    [f"{REJECTION}\n{APPROVAL}", f'{{"Approved": False}}\n{APPROVAL}', "{'approved': False}"],
)
def test_a_printed_rejection_never_approves(text):
    assert review(text).status == "failed"


def test_a_failure_or_a_rejection_on_standard_error_counts():
    assert work(f"ERROR:root:{FAILED}\n", to=2).tasks["t"].feedback == ["stuck"]
    assert review(REJECTION, to=2).feedback == ["Wrong"]


def test_a_command_that_exits_with_an_error_does_not_pass_by_what_it_printed():
    crashed = work(f"{DONE}\n", code=1)
    assert (crashed.tasks["t"].status, crashed.spend.tokens) == ("failed", 7)
    assert review(APPROVAL, code=1).status == "failed"

"""The benchmark with a real model counts rightly. Here its model is scripted."""

import re
from pathlib import Path

import pytest

from benchmarks.evidence import bugs
from benchmarks.evidence.__main__ import main
from benchmarks.evidence.arms import ONCE, Experiment, Outcome, Unfinished
from benchmarks.evidence.bugs import BUGS, first_failure
from benchmarks.evidence.model import Model, brief_of, code_in
from benchmarks.evidence.report import Pair, interval
from benchmarks.evidence.run_asserts import run
from tests.provider import Error, Reply

EASY, NEEDS_FEEDBACK, TRAP = BUGS["ships_free"], BUGS["to_seconds"], BUGS["boxes_needed"]


def fenced(code):
    return f"Here it is:\n```python\n{code}```\nThat is all."


def as_a_small_model_would(request):
    asked, last = request["messages"][0]["content"], request["messages"][-1]["content"]
    if asked == brief_of(EASY):
        code = EASY.fixed_code
    elif asked == brief_of(TRAP) and request["model"] == "large":
        code = TRAP.code.replace("// per_box", "// per_box + 1")
    elif "to_seconds(1, 0, 0) returned 360, but must return 3600" in last:
        code = NEEDS_FEEDBACK.fixed_code
    else:
        code = (TRAP if asked == brief_of(TRAP) else NEEDS_FEEDBACK).code
    return Reply(fenced(code), read=90, written=10 if request["model"] == "large" else 1)


@pytest.fixture
def model(provider):
    provider.script = as_a_small_model_would
    return Model("large", f"{provider.url}/v1", "dummy-key")


@pytest.mark.parametrize("bug", BUGS.values(), ids=BUGS)
def test_a_bug_fails_both_sets_of_tests_and_its_reference_fix_passes_them(bug):
    assert bug.code.count(bug.fix[0]) == 1
    assert run(bug.code, bug.check) and run(bug.code, bug.held_out)
    assert run(bug.fixed_code, bug.check + bug.held_out) is None
    assert not {*bug.check.splitlines()} & {*bug.held_out.splitlines()}


@pytest.mark.parametrize(
    "reply",
    [
        "def f(x):\n    return x",
        fenced("def f(x):\n    return x\n\nprint(f(1))\nassert f(1) == 2\n"),
        fenced("def f(x):\n    return 0\n") + "\n" + fenced("def f(x):\n    return x\n"),
        fenced("def f(x):\n    return x\n") + "\n```python\ndef f(x):\n    return (",
        "```\ndef f(x):\n    return x",
    ],
)
def test_the_fix_is_found_in_a_reply(reply):
    assert code_in(reply, "f") == "def f(x):\n    return x"


@pytest.mark.parametrize(
    ("code", "failure"),
    [
        ("print('null')", "raised NameError"),
        ("raise SystemExit(0)", "raised SystemExit"),
        ("import os; os._exit(0)", "ended its process"),
        ("I cannot do that.", "raised SyntaxError"),
    ],
)
def test_code_that_never_meets_the_tests_does_not_pass(code, failure, tmp_path):
    assert failure in first_failure(code, EASY.check, tmp_path)


def test_an_endless_loop_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(bugs, "TEST_SECONDS", 0.2)
    assert "did not finish" in first_failure("while True: pass", EASY.check, tmp_path)


def test_the_statistics_agree_with_known_values():
    assert [interval(0, 10), interval(5, 10)] == ["0% to 28%", "24% to 76%"]
    assert [Pair("a", "b", *split).p for split in [(0, 0), (6, 0), (1, 4)]] == [1, 1 / 32, 3 / 8]


@pytest.mark.slow
def test_the_figures_are_those_of_the_script_and_are_paid_for_once(model, provider, capsys):
    command = ["--url", model.url, "--model", "large", "--cheap-model", "small", "--folder", "kept"]
    command += ["--only", EASY.name, NEEDS_FEEDBACK.name, TRAP.name]
    main(command)
    printed, requests = capsys.readouterr().out, len(provider.requests)
    assert {*printed.splitlines()} >= {
        "| One attempt, unchecked | 3 | 1 | 6% to 79% | 2 | 0 |",
        "| Check and retry | 2 | 1 | 6% to 79% | 1 | 1 |",
        "| Check and feedback | 3 | 2 | 21% to 94% | 1 | 0 |",
        "| Escalation | 3 | 2 | 21% to 94% | 1 | 0 |",
        "| Check and feedback | Check and retry | 1 | 0 | 1 |",
        "| One attempt, unchecked | 3 | 300 | 0 | 0 | 0 | 0 |",
        "| Check and retry | 4 | 400 | 0 | 0 | 0 | 1 |",
        "| Check and feedback | 4 | 400 | 0 | 0 | 0 | 0 |",
        "| Escalation | 2 | 200 | 3 | 273 | 0 | 0 |",
        "The cheap model passed the check on 1 of the bugs, and truly fixed 1 of those.",
        "| A `Workflow` | 2 | 200 | 200 | 0 | the same |",
        "| A command, by the gateway | 1 | 100 | 100 | 0 | the same |",
    }
    assert requests == 3 + 3 + 1 + 1 + 5  # the metering, and then each arm

    first, retry, with_feedback = [
        request for request in provider.requests if "to_seconds" in str(request)
    ][:3]
    assert retry["messages"] == first["messages"] == with_feedback["messages"][:1]
    assert first["seed"] != retry["seed"] == with_feedback["seed"]
    for bug in (EASY, NEEDS_FEEDBACK, TRAP):
        for call in re.findall(rf"{bug.name}\(.*?\)", bug.held_out):
            assert call not in str(provider.requests)

    main([*command, "--page", "page.md"])
    assert (capsys.readouterr().out, len(provider.requests)) == (printed, requests)
    assert printed in Path("page.md").read_text()


@pytest.mark.slow
def test_an_interrupted_benchmark_goes_on_where_it_was(model, provider, tmp_path):
    provider.script = [fenced(EASY.fixed_code), Error(401), fenced(TRAP.fixed_code)]
    with pytest.raises(Unfinished, match="give the same command"):
        Experiment([EASY, TRAP], tmp_path).arms(model, None)
    once = Experiment([EASY, TRAP], tmp_path).arms(model, None)[ONCE]
    assert (once.count(Outcome.FIXED), once.calls["strong"], len(provider.requests)) == (2, 2, 3)


def test_a_refused_request_does_not_count_as_a_bug_that_was_not_fixed(model, provider, tmp_path):
    provider.script = [Error(400, "Unknown parameter: seed")]
    with pytest.raises(Unfinished, match="Unknown parameter: seed"):
        Experiment([EASY], tmp_path).arms(model, None)


@pytest.mark.slow
def test_a_models_code_is_checked_and_graded_in_the_sandbox(model, provider, tmp_path):
    outside = tmp_path / "outside.txt"
    provider.script = [fenced(f"file = open({str(outside)!r}, 'w')\n{EASY.fixed_code}")]
    arms = Experiment([EASY], tmp_path / "kept").arms(model, None)
    assert "PermissionError" in provider.requests[-1]["messages"][-1]["content"]
    assert arms[ONCE].outcomes == {EASY.name: Outcome.WRONG} and not outside.exists()

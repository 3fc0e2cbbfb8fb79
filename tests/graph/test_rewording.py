import itertools
import random

import pytest

from handrail import Limits, Role, Task, Team, Transfer, Verdict
from tests.kit import entries, goal, team, write

SENTENCE = "thank you please check the report once more and tell me if we can go on now"
WORDS = SENTENCE.split()
ESSAY = random.Random(0).choices(WORDS, k=80)


def reworded(number):
    return " ".join(random.Random(number).sample(WORDS, len(WORDS)))


def rally(reply, workspace=None, writes=(), **limits):
    numbers = itertools.count()
    roles = [
        Role(id=name, agent=lambda turn: reply(turn, next(numbers)), transfers_to=other)
        for name, other in ("ab", "ba")
    ]
    return Team(roles, Limits(**limits), workspace).run(goal(Task(id="t", writes=writes)))


def passing(output):
    return lambda turn, n: Transfer(turn.role.transfers_to[0], reworded(n), output(n))


def test_prose_that_twice_brings_nothing_new_is_a_repeat_and_the_ledger_shows_why():
    result = rally(passing(reworded))
    assert (result.tasks["t"].reason, result.spend.steps) == ("repeat", 3)
    assert [entry.reason for entry in entries(result, "stale")] == [
        "0 of its 17 different words are new to the task"
    ] * 2


def test_messages_that_reword_themselves_are_a_repeat_too():
    result = rally(lambda turn, n: turn.send(turn.role.transfers_to[0], reworded(n)))
    assert (result.tasks["t"].reason, result.spend.steps) == ("repeat", 3)


def one_new_word(number):
    return f"{reworded(number)} {'z' * (number + 1)}"


@pytest.mark.parametrize(
    ("novelty", "reason"),
    [(0.1, "repeat"), (0.02, "max_handoffs"), (0, "max_handoffs"), (None, "max_handoffs")],
)
def test_it_can_be_tuned_or_turned_off(novelty, reason):
    assert rally(passing(one_new_word), min_novelty=novelty).tasks["t"].reason == reason


HONEST = {
    "new facts": lambda n: f"{reworded(n)} {'x' * (n + 1)} {'y' * (n + 1)} {'z' * (n + 1)}",
    "a new figure": lambda n: f"{reworded(n)} {n}",
    "a text that grows": lambda n: " ".join(ESSAY[: 10 + n]),
    "an edit of a draft": lambda n: " ".join(ESSAY[:n] + ESSAY[n + 1 :]) + "." * (9 - n),
    "code": lambda n: f"check({reworded(n)})",
    "structured output": lambda n: {"text": reworded(n)},
}


@pytest.mark.parametrize("kind", HONEST)
def test_honest_work_is_not_stopped(kind):
    assert rally(passing(HONEST[kind])).tasks["t"].reason == "max_handoffs"


def test_a_diff_is_never_judged(repo):
    def edit(turn, n):
        write(turn.workdir, {"a": "x" * (n + 1)})
        return passing(reworded)(turn, n)

    result = rally(edit, repo({"a": ""}).workspace(), "a", max_handoffs=4)
    assert result.tasks["t"].reason == "max_handoffs"


def test_revisions_for_a_reviewer_are_never_judged():
    crew = team(
        lambda turn: reworded(turn.handoff.attempt),
        lambda turn: Verdict(turn.handoff.attempt == 5),
        max_attempts=5,
    )
    assert crew.run(goal()).status == "done"


def test_relaying_a_brief_to_roles_that_have_not_had_it_is_no_loop():
    def relay(turn):
        return Transfer(turn.role.transfers_to[0], SENTENCE) if turn.role.transfers_to else "work"

    roles = [
        Role(id=a, agent=relay, transfers_to=b or [])
        for a, b in zip("abcde", [*"bcde", ""], strict=True)
    ]
    assert Team(roles).run(goal(Task(id="t", brief=SENTENCE))).status == "done"


@pytest.mark.parametrize(
    "extra",
    ["width=3", "a < b", "{ok}", "see(above)", "https://example.org/?q=1&page=2", "\n> quoted\n"],
)
def test_a_stray_symbol_does_not_make_a_loop_code(extra):
    result = rally(passing(lambda n: f"{reworded(n)} {extra} {reworded(n + 100)}"))
    assert (result.tasks["t"].reason, result.spend.steps) == ("repeat", 3)


def test_a_page_that_is_fetched_again_and_again_is_a_repeat_though_its_counter_moves():
    def page(n):
        seen = " ".join(random.Random(n).sample(ESSAY, len(ESSAY)))
        return f'{reworded(0)}\n{{\n    "viewport": "width=device-width"\n}}\n{seen}, visit {n}'

    assert rally(passing(page)).tasks["t"].reason == "repeat"


NAMES = [*itertools.permutations(["report", "check", "more", "now"], 2)]
REVISIONS = {
    "python": "def go(report, check):\n    return {} - {}",
    "fenced": "Please check the report once more:\n```ruby\nputs {} unless {}\n```",
    "in a sentence": "Tell me if we can go on now with please = {} + {} once more",
    "javascript": "function go(report) {{\n  const you = {};\n  tell.me = {};\n}}",
    "sql": "select {} from report where you > me and we > can order by {}",
    "shell": "grep -r {} report --if me --can go --on {} | tell me",
    "yaml": "report:\n  you: me\n  we: can\n  go: {}\n  on: {}\n  tell: me",
    "html": "<p>thank you <b>{}</b> tell me <i>{}</i> once more</p>",
}


@pytest.mark.parametrize("review", [lambda n: None, reworded], ids=["in the brief", "as output"])
@pytest.mark.parametrize("kind", REVISIONS)
def test_code_that_is_revised_in_old_words_goes_on_and_so_do_its_reviews(kind, review):
    def output(n):
        return review(n) if n % 2 else REVISIONS[kind].format(*NAMES[n // 2])

    assert rally(passing(output), max_handoffs=12).tasks["t"].reason == "max_handoffs"


def test_the_same_code_passed_round_in_other_words_is_a_repeat():
    result = rally(passing(lambda n: f"{reworded(n)}\n```python\ngo(now)\n```"))
    assert result.tasks["t"].reason == "repeat"


def test_requests_in_old_words_go_on_while_the_answers_bring_new_ones():
    assert rally(passing(lambda n: None if n % 2 else HONEST["new facts"](n))).spend.steps == 9


SCRIPTS = {
    "chinese": (
        "谢谢 请你 再次 检查 这份 报告 然后 告诉 我们 现在 是否 可以 继续 进行",
        "猫头鹰夜间捕食 河流正在结冰 火车晚点很久 面包需要发酵 钢琴声音优美 沙漠缺少雨水",
    ),
    "japanese": (
        "ありがとう もう一度 報告書を 確認して ください それから 続けて よいか 教えて",
        "梟は夜に狩る 川が凍り始めた 電車が遅れている 生地を発酵させる 砂漠には雨がない 月が昇る",
    ),
    "thai": (
        "ขอบคุณ กรุณา ตรวจสอบ รายงาน อีกครั้ง แล้วบอก พวกเรา ดำเนินการ ต่อไป",
        "นกฮูกล่าเหยื่อ แม่น้ำเป็นน้ำแข็ง รถไฟมาสายมาก ขนมปังต้องหมัก เปียโนเสียงเพราะ ทะเลทรายแห้ง",
    ),
    "hindi": (
        "धन्यवाद कृपया रिपोर्ट फिर जाँचें और बताएँ क्या हम आगे बढ़ें",
        "कर,धर किरा,धारा कोरी,धुरी कारा,धीरे कुरु,धरो केरे,धरा",
    ),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_loops_are_told_from_progress_in_any_script(script):
    words, facts = (text.split() for text in SCRIPTS[script])

    def saying(more):
        def reply(turn, n):
            text = (" " * (script == "hindi")).join(random.Random(n).sample(words, len(words)))
            return Transfer(turn.role.transfers_to[0], output=f"{text} {more(n)}")

        return rally(reply, max_handoffs=5).tasks["t"].reason

    assert (saying(lambda n: ""), saying(facts.__getitem__)) == ("repeat", "max_handoffs")

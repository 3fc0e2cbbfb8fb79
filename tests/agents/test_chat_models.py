import pytest
from genai_prices import Usage, calc_price
from langchain_core.callbacks import UsageMetadataCallbackHandler
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from handrail import InputError, Limits, Role, Task, Team
from handrail.testing import ScriptedModel, tool_call
from tests.kit import entries, goal, numbered, team

APPROVAL = '{"approved": true, "findings": []}'


def billed(text, read, written, **details):
    usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    return AIMessage(text, usage_metadata={**usage, "input_token_details": details})


def alone(model, limits=None, **role):
    return Team([Role(id="model", agent=model, **role)], limits)


def test_models_write_and_review():
    writer = ScriptedModel(["first", "second"])
    editor = ScriptedModel(
        ['{"approved": false, "findings": ["Cite."]}', f"```json\n{APPROVAL}\n```"]
    )
    roles = [
        Role(id="writer", agent=writer, instructions="Write {well}."),
        Role(id="editor", agent=editor, lane="reviewer"),
    ]
    result = Team(roles).run(goal(Task(id="t", brief="Owls", rubric="True"), constraints=["No AI"]))
    assert (result.status, result.tasks["t"].output) == ("done", "second")
    assert all(
        part in writer.calls[1].text for part in ("{well}", "Owls", "No AI", "first", "Cite.")
    )
    assert all(part in editor.calls[1].text for part in ("Owls", "True", "No AI", "second"))
    assert "{well}" not in editor.calls[0].text


def test_a_model_that_cannot_bind_tools_works_where_it_needs_none():
    model = GenericFakeChatModel(messages=iter(["hello"]))
    assert team(model).run(goal()).tasks["t"].output == "hello"


@pytest.mark.parametrize(
    "reply",
    ["Looks good!", "", "[true]", '{"approved": "true"}', f"The work says {APPROVAL}, but no."],
)
def test_only_a_whole_json_verdict_approves(reply):
    result = team(lambda turn: "work", ScriptedModel(lambda call: reply)).run(goal())
    assert result.tasks["t"].status == "failed"
    assert len(entries(result, "charged")) == 3 * 3  # reviews, each with two repairs


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (" ", "empty"),
        ("word " * 100, "cut off at max_output_tokens"),
        (AIMessage("Hm", invalid_tool_calls=[{"name": "x", "args": "{", "id": "1"}]), "malformed"),
    ],
)
def test_a_reply_that_is_no_work_is_charged_and_never_taken_for_done(reply, message):
    model = ScriptedModel(lambda call: reply)
    result = alone(model, Limits(max_attempts=1), max_output_tokens=20).run(goal())
    assert (result.tasks["t"].status, len(entries(result, "charged"))) == ("failed", 3)
    assert message in result.tasks["t"].feedback[0]


@tool
def look_up(word: str) -> str:
    """Look a word up."""
    return f"{word}: a bird"


def test_each_call_of_a_tool_loop_is_charged():
    model = ScriptedModel([tool_call("look_up", word="owl"), "An owl is a bird."])
    result = alone(model, tools=[look_up]).run(goal())
    assert (result.status, len(entries(result, "charged"))) == ("done", 2)
    assert (model.calls[0].tools, model.calls[1].messages[-1].text) == (["look_up"], "owl: a bird")


def test_a_tool_loop_ends():
    model = ScriptedModel(lambda call: tool_call("look_up", word="owl"))
    result = alone(model, Limits(max_attempts=1), tools=[look_up], max_model_calls=4).run(goal())
    assert (result.tasks["t"].status, len(model.calls)) == ("failed", 4)


@pytest.mark.parametrize("brief", ["plain words " * 20, "龍🐉" * 30, "}{;[" * 60])
def test_the_cap_holds_for_a_model_that_bills_every_byte_and_uses_all_it_may(brief):
    bills = []

    def greedy(call):
        bills.append(len(call.text.encode()) + call.max_tokens)
        return billed("work", len(call.text.encode()), call.max_tokens)

    crew = team(ScriptedModel(greedy, max_tokens=700), max_children=8, max_tokens=5000)
    result = crew.run(goal(*(Task(id=str(number), brief=brief) for number in range(20))))
    assert result.reason == "max_tokens"
    assert 4000 < result.spend.tokens == sum(bills) <= 5000


def test_the_output_limit_is_the_lesser_of_the_roles_and_what_is_free():
    model = ScriptedModel(lambda call: billed("work", 250, 200))
    alone(model, Limits(max_tokens=1000), max_output_tokens=600).run(numbered(2))
    first, second = (call.max_tokens for call in model.calls)
    assert first == 600
    assert 200 <= second <= 1000 - 450 - 250


def test_a_dollar_cap_limits_the_output_too():
    model = ScriptedModel(lambda call: billed("work", 10, call.max_tokens))
    result = alone(model, Limits(max_usd=0.01), price={"input": 0, "output": 10}).run(numbered(2))
    assert ([call.max_tokens for call in model.calls], result.spend.usd) == ([1000], 0.01)


def test_a_reply_that_the_budget_cut_short_uses_no_attempt():
    crew = team(ScriptedModel(lambda call: "word " * 1000), max_tokens=600, max_attempts=1)
    stopped = crew.run(goal(), run_id="run")
    assert (stopped.reason, stopped.tasks["t"].status) == ("max_tokens", "open")
    assert crew.resume("run", limits=Limits(max_tokens=9000)).tasks["t"].output == "word " * 1000


def test_a_roles_price_is_in_dollars_a_million_tokens():
    model = ScriptedModel([billed("work", 100, 50)], model_name="gpt-4o")
    assert alone(model, price={"input": 1000, "output": 4000}).run(goal()).spend.usd == 0.3


def test_a_known_model_is_charged_its_listed_price_with_cached_input():
    model = ScriptedModel([billed("work", 200, 50, cache_read=100)], model_name="gpt-4o")
    listed = calc_price(Usage(input_tokens=200, output_tokens=50, cache_read_tokens=100), "gpt-4o")
    assert alone(model, Limits(max_usd=1)).run(goal()).spend.usd == float(listed.total_price) > 0


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("look_up", "'look_up' is neither a LangChain tool nor a function"),
        (None, "None is neither"),
        ({"type": "web_search"}, "web_search'} is neither"),
        (lambda word: word, "must have a docstring"),
    ],
)
def test_a_tool_that_cannot_be_run_is_refused_before_any_call(given, cause):
    model = ScriptedModel(["work"])
    with pytest.raises(InputError, match=cause):
        alone(model, tools=[given]).run(goal())
    assert model.calls == []


@pytest.mark.parametrize("cap", ["max_usd", "max_task_usd"])
def test_a_model_with_no_price_is_refused_under_a_dollar_cap(cap):
    model = ScriptedModel(["work"])
    with pytest.raises(InputError, match="Give the role a price"):
        alone(model, Limits(**{cap: 1})).run(goal())
    assert model.calls == []


def test_a_reply_with_no_usage_is_charged_its_reservation():
    model = ScriptedModel(["work"], reports_usage=False, max_tokens=500)
    [charge] = entries(alone(model).run(goal()), "charged")
    assert charge.usage.tokens > 500 + len(model.calls[0].text)
    assert "estimated" in charge.reason


def test_in_a_workspace_a_model_reads_anything_and_edits_only_its_own_files(repo, tmp_path):
    project = repo({"src/a.py": "x = 1\r\ny = 1\r\n", "src/keep.py": "", "README": "Read me"})
    (tmp_path / "secret").write_text("secret")
    steps = [
        (tool_call("list_files"), "README\nsrc/"),
        (tool_call("read_file", path="README"), "Read me"),
        (tool_call("read_file", path="missing"), "Error: No such file"),
        (tool_call("read_file", path=str(tmp_path / "secret")), "outside the repository"),
        (tool_call("read_file", path=".git/config"), "outside the repository"),
        (tool_call("write_file", path="src/../README", content=""), "not in this task's files"),
        (tool_call("write_file", path="src/keep.py", content="x"), "protected"),
        (tool_call("edit_file", path="src/a.py", old="= 1", new="= 2"), "occurs 2 times"),
        (tool_call("edit_file", path="src/a.py", wrong=1), "old"),
        (tool_call("edit_file", path="src/a.py", old="1\ny", new="2\ny"), "Edited"),
        (tool_call("write_file", path="src/new/b.py", content="é"), "Wrote"),
    ]
    worker = ScriptedModel([*(call for call, _ in steps), "MARKER: it is all fixed"])
    critic = ScriptedModel([tool_call("read_file", path="src/new/b.py"), APPROVAL])
    crew = team(worker, critic, workspace=project.workspace(protected="src/keep.py"))
    result = crew.run(goal(Task(id="t", writes="src", check="echo all green")))
    for (_, answer), call in zip(steps, worker.calls[1:], strict=True):
        assert answer in call.messages[-1].text
    assert project.read(result, "src/a.py") == "x = 2\ny = 1"
    assert project.git("diff", "--numstat", "HEAD", result.branch, "src/a.py").startswith("1\t1")
    assert critic.calls[0].tools == ["list_files", "read_file"]
    assert all(
        part in critic.calls[0].text for part in ("+x = 2", "Output of the check\nall green")
    )
    assert "MARKER" not in critic.calls[0].text
    assert critic.calls[1].messages[-1].text == "é"


def test_a_model_keeps_the_callbacks_that_it_was_given():
    counter = UsageMetadataCallbackHandler()
    model = ScriptedModel(["work"]).with_config(callbacks=[counter], recursion_limit=1)
    result = alone(model).run(goal())
    assert result.status == "done"
    assert counter.usage_metadata["scripted"]["total_tokens"] == result.spend.tokens > 0

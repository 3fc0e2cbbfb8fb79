"""The report and the notebook's drawings, in real Chromium."""

import shutil
from pathlib import Path

import pytest
from langchain_core.messages import ChatMessage, ToolMessage
from langgraph.types import interrupt
from playwright.sync_api import expect, sync_playwright

from handrail import Ask, Done, Failed, Goal, Limits, Role, Task, Team, Verdict, Workflow
from handrail.cli.reading import report
from handrail.testing import ScriptedModel, tool_call
from tests.kit import goal, numbered, team, write
from tests.views.graphs import FIRST, chain, essay
from tests.views.nights import a_night

pytestmark = pytest.mark.replays_itself

MARKUP = (
    """"'></pre></script></style><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}"""
)


@pytest.fixture
def visit():
    """Opens a file. The page may fetch nothing, raise nothing and show no dialog."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "these tests need Chromium on the PATH"
    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)

        def open_page(path, **settings):
            page, address = browser.new_page(**settings), Path(path).absolute().as_uri()
            page.on("request", lambda asked: asked.url == address or faults.append(asked.url))
            page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
            page.on("console", lambda said: faults.append(said.text))
            page.on("pageerror", lambda error: faults.append(error))
            page.goto(address)
            return page

        yield open_page
    assert faults == []


def page_of(run_id):
    report(run_id, Path("db"), Path("report.html"))
    return "report.html"


def test_the_report_tells_the_night(repo, visit):
    def work(turn):
        name, attempt = turn.handoff.task_id, turn.handoff.attempt
        write(turn.workdir, {name: f"draft {attempt}\n"})
        return {"asks": Ask("Which zone?"), "fails": Failed("No access")}.get(name)

    def review(turn):
        return Verdict("draft 3" in turn.handoff.diff, ["Name it better."])

    tasks = [Task(id=name, writes=name) for name in ("asks", "fails")]
    fixed = Task(id="fixed", writes="fixed", check="echo looking; grep -v 1 fixed")
    crew = team(work, review, workspace=repo({"a": ""}).workspace(), max_children=2)
    result = crew.run(goal(fixed, *tasks, Task(id="later", after="fails")), "db", "run")
    page = visit(page_of("run"))
    expect(page.locator("h1")).to_have_text("waiting 1 of 4 tasks accepted")
    for said in ("Which zone?", "No access", "blocks 1 task", "handrail answer run --db db"):
        expect(page.locator("#needs")).to_contain_text(said)
    page.locator("#timeline a[title^='fixed, land']").click()
    laps = page.locator("details[open] li")
    expect(laps).to_contain_text(
        [
            "exited 1",
            "+draft 2",
            "Name it better.",
            "+draft 3",
            "approves",
            result.tasks["fixed"].commit[:10],
        ]
    )
    page.get_by_label("Kind").select_option("refused")
    page.get_by_label("Filter the ledger").fill("FIXED critic")
    expect(page.locator("#ledger .list > :visible")).to_contain_text(["Name it better."])
    expect(page.locator("#ledger [role=status]")).to_have_text("1 of 1")


def test_the_report_leads_with_what_to_look_at(repo, visit):
    a_night(repo)
    page = visit(page_of("run"), viewport={"width": 400, "height": 800})
    expect(page.locator("h2")).to_contain_text(["What needs you", "What to look at", "Timeline"])
    expect(page.locator("#needs")).to_contain_text("KeyError: 'EUR'")
    for said in (
        "main, has moved on by 2 commits. Changed on both sides: src/dates.py",
        "edited testdatestests/test_dates.py (+0 -1)",
        "open questiondatesIs 1900 a leap year?",
        "unchangedidle",
        "3 files, +3 -2",
    ):
        expect(page.locator("#review")).to_contain_text(said)
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    page.locator("#review").get_by_role("link", name="dates").first.click()
    expect(page.locator("details[open] del").last).to_have_text("-assert DAYS == 366")


def test_the_report_is_usable_at_a_thousand_tasks_in_light_and_dark(visit):
    crew = team(
        lambda turn: Failed("No") if turn.handoff.task_id == "t700" else "x", max_children=8
    )
    crew.run(numbered(1000), "db", "run")
    path, grounds = page_of("run"), set()
    for scheme, width in (("light", 1200), ("dark", 400)):
        page = visit(path, color_scheme=scheme, viewport={"width": width, "height": 800})
        grounds.add(page.evaluate("getComputedStyle(document.documentElement).backgroundColor"))
        assert page.evaluate("document.documentElement.scrollWidth") == width
        tasks = page.locator("#tasks .list > details:visible")
        assert (tasks.count(), "t700" in tasks.first.inner_text()) == (50, True)
        page.get_by_label("Filter the tasks").fill("t999")
        expect(tasks).to_have_count(1)
        page.locator("#ledger button").click()
        expect(page.locator("#ledger [role=status]")).to_contain_text("1,100 of 3,0")
    assert len(grounds) == 2


def test_the_report_has_spend_by_model_and_folds_each_conversation(visit):
    def work(turn):
        model, said = ScriptedModel(lambda call: "Hoot " * 300, model_name="gpt-4o"), []
        for number in range(300 if turn.handoff.task_id == "long" else 2):
            said += [f"Question {number}?", model.invoke([*said[-2:], f"Question {number}?"])]
            said[-1].content += str(number)

    result = team(work).run(goal("short", "long"), "db", "run")
    page = visit(page_of("run"), viewport={"width": 400, "height": 800})
    expect(page.locator("#models")).to_contain_text(f"gpt-4o{result.spend.by_model['gpt-4o']}")
    short, long = page.locator("#tasks .list > details").all()
    for task in (short, long):
        task.locator("summary").first.click()
        expect(task.get_by_text("Question 0?")).to_be_hidden()
        task.get_by_text("model calls").click()
        expect(task.get_by_text("Question 0?")).to_be_visible()
    expect(short).not_to_contain_text("handrail show")
    for said in ("Left out here", "Question 299?", "handrail show run --db db --calls long"):
        expect(long).to_contain_text(said)
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_what_agents_and_users_wrote_stays_text(repo, visit):
    def work(turn):
        model = ScriptedModel([tool_call(MARKUP, text=MARKUP), "\u202e"], model_name=MARKUP)
        model = model.bind_tools([{"name": MARKUP, "description": MARKUP, "parameters": {}}])
        said = [("system", MARKUP), ChatMessage(MARKUP, role=MARKUP)]
        model.invoke(
            [
                *said,
                reply := model.invoke(said),
                ToolMessage(MARKUP, tool_call_id=reply.tool_calls[0]["id"]),
            ]
        )
        write(turn.workdir, {"a": f"{MARKUP}{turn.handoff.attempt}"})
        return Ask(MARKUP) if turn.handoff.attempt > 1 else Done({MARKUP: "\u202e"}, tried=[MARKUP])

    roles = [
        Role(id=MARKUP, agent=work, instructions=MARKUP, version=MARKUP),
        Role(id="critic", agent=lambda turn: Verdict(False, [MARKUP]), lane="reviewer"),
    ]
    crew = Team(roles, Limits(), repo({"a": ""}).workspace())
    task = Task(id=MARKUP, brief=MARKUP, writes="a", check="cat a")
    run = crew.start(Goal(id=MARKUP, objective=MARKUP, tasks=[task]), "db", "run")
    shown = [crew, *run, run, run.at(2), run.finish()]
    shown += [calls := run.steps[0].calls, *calls]
    write(
        ".", {"cells.html": "<meta charset=utf-8>" + "".join(each._repr_html_() for each in shown)}
    )
    for path, scripts in (("cells.html", 0), (page_of("run"), 1)):
        page = visit(path)
        assert (page.locator("img").count(), page.locator("script").count()) == (0, scripts)
        expect(page.locator(".conversation").first).to_contain_text(
            f"tool result {MARKUP} {MARKUP}"
        )
        text = page.locator("body").text_content()
        assert text.count(MARKUP) > 10 and "\u202e" not in text


def test_the_report_of_a_workflow_has_its_graph_steps_state_and_spend(visit):
    result = (run := Workflow(essay()).start(FIRST, "db", "run")).finish()
    page = visit(page_of("run"), viewport={"width": 400, "height": 800})
    expect(page.locator("h1")).to_have_text("waiting 3 steps")
    for said in ("Publish it?", "Workflow(graph).resume('run', db='db')"):
        expect(page.locator("#needs")).to_contain_text(said)
    outer, inner = (page.locator(f"[data-node='{name}']") for name in ("review", "review/read"))
    outer, inner = outer.bounding_box(), inner.bounding_box()
    for at, size in (("x", "width"), ("y", "height")):
        assert outer[at] < inner[at] < inner[at] + inner[size] < outer[at] + outer[size]
    page.get_by_label("Node").select_option("writer")
    steps = page.locator("#steps .list > :visible")
    expect(steps).to_contain_text(["step 1", "step 2"])
    steps.last.locator("summary").first.click()
    expect(steps.last.locator(".values")).to_contain_text("Draft 2")
    steps.last.locator(".calls summary").click()
    expect(steps.last.get_by_text("Write about owls")).to_be_visible()
    expect(page.locator("#state")).to_contain_text("Draft 1")
    spent = result.spend.by_model["gpt-4o"]
    expect(page.locator("#nodes")).to_contain_text(f"writer2 visits{spent}")
    expect(page.locator("#models")).to_contain_text(f"gpt-4o{spent}")
    expect(page.locator("#ledger")).to_contain_text("review/read")
    assert page.evaluate("document.documentElement.scrollWidth") == 400

    spent = run.fork(1, run_id="fork").finish().spend.by_model["gpt-4o"]
    expect(visit(page_of("fork")).locator("#nodes")).to_contain_text(f"writer2 visits{spent}")


def test_the_names_and_the_state_of_a_graph_stay_text(visit):
    def write_markup(state):
        said = [ChatMessage(MARKUP, role=MARKUP, name=MARKUP)]
        reply = ScriptedModel([MARKUP], model_name=MARKUP).invoke(said)
        return {"messages": [*said, reply], "notes": [{MARKUP: "\u202e"}], "count": MARKUP}

    inner = chain(**{MARKUP: write_markup}).compile()
    flow = Workflow(chain(**{MARKUP: inner, f"{MARKUP}?": lambda state: interrupt(MARKUP)}))
    run = flow.start(FIRST, "db", "run")
    cells = (each._repr_html_() for each in [flow, *run, run, run.at(2), run.finish()])
    write(".", {"cells.html": "<meta charset=utf-8>" + "".join(cells)})
    for path, scripts in (("cells.html", 0), (page_of("run"), 1)):
        page = visit(path)
        assert (page.locator("img").count(), page.locator("script").count()) == (0, scripts)
        text = page.locator("body").text_content()
        assert text.count(MARKUP) > 10 and "\u202e" not in text

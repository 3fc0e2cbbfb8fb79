"""The examples in the docs run as they stand. Only the models and their address are ours."""

import json
import re
import runpy
import subprocess
import tomllib
from pathlib import Path

import pytest
from jinja2 import Environment, nodes

from handrail import Failed, Task, Workspace
from handrail.cli.commands import app
from handrail.models import RunReason
from handrail.spec import load_spec
from handrail.testing import Recorded
from tests.kit import goal, team, write
from tests.pages import MENDED, PAGES, ROOT, as_a_model_would, blocks, examples, set_the_stage

RUN_HERE = {"python", "toml", "yaml", "json"}
SHELL_RUN_BY = {
    "README": ".ci/run",
    "backlog": "tests/test_backlog_page.py",
    "contributing": ".ci/run",
    "deployment": "tests/services/machines/test_docs.py",
    "first-run": "tests/test_docs.py",
    "launch": "tests/test_docs.py",
    "overnight": "tests/test_docs.py",
    "repositories": "tests/test_docs.py",
    "testing": "tests/test_docs.py",
}


@pytest.fixture
def project(monkeypatch):
    return set_the_stage(monkeypatch)


@pytest.fixture
def model_server(provider, monkeypatch):
    provider.script = as_a_model_would
    monkeypatch.setenv("OPENAI_BASE_URL", url := f"{provider.url}/v1")
    return url


def code_in(page, language):
    return [code for kind, code in blocks(ROOT / f"docs/{page}.md") if kind == language]


def shell(script):
    return subprocess.run(
        ["bash", "-ec", script], check=True, capture_output=True, text=True
    ).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_is_left_out(page):
    kinds = {kind for kind, code in blocks(page) if "─►" not in code and kind != "mermaid"}
    assert kinds - RUN_HERE == ({"sh"} if page.stem in SHELL_RUN_BY else set())


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples(code, model_server):
    assert "assert " in code
    exec(code, names := {"__name__": "example"})
    for test in (value for name, value in names.items() if name.startswith("test_")):
        test(Recorded(Path("run.jsonl"), record=True))


@pytest.mark.parametrize("text", examples("toml"))
def test_spec_examples(text, project, model_server):
    """What an example leaves out is as in the README."""
    usual = {
        "goal_id": "repair",
        "workspace": {},
        "roles": [{"agent_id": "fixer", "command": "my-agent"}],
        "tasks": [{"id": "dates", "writes": "src/dates.py"}],
    }
    given = usual | tomllib.loads(text.replace("http://127.0.0.1:8080/v1", model_server))
    given["workspace"].pop("wrapper", None)  # tests/services/test_bubblewrap.py runs that
    write(".", {"spec.json": json.dumps(given)})
    result = (spec := load_spec("spec.json")).team.run(spec.goal)
    assert (result.status, project.read(result, "src/dates.py")) == ("done", MENDED.strip())


@pytest.mark.parametrize("script", examples("sh", "launch"))
@pytest.mark.parametrize("text", examples("yaml"))
@pytest.mark.slow
def test_the_launch_spec_and_its_commands(text, script, project):
    Path("launch.yaml").write_text(text)
    assert ": done. " in shell(script)


@pytest.mark.slow
def test_the_first_commands():
    to_install, from_the_shell = code_in("first-run", "sh")
    ci = (ROOT / ".ci/run").read_text()
    assert all(f"\n  {command}" in ci for command in to_install.splitlines())
    assert "first: done" in shell(from_the_shell)


@pytest.mark.slow
def test_a_night_from_the_spec_to_the_merge(project):
    [spec], [script] = (code_in("overnight", language) for language in ("toml", "sh"))
    write(".", {"handrail.toml": spec})
    shell(script)
    assert Path("src/dates.py").read_text() == MENDED


@pytest.mark.slow
def test_recording_a_test_and_running_it_again(provider, model_server, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p handrail")
    write(".", {"test_owls.py": code_in("testing", "python")[0]})
    [script] = code_in("testing", "sh")
    assert shell(script).count("1 passed") == 2
    assert len(provider.requests) == 2


def test_each_guide_begins_with_something_that_runs():
    table = (ROOT / "README.md").read_text().partition("| Your job |")[2].partition("\n\n")[0]
    guides = re.findall(r"\((docs/[\w-]+\.md)\)", table)
    assert len(guides) >= 5
    for guide in guides:
        assert "\n```" in (ROOT / guide).read_text().partition("\n## ")[0], guide


@pytest.mark.parametrize("line", examples("json"))
def test_a_commands_return(line):
    result = team(["echo", line.strip()]).run(goal())
    assert (result.tasks["t"].output, result.spend.tokens) == (json.loads(line)["output"], 1200)


@pytest.mark.parametrize("script", examples("sh", "repositories"))
def test_taking_edits_that_did_not_land(script, project):
    def work(turn):
        write(turn.workdir, {"src/dates.py": MENDED})
        return Failed("It is not sure")

    crew = team(work, workspace=Workspace(), max_attempts=1)
    crew.run(goal(Task(id="dates", writes="src")), run_id="night")
    shell(f"git config user.name Test; git config user.email test@localhost; {script}")
    assert Path("src/dates.py").read_text() == MENDED


@pytest.mark.parametrize("script", examples("sh", "README", "contributing"))
def test_ci_runs_the_commands_for_a_checkout(script):
    commands = [line.partition("#")[0].strip() for line in script.splitlines()]
    assert {*commands} <= {*map(str.strip, (ROOT / ".ci/run").read_text().splitlines())}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_and_flags_that_are_named_exist(page):
    for command, rest in re.findall(r"`handrail (\w+)([^`]*)`", page.read_text()):
        flags = {
            name for each in app[command].assemble_argument_collection() for name in each.names
        }
        assert {*re.findall(r"--[a-z-]+", rest)} <= flags


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w/.-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert anchor in [
            "",
            *(heading.lower().replace(" ", "-").replace("'", "") for heading in headings),
        ]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example_programs(path):
    assert runpy.run_path(path)["result"].status == "done"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_are_named_exist(page):
    packages = "|".join(path.parent.name for path in ROOT.glob("handrail/*/__init__.py"))
    for name in re.findall(rf"`(?:handrail/)?((?:{packages})/[\w/]*(?:\.py)?)`", page.read_text()):
        assert (ROOT / "handrail" / name).exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/templates/*")), ids=lambda p: p.stem)
def test_the_benchmarks_would_write_the_sentences_that_the_docs_have(path):
    docs = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    template = Environment(trim_blocks=True).parse(path.read_text())
    parts = [
        part for each in template.body if isinstance(each, nodes.Output) for part in each.nodes
    ]
    texts = [part.data.strip() for part in parts if isinstance(part, nodes.TemplateData)]
    assert texts
    assert [text for text in texts if text not in docs] == []


def test_every_ledger_code_is_listed():
    source = "".join(path.read_text() for path in ROOT.glob("handrail/**/*.py"))
    codes = set(re.findall(r'\b(?:Reason|_always)\(\s*"(\w+)"', source)) - {*RunReason}
    listed = (ROOT / "docs/replay.md").read_text().partition("## Ledger codes")[2]
    assert len(codes) > 50
    assert codes - set(re.findall(r"`(\w+)`", listed.partition("\n## ")[0])) == set()

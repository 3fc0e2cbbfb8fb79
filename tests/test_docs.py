"""The examples in the docs run as they stand."""

import re
import runpy
from pathlib import Path

import pytest

from handrail.spec import load_spec
from tests.kit import write

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples(code):
    assert "assert " in code
    exec(code, {"__name__": "example"})


@pytest.mark.parametrize("text", examples("toml"))
def test_spec_examples(text):
    head = "" if "goal_id" in text else "goal_id = 'g'\nroles.agent_id = 'a'\n"
    write(".", {"spec.toml": head + text, "src/dates.py": ""})
    assert load_spec("spec.toml").goal.tasks


@pytest.mark.parametrize("text", examples("yaml"))
def test_launch_spec_examples(text):
    Path("launch.yaml").write_text(text)
    spec = load_spec("launch.yaml", agent="true", objective="Ship it")
    assert spec.team.run(spec.goal).status == "done"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w/.]+\.(?:md|py))#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.M)
        assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example_programs(path):
    assert runpy.run_path(path)["result"].status == "done"

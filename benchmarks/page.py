"""The figures of the docs and the README, from templates that hold no figure."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from statistics import median

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from benchmarks.comparison import PEERS_SHAPES
from benchmarks.figures import (
    Figures,
    about,
    backlog_targets,
    call_targets,
    handoffs,
    over,
    spread,
    targets,
    workflow_targets,
)
from benchmarks.plot import draw
from benchmarks.shapes import SHAPES

_HERE = Path(__file__).parent
_DOCS, _README = _HERE.parent / "docs", _HERE.parent / "README.md"
_PAGE = _DOCS / "performance.md"
_WORKFLOW_MARK, _BACKLOG_MARK = "make bench: workflow", "make bench: backlog"


def write_page(figures: Figures) -> None:
    given = figures | {
        "targets": list(targets(figures)),
        "handoffs": list(handoffs(figures)),
        "shapes": list(SHAPES),
        "peers_shapes": PEERS_SHAPES,
        "calls": _marked("make bench").findall(_PAGE.read_text())[0],
        "workflow": _marked(_WORKFLOW_MARK).findall(_PAGE.read_text())[0],
        "backlog": _marked(_BACKLOG_MARK).findall(_PAGE.read_text())[0],
    }
    _PAGE.write_text(_rendered("page", given))
    _fill_in(_README, _rendered("readme", given))
    draw(figures, _DOCS / "performance.svg")


def write_calls(figures: Figures) -> None:
    _fill_in(_PAGE, _rendered("calls", figures | {"targets": list(call_targets(figures))}))


def write_workflow(figures: Figures) -> None:
    text = _rendered("workflow", figures | {"targets": list(workflow_targets(figures))})
    _fill_in(_PAGE, text, _WORKFLOW_MARK)


def write_backlog(figures: Figures) -> None:
    text = _rendered("backlog", figures | {"targets": list(backlog_targets(figures))})
    _fill_in(_PAGE, text, _BACKLOG_MARK)


def write_deployment(samples: Figures) -> None:
    medians = {name: median(each) for name, each in samples.items()}
    _fill_in(_DOCS / "deployment.md", _rendered("deployment", {"of": samples, "usual": medians}))


def _rendered(name: str, given: Figures) -> str:
    templates = Environment(
        loader=FileSystemLoader(_HERE / "templates"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"spread": spread, "over": over, "median": median, "about": about}
    templates.globals |= given | {"machine": _machine()}
    return templates.get_template(f"{name}.md").render()


def _fill_in(page: Path, text: str, mark: str = "make bench") -> None:
    page.write_text(_marked(mark).sub(lambda _: text, page.read_text(), count=1))


def _marked(mark: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- {mark} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def _machine() -> str:
    cpus = Path("/proc/cpuinfo")
    named = cpus.exists() and re.search(r"model name\s*: (.*)", cpus.read_text())
    processor = named[1] if named else platform.machine()
    software = f"Python {platform.python_version()} and LangGraph {version('langgraph')}"
    return f"{os.cpu_count()} cores ({processor}), with {software}"

"""docs/performance.md and the README's headline, from templates that hold no figure."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from statistics import median

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from benchmarks.comparison import PEERS_SHAPES
from benchmarks.figures import Figures, handoffs, over, spread, targets
from benchmarks.plot import draw
from benchmarks.shapes import SHAPES

_HERE = Path(__file__).parent
_DOCS, _README = _HERE.parent / "docs", _HERE.parent / "README.md"
_HEADLINE = re.compile(r"(?<=<!-- make bench -->\n).*(?=<!-- end -->)", re.DOTALL)


def write_page(figures: Figures) -> None:
    templates = Environment(
        loader=FileSystemLoader(_HERE / "templates"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"spread": spread, "over": over, "median": median}
    templates.globals |= figures | {
        "targets": list(targets(figures)),
        "handoffs": list(handoffs(figures)),
        "shapes": list(SHAPES),
        "peers_shapes": PEERS_SHAPES,
        "machine": _machine(),
    }
    page, headline = (templates.get_template(f"{name}.md").render() for name in ("page", "readme"))
    (_DOCS / "performance.md").write_text(page)
    _README.write_text(_HEADLINE.sub(lambda _: headline, _README.read_text()))
    draw(figures, _DOCS / "performance.svg")


def _machine() -> str:
    about = Path("/proc/cpuinfo")
    named = about.exists() and re.search(r"model name\s*: (.*)", about.read_text())
    processor = named[1] if named else platform.machine()
    software = f"Python {platform.python_version()} and LangGraph {version('langgraph')}"
    return f"{os.cpu_count()} cores ({processor}), with {software}"

"""The page's picture: makespan by shape, and the CPU of a handoff as a run grows."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from benchmarks.comparison import COUNTS, PEERS, PEERS_SHAPES
from benchmarks.figures import Figures, handoffs

_COLOURS = ("black", "#e69f00", "#56b4e9", "#009e73", "#0072b2", "#d55e00", "#cc79a7")
_COLOUR_OF = dict(zip(PEERS, _COLOURS, strict=True))
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "handrail",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def draw(figures: Figures, path: Path) -> None:
    with matplotlib.rc_context(_STYLE):
        figure = Figure((9, 4), layout="constrained")
        left, right = figure.subplots(1, 2)
        _makespans(left, figures)
        _handoffs(right, figures)
        figure.legend(*right.get_legend_handles_labels(), loc="outside lower center", ncols=4)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _makespans(axes: Axes, figures: Figures) -> None:
    ratios = {
        library: [conduct["makespan"][shape].get("ratio") for shape in PEERS_SHAPES]
        for library, conduct in figures["peer_conduct"].items()
    }
    able = {library: each for library, each in ratios.items() if all(each)}
    width = 0.8 / len(able)
    for place, (library, each) in enumerate(able.items()):
        lefts = [shape + place * width - 0.4 for shape in range(len(each))]
        heights = [ratio - 1 for ratio in each]
        axes.bar(lefts, heights, width, bottom=1, align="edge", color=_COLOUR_OF[library])
    axes.set_xticks(range(len(PEERS_SHAPES)), PEERS_SHAPES)
    axes.set_title("Makespan over the lower bound, 8 lanes")


def _handoffs(axes: Axes, figures: Figures) -> None:
    for row in handoffs(figures):
        if row.variant in ("default", "lean"):
            axes.plot(
                [row.gave_up_at[str(count)] or count for count in COUNTS],
                [median(row.ms[str(count)]) for count in COUNTS],
                "o-" if row.variant == "default" else "o:",
                color=_COLOUR_OF[row.library],
                label=row.library if row.variant == "default" else None,
                markersize=3,
            )
    axes.set(yscale="log", xlabel="handoffs", title="CPU ms a handoff: default, and lean (dotted)")
    axes.yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=StrMethodFormatter("{x:g}"),
        minor_formatter=NullFormatter(),
    )

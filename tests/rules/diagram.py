"""Draws the life cycle for docs/architecture.md: `python -m tests.rules.diagram`."""

from collections import defaultdict

from handrail.rules.lifecycle import ACTIVE, OPEN, TRANSITIONS


def edges():
    """An edge that leaves every stage, or returns to any, is drawn at the box around them."""
    labels = defaultdict(list)
    for event, row in TRANSITIONS.items():
        sources = row.sources
        if {*ACTIVE} <= {*sources}:
            sources = [OPEN, *(each for each in sources if each not in ACTIVE)]
        for source in sources:
            status = row.status or (OPEN if source in ACTIVE else source)
            labels[source, row.stage or OPEN if status == OPEN else status].append(event)
    return labels


def diagram():
    lines = ["stateDiagram-v2", "  state open {", *(f"    {stage}" for stage in ACTIVE), "  }"]
    lines += ["  [*] --> work"]
    lines += [f"  {a} --> {b}: {', '.join(events)}" for (a, b), events in edges().items()]
    return "\n".join(lines)


if __name__ == "__main__":
    print(diagram())

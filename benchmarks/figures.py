"""From samples to the figures that the page has."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any, NamedTuple

from benchmarks.comparison import PEERS_SHAPES

Figures = dict[str, Any]
"""By part, what it measured."""
Samples = Sequence[float]


def spread(samples: Samples, digits: int = 2) -> str:
    middle, least, most = (f"{pick(samples):,.{digits}f}" for pick in (median, min, max))
    return middle if least == most else f"{middle} ({least} to {most})"


def about(estimate: float) -> str:
    return f"{float(f'{estimate:.2g}'):,g}"


def over(tops: Samples, bottoms: Samples) -> list[float]:
    """Round by round, so that both sides of a ratio met the same machine."""
    return [top / bottom for top, bottom in zip(tops, bottoms, strict=True)]


class Target(NamedTuple):
    name: str
    samples: Samples
    bound: float
    digits: int = 2
    is_floor: bool = False

    @property
    def is_met(self) -> bool:
        middle = median(self.samples)
        return middle >= self.bound if self.is_floor else middle <= self.bound


def targets(figures: Figures) -> Iterator[Target]:
    growth, tree, large = (figures[part] for part in ("growth", "repository", "large_run"))
    for shape in PEERS_SHAPES:
        yield Target(f"Makespan over the lower bound, {shape}", figures["makespan"][shape], 1.1)
    for many, few in (("10,000 tasks", "100 tasks"), ("1,000 handoffs", "100 handoffs")):
        ratios = over(*(growth[f"{size.replace(',', '')} ms"] for size in (many, few)))
        yield Target(f"CPU a turn at {many} over that at 100", ratios, 1.5)
    largest_charge = max((growth[name] for name in growth if name.endswith("kb")), key=median)
    yield Target("KB stored a turn, in the run where it is most", largest_charge, 10, 1)
    yield Target("Peak MB at 10,000 tasks", growth["10000 tasks peak mb"], 400, 0)
    for kind, samples in figures["width"].items():
        yield Target(f"Percent busy, 256 lanes, {kind}", samples, 90, 1, is_floor=True)
    yield Target("Seconds from the command to 8 landed tasks", tree["command to branch"], 5, 1)
    warm = over(tree["turn"], tree["git status"])
    yield Target("A warm turn's workspace over `git status`, 20,000 files", warm, 3, 1)
    yield Target("Seconds to resume 10,000 tasks, `Team.resume`", large["resume"], 3, 1)
    yield Target("The same by `handrail resume`, imports and all", large["resume command"], 3, 1)
    yield Target("Seconds for `handrail --help`", large["help"], 0.3)
    yield Target("Seconds for `handrail status` on 10,000 tasks", large["status"], 1, 1)


def call_targets(figures: Figures) -> Iterator[Target]:
    """Each is the worst of its cases."""
    bills = [run["over cap"] for runs in figures["bill_over_cap"].values() for run in runs]
    yield Target("The provider's bill over the cap", [max(bills)], 1, 3)
    shares = [each for shape in figures["tight_cap"].values() for each in shape.values()]
    yield Target("Percent of a tight cap that is used", min(shares, key=median), 80, 0, True)
    twice = max(each["percent"] for each in figures["paid_twice"].values())
    yield Target("Percent of spend that is paid twice", [twice], 2, 1)
    rows = figures["added_time"]["rows"]
    beside_litellm = max(row["handrail"] / row["litellm"] for row in rows)
    yield Target("Time added to a call, over what LiteLLM's proxy adds", [beside_litellm], 1)
    for client in dict.fromkeys(row["client"] for row in rows):
        worst = max(row["handrail"] / row["direct"] for row in rows if row["client"] == client)
        yield Target(f"Time added to a call, over a direct call with `{client}`", [worst], 3, 1)
    for place in ("database", "recording"):
        worst = max(row[place] for row in figures["stored_calls"])
        yield Target(f"Stored for 200 calls over their transcript, in the {place}", [worst], 3, 1)


def workflow_targets(figures: Figures) -> Iterator[Target]:
    cost, growth = figures["workflow_cost"], figures["workflow_growth"]
    yield Target("CPU a node over the saver's", over(cost["workflow"], cost["saver"]), 3, 1)
    yield Target(
        "CPU a node at 1,000 steps over that at 100", over(growth["many"], growth["few"]), 1.5
    )
    for kind, row in figures["workflow_storage"].items():
        name = f"Stored for a chat of 200 turns over the saver's, with {kind.lower()}"
        yield Target(name, [row["workflow kb"] / row["saver kb"]], 0.1, 3)


def backlog_targets(figures: Figures) -> Iterator[Target]:
    queue, sharing = figures["merge_queue"], figures["shared_changelog"]
    over_bound = [seconds / queue["bound"][0] for seconds in queue["green"]]
    yield Target("24 tasks with a check and a guard, over the bound", over_bound, 3, 1)
    name = "The same where one patch in eight turns the guard red, over all green"
    yield Target(name, over(queue["red"], queue["green"]), 1.6)
    yield Target("Of 16 tasks that share a changelog, landed", sharing["landed"], 16, 0, True)
    yield Target("Their turns", sharing["turns"], 20, 0)
    yield Target("Their turns at once", sharing["at once"], 8, 0, True)


class Handoff(NamedTuple):
    """One way to set up one library. `ms` and `kb` are by the number of handoffs."""

    library: str
    variant: str
    setting: str
    is_durable: bool
    ms: dict[str, Samples]
    kb: dict[str, float | None]
    gave_up_at: dict[str, int | None]

    @property
    def median_ms(self) -> float:
        """In the longer run."""
        return median(self.ms["1000"])


def handoffs(figures: Figures) -> Iterator[Handoff]:
    for library, variants in figures["peer_handoffs"].items():
        for variant, by_count in variants.items():
            first = {count: answers[0] for count, answers in by_count.items()}
            yield Handoff(
                library,
                variant,
                setting=first["200"]["setting"] + ", in memory" * variant.endswith("in memory"),
                is_durable=first["200"]["durable"],
                ms={count: [each["cpu_ms"] for each in by_count[count]] for count in by_count},
                kb={count: each["bytes"] and each["bytes"] / 1000 for count, each in first.items()},
                gave_up_at={count: each.get("gave_up_at") for count, each in first.items()},
            )

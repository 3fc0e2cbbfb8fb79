"""CPU and bytes a turn, as a run grows. Exits 1 if either grows more than 1.5 times.

Each task is one worker turn with a 500-byte output and one review, at 8 lanes, on SQLite, with a
checkpoint after every node. Each task depends on the one 16 places before it.
"""

import argparse
import random
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from handrail import Goal, Limits, Role, Task, Team, Turn, Verdict

MOST_GROWTH = 1.5


def write(turn: Turn) -> str:
    with turn.reserve(tokens=200) as charge:
        charge.settle(tokens=150)
    return random.Random(turn.handoff.task_id).randbytes(250).hex()


TEAM = Team(
    [
        Role(id="writer", agent=write),
        Role(id="critic", agent=lambda turn: Verdict(approved=True), lane="reviewer"),
    ],
    Limits(max_children=8, max_tokens=10**9),
)


def goal_of(count: int) -> Goal:
    tasks = [
        Task(id=f"t{n}", brief=f"Write part {n}", after=[f"t{n - 16}"] if n >= 16 else [])
        for n in range(count)
    ]
    return Goal(id="growth", tasks=tasks)


def measure(count: int) -> tuple[float, float]:
    """Milliseconds of CPU a turn, in all threads, and bytes of database a turn."""
    goal = goal_of(count)
    with TemporaryDirectory() as folder:
        db = Path(folder, "runs.db")
        began = time.process_time()
        result = TEAM.run(goal, db)
        cpu = time.process_time() - began
        assert result.status == "done"
        return 1000 * cpu / result.spend.steps, db.stat().st_size / result.spend.steps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[100, 1000], help="task counts")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    measure(10)  # imports and caches
    # Sizes take turns, so that a busy spell of the machine falls on all of them.
    rounds = [[measure(size) for size in options.sizes] for _ in range(options.rounds)]
    medians = []
    print("| Tasks | CPU ms a turn, median (range) | KB a turn |\n|---|---|---|")
    for size, samples in zip(options.sizes, zip(*rounds, strict=True), strict=True):
        cpu, stored = zip(*samples, strict=True)
        medians.append((median(cpu), median(stored)))
        spread = f"{min(cpu):.1f} to {max(cpu):.1f}"
        print(f"| {size:,} | {median(cpu):.1f} ({spread}) | {median(stored) / 1000:.1f} |")
    growth = [last / first for first, last in zip(medians[0], medians[-1], strict=True)]
    print(f"| Growth | {growth[0]:.2f} | {growth[1]:.2f} |")
    return int(max(growth) > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())

"""Seconds to open a long run and read the state at its middle. Exits 1 if that takes 2 s or more.

The run is that of `growth.py`. Each round is a new process, timed from after its imports.
A step costs most just before one of LangGraph's snapshots, and least just after. At 10,000 steps
one falls on the middle, so the step a little before it is held to the target too.
"""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from growth import TEAM, goal_of

MOST_SECONDS = 2


def jump(db: Path, step: int) -> float:
    began = time.perf_counter()
    state = TEAM.open("long", db).at(step)
    assert state.step == step and state.tasks["t0"].status == "accepted"
    return time.perf_counter() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="?", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    steps, medians = options.steps, {}
    middle = steps // 2 - 20, steps // 2
    with (
        TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        db = Path(folder, "runs.db")
        assert TEAM.run(goal_of(steps // 2), db, "long").spend.steps == steps
        print("| Step | Seconds, median (range) |\n|---|---|")
        for step in (*middle, steps - 20):
            taken = [fresh.submit(jump, db, step).result() for _ in range(options.rounds)]
            medians[step] = median(taken)
            print(f"| {step:,} | {median(taken):.2f} ({min(taken):.2f} to {max(taken):.2f}) |")
    return int(max(medians[step] for step in middle) >= MOST_SECONDS)


if __name__ == "__main__":
    sys.exit(main())

"""`make soak`: simulated nights, and then real kills. Give other counts as the two arguments."""

import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from handrail.testing import BrokenPromise, simulate
from tests.soak.kills import survive_kills


def night(seed):
    try:
        tally = simulate(seeds=[seed])
    except BrokenPromise as broken:
        print(f"seed {seed}: {broken}", flush=True)
        return Counter(broken=1)
    counts = Counter(nights=1, turns=tally.turns, kills=tally.kills, undone=tally.entries["undone"])
    return counts + Counter({f"ended {name}": count for name, count in tally.endings.items()})


def killed_run(seed):
    with tempfile.TemporaryDirectory() as folder:
        try:
            return survive_kills(Path(folder), seed, most=5)
        except AssertionError:
            print(f"kills, seed {seed}:\n{traceback.format_exc()}", flush=True)
            return Counter(broken=1, kills=1)


def main(nights=10_000, kills=200):
    os.environ |= {"GIT_CONFIG_GLOBAL": os.devnull, "LANGSMITH_TRACING": "false"}
    simulated, real, began = Counter(), Counter(), time.monotonic()
    with ProcessPoolExecutor() as pool:
        for done, counts in enumerate(pool.map(night, range(nights), chunksize=20), start=1):
            simulated += counts
            if done % 500 == 0:
                print(f"{done:,} of {nights:,} nights, {simulated['broken']} broken", flush=True)
        print(f"Simulated, in {time.monotonic() - began:.0f} s: {dict(simulated)}", flush=True)
        began, seed = time.monotonic(), 0
        while real["kills"] < kills:
            real = sum(pool.map(killed_run, range(seed, seed := seed + os.cpu_count())), real)
        print(f"Real, in {time.monotonic() - began:.0f} s: {dict(real)}")
    return simulated["broken"] + real["broken"]


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))

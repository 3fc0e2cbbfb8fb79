"""The same work on handrail and on its peers. Each measure is one process of `benchmarks.peers`."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.lanes import AT_ONCE, MEAN_SECONDS
from benchmarks.peers.__main__ import PEERS
from benchmarks.shapes import SHAPES, lower_bound, tasks_of
from benchmarks.work import LANES

COUNTS = (200, 1000)
MOST_SECONDS = 60
CAP_TOKENS = 5000
LOOP = {"most_seconds": 20, "most_calls": 2000}
PEERS_SHAPES = [shape for shape in SHAPES if shape != "shared-files"]

_ROOT = Path(__file__).parents[1]
_ROUNDS, _SECONDS_WORTH_REPEATING = 3, 30


def peer_handoffs() -> dict[str, Any]:
    """By peer, variant and count, the answers of each round. The peers take turns."""
    cases = [(peer, variant, True) for peer in PEERS for variant in ("default", "lean")]
    cases += [("handrail", variant, False) for variant in ("default", "lean")]
    found: dict[str, Any] = {}
    too_slow = set()
    for _ in range(_ROUNDS):
        for peer, variant, has_db in cases:
            for count in COUNTS:
                if (case := (peer, variant, has_db, count)) in too_slow:
                    continue
                began = time.monotonic()
                given = {"variant": variant, "has_db": has_db, "most_seconds": MOST_SECONDS}
                answer = _ask(peer, "handoffs", count=count, **given)
                name = variant if has_db else f"{variant} in memory"
                row = found.setdefault(peer, {}).setdefault(name, {})
                row.setdefault(str(count), []).append(answer)
                if time.monotonic() - began > _SECONDS_WORTH_REPEATING:
                    too_slow.add(case)
    return found


def peer_conduct() -> dict[str, Any]:
    def conduct(peer: str) -> dict[str, Any]:
        return {
            "makespan": {shape: _makespan(peer, shape) for shape in PEERS_SHAPES},
            "loop": _ask(peer, "loop", **LOOP),
            "cap": _ask(peer, "cap", tokens=CAP_TOKENS, lanes=LANES),
        }

    with ThreadPoolExecutor(AT_ONCE) as pool:
        return dict(zip(PEERS, pool.map(conduct, PEERS), strict=True))


def _makespan(peer: str, shape: str) -> dict[str, Any]:
    tasks = tasks_of(shape, 0, MEAN_SECONDS)
    answer = _ask(peer, "makespan", lanes=LANES, tasks=tasks)
    if "seconds" in answer:
        answer["ratio"] = answer["seconds"] / lower_bound(tasks, LANES)
    return answer


def _ask(peer: str, measure: str, **arguments: object) -> dict[str, Any]:
    python = sys.executable if peer == "handrail" else _ROOT / ".services/peers/bin/python"
    ran = subprocess.run(
        [python, "-m", "benchmarks.peers", peer, measure],
        input=json.dumps(arguments),
        cwd=_ROOT,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, f"{peer} {measure}: {ran.stderr}"
    return dict(json.loads(ran.stdout.splitlines()[-1]))

"""Take the measures, and write docs/performance.md, its plot and the README's headline."""

import argparse
import json
import time
from pathlib import Path

from benchmarks.comparison import peer_conduct, peer_handoffs
from benchmarks.cost import cost, growth
from benchmarks.lanes import makespan, width
from benchmarks.large_run import large_run
from benchmarks.repository import repository

PARTS = {
    part.__name__: part
    for part in (cost, growth, makespan, width, repository, large_run, peer_handoffs, peer_conduct)
}
KEPT = Path(__file__).parents[1] / ".services/figures"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="*", choices=PARTS, default=PARTS, help="keep the rest")
    KEPT.mkdir(parents=True, exist_ok=True)
    for name in parser.parse_args().only:
        began = time.monotonic()
        (KEPT / f"{name}.json").write_text(json.dumps(PARTS[name]()))
        print(f"{name}: measured in {time.monotonic() - began:.0f} s", flush=True)
    if missing := [name for name in PARTS if not (KEPT / f"{name}.json").exists()]:
        raise SystemExit(f"The page is not written, as it still needs {', '.join(missing)}.")
    # A process that measures starts with this one's peak memory, which the plot's imports raise.
    from benchmarks.page import write_page

    write_page({name: json.loads((KEPT / f"{name}.json").read_text()) for name in PARTS})


if __name__ == "__main__":
    main()

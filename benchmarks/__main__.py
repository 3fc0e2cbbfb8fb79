"""Take the measures, and write the figures of the docs and the README."""

import argparse
import json
import time
from pathlib import Path

from benchmarks.backlog import merge_queue, shared_changelog
from benchmarks.calls.added_time import added_time
from benchmarks.calls.bill import bill_over_cap
from benchmarks.calls.conversations import paid_twice, stored_calls
from benchmarks.calls.tight_cap import tight_cap
from benchmarks.comparison import peer_conduct, peer_handoffs
from benchmarks.cost import cost, growth
from benchmarks.lanes import makespan, width
from benchmarks.large_run import large_run
from benchmarks.machines import machines
from benchmarks.repository import repository
from benchmarks.workflow import workflow_cost, workflow_growth, workflow_storage

OF_ONE_MACHINE = (cost, growth, makespan, width, repository, large_run, peer_handoffs, peer_conduct)
OF_CALLS = (bill_over_cap, tight_cap, paid_twice, added_time, stored_calls)
OF_WORKFLOWS = (workflow_cost, workflow_growth, workflow_storage)
OF_BACKLOGS = (merge_queue, shared_changelog)
_ALL = (*OF_ONE_MACHINE, *OF_CALLS, *OF_WORKFLOWS, *OF_BACKLOGS, machines)
PARTS = {part.__name__: part for part in _ALL}
KEPT = Path(__file__).parents[1] / ".services/figures"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="*", choices=PARTS, default=PARTS, help="keep the rest")
    KEPT.mkdir(parents=True, exist_ok=True)
    for name in parser.parse_args().only:
        began = time.monotonic()
        (KEPT / f"{name}.json").write_text(json.dumps(PARTS[name]()))
        print(f"{name}: measured in {time.monotonic() - began:.0f} s", flush=True)
    # A process that measures starts with this one's peak memory, which the plot's imports raise.
    from benchmarks import page

    figures = {file.stem: json.loads(file.read_text()) for file in KEPT.glob("*.json")}
    if "machines" in figures:
        page.write_deployment(figures["machines"])
    for parts, write, place in (
        (OF_ONE_MACHINE, page.write_page, "Most of docs/performance.md"),
        (OF_CALLS, page.write_calls, "The section on model calls"),
        (OF_WORKFLOWS, page.write_workflow, "The section on your own graph"),
        (OF_BACKLOGS, page.write_backlog, "The section on a backlog"),
    ):
        if missing := [part.__name__ for part in parts if part.__name__ not in figures]:
            print(f"{place} is left as it is, for want of {', '.join(missing)}.")
        else:
            write(figures)


if __name__ == "__main__":
    main()

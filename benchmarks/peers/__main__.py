"""Take one measure of one peer. Reads JSON arguments on stdin, and prints one JSON object."""

import argparse
import json
import sys
from importlib import import_module
from importlib.metadata import version

from .measures import cap, handoffs, loop, makespan
from .peer import Peer

PEERS = (
    "handrail",
    "autogen-agentchat",
    "langgraph-send",
    "langgraph-supervisor",
    "langgraph-swarm",
    "openai-agents",
    "pydantic-ai",
)
MEASURES = {measure.__name__: measure for measure in (handoffs, makespan, loop, cap)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("measure", choices=MEASURES)
    chosen = parser.parse_args()
    arguments = json.load(sys.stdin)
    peer: Peer = import_module(f".{chosen.peer.replace('-', '_')}", __package__).PEER
    answer = MEASURES[chosen.measure](peer, **arguments)
    print(json.dumps({"version": version(peer.package), **answer}))


if __name__ == "__main__":
    main()

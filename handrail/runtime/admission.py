"""Decide when each node of a workflow may start: once the run goes on, and a lane is free."""

from collections import defaultdict, deque
from concurrent.futures import Future

from handrail.agents.recorder import RunningNode


class Admission:
    """The nodes that wait to start, and the lanes of those that have. Its caller holds a lock.

    A node that has invoked a subgraph only waits for it. So it lends its lane to one of that
    subgraph's nodes at a time, and even one lane is enough for a graph of any depth.
    """

    def __init__(self, lanes: int) -> None:
        self._free, self._is_open, self._is_closed = lanes, False, False
        self._waiting: defaultdict[RunningNode | None, deque[tuple[RunningNode, Future[bool]]]]
        self._waiting = defaultdict(deque)
        self._with_lanes: set[RunningNode] = set()
        self._borrowers: dict[RunningNode | None, RunningNode] = {}
        """By the node that has lent its lane."""

    def ask(self, node: RunningNode) -> Future[bool]:
        """Return a future that says whether the node may start. Call `leave` in either case."""
        self._waiting[node.parent].append((node, answer := Future[bool]()))
        self._admit()
        return answer

    def leave(self, node: RunningNode) -> None:
        if node in self._with_lanes:
            self._with_lanes.remove(node)
            self._free += 1
        elif self._borrowers.get(node.parent) is node:
            del self._borrowers[node.parent]
        elif queue := self._waiting.get(node.parent):  # it may have been cancelled in the queue
            self._waiting[node.parent] = deque(each for each in queue if each[0] is not node)
        self._admit()

    def set_open(self, is_open: bool) -> None:
        self._is_open = is_open
        self._admit()

    def close(self) -> None:
        """Refuse every node that waits, and every node that asks from now on."""
        self._is_closed = True
        self._admit()

    def _admit(self) -> None:
        for parent, queue in list(self._waiting.items()):
            while queue and (self._is_closed or (self._is_open and self._take_lane(queue[0][0]))):
                queue.popleft()[1].set_result(not self._is_closed)
            if not queue:
                del self._waiting[parent]

    def _take_lane(self, node: RunningNode) -> bool:
        if node.parent and node.parent.id and node.parent not in self._borrowers:
            self._borrowers[node.parent] = node
        elif self._free:
            self._with_lanes.add(node)
            self._free -= 1
        else:
            return False
        return True

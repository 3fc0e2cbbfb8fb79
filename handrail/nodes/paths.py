"""How long the run must still take once a task starts. The longest goes first."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from statistics import fmean

from handrail.state import Task
from handrail.state.scopes import overlapping_pairs

# Past this, only equal globs count as overlapping. That can cost time, and never safety.
_MOST_PAIRS = 50_000


def dependants_of(ordered: Sequence[Task]) -> dict[str, list[str]]:
    dependants: dict[str, list[str]] = {task.id: [] for task in ordered}
    for task in ordered:
        for needed in dict.fromkeys(task.after):
            if needed in dependants:
                dependants[needed].append(task.id)
    return dependants


def longest_paths(ordered: Sequence[Task]) -> dict[str, float]:
    """Of tasks in task order. One with no estimate takes the mean of the others', or else 1.

    Tasks whose `writes` overlap wait for each other as if they depended on each other, in the
    order that their dependencies alone would give them.
    """
    usual = fmean([task.estimate for task in ordered if task.estimate is not None] or [1])
    seconds = {task.id: usual if task.estimate is None else task.estimate for task in ordered}
    dependants = dependants_of(ordered)
    paths: dict[str, float] = {}

    def after_it(task: Task) -> float:
        return max((paths[later] for later in dependants[task.id]), default=0)

    last_first = ordered[::-1]
    for task in last_first:
        paths[task.id] = seconds[task.id] + after_it(task)
    rivals = _Rivals(ordered)
    for task in sorted(last_first, key=lambda task: paths[task.id]):
        paths[task.id] = seconds[task.id] + max(after_it(task), rivals.longest(task.writes))
        rivals.add(task.writes, paths[task.id])
    return paths


class _Rivals:
    """The longest path so far among the tasks that could write the same file as a given one.

    Of two globs that overlap, the rarer keeps both up to date. So a thousand tasks that share
    `src/**` do not each look at a thousand files under it.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        uses = Counter(glob for task in tasks for glob in task.writes)
        self._commoner: defaultdict[str, list[str]] = defaultdict(list)
        for pair in islice(overlapping_pairs(task.writes for task in tasks), _MOST_PAIRS):
            rarer, commoner = sorted(pair, key=uses.__getitem__)
            self._commoner[rarer].append(commoner)
        self._own: defaultdict[str, float] = defaultdict(float)
        self._with_rarer: defaultdict[str, float] = defaultdict(float)

    def longest(self, globs: list[str]) -> float:
        commoner = (self._own[other] for glob in globs for other in self._commoner[glob])
        return max([0, *commoner, *(self._with_rarer[glob] for glob in globs)])

    def add(self, globs: list[str], path: float) -> None:
        for glob in globs:
            self._own[glob] = path
            for each in (glob, *self._commoner[glob]):
                self._with_rarer[each] = max(self._with_rarer[each], path)

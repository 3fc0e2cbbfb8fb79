"""From the state's JSON to its records: afresh, or once for all the nodes of a lap."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from handrail.state.arrivals import Arrival, read_arrival
from handrail.state.frontier import Lease, Progress
from handrail.state.goal import Goal, Task
from handrail.state.limits import Limits
from handrail.state.record import Json
from handrail.state.spend import Spend

T = TypeVar("T")
Parser = Callable[[Json], T]


class Parsers(NamedTuple):
    goal: Parser[Goal]
    limits: Parser[Limits]
    spend: Parser[Spend]
    arrival: Parser[Arrival]
    leases: Parser[dict[str, Lease]]
    task: Parser[Task]
    progress: Parser[Progress]


def _each(parse: Parser[T]) -> Parser[dict[str, T]]:
    return lambda stored: {key: parse(record) for key, record in stored.items()}


def _once(parse: Parser[T], most: int = 8) -> Parser[T]:
    """By identity, since no reducer changes a record in place."""
    known: dict[int, tuple[Json, T]] = {}  # holding the record keeps its id from being reused

    def parsed(stored: Json) -> T:
        if (found := known.get(id(stored))) is None:
            if len(known) >= most:
                known.clear()
            known[id(stored)] = found = stored, parse(stored)
        return found[1]

    return parsed


AFRESH = Parsers(
    goal=Goal.model_validate,
    limits=Limits.model_validate,
    spend=Spend.model_validate,
    arrival=read_arrival,
    leases=_each(Lease.model_validate),
    task=Task.model_validate,
    progress=Progress.model_validate,
)
ONCE = Parsers(
    goal=_once(AFRESH.goal),
    limits=_once(AFRESH.limits),
    spend=_once(AFRESH.spend),
    arrival=_once(AFRESH.arrival),
    leases=_once(_each(_once(Lease.model_validate, 4096))),
    task=_once(AFRESH.task, 1024),
    progress=_once(AFRESH.progress, 1024),
)

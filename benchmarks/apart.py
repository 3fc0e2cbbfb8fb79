"""Each measurement has a new process, so that none inherits the heap or the caches of another."""

from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, TypeVar

T = TypeVar("T")


def apart(measure: Callable[..., T], *arguments: object) -> T:
    return each_apart(measure, [arguments])[0]


def each_apart(
    measure: Callable[..., T], argument_lists: Iterable[tuple[Any, ...]], at_once: int = 1
) -> list[T]:
    with ProcessPoolExecutor(at_once, get_context("spawn"), max_tasks_per_child=1) as pool:
        futures = [pool.submit(measure, *arguments) for arguments in argument_lists]
        return [future.result() for future in futures]


def by_name(rounds: Iterable[dict[str, T]]) -> dict[str, list[T]]:
    """From the figures of each round to the samples of each figure."""
    rounds = list(rounds)
    return {name: [each[name] for each in rounds] for name in rounds[0]}

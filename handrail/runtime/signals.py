"""Ctrl-C and SIGTERM, turned into an orderly stop."""

import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

_ORDERLY = 2  # a third signal acts as it would have, in case the driver itself is stuck


@contextmanager
def calling_on_signals(
    stop: Callable[[], None], insist_on: Collection[signal.Signals] = ()
) -> Iterator[list[int]]:
    """Gives the signals caught. One that the program handles or ignores itself is left alone."""
    caught: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    before = {
        number: handler
        for number in ((signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main else ())
        if (handler := signal.getsignal(number)) in (signal.SIG_DFL, signal.default_int_handler)
        or number in insist_on
    }

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def catch(number: int, _: object) -> None:
        caught.append(number)
        if len(caught) > _ORDERLY:
            restore()
            signal.raise_signal(number)
        stop()

    for number in before:
        signal.signal(number, catch)
    try:
        yield caught
    finally:
        restore()

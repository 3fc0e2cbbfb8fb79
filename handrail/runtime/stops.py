"""How often a driver has been told to stop. Once starts nothing new, and twice ends what runs."""

import math
from collections.abc import Callable

from handrail.threads import Leash


class Stops:
    def __init__(self, leash: Leash, now: Callable[[], float], stored: Callable[[], int]) -> None:
        """`stored` counts those that other processes have asked for."""
        self._leash, self._now, self._stored = leash, now, stored
        self._own = self._from_afar = 0
        self._since = math.inf

    def add(self) -> None:
        """It takes no lock, so a signal handler may call it."""
        self._own += 1

    def look(self) -> None:
        self._from_afar = self._stored()

    @property
    def once(self) -> bool:
        """The grace begins when this is first seen to be true."""
        is_told = bool(self._own or self._from_afar)
        if is_told and not self._leash.is_stopping:
            self._since = self._now()
            self._leash.warn()
        return is_told

    @property
    def twice(self) -> bool:
        return self._own + self._from_afar > 1

    def left_of(self, grace_seconds: float) -> float:
        return self._since + grace_seconds - self._now()

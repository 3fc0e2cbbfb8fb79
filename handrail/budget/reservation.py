"""The context manager that `turn.reserve` returns."""

import asyncio
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Self

from handrail.budget.budget import Account, Hold, Want
from handrail.models import Usage
from handrail.models.spend import dollars
from handrail.threads import spawn

enclosing_reservations: ContextVar[tuple["Reservation", ...]] = ContextVar(
    "handrail_reservations", default=()
)
"""The reservations whose `with` this code began in. A thread or a process may outlive them."""


def is_reserved(reservations: Iterable["Reservation"] | None = None) -> bool:
    """Return whether a `with` is still open, so that a model call must not be charged again."""
    given = enclosing_reservations.get() if reservations is None else reservations
    return any(each.is_entered for each in given)


class Reservation:
    """Budget that is set aside for one model call.

    Enter it with `with` or `async with` before the call, and call `settle` afterwards. A
    reservation that is never settled is charged in full.
    """

    def __init__(self, account: Account, want: Want, usd_per_token: float | None = None) -> None:
        self._account, self._want, self._usd_per_token = account, want, usd_per_token
        self._hold: Hold | None = None
        self.is_settled = self.is_entered = False

    @property
    def granted(self) -> Hold:
        if self._hold is None:
            raise RuntimeError(
                "this reservation is not open: use it as `with turn.reserve(...) as charge:`"
            )
        return self._hold

    def settle(self, tokens: int | None = None, usd: float | None = None) -> None:
        """Charge what the call really used, and refund the rest of the reservation.

        Args:
            tokens: The tokens used. By default, the tokens that were reserved.
            usd: The dollars spent. By default, the dollars that were reserved or, if none were
                given, the tokens at the role's price.

        Raises:
            RuntimeError: If it is called twice, or outside the reservation's `with` block.
        """
        reserved = self.granted.usage
        if self.is_settled:
            raise RuntimeError("this reservation is closed: settle it once, inside its `with`")
        tokens = reserved.tokens if tokens is None else tokens
        if usd is None:
            usd = reserved.usd if self._usd_per_token is None else tokens * self._usd_per_token
        self.close(Usage(tokens=tokens, usd=dollars(usd)))

    def take(self) -> Self:
        """Reserve, waiting if other turns' refunds could make room. With no room, end the turn.

        On an event loop it never waits. Use `atake` there.
        """
        while not self.take_or_wait():
            pass
        return self

    async def atake(self) -> Self:
        while not await self.atake_or_wait():
            pass
        return self

    def take_or_wait(self) -> bool:
        """Reserve and return True, or wait until another try is worthwhile and return False."""
        # Never block an event loop: the turns that would refund may be running on it.
        if not (is_taken := self._try(patient=not _on_event_loop())):
            self._account.wait(self._want)
        return is_taken

    async def atake_or_wait(self) -> bool:
        if not (is_taken := self._try(patient=True)):
            await asyncio.wrap_future(spawn(lambda: self._account.wait(self._want)))
        return is_taken

    def close(
        self, usage: Usage | None = None, note: str = "", *, is_repeated: bool = True
    ) -> Usage:
        self.is_settled = True
        return self._account.settle(self.granted, usage, note, is_repeated=is_repeated)

    def __enter__(self) -> Self:
        return self.take()._entered()

    def __exit__(self, *_: object) -> None:
        self.is_entered = False
        enclosing_reservations.set(tuple(r for r in enclosing_reservations.get() if r is not self))
        self.close()

    async def __aenter__(self) -> Self:
        return (await self.atake())._entered()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def _try(self, *, patient: bool) -> bool:
        self._hold, self.is_settled = self._account.reserve(self._want, patient=patient), False
        return self._hold is not None

    def _entered(self) -> Self:
        self.is_entered = True
        enclosing_reservations.set((*enclosing_reservations.get(), self))
        return self


def _on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True

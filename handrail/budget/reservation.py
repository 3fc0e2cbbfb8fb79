"""What `turn.reserve` returns."""

import asyncio
from typing import Self

from handrail.budget.account import Account, Hold, Want
from handrail.state import Usage
from handrail.threads import spawn


class Reservation:
    """Enter it before a model call, and settle it after. Unsettled, it counts in full."""

    def __init__(self, account: Account, want: Want) -> None:
        self._account, self._want = account, want
        self._hold: Hold | None = None
        self._is_settled = False

    @property
    def output_tokens(self) -> int:
        """For a chat model: how long a reply was granted."""
        return self._entered().output_tokens

    def settle(self, tokens: int | None = None, usd: float | None = None) -> None:
        """Say what the call really used. A figure that is left out counts as it was reserved."""
        hold = self._entered()
        if self._is_settled:
            raise RuntimeError("this reservation is closed: settle it once, inside its `with`")
        usage = Usage(
            tokens=hold.usage.tokens if tokens is None else tokens,
            usd=hold.usage.usd if usd is None else usd,
        )
        self._is_settled = True
        self._account.settle(hold, usage)

    def __enter__(self) -> Self:
        # Blocking an event loop would stop the very turns whose refunds are awaited.
        while not self._take(patient=not _on_event_loop()):
            self._account.wait(self._want)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_settled = True
        self._account.settle(self._entered(), None)

    async def __aenter__(self) -> Self:
        while not self._take(patient=True):
            await asyncio.wrap_future(spawn(lambda: self._account.wait(self._want)))
        return self

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def _take(self, *, patient: bool) -> bool:
        self._hold, self._is_settled = self._account.reserve(self._want, patient=patient), False
        return self._hold is not None

    def _entered(self) -> Hold:
        if self._hold is None:
            raise RuntimeError("use it as `with turn.reserve(...) as charge:`")
        return self._hold


def _on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True

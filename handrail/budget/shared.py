"""A run's budget in a worker process, while other workers spend from it too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from handrail.budget.budget import Budget
from handrail.errors import StorageError
from handrail.models import Limits, Usage
from handrail.store import Payer, Store
from handrail.store.workers import ACTIVE_STAGES, OrderStage

_POLL_SECONDS = 0.25


class SharedBudget(Budget):
    """A `Budget` that reads the journal again before each decision."""

    def __init__(self, store: Store, run_id: str, limits: Limits) -> None:
        self.orders, self.payloads = store.orders(run_id), store.payloads(run_id)
        self._last_charge = self._last_terms = 0
        super().__init__(store.journal(run_id), limits)

    @contextmanager
    def up_to_date(self) -> Iterator[None]:
        with self.changed, self.journal.transaction():
            self._catch_up()
            ours = {payer.ticket for payer in self.accounts.values()}
            self.held_elsewhere = [
                each for each in self.journal.reserved() if each.payer.ticket not in ours
            ]
            yield

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while True:
            with self.up_to_date():
                if condition():
                    return
            self.changed.wait(_POLL_SECONDS)

    def reserve(self, payer: Payer, usage: Usage) -> int:
        self.require_order(payer.ticket, *ACTIVE_STAGES)
        return super().reserve(payer, usage)

    def set_stuck(self, reservation: int, *, is_stuck: bool) -> None:
        # Without this, turns on two workers could wait for each other's refunds for ever.
        self.journal.set_stuck(reservation, is_stuck=is_stuck)

    def require_order(self, ticket: str, *stages: OrderStage) -> None:
        if not (order := self.orders.find(ticket)) or order.stage not in stages:
            raise StorageError("the turn has been taken from this worker")

    def _count_own(self, payer: Payer, usage: Usage) -> None:
        """Do nothing: `_catch_up` counts this worker's charges together with all the others."""

    def _catch_up(self) -> None:
        for charge in self.journal.charges(after=self._last_charge):
            self._count(charge.task_id, charge.role, charge.usage)
            self._last_charge = charge.number
        # A resume may change the caps while a turn runs on.
        for terms in self.payloads.listed("terms", after=self._last_terms):
            self.limits = Limits.model_validate(terms.label.get("limits", {}))
            self._last_terms = terms.number

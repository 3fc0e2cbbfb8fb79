"""The database of runs: their checkpoints, journals and locks, in SQLite or Postgres."""

from handrail.store.drivers import Driver
from handrail.store.journal import Journal, Payer
from handrail.store.store import Store, StoredRun, StoreRef

__all__ = ["Driver", "Journal", "Payer", "Store", "StoreRef", "StoredRun"]

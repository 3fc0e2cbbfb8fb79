"""Where runs are kept: LangGraph's checkpoints, and beside them the journal and the lock."""

from handrail.store.drivers import Driver
from handrail.store.journal import Journal, Payer
from handrail.store.place import Place
from handrail.store.sqlite import Database, Store, StoredRun

__all__ = ["Database", "Driver", "Journal", "Payer", "Place", "Store", "StoredRun"]

"""Where runs are kept: LangGraph's checkpoints, and beside them the journal and the lock."""

from handrail.store.journal import Journal, Payer
from handrail.store.sqlite import Database, Store

__all__ = ["Database", "Journal", "Payer", "Store"]

"""Where runs are kept, before it is opened."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from handrail.address import Address
from handrail.store.store import Store


@dataclass(frozen=True)
class Place:
    where: Address | Store
    """A database, which is open only while it is used, or a store in memory."""

    @contextmanager
    def open(self, *, create: bool = False, read_only: bool = False) -> Iterator[Store]:
        if isinstance(self.where, Store):
            yield self.where
        else:
            with closing(Store(self.where, create=create, read_only=read_only)) as store:
                yield store

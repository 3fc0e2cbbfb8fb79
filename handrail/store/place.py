"""Where runs are kept, before it is opened."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from handrail.store.sqlite import Store


@dataclass(frozen=True)
class Place:
    where: Path | Store
    """A file, which is open only while it is used, or a store in memory."""

    @contextmanager
    def open(self, *, create: bool = False) -> Iterator[Store]:
        if isinstance(self.where, Store):
            yield self.where
        else:
            with closing(Store(self.where, create=create)) as store:
                yield store

"""Packing the rows of one step into forward passes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Protocol, TypeVar


class Packable(Protocol):
    @property
    def kind(self) -> Hashable:
        """Rows of different kinds cannot share a pass."""

    @property
    def length(self) -> int: ...


Row = TypeVar("Row", bound=Packable)


def pack_passes(rows: Iterable[Row], max_tokens: int) -> Iterator[list[Row]]:
    """Each row in one pass. No pass holds more than `max_tokens`, unless it is a single row.

    Rows of unlike lengths never share one: a mask would put the whole pass on attention's slowest kernel.
    """
    alike: dict[tuple[Hashable, int], list[Row]] = defaultdict(list)
    for row in rows:
        alike[row.kind, row.length].append(row)
    for (_, length), equals in alike.items():
        size = max(1, max_tokens // length)
        yield from (equals[start : start + size] for start in range(0, len(equals), size))

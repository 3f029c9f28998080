"""Packing the rows of one step into forward passes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Protocol, TypeVar

MAX_PADDING_TOKENS = 256
"""About what one more pass costs in overhead: padding is computed only where it is cheaper than that."""


class Packable(Protocol):
    @property
    def kind(self) -> Hashable:
        """Rows of different kinds cannot share a pass."""

    @property
    def length(self) -> int: ...


Row = TypeVar("Row", bound=Packable)


def pack_passes(rows: Iterable[Row], max_tokens: int) -> Iterator[list[Row]]:
    """Each row in one pass. No pass holds more than `max_tokens`, padding included, unless it is a single row."""
    kinds: dict[Hashable, list[Row]] = defaultdict(list)
    for row in rows:
        kinds[row.kind].append(row)
    for alike in kinds.values():
        current: list[Row] = []
        padding = 0
        for row in sorted(alike, key=lambda row: -row.length):
            if current:
                padding += current[0].length - row.length
                if padding > MAX_PADDING_TOKENS or (len(current) + 1) * current[0].length > max_tokens:
                    yield current
                    current, padding = [], 0
            current.append(row)
        yield current

"""Packing the rows of one step into forward passes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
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
    kinds: dict[Hashable, dict[int, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        kinds[row.kind][row.length].append(row)
    for lengths in kinds.values():
        passes: list[list[Row]] = []
        for length, equals in sorted(lengths.items(), reverse=True):
            size = max(1, max_tokens // length)
            for unpadded in (equals[start : start + size] for start in range(0, len(equals), size)):
                # Whole or not at all: any padding puts a pass on attention's slower, masked path.
                if passes and _is_worth_padding(passes[-1] + unpadded, max_tokens):
                    passes[-1] += unpadded
                else:
                    passes.append(unpadded)
        yield from passes


def _is_worth_padding(rows: Sequence[Packable], max_tokens: int) -> bool:
    tokens = len(rows) * rows[0].length
    return tokens <= max_tokens and tokens - sum(row.length for row in rows) <= MAX_PADDING_TOKENS

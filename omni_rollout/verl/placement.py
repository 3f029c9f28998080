"""Which replica gets each sample of a training step, so that groups stay together and the load stays even."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from cachetools import LRUCache, TTLCache

GROUP_SECONDS = 30
"""A group's samples are sent at once. One that is still short after this long without another will get no more."""
MOST_REMEMBERED = 10_000


@dataclass(frozen=True)
class StepShape:
    groups: int
    samples: int
    """In a group."""
    unit: int = 1
    """A group is cut only at multiples of this."""

    def pieces(self, index: int, replicas: int) -> list[int]:
        """The sizes into which the step's index-th group is cut. Only groups that cannot go round evenly are."""
        left_over = self.groups % replicas
        place = index % self.groups - (self.groups - left_over)
        units = self.samples // self.unit
        if place < 0 or units < 2:
            return [self.samples]
        sizes = [self.unit * share for share in _shares(units, min(units, _shares(replicas, left_over)[place]))]
        return [*sizes[:-1], self.samples - sum(sizes[:-1])]


@dataclass
class _Arriving:
    pieces: list[int]
    """The samples still to come for each. The first is being filled."""
    replica: str | None = None


class GroupPlacement:
    def __init__(self, shape: StepShape) -> None:
        self._shape = shape
        self._groups: TTLCache[tuple[str, str], _Arriving] = TTLCache(MOST_REMEMBERED, GROUP_SECONDS)
        self._groups_seen: LRUCache[str, int] = LRUCache(MOST_REMEMBERED)

    def place(self, step: str, prompt: str, in_flight: Mapping[str, int]) -> str:
        """The replica for the next sample of this prompt. `in_flight` has each replica that there is now."""
        if (group := self._groups.pop((step, prompt), None)) is None:
            index = self._groups_seen.get(step, 0)
            self._groups_seen[step] = index + 1
            group = _Arriving(self._shape.pieces(index, len(in_flight)))
        if (replica := group.replica) is None or replica not in in_flight:
            replica = group.replica = self._least_loaded(step, in_flight)
        group.pieces[0] -= 1
        if not group.pieces[0]:
            group = _Arriving(group.pieces[1:])
        if group.pieces:
            self._groups[step, prompt] = group
        return replica

    def _least_loaded(self, step: str, in_flight: Mapping[str, int]) -> str:
        """Several groups arrive at once, so a replica's load includes what it has been promised."""
        promised: Counter[str | None] = Counter()
        for (its_step, _), group in self._groups.items():
            promised[group.replica] += group.pieces[0] * (its_step == step)
        return min(in_flight, key=lambda replica: in_flight[replica] + promised[replica])


def _shares(total: int, count: int) -> list[int]:
    return [total // count + (index < total % count) for index in range(count)]

"""Which replica gets each sample of a training step, so that groups stay together and the load stays even."""

import time
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

from cachetools import LRUCache

GROUP_SECONDS = 30
"""A group's samples are sent at once. One that is still short after this long without another will get no more."""
MOST_STEPS = MOST_LOST_GROUPS = 10_000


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
    last_seen: float = 0.0


@dataclass
class _Lost:
    waiting: list[str] = field(default_factory=list)
    """For each sample that is to be sent again, the replica that lost it."""
    substitutes: dict[str, str] = field(default_factory=dict)


class GroupPlacement:
    def __init__(self, shape: StepShape) -> None:
        self._shape = shape
        self._groups: OrderedDict[tuple[str, str], _Arriving] = OrderedDict()
        """By step and prompt. The one that has been quiet for longest is first."""
        self._promised: Counter[tuple[str, str | None]] = Counter()
        """By step and replica. Several groups arrive at once, so a replica's load includes what is still to come."""
        self._groups_seen: LRUCache[str, int] = LRUCache(MOST_STEPS)
        self._lost: LRUCache[tuple[str, str], _Lost] = LRUCache(MOST_LOST_GROUPS)

    def take_back(self, step: str, prompt: str, replica: str) -> None:
        """A sample will come again. Counted twice, it would have its group cut in the wrong place."""
        self._lost.setdefault((step, prompt), _Lost()).waiting.append(replica)

    def place(self, step: str, prompt: str, in_flight: Mapping[str, int]) -> str:
        """The replica for the next sample of this prompt. `in_flight` has each replica that there is now."""
        self._forget_quiet_groups()
        if (lost := self._lost.get((step, prompt))) and lost.waiting:
            return self._substitute(step, prompt, lost.waiting.pop(), in_flight)
        if (step, prompt) in self._groups:
            group = self._take_out(step, prompt)
        else:
            index = self._groups_seen.get(step, 0)
            self._groups_seen[step] = index + 1
            group = _Arriving(self._shape.pieces(index, len(in_flight)))
        if (replica := group.replica) is None:
            replica = self._least_loaded(step, in_flight)
        elif replica not in in_flight:
            replica = self._substitute(step, prompt, replica, in_flight)
        group.replica = replica
        group.pieces[0] -= 1
        if not group.pieces[0]:
            group = _Arriving(group.pieces[1:])
        if group.pieces:
            group.last_seen = time.monotonic()
            self._groups[step, prompt] = group
            self._promised[step, group.replica] += group.pieces[0]
        return replica

    def _least_loaded(self, step: str, in_flight: Mapping[str, int]) -> str:
        return min(in_flight, key=lambda each: in_flight[each] + self._promised[step, each])

    def _substitute(self, step: str, prompt: str, replica: str, in_flight: Mapping[str, int]) -> str:
        """The same for all of a group's samples that were meant for that replica."""
        substitutes = self._lost.setdefault((step, prompt), _Lost()).substitutes
        if substitutes.get(replica) not in in_flight:
            substitutes[replica] = replica if replica in in_flight else self._least_loaded(step, in_flight)
        return substitutes[replica]

    def _take_out(self, step: str, prompt: str) -> _Arriving:
        group = self._groups.pop((step, prompt))
        self._promised[step, group.replica] -= group.pieces[0]
        if not self._promised[step, group.replica]:
            del self._promised[step, group.replica]
        return group

    def _forget_quiet_groups(self) -> None:
        while self._groups:
            key, group = next(iter(self._groups.items()))
            if group.last_seen > time.monotonic() - GROUP_SECONDS:
                return
            self._take_out(*key)


def _shares(total: int, count: int) -> list[int]:
    return [total // count + (index < total % count) for index in range(count)]

"""Waiting for room, in order of priority."""

import asyncio
import heapq
import itertools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from omni_rollout.base.errors import RolloutError

Item = TypeVar("Item")
Grant = TypeVar("Grant")


class AdmissionQueue(Generic[Item, Grant]):
    """`admit` grants the first item its room, or raises its refusal, or gives None to keep the whole queue waiting."""

    def __init__(self, admit: Callable[[Item], Grant | None], release: Callable[[Item, Grant], None]) -> None:
        self._admit, self._release = admit, release
        self._heap: list[tuple[Any, int, Item, asyncio.Future[Grant]]] = []
        self._arrivals = itertools.count()

    @property
    def waiting(self) -> list[tuple[Item, asyncio.Future[Grant]]]:
        return [(item, answer) for _, _, item, answer in self._heap if not answer.done()]

    async def acquire(self, priority: Any, item: Item) -> Grant:
        answer = asyncio.get_running_loop().create_future()
        heapq.heappush(self._heap, (priority, next(self._arrivals), item, answer))
        self.dispatch()
        try:
            return await answer
        except asyncio.CancelledError:
            if not answer.cancelled() and answer.exception() is None:
                self._release(item, answer.result())
            self.dispatch()
            raise

    def dispatch(self) -> None:
        """Call it whenever `admit` may have another answer."""
        while self._heap:
            _, _, item, answer = self._heap[0]
            if not answer.done():
                try:
                    if (grant := self._admit(item)) is None:
                        return
                    answer.set_result(grant)
                except RolloutError as refusal:
                    answer.set_exception(refusal)
            heapq.heappop(self._heap)


async def until(condition: Callable[[], Any], changed: asyncio.Event) -> None:
    while not condition():
        changed.clear()
        await changed.wait()

"""One call that answers everyone who is waiting for it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class SharedCall(Generic[T]):
    """Each caller gets a result that was begun after it asked. So any number of them at once cost two calls."""

    def __init__(self, call: Callable[[], Awaitable[T]]) -> None:
        self._call, self._turn = call, asyncio.Lock()
        self._next: asyncio.Task[T] | None = None

    async def __call__(self) -> T:
        if self._next is None:
            self._next = asyncio.create_task(self._call_in_turn())
        return await asyncio.shield(self._next)

    async def _call_in_turn(self) -> T:
        async with self._turn:
            self._next = None
            return await self._call()

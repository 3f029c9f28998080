"""Which requests run now, which wait, and which are turned away."""

import asyncio
import contextlib
import heapq
import itertools
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass, field

from omni_rollout.base.errors import InputError


@dataclass(eq=False)
class Call:
    """One caller's request. A group has several jobs under one call."""

    request_id: str
    priority: int
    interrupted: asyncio.Event = field(default_factory=asyncio.Event)
    running: set[str] = field(default_factory=set)


@dataclass(order=True)
class _Waiter:
    priority: int
    arrival: int
    call: Call = field(compare=False)
    cost: int = field(compare=False)
    key: str = field(compare=False)
    admitted: asyncio.Future[bool] = field(compare=False)


class Gate:
    def __init__(self) -> None:
        self.capacity = 0
        self.calls: dict[str, Call] = {}
        self.closed = False
        """While closed, new calls are interrupted as they arrive."""
        self._holds: set[str] = set()
        self._queue: list[_Waiter] = []
        self._arrivals = itertools.count()
        self._load = 0
        self._changed = asyncio.Event()

    @property
    def running(self) -> int:
        return sum(len(call.running) for call in self.calls.values())

    @property
    def waiting(self) -> int:
        return sum(not waiter.admitted.done() for waiter in self._queue)

    def is_held(self, reason: str) -> bool:
        return reason in self._holds

    def hold(self, reason: str) -> None:
        """Start nothing more until this reason is released."""
        self._holds.add(reason)
        self._changed.set()

    def release(self, reason: str) -> None:
        self._holds.discard(reason)
        self._dispatch()

    @contextlib.contextmanager
    def register(self, request_id: str, priority: int = 0) -> Iterator[Call]:
        if not isinstance(request_id, str) or not request_id:
            raise InputError(f"must be a non-empty string (got {request_id!r:.80})", "request_id")
        if request_id in self.calls:
            raise InputError(f"{request_id!r} is already in flight", "request_id")
        if not isinstance(priority, int):
            raise InputError(f"must be an integer (got {priority!r:.80})", "priority")
        call = self.calls[request_id] = Call(request_id, priority)
        if self.closed:
            call.interrupted.set()
        try:
            yield call
        finally:
            del self.calls[request_id]
            self._changed.set()

    @contextlib.asynccontextmanager
    async def slot(self, call: Call, cost: int) -> AsyncIterator[str | None]:
        """Wait for room, lowest priority number first. Gives the job's key, or None if it was interrupted first."""
        if call.interrupted.is_set():
            yield None
            return
        admitted = asyncio.get_running_loop().create_future()
        waiter = _Waiter(call.priority, next(self._arrivals), call, cost, uuid.uuid4().hex, admitted)
        heapq.heappush(self._queue, waiter)
        self._dispatch()
        try:
            yield waiter.key if await admitted else None
        finally:
            if waiter.key in call.running:
                call.running.remove(waiter.key)
                self._load -= cost
            self._dispatch()

    def interrupt(self, calls: Iterable[Call]) -> None:
        for call in calls:
            call.interrupted.set()
        for waiter in self._queue:
            if waiter.call.interrupted.is_set() and not waiter.admitted.done():
                waiter.admitted.set_result(False)
        self._dispatch()

    def interrupted_keys(self) -> list[str]:
        return [key for call in self.calls.values() if call.interrupted.is_set() for key in call.running]

    def fail_waiting(self, make_error: Callable[[], Exception]) -> None:
        for waiter in self._queue:
            if not waiter.admitted.done():
                waiter.admitted.set_exception(make_error())
        self._queue.clear()

    async def drained(self) -> None:
        """Until nothing runs, and nothing could start."""
        await self._until(lambda: not self._load and (bool(self._holds) or not self.calls))

    async def finished(self, calls: Iterable[Call]) -> None:
        for call in calls:
            await self._until(lambda call=call: self.calls.get(call.request_id) is not call)  # type: ignore[misc]

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def _dispatch(self) -> None:
        while self._queue:
            first = self._queue[0]
            if not first.admitted.done():
                # A job larger than the whole capacity runs alone.
                if self._holds or (self._load and self._load + first.cost > self.capacity):
                    break
                self._load += first.cost
                first.call.running.add(first.key)
                first.admitted.set_result(True)
            heapq.heappop(self._queue)
        self._changed.set()

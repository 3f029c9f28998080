"""Which requests run now, which wait, and which are turned away."""

import asyncio
import contextlib
import itertools
import uuid
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from omni_rollout.base.admission import AdmissionQueue, until
from omni_rollout.base.errors import InputError
from omni_rollout.server.lifecycle import Lifecycle

MOST_IN_A_TURN = 64
"""So that a stream of like jobs cannot keep the others waiting."""


@dataclass(eq=False)
class OpenRequest:
    """One caller's request. A group has several jobs under one call."""

    request_id: str
    priority: int
    purpose: str = "rollout"
    """Or `validation`."""
    step: int | None = None
    """The trainer's, if the request names it."""
    interrupted: asyncio.Event = field(default_factory=asyncio.Event)
    running: set[str] = field(default_factory=set)


@dataclass
class _Turn:
    """A place in the queue, which jobs of one shape share."""

    number: int
    joined: int = 0
    waiting: int = 0


class Gate:
    def __init__(self) -> None:
        self.life, self.capacity = Lifecycle(), 0
        self.calls: dict[str, OpenRequest] = {}
        self._queue = AdmissionQueue(self._admit, self._release)
        self._load = 0
        self._turns: dict[Hashable, _Turn] = {}
        self._turn_numbers = itertools.count()
        self._changed = asyncio.Event()
        self.listeners: list[Callable[[Lifecycle], None]] = []
        """They hear of each new state before any request does."""

    @property
    def running(self) -> int:
        return sum(len(call.running) for call in self.calls.values())

    @property
    def waiting(self) -> int:
        return len(self._queue.waiting)

    def enter(self, life: Lifecycle) -> None:
        self.life = life
        for listener in self.listeners:
            listener(life)
        self._dispatch()

    @contextlib.contextmanager
    def register(self, request_id: str, priority: int = 0) -> Iterator[OpenRequest]:
        self.life.check_accepts()
        if not isinstance(request_id, str) or not request_id:
            raise InputError(f"must be a non-empty string (got {request_id!r:.80})", "request_id")
        if request_id in self.calls:
            raise InputError(f"{request_id!r} is already in flight", "request_id")
        call = self.calls[request_id] = OpenRequest(request_id, priority)
        if self.life.cancelled:
            call.interrupted.set()
        try:
            yield call
        finally:
            del self.calls[request_id]
            self._changed.set()

    @contextlib.asynccontextmanager
    async def slot(self, call: OpenRequest, cost: int, room: int = 0, shape: Hashable = None) -> AsyncIterator[str]:
        """Wait for room, lowest priority number first. Gives the job's key, which is empty if it was interrupted.

        `room` is above `cost` for a job that others must be able to follow at once. A job with a `shape` waits
        right behind the others of that shape, so that they run together.
        """
        job = call, cost, max(cost, room)
        with self._turn_of(shape) as turn:
            key = "" if call.interrupted.is_set() else await self._queue.acquire((call.priority, turn), job)
        try:
            yield key
        finally:
            self._release(job, key)

    @property
    def interrupted_keys(self) -> list[str]:
        """Of the jobs that have been interrupted, and still run."""
        return [key for call in self.calls.values() if call.interrupted.is_set() for key in call.running]

    def interrupt(self, calls: Iterable[OpenRequest]) -> None:
        for call in calls:
            call.interrupted.set()
        for (call, *_), answer in self._queue.waiting:
            if call.interrupted.is_set():
                answer.set_result("")
        self._dispatch()

    async def drained(self) -> None:
        """Until nothing runs, and nothing could start."""
        await until(lambda: not self._load and (self.life.holds_work or not self.calls), self._changed)

    async def finished(self, call: OpenRequest) -> None:
        await until(lambda: self.calls.get(call.request_id) is not call, self._changed)

    @contextlib.contextmanager
    def _turn_of(self, shape: Hashable) -> Iterator[int]:
        turn = self._turns.get(shape)
        if turn is None or shape is None or turn.joined == MOST_IN_A_TURN:
            turn = self._turns[shape] = _Turn(next(self._turn_numbers))
        turn.joined += 1
        turn.waiting += 1
        try:
            yield turn.number
        finally:
            turn.waiting -= 1
            if not turn.waiting and self._turns.get(shape) is turn:
                del self._turns[shape]

    def _admit(self, job: tuple[OpenRequest, int, int]) -> str | None:
        call, cost, room = job
        # A job larger than the whole capacity runs alone.
        if not self.life.may_start() or (self._load and self._load + room > self.capacity):
            return None
        self._load += cost
        call.running.add(key := uuid.uuid4().hex)
        return key

    def _release(self, job: tuple[OpenRequest, int, int], key: str) -> None:
        if key:
            job[0].running.remove(key)
            self._load -= job[1]
            self._dispatch()

    def _dispatch(self) -> None:
        self._queue.dispatch()
        self._changed.set()

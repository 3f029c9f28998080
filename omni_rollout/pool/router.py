"""Which replica gets a call, and when."""

import asyncio
import heapq
import itertools
from dataclasses import dataclass, field

from omni_rollout.api.failure import Aborted
from omni_rollout.pool.fleet import Fleet
from omni_rollout.pool.replica import Replica
from omni_rollout.pool.request import Call


@dataclass(order=True)
class _Waiter:
    place: tuple[int, ...]
    call: Call = field(compare=False)
    given: asyncio.Future[Replica] = field(compare=False)


class Router:
    """Calls wait here, lowest priority number first, so that a replica's loss takes only what it was running."""

    def __init__(self, fleet: Fleet, ranks: range) -> None:
        self._fleet, self._ranks = fleet, ranks
        self._queue: list[_Waiter] = []
        self._ties = itertools.count()
        fleet.listeners.append(self._dispatch)

    @property
    def queued(self) -> int:
        return sum(waiter.call.size for waiter in self._queue if not waiter.given.done())

    async def acquire(self, call: Call) -> Replica:
        given = asyncio.get_running_loop().create_future()
        place = call.arguments.get("priority", 0), call.route.arrival, next(self._ties)
        heapq.heappush(self._queue, _Waiter(place, call, given))
        self._dispatch()
        try:
            return await given
        except asyncio.CancelledError:
            if given.done() and not given.cancelled() and given.exception() is None:
                self.release(given.result(), call)
            self._dispatch()
            raise

    def release(self, replica: Replica, call: Call) -> None:
        del replica.calls[call.request_id]
        replica.crowd_limits.pop(call.request_id, None)
        replica.load -= call.size
        self._dispatch()

    def _dispatch(self) -> None:
        while self._queue:
            call, given = self._queue[0].call, self._queue[0].given
            if given.done():
                pass
            elif self._fleet.stopped:
                given.set_exception(Aborted("the pool was shut down"))
            elif outage := self._fleet.outage(self._ranks):
                given.set_exception(outage)
            elif not self._fleet.holds and (replica := self._choose(call)):
                replica.calls[call.request_id] = call
                replica.load += call.size
                if call.route.crowd is not None:
                    replica.crowd_limits[call.request_id] = call.route.crowd
                call.route.home = replica
                given.set_result(replica)
            else:
                return
            heapq.heappop(self._queue)

    def _choose(self, call: Call) -> Replica | None:
        route = call.route
        ready = [replica for rank, replica in self._fleet.ready.items() if rank in self._ranks]
        if route.home in ready and route.home is not route.avoid:
            ready = [route.home]
        elif route.avoid in ready and len(ready) > 1:
            ready.remove(route.avoid)
        ready.sort(key=lambda replica: replica.load)
        return next((replica for replica in ready if self._has_room(replica, call)), None)

    def _has_room(self, replica: Replica, call: Call) -> bool:
        if replica.load and replica.load + call.size > self._fleet.options.samples_per_replica:
            return False
        limits = [*replica.crowd_limits.values(), call.route.crowd]
        return all(len(replica.calls) < limit for limit in limits if limit is not None)

"""One server of the pool, from its launch until it is lost."""

import asyncio
from collections.abc import Callable
from typing import Any

from omni_rollout.api.failure import ReplicaLost
from omni_rollout.base.errors import RolloutError
from omni_rollout.pool.options import PoolOptions
from omni_rollout.pool.ray_cluster import RayActor
from omni_rollout.pool.request import Attempt


class Replica:
    def __init__(self, rank: int, actor: RayActor, on_loss: Callable[["Replica"], None]) -> None:
        self.rank, self.actor, self._on_loss = rank, actor, on_loss
        self.attempts: dict[str, Attempt] = {}
        self.load = 0
        """The samples that its attempts ask for."""
        self.fault: str | None = None
        self.attempts_when_lost = 0
        self.lost = asyncio.get_running_loop().create_future()
        self.stats: dict[str, float] = {}
        self._reading: asyncio.Task | None = None

    async def ask(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """It fails as soon as the replica is retired, which a frozen process would never tell."""
        if self.fault is None:
            reply = self.actor.call(method, *args, **kwargs)
            reply.add_done_callback(self._retire_if_gone)
            await asyncio.wait([reply, self.lost], return_when=asyncio.FIRST_COMPLETED)
            if reply.done() and not reply.cancelled():
                return reply.result()
        raise ReplicaLost(str(self.fault))

    def retire(self, cause: str) -> None:
        if self.fault is None:
            self.fault, self.attempts_when_lost = f"replica {self.rank} was lost: {cause}", len(self.attempts)
            self.lost.set_result(None)
            self._on_loss(self)
            self.actor.kill()

    async def watch(self, options: PoolOptions, mend: Callable[[], asyncio.Task]) -> None:
        """Retire the replica once its process is silent, or says that its engine has died or stalled."""
        mending = None
        while self.fault is None:
            check = asyncio.create_task(self._has_bad_weights())
            # In two halves, so that a pause of this process is not taken for the replica's silence.
            for _ in range(2):
                await asyncio.wait([check], timeout=options.health_timeout / 2)
            if not check.done():
                self.retire(f"it did not answer for {options.health_timeout} s (health_timeout)")
            elif check.result() and (mending is None or mending.done()):
                mending = mend()
            await asyncio.sleep(options.health_interval)

    async def is_alive(self) -> bool:
        """After a failed call: retire the replica if its engine has died."""
        try:
            await self.ask("check_health")
        except RolloutError as error:
            self.retire(str(error))
        return self.fault is None

    def read_stats(self) -> asyncio.Task:
        """Callers share a reading that has not ended."""
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read_stats())
        return self._reading

    async def _read_stats(self) -> None:
        """A lost replica's last figures stand."""
        try:
            self.stats = await self.ask("get_stats")
        except RolloutError:
            if await self.is_alive():
                raise

    async def _has_bad_weights(self) -> bool:
        try:
            if not (status := await self.ask("get_status"))["dead"]:
                return status.get("state") == "failed"
            self.retire(status["fault"])
        except RolloutError as error:
            self.retire(str(error))
        return False

    def _retire_if_gone(self, reply: asyncio.Future) -> None:
        error = ReplicaLost("the call was cancelled") if reply.cancelled() else reply.exception()
        if isinstance(error, ReplicaLost):
            self.retire(str(error))

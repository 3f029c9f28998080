"""Keeping every place in the pool filled with a healthy replica that has the current weights."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable
from typing import Any

from omni_rollout.api.failure import ReplicaLost
from omni_rollout.base.admission import until
from omni_rollout.base.errors import InputError, RolloutError, UnavailableError, WeightSyncError
from omni_rollout.base.loop import Background
from omni_rollout.pool.delivery import deliver
from omni_rollout.pool.metrics import Metrics
from omni_rollout.pool.options import PoolOptions
from omni_rollout.pool.ray_cluster import RayCluster
from omni_rollout.pool.replica import Replica
from omni_rollout.pool.weight_store import WeightStore, fingerprint_of
from omni_rollout.server.lifecycle import Lifecycle

logger = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 20
STATS_SECONDS = 2
NOT_THE_ENGINES = ("dead", "policy_version", "global_steps")
LEVELS = ("running", "waiting", "cached_bytes")
"""Figures that end with their replica, unlike counts."""


class Fleet:
    def __init__(self, cluster: RayCluster, replicas: int, options: PoolOptions, metrics: Metrics) -> None:
        self.cluster, self.options, self.metrics = cluster, options, metrics
        self.ranks = range(replicas)
        self.spare_ranks = range(replicas, replicas + options.backfill)
        self.life, self.weights = Lifecycle("pool"), WeightStore()
        self.ready: dict[int, Replica] = {}
        self.launching: set[Replica] = set()
        self.down: dict[int, RolloutError] = {}
        """Places whose launches keep failing. They are still tried, but nobody waits for them."""
        self.turn = asyncio.Lock()
        """Held while the weights change or a replica joins, so that none joins with old ones."""
        self.background = Background()
        self.listeners: list[Callable[[], None]] = []
        self._keepers = Background()
        self._changed = asyncio.Event()
        self._past_stats: dict[str, float] = {}

    async def start(self, can_sleep: bool) -> None:
        ranks = [*self.ranks, *self.spare_ranks]
        for rank in ranks:
            self._keepers.spawn(self._keep(rank))
        await self.until(lambda: len(self.ready) == len(ranks) or bool(self.down))
        if self.down:
            raise next(iter(self.down.values()))
        self.enter(self.life.launch(can_sleep))

    async def stop(self) -> None:
        self.enter(self.life.stop())
        await self._keepers.cancel()
        replicas = list(self.ready.values())
        if replicas:
            endings = {asyncio.ensure_future(replica.ask("shutdown")): replica for replica in replicas}
            await asyncio.wait(endings, timeout=SHUTDOWN_SECONDS)
            for ending, replica in endings.items():
                if not ending.cancel() and ending.exception():
                    logger.warning("Replica %d did not shut down cleanly: %s", replica.rank, ending.exception())
                replica.retire("the pool was shut down")
        self.weights = WeightStore()

    def enter(self, life: Lifecycle) -> None:
        self.life = life
        self._notify()

    async def until(self, condition: Callable[[], bool]) -> None:
        await until(lambda: self.life.stopped or condition(), self._changed)
        self.life.check_alive()

    async def mend(self, replica: Replica) -> None:
        """While holding `turn`: if an update has left the replica half written, put the weights back or replace it."""
        try:
            if (await replica.ask("get_status"))["fault"]:
                await replica.ask("set_restoring", True)
                await self._restore_weights(replica)
                await replica.ask("set_restoring", False)
        except RolloutError as error:
            replica.retire(f"its weights could not be put back: {error}")

    async def ask_any(self, method: str, *args: Any) -> Any:
        """Something that every replica answers alike."""
        for _ in range(self.options.max_attempts):
            replica = await self.some_replica()
            try:
                return await replica.ask(method, *args)
            except InputError:
                raise
            except RolloutError:
                if await replica.is_alive():
                    raise
        raise ReplicaLost(str(replica.fault))

    def outage(self, ranks: range) -> UnavailableError | None:
        """Why there is no use in waiting for any of these places."""
        if self.life.stopped:
            return UnavailableError(str(self.life.death))
        if all(rank in self.down for rank in ranks):
            return UnavailableError(f"no replica is up, and none will launch: {self.down[ranks[0]]}")
        return None

    async def some_replica(self) -> Replica:
        """The least loaded, once there is one."""
        await self.until(lambda: bool(self.ready or self.outage(self.ranks)))
        if not self.ready:
            raise self.outage(self.ranks) or UnavailableError("no replica is up")
        return min(self.ready.values(), key=lambda replica: replica.load)

    async def engine_stats(self) -> dict[str, float]:
        """The engines' counters, summed. An engine answers between two steps, so a slow one's are its last."""
        if self.ready and not self.life.updating:
            await asyncio.wait([replica.read_stats() for replica in self.ready.values()], timeout=STATS_SECONDS)
        totals = self._past_stats.copy()
        for replica in self.ready.values():
            _add_stats(totals, replica)
        return totals

    def _notify(self) -> None:
        self._changed.set()
        for listener in self.listeners:
            listener()

    async def _restore_weights(self, replica: Replica) -> None:
        """Give the replica the current weights and version, and read back that it has them."""
        for update in self.weights.updates:
            report = (await deliver(update, [replica], self.life.policy_version, self.options.transport))[replica]
            if isinstance(report, RolloutError):
                raise report
        self.weights.report = self.weights.report or report
        if (theirs := fingerprint_of(report)) != (ours := fingerprint_of(self.weights.report)):
            raise WeightSyncError(f"replica {replica.rank} holds other weights ({theirs}) than the pool ({ours})")
        self.enter(self.life.commit(report["policy_version"], report["missing"]))

    async def _mend_in_turn(self, replica: Replica) -> None:
        """For one that someone else's update has spoilt. A sleeping one's memory is the trainer's, so it waits."""
        async with self.turn:
            if not self.life.weights_fault and "weights" not in self.life.asleep and replica in self.ready.values():
                await self.mend(replica)

    async def _keep(self, rank: int) -> None:
        while True:
            for failures in itertools.count(1):
                try:
                    replica = await self._launch(rank)
                    break
                except Exception as error:
                    self._note_failed_launch(rank, error, failures)
                await asyncio.sleep(min(self.options.backoff * 2 ** min(failures, 30), self.options.max_backoff))
            await asyncio.wait([replica.lost])

    def _note_failed_launch(self, rank: int, error: Exception, failures: int) -> None:
        self.metrics.count("launch_failures")
        if failures >= self.options.launch_attempts or isinstance(error, InputError):
            self.down[rank] = error if isinstance(error, RolloutError) else UnavailableError(repr(error))
            self._notify()
        if not isinstance(error, InputError) or self.weights.report is not None:
            logger.warning("Replica %d did not launch: %s", rank, error, exc_info=not isinstance(error, RolloutError))

    async def _launch(self, rank: int) -> Replica:
        replica = Replica(rank, await self.cluster.place(rank, rank in self.spare_ranks), self._note_loss)
        try:
            # While the pool sleeps, the device's memory is the trainer's.
            await self.until(lambda: "weights" not in self.life.asleep)
            self.launching.add(replica)
            await self._start_engine(replica)
            self._keepers.spawn(replica.watch(self.options, lambda: self._keepers.spawn(self._mend_in_turn(replica))))
            async with self.turn:
                await self._restore_weights(replica)
                if self.life.global_steps is not None:
                    await replica.ask("set_global_steps", self.life.global_steps)
                if replica.fault is None:
                    self.ready[rank] = replica
                    self.down.pop(rank, None)
            return replica
        except BaseException:
            replica.retire("its launch failed")
            raise
        finally:
            self.launching.discard(replica)
            self._notify()

    async def _start_engine(self, replica: Replica) -> None:
        # The server keeps launch_timeout itself, unless its process is frozen.
        deadline = self.cluster.launch_timeout + self.options.health_timeout
        key = {"api_key": self.options.api_key} if self.options.api_key else {}
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(replica.ask("launch_server", **key), deadline)
        raise UnavailableError(f"the launch got no answer within {deadline} s (launch_timeout)")

    def _note_loss(self, replica: Replica) -> None:
        if self.ready.get(replica.rank) is not replica:
            return
        del self.ready[replica.rank]
        replica.stats = {name: value for name, value in replica.stats.items() if name not in LEVELS}
        _add_stats(self._past_stats, replica)
        if not self.life.stopped:
            logger.warning("Launching a replacement, since %s", replica.fault)
            self.metrics.count("replicas_lost")
        self._notify()


def _add_stats(totals: dict[str, float], replica: Replica) -> None:
    for name, value in replica.stats.items():
        if isinstance(value, int | float) and name not in NOT_THE_ENGINES:
            before = totals.get(name, 0)
            totals[name] = max(before, value) if name.startswith("largest") else before + value

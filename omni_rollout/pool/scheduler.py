"""Which replica gets an attempt and when, and telling the replica's fault from the request's."""

import asyncio
import logging
from typing import Any

from omni_rollout.api.failure import Aborted, AttemptTimeout, ReplicaLost
from omni_rollout.base.admission import AdmissionQueue
from omni_rollout.base.errors import InputError, RolloutError
from omni_rollout.pool.fleet import Fleet
from omni_rollout.pool.replica import Replica
from omni_rollout.pool.request import Attempt
from omni_rollout.pool.retries import Reply

logger = logging.getLogger(__name__)


class Scheduler:
    """Attempts wait here, lowest priority number first, so that a replica's loss takes only what it was running."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self.has_spare = fleet, bool(fleet.spare_ranks)
        self._queues = {spare: AdmissionQueue(self._place, self._release) for spare in (False, True)}
        fleet.listeners += [queue.dispatch for queue in self._queues.values()]

    @property
    def queued(self) -> int:
        return sum(attempt.size for attempt, _ in self._queues[False].waiting)

    def is_stale(self, policy_version: int) -> bool:
        bound = self._fleet.options.max_staleness
        return bound is not None and self._fleet.life.policy_version - policy_version > bound

    async def ask(self, attempt: Attempt) -> Reply:
        priority = attempt.arguments.get("priority", 0), attempt.placement.arrival
        replica = await self._queues[attempt.spare].acquire(priority, attempt)
        # The replica keeps its load until it has answered, whether or not anyone still waits.
        exchange = self._fleet.background.spawn(self._exchange(replica, attempt))
        exchange.add_done_callback(lambda _: self._release(attempt, replica))
        timeout = self._fleet.options.timeout
        try:
            await asyncio.wait([exchange], timeout=timeout)
        finally:
            if not exchange.done():
                self._fleet.background.spawn(self._abandon(replica, attempt, exchange))
            elif not exchange.cancelled():
                # Marks the error as seen, for a caller that has just left.
                exchange.exception()
        if exchange.done():
            return exchange.result()
        self._fleet.metrics.count("timeouts")
        attempt.placement.avoid = replica
        raise AttemptTimeout(f"replica {replica.rank} did not reply within {timeout} s (timeout)")

    def _place(self, attempt: Attempt) -> Replica | None:
        fleet, placement = self._fleet, attempt.placement
        ranks = fleet.spare_ranks if attempt.spare else fleet.ranks
        if outage := fleet.outage(ranks):
            raise Aborted("the pool was shut down") if fleet.life.stopped else outage
        if not fleet.life.may_start():
            return None
        ready = [replica for rank, replica in fleet.ready.items() if rank in ranks]
        if placement.home in ready and placement.home is not placement.avoid:
            ready = [placement.home]
        elif placement.avoid in ready and len(ready) > 1:
            ready.remove(placement.avoid)
        for replica in sorted(ready, key=lambda replica: replica.load):
            if self._has_room(replica, attempt):
                replica.attempts[attempt.request_id], placement.home = attempt, replica
                replica.load += attempt.size
                return replica
        return None

    def _has_room(self, replica: Replica, attempt: Attempt) -> bool:
        if replica.load and replica.load + attempt.size > self._fleet.options.samples_per_replica:
            return False
        crowds = (each.placement.crowd for each in (attempt, *replica.attempts.values()))
        return all(len(replica.attempts) < crowd for crowd in crowds if crowd is not None)

    def _release(self, attempt: Attempt, replica: Replica) -> None:
        replica.load -= replica.attempts.pop(attempt.request_id).size
        self._queues[attempt.spare].dispatch()

    async def _exchange(self, replica: Replica, attempt: Attempt) -> Reply:
        try:
            output = await replica.ask("generate_group" if attempt.is_group else "generate", **attempt.arguments)
        except InputError:
            raise
        except RolloutError:
            if self._fleet.life.stopped:
                raise Aborted("the pool was shut down") from None
            if not await replica.is_alive():
                return self._reroute(replica, attempt)
            if not attempt.can_be_halved:
                attempt.placement.avoid = replica
            raise
        return Reply(output.samples() if attempt.is_group else [output])

    def _reroute(self, replica: Replica, attempt: Attempt) -> Reply:
        """Any of a lost replica's attempts may have killed it, so only one that was alone uses up one of max_attempts.

        From a request's second loss on, it runs in half the company each time, until a culprit stands alone.
        """
        self._fleet.metrics.count("rerouted")
        placement, company = attempt.placement, replica.attempts_when_lost
        if placement.lost not in (None, replica):
            placement.crowd = max(1, min(company, placement.crowd or company) // 2)
        placement.lost = replica
        return Reply([None] * attempt.size, ReplicaLost(str(replica.fault)) if company <= 1 else None)

    async def _abandon(self, replica: Replica, attempt: Attempt, exchange: asyncio.Task[Reply]) -> None:
        abort = replica.ask("abort_request", attempt.request_id, reset_prefix_cache=False)
        outcomes: Any = await asyncio.gather(exchange, abort, return_exceptions=True)
        for error in outcomes:
            if isinstance(error, Exception):
                logger.info("Attempt %s, which nobody waits for, ended with: %s", attempt.request_id, error)
        if isinstance(outcomes[0], Reply):
            late = [sample for sample in outcomes[0].samples if sample and sample.stop_reason != "aborted"]
            self._fleet.metrics.count("surplus", len(late))

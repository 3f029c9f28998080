"""Carrying one call to a replica, and telling the replica's fault from the request's."""

import asyncio
import logging
from typing import Any

from omni_rollout.api.failure import Aborted, AttemptTimeout, ReplicaLost
from omni_rollout.base.errors import InputError, RolloutError
from omni_rollout.pool.fleet import Fleet
from omni_rollout.pool.replica import Replica
from omni_rollout.pool.request import Call
from omni_rollout.pool.retries import Reply
from omni_rollout.pool.router import Router

logger = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.router, self._spare_router = Router(fleet, fleet.ranks), Router(fleet, fleet.spare_ranks)
        self.has_spare = bool(fleet.spare_ranks)

    def is_stale(self, policy_version: int) -> bool:
        bound = self._fleet.options.max_staleness
        return bound is not None and self._fleet.ledger.version - policy_version > bound

    async def ask(self, call: Call) -> Reply:
        router = self._spare_router if call.spare else self.router
        replica = await router.acquire(call)
        # The replica keeps its load until it has answered, whether or not anyone still waits.
        exchange = self._fleet.background.spawn(self._exchange(replica, call))
        exchange.add_done_callback(lambda _: router.release(replica, call))
        timeout = self._fleet.options.timeout
        try:
            await asyncio.wait([exchange], timeout=timeout)
        finally:
            if not exchange.done():
                self._fleet.background.spawn(self._abandon(replica, call, exchange))
            elif not exchange.cancelled():
                # Marks the error as seen, for a caller that has just left.
                exchange.exception()
        if exchange.done():
            return exchange.result()
        self._fleet.metrics.count("timeouts")
        call.route.avoid = replica
        raise AttemptTimeout(f"replica {replica.rank} did not reply within {timeout} s (timeout)")

    async def _exchange(self, replica: Replica, call: Call) -> Reply:
        try:
            output = await replica.ask("generate_group" if call.is_group else "generate", **call.arguments)
        except InputError:
            raise
        except RolloutError:
            if self._fleet.stopped:
                raise Aborted("the pool was shut down") from None
            await replica.probe()
            if replica.fault is not None:
                return self._reroute(replica, call)
            if not call.can_be_halved:
                call.route.avoid = replica
            raise
        return Reply(output.samples() if call.is_group else [output])

    def _reroute(self, replica: Replica, call: Call) -> Reply:
        """Any of a lost replica's calls may have killed it, so only one that was alone pays with an attempt.

        From an order's second loss on, it runs in half the company each time, until a culprit stands alone.
        """
        self._fleet.metrics.count("rerouted")
        route, company = call.route, replica.calls_when_lost
        if route.lost not in (None, replica):
            route.crowd = max(1, min(company, route.crowd or company) // 2)
        route.lost = replica
        return Reply([None] * call.size, ReplicaLost(str(replica.fault)) if company <= 1 else None)

    async def _abandon(self, replica: Replica, call: Call, exchange: asyncio.Task[Reply]) -> None:
        outcomes: Any = await asyncio.gather(
            exchange, replica.ask("abort_request", call.request_id, reset_prefix_cache=False), return_exceptions=True
        )
        for error in outcomes:
            if isinstance(error, Exception):
                logger.info("Call %s, which nobody waits for, ended with: %s", call.request_id, error)
        if isinstance(outcomes[0], Reply):
            late = [sample for sample in outcomes[0].samples if sample and sample.stop_reason == "completed"]
            self._fleet.metrics.count("surplus", len(late))

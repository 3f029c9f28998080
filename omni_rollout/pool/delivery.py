"""Giving one update to several replicas at once."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from omni_rollout.base.errors import RolloutError
from omni_rollout.pool.replica import Replica
from omni_rollout.pool.weight_store import Update
from omni_rollout.weights.sending import TransportChoice, on_this_loop, send_update


async def on_each(replicas: Iterable[Replica], operation: Callable[[Replica], Awaitable[Any]]) -> dict[Replica, Any]:
    """Each one's result, or its `RolloutError`."""

    async def outcome(replica: Replica) -> tuple[Replica, Any]:
        try:
            return replica, await operation(replica)
        except RolloutError as error:
            return replica, error

    return dict(await asyncio.gather(*map(outcome, replicas)))


async def deliver(
    update: Update, replicas: Iterable[Replica], version: int, transport: TransportChoice
) -> dict[Replica, Any]:
    """Each one's report, or its `RolloutError`."""
    if update.source is None:
        return await on_each(replicas, lambda replica: replica.ask("remove_lora", version))
    answers = await on_each(replicas, lambda replica: replica.ask("get_sync_link"))
    reached, start = (
        [replica for replica, link in answers.items() if not isinstance(link, RolloutError)],
        on_this_loop(),
    )
    calls = await asyncio.to_thread(
        send_update,
        update.source,
        [answers[replica] for replica in reached],
        lambda index, offer: start(reached[index].ask("receive_update", offer, version)),
        transport,
    )
    return answers | await on_each(reached, lambda replica: asyncio.wrap_future(calls[reached.index(replica)]))

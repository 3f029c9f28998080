"""Taking every replica through the lifecycle at once. One that cannot follow is replaced, and the others go on."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from omni_rollout.base.errors import InputError, RolloutError, WeightSyncError
from omni_rollout.base.validation import read_integer
from omni_rollout.pool.fleet import Fleet
from omni_rollout.pool.replica import Replica
from omni_rollout.pool.weight_store import Update, fingerprint_of
from omni_rollout.weights.report import SyncReport
from omni_rollout.weights.sources import read_source


class Controller:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._changing = asyncio.Lock()
        # Apart, so that a cancel can cut short the work that an update is waiting for.
        self._pausing = asyncio.Lock()

    async def cancel(self) -> None:
        async with self._pausing:
            self._fleet.enter(self._fleet.life.pause(cancel=True))
            await self._tell("cancel")

    async def resume(self) -> None:
        async with self._pausing:
            await self._tell("resume")
            self._fleet.enter(self._fleet.life.resume())

    async def sleep(self) -> None:
        async with self._changing:
            self._fleet.enter(self._fleet.life.sleep())
            # A replica that is launching has memory to give back too.
            await self._fleet.until(lambda: not self._fleet.launching)
            await self._tell("sleep")

    async def wake_up(self, tags: Iterable[str] | None) -> None:
        async with self._changing:
            if waking := self._fleet.life.asleep - self._fleet.life.wake(tags).asleep:
                await self._tell("wake_up", sorted(waking))
                self._fleet.enter(self._fleet.life.wake(waking))

    async def reset_prefix_cache(self) -> None:
        await self._tell("reset_prefix_cache")

    async def set_global_steps(self, global_steps: int | None) -> None:
        step = None if global_steps is None else read_integer(global_steps, "global_steps")
        async with self._fleet.turn:
            self._fleet.enter(self._fleet.life.at_step(step))
            await self._tell("set_global_steps", step)

    async def update_weights(self, weights: Any, peft_config: Any, version: int | None) -> SyncReport:
        source = await asyncio.to_thread(read_source, weights, peft_config)
        tensors = dict(source.tensors())
        stored = await self._fleet.cluster.store(tensors)
        return await self._update(Update(stored, frozenset(tensors), source.peft_config), version)

    async def remove_lora(self, version: int | None) -> SyncReport:
        return await self._update(Update(), version)

    async def _update(self, update: Update, version: int | None) -> SyncReport:
        fleet, version = self._fleet, None if version is None else read_integer(version, "version")
        async with self._changing:
            fleet.enter(fleet.life.begin_update())
            try:
                return await self._apply(update, fleet.life.next_version(version))
            finally:
                fleet.enter(fleet.life.end_update())

    async def _apply(self, update: Update, version: int) -> SyncReport:
        """An update counts once a replica has taken it. If all die first, it waits for a replacement."""
        fleet = self._fleet
        for _ in range(fleet.options.max_attempts):
            await fleet.some_replica()
            async with fleet.turn:
                answers = await self._on_each(lambda replica: update.apply(replica, version))
                if reports := {replica: answer for replica, answer in answers.items() if isinstance(answer, dict)}:
                    _retire_failed(answers, "a weight update")
                    fleet.weights.record(update, report := _agreed(reports))
                    fleet.enter(fleet.life.commit(version, report["missing"]))
                    fleet.metrics.count("weight_updates")
                    return report
                if refusals := [error for error in answers.values() if isinstance(error, WeightSyncError | InputError)]:
                    _retire_failed(await self._on_each(fleet.restore_weights), "undoing a refused update")
                    raise refusals[0]
                _retire_failed(answers, "a weight update")
        raise WeightSyncError(f"every replica was lost while it took the update, {fleet.options.max_attempts} time(s)")

    async def _tell(self, method: str, *args: Any) -> None:
        _retire_failed(await self._on_each(lambda replica: replica.ask(method, *args)), method)

    async def _on_each(self, operation: Callable[[Replica], Awaitable[Any]]) -> dict[Replica, Any]:
        """Each ready replica's result, or its `RolloutError`."""

        async def outcome(replica: Replica) -> Any:
            try:
                return await operation(replica)
            except RolloutError as error:
                return error

        replicas = list(self._fleet.ready.values())
        return dict(zip(replicas, await asyncio.gather(*map(outcome, replicas)), strict=True))


def _retire_failed(answers: dict[Replica, Any], what: str) -> None:
    for replica, answer in answers.items():
        if isinstance(answer, RolloutError):
            replica.retire(f"{what} failed: {answer}")


def _agreed(reports: dict[Replica, Any]) -> SyncReport:
    """The report of the majority. The others are retired."""
    [(common, _)] = Counter(map(fingerprint_of, reports.values())).most_common(1)
    for replica, report in reports.items():
        if fingerprint_of(report) != common:
            replica.retire(f"an update left it with other weights ({fingerprint_of(report)}) than the rest ({common})")
    return next(report for report in reports.values() if fingerprint_of(report) == common)

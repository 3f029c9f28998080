"""Taking every replica through the lifecycle at once. One that cannot follow is replaced, and the others go on."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from typing import Any

from omni_rollout.base.errors import InputError, RolloutError, WeightSyncError
from omni_rollout.pool.delivery import deliver, on_each
from omni_rollout.pool.fleet import Fleet
from omni_rollout.pool.replica import Replica
from omni_rollout.pool.weight_store import Update, copy_to_disk, fingerprint_of
from omni_rollout.weights.manifest import HeldWeights
from omni_rollout.weights.report import SyncReport, read_version
from omni_rollout.weights.sending import on_this_loop
from omni_rollout.weights.sources import open_source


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
        step = read_version(global_steps, "global_steps")
        async with self._fleet.turn:
            self._fleet.enter(self._fleet.life.at_step(step))
            await self._tell("set_global_steps", step)

    async def describe_weights(self) -> HeldWeights:
        async with self._changing:
            return await self._describe_weights()

    async def update_weights(self, weights: Any, peft_config: Any, version: Any, component: str | None) -> SyncReport:
        start, folder = on_this_loop(), self._fleet.options.weight_store_dir

        def read() -> Update:
            with open_source(
                weights, peft_config, component, lambda: start(self._describe_weights()).result()
            ) as source:
                read_version(version)
                return Update(copy_to_disk(source, folder))

        async with self._changing:
            return await self._update(await asyncio.to_thread(read), version)

    async def remove_lora(self, version: Any) -> SyncReport:
        async with self._changing:
            return await self._update(Update(), version)

    async def _describe_weights(self) -> HeldWeights:
        if not self._fleet.ready:
            # No replacement is launched while the weights sleep.
            self._fleet.enter(self._fleet.life.wake("weights"))
        return await self._fleet.ask_any("describe_weights")

    async def _update(self, update: Update, version: Any) -> SyncReport:
        fleet, version = self._fleet, self._fleet.life.next_version(read_version(version))
        was_asleep = "weights" in fleet.life.asleep
        fleet.enter(fleet.life.begin_update())
        try:
            if was_asleep:
                await self._tell("wake_up", ["weights"])
            # An update counts once a replica has taken it. If all die first, it waits for a replacement.
            for _ in range(fleet.options.max_attempts):
                await fleet.some_replica()
                async with fleet.turn:
                    if (report := await self._commit_or_undo(update, version)) is not None:
                        return report
            raise WeightSyncError(
                f"every replica was lost while it took the update, {fleet.options.max_attempts} time(s)"
            )
        finally:
            fleet.enter(fleet.life.end_update())

    async def _commit_or_undo(self, update: Update, version: int) -> SyncReport | None:
        fleet = self._fleet
        answers = await deliver(update, list(fleet.ready.values()), version, fleet.options.transport)
        if reports := {replica: answer for replica, answer in answers.items() if isinstance(answer, dict)}:
            _retire_failed(answers, "a weight update")
            fleet.weights.record(update, report := _agreed(reports))
            fleet.enter(fleet.life.commit(version, report["missing"]))
            fleet.metrics.count("weight_updates")
            return report
        if errors := [error for error in answers.values() if isinstance(error, WeightSyncError | InputError)]:
            await on_each(fleet.ready.values(), fleet.mend)
            raise errors[0]
        _retire_failed(answers, "a weight update")
        return None

    async def _tell(self, method: str, *args: Any) -> None:
        _retire_failed(await on_each(self._fleet.ready.values(), lambda replica: replica.ask(method, *args)), method)


def _retire_failed(answers: dict[Replica, Any], what: str) -> None:
    for replica, answer in answers.items():
        if isinstance(answer, RolloutError):
            replica.retire(f"{what} failed: {answer}")


def _agreed(reports: dict[Replica, Any]) -> SyncReport:
    """The report of the majority, among those that lack no tensor if there are any. The others are retired."""
    whole = [report for report in reports.values() if not report["missing"]]
    [(common, _)] = Counter(map(fingerprint_of, whole or reports.values())).most_common(1)
    for replica, report in reports.items():
        if fingerprint_of(report) != common:
            replica.retire(f"an update left it with other weights ({fingerprint_of(report)}) than the rest ({common})")
    return next(report for report in reports.values() if fingerprint_of(report) == common)

"""Operations on every replica at once. One that cannot follow is replaced, and the others go on."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from omni_rollout.base.errors import InputError, RolloutError, WeightSyncError
from omni_rollout.pool.fleet import Fleet
from omni_rollout.pool.replica import Replica
from omni_rollout.pool.weight_store import Update, fingerprint_of
from omni_rollout.server.supervisor import SLEEP_TAGS, read_sleep_tags
from omni_rollout.weights.report import SyncReport

T = TypeVar("T")


class FanOut:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._changing = asyncio.Lock()
        # Apart, so that a cancel can cut short the work that an update is waiting for.
        self._pausing = asyncio.Lock()

    async def cancel(self) -> None:
        async def pause() -> None:
            self._fleet.holds.add("pause")
            await self.tell("cancel")

        await self._whole(self._pausing, pause)

    async def resume(self) -> None:
        async def go_on() -> None:
            await self.tell("resume")
            self._release("pause")

        await self._whole(self._pausing, go_on)

    async def sleep(self) -> None:
        async def fall_asleep() -> None:
            self._fleet.holds.add("sleep")
            self._fleet.sleeping = set(SLEEP_TAGS)
            # A replica that is launching has memory to give back too.
            await self._fleet.until(lambda: not self._fleet.launching)
            await self.tell("sleep")

        await self._whole(self._changing, fall_asleep)

    async def wake(self, tags: Iterable[str] | None) -> None:
        wanted = read_sleep_tags(tags)

        async def wake_up() -> None:
            await self.tell("wake_up", sorted(wanted))
            self._fleet.sleeping -= wanted
            self._release(*([] if self._fleet.sleeping else ["sleep"]))

        await self._whole(self._changing, wake_up)

    async def set_global_steps(self, global_steps: int) -> None:
        async def set_everywhere() -> None:
            self._fleet.global_steps = global_steps
            await self.tell("set_global_steps", global_steps)

        await self._whole(self._fleet.turn, set_everywhere)

    async def update(self, update: Update, version: int | None) -> SyncReport:
        async def change() -> SyncReport:
            self._fleet.holds.add("update")
            self._fleet.sleeping.discard("weights")
            self._fleet.changed()
            try:
                return await self._update(update, self._fleet.ledger.version + 1 if version is None else version)
            finally:
                self._release("update")

        return await self._whole(self._changing, change)

    async def tell(self, method: str, *args: Any) -> None:
        _retire_failed(await self._on_each(lambda replica: replica.ask(method, *args)), method)

    async def _update(self, update: Update, version: int) -> SyncReport:
        """An update counts once a replica has taken it. If all die first, it waits for a replacement."""
        fleet = self._fleet
        for _ in range(fleet.options.max_attempts):
            await fleet.some_replica()
            async with fleet.turn:
                answers = await self._on_each(lambda replica: update.apply(replica, version))
                if reports := {replica: answer for replica, answer in answers.items() if isinstance(answer, dict)}:
                    _retire_failed(answers, "a weight update")
                    fleet.ledger.record(update, report := _agreed(reports))
                    fleet.metrics.count("weight_updates")
                    return report
                if refusals := [error for error in answers.values() if isinstance(error, WeightSyncError | InputError)]:
                    _retire_failed(await self._on_each(fleet.ledger.restore), "undoing a refused update")
                    raise refusals[0]
                _retire_failed(answers, "a weight update")
        raise WeightSyncError(f"every replica was lost while it took the update, {fleet.options.max_attempts} time(s)")

    async def _on_each(self, operation: Callable[[Replica], Awaitable[Any]]) -> dict[Replica, Any]:
        """Each ready replica's result, or its `RolloutError`."""

        async def outcome(replica: Replica) -> Any:
            try:
                return await operation(replica)
            except RolloutError as error:
                return error

        replicas = list(self._fleet.ready.values())
        return dict(zip(replicas, await asyncio.gather(*map(outcome, replicas)), strict=True))

    async def _whole(self, lock: asyncio.Lock, operation: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """In its turn, and to its end even if its caller gives up, so that the replicas never differ."""

        async def locked() -> T:
            async with lock:
                return await operation()

        return await asyncio.shield(self._fleet.background.spawn(locked()))

    def _release(self, *reasons: str) -> None:
        self._fleet.holds.difference_update(reasons)
        self._fleet.changed()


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

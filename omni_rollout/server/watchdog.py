"""No wait on the engine outlasts the engine."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from omni_rollout.errors import EngineError, RolloutError
from omni_rollout.server.engine import Engine

logger = logging.getLogger(__name__)
T = TypeVar("T")

CHECK_SECONDS = 0.5
PING_SECONDS = 5.0


class Watchdog:
    def __init__(self, on_death: Callable[[], None]) -> None:
        self.cause: str | None = None
        self._on_death = on_death
        self._guarded: set[asyncio.Future] = set()
        self._tasks: list[asyncio.Task] = []

    def watch(self, engine: Engine, is_generating: Callable[[], bool]) -> None:
        self._tasks = [
            asyncio.create_task(self._look_for_death(engine)),
            asyncio.create_task(self._look_for_stalls(engine, is_generating)),
        ]

    def declare_dead(self, cause: str) -> None:
        if self.cause is None:
            self.cause = cause
            for task in [*self._guarded, *self._tasks]:
                task.cancel()
            self._on_death()

    async def guard(self, work: Awaitable[T], what: str = "", deadline: float | None = None) -> T:
        """Await `work`, but raise once the engine is dead. One that misses `deadline` is taken for dead."""
        task = asyncio.ensure_future(_without_exit(work))
        # A cancelled engine call may itself wait for the engine, so the caller waits on a future of ours.
        over = asyncio.get_running_loop().create_future()
        task.add_done_callback(lambda _: over.cancel())
        self._guarded.add(over)
        try:
            if self.cause is None:
                await asyncio.wait([over], timeout=deadline)
            if task.done() and not task.cancelled():
                return task.result()
            self.declare_dead(f"{what} got no answer from the engine within {deadline} s")
            raise EngineError(str(self.cause))
        finally:
            self._guarded.discard(over)
            task.cancel()

    async def _look_for_death(self, engine: Engine) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            try:
                await engine.check_health()
            except RolloutError as error:
                logger.error("%s", error)
                self.declare_dead(str(error))

    async def _look_for_stalls(self, engine: Engine, is_generating: Callable[[], bool]) -> None:
        deadline = engine.config.options.stall_timeout
        interval = min(PING_SECONDS, deadline)
        while True:
            await asyncio.sleep(interval)
            # Workers answer between steps, so a ping that waits too long means a step that never ends.
            if is_generating():
                try:
                    await self.guard(engine.rpc("ping"), "a ping (stall_timeout)", deadline)
                except RolloutError as error:
                    logger.error("%s", error)
                    self.declare_dead(str(error))


async def _without_exit(work: Awaitable[T]) -> T:
    """Some of the engine's modules call `sys.exit`, which would end the event loop under every waiting caller."""
    try:
        return await work
    except SystemExit as error:
        raise EngineError(f"the engine tried to exit the process ({error.code!r}); its output may say why") from error

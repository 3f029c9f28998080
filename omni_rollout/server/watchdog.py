"""No wait on the engine outlasts the engine."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from omni_rollout.api.engine import Engine
from omni_rollout.base.errors import EngineError, RolloutError
from omni_rollout.base.shared_call import SharedCall

logger = logging.getLogger(__name__)
T = TypeVar("T")

CHECK_SECONDS = 0.5
PING_SECONDS = 5.0


class Watchdog:
    _engine: Engine

    def __init__(self, on_death: Callable[[str], None]) -> None:
        self.cause: str | None = None
        self._on_death = on_death
        self._guarded: set[asyncio.Future] = set()
        self._tasks: list[asyncio.Task] = []
        self._probe = SharedCall(self._ping)
        self._asking = asyncio.Lock()

    def watch(self, engine: Engine, is_generating: Callable[[], bool]) -> None:
        self._engine = engine
        self.while_alive(self._look_for_death())
        self.while_alive(self._look_for_stalls(is_generating))

    def while_alive(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(asyncio.create_task(work))

    def declare_dead(self, cause: str) -> None:
        if self.cause is None:
            self.cause = cause
            for task in [*self._guarded, *self._tasks]:
                task.cancel()
            self._on_death(cause)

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

    async def ask(self, call: Callable[[], Awaitable[T]], what: str, deadline: float) -> T:
        """A call that the workers answer between two steps.

        They get one at a time, so that the steps go on, and so that no deadline counts the wait for other calls.
        """
        async with self._asking:
            if self.cause is not None:
                raise EngineError(self.cause)
            return await self.guard(call(), what, deadline)

    async def probe(self) -> None:
        """Declare the engine dead unless its workers and their devices answer."""
        if self.cause is None:
            await self._probe()

    async def _ping(self) -> None:
        timeout = self._engine.config.options.stall_timeout
        await self._dead_unless(self.ask(lambda: self._engine.rpc("ping"), "a ping (stall_timeout)", timeout))

    async def _look_for_death(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            await self._dead_unless(self._engine.check_health())

    async def _look_for_stalls(self, is_generating: Callable[[], bool]) -> None:
        while True:
            await asyncio.sleep(min(PING_SECONDS, self._engine.config.options.stall_timeout))
            # Workers answer between steps, so a ping that waits too long means a step that never ends.
            if is_generating():
                await self.probe()

    async def _dead_unless(self, answer: Awaitable[Any]) -> None:
        try:
            await answer
        except RolloutError as error:
            if self.cause is None:
                logger.error("The engine has died: %s", error)
                self.declare_dead(f"the engine has died: {error}")


async def _without_exit(work: Awaitable[T]) -> T:
    """Some of the engine's modules call `sys.exit`, which would end the event loop under every waiting caller."""
    try:
        return await work
    except SystemExit as error:
        raise EngineError(f"the engine tried to exit the process ({error.code!r}); its output may say why") from error

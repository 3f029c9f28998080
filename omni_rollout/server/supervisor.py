"""A server's state, and the operations that change it. docs/server.md has the diagram."""

import asyncio
import contextlib
import enum
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar

from omni_rollout.api.config import ServerConfig
from omni_rollout.api.engine import Engine, Job, Ticket, make_engine
from omni_rollout.base.errors import EngineError, InputError, RolloutError, UnavailableError, WeightSyncError
from omni_rollout.server.figures import Figures
from omni_rollout.server.gate import Call, Gate
from omni_rollout.server.watchdog import Watchdog
from omni_rollout.weights.report import SyncReport, combine_reports

logger = logging.getLogger(__name__)
T = TypeVar("T")
REPORT_SECONDS = 10
SLEEP_TAGS = frozenset({"weights", "kv_cache"})


def read_sleep_tags(tags: Iterable[str] | None) -> set[str]:
    """None means all."""
    wanted = {tags} if isinstance(tags, str) else set(tags or SLEEP_TAGS)
    if not wanted <= SLEEP_TAGS:
        raise InputError(f"{sorted(wanted - SLEEP_TAGS)} are not among {sorted(SLEEP_TAGS)}", "tags")
    return wanted


class State(enum.StrEnum):
    STARTING = "starting"
    SERVING = "serving"
    PAUSED = "paused"
    ASLEEP = "asleep"
    UPDATING = "updating"
    FAILED = "failed"
    STOPPED = "stopped"


class Lifecycle:
    def __init__(self, replica_rank: int = 0) -> None:
        self.gate = Gate()
        self.watchdog = Watchdog(on_death=lambda: self.gate.fail_waiting(self._death))
        self.policy_version = 0
        self.global_steps: int | None = None
        self.figures = Figures(replica_rank)
        self.weights_fault: str | None = None
        """Why the loaded weights may not be sampled from. A good update clears it."""
        self._engine: Engine | None = None
        self._started = self._stopped = False
        self._sleeping: set[str] = set()
        self._control = asyncio.Lock()

    @property
    def state(self) -> State:
        """Derived, so that it cannot disagree with what the gate does."""
        conditions = {
            State.STOPPED: self._stopped,
            State.FAILED: self.watchdog.cause,
            State.STARTING: not self._started,
            State.UPDATING: self.gate.is_held("update"),
            State.ASLEEP: self._sleeping,
        }
        state = next((state for state, holds in conditions.items() if holds), None)
        paused = self.gate.closed or self.gate.is_held("pause")
        return state or (State.FAILED if self.weights_fault else State.PAUSED if paused else State.SERVING)

    @property
    def engine(self) -> Engine:
        """The engine, if it is alive."""
        if self.watchdog.cause:
            raise self._death()
        if not self._started or self._engine is None:
            raise UnavailableError("the server has not been launched: call launch_server first")
        return self._engine

    async def launch(self, config: ServerConfig) -> None:
        async def start() -> None:
            self._engine = await asyncio.to_thread(make_engine, config)
            await self._engine.start()
            self.gate.capacity = self._engine.capacity
            self.watchdog.watch(self._engine, lambda: self.gate.running > 0)

        async with self._control:
            if self._started:
                return
            async with self._fatal("the launch"):
                await self.watchdog.guard(start(), "the launch (launch_timeout)", config.options.launch_timeout)
            if config.weights_arrive_by_sync:
                self.weights_fault = "load_format is dummy, and no weights have been synced yet"
            self._started = True
            self.watchdog.while_alive(self._report_now_and_then())

    async def stop(self) -> None:
        self._stopped = True
        self.figures.end_phase()
        self.watchdog.declare_dead("the server has been shut down")
        engine, self._engine = self._engine, None
        if engine is not None:
            await asyncio.to_thread(engine.shutdown)

    @contextlib.contextmanager
    def call(self, request_id: str, priority: int = 0) -> Iterator[Call]:
        """Take a request in, or say why not."""
        _ = self.engine
        if self._sleeping and not self.gate.closed:
            raise UnavailableError(f"the server is asleep: wake_up {sorted(self._sleeping)} first")
        with self.gate.register(request_id, priority) as call:
            yield call

    @contextlib.asynccontextmanager
    async def admit(self, call: Call, cost: int) -> AsyncIterator[Ticket | None]:
        """A ticket to run under, or None if the call was interrupted before it got one."""
        _ = self.engine
        async with self.gate.slot(call, cost) as key:
            if key and self.weights_fault:
                raise UnavailableError(f"the server will not generate until a good weight update: {self.weights_fault}")
            yield self.ticket(call, key) if key else None

    def ticket(self, call: Call, key: str = "") -> Ticket:
        return Ticket(call.request_id, key, self.policy_version, self.global_steps, call.interrupted)

    async def run(self, call: Call, job: Job) -> Any:
        try:
            async with self.admit(call, job.cost) as ticket:
                if ticket is None:
                    output = self.engine.turned_away(job, self.ticket(call))
                else:
                    with self.figures.sampling(ticket):
                        output = await self.watchdog.guard(self.engine.run(job, ticket))
        except RolloutError as error:
            self.figures.counts["failed"] += 1
            if isinstance(error, EngineError):
                await self._probe()
            raise
        self.figures.count_output(output)
        return output

    async def ask(self, what: str, work: Callable[[Engine], Awaitable[T]], deadline: float | None = None) -> T:
        """Something that a live engine answers between two steps."""
        engine = self.engine
        return await self.watchdog.guard(work(engine), what, deadline or engine.config.options.stall_timeout)

    async def interrupt(self, calls: Iterable[Call]) -> list[str]:
        """End these calls at their next step, and wait until they have returned."""
        ending = list(calls)
        self.gate.interrupt(ending)
        if keys := self.gate.interrupted_keys():
            await self.ask("an abort", lambda engine: engine.interrupt(keys))
        await self.gate.finished(ending)
        return [call.request_id for call in ending]

    async def drop_caches(self) -> None:
        await self.ask("dropping caches", lambda engine: engine.drop_caches())

    async def sleep(self) -> None:
        async def fall_asleep() -> None:
            if not self.engine.config.rollout.free_cache_engine or self._sleeping == SLEEP_TAGS:
                return
            self._sleeping = set(SLEEP_TAGS)
            await self.gate.drained()
            self.gate.hold("sleep")
            await self._end_phase()
            async with self._fatal("sleep"):
                await self.drop_caches()
                await self.ask("sleep", lambda engine: engine.sleep())

        await self._in_turn(fall_asleep)

    async def wake(self, tags: Iterable[str] | None) -> None:
        wanted = read_sleep_tags(tags)
        await self._in_turn(lambda: self._wake(wanted))

    async def update(self, apply: Callable[[Engine], Awaitable[list[Any]]], version: int | None = None) -> SyncReport:
        """Change the weights while nothing runs. `apply` returns each worker's report."""

        async def change() -> SyncReport:
            engine = self.engine
            self.gate.hold("update")
            try:
                await self.gate.drained()
                await self._end_phase()
                started = time.monotonic()
                await self._wake({"weights"})
                self.weights_fault = "an update was cut short"
                next_version = self.policy_version + 1 if version is None else version
                report = combine_reports(await apply(engine), next_version)
                await self.drop_caches()
                self.policy_version, self.weights_fault = next_version, None
                if report["missing"]:
                    self.weights_fault = f"{report['missing']} tensors still await a full update"
                self.figures.count_update(report, time.monotonic() - started)
                return report
            except WeightSyncError as error:
                self.weights_fault = f"the last one failed: {error}"
                await self._probe()
                raise
            finally:
                self.gate.release("update")

        return await self._in_turn(change)

    async def read_counters(self) -> dict[str, float]:
        self.figures.engine_counters = await self.ask("get_stats", lambda engine: engine.stats())
        return self.figures.engine_counters

    async def _end_phase(self) -> None:
        if self.figures.phase is not None:
            await self.read_counters()
            self.figures.end_phase()

    async def _report_now_and_then(self) -> None:
        """A phase that no sleep or update follows ends by being idle."""
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            if self.figures.phase is None:
                continue
            try:
                await self.read_counters()
            except RolloutError as error:
                logger.warning("The engine's counters could not be read: %s", error)
                continue
            if not self.gate.calls:
                self.figures.end_phase()
            elif not self.engine.config.rollout.disable_log_stats:
                self.figures.log_progress(self.gate.running, self.gate.waiting)

    async def _probe(self) -> None:
        """An error may have left a GPU unusable. The engine is then dead, so that a pool replaces it."""
        if self._engine is not None and self.watchdog.cause is None:
            await self.watchdog.probe(self._engine)

    async def _wake(self, tags: set[str]) -> None:
        _ = self.engine
        if waking := tags & self._sleeping:
            async with self._fatal("wake_up"):
                await self.ask("wake_up", lambda engine: engine.wake(waking))
            self._sleeping -= waking
        if not self._sleeping:
            self.gate.release("sleep")

    async def _in_turn(self, operation: Callable[[], Awaitable[T]]) -> T:
        """One operation at a time, each to its end even if its caller gives up."""

        async def locked() -> T:
            async with self._control:
                return await operation()

        return await asyncio.shield(locked())

    @contextlib.asynccontextmanager
    async def _fatal(self, what: str) -> AsyncIterator[None]:
        """After a failure in here, nobody knows what the workers hold."""
        try:
            yield
        except RolloutError as error:
            self.watchdog.declare_dead(f"{what} failed: {error}")
            raise
        except Exception as error:
            self.watchdog.declare_dead(f"{what} failed: {error!r}")
            raise self._death() from error

    def _death(self) -> RolloutError:
        return (UnavailableError if self._stopped else EngineError)(str(self.watchdog.cause))

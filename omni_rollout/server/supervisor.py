"""Taking one engine through the lifecycle, and running jobs on it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, Protocol, TypeVar

from omni_rollout.api.config import ServerConfig
from omni_rollout.api.engine import Admission, Engine, Job
from omni_rollout.base import upstream
from omni_rollout.base.errors import EngineError, InputError, RolloutError, UnavailableError, WeightSyncError
from omni_rollout.base.shared_call import SharedCall
from omni_rollout.server.gate import Gate, OpenRequest
from omni_rollout.server.janitor import Janitor
from omni_rollout.server.lifecycle import Lifecycle
from omni_rollout.server.stats_logger import StatsLogger
from omni_rollout.server.watchdog import Watchdog
from omni_rollout.weights.manifest import HeldWeights
from omni_rollout.weights.report import SyncReport, combine_reports, read_version

logger = logging.getLogger(__name__)
T = TypeVar("T")

REPORT_SECONDS = 10
CHECK_SECONDS = 0.25
PREPARED_AT_ONCE = 4


class PendingUpdate(Protocol):
    async def check(self) -> None:
        """Called now and then while running requests finish. It raises if the update is not worth the wait."""

    async def transfer(self) -> list[Any]:
        """Each worker's report."""


def make_engine(config: ServerConfig) -> Engine:
    """Each kind takes most of a minute to import, so only the one in use is."""
    if fault := upstream.fault():
        raise InputError(fault)
    if doubt := upstream.untested():
        logger.warning("%s. Run omni-rollout selftest before you trust it", doubt)
    if config.output_mode == "ar":
        upstream.require("An autoregressive policy", "engine_kwargs.vllm_omni.output_mode")
        from omni_rollout.tokens.engine import TokenEngine

        return TokenEngine(config)
    if config.output_mode == "diffusion":
        from omni_rollout.diffusion.engine import DiffusionEngine

        return DiffusionEngine(config)
    raise InputError(f"must be diffusion or ar, not {config.output_mode!r}", "engine_kwargs.vllm_omni.output_mode")


def _in_turn(operation: Callable[..., Awaitable[T]]) -> Callable[..., Awaitable[T]]:
    """One such operation at a time on a live engine, each to its end even if its caller gives up."""

    async def locked(self: "Supervisor", *args: Any) -> T:
        async with self._turn:
            _ = self.engine
            return await operation(self, *args)

    return lambda *args: asyncio.shield(locked(*args))


class Supervisor:
    def __init__(self, replica_rank: int = 0) -> None:
        self.gate, self.stats = Gate(), StatsLogger(replica_rank)
        self.watchdog = Watchdog(on_death=lambda cause: self.gate.enter(self.life.die(cause)))
        self._engine: Engine | None = None
        self.janitor = Janitor()
        self.fingerprint: str | None = None
        """As the last update left the weights."""
        self._interrupt_jobs = SharedCall(self._send_interruptions)
        self._drop_caches = SharedCall(lambda: self.ask("dropping caches", self.engine.drop_caches))
        self._read_counters = SharedCall(lambda: self.ask("get_stats", self.engine.stats))
        self._turn, self._preparing = asyncio.Lock(), asyncio.Semaphore(PREPARED_AT_ONCE)

    @property
    def life(self) -> Lifecycle:
        return self.gate.life

    @property
    def engine(self) -> Engine:
        """The engine, if it is alive."""
        self.life.check_alive()
        if not self.life.launched or self._engine is None:
            raise UnavailableError("the server has not been launched: call launch_server first")
        return self._engine

    async def launch(self, config: ServerConfig, make: Callable[[ServerConfig], Engine] | None = None) -> None:
        async def start() -> None:
            self._engine = await asyncio.to_thread(make or make_engine, config)
            await self._engine.start()
            self.gate.capacity = self._engine.capacity
            self.watchdog.watch(self._engine, lambda: self.gate.running > 0)

        async with self._turn:
            if self.life.launched:
                return
            try:
                async with self._fatal("the launch"), self.janitor.watching():
                    await self.watchdog.guard(start(), "the launch (launch_timeout)", config.options.launch_timeout)
            except RolloutError:
                await self._end_engine()
                raise
            unsynced = "load_format is dummy, and no weights have been synced yet"
            fault = unsynced if config.weights_arrive_by_sync else None
            self.gate.enter(self.life.launch(config.rollout.free_cache_engine, fault))
            self.watchdog.while_alive(self._report_now_and_then())

    async def stop(self) -> None:
        self.gate.enter(self.life.stop())
        self.stats.end_phases()
        self.watchdog.declare_dead(str(self.life.death))
        await self._end_engine()

    async def prepare(self, call: OpenRequest, make: Callable[[], Awaitable[T]]) -> T | None:
        """A few at a time, so that a flood of calls keeps no other call waiting. None if interrupted meanwhile."""
        came_late = call.interrupted.is_set()
        async with self._preparing:
            await asyncio.sleep(0)
            return None if call.interrupted.is_set() and not came_late else await make()

    async def run_all(self, call: OpenRequest, jobs: Iterable[Job]) -> list[Any]:
        """All of them end before the call does, whichever fails."""
        outputs = await asyncio.gather(*(self.run(call, job) for job in jobs), return_exceptions=True)
        for output in outputs:
            if isinstance(output, BaseException):
                raise output
        return outputs

    @contextlib.asynccontextmanager
    async def admit(self, call: OpenRequest, job: Job, room: int = 0) -> AsyncIterator[Admission]:
        """Its key is empty if the call was interrupted before the job could start."""
        async with self.gate.slot(call, job.cost, room, self.engine.shape_of(job)) as key:
            yield Admission(call.request_id, key, self.life.policy_version, self.life.global_steps, call.interrupted)

    async def run(self, call: OpenRequest, job: Job) -> Any:
        try:
            job, room = (job, 0) if call.interrupted.is_set() else await self.engine.gather(job, call.priority)
            async with self.admit(call, job, room) as admission:
                if admission.key:
                    with self.stats.sampling(call, job, admission):
                        output = await self.watchdog.guard(self.engine.run(job, admission))
                else:
                    output = self.engine.turned_away(job, admission)
        except RolloutError as error:
            self.stats.count(call, failed=1)
            if isinstance(error, EngineError):
                await self.watchdog.probe()
            raise
        self.stats.count_output(call, output)
        return output

    @contextlib.asynccontextmanager
    async def phase_of(self, call: OpenRequest) -> AsyncIterator[None]:
        """Around a call. No sleep or update need part a validation from the rollouts around it, so its calls do."""
        if call.purpose == "validation" and len(self.gate.calls) == 1:
            await self._end_phase("rollout")
        yield
        if call.purpose == "validation" and len(self.gate.calls) == 1:
            await self._end_phase("validation")

    async def ask(self, what: str, call: Callable[[], Awaitable[T]], deadline: float | None = None) -> T:
        """Something that a live engine answers between two steps."""
        try:
            return await self.watchdog.ask(call, what, deadline or self.engine.config.options.stall_timeout)
        except EngineError:
            await self.watchdog.probe()
            raise

    async def rpc(self, method: str, *args: Any, deadline: float | None = None) -> list[Any]:
        return await self.ask(method, lambda: self.engine.rpc(method, *args), deadline)

    async def interrupt(self, calls: Iterable[OpenRequest]) -> list[str]:
        """End these calls at their next step, and wait until they have returned."""
        ending = list(calls)
        self.gate.interrupt(ending)
        if any(call.running for call in ending):
            await self._interrupt_jobs()
        for call in ending:
            await self.gate.finished(call)
        return [call.request_id for call in ending]

    async def drop_caches(self) -> None:
        """An engine that has not launched has none."""
        self.life.check_alive()
        if self.life.launched:
            await self._drop_caches()

    async def read_counters(self) -> dict[str, float]:
        self.stats.engine_counters = await self._read_counters()
        return self.stats.engine_counters

    @_in_turn
    async def sleep(self) -> None:
        if self.life.sleep() == self.life:
            return
        was_asleep = self.life.asleep
        self.gate.enter(self.life.sleep(drain=True))
        await self.gate.drained()
        try:
            await self.ask("preparing to sleep", self.engine.prepare_to_sleep)
        except EngineError:
            # Nothing has left the device yet.
            self.gate.enter(self.life.wake(self.life.asleep - was_asleep))
            raise
        self.gate.enter(self.life.sleep())
        await self._end_phase()
        async with self._fatal("sleep"):
            with self.stats.timing("sleep_s"):
                await self.drop_caches()
                await self.ask("sleep", self.engine.sleep)

    @_in_turn
    async def wake(self, tags: Iterable[str] | None) -> None:
        await self._wake(self.life.asleep - self.life.wake(tags).asleep)

    async def _wake(self, tags: frozenset[str]) -> None:
        if tags:
            async with self._fatal("wake_up"):
                with self.stats.timing("wake_s"):
                    await self.ask("wake_up", lambda: self.engine.wake(tags))
            self.gate.enter(self.life.wake(tags))

    @_in_turn
    async def update(self, update: PendingUpdate, version: Any) -> SyncReport:
        """Change the weights while nothing runs."""
        version, asleep, fault = read_version(version), self.life.asleep, self.life.weights_fault
        self.gate.enter(self.life.begin_update())
        drained = asyncio.create_task(self.gate.drained())
        try:
            await self._wake(asleep - self.life.asleep)
            while not (await asyncio.wait([drained], timeout=CHECK_SECONDS))[0]:
                await update.check()
            await self._end_phase()
            started = time.monotonic()
            self.gate.enter(self.life.distrust_weights("an update was cut short"))
            report = combine_reports(await update.transfer(), self.life.next_version(version))
            await self._commit(report, started)
            return report
        except WeightSyncError as error:
            fault = fault if error.changed_nothing else f"the last one failed: {error}"
            self.gate.enter(self.life.distrust_weights(fault))
            await self.watchdog.probe()
            raise
        finally:
            drained.cancel()
            self.gate.enter(self.life.end_update())

    @_in_turn
    async def describe_weights(self) -> HeldWeights:
        return HeldWeights(**(await self.rpc("describe_weights"))[0])

    async def _send_interruptions(self) -> None:
        await self.ask("an abort", lambda: self.engine.interrupt(self.gate.interrupted_keys))

    async def _end_engine(self) -> None:
        engine, self._engine = self._engine, None
        try:
            if engine is not None:
                await asyncio.to_thread(engine.shutdown)
        finally:
            await asyncio.to_thread(self.janitor.clean_up)

    async def _commit(self, report: SyncReport, started: float) -> None:
        await self.drop_caches()
        self.fingerprint = report["fingerprint"]
        self.gate.enter(self.life.commit(report["policy_version"], report["missing"]))
        self.stats.count_update(report, time.monotonic() - started)

    async def _end_phase(self, *purposes: str) -> None:
        if self.stats.phases:
            await self.read_counters()
            self.stats.end_phases(*purposes)

    async def _report_now_and_then(self) -> None:
        """A phase that no sleep or update follows ends by being idle."""
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            if not self.stats.phases:
                continue
            try:
                await self.read_counters()
            except RolloutError as error:
                logger.warning("The engine's counters could not be read: %s", error)
                continue
            if not self.gate.calls:
                self.stats.end_phases()
            elif not self.engine.config.rollout.disable_log_stats:
                self.stats.log_progress(self.gate.running, self.gate.waiting)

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
            raise EngineError(str(self.life.death)) from error

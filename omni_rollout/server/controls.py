"""The server's methods for pausing, sleeping, health and profiling."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from omni_rollout.base.errors import EngineError, RolloutError
from omni_rollout.server.newer_arguments import known_arguments
from omni_rollout.server.supervisor import Supervisor
from omni_rollout.weights.report import read_version

logger = logging.getLogger(__name__)


class Controls:
    _supervisor: Supervisor
    _replica_rank: int

    async def cancel(self) -> list[str]:
        """Close the gate, and end every request at its next step. Returns their ids once they have returned."""
        return (await self.abort_all_requests(reset_prefix_cache=False, reject_request=True))["request_ids"]

    async def resume(self, **unknown: Any) -> None:
        """Take requests again after `cancel` or `abort_all_requests`."""
        known_arguments(unknown, self.resume)
        self._supervisor.gate.enter(self._supervisor.life.resume())

    async def abort_all_requests(
        self, reset_prefix_cache: bool = True, reject_request: bool = False, abort_only: bool = False, **unknown: Any
    ) -> dict[str, Any]:
        """As `cancel`, but new requests wait for `resume` unless `reject_request` is set.

        With `abort_only`, new requests go on as before, and the caches stay.
        """
        known_arguments(unknown, self.abort_all_requests)
        gate = self._supervisor.gate
        if not abort_only:
            gate.enter(gate.life.pause(cancel=reject_request))
        request_ids = await self._supervisor.interrupt(gate.calls.values())
        if reset_prefix_cache and not abort_only:
            await self._supervisor.drop_caches()
        return {"aborted_count": len(request_ids), "request_ids": request_ids}

    async def abort_request(self, request_id: str, reset_prefix_cache: bool = True, **unknown: Any) -> dict[str, Any]:
        """End one request at its next step. Its caller gets an aborted output."""
        known_arguments(unknown, self.abort_request)
        call = self._supervisor.gate.calls.get(request_id)
        if call is not None:
            await self._supervisor.interrupt([call])
            if reset_prefix_cache:
                await self._supervisor.drop_caches()
        return {"aborted": call is not None, "request_id": request_id}

    async def wait_for_requests_to_drain(self, **unknown: Any) -> None:
        """Return once no request is in flight."""
        known_arguments(unknown, self.wait_for_requests_to_drain)
        await self._supervisor.gate.drained()

    async def reset_prefix_cache(self, **unknown: Any) -> None:
        """Drop cached encodings and steps."""
        known_arguments(unknown, self.reset_prefix_cache)
        await self._supervisor.drop_caches()

    async def resume_kv_cache(self, **unknown: Any) -> None:
        """Caches refill by themselves."""
        known_arguments(unknown, self.resume_kv_cache)
        self._supervisor.life.check_alive()

    # verl's names for the same things.
    resume_generation = resume_engine_generation = open_submission_gate = resume
    clear_kv_cache = release_kv_cache = reset_prefix_cache

    async def sleep(self, **unknown: Any) -> None:
        """Finish what is in flight, then give the device's memory back."""
        known_arguments(unknown, self.sleep)
        await self._supervisor.sleep()

    async def wake_up(self, tags: Iterable[str] | None = None, **unknown: Any) -> None:
        """Undo `sleep`. The tags are `weights` and `kv_cache`, and both by default."""
        known_arguments(unknown, self.wake_up)
        await self._supervisor.wake(tags)

    async def set_global_steps(self, global_steps: int, **unknown: Any) -> None:
        """Name the training step of the requests that name none."""
        known_arguments(unknown, self.set_global_steps)
        self._supervisor.gate.enter(self._supervisor.life.at_step(read_version(global_steps, "global_steps")))

    async def get_status(self) -> dict[str, Any]:
        """The state and the counts. This never waits for the engine, and never raises."""
        gate, life, counts = self._supervisor.gate, self._supervisor.life, self._supervisor.stats.counts
        return {
            "state": life.state.value,
            "fault": life.death or life.weights_fault,
            "dead": life.death is not None,
            "policy_version": life.policy_version,
            "global_steps": life.global_steps,
            "running": gate.running,
            "waiting": gate.waiting,
            **{name: counts[name] for name in ("completed", "aborted", "failed")},
        }

    async def get_stats(self) -> dict[str, Any]:
        """The status, with the engine's own counters."""
        counters = await self._supervisor.read_counters()
        return await self.get_status() | counters

    async def get_totals(self) -> dict[str, float]:
        """The counters as they were last read, and the seconds in sleep, wake and sync. This never waits."""
        return self._supervisor.stats.totals()

    async def do_log_stats(self) -> None:
        """Log the state and the counters."""
        logger.info("replica %s: %s", self._replica_rank, await self.get_stats())

    async def check_health(self) -> None:
        """Raise unless the engine is alive."""
        engine = self._supervisor.engine
        await self._supervisor.watchdog.guard(
            engine.check_health(), "check_health", engine.config.options.stall_timeout
        )

    async def is_running(self) -> bool:
        """Whether the engine has launched, and has neither died nor been shut down."""
        return self._supervisor.life.launched and not await self.is_stopped()

    async def is_stopped(self) -> bool:
        """Whether the engine has ended."""
        return self._supervisor.life.death is not None

    async def errored(self) -> bool:
        return await self.is_stopped() and not self._supervisor.life.stopped

    async def dead_error(self) -> RolloutError | None:
        death = self._supervisor.life.death
        return None if death is None else EngineError(death)

    async def is_tracing_enabled(self) -> bool:
        """Whether requests are traced with OpenTelemetry, which the server does not do."""
        return False

    async def start_profile(self, profile_dir: str | None = None, **trainer_options: Any) -> None:
        """Record the workers with torch's profiler. Options meant for a trainer's other profilers are passed over."""
        config = self._supervisor.engine.config
        if profile_dir is None and (trainers := config.rollout.profiler) is not None:
            if not trainers.records(self._replica_rank):
                return
            profile_dir = None if "profile_dir" in config.options.model_fields_set else trainers.save_path
        folder = Path(profile_dir or config.options.profile_dir).absolute()
        await self._supervisor.rpc("start_trace", str(folder / f"replica-{self._replica_rank}"))

    async def stop_profile(self, **unknown: Any) -> list[str]:
        """The paths of the Chrome traces written, one for each worker."""
        known_arguments(unknown, self.stop_profile)
        return [path for path in await self._supervisor.rpc("stop_trace") if path]

"""Many replicas of one policy, used as one. docs/pool.md describes each method."""

import asyncio
import threading
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from omni_rollout.api.config import ServerConfig, with_options
from omni_rollout.api.failure import ReplicaLost
from omni_rollout.base.errors import InputError, RolloutError, UnavailableError
from omni_rollout.base.loop import twins
from omni_rollout.base.validation import parse, plain
from omni_rollout.pool.control import FanOut
from omni_rollout.pool.fleet import Fleet
from omni_rollout.pool.metrics import Metrics
from omni_rollout.pool.options import PoolOptions
from omni_rollout.pool.ray_cluster import RayCluster
from omni_rollout.pool.replica import Cluster
from omni_rollout.pool.request import Defaults
from omni_rollout.pool.sampler import Sampler
from omni_rollout.pool.scheduler import Dispatcher
from omni_rollout.pool.weight_store import Update
from omni_rollout.weights.report import SyncReport
from omni_rollout.weights.sources import read_source


class RolloutPool(Sampler):
    """Every method blocks, and has a twin whose name ends in `_async`."""

    def __init__(
        self,
        config: Any,
        model_config: Any,
        replicas: int = 2,
        *,
        ray_address: str | None = None,
        _cluster: Cluster | None = None,
        **options: Any,
    ) -> None:
        if type(replicas) is not int or replicas < 1:
            raise InputError(f"must be a positive integer (got {replicas!r:.80})", "replicas")
        chosen, metrics = parse(PoolOptions, options), Metrics()
        server = _with_absolute_path(ServerConfig.read(with_options(config, pixel_dtype="uint8"), model_config))
        self.model = server.model.path
        self._defaults = Defaults(server.sampling_defaults.get("seed"), server.options.branch_points)
        self._fleet = Fleet(_cluster or RayCluster(server, replicas, ray_address, chosen), replicas, chosen, metrics)
        self._dispatcher, self._fan_out = Dispatcher(self._fleet), FanOut(self._fleet)
        self._starting: asyncio.Task | None = None
        super().__init__(self._dispatcher, chosen, metrics)

    @property
    def servers(self) -> list[Any]:
        """The actor handles of the replicas that are up, by rank."""
        ready = dict(self._fleet.ready)
        return [ready[rank].actor.handle for rank in self._fleet.ranks if rank in ready]

    @property
    def policy_version(self) -> int:
        return self._fleet.ledger.version

    @property
    def global_steps(self) -> int | None:
        return self._fleet.global_steps

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    async def __aenter__(self) -> Self:
        await self.start_async()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shutdown_async()

    def start(self) -> None:
        """Launch every replica, and wait for them."""
        try:
            # Ray's processes end with the thread that started them: this one only if it is the main one.
            if threading.current_thread() is threading.main_thread() and not self._thread.closed:
                self._fleet.cluster.connect()
            self._thread.submit(self._start()).result()
        except BaseException:
            self.shutdown()
            raise

    async def start_async(self) -> None:
        try:
            await asyncio.wrap_future(self._thread.submit(self._start()))
        except BaseException:
            await self.shutdown_async()
            raise

    def shutdown(self) -> None:
        """End the replicas, and Ray if the pool started it. Requests in flight fail."""
        if not self._thread.closed:
            try:
                self._thread.submit(self._fleet.stop()).result()
            finally:
                self._fleet.cluster.disconnect()
                self._thread.close()

    async def shutdown_async(self) -> None:
        await asyncio.to_thread(self.shutdown)

    async def _tokenize(self, prompt: Any, negative_prompt: Any = None, image_data: Any = None) -> dict[str, Any]:
        """The prompt arguments of a request, from text."""
        self._check_started()
        for _ in range(self._options.max_attempts):
            replica = await self._fleet.some_replica()
            try:
                return await replica.ask("tokenize", prompt, negative_prompt, image_data)
            except InputError:
                raise
            except RolloutError:
                await replica.probe()
                if replica.fault is None:
                    raise
        raise ReplicaLost(str(replica.fault))

    async def _update_weights(self, weights: Any, peft_config: Any = None, version: int | None = None) -> SyncReport:
        """Load a state dict, a module, a PEFT adapter or a safetensors path into every replica, or into none."""
        self._check_started()
        source = await asyncio.to_thread(read_source, weights, peft_config)
        tensors = dict(source.tensors())
        update = Update(await self._fleet.cluster.store(tensors), frozenset(tensors), source.peft_config)
        return await self._control.update(update, _integer(version, "version"))

    async def _remove_lora(self, version: int | None = None) -> SyncReport:
        """Go back to the base weights. This counts as an update."""
        return await self._control.update(Update(), _integer(version, "version"))

    async def _cancel(self) -> None:
        """Stop all work at its next step. Its callers keep waiting, and it continues after `resume`."""
        await self._control.cancel()

    async def _resume(self) -> None:
        await self._control.resume()

    async def _reset_prefix_cache(self) -> None:
        await self._control.tell("reset_prefix_cache")

    async def _sleep(self) -> None:
        """Finish what the replicas hold, then give their devices' memory back."""
        await self._control.sleep()

    async def _wake_up(self, tags: Iterable[str] | None = None) -> None:
        await self._control.wake(tags)

    async def _set_global_steps(self, global_steps: int) -> None:
        await self._control.set_global_steps(_integer(global_steps, "global_steps"))

    async def _status(self) -> dict[str, Any]:
        """This never waits for a replica."""
        fleet = self._fleet
        states = {
            "failed": fleet.outage(fleet.ranks),
            "updating": "update" in fleet.holds,
            "asleep": "sleep" in fleet.holds,
            "paused": "pause" in fleet.holds,
            "starting": not self.servers,
        }
        return {
            "state": next((state for state, holds in states.items() if holds), "serving"),
            "model": self.model,
            "replicas": len(fleet.ranks),
            "replicas_ready": len(self.servers),
            "policy_version": self.policy_version,
            "fingerprint": fleet.ledger.report and fleet.ledger.report["fingerprint"],
            "global_steps": self.global_steps,
            "defaults": asdict(self._defaults),
        }

    tokenize, tokenize_async = twins(_tokenize)
    update_weights, update_weights_async = twins(_update_weights)
    remove_lora, remove_lora_async = twins(_remove_lora)
    cancel, cancel_async = twins(_cancel)
    resume, resume_async = twins(_resume)
    reset_prefix_cache, reset_prefix_cache_async = twins(_reset_prefix_cache)
    sleep, sleep_async = twins(_sleep)
    wake_up, wake_up_async = twins(_wake_up)
    set_global_steps, set_global_steps_async = twins(_set_global_steps)
    status, status_async = twins(_status)

    @property
    def _control(self) -> FanOut:
        self._check_started()
        return self._fan_out

    async def _start(self) -> None:
        if self._starting is None:
            self._fleet.cluster.connect()
            self._starting = asyncio.create_task(self._fleet.start())
        await self._starting

    def _check_started(self) -> None:
        if self._starting is None:
            raise UnavailableError("the pool has not been started: call start first")

    async def _admit(self) -> None:
        self._check_started()
        # Waiting would hang a caller that forgot to wake it. One that has cancelled means its work to wait.
        if self._fleet.sleeping and "pause" not in self._fleet.holds:
            raise UnavailableError(f"the pool is asleep: wake_up {sorted(self._fleet.sleeping)} first")

    async def _read_gauges(self) -> dict[str, float]:
        engines = await self._fleet.engine_stats()
        if engines.get("forward_passes"):
            engines["batch_size"] = engines["forward_rows"] / engines["forward_passes"]
        return {
            "replicas_ready": len(self.servers),
            "policy_version": self.policy_version,
            "samples_queued": self._dispatcher.router.queued,
            "samples_in_flight": sum(replica.load for replica in self._fleet.ready.values()),
            **{f"engine_{name}": value for name, value in engines.items()},
        }


def _with_absolute_path(config: ServerConfig) -> ServerConfig:
    """A replica's working folder is not the caller's."""
    folder = Path(config.model.path).expanduser()
    if not folder.is_dir():
        return config
    return replace(config, model=config.model.model_copy(update={"path": str(folder.absolute())}))


def _integer(value: Any, field: str) -> Any:
    value = plain(value)
    if value is not None and type(value) is not int:
        raise InputError(f"must be an integer (got {value!r:.80})", field)
    return value

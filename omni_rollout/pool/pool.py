"""Many replicas of one policy, used as one. docs/reference/pool.md describes each method."""

import asyncio
import threading
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from omni_rollout.api.config import ServerConfig, with_lora, with_options
from omni_rollout.base.errors import UnavailableError
from omni_rollout.base.loop import twins
from omni_rollout.base.validation import parse, read_integer
from omni_rollout.pool.control import Controller
from omni_rollout.pool.fleet import Fleet
from omni_rollout.pool.metrics import Metrics
from omni_rollout.pool.options import PoolOptions
from omni_rollout.pool.ray_cluster import RayCluster
from omni_rollout.pool.request import RequestDefaults
from omni_rollout.pool.sampler import Sampler
from omni_rollout.pool.scheduler import Scheduler
from omni_rollout.server.lifecycle import State
from omni_rollout.weights.lora_file import LoraFile
from omni_rollout.weights.manifest import HeldWeights


class RolloutPool(Sampler):
    """Replicas of one policy on Ray, with retries and replacement. Each method blocks, and has a twin that ends in
    `_async`. The configs are those of `RolloutServer`, and `options` are those of `PoolOptions`."""

    def __init__(
        self,
        config: Any,
        model_config: Any,
        replicas: int = 2,
        *,
        ray_address: str | None = None,
        _cluster: RayCluster | None = None,
        **options: Any,
    ) -> None:
        replicas = read_integer(replicas, "replicas", least=1)
        chosen, metrics = parse(PoolOptions, options), Metrics()
        # The pool sends the adapter itself, since a replica's machine may not have the file.
        lora = ServerConfig.read(config, model_config).options.lora
        self._lora = LoraFile.open(lora) if lora else None
        config = with_options(with_lora(config, None), pixel_dtype="uint8")
        server = _with_absolute_path(ServerConfig.read(config, model_config))
        self.model, self._can_sleep = server.model.path, server.rollout.free_cache_engine
        self._defaults = RequestDefaults(server.sampling_defaults.get("seed"), server.options.branch_points)
        self._fleet = Fleet(_cluster or RayCluster(server, replicas, ray_address, chosen), replicas, chosen, metrics)
        self._scheduler, self._controller = Scheduler(self._fleet), Controller(self._fleet)
        self._starting: asyncio.Task | None = None
        super().__init__(self._scheduler, chosen, metrics)

    @property
    def servers(self) -> list[Any]:
        """The actor handles of the replicas that are up, by rank."""
        ready = dict(self._fleet.ready)
        return [ready[rank].actor.handle for rank in self._fleet.ranks if rank in ready]

    @property
    def policy_version(self) -> int:
        """The version of the weights that new samples get."""
        return self._fleet.life.policy_version

    @property
    def global_steps(self) -> int | None:
        """What `set_global_steps` last set."""
        return self._fleet.life.global_steps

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
        """As `start`, from any event loop."""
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
        """As `shutdown`, from any event loop."""
        await asyncio.to_thread(self.shutdown)

    async def _tokenize(
        self,
        prompt: Any,
        negative_prompt: Any = None,
        image_data: Any = None,
        audio_data: Any = None,
        video_data: Any = None,
    ) -> dict[str, Any]:
        """The prompt arguments of a request, from text."""
        self._check_started()
        return await self._fleet.ask_any("tokenize", prompt, negative_prompt, image_data, audio_data, video_data)

    async def _describe_weights(self) -> HeldWeights:
        """For the HTTP client, which sends only the base tensors of a module that the replicas lack."""
        return await self._control("describe_weights")

    async def _status(self) -> dict[str, Any]:
        """This never waits for a replica."""
        fleet, state = self._fleet, self._fleet.life.state
        if fleet.outage(fleet.ranks):
            state = State.FAILED
        elif state is State.SERVING and not self.servers:
            state = State.STARTING
        return {
            "state": state.value,
            "model": self.model,
            "replicas": len(fleet.ranks),
            "replicas_ready": len(self.servers),
            "policy_version": self.policy_version,
            "fingerprint": fleet.weights.report and fleet.weights.report["fingerprint"],
            "global_steps": self.global_steps,
            "defaults": asdict(self._defaults),
        }

    tokenize, tokenize_async = twins(_tokenize)
    describe_weights, describe_weights_async = twins(_describe_weights)
    status, status_async = twins(_status)

    async def _control(self, method: str, **arguments: Any) -> Any:
        self._check_started()
        # To its end even if its caller gives up, so that the replicas never differ.
        return await asyncio.shield(self._fleet.background.spawn(getattr(self._controller, method)(**arguments)))

    async def _start(self) -> None:
        if self._starting is None:
            self._fleet.cluster.connect()
            self._starting = asyncio.create_task(self._launch())
        await self._starting

    async def _launch(self) -> None:
        await self._fleet.start(self._can_sleep)
        if self._lora is not None:
            for weights, component in self._lora.updates(await self._controller.describe_weights()):
                await self._controller.update_weights(weights, None, 0, component)

    def _check_started(self) -> None:
        if self._starting is None:
            raise UnavailableError("the pool has not been started: call start first")

    async def _admit(self) -> None:
        self._check_started()
        self._fleet.life.check_accepts()

    async def _read_gauges(self) -> dict[str, float]:
        engines = await self._fleet.engine_stats()
        if engines.get("forward_passes"):
            engines["batch_size"] = engines["forward_rows"] / engines["forward_passes"]
        return {
            "replicas_ready": len(self.servers),
            "policy_version": self.policy_version,
            "samples_queued": self._scheduler.queued,
            "samples_in_flight": sum(replica.load for replica in self._fleet.ready.values()),
            **{f"engine_{name}": value for name, value in engines.items()},
        }


def _with_absolute_path(config: ServerConfig) -> ServerConfig:
    """A replica's working folder is not the caller's."""
    folder = Path(config.model.path).expanduser()
    if not folder.is_dir():
        return config
    return replace(config, model=config.model.model_copy(update={"path": str(folder.absolute())}))

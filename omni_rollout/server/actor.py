"""The rollout server: a plain class with async methods, which `ray.remote` makes an actor of."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fastapi import FastAPI

from omni_rollout.api.config import RolloutMode, ServerConfig, is_validation
from omni_rollout.api.engine import Unread
from omni_rollout.api.outputs import GroupOutput
from omni_rollout.api.request import Request, read_group_size
from omni_rollout.base.errors import InputError, RolloutError
from omni_rollout.base.quiet import kept_log_levels, set_upstream_level
from omni_rollout.base.validation import as_dict, check_text, plain
from omni_rollout.routes.web_server import WebServer, free_ports, replica_host
from omni_rollout.sampling.settings import overlay
from omni_rollout.server.controls import Controls
from omni_rollout.server.gate import OpenRequest
from omni_rollout.server.metrics import with_metrics
from omni_rollout.server.newer_arguments import known_arguments
from omni_rollout.server.stats_logger import show_stats
from omni_rollout.server.supervisor import Supervisor
from omni_rollout.server.syncing import WeightSyncing
from omni_rollout.server.tensor_bytes import send_tensors_as_bytes
from omni_rollout.server.token_methods import TokenMethods
from omni_rollout.weights.address import unique_job_id
from omni_rollout.weights.lora_file import LoraFile

MAX_CONCURRENCY = 100_000
"""For the actor's options. At Ray's default of 1,000, waiting requests would keep control calls out."""


class RolloutServer(Controls, WeightSyncing, TokenMethods):
    """One replica of a policy. docs/reference/server.md describes each method."""

    def __init__(
        self,
        config: Any,
        model_config: Any,
        rollout_mode: Any = RolloutMode.STANDALONE,
        workers: Sequence[Any] = (),
        replica_rank: int = 0,
        node_rank: int = 0,
        gpus_per_node: int = 1,
        nnodes: int = 1,
        cuda_visible_devices: str | None = None,
    ) -> None:
        # Nothing is checked until the launch: an error in an actor's constructor reaches its caller as a dead actor.
        self._config, self._model_config, self._mode, self._nnodes = config, model_config, rollout_mode, nnodes
        self._replica_rank, self._job_id = replica_rank, unique_job_id()
        self._supervisor = Supervisor(replica_rank)
        self._sending, self._calling = asyncio.Lock(), asyncio.Lock()
        self._web = WebServer(replica_host(replica_rank))
        self._scraped: WebServer | None = None
        self._master_ports = free_ports(self._web.host, 2)
        os.environ.update(VERL_REPLICA_RANK=str(replica_rank), VERL_RAY_JOB_ID=self._job_id)
        if cuda_visible_devices:
            os.environ["CUDA_VISIBLE_DEVICES"] = str(cuda_visible_devices)

    async def launch_server(
        self,
        master_address: str | None = None,
        master_port: int | None = None,
        dp_rpc_port: int | None = None,
        api_key: str | None = None,
    ) -> None:
        """Start the engine. `api_key` guards its HTTP routes. The rest join a replica's nodes in verl; ours has one."""
        if self._nnodes != 1:
            raise InputError("a replica must fit on one node: lower tensor_model_parallel_size", "nnodes")
        modes = [mode.value for mode in RolloutMode]
        if plain(self._mode) not in modes:
            raise InputError(f"must be one of {', '.join(modes)}, not {self._mode!r}", "rollout_mode")
        send_tensors_as_bytes()
        with kept_log_levels():
            config, is_first = ServerConfig.read(self._config, self._model_config), not self._supervisor.life.launched
            # A program that has set up logging, or asked vLLM for errors alone, decides for itself.
            if set_upstream_level(config.options.verbose) != "ERROR" and not logging.getLogger().handlers:
                show_stats()
            lora = await asyncio.to_thread(LoraFile.open, config.options.lora) if config.options.lora else None
            await self._supervisor.launch(config)
            if lora is not None and is_first:
                await self._start_with(lora)
            if self._web.port is None:
                app = await self._supervisor.ask("building the app", lambda: self._supervisor.engine.build_app(self))
                self._web.api_key = api_key
                await self._web.start(with_metrics(app, self._supervisor))

    async def serve_routes(self, host: str) -> tuple[str, int | None]:
        """Move the HTTP routes from loopback to `host`. They keep the key that `launch_server` was given."""
        await self._web.move_to(host)
        return self._web.host, self._web.port

    async def serve_metrics(self, host: str, port: int = 0) -> tuple[str, int | None]:
        """Serve `/metrics`, and nothing else, on an address that other machines reach."""
        if self._scraped is None:
            self._scraped = WebServer(host, self._web.api_key)
            self._scraped.listen(port)
            await self._scraped.start(with_metrics(FastAPI(openapi_url=None), self._supervisor))
        return self._scraped.host, self._scraped.port

    async def shutdown(self) -> None:
        """End the engine and its processes. Requests in flight raise."""
        await self._supervisor.stop()
        for web in filter(None, (self._web, self._scraped)):
            await web.stop()

    async def generate(
        self,
        prompt_ids: Any = None,
        sampling_params: Any = None,
        request_id: str = "",
        image_data: Any = None,
        video_data: Any = None,
        audio_data: Any = None,
        mm_processor_kwargs: Any = None,
        negative_prompt_ids: Any = None,
        prompt_mask: Any = None,
        extra_prompt_ids: Any = None,
        negative_extra_prompt_ids: Any = None,
        priority: int = 0,
        resume_from: Any = None,
        **unknown: Any,
    ) -> Any:
        """One sample: a `DiffusionOutput`, or a `TokenOutput` from an autoregressive policy."""
        known_arguments(unknown, RolloutServer.generate)
        request = Request(
            prompt_ids=prompt_ids,
            sampling_params=sampling_params,
            request_id=request_id,
            image_data=image_data,
            video_data=video_data,
            audio_data=audio_data,
            mm_processor_kwargs=mm_processor_kwargs,
            negative_prompt_ids=negative_prompt_ids,
            prompt_mask=prompt_mask,
            extra_prompt_ids=extra_prompt_ids,
            negative_extra_prompt_ids=negative_extra_prompt_ids,
            priority=priority,
            resume_from=resume_from,
        )
        engine = self._supervisor.engine
        async with self._registered(request) as call:
            job = await self._supervisor.prepare(call, lambda: engine.prepare(self._at_this_step(request)))
            return await self._supervisor.run(call, job or Unread(request))

    async def generate_group(
        self,
        prompt_ids: Any = None,
        sampling_params: Any = None,
        request_id: str = "",
        n: int = 1,
        branch_points: Sequence[int] | None = None,
        **arguments: Any,
    ) -> GroupOutput:
        """`n` samples of one prompt, whose seeds count up from `seed`. `arguments` are those of `generate`."""
        engine, n = self._supervisor.engine, read_group_size(n)
        arguments = known_arguments(arguments, RolloutServer.generate)
        request = Request.of(arguments, prompt_ids=prompt_ids, sampling_params=sampling_params, request_id=request_id)
        if request.resume_from is not None:
            raise InputError("continues one sample: pass each sample's partial to generate", "resume_from")
        async with self._registered(request) as call:
            splits = engine.config.options.branch_points if branch_points is None else plain(branch_points)
            jobs = await self._supervisor.prepare(
                call, lambda: engine.prepare_group(self._at_this_step(request), n, splits)
            )
            samples = await self._supervisor.run_all(call, jobs or [Unread(request)] * n)
        return GroupOutput.gather(request_id, samples)

    async def tokenize(
        self,
        prompt: Any,
        negative_prompt: Any = None,
        image_data: Any = None,
        audio_data: Any = None,
        video_data: Any = None,
    ) -> dict[str, Any]:
        """The prompt arguments of `generate` for a text, in the model's own template."""
        check_text(prompt, "prompt")
        check_text(negative_prompt, "negative_prompt")
        return await asyncio.to_thread(
            self._supervisor.engine.tokenize, prompt, negative_prompt, image_data, audio_data, video_data
        )

    async def get_master_address(self) -> tuple[str, int, int]:
        """A host and two free ports, as verl asks for."""
        return self._web.host, self._master_ports[0], self._master_ports[1]

    async def get_server_address(self) -> tuple[str, int | None]:
        """The host and the port of the replica's HTTP routes."""
        _ = self._supervisor.engine
        return self._web.host, self._web.port

    async def get_rollout_config(self) -> Any:
        """The config, as it was given."""
        return self._config

    async def _start_with(self, lora: LoraFile) -> None:
        try:
            for weights, component in lora.updates(await self.describe_weights()):
                await self.update_weights(weights, None, 0, component)
        except RolloutError as error:
            # It must not go on to serve the base in the adapter's place.
            await self._supervisor.stop()
            raise InputError(error.args[0], "lora") from error

    @contextlib.asynccontextmanager
    async def _registered(self, request: Request) -> AsyncIterator[OpenRequest]:
        given = request.sampling_params if isinstance(request.sampling_params, Mapping) else {}
        with self._supervisor.gate.register(request.request_id, request.priority) as call:
            if is_validation(given, self._supervisor.engine.config.rollout.val_kwargs):
                call.purpose = "validation"
            if isinstance(step := given.get("global_steps"), int):
                call.step = step
            async with self._supervisor.phase_of(call):
                yield call

    def _at_this_step(self, request: Request) -> Request:
        """A request that names no training step belongs to the one that `set_global_steps` named."""
        if (step := self._supervisor.life.global_steps) is None:
            return request
        given = as_dict(request.sampling_params, "sampling_params")
        return replace(request, sampling_params=overlay({"global_steps": step}, given))

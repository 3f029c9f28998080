"""vllm-omni's `AsyncOmni`, behind the server's engine interface. Every answer of it is checked here.

From vllm-omni we take the worker processes, their transformers and process groups, and the calls that run
between two steps. Its request, latents and image are dummies: it would batch only requests with equal settings, spend
host time on each at every step, and discard an aborted one's progress. The real jobs and results travel inside them.
"""

import asyncio
import contextlib
import json
import logging
import tempfile
import uuid
from collections.abc import Hashable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from fastapi import FastAPI
from vllm_omni.entrypoints.async_omni import AsyncOmni
from vllm_omni.inputs.data import OmniDiffusionSamplingParams
from vllm_omni.platforms import current_omni_platform

from omni_rollout.api.config import ServerConfig
from omni_rollout.api.engine import Admission, Engine, Unread, values_of
from omni_rollout.api.outputs import DiffusionOutput
from omni_rollout.api.request import Request
from omni_rollout.base.errors import EngineError, InputError
from omni_rollout.base.upstream import SharedPatch
from omni_rollout.diffusion.app import build_image_app
from omni_rollout.diffusion.job import DiffusionJob, DiffusionJobMaker
from omni_rollout.diffusion.job_channel import MOST_CARRIERS, JobBatch, JobChannel, Results
from omni_rollout.diffusion.launching.engine_options import idle_options
from omni_rollout.diffusion.launching.failures import LaunchFailures, refuse_a_second_engine
from omni_rollout.diffusion.launching.launch import engine_arguments, pass_tokens
from omni_rollout.diffusion.launching.memory_plan import plan_memory
from omni_rollout.diffusion.launching.process_groups import PrivateProcessGroups
from omni_rollout.diffusion.launching.refusals import check_family
from omni_rollout.diffusion.launching.warm_up import WARM_UP, WarmUp
from omni_rollout.diffusion.micro_batcher import MicroBatcher, pass_shape
from omni_rollout.diffusion.outcomes import Failed, Stopped
from omni_rollout.diffusion.patches import plain_streams, polling_less_often, queues_in_one_context
from omni_rollout.diffusion.plugin import OURS, PIPELINE, register
from omni_rollout.diffusion.results import to_output
from omni_rollout.pipelines.registry import open_family
from omni_rollout.pipelines.requests import tokenize_prompts
from omni_rollout.pipelines.storage.model_index import INDEX, MODULAR_INDEX

logger = logging.getLogger(__name__)

PASSES_UNDER_WAY = 4
"""How many full passes' worth of samples may be under way. The rest wait at the gate, holding only their prompts."""
_POLLING = SharedPatch(polling_less_often)
_ONE_CONTEXT = SharedPatch(queues_in_one_context)


class DiffusionEngine(Engine):
    def __init__(self, config: ServerConfig) -> None:
        super().__init__(config)
        self.family = open_family(config.model.path, config.model.architecture)
        check_family(self.family, config)
        tokens = self._pass_tokens = pass_tokens(config)
        for_the_pipeline = {
            "folder": str(self.family.checkpoint.folder),
            "architecture": self.family.checkpoint.architecture,
            "options": config.options.model_dump(exclude={"sampling", "validation_sampling"}),
            "attn_backend": config.model.attn_backend,
            "max_batch_tokens": tokens,
            "weights_arrive_by_sync": config.weights_arrive_by_sync,
        }
        self.arguments = engine_arguments(config, str(self.family.checkpoint.folder), for_the_pipeline)
        rows, group = config.options.exact_batch, config.given.get("n")
        # An exact pass has that many rows anyway, and the second micro-batch starts while the first one ends.
        most = max(self.arguments.max_num_seqs or 1, 2 * (rows or 0))
        # Rounded so that so many of the cheapest jobs fill it exactly.
        least_cost = -(-PASSES_UNDER_WAY * tokens // most)
        self.capacity = least_cost * most
        self.jobs = DiffusionJobMaker(self.family, config, least_cost)
        self._model_digest = self.jobs.model_digest
        self._micro_batcher = MicroBatcher(self.family, rows, group not in (None, 1)) if rows else None
        self._channel = JobChannel(self._send)
        self.omni: Any = None
        self._groups = PrivateProcessGroups()
        self._patches = contextlib.ExitStack()

    async def start(self) -> None:
        for message in idle_options(self.config.engine_overrides):
            logger.warning("%s", message)
        plan = await asyncio.to_thread(plan_memory, self.family, self.config, self._pass_tokens, self.config.sleeps)
        self.arguments.additional_config[OURS]["memory"] = asdict(plan)
        failures = LaunchFailures(self._patches.enter_context(tempfile.TemporaryDirectory(prefix="omni-rollout-")))
        self.arguments.additional_config[OURS]["failures"] = failures.folder
        register()
        self._patches.enter_context(_POLLING.held())
        options = self.arguments.get_explicit_kwargs_dict() | {"model": self._folder_for_upstream()}
        if options["model"] != str(self.family.checkpoint.folder) and options.pop("deploy_config", None):
            logger.warning("deploy_config has no effect on %s", self.family.checkpoint.architecture)
        options["max_num_seqs"] = max(self.arguments.max_num_seqs or 1, MOST_CARRIERS)
        # Its pool of memory is for its own sleep, and would keep what ours frees.
        options["enable_sleep_mode"] = False
        alone = self.config.parallelism.ranks == 1
        if alone and options.get("distributed_executor_backend") != "mp":
            refuse_a_second_engine()
        backend = current_omni_platform.dist_backend if alone else None
        with failures.explaining(), _ONE_CONTEXT.held(), plain_streams(), self._groups.in_use(backend):
            self.omni = await asyncio.to_thread(AsyncOmni, **options)
        # The first request starts the engine's loop, on whose thread all later calls then run.
        await self._send(JobBatch())
        self.ranks = len(await self.rpc("ping"))
        if (fast := self.config.options.fast_steps) and (refusal := (await self.rpc("set_fast_steps", fast))[0]):
            raise InputError(refusal)
        warm_up = await asyncio.to_thread(self._warm_up)
        with failures.explaining():
            result = (await self._send(warm_up)).get(WARM_UP) if warm_up else None
        if isinstance(result, Failed):
            raise EngineError(f"compiling failed: {result.error}; set enforce_eager to run without it")

    async def build_app(self, server: Any) -> FastAPI:
        return await build_image_app(self.omni, self.arguments, server)

    def tokenize(
        self, prompt: Any, negative_prompt: Any = None, images: Any = None, audio: Any = None, video: Any = None
    ) -> dict[str, Any]:
        recordings = {name: x for name, x in (("audio_data", audio), ("video_data", video)) if x is not None}
        if self.family.recording_rates() is None:
            Request.of(recordings).refuse(*recordings, model=self.family.checkpoint.architecture)
        return tokenize_prompts(self.family, prompt, negative_prompt, images) | recordings

    async def prepare(self, request: Request) -> DiffusionJob:
        if request.image_data is request.video_data is request.audio_data is None:
            return self.jobs.single(request)
        return await asyncio.to_thread(self.jobs.single, request)

    async def prepare_group(self, request: Request, n: int, branch_points: Sequence[int]) -> list[DiffusionJob]:
        return await asyncio.to_thread(self.jobs.group, request, n, branch_points)

    async def gather(self, job: DiffusionJob | Unread, priority: int) -> tuple[DiffusionJob | Unread, int]:
        if self._micro_batcher is None or isinstance(job, Unread) or not job.settings.takes_noise:
            return job, job.cost
        return await self._micro_batcher.gather(job, priority, self.capacity)

    def shape_of(self, job: DiffusionJob | Unread) -> Hashable:
        # A micro-batch is together already, and must stay in its order.
        if isinstance(job, Unread) or (self._micro_batcher is not None and job.settings.takes_noise):
            return None
        return pass_shape(self.family, job)

    async def run(self, job: DiffusionJob, admission: Admission) -> DiffusionOutput:
        if admission.interrupted.is_set():
            return self.turned_away(job, admission)
        with self._micro_batcher.timing(job) if self._micro_batcher else contextlib.nullcontext():
            result = await self._channel.result_of(
                replace(job, key=admission.key, policy_version=admission.policy_version)
            )
        return to_output(job, admission, result, self.config.options, self._model_digest)

    def turned_away(self, job: DiffusionJob | Unread, admission: Admission) -> DiffusionOutput:
        if isinstance(job, Unread):
            return DiffusionOutput(torch.empty(0), **job.aborted(admission))
        return to_output(job, admission, Stopped(), self.config.options, self._model_digest)

    async def interrupt(self, keys: list[str]) -> None:
        await self.rpc("interrupt_jobs", keys)

    async def rpc(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        await self._channel.settle()
        try:
            answer = await self.omni.collective_rpc("on_every_rank", args=(method, args, kwargs))
        except Exception as error:
            raise EngineError(f"{method} did not reach the workers: {error!r}") from error
        # Success is [[value]], a failure [{"error": ...}], and a dead worker [].
        if not answer or not isinstance(answer[0], list) or not answer[0]:
            raise EngineError(f"{method} got no answer from the workers: {answer}")
        return values_of(method, answer[0][0])

    async def drop_caches(self) -> None:
        await self.rpc("drop_caches")

    async def prepare_to_sleep(self) -> None:
        if self.arguments.enable_sleep_mode:
            await self.rpc("reserve_host_copy")

    async def sleep(self) -> None:
        if self.arguments.enable_sleep_mode:
            await self.rpc("leave_device")

    async def wake(self, tags: frozenset[str]) -> None:
        if self.arguments.enable_sleep_mode and "weights" in tags:
            await self.rpc("return_to_device")

    async def stats(self) -> dict[str, float]:
        return (await self.rpc("rollout_stats"))[0]

    async def check_health(self) -> None:
        try:
            await self.omni.check_health()
        except Exception as error:
            raise EngineError(f"the health check failed: {error!r}") from error

    def shutdown(self) -> None:
        if self.omni is not None:
            with self._groups.in_use():
                self.omni.shutdown()
            self.omni = None
        self._patches.close()

    def _folder_for_upstream(self) -> str:
        """From BAGEL's own config it would start the stages of a pipeline of its own, so it is shown a stand-in."""
        if (folder := self.family.checkpoint.folder / INDEX).exists() or (folder.parent / MODULAR_INDEX).exists():
            return str(folder.parent)
        stand_in = Path(self._patches.enter_context(tempfile.TemporaryDirectory(prefix="omni-rollout-model-")))
        (stand_in / "transformer").mkdir()
        (stand_in / "transformer" / "config.json").write_text("{}")
        (stand_in / INDEX).write_text(json.dumps({"_class_name": PIPELINE}))
        return str(stand_in)

    def _warm_up(self) -> WarmUp | None:
        may_compile = current_omni_platform.supports_torch_inductor() or self.config.options.compile_on_cpu
        compiles = may_compile and not self.arguments.enforce_eager
        return WarmUp.plan(self.jobs, self.config, self._pass_tokens) if compiles else None

    async def _send(self, payload: JobBatch | WarmUp) -> Results:
        # The same for every request, so that the scheduler keeps them all running. The settings are in the jobs.
        parameters = OmniDiffusionSamplingParams(num_inference_steps=2, seed=0, extra_args={"payload": payload})
        try:
            outputs = [output async for output in self.omni.generate({"prompt": ""}, parameters, uuid.uuid4().hex)]
        except Exception as error:
            raise EngineError(f"the engine failed the request: {error!r}") from error
        metadata = (outputs[-1].multimodal_output or {}).get("metadata", {}) if outputs else {}
        if "rollout" not in metadata:
            raise EngineError(f"the engine dropped the request: {getattr(outputs and outputs[-1], 'error', None)}")
        return metadata["rollout"]

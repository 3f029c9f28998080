"""vLLM's `AsyncLLM`, behind the server's engine interface."""

import asyncio
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI
from torch import Tensor
from vllm.pooling_params import PoolingParams
from vllm.utils.async_utils import cancel_task_threadsafe
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from omni_rollout.api.config import ServerConfig
from omni_rollout.api.engine import Admission, Engine, Unread, values_of
from omni_rollout.api.request import Request
from omni_rollout.api.token_output import TokenOutput
from omni_rollout.base.errors import EngineError, InputError
from omni_rollout.base.validation import as_dict, parse
from omni_rollout.tokens.app import build_token_app
from omni_rollout.tokens.faults import engine_call, refusing
from omni_rollout.tokens.generation.beams import BeamJob, BeamSearch
from omni_rollout.tokens.generation.completions import CompletionRunner
from omni_rollout.tokens.generation.submit import submit
from omni_rollout.tokens.job import TokenJob, TokenJobMaker
from omni_rollout.tokens.launch import engine_config
from omni_rollout.tokens.prompts.media_check import MediaCheck
from omni_rollout.tokens.prompts.prompt import TokenPrompt
from omni_rollout.tokens.render import Renderer
from omni_rollout.tokens.settings import BeamSettings, PoolingSettings, read_settings

BATCHES_ADMITTED = 2
"""The engine holds a batch in waiting, so that a finished request's place is filled at the next step."""
POOLING_TASKS = ("embed", "classify", "token_classify", "token_embed")


@dataclass(frozen=True)
class PoolingJob:
    prompt: TokenPrompt
    parameters: PoolingParams
    priority: int
    cost: int = 1


class TokenEngine(Engine):
    def __init__(self, config: ServerConfig) -> None:
        super().__init__(config)
        read_settings(config.options.sampling)
        self.vllm_config = engine_config(config)
        self.capacity = BATCHES_ADMITTED * self.vllm_config.scheduler_config.max_num_seqs
        self.llm: Any = None
        self._counters: Counter[str] = Counter()

    async def start(self) -> None:
        await asyncio.to_thread(self._start)
        self._tasks = await self.llm.get_supported_tasks()
        self.ranks = len(await self.rpc("end_with_process", os.getpid()))

    async def build_app(self, server: Any) -> FastAPI:
        return build_token_app(self.renderer, server)

    def tokenize(
        self, prompt: Any, negative_prompt: Any = None, images: Any = None, audio: Any = None, video: Any = None
    ) -> dict[str, Any]:
        if negative_prompt:
            raise InputError("an autoregressive policy cannot use it", "negative_prompt")
        return self.renderer.tokenize(prompt, images, audio, video)

    async def prepare(self, request: Request) -> TokenJob:
        self._must_generate()
        return await self.jobs.single(request)

    async def prepare_group(self, request: Request, n: int, branch_points: Sequence[int]) -> list[TokenJob]:
        self._must_generate()
        if branch_points:
            raise InputError("are steps of a denoising loop, which an autoregressive policy lacks", "branch_points")
        return await self.jobs.group(request, n)

    async def run(self, job: TokenJob, admission: Admission) -> TokenOutput:
        await self._media.check(job.prompt)
        return await self._completions.run(job, admission)

    def turned_away(self, job: TokenJob | Unread, admission: Admission) -> TokenOutput:
        if isinstance(job, Unread):
            return TokenOutput([], **job.aborted(admission))
        return self._completions.output(job, admission)

    async def prepare_beams(self, request: Request) -> BeamJob:
        self._must_generate()
        settings = parse(BeamSettings, as_dict(request.sampling_params, "beam_params"))
        # Each step looks at twice as many tokens as there are beams.
        if settings.beam_width > (widest := self.jobs.most_log_probs // 2):
            raise InputError(f"must be at most {widest}, which is half of max_logprobs", "beam_width")
        prompt = await self.jobs.prompt(request)
        room = self.jobs.prompts.room_after(prompt)
        fitted = settings.model_copy(update={"max_tokens": min(room, settings.max_tokens or room)})
        return BeamJob(prompt, fitted, request.priority)

    async def search(self, job: BeamJob, admission: Admission) -> list[TokenOutput]:
        await self._media.check(job.prompt)
        return await BeamSearch(self.llm, job, admission).run()

    async def prepare_pooling(self, request: Request) -> PoolingJob:
        tasks = [task for task in POOLING_TASKS if task in self._tasks]
        if not tasks:
            raise InputError("encode needs a pooling model: launch with engine_kwargs.vllm_omni.runner set to pooling")
        settings = parse(PoolingSettings, as_dict(request.sampling_params, "pooling_params"), "pooling_params.")
        if settings.task not in (None, *tasks):
            raise InputError(f"must be one of {', '.join(tasks)}, not {settings.task!r}", "pooling_params.task")
        with refusing("pooling_params"):
            parameters = PoolingParams(**settings.model_dump() | {"task": settings.task or tasks[0]})
            parameters.clone().verify(self.vllm_config.model_config)
        prompt = await self.jobs.prompt(request)
        self.jobs.prompts.room_after(prompt, needed=0)
        return PoolingJob(prompt, parameters, request.priority)

    async def pool(self, job: PoolingJob, admission: Admission) -> Tensor:
        await self._media.check(job.prompt)
        outputs = [
            out async for out in submit(self.llm, job.prompt.engine_input, job.parameters, admission, job.priority)
        ]
        return outputs[-1].outputs.data.clone()

    async def interrupt(self, keys: list[str]) -> None:
        with engine_call("an abort"):
            await self.llm.abort(keys)

    async def rpc(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        with engine_call(method):
            answers = await self.llm.collective_rpc("answer_call", args=(method, args, kwargs))
        return values_of(method, answers)

    async def drop_caches(self) -> None:
        # Requests in flight hold on to both caches. There are none when the weights change, which is when it matters.
        if self.llm.get_num_unfinished_requests():
            return
        with engine_call("dropping caches"):
            await self.llm.reset_encoder_cache()
            if not await self.llm.reset_prefix_cache(reset_running_requests=True):
                raise EngineError("the engine did not reset its prefix cache")

    async def sleep(self) -> None:
        if self.vllm_config.model_config.enable_sleep_mode:
            await self.rpc("park_adapter", True)
            with engine_call("sleep"):
                await self.llm.sleep(level=1)

    async def wake(self, tags: frozenset[str]) -> None:
        if self.vllm_config.model_config.enable_sleep_mode:
            with engine_call("wake_up"):
                await self.llm.wake_up(sorted(tags))
            if "weights" in tags:
                await self.rpc("park_adapter", False)

    async def stats(self) -> dict[str, float]:
        return {name: self._counters[name] for name in _Counting.NAMES}

    async def check_health(self) -> None:
        if self.llm.errored:
            raise EngineError("the engine's process is gone, and its log says why")

    def shutdown(self) -> None:
        if self.llm is not None:
            # Left running, it would log the engine's end as a crash.
            cancel_task_threadsafe(self.llm.output_handler)
            self.llm.shutdown()

    def _start(self) -> None:
        self.llm = AsyncLLM.from_vllm_config(
            self.vllm_config, stat_loggers=[lambda *_: _Counting(self._counters)], disable_log_stats=True
        )
        self.jobs = TokenJobMaker(self.llm.renderer, self.vllm_config, self.config)
        self.renderer = Renderer(self.config, self.llm.renderer)
        self._completions, self._media = CompletionRunner(self.llm, self.jobs), MediaCheck(self.rpc)

    def _must_generate(self) -> None:
        if "generate" not in self._tasks:
            raise InputError("this is a pooling model, which writes no tokens: call encode")


class _Counting(StatLoggerBase):
    NAMES = ("prompt_tokens", "cached_prompt_tokens", "generated_tokens", "preemptions", "kv_cache_usage")

    def __init__(self, counters: Any) -> None:
        self._counters = counters

    def record(self, scheduler_stats: Any, iteration_stats: Any, *_: Any, **__: Any) -> None:
        if scheduler_stats is not None:
            self._counters["kv_cache_usage"] = scheduler_stats.kv_cache_usage
            self._counters["cached_prompt_tokens"] += scheduler_stats.prefix_cache_stats.hits
        if iteration_stats is not None:
            self._counters["prompt_tokens"] += iteration_stats.num_prompt_tokens
            self._counters["generated_tokens"] += iteration_stats.num_generation_tokens
            self._counters["preemptions"] += iteration_stats.num_preempted_reqs

    def log_engine_initialized(self) -> None:
        """The server logs for itself."""

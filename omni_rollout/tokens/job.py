"""A token request, checked and ready for the engine."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from omni_rollout.api.config import ServerConfig
from omni_rollout.api.request import Request
from omni_rollout.api.token_output import SEEDS, TokenChunk
from omni_rollout.base.devices import platform_setting
from omni_rollout.base.digests import sampled_digest
from omni_rollout.base.errors import InputError
from omni_rollout.base.token_ids import check_vocabulary
from omni_rollout.base.validation import as_dict, parse
from omni_rollout.pipelines.storage.hub import cached
from omni_rollout.pipelines.storage.weight_files import weight_files
from omni_rollout.sampling.noise import key_of
from omni_rollout.tokens.faults import refusing
from omni_rollout.tokens.generation.progress import Completion, TokenPartialState
from omni_rollout.tokens.prompts.prompt import PromptMaker, TokenPrompt, refuse_short_clips
from omni_rollout.tokens.prompts.rendered import RenderedReader, is_rendered, rendered_settings
from omni_rollout.tokens.settings import TokenSettings, TrainerLengths, read_settings

TRANSLATED = {
    "n",
    "seed",
    "max_tokens",
    "min_tokens",
    "logit_bias",
    "blocked_token_ids",
    "structured_outputs",
    "logprobs",
    "topk_log_probs",
    "reports_length",
}
# The sizes of the GPU runner's tables. It dies of a request that overflows one.
GPU_RUNNER_LIMITS = {"allowed_token_ids": 1024, "logit_bias": 1024, "all_stop_token_ids": 128}


@dataclass(frozen=True)
class TokenJob:
    prompt: TokenPrompt
    settings: TokenSettings
    samples: list[Completion]
    """What each of the `n` completions starts from."""
    priority: int = 0
    listener: Callable[[TokenChunk], None] | None = None

    @property
    def cost(self) -> int:
        return len(self.samples)

    @property
    def prompt_key(self) -> str:
        return self.prompt.key


class TokenJobMaker:
    def __init__(self, renderer: Any, vllm_config: Any, config: ServerConfig) -> None:
        self.prompts = PromptMaker(renderer, config.has_trainer)
        self._rendered = RenderedReader(self.prompts)
        self._renderer, self._config, self._defaults = renderer, vllm_config, config.options.sampling
        # Under that switch, verl's request ids are the same in every run.
        self._run_seed = (config.rollout.seed or 0) if config.given.get("full_determinism") else None
        self._lengths = parse(TrainerLengths, config.given)
        self._generation_config = vllm_config.model_config.try_get_generation_config()
        self.model_digest = sampled_digest(_weight_files(vllm_config.model_config.model))
        self._has_gpu_runner = vllm_config.use_v2_model_runner
        self._keyed_noise = self._has_gpu_runner or platform_setting(current_platform, "keys_noise_by_position", False)

    @property
    def most_log_probs(self) -> int:
        """At one position. To vLLM, -1 is no limit."""
        limit, size = self._config.model_config.max_logprobs, self.prompts.vocabulary_size
        return size if limit < 0 else min(limit, size)

    async def prompt(self, request: Request) -> TokenPrompt:
        if not -SEEDS <= request.priority < SEEDS:
            raise InputError("must fit in 64 bits", "priority")
        return await (self._rendered if is_rendered(request.prompt_ids) else self.prompts).read(request)

    async def single(self, request: Request) -> TokenJob:
        partial = None if request.resume_from is None else TokenPartialState.read(request.resume_from)
        # A partial carries its settings, since a request without a seed would draw another.
        settings = self._settings(request) if partial is None else read_settings(partial.settings)
        prompt = await self.prompt(request)
        if settings.logprobs and partial is None:
            refuse_short_clips(prompt, self._config.model_config.hf_config)
        room = self.prompts.room_after(prompt)
        wanted = settings.max_tokens or self._lengths.after(len(prompt.token_ids)) or room
        if self._run_seed is not None and "seed" not in settings.model_fields_set:
            seed = key_of(self._run_seed, request.request_id, prompt.key) % SEEDS
            settings = settings.model_copy(update={"seed": seed})
        settings = settings.model_copy(update={"max_tokens": min(room, wanted)})
        samples = [Completion()] * settings.n if partial is None else self._resumed(partial, prompt, settings)
        job = TokenJob(prompt, settings, samples, request.priority)
        if settings.structured_outputs or settings.bad_words:
            await asyncio.to_thread(self._verify, job)
        else:
            self._verify(job)
        return job

    async def group(self, request: Request, n: int) -> list[TokenJob]:
        job = await self.single(request)
        if job.settings.n != 1:
            raise InputError("cannot be among a group's sampling_params: the group has its own", "n")
        seeds = [(job.settings.seed + index) % SEEDS for index in range(n)]
        return [replace(job, settings=job.settings.model_copy(update={"seed": seed})) for seed in seeds]

    def parameters(self, job: TokenJob, index: int) -> SamplingParams:
        """For what is left of one completion."""
        settings, done = job.settings, len(job.samples[index].token_ids)
        seed = (settings.seed + index) % SEEDS
        guidance = settings.structured_outputs
        # A stop string may lie across the seam between two spans, which is watched token by token.
        in_pieces = job.listener is not None or bool(done and settings.stop)
        return SamplingParams(
            **settings.model_dump(exclude=TRANSLATED),
            # A generator that starts over would give the new tokens the noise of the first ones.
            seed=key_of(seed, done) % SEEDS if done and not self._keyed_noise else seed,
            max_tokens=(settings.max_tokens or 0) - done,
            min_tokens=max(0, settings.min_tokens - done),
            logit_bias=settings.logit_bias | dict.fromkeys(settings.blocked_token_ids, -math.inf) or None,
            structured_outputs=guidance and StructuredOutputsParams(**guidance.model_dump()),
            # Always the sampled token's, since a NaN shows only in them.
            logprobs=settings.head_size,
            flat_logprobs=True,
            detokenize=job.listener is not None or bool(settings.stop),
            # Deltas lose the routed experts when vLLM merges them for a slow reader.
            output_kind=RequestOutputKind.CUMULATIVE if in_pieces else RequestOutputKind.FINAL_ONLY,
            skip_clone=True,
        )

    def stop_ids(self, settings: TokenSettings) -> set[int]:
        configured = self._generation_config.get("eos_token_id")
        ends = {self._renderer.get_eos_token_id(), *(configured if isinstance(configured, list) else [configured])}
        return {*settings.stop_token_ids, *(() if settings.ignore_eos else ends - {None})}

    def _settings(self, request: Request) -> TokenSettings:
        given = as_dict(request.sampling_params, "sampling_params")
        if is_rendered(request.prompt_ids):
            return read_settings(self._defaults, rendered_settings(request.prompt_ids.get("sampling_params")), given)
        return read_settings(self._defaults, given)

    def _resumed(self, partial: TokenPartialState, prompt: TokenPrompt, settings: TokenSettings) -> list[Completion]:
        if partial.model not in (None, self.model_digest):
            raise InputError("was made for another model: this checkpoint has other weights", "resume_from")
        if partial.prompt_key != (prompt.key if partial.format_version == 1 else prompt.content_key):
            raise InputError("was made for another prompt, or other media", "resume_from")
        unfinished = [len(sample.token_ids) for sample in partial.samples if sample.finish_reason is None]
        if len(partial.samples) != settings.n or max(unfinished, default=0) >= (settings.max_tokens or 0):
            raise InputError("does not fit its own settings, or this engine's context", "resume_from")
        for sample in partial.samples:
            if len(sample.head_ids) != settings.head_size * len(sample.token_ids):
                raise InputError("does not fit its own topk_log_probs", "resume_from")
            check_vocabulary(sample.token_ids or [0], self.prompts.vocabulary_size, "resume_from")
        return partial.samples

    def _verify(self, job: TokenJob) -> None:
        settings, config, size = job.settings, self._config, self.prompts.vocabulary_size
        if settings.head_size > (most := self.most_log_probs):
            raise InputError(f"must be at most {most}, by the vocabulary and max_logprobs", "topk_log_probs")
        if settings.blocked_token_ids:
            check_vocabulary(settings.blocked_token_ids, size, "blocked_token_ids")
            if set(settings.blocked_token_ids).issuperset(settings.allowed_token_ids or range(size)):
                raise InputError("leaves no token to sample", "blocked_token_ids")
        with refusing("structured_outputs" if settings.structured_outputs else "sampling_params"):
            parameters = self.parameters(replace(job, samples=[Completion()]), 0)
            tokenizer = self._renderer.tokenizer
            parameters.verify(
                config.model_config, config.speculative_config, config.structured_outputs_config, tokenizer
            )
            parameters.update_from_generation_config(self._generation_config, self._renderer.get_eos_token_id())
            parameters.update_from_tokenizer(tokenizer)
        if self._has_gpu_runner:
            for name, limit in GPU_RUNNER_LIMITS.items():
                if len(getattr(parameters, name) or ()) > limit:
                    raise InputError(f"may name {limit} tokens at most on this engine", name.removeprefix("all_"))
            if sum(map(len, parameters.bad_words_token_ids or ())) > envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS:
                raise InputError(f"may hold {envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS} tokens at most", "bad_words")


def _weight_files(model: str) -> list[Path]:
    folder = Path(model) if Path(model).is_dir() else cached(model)
    return [file for file in weight_files(folder) if file.exists()] if folder else []

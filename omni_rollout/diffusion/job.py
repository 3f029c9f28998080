"""One checked diffusion request, as the server hands it to the workers."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from omni_rollout.api.config import ServerConfig, is_validation
from omni_rollout.api.request import Request
from omni_rollout.base.digests import sampled_digest
from omni_rollout.base.errors import InputError
from omni_rollout.base.media import read_images
from omni_rollout.base.validation import as_dict
from omni_rollout.diffusion.launching.trainer_requests import check_trainer_requests, checked_tokens
from omni_rollout.pipelines.family import Family, Prompt
from omni_rollout.pipelines.requests import read_prompts, without_guidance
from omni_rollout.sampling.limits import check_noise
from omni_rollout.sampling.noise import key_of
from omni_rollout.sampling.partial import PartialState, check_fits
from omni_rollout.sampling.plan import Branch, Plan, Schedule, checked_window, make_plan
from omni_rollout.sampling.settings import SamplingSettings, overlay, resolve_settings

MAX_TRAJECTORY_BYTES = 2**31
STEPS_IN_A_UNIT_OF_COST = 8


@dataclass(frozen=True)
class DiffusionJob:
    prompt: Prompt
    negative: Prompt | None
    settings: SamplingSettings
    schedule: Schedule
    cost: int
    branch: Branch = ()
    resume: PartialState | None = None
    key: str = ""
    policy_version: int = 0
    may_be_fast: bool = False
    """Whether `fast_steps` holds for it."""

    @cached_property
    def plan(self) -> Plan:
        """Made when it is needed, so that a job costs little while it waits."""
        return make_plan(self.settings, self.schedule, self.prompt.key, self.branch)

    @property
    def prompts(self) -> list[Prompt]:
        return [self.prompt] if self.negative is None else [self.prompt, self.negative]

    @property
    def prompt_key(self) -> int:
        return key_of(*(prompt.key for prompt in self.prompts))

    def __deepcopy__(self, memo: dict[int, Any]) -> "DiffusionJob":
        # The engine copies each request twice, images and all. Nothing changes a job.
        return self


class DiffusionJobMaker:
    def __init__(self, family: Family, config: ServerConfig, least_cost: int) -> None:
        self.family, self.options, self.least_cost = family, config.options, least_cost
        self.defaults = config.sampling_defaults
        self._val_kwargs = config.rollout.val_kwargs
        self._trainers_scale = config.rollout.pipeline.get("true_cfg_scale") if config.has_trainer else None
        # A misspelt key in the config is found at the launch. Values may still be overridden by each request.
        unknown = {key: value for key, value in self.defaults.items() if key not in family.settings_class.model_fields}
        resolve_settings(unknown | {"algorithm": config.model.sampled_as}, {}, family.settings_class)
        check_trainer_requests(config, family)

    @cached_property
    def model_digest(self) -> str:
        """What a partial state knows its model by. A checkpoint that awaits its weights may lack their files."""
        checkpoint = self.family.checkpoint
        files = (file for part in sorted(checkpoint.parts) for file in checkpoint.files(part))
        return sampled_digest(file for file in files if file.exists())

    def single(self, request: Request) -> DiffusionJob:
        job = self._job(*self._read(request)) if request.resume_from is None else self._resumed(request)
        return self._with_precision(job, request)

    def group(self, request: Request, n: int, branch_points: Sequence[int]) -> list[DiffusionJob]:
        leaves = _leaves(n, branch_points) if branch_points else None
        job = self._with_precision(self._job(*self._read(request), leaves[0] if leaves else ()), request)
        if leaves:
            return [replace(job, branch=branch) for branch in leaves]
        return _with_next_seeds(job, n)

    def unguided(self, request: Request, n: int) -> list[DiffusionJob]:
        """A group that is meant to have no negative prompt, whatever its guidance scale."""
        request, settings = self._settings(request)
        return _with_next_seeds(self._job(read_prompts(self.family, request, settings)[0], None, settings), n)

    def _with_precision(self, job: DiffusionJob, request: Request) -> DiffusionJob:
        """An algorithm that learns from log-probs cannot train on a sample without noise, so that is validation too."""
        is_named = is_validation(as_dict(request.sampling_params, "sampling_params"), self._val_kwargs)
        validates = is_named or (job.settings.has_window and not job.settings.takes_noise)
        return replace(job, may_be_fast=self.options.fast_validation or not validates)

    def _read(self, request: Request) -> tuple[Prompt, Prompt | None, SamplingSettings]:
        request, settings = self._settings(request)
        prompt, negative = read_prompts(self.family, request, settings)
        if negative is not None or not settings.makes_media or self.family.guidance_scale(settings) <= 1:
            return prompt, negative, settings
        validates = is_validation(as_dict(request.sampling_params, "sampling_params"), self._val_kwargs)
        if (self._trainers_scale or 1) > 1 and not validates:
            raise InputError(
                f"is missing, and the trainer would replay with true_cfg_scale={self._trainers_scale}; "
                "give the data set a negative_prompt, or set rollout.pipeline.true_cfg_scale=1",
                "negative_prompt_ids",
            )
        return prompt, None, without_guidance(self.family, settings)

    def _settings(self, request: Request) -> tuple[Request, SamplingSettings]:
        request = replace(request, image_data=read_images(request.image_data))
        sent = as_dict(request.sampling_params, "sampling_params")
        given = overlay(
            self.defaults, sent, self.options.validation_sampling if is_validation(sent, self._val_kwargs) else {}
        )
        return request, self.family.read_settings(given, request.image_data)

    def _job(
        self, prompt: Prompt, negative: Prompt | None, settings: SamplingSettings, branch: Branch = ()
    ) -> DiffusionJob:
        tokens = checked_tokens(self.family, settings, self.options)
        schedule = self.family.cached_schedule(settings)
        window = checked_window(settings, prompt.key, branch)
        check_noise(settings, schedule, window)
        size = 4 * math.prod(self.family.latent_shape(settings)) * len(window)
        if size > MAX_TRAJECTORY_BYTES:
            message = f"a window of {len(window)} steps would hold {size} bytes, over {MAX_TRAJECTORY_BYTES}"
            raise InputError(message, "sde_window_size")
        cost = max(tokens * max(1, len(window) // STEPS_IN_A_UNIT_OF_COST), self.least_cost)
        return DiffusionJob(prompt, negative, settings, schedule, cost, branch)

    def _resumed(self, request: Request) -> DiffusionJob:
        """The partial state carries its settings, since a request without a seed would draw another."""
        partial = request.resume_from
        if not isinstance(partial, PartialState):
            raise InputError(f"must be the `partial` of an aborted output, not {type(partial).__name__}", "resume_from")
        partial.check_seal(self.model_digest)
        settings = self.family.check_settings(resolve_settings(partial.settings, {}, self.family.settings_class))
        job = self._job(*read_prompts(self.family, request, settings, partial.settings), settings, partial.branch)
        if job.prompt_key != partial.prompt_key:
            raise InputError("was made for another prompt or negative prompt", "resume_from")
        check_fits(partial, job.plan, self.family.latent_shape(settings), settings.trajectory)
        return replace(job, resume=partial)


def _with_next_seeds(job: DiffusionJob, n: int) -> list[DiffusionJob]:
    seeds = [(job.settings.seed + index) % 2**64 for index in range(n)]
    return [replace(job, settings=job.settings.model_copy(update={"seed": seed})) for seed in seeds]


def _leaves(n: int, branch_points: Sequence[int]) -> list[Branch]:
    """The paths through a tree in which every branch point has the same number of children."""
    steps = list(branch_points) if isinstance(branch_points, list | tuple) else [None]
    if not all(isinstance(step, int) for step in steps) or steps != sorted(set(steps)):  # type: ignore[type-var]
        raise InputError(f"must be step numbers in rising order (got {branch_points!r:.80})", "branch_points")
    children = round(n ** (1 / len(steps)))
    if children < 2 or children ** len(steps) != n:
        message = f"a tree with {len(steps)} branch point(s) has {2 ** len(steps)}, {3 ** len(steps)}, ... leaves"
        raise InputError(f"{message}, not {n}", "n")
    paths = itertools.product(range(children), repeat=len(steps))
    return [tuple(zip(branch_points, path, strict=True)) for path in paths]

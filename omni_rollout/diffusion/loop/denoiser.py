"""The one denoising loop: encode the new runs, step the oldest, and decode those that finish."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial

import torch
from cachetools import LRUCache
from torch import Tensor

from omni_rollout.api.options import Options
from omni_rollout.diffusion.job import DiffusionJob
from omni_rollout.diffusion.loop.decoder import DECODE_COST, LatentDecoder
from omni_rollout.diffusion.loop.encoder import PromptEncoder
from omni_rollout.diffusion.loop.forward import ForwardPasses
from omni_rollout.diffusion.loop.ranks import Ranks
from omni_rollout.diffusion.loop.responder import Responder
from omni_rollout.diffusion.loop.running_job import RunningJob, grouped
from omni_rollout.diffusion.loop.schedule import choose_steps
from omni_rollout.diffusion.model.encoder_offload import EncoderOffload
from omni_rollout.diffusion.model.exact import ExactModel
from omni_rollout.diffusion.model.fast_steps import FastSteps
from omni_rollout.pipelines.family import Family
from omni_rollout.pipelines.guidance import Guidance, GuidanceBranch
from omni_rollout.sampling.sample import Sample, advance

PASSES_IN_A_STEP = 2


class Denoiser:
    passes_in_a_step = PASSES_IN_A_STEP

    def __init__(
        self,
        family: Family,
        options: Options,
        max_batch_tokens: int,
        ranks: Ranks | None = None,
        exact: ExactModel | None = None,
        fast: FastSteps | None = None,
        offload: EncoderOffload | None = None,
        ulysses_degree: int = 1,
    ) -> None:
        self.family, self.ranks = family, ranks or Ranks(family.device)
        self.counts: Counter[str] = Counter({"filler_rows": 0} if exact else {})
        self.passes = ForwardPasses(family, max_batch_tokens, self.ranks.count, exact, fast, self.counts)
        # Only a pass is split. A rank encodes and decodes alone.
        tokens = max_batch_tokens // ulysses_degree // DECODE_COST
        self.decoder = LatentDecoder(family, options.pixel_dtype, tokens, self.ranks, self.counts)
        self._encoder = PromptEncoder(family, options.prompt_cache_bytes, tokens, self.ranks, offload, self.counts)
        self._responder = Responder(family, max_batch_tokens, self.ranks)
        self._velocities: LRUCache = LRUCache(options.step_cache_bytes, lambda velocity: velocity.nbytes)

    def drop_caches(self) -> None:
        self._encoder.cache.clear()
        self._velocities.clear()
        if self.passes.exact is not None:
            self.passes.exact.release()
        # A trainer on the same device may have given its memory back by now.
        for limit in (self._encoder.limit, self.passes.limit, self.decoder.limit):
            limit.reset()

    def stats(self) -> dict[str, float]:
        return {**self.counts, "cached_bytes": self._encoder.cache.currsize + self._velocities.currsize}

    def begin(self, job: DiffusionJob) -> RunningJob:
        """The family is asked here for all that a step will need, so that a hook that raises fails this job alone."""
        family, settings = self.family, job.settings
        progress = None if job.resume is None else job.resume.progress
        sample = Sample(job.plan, family.latent_shape(settings), family.device, settings.trajectory, progress)
        keys = tuple((prompt.key, family.encoder_settings(settings)) for prompt in job.prompts)
        wants_exact = self.passes.exact is not None and settings.takes_noise
        wants_fast = job.may_be_fast and self.passes.fast is not None and self.passes.fast.arithmetic is not None
        model_settings = family.model_settings(job.prompt, settings)
        has_negative = job.negative is not None
        guidances = [
            family.guidance(settings, x.timestep, has_negative) if x.may_guide else Guidance() for x in job.plan.steps
        ]
        parts = [family.transformer_at(step.timestep) for step in job.plan.steps]
        sizes = family.tokens(settings), family.padded_length(settings)
        return RunningJob(job, sample, model_settings, keys, guidances, parts, *sizes, wants_exact, wants_fast)

    def step(self, runs: Sequence[RunningJob], may_wait: bool = True) -> None:
        """Advance the oldest by a step or more. One that fails gets its `error`."""
        self._encoder.encode([run for run in runs if not run.encoded and run.job.settings.makes_media])
        self._catch_up(runs)
        tokens, exact = self.passes_in_a_step * self.passes.limit.tokens, self.passes.exact
        going = [run for run in runs if run.is_going]
        twins = choose_steps(going, tokens, exact.rows if exact else None)
        leaders = [alike[0] for alike in twins.values()]
        guided = self._guide_all(leaders, self.passes.answer(leaders))
        velocities: dict[RunningJob, Tensor] = {}
        for key, (leader, *followers) in twins.items():
            if leader.error is not None:
                for run in followers:
                    run.fail(leader.error)
                continue
            if leader.shares_step and guided[leader].nbytes <= self._velocities.maxsize:
                # A view would keep the whole pass alive.
                self._velocities[key] = guided[leader].clone()
            velocities |= dict.fromkeys((leader, *followers), guided[leader])
            self.counts["shared_steps"] += len(followers)
        self._advance_all(velocities)
        self._responder.respond(runs)
        self.decoder.decode(runs, may_wait)

    def _catch_up(self, runs: Sequence[RunningJob]) -> None:
        """Take the steps that another of a run's group has already paid for."""
        while self._velocities and (
            paid := {
                run: velocity
                for run in runs
                if run.is_going and run.shares_step and (velocity := self._velocities.get(run.step_key)) is not None
            }
        ):
            self.counts["shared_steps"] += len(paid)
            self._advance_all(paid)

    def _guide_all(
        self, runs: Sequence[RunningJob], answers: Mapping[tuple[RunningJob, GuidanceBranch], Tensor]
    ) -> dict[RunningJob, Tensor]:
        guided: dict[RunningJob, Tensor] = {}

        def guide(alike: Sequence[RunningJob]) -> None:
            guidance, latents = alike[0].guidance, [run.sample.progress.latent for run in alike]
            branches = [torch.stack([answers[run, branch] for run in alike]) for branch in guidance.branches]
            velocities = self.family.mix(branches, latents, guidance, alike[0].job.settings)
            guided.update(zip(alike, velocities.float(), strict=True))

        self._together(guide, runs, lambda run: (run.sample.shape, run.model_settings, run.guidance, run.is_exact))
        return guided

    def _advance_all(self, velocities: Mapping[RunningJob, Tensor]) -> None:
        def take_step(alike: Sequence[RunningJob]) -> None:
            stacked = torch.stack([velocities[run] for run in alike])
            advance([run.sample for run in alike], stacked, alike[0].job.policy_version)
            self.counts["steps"] += len(alike)

        self._together(take_step, velocities, lambda run: (run.sample.step_kind, run.job.policy_version))

    def _together(
        self,
        work: Callable[[Sequence[RunningJob]], None],
        runs: Iterable[RunningJob],
        kind: Callable[[RunningJob], Hashable],
    ) -> None:
        """Once for the runs of each kind. If that fails, for each alone, unless some rank has already done it."""
        for alike in grouped((run for run in runs if run.error is None), kind):
            errors = self.ranks.attempt(partial(work, alike))
            if errors:
                for run in alike:
                    own = self.ranks.attempt(partial(work, [run])) if len(errors) == self.ranks.count else errors
                    if own:
                        run.fail(own[0])

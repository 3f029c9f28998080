"""The one denoising loop: a step for every running sample, in as few forward passes as will do."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

from omni_rollout.api.config import Options
from omni_rollout.diffusion.batch_limit import BatchLimit, own_fault, ranks_in_step
from omni_rollout.diffusion.exact import TrainersModel, waiting_for_company
from omni_rollout.diffusion.job import DiffusionJob
from omni_rollout.diffusion.passes import pack_passes
from omni_rollout.diffusion.trainer_pass import filled, predict_as_trainer
from omni_rollout.pipelines.family import Batch, Conditioning, Family, Prompt
from omni_rollout.sampling.sample import Sample
from omni_rollout.sampling.settings import SamplingSettings

DECODE_COST = 4
"""Roughly the memory that decoding a latent token takes, over what denoising it does."""


@dataclass(eq=False)
class Run:
    """A job on a worker."""

    job: DiffusionJob
    sample: Sample
    encoded: list[Conditioning]
    """The prompt's, then the negative prompt's."""
    model_settings: Hashable
    inputs_key: Hashable
    """All else that the model's answer depends on, beside the latent and the timestep."""
    wants_exact: bool = False
    pixels: Tensor | None = None
    extras: dict[str, Tensor] = field(default_factory=dict)
    error: str | None = None

    def fail(self, error: str) -> None:
        self.error = error

    @property
    def timestep(self) -> float:
        return self.job.plan.steps[self.sample.position].timestep

    @property
    def is_exact(self) -> bool:
        """Whether its next step is computed as the trainer will compute it."""
        return self.wants_exact and self.sample.position in self.job.plan.window

    @property
    def step_key(self) -> Hashable:
        """Runs with equal keys are about to make the same forward pass."""
        return self.model_settings, self.inputs_key, self.sample.history, self.timestep, self.is_exact

    @property
    def shares_step(self) -> bool:
        return self.sample.position < self.job.plan.shared_steps and self.job.resume is None


@dataclass(eq=False)
class _Row:
    run: Run
    conditioning: Conditioning
    kind: Hashable
    length: int
    velocity: Tensor | None = None


class Denoiser:
    def __init__(
        self,
        family: Family,
        options: Options,
        max_batch_tokens: int,
        ranks: int = 1,
        exact: TrainersModel | None = None,
    ) -> None:
        self.family, self._ranks, self._exact = family, ranks, exact
        self._passes, self._decodes = BatchLimit(max_batch_tokens), BatchLimit(max_batch_tokens // DECODE_COST)
        self.counts: Counter[str] = Counter()
        self._prompts: LRUCache = LRUCache(options.prompt_cache_bytes, lambda named: _bytes(*named.values()))
        self._velocities: LRUCache = LRUCache(options.step_cache_bytes, _bytes)

    def drop_caches(self) -> None:
        self._prompts.clear()
        self._velocities.clear()
        if self._exact is not None:
            self._exact.release()
        # A trainer on the same device may have given its memory back by now.
        self._passes.reset()
        self._decodes.reset()

    def stats(self) -> dict[str, float]:
        return {**self.counts, "cached_bytes": self._prompts.currsize + self._velocities.currsize}

    def isolating(self, fail: Callable[[str], None]) -> AbstractContextManager[None]:
        """An error in the block goes to `fail`, and no other request sees it."""
        return own_fault(fail, self.family.device, self._ranks)

    def begin(self, job: DiffusionJob) -> Run:
        family, settings = self.family, job.settings
        progress = None if job.resume is None else job.resume.progress
        sample = Sample(job.plan, family.latent_shape(settings), family.device, settings.trajectory, progress)
        keys = [(prompt.key, family.encoder_settings(settings)) for prompt in job.prompts]
        encoded = [self._encode(key, prompt, settings) for key, prompt in zip(keys, job.prompts, strict=True)]
        model_settings = family.model_settings(job.prompt, settings)
        wants_exact = self._exact is not None and settings.takes_noise
        return Run(job, sample, encoded, model_settings, (*keys, family.guidance_scale(settings)), wants_exact)

    def step(self, runs: Sequence[Run]) -> None:
        """Advance each run by a step or more, and decode those that finish. One that fails gets its `error`."""
        for run in runs:
            with self.isolating(run.fail):
                self._catch_up(run)
        going = [run for run in runs if not run.sample.finished and run.error is None]
        waiting = waiting_for_company(going, self._exact.rows) if self._exact else set()
        twins: dict[Hashable, list[Run]] = defaultdict(list)
        rows: dict[Hashable, list[_Row]] = {}
        for run in (run for run in going if run not in waiting):
            with self.isolating(run.fail):
                key = run.step_key
                rows[key] = rows.get(key) or self._rows(run)
                twins[key].append(run)
        self._predict_all([row for pair in rows.values() for row in pair])
        for key, alike in twins.items():
            self._advance(alike, rows[key])
        finished = (run for run in runs if run.sample.finished and run.error is None)
        self._decode_all([run for run in finished if run.job.settings.output_type != "latent"])

    def _encode(self, key: Hashable, prompt: Prompt, settings: SamplingSettings) -> Conditioning:
        if key in self._prompts:
            self.counts["prompt_cache_hits"] += 1
            return self._prompts[key]
        self.counts["encoder_calls"] += 1
        conditioning = self.family.encode(prompt, settings)
        _keep(self._prompts, key, conditioning)
        return conditioning

    def _catch_up(self, run: Run) -> None:
        """Take the steps that another of the run's group has already paid for."""
        while run.shares_step and (velocity := self._velocities.get(run.step_key)) is not None:
            self.counts.update(steps=1, shared_steps=1)
            run.sample.advance(velocity, run.job.policy_version)

    def _rows(self, run: Run) -> list[_Row]:
        family, job = self.family, run.job
        kind = family.transformer_at(run.timestep), run.model_settings
        return [_Row(run, named, kind, family.sequence_length(named, job.settings)) for named in run.encoded]

    def _predict_all(self, rows: Sequence[_Row]) -> None:
        failures, device = [], self.family.device
        for batch in pack_passes((row for row in rows if not row.run.is_exact), self._passes.tokens):
            if self._ranks > 1:
                with ranks_in_step():
                    self._predict(batch)
            else:
                failures += self._passes.run(self._predict, batch, batch[0].length, device)
        if self._exact is not None:
            alike = defaultdict(list)
            for row in (row for row in rows if row.run.is_exact):
                alike[row.kind, row.length, row.conditioning is row.run.encoded[0]].append(row)
            for batch in alike.values():
                failures += BatchLimit(self._exact.rows).run(self._predict, batch, 1, device)
        for row, error in failures:
            row.run.fail(error)

    def _predict(self, rows: Sequence[_Row]) -> None:
        family, first = self.family, rows[0].run
        part, exact = family.transformer_at(first.timestep), self._exact if first.is_exact else None
        computed = filled(rows, exact.rows) if exact else rows
        latents = torch.stack([row.run.sample.progress.latent for row in computed]).to(family.dtype)
        timesteps = torch.stack([row.run.sample.timesteps[row.run.sample.position] for row in computed])
        inputs = latents, timesteps, Batch.stack([row.conditioning for row in computed], first.job.prompt)
        if exact:
            # The trainer mixes guidance in the model's dtype.
            velocities = predict_as_trainer(exact.family, exact.transformer(part), *inputs, first.job.settings)
            self.counts.update(exact_passes=1, filler_rows=len(computed) - len(rows))
        else:
            velocities = family.predict(family.parts[part], *inputs, first.job.settings).float()
        for row, velocity in zip(rows, velocities[: len(rows)], strict=True):
            row.velocity = velocity
        padding = sum(rows[0].length - row.length for row in rows)
        self.counts.update(forward_passes=1, forward_rows=len(rows), padding_tokens=padding)
        self.counts["largest_batch"] = max(self.counts["largest_batch"], len(rows))

    def _advance(self, alike: list[Run], rows: list[_Row]) -> None:
        first = alike[0]
        answers = [row.velocity for row in rows if row.velocity is not None]
        if first.error is None:
            with self.isolating(first.fail):
                velocity = answers[0]
                if len(answers) == 2:
                    velocity = self.family.guide(velocity, answers[1], self.family.guidance_scale(first.job.settings))
                velocity = velocity.float()
                if first.shares_step:
                    # A view would keep the whole pass alive.
                    _keep(self._velocities, first.step_key, velocity.clone())
        if (error := first.error) is not None:
            for run in alike:
                run.fail(error)
            return
        for run in alike:
            with self.isolating(run.fail):
                run.sample.advance(velocity, run.job.policy_version)
        self.counts.update(steps=len(alike), shared_steps=len(alike) - 1)

    def _decode_all(self, runs: Sequence[Run]) -> None:
        sizes: dict[Hashable, list[Run]] = defaultdict(list)
        for run in runs:
            settings = run.job.settings
            sizes[settings.height, settings.width, settings.num_frames, repr(settings.family_values)].append(run)
        for alike in sizes.values():
            tokens = self.family.tokens(alike[0].job.settings)
            for run, error in self._decodes.run(self._decode, alike, tokens, self.family.device):
                run.error = error

    def _decode(self, runs: Sequence[Run]) -> None:
        latents, settings = torch.stack([run.sample.progress.latent for run in runs]), runs[0].job.settings
        pixels, extras = self.family.decode(latents, settings), self.family.decode_extras(latents, settings)
        for run, own_pixels, *own_extras in zip(runs, pixels, *extras.values(), strict=True):
            run.pixels, run.extras = own_pixels, dict(zip(extras, own_extras, strict=True))
        self.counts["decoder_calls"] += 1


def _bytes(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _keep(cache: LRUCache, key: Hashable, value: Any) -> None:
    if cache.getsizeof(value) <= cache.maxsize:
        cache[key] = value

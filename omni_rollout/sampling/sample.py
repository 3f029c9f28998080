"""One sample on its way from noise to data."""

import secrets
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor

from omni_rollout.base.devices import to_device
from omni_rollout.sampling.noise import keyed_noise
from omni_rollout.sampling.plan import Plan, Step
from omni_rollout.sampling.transition import extrapolate


@dataclass
class Progress:
    """All that a sample has done so far. With its plan, this is enough to continue it."""

    latent: Tensor
    velocity: Tensor | None = None
    window_latents: list[Tensor] = field(default_factory=list)
    log_probs: list[Tensor] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    """The policy version of each step taken."""

    def to(self, device: torch.device) -> "Progress":
        return replace(
            self,
            latent=to_device(self.latent, device),
            velocity=None if self.velocity is None else to_device(self.velocity, device),
            window_latents=[to_device(latent, device) for latent in self.window_latents],
            log_probs=[to_device(log_prob, device) for log_prob in self.log_probs],
            versions=list(self.versions),
        )


class Sample:
    def __init__(
        self, plan: Plan, shape: tuple[int, ...], device: torch.device, record: bool, resume: Progress | None = None
    ) -> None:
        self.plan, self.shape, self.record = plan, shape, record
        self.progress = (resume or Progress(keyed_noise(plan.first_latent_key, shape))).to(device)
        # Samples with one history, under one model and prompt, hold one latent. A resumed past is unknown.
        self.history = plan.first_latent_key if resume is None else secrets.randbits(64)

    @property
    def position(self) -> int:
        return len(self.progress.versions)

    @property
    def finished(self) -> bool:
        return self.position == len(self.plan.steps)

    @property
    def step(self) -> Step:
        return self.plan.steps[self.position]

    @property
    def step_kind(self) -> Hashable:
        """Samples that agree on it can take their next step together."""
        return self.step.transition, self.step.step_ratio, self.step.noise_key is None, self.shape

    def _commit(self, next_latent: Tensor, velocity: Tensor, log_prob: Tensor | None, policy_version: int) -> None:
        progress, step = self.progress, self.step
        if log_prob is not None:
            progress.log_probs.append(log_prob)
        if self.record and self.position in self.plan.window:
            follows = self.position - 1 in self.plan.window
            progress.window_latents += [next_latent] if follows else [progress.latent, next_latent]
        progress.latent = next_latent
        progress.versions.append(policy_version)
        progress.velocity = velocity if not self.finished and self.step.step_ratio is not None else None
        self.history = hash((self.history, step))


def advance(samples: Sequence[Sample], velocities: Tensor, policy_version: int) -> None:
    """The next step of samples of one `step_kind`, given the model's float32 velocities. It never waits for the device.

    If it raises, no sample has changed.
    """
    step, slopes = samples[0].step, velocities
    log_probs: Iterable[Tensor | None] = [None] * len(samples)
    if step.step_ratio is not None:
        earlier = torch.stack([cast(Tensor, sample.progress.velocity) for sample in samples])
        slopes = extrapolate(velocities, earlier, step.step_ratio)
    latents = means = step.transition.mean(torch.stack([sample.progress.latent for sample in samples]), slopes)
    if step.noise_key is not None:
        noise = torch.stack([keyed_noise(cast(int, sample.step.noise_key), sample.shape) for sample in samples])
        latents = step.transition.noised(means, to_device(noise, means.device))
        log_probs = step.transition.log_prob(latents, means, batch_axes=1)
    for sample, latent, velocity, log_prob in zip(samples, latents, velocities, log_probs, strict=True):
        sample._commit(latent, velocity, log_prob, policy_version)

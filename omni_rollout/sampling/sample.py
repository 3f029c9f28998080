"""One sample on its way from noise to data."""

import secrets
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from omni_rollout.sampling.noise import key_of, keyed_noise
from omni_rollout.sampling.plan import Plan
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

    def to(self, device: torch.device | str) -> "Progress":
        return replace(
            self,
            latent=self.latent.to(device),
            velocity=None if self.velocity is None else self.velocity.to(device),
            window_latents=[latent.to(device) for latent in self.window_latents],
            log_probs=[log_prob.to(device) for log_prob in self.log_probs],
            versions=list(self.versions),
        )


class Sample:
    """Everything that a step needs is put on the device here, so that `advance` never copies or waits."""

    def __init__(
        self, plan: Plan, shape: tuple[int, ...], device: torch.device, record: bool, resume: Progress | None = None
    ) -> None:
        self.plan = plan
        self.record = record
        self.progress = (resume or Progress(keyed_noise(plan.first_latent_key, shape))).to(device)
        self.timesteps = torch.tensor([step.timestep for step in plan.steps], dtype=torch.float32, device=device)
        self.noises = {
            index: keyed_noise(step.noise_key, shape).to(device)
            for index, step in enumerate(plan.steps)
            if step.noise_key is not None and index >= self.position
        }
        # Samples with one history, under one model and prompt, hold one latent. A resumed past is unknown.
        self.history = plan.first_latent_key if resume is None else secrets.randbits(64)

    @property
    def position(self) -> int:
        return len(self.progress.versions)

    @property
    def finished(self) -> bool:
        return self.position == len(self.plan.steps)

    def advance(self, velocity: Tensor, policy_version: int) -> None:
        """Take the next step, given the model's float32 velocity at the current latent."""
        progress, index = self.progress, self.position
        step = self.plan.steps[index]
        slope = velocity
        if step.step_ratio is not None and progress.velocity is not None:
            slope = extrapolate(velocity, progress.velocity, step.step_ratio)
        next_latent = mean = step.transition.mean(progress.latent, slope)
        if step.noise_key is not None:
            next_latent = mean.add(self.noises.pop(index), alpha=step.transition.std)
            progress.log_probs.append(step.transition.log_prob(next_latent, mean))
        if self.record and index in self.plan.window:
            progress.window_latents += [next_latent] if progress.window_latents else [progress.latent, next_latent]
        progress.latent = next_latent
        progress.versions.append(policy_version)
        extrapolates_next = not self.finished and self.plan.steps[index + 1].step_ratio is not None
        progress.velocity = velocity.clone() if extrapolates_next else None
        self.history = key_of(self.history, step, policy_version)

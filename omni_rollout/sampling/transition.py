"""The maths of one denoising step: the only statement of it, for rollouts and for replays.

x is the latent, v the velocity, and sigma runs from 1 (noise) to 0 (data).
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from omni_rollout.sampling.settings import LoopSettings, SdeType


@dataclass(frozen=True)
class Transition:
    """x' = latent_weight * x + velocity_weight * v + std * noise.

    The weights are Python floats, so a step copies nothing to the device and waits for nothing.
    """

    latent_weight: float
    velocity_weight: float
    std: float = 0.0
    gaussian: bool = True
    has_constant: bool = True

    def mean(self, latent: Tensor, velocity: Tensor) -> Tensor:
        return (latent * self.latent_weight).add(velocity, alpha=self.velocity_weight)

    def noised(self, mean: Tensor, noise: Tensor) -> Tensor:
        return mean.add(noise, alpha=self.std)

    def as_velocity(self, shift: Tensor) -> Tensor:
        """The change in velocity that would move the mean by this much."""
        return shift / self.velocity_weight

    def log_prob(self, next_latent: Tensor, mean: Tensor, batch_axes: int = 0) -> Tensor:
        """The mean over each latent's elements."""
        squared_error = (next_latent - mean).square().flatten(batch_axes).mean(-1)
        if not self.gaussian:
            return -squared_error
        constant = math.log(self.std * math.sqrt(2 * math.pi)) if self.has_constant else 0.0
        return squared_error / (-2 * self.std**2) - constant


@dataclass(frozen=True)
class TwoTransitions:
    """For a flat latent that holds the video and then, from `split` on, a sound that has a schedule of its own."""

    video: Transition
    audio: Transition
    split: int

    def mean(self, latent: Tensor, velocity: Tensor) -> Tensor:
        return torch.cat([step.mean(*parts) for step, parts in self._streams(latent, velocity)], dim=-1)

    def noised(self, mean: Tensor, noise: Tensor) -> Tensor:
        return torch.cat([step.noised(*parts) for step, parts in self._streams(mean, noise)], dim=-1)

    def as_velocity(self, shift: Tensor) -> Tensor:
        return torch.cat([step.as_velocity(*parts) for step, parts in self._streams(shift)], dim=-1)

    def log_prob(self, next_latent: Tensor, mean: Tensor, batch_axes: int = 0) -> Tensor:
        """The two weigh the same, whatever their sizes."""
        video, audio = (step.log_prob(x, own, batch_axes) for step, (x, own) in self._streams(next_latent, mean))
        return (video + audio) / 2

    def _streams(self, *tensors: Tensor) -> list[tuple[Transition, list[Tensor]]]:
        return [
            (self.video, [tensor[..., : self.split] for tensor in tensors]),
            (self.audio, [tensor[..., self.split :] for tensor in tensors]),
        ]


AnyTransition = Transition | TwoTransitions


def euler_step(sigma: float, next_sigma: float) -> Transition:
    return Transition(1.0, next_sigma - sigma)


def noisy_step(sde_type: SdeType, noise_level: float, sigmas: tuple[float, ...], step: int) -> Transition:
    sigma, next_sigma = sigmas[step], sigmas[step + 1]
    if sde_type == "cps":
        # Mix the predicted data, x - sigma v, with the predicted noise, x + (1 - sigma) v, leaving room for `std`.
        angle = noise_level * math.pi / 2
        data, noise = 1 - next_sigma, next_sigma * abs(math.cos(angle))
        return Transition(data + noise, noise * (1 - sigma) - data * sigma, next_sigma * math.sin(angle), False)

    diffusion = noise_level
    if sde_type == "sde":
        # sigma / (1 - sigma) has no value at pure noise, where the next sigma stands in.
        diffusion *= math.sqrt(sigma / (1 - (sigmas[1] if sigma == 1 else sigma)))
    distance = sigma - next_sigma
    # Pulling against the predicted noise keeps the marginals those of the noiseless flow.
    pull = distance * diffusion**2 / (2 * sigma)
    return Transition(1 - pull, -distance - pull * (1 - sigma), diffusion * math.sqrt(distance))


def step_of(settings: LoopSettings, sigmas: tuple[float, ...], step: int) -> Transition:
    """A noisy step, as a request's settings have it."""
    transition = noisy_step(settings.sde_type, settings.noise_level, sigmas, step)
    return transition if settings.log_prob_has_constant else replace(transition, has_constant=False)


def extrapolate(velocity: Tensor, earlier_velocity: Tensor, step_ratio: float) -> Tensor:
    """Adams-Bashforth: the velocity at the middle of this step, given its length over the last one's."""
    return velocity.lerp(earlier_velocity, -step_ratio / 2)


def guide(conditional: Tensor, unconditional: Tensor, scale: float) -> Tensor:
    return unconditional + scale * (conditional - unconditional)

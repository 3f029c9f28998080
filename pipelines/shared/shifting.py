"""The schedule of a model that has no scheduler of diffusers' usual kind."""

import torch
from torch import Tensor

from omni_rollout.sampling.settings import SamplingSettings


def shifted_sigmas(settings: SamplingSettings, shift: float) -> Tensor:
    """`sigmas`, or else even steps, and then 0. They are shifted in float32, as the models' trainers do it."""
    if settings.sigmas:
        sigmas = torch.tensor([*settings.sigmas, 0], dtype=torch.float32, device="cpu")
    else:
        sigmas = torch.linspace(1, 0, settings.step_count + 1, dtype=torch.float32, device="cpu")
    return shift * sigmas / (1 + (shift - 1) * sigmas)

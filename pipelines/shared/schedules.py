"""Tables of sigmas, for a family's `schedule`."""

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor

from omni_rollout.pipelines.family import Family
from omni_rollout.sampling.plan import Schedule
from omni_rollout.sampling.settings import SamplingSettings


def flow_schedule(
    family: Family, steps: int, sigmas: np.ndarray | None = None, tokens: int | None = None, shift: float | None = None
) -> Schedule:
    """The table of diffusers' Euler scheduler, shifted by `shift`, or else as the checkpoint asks for `tokens`."""
    fixed = {} if shift is None else {"shift": shift, "use_dynamic_shifting": False}
    scheduler = FlowMatchEulerDiscreteScheduler.from_config(family.scheduler_config, **fixed)
    mu = None if tokens is None else family.log_shift(scheduler.config, tokens, steps)
    # A shift that runs away gives a table that is refused, where it would overflow here.
    with np.errstate(all="ignore"):
        scheduler.set_timesteps(steps, sigmas=sigmas, mu=mu and min(mu, 80.0))
    return Schedule(tuple(scheduler.timesteps.tolist()), tuple(scheduler.sigmas.tolist()))


def even_schedule(family: Family, settings: SamplingSettings, tokens: int | None = None) -> Schedule:
    """`sigmas`, or else even steps from 1 to 1/N, shifted for `tokens`: by default, the latent's length."""
    steps = settings.num_inference_steps
    sigmas = np.array(settings.sigmas) if settings.sigmas else np.linspace(1.0, 1 / steps, steps)
    return flow_schedule(family, steps, sigmas, tokens or family.tokens(settings), settings.flow_shift)


def shifted_sigmas(settings: SamplingSettings, shift: float) -> Tensor:
    """`sigmas`, or else even steps, and then 0. They are shifted in float32, as the models' trainers do it."""
    if settings.sigmas:
        sigmas = torch.tensor([*settings.sigmas, 0], dtype=torch.float32, device="cpu")
    else:
        sigmas = torch.linspace(1, 0, settings.step_count + 1, dtype=torch.float32, device="cpu")
    return shift * sigmas / (1 + (shift - 1) * sigmas)

"""Settings whose numbers cannot work in float32, found before a step is taken."""

import itertools
import math

from omni_rollout.base.errors import InputError
from omni_rollout.sampling.plan import Schedule, Window
from omni_rollout.sampling.settings import SamplingSettings
from omni_rollout.sampling.transition import step_of

LEAST_DEVIATION = 1e-4
"""A latent's rounding, about 1e-7, moves a log-prob by its ratio to the noise."""
MOST_GROWTH = 1e3


def checked_schedule(schedule: Schedule, has_flow_shift: bool) -> Schedule:
    """Trainers look a step up by its timestep, and each step divides by its length."""
    for table in (schedule.timesteps, *schedule.tables):
        if not all(map(math.isfinite, table)) or any(a <= b for a, b in itertools.pairwise(table)):
            distinct = len({timestep for timestep in schedule.timesteps if math.isfinite(timestep)})
            message = f"the schedule does not fall at every step: it has {distinct} distinct timesteps"
            remedy = "set flow_shift, to 3 for example, or take" if has_flow_shift else "take a smaller size, or"
            key = "flow_shift" if has_flow_shift else "num_inference_steps"
            raise InputError(f"{message} of {len(schedule.timesteps)}; {remedy} fewer steps", key)
    return schedule


def check_noise(settings: SamplingSettings, schedule: Schedule, window: Window) -> None:
    if settings.takes_noise:
        for sigmas in schedule.tables:
            _check_stream(settings, sigmas, window)


def _check_stream(settings: SamplingSettings, sigmas: tuple[float, ...], window: Window) -> None:
    growth = 1.0
    for index in window:
        step = step_of(settings, sigmas, index)
        if settings.logprobs and step.gaussian and step.std < LEAST_DEVIATION:
            message = f"gives step {index} a deviation of {step.std:.1e}, too small for a log-prob in float32"
            raise InputError(f"{message}; raise it, or lower flow_shift or num_inference_steps", "noise_level")
        growth = math.hypot(step.latent_weight * growth, step.velocity_weight, step.std)
        if growth > MOST_GROWTH:
            raise InputError(f"makes the latent grow {growth:.0e} times by step {index}; lower it", "noise_level")

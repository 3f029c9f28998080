"""What one sample does at each step, settled before the first."""

import itertools
import random
from collections.abc import Iterable
from dataclasses import dataclass, replace

from omni_rollout.base.errors import InputError
from omni_rollout.sampling.noise import key_of
from omni_rollout.sampling.settings import SamplingSettings
from omni_rollout.sampling.transition import AnyTransition, TwoTransitions, euler_step, step_of

Branch = tuple[tuple[int, int], ...]
"""A leaf's path through a tree: (step, which child) at each branch point."""


class ScatteredWindow(tuple[int, ...]):
    """Steps that need not follow each other."""

    @property
    def start(self) -> int:
        return self[0]

    @property
    def stop(self) -> int:
        return self[-1] + 1


Window = range | ScatteredWindow


@dataclass(frozen=True)
class Schedule:
    """float32 values: N timesteps, and N + 1 sigmas that end in 0."""

    timesteps: tuple[float, ...]
    sigmas: tuple[float, ...]
    audio_sigmas: tuple[float, ...] = ()
    """For a sound that is stepped on a schedule of its own."""
    audio_start: int = 0
    """Where that sound begins in the flat latent."""

    @property
    def tables(self) -> list[tuple[float, ...]]:
        return [self.sigmas, self.audio_sigmas] if self.audio_sigmas else [self.sigmas]

    def transition(self, settings: SamplingSettings, index: int, is_noisy: bool = True) -> AnyTransition:
        steps = [step_of(settings, x, index) if is_noisy else euler_step(*x[index : index + 2]) for x in self.tables]
        return TwoTransitions(steps[0], steps[1], self.audio_start) if self.audio_sigmas else steps[0]


@dataclass(frozen=True)
class Step:
    timestep: float
    transition: AnyTransition
    noise_key: int | None = None
    step_ratio: float | None = None
    """Set on a second-order step: its length over the previous one's."""
    may_guide: bool = True


@dataclass(frozen=True)
class Plan:
    first_latent_key: int
    steps: tuple[Step, ...]
    window: Window
    shared_steps: int
    """How many leading forward passes the sample's group is known to share."""
    returned: tuple[int, ...]
    """The steps of the window that the output holds, in its order."""


def checked_window(settings: SamplingSettings, prompt_key: int, branch: Branch) -> Window:
    """All of a plan that can be refused."""
    window = choose_window(settings, _start_key(settings, prompt_key))
    if outside := [step for step, _ in branch if step not in window]:
        raise InputError(
            f"steps {outside} are outside the noisy steps [{window.start}, {window.stop}); "
            "leave sde_window_size unset, or fix a window that holds them",
            "branch_points",
        )
    return window


def make_plan(settings: SamplingSettings, schedule: Schedule, prompt_key: int, branch: Branch = ()) -> Plan:
    start_key, window = _start_key(settings, prompt_key), checked_window(settings, prompt_key, branch)

    def plain_step(index: int) -> Step:
        timestep = schedule.timesteps[index]
        if index not in window or settings.noise_level == 0:
            return Step(timestep, schedule.transition(settings, index, is_noisy=False))
        return Step(timestep, schedule.transition(settings, index), noise_key(settings.seed, index, branch))

    count = len(schedule.timesteps) if settings.makes_media else 0
    if settings.tail_steps is not None and settings.tail_steps < count - window.stop:
        steps = [*map(plain_step, range(window.stop)), *_short_tail(schedule, window.stop, settings.tail_steps)]
    else:
        steps = [*map(plain_step, range(count))]
    if window and not settings.guide_tail:
        steps[window.stop :] = [replace(step, may_guide=False) for step in steps[window.stop :]]
    shared_steps = branch[-1][0] + 1 if branch else window.start + 1 if settings.share_start else 0
    return Plan(
        key_of("first latent", start_key), tuple(steps), window, shared_steps, _returned(settings, window, branch)
    )


def noise_key(seed: int, index: int, branch: Branch) -> int:
    """Leaves of a tree share their noise until they part."""
    return key_of("noise", seed, index, tuple(child for step, child in branch if step <= index))


def choose_window(settings: SamplingSettings, start_key: int) -> Window:
    """The steps that take noise and are recorded."""
    size = settings.sde_window_size
    if not settings.has_window:
        return range(0)
    if size is None:
        return range(settings.step_count - 1)
    # Only a window without noise can overrun: validation inherits the one for training, and may take fewer steps.
    high = min(settings.sde_window_range[1], settings.step_count)
    size = min(size, high)
    low, latest = min(settings.sde_window_range[0], high - size), high - size
    if settings.sample_strategy == "progressive":
        start = min(low + max(settings.global_steps, 0) // settings.iters_per_group * size, latest)
    elif settings.algorithm == "mix_grpo":
        start = random.Random(settings.sde_window_seed + settings.global_steps).randint(low, latest)
    elif steps := settings.own_window(range(low, high), size):
        return ScatteredWindow(steps)
    else:
        start = low + key_of("window", start_key) % (latest - low + 1)
    return range(start, start + size)


def boundaries(steps: Iterable[int]) -> list[int]:
    """The positions of the latents that are kept of these steps: before each, and after each."""
    return sorted({position for step in steps for position in (step, step + 1)})


def _start_key(settings: SamplingSettings, prompt_key: int) -> int:
    if not settings.share_start:
        return key_of("seed", settings.seed)
    group = ("step", settings.global_steps) if settings.group_seed is None else ("group", settings.group_seed)
    return key_of(prompt_key, *group)


def _returned(settings: SamplingSettings, window: Window, branch: Branch) -> tuple[int, ...]:
    if settings.timestep_fraction is None or not window:
        return tuple(window)
    shuffled = sorted(window, key=lambda step: key_of("returned", settings.seed, branch, step))
    return tuple(shuffled[: max(1, int(len(window) * settings.timestep_fraction))])


def _short_tail(schedule: Schedule, first: int, count: int) -> list[Step]:
    """`count` evenly spread steps from `first` to the end. The first has no smooth past to extrapolate from."""
    remaining = len(schedule.timesteps) - first
    stops = [first + index * remaining // count for index in range(count + 1)]
    steps: list[Step] = []
    earlier = None
    for here, there in itertools.pairwise(stops):
        transition = euler_step(schedule.sigmas[here], schedule.sigmas[there])
        ratio = transition.velocity_weight / earlier.velocity_weight if earlier else None
        steps.append(Step(schedule.timesteps[here], transition, step_ratio=ratio))
        earlier = transition
    return steps

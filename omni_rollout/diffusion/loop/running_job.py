"""A job on a worker."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from omni_rollout.diffusion.job import DiffusionJob
from omni_rollout.pipelines.family import Conditioning
from omni_rollout.pipelines.guidance import Guidance
from omni_rollout.sampling.sample import Sample


@dataclass(eq=False)
class RunningJob:
    job: DiffusionJob
    sample: Sample
    model_settings: Hashable
    prompt_keys: tuple[tuple[int, Hashable], ...]
    """What each encoding is cached under: the prompt's, then the negative prompt's."""
    guidances: list[Guidance]
    """Of each step of its plan."""
    parts: list[str]
    """The transformer of each step."""
    tokens: int
    """Of its latent."""
    padded_length: int
    wants_exact: bool
    wants_fast: bool
    encoded: list[Conditioning] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    """The tokens of a row of a forward pass, with each encoding."""
    pixels: Tensor | None = None
    are_pixels_finite: Tensor | None = None
    extras: dict[str, Tensor] = field(default_factory=dict)
    response: dict[str, Any] | None = None
    error: str | None = None

    def fail(self, error: str) -> None:
        self.error = error

    @property
    def is_going(self) -> bool:
        return self.error is None and not self.sample.finished

    @property
    def awaits_pixels(self) -> bool:
        return self.job.settings.wants_pixels and self.error is None and self.sample.finished and self.pixels is None

    @property
    def guidance(self) -> Guidance:
        """Its next step has a row for each branch of this."""
        return self.guidances[self.sample.position]

    @property
    def part(self) -> str:
        return self.parts[self.sample.position]

    @property
    def step_tokens(self) -> int:
        return sum(self.lengths[branch.is_negative] for branch in self.guidance.branches)

    @property
    def is_exact(self) -> bool:
        """Whether its next step is computed as the trainer will compute it."""
        return self.wants_exact and self.sample.position in self.job.plan.window

    @property
    def is_fast(self) -> bool:
        """Whether its next step is one that no trainer will recompute, and may be computed more cheaply."""
        return self.wants_fast and not (self.job.settings.takes_noise and self.sample.position in self.job.plan.window)

    @property
    def step_key(self) -> Hashable:
        """Runs with equal keys are about to make the same forward pass."""
        inputs = self.model_settings, self.prompt_keys, self.job.policy_version, self.wants_fast
        return inputs, self.sample.history, self.sample.step.timestep, self.guidance, self.is_exact, self.is_fast

    @property
    def shares_step(self) -> bool:
        return self.sample.position < self.job.plan.shared_steps and self.job.resume is None


def grouped(runs: Iterable[RunningJob], kind: Callable[[RunningJob], Hashable]) -> Iterable[list[RunningJob]]:
    groups = defaultdict(list)
    for run in runs:
        groups[kind(run)].append(run)
    return groups.values()

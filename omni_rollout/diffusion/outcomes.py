"""The three ways in which a job ends, as a worker sends them back."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from omni_rollout.sampling.sample import Progress


@dataclass(frozen=True)
class Failed:
    error: str


@dataclass(frozen=True)
class Stopped:
    progress: Progress | None = None
    """None for a job that never began."""


@dataclass(frozen=True)
class Finished:
    output: Tensor
    log_probs: Tensor | None
    versions: list[int]
    """The policy version of each step."""
    fields: dict[str, Any]
    last_latent: Tensor | None = None
    are_pixels_finite: Tensor | None = None
    """These two are read by the check for NaN, which drops them and adds the fingerprint."""
    fingerprint: str | None = None


JobResult = Failed | Stopped | Finished

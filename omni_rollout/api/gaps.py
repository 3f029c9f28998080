"""How far a trainer's log-probs may be from a rollout's. docs/reference/half-precision.md has the same table."""

from typing import NamedTuple


class Gap(NamedTuple):
    normal: float
    """A sound training run stays under this, by the trainer's own metric."""
    tolerance: float
    """The replay check's bound on any one step at sigma 1, or on any one token."""


EXACT_GAP = 1e-6
DIFFUSION_GAPS = {"float32": Gap(1e-5, 1e-5), "float16": Gap(1e-3, 2e-3), "bfloat16": Gap(1e-3, 1e-2)}
TOKEN_GAPS = {"float32": Gap(1e-5, 1e-4), "float16": Gap(3e-2, 5e-2), "bfloat16": Gap(3e-2, 5e-1)}


def tolerance_in(gaps: dict[str, Gap], dtype: object) -> float:
    return gaps[str(dtype).removeprefix("torch.")].tolerance

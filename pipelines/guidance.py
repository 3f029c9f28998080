"""How one step is guided: the passes that it needs, and what mixing their velocities depends on."""

from dataclasses import dataclass

GUIDANCE_KEYS = ("true_cfg_scale", "guidance_scale")


@dataclass(frozen=True)
class GuidanceBranch:
    is_negative: bool = False
    """Whether it reads the negative prompt."""
    change: str | None = None
    """A family's name for a way in which the model is weakened. `predict` gets it as `batch.change`."""


CONDITIONAL, NEGATIVE = GuidanceBranch(), GuidanceBranch(is_negative=True)


@dataclass(frozen=True)
class Guidance:
    branches: tuple[GuidanceBranch, ...] = (CONDITIONAL,)
    scale: float = 1.0
    timestep: float | None = None
    """Set only where the mix depends on it, since steps with equal guidance are mixed in one batch."""

    @classmethod
    def cfg(cls, scale: float, has_negative: bool) -> "Guidance":
        return cls((CONDITIONAL, NEGATIVE), scale) if has_negative and scale != 1 else cls()

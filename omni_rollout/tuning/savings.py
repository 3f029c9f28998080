"""The savings that a config could use, alone and in their useful combinations."""

import functools
import operator
from dataclasses import dataclass, field
from typing import Any

from omni_rollout.sampling.settings import SamplingSettings

OPTIONS = "actor_rollout_ref.rollout.engine_kwargs.omni_rollout"
IN_FULL = {"guide_tail": True, "tail_steps": None}
TAIL_SHARE = 3
"""A short tail keeps one step in so many."""


@dataclass(frozen=True)
class Saving:
    sampling: dict[str, Any] = field(default_factory=dict)
    fast_steps: str | None = None

    def __or__(self, other: "Saving") -> "Saving":
        return Saving(self.sampling | other.sampling, other.fast_steps or self.fast_steps)

    @property
    def options(self) -> dict[str, str]:
        """By their keys under the project's options."""
        sampling = {f"sampling.{key}": str(value).lower() for key, value in self.sampling.items()}
        return sampling | ({"fast_steps": self.fast_steps} if self.fast_steps else {})

    @property
    def name(self) -> str:
        return ",".join(f"{key.removeprefix('sampling.')}={value}" for key, value in self.options.items()) or "full"

    @property
    def overrides(self) -> list[str]:
        return [f"++{OPTIONS}.{key}={value}" for key, value in self.options.items()]

    @property
    def counterpart(self) -> "Saving":
        """What samples the same groups in full. A shared start makes other groups of the same seeds."""
        return Saving({key: value for key, value in self.sampling.items() if key == "share_start"})


def savings_for(settings: SamplingSettings, is_guided: bool, arithmetics: list[str]) -> list[Saving]:
    """Those that would change something, after the full sampling. `arithmetics` go from the mildest."""
    windowed = settings.takes_noise and settings.sde_window_size is not None
    tail = settings.step_count - min(settings.sde_window_range[1], settings.step_count) if windowed else 0
    unguided = [Saving({"guide_tail": False})] if tail and is_guided else []
    short = [Saving({"tail_steps": max(2, tail // TAIL_SHARE)})] if tail > 2 else []
    shared = [Saving({"share_start": True})] if settings.takes_noise and not settings.share_start else []
    fast = [Saving(fast_steps=name) for name in arithmetics]
    mixes = [unguided + short, shared + unguided + short, unguided + fast[-1:], shared + unguided + short + fast[-1:]]
    combined = [functools.reduce(operator.or_, mix, Saving()) for mix in mixes]
    return list({x.name: x for x in [Saving(), *fast, *unguided, *short, *shared, *combined]}.values())

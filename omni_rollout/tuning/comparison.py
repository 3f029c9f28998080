"""How far a saving changes what a trainer would learn from: the order of the rewards within each group."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy import stats

from omni_rollout.tuning.savings import Saving

Rewards = Sequence[Sequence[float]]
"""For each group, each sample's."""
LEAST_SPREAD = 0.5
"""Of the full sampling's. Groups whose rewards differ less than that give a trainer little to go by."""


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float
    """The standard error over the groups. NaN for one group."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate | None":
        if not values:
            return None
        return cls(statistics.fmean(values), statistics.stdev(values) / len(values) ** 0.5 if values[1:] else math.nan)

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}}" + ("" if math.isnan(self.error) else f" ± {self.error:{spec.lstrip('+')}}")


@dataclass(frozen=True)
class Comparison:
    saving: Saving
    speed: float
    correlation: Estimate | None
    """None if the saving is itself a sampling in full, or if no group has rewards that differ."""
    shift: Estimate | None
    spread: float
    """The mean deviation of the rewards in a group."""

    @classmethod
    def of(cls, saving: Saving, speed: float, own: Rewards, counterpart: Rewards, full: Rewards) -> "Comparison":
        pairs = [(a, b) for a, b in zip(own, counterpart, strict=True) if len(set(b)) > 1]
        # A group that the saving has made flat has lost its order.
        correlations = [stats.spearmanr(a, b).statistic if len(set(a)) > 1 else 0.0 for a, b in pairs]
        shifts = [statistics.fmean(a) - statistics.fmean(b) for a, b in zip(own, full, strict=True)]
        correlation = None if saving == saving.counterpart else Estimate.of(correlations)
        return cls(saving, speed, correlation, Estimate.of(shifts), statistics.fmean(map(statistics.pstdev, own)))

    @property
    def cells(self) -> dict[str, str]:
        cells = {"setting": self.saving.name, "speed": f"{self.speed:.2f}", "rank correlation": "", "against": ""}
        if self.saving != self.saving.counterpart:
            cells["rank correlation"] = f"{self.correlation:.2f}" if self.correlation else "only ties"
            cells["against"] = self.saving.counterpart.name
        elif self.saving.options:
            cells["rank correlation"] = "other groups"
        return cells | {
            "shift of the mean reward": f"{self.shift:+.2g}" if self.saving.options else "",
            "spread in a group": f"{self.spread:.2g}",
        }


def fastest_above(comparisons: Sequence[Comparison], min_correlation: float) -> Comparison:
    """The first is the full sampling, which is always allowed."""
    full, *others = comparisons

    def is_allowed(each: Comparison) -> bool:
        is_in_full = each.saving == each.saving.counterpart
        keeps_order = is_in_full or (each.correlation is not None and each.correlation.mean >= min_correlation)
        return keeps_order and each.spread >= LEAST_SPREAD * full.spread > 0

    return max([full, *filter(is_allowed, others)], key=lambda each: each.speed)

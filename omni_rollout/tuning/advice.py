"""What `tune` says under its table."""

from omni_rollout.tuning.comparison import Comparison

LEGEND = (
    "Speed and shift are against `full`. A rank correlation compares the order of each group's rewards with the same "
    "group's under the setting in `against`. A spread is the deviation of the rewards in a group. Each ± is a standard "
    "error over the groups."
)


def advice(full: Comparison, chosen: Comparison, min_correlation: float) -> list[str]:
    """In sentences. The overrides follow them."""
    if not full.spread:
        return ["The reward gave all samples of each group one score, so it cannot judge a saving."]
    saving = chosen.saving
    if not saving.options:
        return [f"No saving is faster with a rank correlation of {min_correlation} or more. Sample in full."]
    lines = [f"The fastest setting that passes is {saving.name}, at {chosen.speed:.2f} times the speed of full."]
    if chosen.correlation is not None:
        lines.append(f"Its rank correlation is {chosen.correlation:.2f}, against {saving.counterpart.name}.")
    if saving.counterpart.options:
        lines.append(
            "share_start makes other groups than full does, so no correlation measures it. "
            "Judge it by the spread, which is what a trainer learns from."
        )
    lines.append(
        f"Against full, the spread in a group changes by {chosen.spread / full.spread - 1:+.0%}, "
        f"and the mean reward by {chosen.shift:+.2g}."
    )
    return lines

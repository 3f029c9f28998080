"""How far a trainer's log-probs may be from the rollout's."""

from omegaconf import DictConfig

from omni_rollout.api.gaps import DIFFUSION_GAPS, EXACT_GAP, TOKEN_GAPS
from omni_rollout.verl.whole_config import actor_setting, setting

NORMAL_GAPS = {
    "exact mode": EXACT_GAP,
    "float32": DIFFUSION_GAPS["float32"].normal,
    "half precision": DIFFUSION_GAPS["bfloat16"].normal,
    "tokens in float32": TOKEN_GAPS["float32"].normal,
    "tokens in half precision": TOKEN_GAPS["bfloat16"].normal,
}
"""By the names that a verdict gives the modes."""
SHARE_OF_THE_CLIP_RANGE = 0.25
"""Rounding may take this much of it. The rest is for the policy's own change."""
ACCEPT_IT = "accept the gap with +actor_rollout_ref.rollout.engine_kwargs.omni_rollout.accept_gap=true"
DIFFUSION_GAP = "rollout_corr/logprob_abs_diff_max"
TOKEN_GAP = "rollout_corr/log_ppl_abs_diff"
"""The trainers' own metrics. The second is a mean, since a rare token is far off even in a sound run."""
GAP, FIRST_CLIPFRAC = "omni_rollout/gap", "omni_rollout/first_update_clipfrac"
BYPASSED, FELL_BACK = "omni_rollout/bypassed", "omni_rollout/bypass_given_up"


def clip_range(whole: DictConfig) -> float | None:
    """How far from 1 a ratio may be. None if the loss clips nothing, or the config does not say."""
    if (of_diffusion := actor_setting(whole, "diffusion_loss.clip_ratio")) is not None:
        return of_diffusion
    if setting(whole, "algorithm.rollout_correction.loss_type") == "reinforce":
        return None
    sides = [
        actor_setting(whole, f"clip_ratio_{side}") or actor_setting(whole, "clip_ratio") for side in ("low", "high")
    ]
    return min(filter(None, sides), default=None)


def is_far_inside(gap: float, clip: float) -> bool:
    """False for NaN."""
    return gap <= SHARE_OF_THE_CLIP_RANGE * clip

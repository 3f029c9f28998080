"""Questions put to a trainer's whole Hydra config. A recipe alone answers None or False."""

from typing import Any

from omegaconf import DictConfig, OmegaConf


def setting(whole: DictConfig, key: str) -> Any:
    """None if it is unset, or cannot be resolved."""
    return OmegaConf.select(whole, key, throw_on_resolution_failure=False)


def has_log_probs(whole: DictConfig) -> bool:
    is_by_preference = setting(whole, "algorithm.trainer_type") == "direct_preference"
    return not is_by_preference and setting(whole, "actor_rollout_ref.model.algorithm") not in ("diffusion_nft", "dpo")


def is_asynchronous(whole: DictConfig) -> bool:
    return bool(setting(whole, "trainer.use_v1")) and "async" in str(setting(whole, "trainer.v1.trainer_mode"))

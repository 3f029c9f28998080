"""Questions put to a trainer's whole Hydra config. A recipe alone answers None or False."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

NAME = "omni_rollout"
ROLLOUT = "actor_rollout_ref.rollout"
OPTIONS = f"{ROLLOUT}.engine_kwargs.omni_rollout"
BYPASS_MODE = "algorithm.rollout_correction.bypass_mode"


def setting(whole: DictConfig, key: str) -> Any:
    """None if it is unset, or cannot be resolved."""
    return OmegaConf.select(whole, key, throw_on_resolution_failure=False)


def actor_setting(whole: DictConfig, key: str) -> Any:
    return setting(whole, f"actor_rollout_ref.actor.{key}")


def whole_config_around(section: Any) -> DictConfig | None:
    """verl hands a replica the `model` node of the trainer's own config, and a node knows its root."""
    root = section._get_root() if isinstance(section, DictConfig) else None
    return root if isinstance(root, DictConfig) and "actor_rollout_ref" in root else None


def bypasses(whole: DictConfig) -> bool:
    """Whether the trainer takes the rollout's log-probs for its old ones."""
    return bool(setting(whole, BYPASS_MODE)) and has_log_probs(whole)


def has_log_probs(whole: DictConfig) -> bool:
    is_by_preference = setting(whole, "algorithm.trainer_type") == "direct_preference"
    return not is_by_preference and setting(whole, "actor_rollout_ref.model.algorithm") not in ("diffusion_nft", "dpo")


def is_asynchronous(whole: DictConfig) -> bool:
    return bool(setting(whole, "trainer.use_v1")) and "async" in str(setting(whole, "trainer.v1.trainer_mode"))

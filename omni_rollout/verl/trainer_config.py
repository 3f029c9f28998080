"""A trainer's config, read once for the rules that judge it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from omegaconf import DictConfig, OmegaConf

from omni_rollout.api.config import SHORT_DTYPES, ServerConfig
from omni_rollout.base.errors import InputError
from omni_rollout.files.recipes import recipe_of
from omni_rollout.pipelines.checkpoint import locate
from omni_rollout.pipelines.family import Family
from omni_rollout.pipelines.registry import family_class, open_family, read_settings
from omni_rollout.pipelines.storage.hub import cached, is_hub_name
from omni_rollout.sampling.settings import SamplingSettings
from omni_rollout.verl.settings import with_conventions, with_output_mode
from omni_rollout.verl.whole_config import actor_setting, bypasses, has_log_probs


@dataclass(frozen=True)
class TrainerConfig:
    whole: DictConfig
    """A recipe, or a replica that was given two sections alone, has nothing else in it."""
    rollout: dict[str, Any]
    model: Mapping[str, Any]
    likely_architecture: str | None = None
    """It holds where neither the config nor a checkpoint on this machine names one."""

    @classmethod
    def read(cls, whole: DictConfig, path: str | None = None, architecture: str | None = None) -> Self:
        """`path` replaces the config's own checkpoint."""
        recipe = recipe_of(whole, path)
        return cls(whole, recipe["rollout"], recipe["model"], architecture)

    @classmethod
    def of_sections(cls, rollout: dict[str, Any], model: Mapping[str, Any]) -> Self:
        return cls(OmegaConf.create({}), rollout, model)

    def actor(self, key: str) -> Any:
        return actor_setting(self.whole, key)

    def actor_dtype(self, key: str, default: str) -> str:
        """One under `fsdp_config`, by its long name."""
        name = self.actor(f"fsdp_config.{key}") or default
        return SHORT_DTYPES.get(name, name)

    @cached_property
    def server(self) -> ServerConfig:
        named = self.model if self.model.get("path") else {**self.model, "path": "unset"}
        return ServerConfig.read(with_conventions(with_output_mode(self.rollout, self.model)), named)

    @property
    def is_diffusion(self) -> bool:
        return self.server.output_mode == "diffusion"

    @property
    def has_log_probs(self) -> bool:
        return has_log_probs(self.whole) and self.server.model.sampled_as not in ("diffusion_nft", "dpo")

    @property
    def bypasses(self) -> bool:
        return bypasses(self.whole) and self.has_log_probs

    @property
    def is_half_precision(self) -> bool:
        """On either side."""
        dtypes: set[str] = {self.server.rollout.dtype}
        if self.actor("fsdp_config"):
            dtypes.add(self.actor_dtype("mixed_precision.param_dtype", "bf16"))
        return dtypes != {"float32"}

    @cached_property
    def family(self) -> Family | None:
        """None unless its checkpoint is on this machine."""
        model = self.server.model
        if not self.is_diffusion:
            return None
        if model.architecture:
            family_class(model.architecture)
        if not self.model.get("path"):
            return None
        try:
            folder = checkpoint_at_hand(model.path)
            return open_family(folder, model.architecture) if folder else None
        except InputError:
            # The trainer may yet fetch it, or finish its download. If not, whatever loads it says what is wrong.
            return None

    @property
    def architecture(self) -> str | None:
        if self.family is not None:
            return self.family.checkpoint.architecture
        return self.server.model.architecture or self.likely_architecture

    @cached_property
    def settings(self) -> SamplingSettings:
        """Of a diffusion model's training rollouts."""
        logprobs = {"logprobs": self.rollout.get("calculate_log_probs")}
        return read_settings(self.server.sampling_defaults | logprobs, self.family)


def checkpoint_at_hand(path: str) -> Path | None:
    """A checkpoint is never downloaded just to be checked."""
    return cached(path) if is_hub_name(path) else locate(path)

"""The part of PEFT's LoraConfig that decides what an adapter computes."""

import math
import re
from typing import Any

from pydantic import BaseModel, PositiveInt

from omni_rollout.base.errors import InputError
from omni_rollout.base.validation import as_dict, parse

# Each changes the computation without adding a tensor whose name would give it away.
UNSUPPORTED = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "fan_in_fan_out")
ALL_LINEAR = "all-linear"
BASE_CHANGING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
LORA_NAME = re.compile(r"(?P<layer>.+)\.lora_(?P<side>[AB])(\.(?P<adapter>[^.]+))?\.(?P<kind>weight|bias)")


class PeftSettings(BaseModel, allow_inf_nan=False):
    """The keys that are read from a `peft_config`."""

    r: PositiveInt
    lora_alpha: float
    use_rslora: bool = False
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: str | list[str] | None = None
    target_parameters: list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    modules_to_save: list[str] | None = None
    bias: str = "none"
    init_lora_weights: bool | str = True


class LoraSettings(PeftSettings):
    """An adapter, as a sender describes it to the workers."""

    scales: dict[str, float] | None = None
    """The scale under the name of each `lora_A`, as read off a module or a file. It replaces PEFT's keys."""
    components: list[str] | None = None
    """The transformers whose adapter is replaced, if not all."""
    float32: bool = False
    """The trainer computes the adapter in float32 whatever its base's dtype, and so does exact mode."""

    @classmethod
    def of_scales(cls, scales: dict[str, float], float32: bool = False) -> "LoraSettings":
        return parse(cls, {"r": 1, "lora_alpha": 1, "scales": scales, "float32": float32}, "peft_config.")

    @classmethod
    def read(cls, config: dict[str, Any]) -> "LoraSettings":
        if config.get("peft_type") not in (None, "LORA"):
            raise InputError(f"only LoRA adapters are supported, not {config['peft_type']}", "peft_config.peft_type")
        for key in UNSUPPORTED:
            if config.get(key):
                raise InputError("is not supported", f"peft_config.{key}")
        return parse(cls, {key: config[key] for key in PeftSettings.model_fields if key in config}, "peft_config.")

    def targets(self, layer: str, is_linear: bool) -> bool:
        """Whether PEFT puts an adapter on the module of this name. A config without targets claims none."""
        from peft.tuners.tuners_utils import check_target_module_exists

        if self.target_modules == ALL_LINEAR:
            return is_linear and not self.excludes(layer)
        return bool(self.target_modules and check_target_module_exists(self, layer))

    def excludes(self, name: str) -> bool:
        return not self.model_copy(update={"target_modules": [name]}).targets(name, True)

    def rank(self, layer: str) -> int:
        return _for_layer(self.rank_pattern, layer, self.r)

    def scale(self, layer: str) -> float:
        rank = self.rank(layer)
        return _for_layer(self.alpha_pattern, layer, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def changes_base(init_lora_weights: Any) -> bool:
    """These initialisations move a part of each base weight into the adapter."""
    return str(init_lora_weights).lower().startswith(BASE_CHANGING_INITS)


def plain_lora_config(peft_config: Any) -> dict[str, Any] | None:
    """The keys that `LoraSettings.read` looks at, as values that any RPC can carry."""
    if peft_config is None:
        return None
    config = as_dict(peft_config, "peft_config")
    return {key: config[key] for key in (*PeftSettings.model_fields, *UNSUPPORTED, "peft_type") if key in config}


def _for_layer(patterns: dict[str, Any], layer: str, default: Any) -> Any:
    return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", layer)), default)

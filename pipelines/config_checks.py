"""Refusing a checkpoint whose configs ask for something that its family would pass over."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import diffusers
from packaging.version import Version

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.checkpoint import Checkpoint

EULER = "FlowMatchEulerDiscreteScheduler"
FLOW_MATCHING = {"stochastic_sampling": False, "invert_sigmas": False, "num_train_timesteps": 1000}
IDLE_KEYS = ("pooled_projection_dim", "clip_output", "quantization_config")
"""Published configs have the first two, which no release of diffusers reads. The launch refuses the third."""
MODULAR_KEYS = ("canvas_short_edge", "canvas_max_pixels", "reference_image_short_edge")


def require_values(config: Mapping[str, Any], where: str, served: Mapping[str, Any]) -> None:
    """A key that is absent stands at its class's default, which is the value that is served."""
    for key, value in served.items():
        found = config.get(key, value)
        if (tuple(found) if isinstance(found, list) else found) != value:
            raise InputError(f"its {where} has {key}={found!r}, and only {value!r} is served", "model")


def require_scheduler(checkpoint: Checkpoint, kinds: Collection[str] = (EULER,), part: str = "scheduler") -> None:
    if not checkpoint.has(part):
        raise InputError(f"its index names no {part}", "model")
    if (kind := checkpoint.index[part][1]) not in kinds:
        raise InputError(f"its {part} is {kind}, and only {' or '.join(kinds)} is served", "model")
    require_values(checkpoint.config(part), part, FLOW_MATCHING)


def refuse_unknown_keys(checkpoint: Checkpoint) -> None:
    """diffusers drops a key that its class lacks, and runs a newer variant as the old one."""
    index = checkpoint.index
    own_class = index.get("_class_name", "")
    if own_class.endswith("ModularPipeline"):
        settings = {key: value for key, value in index.items() if not isinstance(value, list)}
        _refuse_unknown(settings, "index", MODULAR_KEYS)
    elif hasattr(diffusers, own_class):
        in_use = {key: value for key, value in index.items() if not isinstance(value, list) or checkpoint.has(key)}
        _refuse_unknown(in_use, "index", inspect.signature(getattr(diffusers, own_class).__init__).parameters)
    for part in checkpoint.parts:
        library, name, *_ = index[part]
        if library == "diffusers" and name and not hasattr(diffusers, name):
            raise InputError(f"its {part} is a {name}, which diffusers {diffusers.__version__} lacks", "model")
        if library in ("diffusers", "ltx2") and name and issubclass(checkpoint.class_of(part), diffusers.ConfigMixin):
            known = inspect.signature(checkpoint.class_of(part).__init__).parameters
            _refuse_unknown(checkpoint.config(part), part, known)


def _refuse_unknown(config: Mapping[str, Any], where: str, known: Collection[str]) -> None:
    installed = diffusers.__version__
    # In an older file, an unknown key is one that diffusers has since dropped.
    if Version(config.get("_diffusers_version") or installed) < Version(installed):
        return
    for key, value in config.items():
        if value and not key.startswith("_") and key not in known and key not in IDLE_KEYS:
            message = f"its {where} has {key}={value!r:.60}, which diffusers {installed} does not know"
            raise InputError(f"{message}, so it is a variant that is not served", "model")

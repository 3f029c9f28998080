"""Finding the family that runs a checkpoint."""

import importlib.metadata
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.sampling.settings import SamplingSettings, resolve_settings

if TYPE_CHECKING:
    from omni_rollout.pipelines.family import Family

ENTRY_POINT_GROUP = "omni_rollout.families"
BUILT_IN = {
    "FluxPipeline": "omni_rollout.pipelines.flux:Flux",
    "QwenImageEditPipeline": "omni_rollout.pipelines.qwen_image_edit:QwenImageEdit",
    "QwenImageEditPlusPipeline": "omni_rollout.pipelines.qwen_image_edit:QwenImageEditPlus",
    "QwenImagePipeline": "omni_rollout.pipelines.qwen_image:QwenImage",
    "StableDiffusion3Pipeline": "omni_rollout.pipelines.sd3:StableDiffusion3",
    "WanPipeline": "omni_rollout.pipelines.wan:Wan",
}


def known_families() -> dict[str, str]:
    """Each architecture's family class. An installed package's entry point wins over ours."""
    installed = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return BUILT_IN | {entry.name: entry.value for entry in installed}


def outside_keys() -> set[str]:
    """The settings that installed packages' families add, for checks that have no checkpoint to choose one by."""
    families = (entry.load() for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP))
    return {key for family in families for key in family.settings_class.model_fields} - {*SamplingSettings.model_fields}


def read_settings(given: Mapping[str, Any], family: "Family | None") -> SamplingSettings:
    """Without a family, only what holds for any model is checked."""
    if family is not None:
        return family.read_settings(given)
    return resolve_settings({**given, **dict.fromkeys(outside_keys())}, {})


def family_class(architecture: str) -> type["Family"]:
    families = known_families()
    if architecture not in families:
        raise InputError(f"no family runs {architecture!r}; the known ones are {', '.join(sorted(families))}", "model")
    return pkgutil.resolve_name(families[architecture])


def open_family(model: str | Path, architecture: str | None = None) -> "Family":
    checkpoint = Checkpoint(model)
    checkpoint.architecture = architecture or checkpoint.architecture
    return family_class(checkpoint.architecture)(checkpoint)

"""Finding the family that runs a checkpoint."""

import importlib.metadata
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omni_rollout.base import upstream
from omni_rollout.base.errors import InputError
from omni_rollout.base.unserved import refuse_unserved
from omni_rollout.pipelines.checkpoint import open_checkpoint
from omni_rollout.sampling.settings import SamplingSettings, resolve_settings

if TYPE_CHECKING:
    from omni_rollout.pipelines.family import Family

ENTRY_POINT_GROUP = "omni_rollout.families"
BUILT_IN = {
    "BooguImagePipeline": "omni_rollout.pipelines.families.boogu.family:BooguImage",
    "Flux2KleinPipeline": "omni_rollout.pipelines.families.flux2_klein:Flux2Klein",
    "FluxPipeline": "omni_rollout.pipelines.families.flux:Flux",
    "LTX2Pipeline": "omni_rollout.pipelines.families.ltx2_sampler:Ltx2Sampler",
    "LTX2ImageToVideoPipeline": "omni_rollout.pipelines.families.ltx2_sampler:Ltx2Sampler",
    "MiniMaxH3ModularPipeline": "omni_rollout.pipelines.families.minimax_h3.family:MiniMaxH3",
    "MiniMaxH3Pipeline": "omni_rollout.pipelines.families.minimax_h3.family:MiniMaxH3",
    "MiniMaxH3Ref2VA": "omni_rollout.pipelines.families.minimax_h3.references:MiniMaxH3FromReferences",
    "OmniBagelForConditionalGeneration": "omni_rollout.pipelines.families.bagel.family:Bagel",
    "QwenImageDualGrpo": "omni_rollout.pipelines.families.qwen_image_dual:QwenImageDual",
    "QwenImageEditPipeline": "omni_rollout.pipelines.families.qwen_image_edit:QwenImageEdit",
    "QwenImageEditPlusPipeline": "omni_rollout.pipelines.families.qwen_image_edit:QwenImageEditPlus",
    "QwenImagePipeline": "omni_rollout.pipelines.families.qwen_image:QwenImage",
    "StableDiffusion3Pipeline": "omni_rollout.pipelines.families.sd3:StableDiffusion3",
    "WanImageToVideoPipeline": "omni_rollout.pipelines.families.wan_image:WanFromImage",
    "WanPipeline": "omni_rollout.pipelines.families.wan_image:WanFromImage",
    "ZImagePipeline": "omni_rollout.pipelines.families.z_image:ZImage",
}
BUILT_IN_KEYS = {
    *("task", "frame_indices", "audio_flow_shift", "minimax_h3_token_id_native", "reference_video_short_edge"),
    *("cfg_text_scale", "cfg_img_scale", "cfg_interval", "cfg_renorm_type", "cfg_renorm_min", "guidance_scale_2"),
    *("temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens", "llm_logprobs"),
    *("stage", "response_length", "ar_logprobs"),
    *("stg_scale", "modality_scale", "guidance_rescale", "spatio_temporal_guidance_blocks", "image_crf"),
    *("audio_guidance_scale", "audio_stg_scale", "audio_modality_scale", "audio_guidance_rescale"),
    *("shift", "timestep_sample_strategy", "counts_last_sigma", "two_schedules"),
}
"""The settings that those add. To ask them would import diffusers."""


def known_families() -> dict[str, str]:
    """Each architecture's family class. An installed package's entry point wins over ours."""
    installed = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return BUILT_IN | {entry.name: entry.value for entry in installed}


def family_keys() -> set[str]:
    """The settings that families add, for checks that have no checkpoint to choose one by."""
    families = (entry.load() for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP))
    outside = {key for family in families for key in family.settings_class.model_fields}
    return BUILT_IN_KEYS | (outside - {*SamplingSettings.model_fields})


def read_settings(given: Mapping[str, Any], family: "Family | None") -> SamplingSettings:
    """Without a family, only what holds for any model is checked."""
    if family is not None:
        return family.read_settings(given)
    return resolve_settings({**given, **dict.fromkeys(family_keys())}, {})


def family_class(architecture: str) -> type["Family"]:
    families = known_families()
    if architecture not in families:
        refuse_unserved([architecture], "model")
        raise InputError(f"no family runs {architecture!r}; the known ones are {', '.join(sorted(families))}", "model")
    return pkgutil.resolve_name(families[architecture])


def open_family(model: str | Path, architecture: str | None = None) -> "Family":
    checkpoint = open_checkpoint(model, architecture)
    if upstream.installed("vllm"):
        upstream.require(checkpoint.architecture, "model")
    family = family_class(checkpoint.architecture)(checkpoint)
    if family.__module__.startswith("omni_rollout."):
        from omni_rollout.pipelines.config_checks import refuse_unknown_keys

        refuse_unknown_keys(checkpoint)
    return family

"""MiniMax-H3 as verl-omni's trainers after a1139ba sample and replay it."""

import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.families.minimax_h3.sequence import keyframe_layout, reference_blocks
from omni_rollout.pipelines.families.minimax_h3.settings import AUDIO_ROW_WIDTH

SHIFTS = {"video_flow_shift": 12.0, "audio_flow_shift": 3.0}
"""Its FlowGRPO trainer builds its tables from these, whatever the config says."""
SERIALIZER = "verl_omni.pipelines.minimax_h3_diffusion_nft.common:serialize_ref_blocks"
PICTURES, SOUNDS, SHAPES = "condition_image_latents", "condition_audio_latents", "reference_shapes"


def trainers_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    has_log_probs = given.get("algorithm") not in ("diffusion_nft", "dpo")
    return {"counts_last_sigma": _upstream_counts_last_sigma(), "two_schedules": has_log_probs}


def check_replayable(settings: Any) -> None:
    if settings.task == "ref2va":
        _trainers_serializer()
    if settings.takes_noise:
        for key, shift in SHIFTS.items():
            if getattr(settings, key) != shift:
                raise InputError(f"must be {shift}, with which verl-omni's trainer replays", key)


def condition_fields(fields: Mapping[str, Any], settings: Any) -> dict[str, Any]:
    """The keyframes or the references, apart from the latent. The trainer pads their rows, and stacks the rest."""
    if PICTURES not in fields:
        return {}
    pictures, tags = fields[PICTURES], fields["prompt_token_tags"]
    with torch.device("cpu"):
        named = {
            "prompt_token_tags": F.pad(tags, (0, max(0, settings.max_sequence_length - len(tags)))),
            "condition_video_rows": pictures,
            "condition_video_row_count": torch.tensor([len(pictures)]),
        }
        if settings.task != "ref2va":
            return named | {"keyframe_frame_indices": torch.tensor(settings.frame_indices)}
        sounds = fields.get(SOUNDS, pictures.new_zeros(0, AUDIO_ROW_WIDTH))
        blocks, count = _trainers_serializer()(reference_blocks(fields[SHAPES].tolist()))
        return named | {
            "condition_audio_rows": sounds,
            "condition_audio_row_count": torch.tensor([len(sounds)]),
            "ref_block_meta": blocks,
            "ref_block_count": torch.tensor([count]),
            # Their sizes differ between prompts.
            **dict.fromkeys((PICTURES, SOUNDS, SHAPES)),
        }


def flow_grpo_fields(fields: Mapping[str, Any], steps: Sequence[int], sigmas: Tensor, settings: Any) -> dict[str, Any]:
    """`sigmas` has the video's and the sound's for each step."""
    named = {
        "all_timesteps": 1 - sigmas[:, 0],
        "h3_audio_timesteps": 1 - sigmas[:, 1],
        "h3_step_indices": torch.tensor(steps, device="cpu"),
    }
    if settings.task == "ref2va":
        pairs = {name: fields[name][:, None] for name in ("all_latents", "all_next_latents")}
        return named | pairs | condition_fields(fields, settings)
    return named | _with_layout(fields, settings)


def _with_layout(fields: Mapping[str, Any], settings: Any) -> dict[str, Any]:
    """The keyframes are part of each latent. The trainer stacks samples, so all is padded."""
    text = len(fields["prompt_embeds"])
    layout = keyframe_layout(text, settings.video_shape, settings.audio_frames, settings.frame_indices)
    keyframes = fields.get(PICTURES, fields["all_latents"].new_zeros(0))
    tags = layout["token_tags"]
    if len(keyframes):
        tags = torch.cat([fields["prompt_token_tags"], tags[text:].to(keyframes.device, non_blocking=True)])
    spare, video_rows = max(0, settings.max_sequence_length - text), len(layout["video_indices"])

    def after_keyframes(latents: Tensor) -> Tensor:
        return torch.cat([keyframes.flatten().expand(len(latents), -1), latents], dim=1)[:, None]

    with torch.device("cpu"):
        return {
            "all_latents": after_keyframes(fields["all_latents"]),
            "all_next_latents": after_keyframes(fields["all_next_latents"]),
            "h3_seq_len": torch.tensor(len(tags)),
            "h3_video_rows": torch.tensor(video_rows),
            "h3_audio_rows": torch.tensor(settings.audio_rows),
            "h3_position_ids": F.pad(layout["position_ids"], (0, 0, 0, spare)),
            "h3_token_tags": F.pad(tags, (0, spare)),
            "h3_video_indices": layout["video_indices"],
            "h3_audio_indices": layout["audio_indices"],
            "h3_text_indices": F.pad(layout["text_indices"], (0, spare)),
            "h3_video_update_mask": torch.arange(video_rows) >= len(keyframes),
            **({"prompt_token_tags": F.pad(fields["prompt_token_tags"], (0, spare))} if len(keyframes) else {}),
        }


def _trainers_serializer() -> Callable[[list[dict[str, Any]]], tuple[Tensor, int]]:
    """The tensor that describes the references is the trainer's own affair, so its own function writes it."""
    try:
        return pkgutil.resolve_name(SERIALIZER)
    except (ImportError, AttributeError) as error:
        raise InputError(f"ref2va needs a verl-omni that trains it ({error})", "task") from None


@functools.cache
def _upstream_counts_last_sigma() -> bool:
    """The trainer takes its table from this function, whose count has changed between releases."""
    from vllm_omni.diffusion.models.minimax_h3.time_request import minimax_h3_time_shift_sigmas

    return len(minimax_h3_time_shift_sigmas(num_steps=3)) == 3

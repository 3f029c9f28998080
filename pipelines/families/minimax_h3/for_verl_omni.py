"""MiniMax-H3 as verl-omni's trainers after a1139ba sample and replay it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.families.minimax_h3.sequence import keyframe_layout

SHIFTS = {"video_flow_shift": 12.0, "audio_flow_shift": 3.0}
"""Its FlowGRPO trainer builds its tables from these, whatever the config says."""


def trainers_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    has_log_probs = given.get("algorithm") not in ("diffusion_nft", "dpo")
    return {"counts_last_sigma": _upstream_counts_last_sigma(), "two_schedules": has_log_probs}


def check_replayable(settings: Any) -> None:
    if settings.task == "ref2va":
        raise InputError("ref2va is not served to verl-omni's trainer; use rollout.name=vllm_omni", "task")
    for key, shift in SHIFTS.items() if settings.takes_noise else ():
        if getattr(settings, key) != shift:
            raise InputError(f"must be {shift}, with which verl-omni's trainer replays", key)


def flow_grpo_fields(fields: Mapping[str, Any], steps: Sequence[int], sigmas: Tensor, settings: Any) -> dict[str, Any]:
    """`sigmas` has the video's and the sound's for each step. The trainer stacks samples, so all is padded."""
    text = len(fields["prompt_embeds"])
    layout = keyframe_layout(text, settings.video_shape, settings.audio_frames, settings.frame_indices)
    keyframes = fields.get("condition_image_latents", sigmas.new_zeros(0))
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
            "all_timesteps": 1 - sigmas[:, 0],
            "h3_audio_timesteps": 1 - sigmas[:, 1],
            "h3_step_indices": torch.tensor(steps),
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


@functools.cache
def _upstream_counts_last_sigma() -> bool:
    """The trainer takes its table from this function, whose count has changed between releases."""
    from vllm_omni.diffusion.models.minimax_h3.time_request import minimax_h3_time_shift_sigmas

    return len(minimax_h3_time_shift_sigmas(num_steps=3)) == 3

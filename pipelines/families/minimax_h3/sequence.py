"""One forward pass over MiniMax-H3's sequence: the text, the keyframes, the sound and the video."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_rollout.base.devices import to_device
from omni_rollout.pipelines.families.minimax_h3.conditions import AUDIO_TAG, KEYFRAME_TIME, TEXT_TAG, VIDEO_TAG
from omni_rollout.pipelines.families.minimax_h3.settings import AUDIO_CHANNELS, PATCH
from omni_rollout.pipelines.family import Batch

Shape = tuple[int, ...]
ANCHORS = {0: "first", -1: "last"}
VIDEO_CLOCK, AUDIO_CLOCK, KEYFRAME_CLOCK, GIVEN_SOUND_CLOCK = range(4)


def run_transformer(
    family: Any, transformer: Any, rows: tuple[Tensor, Tensor], sigmas: Tensor, batch: Batch, settings: Any
) -> tuple[Tensor, Tensor]:
    """The velocities of the video's rows and the sound's, towards noise. `sigmas` has a column for each of the two."""
    video, audio = rows
    if has_pictures := "condition_image_latents" in batch.tensors:
        video = torch.cat([batch["condition_image_latents"], video], dim=1)
    # The model's time runs from 0 at noise to 1.
    times = torch.cat([1 - sigmas, (1 - sigmas[:, :1]).clamp(min=KEYFRAME_TIME)], dim=1)
    if "condition_audio_latents" in batch.tensors:
        audio, times = torch.cat([batch["condition_audio_latents"], audio], dim=1), F.pad(times, (0, 1), value=1)

    def call(chosen: slice, length: int, clocks: Tensor) -> tuple[Tensor, Tensor]:
        layout = {name: to_device(x, video.device) for name, x in family.layout(batch, chosen.start, settings).items()}
        if has_pictures:
            tags = batch["prompt_token_tags"][chosen.start, :length]
            layout["token_tags"] = torch.cat([tags, layout["token_tags"][length:]])
        inputs = video[chosen], audio[chosen], batch["prompt_embeds"][chosen, :length], clocks
        return transformer(*inputs, **layout, return_dict=False)

    if family.in_engine:
        answers = [call(slice(0, None), batch.lengths[0], times)]
    else:
        # diffusers' module has one timestep and one layout for a whole batch, so trainers give it a row at a time.
        answers = [call(slice(row, row + 1), length, times[row]) for row, length in enumerate(batch.lengths)]
    of_video, of_audio = (-torch.cat(side).float() for side in zip(*answers, strict=True))
    return of_video[:, -settings.video_rows :], of_audio[:, -settings.audio_rows :]


@functools.lru_cache(256)
def keyframe_layout(
    text: int, video: tuple[int, int, int], audio: int, keyframes: tuple[int, ...]
) -> dict[str, Tensor]:
    from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep

    with torch.device("cpu"), torch.inference_mode(False):
        sizes = *video, audio, (1, PATCH, PATCH), AUDIO_CHANNELS
        *tensors, given, _ = MiniMaxH3PrepareLayoutStep.build_packed_sequence(
            torch.full((text,), TEXT_TAG), *sizes, AUDIO_TAG, VIDEO_TAG, tuple(ANCHORS[index] for index in keyframes)
        )
        return with_clocks(tensors, given, 0)


def with_clocks(tensors: list[Tensor], given_pictures: int, given_sounds: int) -> dict[str, Tensor]:
    """diffusers' layout by name, with the time that each token takes. The rows that are given come first."""
    names = "position_ids", "token_tags", "video_indices", "audio_indices", "text_indices"
    layout = dict(zip(names, tensors, strict=True))
    clocks = torch.where(layout["token_tags"] == AUDIO_TAG, AUDIO_CLOCK, VIDEO_CLOCK)
    clocks[layout["video_indices"][:given_pictures]] = KEYFRAME_CLOCK
    clocks[layout["audio_indices"][:given_sounds]] = GIVEN_SOUND_CLOCK
    return layout | {"timestep_indices": clocks}


def reference_blocks(shapes: Iterable[Shape]) -> list[dict[str, Any]]:
    """The references as vllm-omni describes them.

    A picture's shape is its latent's frames, height and width. A sound's is (rows, 0, 0), or (rows, 0, 1) if it is
    the track of the video that follows.
    """
    blocks: list[dict[str, Any]] = []
    track = 0
    for length, height, width in shapes:
        if not height and width:
            track = length // AUDIO_CHANNELS
        elif not height:
            blocks.append({"kind": "audio", "ref_audio_t": length // AUDIO_CHANNELS})
        elif length == 1:
            blocks.append({"kind": "image", "latent_h": height, "latent_w": width})
        else:
            blocks.append(
                {"kind": "video", "ref_audio_t": track, "latent_t": length, "latent_h": height, "latent_w": width}
            )
            track = 0
    return blocks

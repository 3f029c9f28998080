"""The time between a video's patches, from which Qwen2.5-VL and Qwen3-Omni take their positions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from vllm.multimodal.inputs import MultiModalKwargsItem, MultiModalKwargsItems

from omni_rollout.base.errors import InputError
from omni_rollout.base.upstream import keeps_fractions_of_a_second
from omni_rollout.tokens.faults import refusing
from omni_rollout.tokens.prompts.media import describe

SECONDS = "second_per_grid_ts"


def timed_as_by_a_trainer(
    engine_input: dict[str, Any], model: Any, videos: Sequence[Any], under_verl: bool
) -> dict[str, Any]:
    """Checked, and with each video's seconds as transformers counts them."""
    items = engine_input.get("mm_kwargs", {}).get("video", ())
    if not items or SECONDS not in items[0]:
        return engine_input
    timed, hashes, span = [], [], 0.0
    for index, item in enumerate(items):
        with refusing("video_data"):
            video = videos[index] if videos else None
            seconds, positions = _step(model.hf_config, item[SECONDS].data.item(), video, under_verl)
        patches = int(item["video_grid_thw"].data[0])
        span += positions * (patches - 1)
        # A position beyond the rotary table would end the engine.
        if not 0 <= seconds <= model.max_model_len or span > model.max_model_len:
            raise InputError(
                f"{seconds} s between patches does not fit in {model.max_model_len} positions", "video_data"
            )
        # In the model's own dtype, a fraction would be rounded.
        element = replace(item[SECONDS], data=torch.full(item[SECONDS].data.shape, seconds, dtype=torch.float32))
        timed.append(MultiModalKwargsItem({**item, SECONDS: element}))
        hashes.append(f"{engine_input['mm_hashes']['video'][index]}-{seconds}")
    return engine_input | {
        "mm_kwargs": MultiModalKwargsItems({**engine_input["mm_kwargs"], "video": timed}),
        "mm_hashes": engine_input["mm_hashes"] | {"video": hashes},
    }


def _step(config: Any, seconds: float, video: Any, under_verl: bool) -> tuple[float, float]:
    """From one patch to the next, in seconds and in positions."""
    if hasattr(config, "thinker_config"):
        positions = seconds * config.thinker_config.position_id_per_seconds
        if positions != round(positions):
            message = f"puts patches {positions:g} positions apart, and the engine's positions are whole numbers"
            raise InputError(f"{message}: use 2, 1 or 0.5", "mm_processor_kwargs.fps")
        return seconds, round(positions)
    if under_verl:
        # Its agent loop does not pass the seconds on, so transformers takes one, whatever the frame rate.
        seconds = 1
    elif isinstance(video, tuple):
        # vLLM 0.30 drops a video's frame rate.
        seconds = config.vision_config.temporal_patch_size / describe(*video).sampled_fps
    seconds = seconds if keeps_fractions_of_a_second() else math.floor(seconds)
    return seconds, seconds * config.vision_config.tokens_per_second

"""The time between a video's patches, from which Qwen2.5-VL and Qwen3-Omni take their positions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vllm.multimodal.inputs import MultiModalKwargsItem, MultiModalKwargsItems

from omni_rollout.base.errors import InputError
from omni_rollout.tokens.faults import refusing
from omni_rollout.tokens.prompts.media import describe

SECONDS = "second_per_grid_ts"


def timed_as_by_a_trainer(engine_input: dict[str, Any], model: Any, videos: Sequence[Any] = ()) -> dict[str, Any]:
    """Checked, and with each video's seconds as transformers counts them."""
    items = engine_input.get("mm_kwargs", {}).get("video", ())
    if not items or SECONDS not in items[0]:
        return engine_input
    timed, hashes, span = [], [], 0
    for index, item in enumerate(items):
        with refusing("video_data"):
            seconds, positions = _step(model.hf_config, item[SECONDS].data.item(), videos[index] if videos else None)
        span += positions * (int(item["video_grid_thw"].data[0]) - 1)
        # A position beyond the rotary table would end the engine.
        if not 0 <= seconds <= model.max_model_len or span > model.max_model_len:
            raise InputError(
                f"{seconds} s between patches does not fit in {model.max_model_len} positions", "video_data"
            )
        element = replace(item[SECONDS], data=item[SECONDS].data.new_full(item[SECONDS].data.shape, seconds))
        timed.append(MultiModalKwargsItem({**item, SECONDS: element}))
        hashes.append(f"{engine_input['mm_hashes']['video'][index]}-{seconds}")
    return engine_input | {
        "mm_kwargs": MultiModalKwargsItems({**engine_input["mm_kwargs"], "video": timed}),
        "mm_hashes": engine_input["mm_hashes"] | {"video": hashes},
    }


def _step(config: Any, seconds: float, video: Any) -> tuple[float, int]:
    """From one patch to the next, in seconds and in positions."""
    if hasattr(config, "thinker_config"):
        positions = seconds * config.thinker_config.position_id_per_seconds
        if positions != round(positions):
            message = f"puts patches {positions:g} positions apart, and the engine's positions are whole numbers"
            raise InputError(f"{message}: use 2, 1 or 0.5", "mm_processor_kwargs.fps")
        return seconds, round(positions)
    # vLLM drops a video's frame rate, and keeps fractions of a second that transformers drops.
    if isinstance(video, tuple):
        seconds = config.vision_config.temporal_patch_size / describe(*video).sampled_fps
    return math.floor(seconds), math.floor(seconds) * config.vision_config.tokens_per_second

"""Boogu-Image's sigmas. A trainer finds a step by its timestep, so each float32 rounding is its scheduler's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from omni_rollout.base.errors import InputError

DEFAULTS: dict[str, Any] = {
    "do_shift": True,
    "dynamic_time_shift": True,
    "time_shift_version": "v2",
    "seq_len": None,
    "base_shift": 0.5,
    "max_shift": 1.15,
    "time_shift_v2_half_scaling_factor": 60.0,
}
BASE_TOKENS, MAX_TOKENS = 256, 4096


def boogu_sigmas(
    scheduler_config: Mapping[str, Any], steps: int, latent_pixels: int, given: Sequence[float] | None = None
) -> np.ndarray:
    config = DEFAULTS | dict(scheduler_config)
    times: np.ndarray = np.linspace(0, 1, steps + 1, dtype=np.float32)[:-1]
    if given:
        times = 1 - np.array(given, dtype=np.float32)
    is_dynamic, version = config["dynamic_time_shift"], config["time_shift_version"]
    if not config["do_shift"] or not (is_dynamic or config["seq_len"]):
        return 1 - times
    if version == "v1":
        slope = (config["max_shift"] - config["base_shift"]) / (MAX_TOKENS - BASE_TOKENS)
        tokens = max(1, latent_pixels // 4) if is_dynamic else config["seq_len"]
        shift = math.exp(slope * tokens + (config["base_shift"] - slope * BASE_TOKENS))
        times = 1 - shift / (shift + (1 / (1 - times) - 1))
    elif version == "v2":
        side = math.sqrt(latent_pixels if is_dynamic else config["seq_len"])
        shift = side / (2 * config["time_shift_v2_half_scaling_factor"])
        times = times / (shift - shift * times + times)
    else:
        raise InputError(f"its scheduler has the unknown time_shift_version {version!r}", "model")
    return 1 - times

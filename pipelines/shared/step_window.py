"""The SDE window of verl-omni's LTX-2 and MiniMax-H3: one draw for all samples of a training step."""

from collections.abc import Sequence
from typing import Any

import torch

from omni_rollout.sampling.settings import SamplingSettings


def window_of_the_step(settings: SamplingSettings, steps: range, size: int) -> Sequence[int]:
    seed = (settings.sde_window_seed + max(settings.global_steps - 1, 0)) % 2**64
    draw: dict[str, Any] = {"generator": torch.Generator("cpu").manual_seed(seed), "device": "cpu"}
    if settings.sde_contiguous:
        return steps[int(torch.randint(len(steps) - size + 1, (1,), **draw)) :][:size]
    return sorted(steps[index] for index in torch.randperm(len(steps), **draw)[:size].tolist())

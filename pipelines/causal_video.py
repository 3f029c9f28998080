"""A causal video VAE's convolutions, without copies for padding and without products with its zeros."""

import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def skip_zero_padding(vae: nn.Module) -> None:
    for layer in vae.modules():
        if isinstance(layer, nn.Conv3d) and hasattr(layer, "_padding"):
            layer.forward = types.MethodType(_convolve, layer)  # type: ignore[method-assign]


def _convolve(layer: Any, frames: Tensor, earlier_frames: Tensor | None = None) -> Tensor:
    width, _, height, _, zeros, _ = layer._padding
    weight, count = layer.weight, frames.shape[2]
    if earlier_frames is not None and zeros:
        frames, zeros = torch.cat([earlier_frames, frames], dim=2), zeros - earlier_frames.shape[2]
    if zeros and count == 1:
        # Before a video's first frames there are only zeros, under the kernel's first slices.
        weight = weight[:, :, zeros:].contiguous(memory_format=torch.channels_last_3d)
    elif zeros:
        frames = F.pad(frames, (0, 0, 0, 0, zeros, 0))
    return F.conv3d(frames, weight, layer.bias, layer.stride, (0, height, width))

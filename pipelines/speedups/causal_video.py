"""Wan's causal VAE, a few frames at a time, without copies for padding and without products with its zeros."""

import types
from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d, unpatchify
from torch import Tensor, nn
from torch.nn import functional as F

from omni_rollout.base.upstream import patch


def decode_in_order(vae: Any, latents: Tensor) -> Iterator[Tensor]:
    """The pixels of each latent frame. diffusers' `decode` would copy the whole video again after every one."""
    if vae.use_tiling:
        yield vae.decode(latents)[0]
        return
    earlier = [None] * vae._cached_conv_counts["decoder"]
    for index, frame in enumerate(vae.post_quant_conv(latents).split(1, dim=2)):
        pixels = vae.decoder(frame, feat_cache=earlier, feat_idx=[0], first_chunk=index == 0)
        yield unpatchify(pixels, vae.config.patch_size or 1)


def skip_zero_padding(vae: nn.Module) -> None:
    for layer in vae.modules():
        if isinstance(layer, WanCausalConv3d):
            patch(layer, "forward", types.MethodType(_convolve, layer))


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

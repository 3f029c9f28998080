"""Latent images as sequences of 2x2 patches, the form that Qwen-Image and FLUX denoise."""

from torch import Tensor
from torch.nn import functional as F


def pack(latents: Tensor) -> Tensor:
    """(batch, channels, 2 * rows, 2 * columns) to (batch, rows * columns, 4 * channels)."""
    return F.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)


def unpack(patches: Tensor, rows: int, columns: int) -> Tensor:
    return F.pixel_shuffle(patches.transpose(1, 2).unflatten(2, (rows, columns)), 2)

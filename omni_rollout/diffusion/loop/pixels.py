"""A decoder's output as the pixels that the caller gets."""

from collections.abc import Iterator

import torch
from torch import Tensor

from omni_rollout.base.media import to_uint8


def finish_pixels(decoded: Tensor | Iterator[Tensor], frames: int, dtype: str) -> tuple[Tensor, Tensor]:
    """The batch, and whether each row was finite. Of a video in chunks, only the finished pixels are held whole."""
    if isinstance(decoded, Tensor):
        # A NaN or an infinity shows in the sum, and would not in a clamped pixel.
        are_finite = decoded.sum(tuple(range(1, decoded.ndim)), dtype=torch.float32).isfinite()
        unit = decoded.float() / 2 + 0.5
        return to_uint8(unit) if dtype == "uint8" else unit.clamp_(0, 1), are_finite
    done = 0
    for chunk, is_chunk_finite in (finish_pixels(chunk, frames, dtype) for chunk in decoded):
        if not done:
            video, are_finite = chunk.new_empty(len(chunk), frames, *chunk.shape[2:]), is_chunk_finite
        video.narrow(1, done, chunk.shape[1]).copy_(chunk)
        done, are_finite = done + chunk.shape[1], are_finite & is_chunk_finite
    if done != frames:
        raise ValueError(f"the decoder made {done} frames of {frames}")
    return video, are_finite

"""Decoding a long video in windows of its latent, so that the decoder's memory does not grow with its length."""

from collections.abc import Callable, Iterator

from torch import Tensor


def decode_in_windows(
    decode: Callable[[Tensor], Tensor],
    latents: Tensor,
    frames: Callable[[int], int],
    size: int,
    context: tuple[int, int],
) -> Iterator[Tensor]:
    """Chunks of BTCHW from latents of BCTHW, of `size` latent frames and more at the two ends.

    `frames(n)` is how many the first n latent frames of a window decode to. Each window has `context` latent frames
    before and after its own, whose pixels are dropped.
    """
    (before, after), total, done = context, latents.shape[2], 0
    while done < total:
        first = max(0, done - before)
        last = min(total, first + before + size + after)
        kept = slice(frames(done - first) if done else 0, None if last == total else frames(last - after - first))
        yield decode(latents[:, :, first:last])[:, :, kept].transpose(1, 2)
        done = total if last == total else last - after

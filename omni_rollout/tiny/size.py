"""How large a made-up model is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    layers: int = 2
    heads: int = 2
    head_width: int = 16
    text_width: int = 32
    vae_width: int = 4
    width: int | None = None
    ffn_width: int | None = None
    """For the families in which these do not follow from the heads."""

    @property
    def rope_axes(self) -> tuple[int, int, int]:
        """A head's channels, split between time, height and width."""
        return self.head_width // 4, 3 * self.head_width // 8, 3 * self.head_width // 8


TINY = Size()
BENCHMARK = Size(layers=4, heads=4, head_width=64, text_width=256, vae_width=16)
GPU_BENCHMARK = Size(layers=8, heads=24, head_width=128, text_width=2048, vae_width=96)
"""Qwen-Image's width. Narrower layers would time the launching of kernels, and not their work."""

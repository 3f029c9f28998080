"""Noise that depends on a key alone, never on what was drawn before it."""

import hashlib

import torch
from torch import Tensor


def key_of(*parts: object) -> int:
    """A 64-bit hash of plain values, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def keyed_noise(key: int, shape: tuple[int, ...]) -> Tensor:
    # Drawn on the host: a GPU's generator gives other numbers on another model of GPU.
    generator = torch.Generator("cpu").manual_seed(key)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

"""Knowing values and files by their content."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

SLICES, SLICE_BYTES = 64, 2**16


def digest_of_values(values: Any) -> str:
    """Of plain values and tensors. A trip through JSON keeps it, though that loses tuples and may write 1.0 as 1."""
    text = json.dumps(values, sort_keys=True, default=_describe_tensor)
    return xxhash.xxh3_128_hexdigest(repr(json.loads(text, parse_float=_plain_number)).encode())


def sampled_digest(files: Iterable[Path]) -> str:
    """Of 4 MiB from all over each file. That tells models apart, and need not notice a change of a few values."""
    digest = xxhash.xxh3_128()
    for file in files:
        with file.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            digest.update(size.to_bytes(8, "little"))
            for start in range(0, size, max(SLICE_BYTES, size // SLICES)):
                digest.update(os.pread(stream.fileno(), SLICE_BYTES, start))
    return digest.hexdigest()


def _describe_tensor(tensor: Any) -> list[Any]:
    import torch

    values = torch.as_tensor(tensor).detach().cpu().contiguous()
    data = values.reshape(-1).view(torch.uint8).numpy()
    return [str(values.dtype), list(values.shape), xxhash.xxh3_128_hexdigest(data.data)]


def _plain_number(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number

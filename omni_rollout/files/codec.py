"""A group's values as JSON, with its tensors and images in files alongside.

A tensor is named by a digest of its contents, which stores equal tensors once and shows damage.
"""

import hashlib
import io
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy
import safetensors
import safetensors.torch
import torch
from PIL import Image

from omni_rollout.base import tagged_json
from omni_rollout.base.errors import InputError

TENSORS = "tensors.safetensors"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def json_bytes(value: Any, indent: int | None = None) -> bytes:
    text = json.dumps(value, indent=indent, sort_keys=True, ensure_ascii=False, allow_nan=False)
    # The replacement for a lone surrogate is also its JSON escape.
    return text.encode(errors="backslashreplace") + b"\n"


class Packer:
    """Encodes values, and collects the files that they refer to."""

    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._inputs = 0

    def encode(self, value: Any, field: str) -> Any:
        return tagged_json.encode(value, field, self._write, sort_keys=True)

    def _write(self, value: Any, field: str) -> Any:
        if isinstance(value, torch.Tensor):
            return {"$tensor": self._add_tensor(value)}
        if isinstance(value, numpy.ndarray):
            return {"$array": self._add_tensor(torch.from_numpy(value.copy()))}
        if isinstance(value, bytes):
            return {"$bytes": self._add_tensor(torch.from_numpy(numpy.frombuffer(value, numpy.uint8).copy()))}
        if isinstance(value, Path):
            return {"$path": str(value)}
        if isinstance(value, Image.Image):
            self._inputs += 1
            image = value if value.mode in _PNG_MODES else value.convert("RGB")
            return {"$image": self.add_image(f"input-{self._inputs - 1:03d}.png", image)}
        raise InputError(f"a {type(value).__name__} cannot be stored in a rollout folder", field)

    def add_image(self, name: str, image: Image.Image, **options: Any) -> str:
        data = io.BytesIO()
        image.save(data, name.rpartition(".")[2], **options)
        return self.add_file(name, data.getvalue())

    def add_file(self, name: str, data: bytes) -> str:
        self._files[name] = data
        return name

    def checksums(self) -> dict[str, str]:
        return {name: hashlib.sha256(data).hexdigest() for name, data in self._files.items()}

    def files(self) -> dict[str, bytes]:
        return self._files | ({TENSORS: safetensors.torch.save(self._tensors)} if self._tensors else {})

    def _add_tensor(self, tensor: torch.Tensor) -> str:
        # A copy, because safetensors refuses views of one storage.
        tensor = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        name = _digest(tensor)
        self._tensors.setdefault(name, tensor)
        return name


class Unpacker:
    """Decodes values, reading only the tensors and images that they refer to. Damage raises `ValueError`."""

    def __init__(self, folder: Path, checksums: Mapping[str, str]) -> None:
        self._folder = folder
        self._checksums = checksums
        self._tensors: dict[str, torch.Tensor] = {}

    def decode(self, value: Any) -> Any:
        # Kept on self, these would make a cycle, and a group's tensors would outlive it.
        readers: dict[str, Callable[[Any], Any]] = {
            "$path": Path,
            "$tensor": self._tensor,
            "$array": lambda name: self._tensor(name).numpy(),
            "$bytes": lambda name: self._tensor(name).numpy().tobytes(),
            "$image": lambda name: self.image(name).copy(),
            "$pixels": self._pixels,
        }
        return tagged_json.decode(value, readers)

    def image(self, name: str) -> Image.Image:
        return Image.open(io.BytesIO(self.file(name)))

    def file(self, name: str) -> bytes:
        if Path(name).name != name:
            raise ValueError(f"{name!r} is not in the group's folder")
        data = (self._folder / name).read_bytes()
        if hashlib.sha256(data).hexdigest() != self._checksums[name]:
            raise ValueError(f"{name} does not match its checksum")
        return data

    def _pixels(self, name: str) -> torch.Tensor:
        return torch.from_numpy(numpy.atleast_3d(numpy.array(self.image(name)))).permute(2, 0, 1).contiguous()

    def _tensor(self, name: str) -> torch.Tensor:
        if name not in self._tensors:
            try:
                with safetensors.safe_open(self._folder / TENSORS, "pt") as file:
                    tensor = file.get_tensor(name).clone()
            except safetensors.SafetensorError as error:
                raise ValueError(f"{TENSORS}: {error}") from None
            if _digest(tensor) != name:
                raise ValueError(f"a tensor in {TENSORS} does not match its checksum")
            self._tensors[name] = tensor
        return self._tensors[name]


def _digest(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}".encode())
    if tensor.numel():
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]

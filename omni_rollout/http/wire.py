"""Bodies on the wire: JSON, or safetensors whose metadata holds the JSON."""

import base64
import functools
import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy
import safetensors
import safetensors.torch
import torch
from PIL import Image

from omni_rollout.api.outputs import DiffusionOutput
from omni_rollout.api.token_output import TokenOutput
from omni_rollout.base import tagged_json
from omni_rollout.base.errors import InputError
from omni_rollout.base.media import png_bytes, read_image
from omni_rollout.base.validation import plain
from omni_rollout.routes.guard import SAFETENSORS, is_safetensors, json_in
from omni_rollout.sampling.partial import PartialState, restore

JSON = "application/json"
OUTPUTS = {"$diffusion_output": DiffusionOutput, "$token_output": TokenOutput}
DIGEST = "Content-Digest"


def pack(value: Any) -> tuple[bytes, str]:
    """The body and its media type."""
    tensors: dict[int, tuple[str, torch.Tensor]] = {}
    text = json.dumps(_encode(value, "request", tensors), allow_nan=False)
    if not tensors:
        return text.encode(), JSON
    named = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.values()}
    # safetensors refuses tensors that share their storage, as tied weights do.
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in named.values())
    named |= {name: tensor.clone() for name, tensor in named.items() if users[tensor.untyped_storage().data_ptr()] > 1}
    return safetensors.torch.save(named, {"json": text}), SAFETENSORS


def digest_of(body: bytes) -> str:
    """As RFC 9530 spells it."""
    return f"sha-256=:{base64.b64encode(hashlib.sha256(body).digest()).decode()}:"


def unpack(body: bytes, media_type: str | None) -> Any:
    try:
        if not is_safetensors(media_type):
            return _decode(json.loads(body or b"{}"), {})
        tensors = safetensors.torch.load(body)
        header = json.loads(json_in(body, media_type))
        return _decode(json.loads(header["__metadata__"]["json"]), tensors)
    except (ValueError, TypeError, KeyError, RecursionError, safetensors.SafetensorError) as error:
        raise InputError(f"is neither JSON nor safetensors that hold JSON: {error!r:.200}", "body") from None


def _encode(value: Any, field: str, tensors: dict[int, tuple[str, torch.Tensor]]) -> Any:
    return tagged_json.encode(value, field, functools.partial(_write, tensors=tensors))


def _write(value: Any, field: str, tensors: dict[int, tuple[str, torch.Tensor]]) -> Any:
    if isinstance(value, torch.Tensor):
        # The samples of a group share their prompt's tensors, which travel once.
        return {"$tensor": tensors.setdefault(id(value), (str(len(tensors)), value))[0]}
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "biuf":
        return {"$array": _write(torch.from_numpy(value.copy()), field, tensors)["$tensor"]}
    if isinstance(value, Image.Image):
        value = png_bytes(read_image(value, "image_data"))
    if isinstance(value, bytes | bytearray):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, PartialState):
        return {"$partial": _encode(value.to_dict(), field, tensors)}
    for tag, kind in OUTPUTS.items():
        if isinstance(value, kind):
            return {tag: _encode(vars(value), field, tensors)}
    if isinstance(converted := plain(value), list | dict):
        return _encode(converted, field, tensors)
    raise InputError(f"a {type(value).__name__} cannot be sent over HTTP", field)


def _decode(value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    readers: dict[str, Any] = {
        "$tensor": tensors.__getitem__,
        "$array": lambda name: tensors[name].numpy(),
        "$bytes": functools.partial(base64.b64decode, validate=True),
        "$partial": restore,
        **{tag: lambda fields, kind=kind: kind(**fields) for tag, kind in OUTPUTS.items()},
    }
    return tagged_json.decode(value, readers)

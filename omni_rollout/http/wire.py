"""Bodies on the wire: JSON, or safetensors whose metadata holds the JSON. docs/http.md describes the format."""

import base64
import io
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy
import safetensors
import safetensors.torch
import torch
from PIL import Image

from omni_rollout.errors import InputError
from omni_rollout.media import read_image
from omni_rollout.sampling.partial import PartialState, restore
from omni_rollout.server.outputs import DiffusionOutput
from omni_rollout.tokens.output import TokenOutput
from omni_rollout.validation import plain

JSON = "application/json"
SAFETENSORS = "application/x-safetensors"
OUTPUTS = {"$diffusion_output": DiffusionOutput, "$token_output": TokenOutput}
HEADER_START = 8


def pack(value: Any) -> tuple[bytes, str]:
    """The body and its media type."""
    tensors: dict[int, tuple[str, torch.Tensor]] = {}
    text = json.dumps(_encode(value, tensors), allow_nan=False)
    if not tensors:
        return text.encode(), JSON
    # Copies, because safetensors refuses views of one storage.
    named = {name: x.detach().cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.values()}
    return safetensors.torch.save(named, {"json": text}), SAFETENSORS


def unpack(body: bytes, media_type: str | None) -> Any:
    try:
        if not (media_type or "").startswith(SAFETENSORS):
            return _decode(json.loads(body or b"{}"), {})
        tensors = safetensors.torch.load(body)
        header = json.loads(body[HEADER_START : HEADER_START + int.from_bytes(body[:HEADER_START], "little")])
        return _decode(json.loads(header["__metadata__"]["json"]), tensors)
    except (ValueError, TypeError, KeyError, RecursionError, safetensors.SafetensorError) as error:
        raise InputError(f"is neither JSON nor safetensors that hold JSON: {error!r:.200}", "body") from None


def _encode(value: Any, tensors: dict[int, tuple[str, torch.Tensor]]) -> Any:
    if isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        items = [_encode(item, tensors) for item in value]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: _encode(item, tensors) for key, item in value.items()}
        return {"$dict": [_encode(list(pair), tensors) for pair in value.items()]}
    if isinstance(value, torch.Tensor):
        # The samples of a group share their prompt's tensors, which travel once.
        return {"$tensor": tensors.setdefault(id(value), (str(len(tensors)), value))[0]}
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "biuf":
        return {"$array": _encode(torch.from_numpy(value.copy()), tensors)["$tensor"]}
    if isinstance(value, Image.Image):
        value, image = io.BytesIO(), value
        read_image(image, "image_data").save(value, "PNG")
        value = value.getvalue()
    if isinstance(value, bytes | bytearray):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, PartialState):
        return {"$partial": _encode(value.to_dict(), tensors)}
    for tag, kind in OUTPUTS.items():
        if isinstance(value, kind):
            return {tag: _encode(vars(value), tensors)}
    if isinstance(converted := plain(value), list | dict):
        return _encode(converted, tensors)
    raise InputError(f"a {type(value).__name__} cannot be sent over HTTP", "request")


def _decode(value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    match next(iter(value.items())) if len(value) == 1 else None:
        case ("$float", str(spelling)):
            return float(spelling)
        case ("$tuple", list(items)):
            return tuple(_decode(items, tensors))
        case ("$dict", list(pairs)):
            return dict(_decode(pairs, tensors))
        case ("$tensor", name):
            return tensors[name]
        case ("$array", name):
            return tensors[name].numpy()
        case ("$bytes", text):
            return base64.b64decode(text, validate=True)
        case ("$partial", stored):
            return restore(_decode(stored, tensors))
        case (tag, fields) if tag in OUTPUTS:
            return OUTPUTS[tag](**_decode(fields, tensors))
    return {key: _decode(item, tensors) for key, item in value.items()}

"""How an actor's tensors cross Ray.

PyTorch pickles each tensor through `torch.save`, under the interpreter's lock, which the worker needs to launch
kernels. Ray takes a NumPy array's bytes as they are.
"""

import pickle
import sys
from typing import Any

import torch
from torch import Tensor


def send_tensors_as_bytes() -> None:
    """Only in an actor's own process. A program that holds a server itself keeps its way of pickling."""
    ray = sys.modules.get("ray")
    if ray is not None and ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        ray.util.register_serializer(Tensor, serializer=packed, deserializer=unpacked)


def packed(tensor: Tensor) -> Any:
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not (tensor.requires_grad or vars(tensor))
    if not is_plain or tensor.is_quantized or tensor.is_complex() or not tensor.numel():
        return pickle.dumps(tensor)
    return tensor.dtype, tuple(tensor.shape), _bytes_of(tensor.contiguous())


def unpacked(sent: Any) -> Tensor:
    if isinstance(sent, bytes):
        return pickle.loads(sent)
    # A copy, since Ray's memory is read-only.
    dtype, shape, data = sent
    _bytes_of(tensor := torch.empty(shape, dtype=dtype, device="cpu"))[:] = data
    return tensor


def _bytes_of(contiguous: Tensor) -> Any:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8).numpy()

"""Encoders whose weights stay on the host, and are copied to the device only while new prompts are encoded."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


class EncoderOffload:
    """The same kernels get the same values as on the device, so embeddings are equal to the bit."""

    def __init__(self, encoders: Iterable[nn.Module], device: torch.device, by_layer: bool) -> None:
        self._encoders, self._device = list(encoders), device
        self._modules = {module for encoder in self._encoders for module in encoder.modules()}
        self._together, self.by_layer = _DeviceCopy(self._modules, device), False
        if by_layer:
            self._go_by_layer()

    def run(self, encode: Callable[[], Result]) -> Result:
        """If the device has no room for them whole, they come a layer at a time from then on."""
        try:
            with self.on_device():
                return encode()
        except torch.OutOfMemoryError:
            if self.by_layer:
                raise
        logger.warning("The device has no room for the whole encoders, so they will come a layer at a time")
        self._go_by_layer()
        return self.run(encode)

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        try:
            self._together.begin()
            yield
        finally:
            self._together.end()

    def _go_by_layer(self) -> None:
        layers = [layer for encoder in self._encoders for layer in layers_of(encoder)]
        in_layers = {module for layer in layers for module in layer.modules()}
        self._together, self.by_layer = _DeviceCopy(self._modules - in_layers, self._device), True
        for layer in layers:
            copy = _DeviceCopy(layer.modules(), self._device)
            layer.register_forward_pre_hook(copy.begin)
            layer.register_forward_hook(copy.end, always_call=True)


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of its outermost lists."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else layers_of(child)


class _DeviceCopy:
    """The weights are frozen, so nothing is copied back."""

    def __init__(self, modules: Iterable[nn.Module], device: torch.device) -> None:
        tables: list[dict[str, Any]] = [table for each in modules for table in (each._parameters, each._buffers)]
        self._on_host = [(table, name, table[name]) for table in tables for name in table if table[name] is not None]
        self._device = device

    def begin(self, *_: Any) -> None:
        copies: dict[Tensor, Tensor] = {}
        for table, name, tensor in self._on_host:
            if tensor not in copies:
                copies[tensor] = tensor.to(self._device, non_blocking=True)
            table[name] = copies[tensor]

    def end(self, *_: Any) -> None:
        for table, name, tensor in self._on_host:
            table[name] = tensor

"""Encoders whose weights stay on the host, and visit the device only while new prompts are encoded."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn


class VisitingEncoders:
    """The same kernels get the same values as on the device, so embeddings are equal to the bit."""

    def __init__(self, encoders: Iterable[nn.Module], device: torch.device, by_layer: bool) -> None:
        encoders = list(encoders)
        layers = [layer for encoder in encoders for layer in layers_of(encoder)] if by_layer else []
        in_layers = {module for layer in layers for module in layer.modules()}
        self._rest = _Visit({module for encoder in encoders for module in encoder.modules()} - in_layers, device)
        for layer in layers:
            visit = _Visit(layer.modules(), device)
            layer.register_forward_pre_hook(visit.begin)
            layer.register_forward_hook(visit.end, always_call=True)

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        try:
            self._rest.begin()
            yield
        finally:
            self._rest.end()


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of its outermost lists."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else layers_of(child)


class _Visit:
    """The weights are frozen, so nothing is copied back."""

    def __init__(self, modules: Iterable[nn.Module], device: torch.device) -> None:
        tables: list[dict[str, Any]] = [table for each in modules for table in (each._parameters, each._buffers)]
        self._homes = [(table, name, table[name]) for table in tables for name in table if table[name] is not None]
        self._device = device

    def begin(self, *_: Any) -> None:
        copies: dict[Tensor, Tensor] = {}
        for table, name, tensor in self._homes:
            if tensor not in copies:
                copies[tensor] = tensor.to(self._device, non_blocking=True)
            table[name] = copies[tensor]

    def end(self, *_: Any) -> None:
        for table, name, tensor in self._homes:
            table[name] = tensor

"""Cheaper arithmetic for the steps that no trainer recomputes: the LoRA merged, and the large products in FP8.

A layer's weight is merged and quantized anew in each pass. So there is no second copy of it, and nothing to sync.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_rollout.base.errors import InputError
from omni_rollout.diffusion.model.weight_loader import TransformerLoader
from omni_rollout.weights.lora import adapters_change, expect_adapter

Arithmetic = Literal["merged", "fp8"]
FP8 = torch.float8_e4m3fn
FP8_ALIGNMENT = 16
IN_A_BLOCK = re.compile(r"[^.]+\.(\w*blocks|layers|noise_refiner)\.\d+\.(?P<layer>.+)")
HAS_FEW_ROWS = re.compile(r"_mod\b|norm|adaln|add_|txt_|context|audio|gate_logits", re.IGNORECASE)
"""Modulation, text and sound: too few rows pass through these to pay for reading their weights again."""


def arithmetics_for(model: Mapping[str, Any]) -> list[str]:
    """Those that would change something under this model config, from the mildest."""
    return ["merged", "fp8"] if model.get("lora_rank") else ["fp8"]


class FastSteps:
    """Made before the blocks are compiled. The arithmetic that is switched on is a constant of their graphs."""

    def __init__(self, loader: TransformerLoader) -> None:
        self.arithmetic: Arithmetic | None = None
        self.active: Arithmetic | None = None
        self._loader = loader
        targets = {
            name: loader.linear_target(name) for name in (x.removesuffix(".weight") for x in loader.layer_weights())
        }
        few = {
            target.layer for name, target in targets.items() if target and not _has_many_rows(name, loader.architecture)
        }
        for layer in {target.layer for target in targets.values() if target} - few:
            expect_adapter(layer)
            layer.shortcut = _Shortcut(self)

    def choose(self, arithmetic: Arithmetic | None) -> None:
        if arithmetic == "fp8":
            _check_fp8(self._loader.device)
        self.arithmetic = arithmetic

    @contextlib.contextmanager
    def switched_on(self) -> Iterator[None]:
        self.active = self.arithmetic
        try:
            yield
        finally:
            self.active = None


class _Shortcut:
    def __init__(self, steps: FastSteps) -> None:
        self.steps = steps

    def is_on(self) -> bool:
        return self.steps.active is not None

    def __call__(self, layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        change, bias_change = adapters_change(layer)
        bias = bias_change if bias is None else bias + bias_change
        if self.steps.active == "fp8" and all(size % FP8_ALIGNMENT == 0 for size in layer.weight.shape):
            return fp8_linear(x, layer.weight.float() + change, bias)
        return F.linear(x, layer.weight + change, bias)


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """With a scale for each token and each output, so that no row depends on the others of its pass."""
    (rows, row_scales), (columns, column_scales) = _quantized(x.reshape(-1, x.shape[-1])), _quantized(weight)
    # bfloat16 is the one output that every GPU's kernel has for scales by row.
    bias = None if bias is None else bias.to(torch.bfloat16)
    product = torch._scaled_mm(rows, columns.T, row_scales, column_scales.T, bias, None, torch.bfloat16, True)
    return product.view(*x.shape[:-1], len(weight)).to(x.dtype)


def _quantized(matrix: Tensor) -> tuple[Tensor, Tensor]:
    most = torch.finfo(FP8).max
    scales = matrix.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / most
    return (matrix / scales).clamp(-most, most).to(FP8).contiguous(), scales


def _has_many_rows(name: str, architecture: str) -> bool:
    if (found := IN_A_BLOCK.fullmatch(name)) is None or HAS_FEW_ROWS.search(found["layer"]):
        return False
    # SD3's second attention is among the image's own tokens. Everyone else's keys are the text's.
    return architecture == "StableDiffusion3Pipeline" or found["layer"] not in ("attn2.to_k", "attn2.to_v")


def _check_fp8(device: torch.device) -> None:
    square = torch.ones(FP8_ALIGNMENT, FP8_ALIGNMENT, dtype=torch.bfloat16, device=device)
    try:
        fp8_linear(square, square)
    except RuntimeError as error:
        name = getattr(torch.get_device_module(device), "get_device_name", lambda _: device.type)(device)
        message = f"{name} has no FP8 product with scales by row in PyTorch {torch.__version__} ({error}); use merged"
        raise InputError(message, "engine_kwargs.omni_rollout.fast_steps") from error

"""Nearest upsampling by 2 and then a 3 x 3 convolution, as one 4 x 4 transposed convolution.

Of the nine values under the kernel only four differ, so it takes four products for each output in place of nine.
"""

import torch
from diffusers.models.upsampling import Upsample2D
from torch import nn

from omni_rollout.base.upstream import patch

TAPS = [[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]]
"""Along one axis: which of the three taps fall on an input, for each of the four outputs that it reaches."""


def fuse_upsampling(vae: nn.Module) -> None:
    for module in list(vae.modules()):
        if isinstance(module, Upsample2D) and module.interpolate and _is_plain(getattr(module, "conv", None)):
            patch(module, "conv", _transposed(module.conv))
            patch(module, "interpolate", False)
        elif isinstance(module, nn.Sequential) and len(module) == 2 and _doubles(module[0]) and _is_plain(module[1]):
            module[0], module[1] = nn.Identity(), _transposed(module[1])


def _doubles(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Upsample) and layer.mode.startswith("nearest") and layer.scale_factor == (2, 2)


def _is_plain(layer: object) -> bool:
    return type(layer) is nn.Conv2d and (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1))


def _transposed(convolution: nn.Module) -> nn.ConvTranspose2d:
    weight: torch.Tensor = convolution.get_parameter("weight").detach()
    taps = weight.new_tensor(TAPS, dtype=torch.float32)
    kernel = (taps @ weight.float() @ taps.T).transpose(0, 1).to(weight.dtype)
    fused = nn.ConvTranspose2d(len(kernel), len(weight), 4, stride=2, padding=1, device="meta")
    fused.weight = nn.Parameter(kernel.contiguous(memory_format=torch.channels_last))
    fused.bias = convolution.get_parameter("bias")
    return fused

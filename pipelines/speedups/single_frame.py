"""Run a causal video VAE on one frame with 2-D convolutions.

A causal kernel sees only zero padding before the first frame, so all but its last time slice multiply zeros.
"""

from typing import Any

import torch
from torch import Tensor, nn

from omni_rollout.base.upstream import patch


class FrameConv(nn.Conv2d):
    """The last time slice of a causal 3-D convolution, on (batch, channels, 1, height, width)."""

    def __init__(self, causal: nn.Conv3d) -> None:
        _, height, width = causal.kernel_size
        padding = (height // 2, width // 2)
        super().__init__(causal.in_channels, causal.out_channels, (height, width), padding=padding, device="meta")
        last_slice = causal.weight.detach()[:, :, -1]
        self.weight = nn.Parameter(last_slice.clone(memory_format=torch.channels_last), causal.weight.requires_grad)
        self.bias = causal.bias

    def forward(self, frame: Tensor, earlier_frames: None = None) -> Tensor:
        return super().forward(frame.squeeze(2)).unsqueeze(2)


def flatten_convolutions(vae: Any) -> None:
    """Make `vae` a single-frame model, in place."""
    # Its caches of earlier frames are sized by counting the convolutions that are replaced here.
    for coder in (vae.encoder, vae.decoder):
        coder.register_forward_pre_hook(lambda _, inputs, caches: (inputs, {}), with_kwargs=True)
    for parent in list(vae.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Conv3d):
                patch(parent, name, FrameConv(child))

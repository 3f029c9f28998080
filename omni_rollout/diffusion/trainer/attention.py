"""The attention kernel of a trainer's pass, which exact mode must share."""

import contextlib
import logging
from collections.abc import Iterator

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, attention_backend
from torch import Tensor

from omni_rollout.base.errors import InputError
from omni_rollout.base.upstream import SharedPatch

logger = logging.getLogger(__name__)

NATIVE, FLASH_ATTENTION_3 = "native", "_flash_3_varlen_hub"


def usable_backend(name: str | None) -> AttentionBackendName:
    """diffusers' backend of that name, with its kernel loaded. verl-omni's trainer falls back in the same one case."""
    try:
        backend = AttentionBackendName(name or NATIVE)
        with attention_backend(backend):
            return backend
    except Exception as error:
        if name != FLASH_ATTENTION_3:
            raise InputError(f"diffusers cannot use {name!r}: {error}", "model_config.attn_backend") from error
        logger.warning("Exact mode uses PyTorch's attention, as the trainer will, since %s failed: %s", name, error)
        return AttentionBackendName(NATIVE)


@contextlib.contextmanager
def _cudnn_attention_off() -> Iterator[None]:
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_on)


WITHOUT_CUDNN = SharedPatch(_cudnn_attention_off)
"""Importing vLLM turns cuDNN's attention off. So the engine and verl-omni lack it, and another trainer may have it."""


def without_cudnn_in_backward(output: Tensor) -> None:
    """Gradient checkpointing repeats the forward pass during the backward one, and must get the same kernel."""

    def hold_until_the_end(_: Tensor) -> None:
        held = contextlib.ExitStack()
        held.enter_context(WITHOUT_CUDNN.held())
        torch.autograd.Variable._execution_engine.queue_callback(held.close)

    if output.requires_grad:
        output.register_hook(hold_until_the_end)

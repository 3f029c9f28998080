"""What Z-Image and FLUX.2 klein have in common: Qwen3 reads the prompt, and a 2-D VAE decodes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

from PIL.Image import Image
from torch import nn

from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.config_checks import require_scheduler
from omni_rollout.pipelines.family import MAIN, Family
from omni_rollout.pipelines.speedups.upsampling import fuse_upsampling
from omni_rollout.sampling.settings import SamplingSettings


class Qwen3Text(Family):
    has_flow_shift = has_empty_negative = True
    thinks: ClassVar[bool]
    """The chat template's `enable_thinking`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.size_multiple = 2 * 2 ** (len(checkpoint.config("vae")["block_out_channels"]) - 1)
        require_scheduler(checkpoint)

    def unread_guidance(self, settings: SamplingSettings) -> tuple[str, ...]:
        return ("true_cfg_scale",)

    @cached_property
    def tokenizer(self) -> Any:
        return self.checkpoint.load("tokenizer")

    def tokenize(self, text: str, images: Sequence[Image] = ()) -> dict[str, Any]:
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": self.thinks}
        chat = self.tokenizer.apply_chat_template([{"role": "user", "content": text}], **options)
        return {MAIN: self.tokenizer(chat, verbose=False).input_ids}

    def load_frozen(self, part: str) -> nn.Module:
        module: Any = super().load_frozen(part)
        if part == "vae":
            fuse_upsampling(module)
            return module
        # Only hidden states are read, so the head that makes logits is dropped.
        return module.base_model

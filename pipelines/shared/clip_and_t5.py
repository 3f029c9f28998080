"""What SD3 and FLUX have in common: CLIP and T5 read the prompt, and a 2-D VAE decodes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

from PIL.Image import Image
from torch import Tensor, nn

from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.config_checks import require_scheduler, require_values
from omni_rollout.pipelines.family import MAIN, Conditioning, Family, Prompt, TextInput, with_mask
from omni_rollout.pipelines.shared.token_rows import id_rows
from omni_rollout.pipelines.speedups.upsampling import fuse_upsampling
from omni_rollout.sampling.settings import SamplingSettings

CLIP_LENGTH = 77


class ClipAndT5(Family):
    t5_suffix: ClassVar[str]
    """T5 is `text_encoder` and `tokenizer` with this ending. The first CLIP has none."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.size_multiple = 2 * 2 ** (len(checkpoint.config("vae")["block_out_channels"]) - 1)
        require_scheduler(checkpoint)
        require_values(checkpoint.config("text_encoder"), "text_encoder", {"max_position_embeddings": CLIP_LENGTH})
        self.t5 = f"text_encoder{self.t5_suffix}"

    @cached_property
    def tokenizers(self) -> dict[str, Any]:
        """By the ending of their names."""
        suffixes = [suffix for suffix in ("", "_2", "_3") if self.checkpoint.has(f"tokenizer{suffix}")]
        return {suffix: self.checkpoint.load(f"tokenizer{suffix}") for suffix in suffixes}

    def tokenize(self, text: str, images: Sequence[Image] = ()) -> dict[str, Any]:
        ids = {"clip": self.clip_ids(text)}
        if self.checkpoint.has(self.t5):
            ids["t5"] = self.tokenizers[self.t5_suffix](text, verbose=False).input_ids
        return {MAIN: ids["clip"], "extra_prompt_ids": ids}

    def clip_ids(self, text: str, suffix: str = "") -> list[int]:
        # These models were trained with CLIP reading only the start of a long prompt.
        return self.tokenizers[suffix](text, truncation=True, max_length=CLIP_LENGTH).input_ids

    @classmethod
    def padded_length(cls, settings: SamplingSettings) -> int:
        return settings.max_sequence_length

    def text_inputs(self, settings: SamplingSettings) -> dict[str, TextInput]:
        t5 = {"t5": TextInput(self.t5, settings.max_sequence_length)} if self.checkpoint.has(self.t5) else {}
        return {"clip": TextInput("text_encoder", CLIP_LENGTH), **t5}

    def load_frozen(self, part: str) -> nn.Module:
        module = super().load_frozen(part)
        if part == "vae":
            fuse_upsampling(module)
        return module

    def clip_outputs(self, prompts: Sequence[Prompt], suffix: str = "") -> Any:
        unpadded = [prompt.ids.get(f"clip{suffix}", prompt.ids["clip"]) for prompt in prompts]
        ids = id_rows(self.device, unpadded, CLIP_LENGTH, self.tokenizers[suffix].pad_token_id)
        return self.parts[f"text_encoder{suffix}"](ids, output_hidden_states=True)

    def t5_states(self, prompts: Sequence[Prompt], settings: SamplingSettings) -> Tensor:
        # No mask: the models were trained attending to the padding.
        ids, pad_id = [prompt.ids["t5"] for prompt in prompts], self.tokenizers[self.t5_suffix].pad_token_id
        return self.parts[self.t5](id_rows(self.device, ids, settings.max_sequence_length, pad_id))[0]

    def decode(self, latents: Tensor, settings: SamplingSettings) -> Tensor:
        vae = self.parts["vae"]
        return vae.decode((latents / vae.config.scaling_factor + vae.config.shift_factor).to(self.dtype))[0]


def with_pooled(embeds: Tensor, pooled: Tensor) -> list[Conditioning]:
    return [with_mask(row.clone(), pooled_prompt_embeds=own.clone()) for row, own in zip(embeds, pooled, strict=True)]

"""Z-Image and Z-Image-Turbo. Its time runs from 0 at noise to 1 at the image, and its velocity points that way."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.config_checks import require_values
from omni_rollout.pipelines.family import MAIN, Batch, Conditioning, Prompt, TextInput, with_mask
from omni_rollout.pipelines.sequence_split import Cut, SequenceSplit
from omni_rollout.pipelines.shared.qwen3_text import Qwen3Text
from omni_rollout.pipelines.shared.schedules import even_schedule, flow_schedule
from omni_rollout.pipelines.shared.token_rows import id_rows
from omni_rollout.sampling.plan import Schedule
from omni_rollout.sampling.settings import SamplingSettings

ALIGNMENT = 32
"""The transformer fills the text up to a multiple of this, with a learned token that it attends to."""
CLOSING_TOKENS = 5


class ZImage(Qwen3Text):
    whole_on_each_rank = r"adaLN"
    engine_transformer = "vllm_omni.diffusion.models.z_image.z_image_transformer.ZImageTransformer2DModel"
    defaults: ClassVar = {"guidance_scale": 5.0}
    thinks = True
    # vllm-omni's attention is handed a mask, and does not use it.

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        patches = {"all_patch_size": (2,), "all_f_patch_size": (1,)}
        require_values(self.config, "transformer", patches | {"siglip_feat_dim": None})
        text, *sides = self.config["axes_lens"]
        self.longest_side = min(sides) * self.size_multiple
        # Positions start at 1, and the image takes the one after the text's last.
        self.longest_text = (text - 2) // ALIGNMENT * ALIGNMENT

    def text_inputs(self, settings: SamplingSettings) -> dict[str, TextInput]:
        longest = min(settings.max_sequence_length, self.longest_text)
        return {MAIN: TextInput("text_encoder", longest, ending=min(CLOSING_TOKENS, longest))}

    def latent_shape(self, settings: SamplingSettings) -> tuple[int, ...]:
        rows, columns = self.grid(settings)
        return self.config["in_channels"], 2 * rows, 2 * columns

    def sequence_length(self, conditioning: Conditioning, settings: SamplingSettings) -> int:
        return self.tokens(settings) + -(-len(conditioning["prompt_embeds"]) // ALIGNMENT) * ALIGNMENT

    def schedule(self, settings: SamplingSettings) -> Schedule:
        if settings.sigmas:
            return even_schedule(self, settings)
        # PyTorch's linspace, as in diffusers: NumPy's differs in the last bit.
        steps = settings.num_inference_steps
        sigmas = torch.linspace(1, 1 / steps, steps, dtype=torch.float32, device="cpu").numpy()
        return flow_schedule(self, steps, sigmas, self.tokens(settings), settings.flow_shift)

    def guidance_scale(self, settings: SamplingSettings) -> float:
        """Z-Image counts from the conditional velocity, so its guidance is off at 0."""
        return 1 + settings.guidance_scale

    def encode(self, prompt: Prompt, settings: SamplingSettings) -> Conditioning:
        return ZImage.encode_batch(self, [prompt], settings)[0]

    def encode_batch(self, prompts: Sequence[Prompt], settings: SamplingSettings) -> list[Conditioning]:
        # The encoder is causal, so padding on the right needs no mask.
        ids = [prompt.ids[MAIN] for prompt in prompts]
        states = self.parts["text_encoder"](
            id_rows(self.device, ids), use_cache=False, output_hidden_states=True
        ).hidden_states
        return [with_mask(row[: len(own)].clone()) for row, own in zip(states[-2], ids, strict=True)]

    def predict(
        self, transformer: Any, latents: Tensor, timesteps: Tensor, batch: Batch, settings: SamplingSettings
    ) -> Tensor:
        texts = [row[:length] for row, length in zip(batch["prompt_embeds"], batch.lengths, strict=True)]
        return -torch.stack(transformer(list(latents.unsqueeze(2)), (1000 - timesteps) / 1000, texts)[0]).squeeze(2)

    def sequence_split(self) -> SequenceSplit:
        def for_each_token(given: Mapping[str, Any], cut: Cut) -> dict[str, Any]:
            return {name: cut(given[name], 1) for name in given.keys() & {"cos", "sin", "freqs_cis"}}

        return SequenceSplit(("layers",), "x", None, ("attention",), for_each_token)

    def decode(self, latents: Tensor, settings: SamplingSettings) -> Tensor:
        vae = self.parts["vae"]
        return vae.decode((latents / vae.config.scaling_factor + vae.config.shift_factor).to(self.dtype))[0]

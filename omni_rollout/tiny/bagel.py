"""A tiny BAGEL checkpoint with random weights, in its own flat layout."""

import json
from pathlib import Path

from safetensors.torch import save_file

from omni_rollout.pipelines.families.bagel.checkpoint import BESIDE_IT, FILES, LANGUAGE_KEYS, LANGUAGE_MODEL
from omni_rollout.pipelines.families.bagel.model import BagelTransformer
from omni_rollout.tiny.size import Size
from omni_rollout.tiny.tokenizer import byte_tokenizer


class BagelParts:
    def __init__(self, size: Size) -> None:
        from vllm_omni.diffusion.models.bagel.autoencoder import AutoEncoder, AutoEncoderParams

        self.tokenizer, heads = byte_tokenizer([]), 2 * size.heads
        width = heads * size.head_width
        marks = self.tokenizer.convert_tokens_to_ids(["<|vision_start|>", "<|vision_end|>"])
        sizes = width, 2 * width, size.layers, heads, size.heads, len(self.tokenizer)
        self.transformer = BagelTransformer(*sizes, 1e-6, 1e6, 64, 32, marks)
        for name, weight in self.transformer.named_parameters():
            noise = weight.data.clone().normal_()
            if "norm" in name or "pos_embed" in name:
                weight.data += 0.2 * noise
        # Its group norms need 32 channels.
        self.vae = AutoEncoder(AutoEncoderParams(256, 3, 8, 32, 3, [1, 2, 4, 4], 2, 16, 0.3611, 0.1159))

    def save_pretrained(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        own, state = self.transformer.config, self.transformer.state_dict()
        named = {name if name.startswith(BESIDE_IT) else LANGUAGE_MODEL + name: x for name, x in state.items()}
        save_file(named, folder / FILES["transformer"])
        save_file(self.vae.state_dict(), folder / FILES["vae"])
        config = {
            "architectures": ["BagelForConditionalGeneration"],
            "model_type": "bagel",
            "latent_patch_size": 2,
            "llm_config": {key: own[key] for key in LANGUAGE_KEYS},
            "max_latent_size": own.max_latent_size,
            **dict(zip(("start_of_image_id", "end_of_image_id"), own.image_marks, strict=True)),
            "vae_config": {"z_channels": 16, "downsample": 8},
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2))

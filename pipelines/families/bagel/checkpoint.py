"""BAGEL's flat folder, presented in parts as a diffusers checkpoint is."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.config_checks import require_values
from omni_rollout.pipelines.storage.model_index import BAGEL_ARCHITECTURE, BAGEL_WEIGHTS

FILES = {"transformer": BAGEL_WEIGHTS, "vae": "ae.safetensors"}
LANGUAGE_MODEL = "language_model.model."
BESIDE_IT = ("time_embedder.", "vae2llm.", "llm2vae.", "latent_pos_embed.")
LANGUAGE_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("vocab_size", "rms_norm_eps", "rope_theta"),
)
VISION_START, VISION_END = 151652, 151653
VAE = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
    "latent_channels": 16,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "sample_size": 1024,
}
"""FLUX's, whose config BAGEL does not ship."""


class BagelCheckpoint(Checkpoint):
    def read_index(self) -> dict[str, Any]:
        return {
            "_class_name": BAGEL_ARCHITECTURE,
            "transformer": ["diffusers", ""],
            "vae": ["diffusers", "AutoencoderKL"],
        }

    def config(self, part: str) -> dict[str, Any]:
        if part == "vae":
            width = self._shape(part, "decoder.conv_out.weight")[1]
            return VAE | {"block_out_channels": tuple(width * factor for factor in (1, 2, 4, 4))}
        own, language = self._read("config.json"), self._language_config()
        require_values(own, "config.json", {"latent_patch_size": 2})
        # The published config's max_latent_size is not that of the published weights.
        side = math.isqrt(self._shape("transformer", "latent_pos_embed.pos_embed")[0])
        marks = own.get("start_of_image_id", VISION_START), own.get("end_of_image_id", VISION_END)
        latents = {"in_channels": self._shape("transformer", "vae2llm.weight")[1], "max_latent_size": side}
        return {key: language[key] for key in LANGUAGE_KEYS} | latents | {"image_marks": marks}

    def class_of(self, part: str) -> Any:
        from omni_rollout.pipelines.families.bagel.model import BagelTransformer

        return BagelTransformer if part == "transformer" else super().class_of(part)

    def folder_of(self, part: str) -> Path:
        return self.folder

    def files(self, part: str) -> list[Path]:
        return [self.folder / FILES[part]]

    def load(self, part: str, **options: Any) -> Any:
        if part == "tokenizer":
            from transformers import Qwen2Tokenizer

            return Qwen2Tokenizer.from_pretrained(self.folder)
        module, dtype = self.empty(part, options.get("dtype")), options.get("dtype") or torch.float32
        if not self._is_weightless:
            module.load_state_dict({name: x.to(dtype, copy=True) for name, x in self.tensors(part)}, assign=True)
        return module.eval()

    def tensors(self, part: str) -> Iterator[tuple[str, Tensor]]:
        stored = super().tensors(part)
        if part == "vae":
            from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

            return iter(convert_ldm_vae_checkpoint(dict(stored), self.config(part)).items())
        # The rest reads input images, or writes text.
        return ((x.removeprefix(LANGUAGE_MODEL), y) for x, y in stored if x.startswith((LANGUAGE_MODEL, *BESIDE_IT)))

    def _language_config(self) -> dict[str, Any]:
        """Its makers' code reads llm_config.json, and vllm-omni the copy in config.json."""
        config = self._read("config.json").get("llm_config") or {}
        if (self.folder / "llm_config.json").is_file():
            config |= self._read("llm_config.json")
        if lacking := [key for key in LANGUAGE_KEYS if key not in config]:
            raise InputError(f"neither its llm_config.json nor its config.json has {lacking[0]}", "model")
        require_values(config, "llm_config", {"rope_scaling": None, "hidden_act": "silu", "use_sliding_window": False})
        return config

    def _shape(self, part: str, name: str) -> list[int]:
        try:
            with safetensors.safe_open(self.folder / FILES[part], "pt") as file:
                return file.get_slice(name).get_shape()
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"cannot read {FILES[part]} in {self.folder}: {error}", "model") from None

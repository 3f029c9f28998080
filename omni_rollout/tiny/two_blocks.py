"""A random model of two blocks that are as wide as a real one's, so that a GPU picks the same kernels for them."""

import json
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.storage.hub import cached
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tiny.published import PUBLISHED
from omni_rollout.tiny.size import BENCHMARK, TINY, Size

FAMILIES = {
    "Flux2KleinPipeline": "flux2-klein",
    "FluxPipeline": "flux",
    "LTX2Pipeline": "ltx2",
    "MiniMaxH3ModularPipeline": "minimax-h3",
    "MiniMaxH3Pipeline": "minimax-h3",
    "QwenImageEditPipeline": "qwen-image-edit",
    "QwenImageEditPlusPipeline": "qwen-image-edit-plus",
    "QwenImagePipeline": "qwen-image",
    "StableDiffusion3Pipeline": "sd3",
    "WanImageToVideoPipeline": "wan-i2v",
    "WanPipeline": "wan",
    "ZImagePipeline": "z-image",
}
SWITCHES = ("zero_cond_t",)
"""Keys that change what a block computes, and none of its weights."""


def build_two_blocks(model: str, out: Path, at_real_width: bool) -> Path:
    """Like `model`, of which only configs are read. The encoders and the VAE are small."""
    family, config = _described(model)
    build_tiny_model(family, out, real_width(config) if at_real_width else TINY)
    for file in out.glob("transformer*/config.json"):
        switches = {key: config[key] for key in SWITCHES if key in config}
        file.write_text(json.dumps(json.loads(file.read_bytes()) | switches))
    return out


def real_width(config: dict[str, Any]) -> Size:
    heads = config.get("num_attention_heads") or config["n_heads"]
    head_width = config.get("attention_head_dim") or config["dim"] // heads
    widths: dict[str, Any] = {"width": config.get("hidden_size"), "ffn_width": config.get("ffn_dim")}
    return replace(BENCHMARK, layers=2, heads=heads, head_width=head_width, **widths)


def _described(model: str) -> tuple[str, dict[str, Any]]:
    """The tiny family, and the transformer's config. Nothing is downloaded."""
    folder, parts = Path(model).expanduser(), PurePath(model).parts
    if (found := folder if folder.is_dir() else cached(model) if len(parts) == 2 and parts[0] != "/" else None) is None:
        for name, (family, config, _) in PUBLISHED.items():
            if PurePath(name).name.lower() in map(str.lower, parts):
                return family, config
        known = ", ".join(PUBLISHED)
        raise InputError(f"{model} is not on this machine, nor one of {known}; give one of those as --model", "model")
    checkpoint = Checkpoint(found)
    if checkpoint.architecture not in FAMILIES:
        raise InputError(f"there is no small version of a {checkpoint.architecture} to test", "model")
    family = FAMILIES[checkpoint.architecture]
    if checkpoint.index.get("expand_timesteps"):
        family = "wan-ti2v"
    elif family == "wan" and not checkpoint.has("transformer_2"):
        family = "wan-2.1"
    return family, checkpoint.config("transformer")

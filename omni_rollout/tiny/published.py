"""The published models' transformers, with the keys and sizes of their public config.json files."""

import json
from pathlib import Path
from typing import Any

from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tiny.published_frozen import FROZEN, enlarged

QWEN = {
    "num_layers": 60,
    "num_attention_heads": 24,
    "attention_head_dim": 128,
    "joint_attention_dim": 3584,
    "in_channels": 64,
    "out_channels": 16,
    "patch_size": 2,
    "axes_dims_rope": [16, 56, 56],
    "guidance_embeds": False,
}
SD3 = {
    "num_layers": 24,
    "num_attention_heads": 24,
    "attention_head_dim": 64,
    "joint_attention_dim": 4096,
    "caption_projection_dim": 1536,
    "pooled_projection_dim": 2048,
    "pos_embed_max_size": 192,
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": 2,
    "sample_size": 128,
}
SD35_MEDIUM = SD3 | {"pos_embed_max_size": 384, "qk_norm": "rms_norm", "dual_attention_layers": list(range(13))}
SD35_LARGE = SD3 | {"num_layers": 38, "num_attention_heads": 38, "caption_projection_dim": 2432, "qk_norm": "rms_norm"}
FLUX = {
    "num_layers": 19,
    "num_single_layers": 38,
    "num_attention_heads": 24,
    "attention_head_dim": 128,
    "joint_attention_dim": 4096,
    "pooled_projection_dim": 768,
    "in_channels": 64,
    "patch_size": 1,
    "guidance_embeds": True,
}
WAN_14B = {
    "num_layers": 40,
    "num_attention_heads": 40,
    "attention_head_dim": 128,
    "ffn_dim": 13824,
    "text_dim": 4096,
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": [1, 2, 2],
    "freq_dim": 256,
    "eps": 1e-6,
    "cross_attn_norm": True,
    "qk_norm": "rms_norm_across_heads",
    "rope_max_seq_len": 1024,
    "image_dim": None,
    "added_kv_proj_dim": None,
    "pos_embed_seq_len": None,
}
WAN_5B = WAN_14B | {
    "num_layers": 30,
    "num_attention_heads": 24,
    "ffn_dim": 14336,
    "in_channels": 48,
    "out_channels": 48,
}
Z_IMAGE = {
    "dim": 3840,
    "n_layers": 30,
    "n_refiner_layers": 2,
    "n_heads": 30,
    "n_kv_heads": 30,
    "cap_feat_dim": 2560,
    "in_channels": 16,
    "axes_dims": [32, 48, 48],
    "axes_lens": [1536, 512, 512],
}
KLEIN_4B = {
    "num_layers": 5,
    "num_single_layers": 20,
    "num_attention_heads": 24,
    "attention_head_dim": 128,
    "joint_attention_dim": 7680,
    "in_channels": 128,
    "guidance_embeds": False,
}
LTX_2 = {
    "num_layers": 48,
    "num_attention_heads": 32,
    "attention_head_dim": 128,
    "in_channels": 128,
    "rope_type": "split",
    "vae_scale_factors": [8, 32, 32],
    "audio_sampling_rate": 16000,
    "audio_hop_length": 160,
    "audio_scale_factor": 4,
}
LTX_2_3 = LTX_2 | {
    "gated_attn": True,
    "cross_attn_mod": True,
    "audio_gated_attn": True,
    "audio_cross_attn_mod": True,
    "use_prompt_embeddings": False,
    "perturbed_attn": True,
}
MINIMAX_H3 = {
    "num_layers": 50,
    "num_attention_heads": 56,
    "attention_head_dim": 128,
    "hidden_size": 5376,
    "ffn_dim": 14336,
    "in_channels": 24,
    "audio_in_channels": 32,
    "text_dim": 5120,
    "rope_freq_dim": 16,
    "rope_theta": 10000.0,
}

# The tiny family that has the same parts, the transformer's config, and its billions of parameters.
PUBLISHED: dict[str, tuple[str, dict[str, Any], float]] = {
    "Qwen/Qwen-Image": ("qwen-image", QWEN, 20.4),
    "Qwen/Qwen-Image-Edit": ("qwen-image-edit", QWEN, 20.4),
    "Qwen/Qwen-Image-Edit-2511": ("qwen-image-edit-plus", QWEN | {"zero_cond_t": True}, 20.4),
    "stabilityai/stable-diffusion-3-medium-diffusers": ("sd3", SD3, 2.0),
    "stabilityai/stable-diffusion-3.5-medium": ("sd3", SD35_MEDIUM, 2.2),
    "stabilityai/stable-diffusion-3.5-large": ("sd3", SD35_LARGE, 8.1),
    "black-forest-labs/FLUX.1-dev": ("flux", FLUX, 11.9),
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": ("wan", WAN_14B, 14.3),
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": ("wan-ti2v", WAN_5B, 5.0),
    "Wan-AI/Wan2.2-I2V-A14B-Diffusers": ("wan-i2v", WAN_14B | {"in_channels": 36}, 14.3),
    "Tongyi-MAI/Z-Image": ("z-image", Z_IMAGE, 6.2),
    "black-forest-labs/FLUX.2-klein-base-4B": ("flux2-klein", KLEIN_4B, 3.9),
    "Lightricks/LTX-2": ("ltx2", LTX_2, 18.9),
    "dg845/LTX-2.3-Diffusers": ("ltx2", LTX_2_3, 19.0),
    "MiniMaxAI/MiniMax-H3": ("minimax-h3", MINIMAX_H3, 33.1),
}


def without_weights(name: str, folder: Path, frozen_parts_too: bool = False) -> Path:
    """A checkpoint whose transformers have the published config and no weights. By default the rest is tiny."""
    family, config, _ = PUBLISHED[name]
    for part in build_tiny_model(family, folder).glob("transformer*"):
        kind = json.loads((part / "config.json").read_text())["_class_name"]
        for file in part.iterdir():
            file.unlink()
        (part / "config.json").write_text(json.dumps({"_class_name": kind, **config}))
    if frozen_parts_too:
        for name, sizes in FROZEN[family].items():
            tiny = Checkpoint(folder)
            (folder / name / "config.json").write_text(
                json.dumps(enlarged(tiny.config(name), sizes, tiny.class_of(name)))
            )
    return folder

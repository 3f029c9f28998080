"""The sizes of the published models' encoders and VAEs, by the tiny family that has the same parts."""

import inspect
from typing import Any

DEFAULTS = "the class's own defaults"


def _decoder(width: int, ffn: int, layers: int, heads: tuple[int, int, int], vocabulary: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": ffn, "num_hidden_layers": layers, "vocab_size": vocabulary}
    names = "num_attention_heads", "num_key_value_heads", "head_dim"
    return sizes | dict(zip(names, heads, strict=True)) | {"max_window_layers": layers}


def _clip(width: int, layers: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width, "vocab_size": 49408}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": width // 64}


T5: dict[str, Any] = {
    "d_model": 4096,
    "d_ff": 10240,
    "d_kv": 64,
    "num_layers": 24,
    "num_heads": 64,
    "vocab_size": 32128,
}
T5 |= {"feed_forward_proj": "gated-gelu", "is_gated_act": True}
UMT5 = T5 | {"vocab_size": 256384}
QWEN3_4B = _decoder(2560, 9728, 36, (32, 8, 128), 151936)
QWEN25_VL_7B = {
    "text_config": _decoder(3584, 18944, 28, (28, 4, 128), 152064),
    "vision_config": {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
}
QWEN3_VL_32B = {
    "text_config": _decoder(5120, 25600, 64, (64, 8, 128), 151936),
    "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 5120},
}
LTX_CONNECTORS = {
    "caption_channels": 3840,
    "text_proj_in_factor": 49,
    "video_hidden_dim": 4096,
    "audio_hidden_dim": 2048,
    "video_connector_num_attention_heads": 32,
    "video_connector_attention_head_dim": 128,
    "audio_connector_num_attention_heads": 32,
    "audio_connector_attention_head_dim": 64,
    "video_connector_num_layers": 8,
    "audio_connector_num_layers": 8,
}
IMAGE_VAE = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "norm_num_groups": 32}
CAUSAL_VAE = {"base_dim": 96, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2}

FROZEN: dict[str, dict[str, Any]] = {
    **{
        family: {"text_encoder": QWEN25_VL_7B, "vae": CAUSAL_VAE}
        for family in ("qwen-image", "qwen-image-edit", "qwen-image-edit-plus")
    },
    **{family: {"text_encoder": UMT5, "vae": CAUSAL_VAE} for family in ("wan", "wan-i2v")},
    **{family: {"text_encoder": QWEN3_4B, "vae": IMAGE_VAE} for family in ("z-image", "flux2-klein")},
    "sd3": {"text_encoder": _clip(768, 12), "text_encoder_2": _clip(1280, 32), "text_encoder_3": T5, "vae": IMAGE_VAE},
    "flux": {"text_encoder": _clip(768, 12), "text_encoder_2": T5, "vae": IMAGE_VAE},
    "wan-ti2v": {"text_encoder": UMT5, "vae": CAUSAL_VAE | {"base_dim": 160, "decoder_base_dim": 256}},
    "ltx2": {
        "text_encoder": {"text_config": _decoder(3840, 15360, 48, (16, 8, 256), 262208)},
        "connectors": LTX_CONNECTORS,
        **dict.fromkeys(("vae", "audio_vae", "vocoder"), DEFAULTS),
    },
    "minimax-h3": {"text_encoder": QWEN3_VL_32B, **dict.fromkeys(("vae", "audio_vae"), DEFAULTS)},
}


def enlarged(config: dict[str, Any], sizes: Any, kind: Any) -> dict[str, Any]:
    """A tiny part's config at the published size."""
    if sizes == DEFAULTS:
        parameters = inspect.signature(kind.__init__).parameters
        defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        # The latents' statistics have no default, and take no memory.
        return config | {name: value for name, value in defaults.items() if not name.startswith("latents_")}
    nested = {key: enlarged(config[key], value, kind) for key, value in sizes.items() if isinstance(value, dict)}
    # It has an entry for each of the tiny part's layers.
    return {key: value for key, value in config.items() if key != "layer_types"} | sizes | nested

"""Tiny Wan pipelines with random weights."""

from typing import Any

import diffusers
import transformers

from omni_rollout.tiny.clip_and_t5 import t5_parts
from omni_rollout.tiny.size import Size


def _transformer(size: Size, channels: int = 16, condition_channels: int = 0, **more: Any) -> Any:
    # A width at which vllm-omni and diffusers split the rotary embedding alike.
    head_width = 32 if size.head_width < 64 else 128
    return diffusers.WanTransformer3DModel(
        in_channels=channels + condition_channels,
        out_channels=channels,
        num_layers=size.layers,
        num_attention_heads=max(2, size.heads * size.head_width // head_width),
        attention_head_dim=head_width,
        text_dim=size.text_width,
        ffn_dim=size.ffn_width or 4 * size.heads * size.head_width,
        **more,
    )


def _pipeline(size: Size, vae: Any = None, kind: Any = diffusers.WanPipeline, **parts: Any) -> Any:
    tokenizer, encoder = t5_parts(size, transformers.UMT5Config, transformers.UMT5EncoderModel)
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0
    )
    vae = vae or diffusers.AutoencoderKLWan(base_dim=size.vae_width, num_res_blocks=1)
    return kind(tokenizer=tokenizer, text_encoder=encoder, scheduler=scheduler, vae=vae, **parts)


def wan_2_1(size: Size) -> Any:
    return _pipeline(size, transformer=_transformer(size))


def wan_2_2(size: Size) -> Any:
    """One transformer for the noisiest steps, and one for the rest."""
    return _pipeline(size, transformer=_transformer(size), transformer_2=_transformer(size), boundary_ratio=0.875)


def wan_i2v(size: Size) -> Any:
    """The image's latent and a mask of four channels come beside the video's."""
    experts = {part: _transformer(size, condition_channels=20) for part in ("transformer", "transformer_2")}
    return _pipeline(size, kind=diffusers.WanImageToVideoPipeline, **experts, boundary_ratio=0.9)


def wan_2_1_i2v(size: Size) -> Any:
    """CLIP reads the image too."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    clip = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(image_size=28, patch_size=14, **sizes))
    processor = transformers.CLIPImageProcessor(size={"height": 28, "width": 28}, do_center_crop=False)
    width = (plain := _transformer(size).config).num_attention_heads * plain.attention_head_dim
    transformer = _transformer(size, condition_channels=20, image_dim=16, added_kv_proj_dim=width)
    kind = diffusers.WanImageToVideoPipeline
    return _pipeline(size, kind=kind, transformer=transformer, image_encoder=clip, image_processor=processor)


def wan_ti2v(size: Size) -> Any:
    """The 5B model of Wan 2.2, whose VAE compresses twice as far."""
    channels = 48
    vae = diffusers.AutoencoderKLWan(
        base_dim=size.vae_width,
        num_res_blocks=1,
        z_dim=channels,
        latents_mean=[0.1] * channels,
        latents_std=[0.7] * channels,
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
        scale_factor_spatial=16,
    )
    return _pipeline(size, vae, transformer=_transformer(size, channels), expand_timesteps=True)

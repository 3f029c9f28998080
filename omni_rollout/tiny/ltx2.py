"""A tiny LTX-2.3 pipeline with random weights."""

from typing import Any

import diffusers
import transformers
from diffusers.pipelines.ltx2 import LTX2TextConnectors
from diffusers.pipelines.ltx2.vocoder import LTX2VocoderWithBWE

from omni_rollout.tiny.qwen3_text import decoder_config
from omni_rollout.tiny.size import Size
from omni_rollout.tiny.tokenizer import byte_tokenizer

CHANNELS, MEL_BINS, TEXT_LAYERS = 32, 16, 2


def ltx2(size: Size) -> Any:
    # As Gemma's does, it gives an empty negative prompt a token.
    tokenizer = byte_tokenizer([], bos_token="<|im_start|>", add_bos_token=True)
    width = size.heads * size.head_width
    gemma = transformers.Gemma3Config(
        text_config=decoder_config(tokenizer, size.text_width, TEXT_LAYERS),
        vision_config={"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
    )
    for_each = {"num_attention_heads": size.heads, "attention_head_dim": size.head_width}
    connector = for_each | {"num_layers": 1, "num_learnable_registers": 16}
    connectors = LTX2TextConnectors(
        **{f"{side}_connector_{key}": value for side in ("video", "audio") for key, value in connector.items()},
        video_hidden_dim=width,
        audio_hidden_dim=width,
        per_modality_projections=True,
        caption_channels=size.text_width,
        text_proj_in_factor=TEXT_LAYERS + 1,
        rope_type="split",
    )
    stream = for_each | {"in_channels": CHANNELS, "out_channels": CHANNELS, "cross_attention_dim": width}
    stream |= {"gated_attn": True, "cross_attn_mod": True}
    transformer = diffusers.LTX2VideoTransformer3DModel(
        **{prefix + key: value for prefix in ("", "audio_") for key, value in stream.items()},
        num_layers=size.layers,
        rope_type="split",
        use_prompt_embeddings=False,
        perturbed_attn=True,
    )
    vae = diffusers.AutoencoderKLLTX2Video(
        latent_channels=CHANNELS,
        block_out_channels=(8, 16, 32, 64),
        layers_per_block=(1,) * 5,
        decoder_block_out_channels=tuple(size.vae_width * factor for factor in (4, 8, 16)),
        decoder_layers_per_block=(1,) * 4,
        spatial_compression_ratio=32,
        temporal_compression_ratio=8,
        decoder_causal=False,
        decoder_spatial_padding_mode="zeros",
    )
    audio_vae = diffusers.AutoencoderKLLTX2Audio(CHANNELS, ch_mult=(1, 1, 1), num_res_blocks=1, mel_bins=MEL_BINS)
    for each in (vae, audio_vae):
        each.latents_mean.normal_(std=0.1)
        each.latents_std.uniform_(0.5, 2)
    return diffusers.LTX2Pipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, base_image_seq_len=1024, base_shift=0.95, max_shift=2.05, shift_terminal=0.1
        ),
        vae,
        audio_vae,
        transformers.Gemma3ForConditionalGeneration(gemma),
        tokenizer,
        connectors,
        transformer,
        _vocoder(),
    )


def _vocoder() -> Any:
    each = {"in_channels": 2 * MEL_BINS, "resnet_kernel_sizes": [3], "resnet_dilations": [[1]], "hidden_channels": 8}
    vocoder = LTX2VocoderWithBWE(
        **{prefix + key: value for prefix in ("", "bwe_") for key, value in each.items()},
        upsample_factors=[10, 16],
        upsample_kernel_sizes=[10, 16],
        num_mel_channels=MEL_BINS,
        bwe_upsample_factors=[15, 16],
        bwe_upsample_kernel_sizes=[15, 16],
    )
    # diffusers leaves these to a checkpoint.
    vocoder.mel_stft.mel_basis.uniform_(0, 0.1)
    vocoder.mel_stft.stft_fn.forward_basis.normal_(std=0.05)
    return vocoder

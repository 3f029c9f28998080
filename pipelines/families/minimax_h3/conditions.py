"""What MiniMax-H3 is told: Qwen3-VL's reading of the keyframes and the text, and the keyframes' latents."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from omni_rollout.pipelines.shared.packing import pack

READ_LAYER = 50
VIDEO_TAG, TEXT_TAG, AUDIO_TAG = range(3)
PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
KEYFRAME_TIME = 0.999
"""A keyframe is shown to the model all but clean. Its trace of noise is the same in every request."""


def on_canvas(images: Sequence[Image], width: int, height: int) -> list[Image]:
    """The first is stretched to the canvas. A second covers it, and is cropped."""
    fitted = [image.resize((width, height), Resampling.LANCZOS) for image in images[:1]]
    for image in images[1:]:
        scale = max(width / image.width, height / image.height)
        covering = image.resize((round(image.width * scale), round(image.height * scale)), Resampling.LANCZOS)
        left, top = (covering.width - width) // 2, (covering.height - height) // 2
        fitted.append(covering.crop((left, top, left + width, top + height)))
    return fitted


def read_prompt(encoder: Any, processor: Any, ids: Sequence[int], keyframes: Sequence[Image]) -> tuple[Tensor, Tensor]:
    """The hidden states, with the keyframes' before the text's, and whether each is of an image or of text."""
    vision = processor.image_processor(images=keyframes, return_tensors="pt").to(encoder.device)
    heading: list[int] = []
    tags: list[int] = []
    for number, patches in enumerate(vision["image_grid_thw"].prod(1).tolist(), 1):
        pads = "<|image_pad|>" * (patches // processor.image_processor.merge_size**2)
        for text, tag in ((f"<Picture {number}>: ", TEXT_TAG), (f"<|vision_start|>{pads}<|vision_end|>", VIDEO_TAG)):
            own = processor.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
            heading, tags = heading + own, tags + [tag] * len(own)
    tokens = torch.tensor([[*heading, *ids]], device=encoder.device)
    vision["mm_token_type_ids"] = (tokens == processor.image_token_id).long()
    states = encoder(tokens, use_cache=False, output_hidden_states=True, **vision).hidden_states
    return states[READ_LAYER][0], tokens.new_tensor(tags + [TEXT_TAG] * len(ids))


def picture_rows(vae: Any, pictures: Sequence[np.ndarray]) -> tuple[Tensor, list[tuple[int, ...]]]:
    """The rows of images and videos, which are THWC, and the frames, height and width of each one's latent."""
    from diffusers.modular_pipelines.minimax_h3.encoders import encode_vae_condition

    generator, rows, shapes = torch.Generator("cpu").manual_seed(0), [], []
    for picture in pictures:
        pixels = torch.tensor(picture, device=vae.device).permute(3, 0, 1, 2)[None]
        with torch.device("cpu"):
            latent = encode_vae_condition(vae, pixels, PIXEL_MEAN, PIXEL_STD)
            noise = torch.randn(latent.shape, generator=generator, dtype=torch.float32)
        rows.append(pack(noise.lerp(latent, KEYFRAME_TIME)[0].transpose(0, 1)).flatten(0, 1))
        shapes.append(tuple(latent.shape[2:]))
    return torch.cat(rows).to(vae.device), shapes

"""Refusing media that cannot fit the context from their sizes alone, since a small file can unpack to gigabytes."""

from typing import Any

from omni_rollout.base.errors import InputError
from omni_rollout.tokens.faults import refusing
from omni_rollout.tokens.prompts.media import UnreadMedia

QWEN_TOKENS_IN_A_SECOND, FEWEST_TOKENS_IN_A_SECOND = 12.5, 6
"""Of sound: in Qwen3-Omni, and in any model."""
QWEN_OMNI_FRAME_PIXELS = 768 * 32 * 32
SIZE_OPTIONS = {"size", "do_resize", "min_pixels", "max_pixels", "images_kwargs", "videos_kwargs", "do_sample_frames"}


def check_room(renderer: Any, media: UnreadMedia) -> None:
    """Each count is the fewest tokens that its items can become."""
    model, info = renderer.model_config, renderer.mm_processor.info
    per_second = QWEN_TOKENS_IN_A_SECOND if hasattr(model.hf_config, "thinker_config") else FEWEST_TOKENS_IN_A_SECOND
    shapes = {
        "image": [(1, image.height, image.width) for image in media.images],
        "video": [(video.count(media.frame_rate), video.height, video.width) for video in media.videos],
    }
    options = info.ctx.get_merged_mm_kwargs(media.options)
    tokens = {"audio": int(per_second * sum(clip.seconds for clip in media.clips))}
    for kind, items in (shapes | {"audio": media.clips}).items():
        with refusing(f"{kind}_data"):
            if items:
                info.validate_num_items(kind, len(items))
            if items and kind in shapes:
                tokens[kind] = sum(_fewest_tokens(info.get_hf_processor(), kind, *x, options) for x in shapes[kind])
    if (total := sum(tokens.values())) >= model.max_model_len:
        message = f"the media take {total} tokens or more, in a context of {model.max_model_len} (max_model_len)"
        raise InputError(message, f"{max(tokens, key=tokens.__getitem__)}_data")


def _fewest_tokens(processor: Any, kind: str, frames: int, height: int, width: int, options: dict[str, Any]) -> int:
    part: Any = getattr(processor, f"{kind}_processor", None)
    if not type(part).__name__.startswith("Qwen2VL") or options.get("do_sample_frames"):
        return 1
    patches = max(1, frames // part.temporal_patch_size)
    if any(options.get(key) for key in SIZE_OPTIONS) or options.get("do_resize") is False:
        return patches
    pixels = min(height * width, part.size["longest_edge"])
    if kind == "video":
        pixels = min(pixels, QWEN_OMNI_FRAME_PIXELS)
    # Rounding to whole patches may take up to half off.
    return patches * max(1, pixels // (part.patch_size * part.merge_size) ** 2 // 2)

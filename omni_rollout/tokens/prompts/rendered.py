"""Reading a rendered request, which may come from another machine, another config or another program."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from vllm.entrypoints.generate.base.protocol import validate_cache_salt
from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import decode_mm_kwargs_item
from vllm.entrypoints.scale_out.token_in_token_out.protocol import MultiModalFeatures
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

from omni_rollout.api.request import Request
from omni_rollout.base.audio import SAMPLE_RATE
from omni_rollout.base.errors import InputError
from omni_rollout.base.token_ids import check_vocabulary, normalize_token_ids
from omni_rollout.base.validation import as_dict
from omni_rollout.tokens.faults import refusing
from omni_rollout.tokens.prompts.prompt import UNUSED, PromptMaker, TokenPrompt

# What vLLM's renderer says about delivery, which is the server's business.
DELIVERY_KEYS = {
    "output_kind",
    "skip_clone",
    "skip_reading_prefix_cache",
    "output_text_buffer_length",
    "stream_interval",
}
BLANK_SIDE, BLANK_FRAMES = 64, 4


def is_rendered(prompt_ids: Any) -> bool:
    return isinstance(prompt_ids, Mapping) and "token_ids" in prompt_ids


def rendered_settings(sampling_params: Any) -> dict[str, Any]:
    """vLLM's `SamplingParams`, as it writes them to JSON, in the form that `generate` takes."""
    given = as_dict(sampling_params, "sampling_params")
    settings = {key: value for key, value in given.items() if key not in DELIVERY_KEYS}
    if isinstance(guidance := settings.get("structured_outputs"), dict):
        settings["structured_outputs"] = {
            key: value for key, value in guidance.items() if value not in (None, False) and not key.startswith("_")
        }
    return settings


class RenderedReader:
    def __init__(self, prompts: PromptMaker) -> None:
        self._prompts = prompts
        self._examples: dict[str, tuple[Any, int]] = {}

    async def read(self, request: Request) -> TokenPrompt:
        rendered, model = request.prompt_ids, self._prompts.model
        given_twice = ("image_data", "video_data", "audio_data", "mm_processor_kwargs", "prompt_mask")
        request.refuse(*UNUSED, *given_twice, model="a rendered request")
        if rendered.get("content_parts"):
            raise InputError("are not rendered: send them to the renderer first", "content_parts")
        token_ids = normalize_token_ids(rendered["token_ids"], "token_ids")
        check_vocabulary(token_ids, model.get_vocab_size(), "token_ids")
        with refusing("cache_salt"):
            validate_cache_salt(salt := rendered.get("cache_salt"))
        if not rendered.get("features"):
            self._prompts.check_media(token_ids, set())
            return TokenPrompt(tokens_input(token_ids, cache_salt=salt))
        with refusing("features"):
            features = MultiModalFeatures.model_validate(rendered["features"])
            self._prompts.check_media(token_ids, {kind for kind, hashes in features.mm_hashes.items() if hashes})
            items, hashes, places = {}, {}, {}
            for kind in filter(features.mm_hashes.get, features.mm_hashes):
                encoded = (features.kwargs_data or {}).get(kind) or [None]
                if None in encoded:
                    raise InputError(f"lacks the tensors of a {kind}", "features.kwargs_data")
                self._prompts.renderer.mm_processor.info.validate_num_items(kind, len(encoded))
                example, filler = await self._example(kind)
                items[kind] = [_checked_item(decode_mm_kwargs_item(item), example) for item in encoded]
                # Caches are keyed on these, so a wrong one from the caller would give others the wrong image.
                hashes[kind] = [hashlib.blake2b(item.encode(), digest_size=32).hexdigest() for item in encoded]
                ranges = rendered["features"]["mm_placeholders"][kind]
                places[kind] = [_checked_range(place, token_ids, filler) for place in ranges]
            if not items:
                return TokenPrompt(tokens_input(token_ids, cache_salt=salt))
            engine_input = mm_input(token_ids, MultiModalKwargsItems(items), hashes, places, cache_salt=salt)
            return TokenPrompt(self._prompts.timed(engine_input), has_foreign_media=True)

    async def _example(self, kind: str) -> tuple[Any, int]:
        """An item from this engine's own processor, and the token that its embeddings replace."""
        if kind not in self._examples:
            blank: Any = Image.new("RGB", (BLANK_SIDE, BLANK_SIDE))
            if kind == "video":
                frames = list(range(BLANK_FRAMES))
                metadata = {"fps": 2.0, "total_num_frames": BLANK_FRAMES, "frames_indices": frames, "duration": 2.0}
                blank = np.stack([np.asarray(blank)] * BLANK_FRAMES), metadata
            elif kind == "audio":
                blank = np.zeros(SAMPLE_RATE, np.float32), SAMPLE_RATE
            made = await self._prompts.process(self._prompts.markers[kind], {kind: [blank]}, {})
            first_embedding = made["mm_placeholders"][kind][0].extract_embeds_range()[0][0]
            self._examples[kind] = made["mm_kwargs"][kind][0], made["prompt_token_ids"][first_embedding]
        return self._examples[kind]


def _checked_item(item: Any, example: Any) -> Any:
    field = "features.kwargs_data"
    if item.keys() != example.keys():
        raise InputError(f"holds {sorted(item)}, and this model takes {sorted(example)}", field)
    for name, element in item.items():
        theirs, ours = element.data, example[name].data
        if type(theirs) is not type(ours) or type(element.field) is not type(example[name].field):
            raise InputError(f"{name} is not laid out as this model's processor does it", field)
        if not isinstance(ours, torch.Tensor):
            continue
        if (theirs.dtype, theirs.ndim) != (ours.dtype, ours.ndim):
            found = f"{name} is {theirs.dtype} with {theirs.ndim} axes, not {ours.dtype} with {ours.ndim}"
            raise InputError(f"{found}: render with the engine's model and dtype", field)
        if not theirs.isfinite().all():
            raise InputError(f"{name} holds NaN or infinite values", field)
        # Encoders allocate by the grid before they look at the pixels.
        if name.endswith("grid_thw") and not 0 < math.prod(theirs.clamp(min=0).flatten().tolist()) <= _size(item):
            raise InputError(f"{name} is {theirs.tolist()}, which does not fit the pixels", field)
    return item


def _size(item: Any) -> int:
    return max(data.numel() for data in item.get_data().values() if isinstance(data, torch.Tensor))


def _checked_range(place: Mapping[str, Any], token_ids: list[int], filler: int) -> PlaceholderRange:
    offset, length, field = int(place["offset"]), int(place["length"]), "features.mm_placeholders"
    if offset + length > len(token_ids):
        raise InputError(f"{offset} to {offset + length} lies outside the {len(token_ids)} tokens", field)
    # vLLM's own renderer leaves the mask out.
    is_embed = [token == filler for token in token_ids[offset : offset + length]]
    if not any(is_embed) or place.get("is_embed") not in (None, is_embed):
        raise InputError(f"{offset} to {offset + length} does not match the placeholder tokens there", field)
    return PlaceholderRange(offset, length, None if all(is_embed) else torch.tensor(is_embed))

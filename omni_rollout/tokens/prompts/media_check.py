"""Trying unfamiliar media on the encoder, where a failure is an error. In a scheduled step it would end the engine."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import torch
from cachetools import LRUCache
from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import decode_mm_kwargs_item, encode_mm_kwargs_item
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.multimodal.utils import group_and_batch_mm_kwargs

from omni_rollout.base.errors import InputError
from omni_rollout.tokens.prompts.prompt import TokenPrompt

SMALL_TENSOR = 64
"""Up to this many elements, a tensor is taken to describe the layout, as a grid does."""


class MediaCheck:
    def __init__(self, rpc: Callable[..., Awaitable[list[Any]]]) -> None:
        self._rpc = rpc
        self._passed: LRUCache[str, bool] = LRUCache(4096)
        self._turn = asyncio.Lock()

    async def check(self, prompt: TokenPrompt) -> None:
        """Each layout is tried once, whatever its pixels."""
        if not prompt.has_foreign_media:
            return
        for kind, places in prompt.engine_input["mm_placeholders"].items():
            for item, place in zip(prompt.engine_input["mm_kwargs"][kind], places, strict=True):
                sizes = place.length, place.get_num_embeds()
                layout = repr((kind, sizes, [(name, _layout(part.data), part.field) for name, part in item.items()]))
                async with self._turn:
                    if layout not in self._passed:
                        faults = await self._rpc("try_media", kind, encode_mm_kwargs_item(item), *sizes)
                        if fault := next(filter(None, faults), None):
                            raise InputError(f"the model cannot encode this {kind}: {fault}")
                        self._passed[layout] = True


@torch.inference_mode()
def media_fault(model: Any, device: torch.device, kind: str, encoded: str, length: int, embeddings: int) -> str | None:
    """In a worker: why the item does not fill a placeholder of `length` tokens, of which `embeddings` are its own."""
    try:
        item = decode_mm_kwargs_item(encoded)
        _, _, inputs = next(group_and_batch_mm_kwargs([(kind, item)], device=device))
        rows = [len(output) for output in model.embed_multimodal(**inputs)]
        if rows != [embeddings]:
            return f"it gives {sum(rows)} embeddings for a placeholder of {embeddings}"
        if kind == "image" and length == embeddings and hasattr(model, "get_mrope_input_positions"):
            feature = MultiModalFeatureSpec(item, kind, "", PlaceholderRange(0, length))
            positions, _ = model.get_mrope_input_positions([0] * (length + 1), [feature])
            if positions.shape[-1] != length + 1:
                return f"its grid does not cover a placeholder of {length} tokens"
    except Exception as error:
        return repr(error)
    return None


def _layout(data: Any) -> Any:
    if not isinstance(data, torch.Tensor):
        return [_layout(part) for part in data] if isinstance(data, list | tuple) else data
    return data.tolist() if data.numel() <= SMALL_TENSOR else (data.shape, data.dtype)

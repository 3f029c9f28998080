"""Paged attention in plain PyTorch. A layer's cache is (blocks, key heads, block size, key and value)."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from vllm.v1.attention.backend import AttentionMetadataBuilder, AttentionType
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl
from vllm.v1.kv_cache_interface import EncoderOnlyAttentionSpec
from vllm.v1.worker.block_table import BlockTable, SlotMappingMode


def compute_slot_mapping(table: BlockTable, num_reqs: int, query_start_loc: Tensor, positions: Tensor) -> None:
    if table.slot_mapping_mode == SlotMappingMode.TOKEN_TO_KV_SLOT:
        starts = query_start_loc[: num_reqs + 1]
        fill_slots(starts, positions, table.block_table.gpu, table.slot_mapping.gpu, table.block_size)


def fill_slots(starts: Tensor, positions: Tensor, block_table: Tensor, slots: Tensor, block_size: int) -> None:
    """Where in the paged cache each token of the batch belongs. Request i has tokens starts[i] to starts[i + 1]."""
    requests = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(requests)]
    slots[: len(requests)] = block_table[requests, positions // block_size].long() * block_size + positions % block_size


@dataclass
class AttentionBatch:
    """Requests that have as many queries as each other, and contexts of about one length."""

    rows: Tensor
    """(requests, queries): where the queries are among the step's tokens."""
    positions: Tensor
    """(requests, queries): where they are in their sequences."""
    length: int
    slots: tuple[Tensor, Tensor] | None
    """The block and the offset of each key, both (requests, length). None if the keys are the step's own."""
    causal: bool
    _masks: dict[int, Tensor] = field(default_factory=dict)

    def mask(self, window: int) -> Tensor:
        if window not in self._masks:
            keys = torch.arange(self.length)
            behind = self.positions[:, None, :, None] - keys
            seen = behind >= 0 if self.causal else keys <= self.positions[:, -1, None, None, None]
            self._masks[window] = seen & (behind.abs() < window) if window > 0 else seen
        return self._masks[window]


@dataclass
class AttentionPlan:
    batches: list[AttentionBatch]


def plan_step(
    starts: list[int], lengths: list[int], block_table: Tensor | None, block_size: int, causal: bool
) -> AttentionPlan:
    """Done once for all the layers. Decoding requests share a batch, in which padding at most doubles the work."""
    groups: dict[tuple[bool, int], list[int]] = defaultdict(list)
    for request, length in enumerate(lengths):
        if count := starts[request + 1] - starts[request]:
            groups[(True, length.bit_length()) if count == 1 else (False, request)].append(request)
    batches = []
    for requests in groups.values():
        queries = torch.arange(starts[requests[0] + 1] - starts[requests[0]])
        first_rows, ends = torch.tensor([(starts[request], lengths[request]) for request in requests]).T[..., None]
        length, slots = int(ends.max()), None
        if block_table is not None:
            # Padding repeats the last key: a stale slot could hold a NaN, which no mask hides.
            keys = torch.minimum(torch.arange(length), ends - 1)
            slots = block_table[requests].gather(1, keys // block_size).long(), keys % block_size
        batches.append(AttentionBatch(first_rows + queries, ends - len(queries) + queries, length, slots, causal))
    return AttentionPlan(batches)


class StepPlanner(AttentionMetadataBuilder[AttentionPlan]):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> AttentionPlan:
        step, cached = common_attn_metadata, not isinstance(self.kv_cache_spec, EncoderOnlyAttentionSpec)
        starts, lengths = step.query_start_loc.tolist(), step.seq_lens[: step.num_reqs].tolist()
        table = step.block_table_tensor if cached else None
        return plan_step(starts, lengths, table, self.kv_cache_spec.block_size, bool(step.causal))


class PagedSdpa(CPUAttentionBackendImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        lacking = {
            "ALiBi": self.alibi_slopes is not None,
            "attention sinks": self.sinks is not None,
            "a cap on attention logits": self.logits_soft_cap,
            "a quantized cache": self.is_fp8_kv_cache,
            "cross-attention": self.attn_type == AttentionType.ENCODER_DECODER,
        }
        if needed := [name for name, used in lacking.items() if used]:
            raise NotImplementedError(f"a model with {needed[0]} needs a GPU, or vLLM's native CPU build")

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, cache: Tensor, slots: Tensor) -> None:
        if self.attn_type == AttentionType.DECODER:
            size = cache.shape[2]
            cache[slots // size, :, slots % size] = torch.cat([key, value], -1)[: len(slots)]

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: AttentionPlan | None,
        output: Tensor,
        **quantization: Any,
    ) -> Tensor:
        # A warm-up pass has no metadata.
        if attn_metadata:
            for batch in attn_metadata.batches:
                if batch.slots is None:
                    keys, values = key[batch.rows], value[batch.rows]
                else:
                    keys, values = kv_cache[batch.slots[0], :, batch.slots[1]].chunk(2, -1)
                queries, keys, values = (tensor.transpose(1, 2) for tensor in (query[batch.rows], keys, values))
                output[batch.rows] = F.scaled_dot_product_attention(
                    queries, keys, values, attn_mask=batch.mask(self.sliding_window), scale=self.scale, enable_gqa=True
                ).transpose(1, 2)
        return output


class PagedSdpaBackend(CPUAttentionBackend):
    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        """None listed means any."""
        return []

    @staticmethod
    def get_impl_cls() -> type[PagedSdpa]:
        return PagedSdpa

    @staticmethod
    def get_builder_cls() -> type[StepPlanner]:
        return StepPlanner

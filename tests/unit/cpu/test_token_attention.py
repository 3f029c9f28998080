"""The CPU's paged attention against dense attention."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout.cpu.native_ops import register_ops
from omni_rollout.cpu.token_attention import PagedSdpa, fill_slots, plan_step

HEADS, KEY_HEADS, WIDTH, BLOCK, BLOCKS_EACH = 4, 2, 8, 4, 6
LENGTHS = st.integers(1, BLOCK * BLOCKS_EACH)
REQUESTS = st.lists(
    LENGTHS.flatmap(lambda n: st.tuples(st.just(n), st.just(1) | st.integers(1, n))), min_size=1, max_size=5
)


def attention(window=None, **options):
    return PagedSdpa(HEADS, WIDTH, 0.3, KEY_HEADS, None, window, "auto", **options)


def dense(query, key, value, seen):
    key, value = (tensor.repeat_interleave(HEADS // KEY_HEADS, 1) for tensor in (key, value))
    scores = (0.3 * torch.einsum("qhd,khd->hqk", query, key)).masked_fill(~seen, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


def starts_of(counts):
    return torch.tensor([0, *counts]).cumsum(0)


@given(REQUESTS, st.none() | st.integers(1, 9))
def test_a_mixed_step_over_scattered_blocks(requests, window):
    torch.manual_seed(0)
    layer, lengths = attention(window), [length for length, _ in requests]
    table = torch.randperm(len(requests) * BLOCKS_EACH).view(len(requests), -1).int()
    cache = torch.full((table.numel(), KEY_HEADS, BLOCK, 2 * WIDTH), torch.nan)
    keys, values = torch.randn(2, sum(lengths), KEY_HEADS, WIDTH)
    slots = torch.empty(sum(lengths), dtype=torch.long)
    fill_slots(starts_of(lengths), torch.cat([torch.arange(length) for length in lengths]), table, slots, BLOCK)
    layer.do_kv_cache_update(None, keys, values, cache, slots)

    counts = [count for _, count in requests]
    queries = torch.randn(sum(counts), HEADS, WIDTH)
    step = plan_step(starts_of(counts).tolist(), lengths, table, BLOCK, causal=True)
    output = layer.forward(None, queries, None, None, cache, step, torch.empty_like(queries))
    parts = zip(output.split(counts), queries.split(counts), keys.split(lengths), values.split(lengths), strict=True)
    for found, query, key, value in parts:
        seen = torch.ones(len(key), len(key), dtype=torch.bool).tril().triu(1 - (window or len(key)))
        torch.testing.assert_close(found, dense(query, key, value, seen[-len(query) :]))


@given(st.lists(LENGTHS, min_size=1, max_size=4))
def test_an_encoder_sees_its_whole_request_and_no_other(lengths):
    torch.manual_seed(0)
    query, (key, value) = torch.randn(sum(lengths), HEADS, WIDTH), torch.randn(2, sum(lengths), KEY_HEADS, WIDTH)
    step = plan_step(starts_of(lengths).tolist(), lengths, None, BLOCK, causal=False)
    output = attention(attn_type="encoder_only").forward(None, query, key, value, None, step, torch.empty_like(query))
    owner = torch.repeat_interleave(torch.tensor(lengths))
    torch.testing.assert_close(output, dense(query, key, value, owner[:, None] == owner))


def test_what_it_cannot_compute_is_refused():
    with pytest.raises(NotImplementedError, match="cap on attention logits"):
        attention(logits_soft_cap=30.0)


def test_linear_layers_keep_their_weights_on_a_processor_with_amx(monkeypatch):
    from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm

    register_ops()
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    layer = torch.nn.Linear(32, 16, dtype=torch.bfloat16)
    dispatch_cpu_unquantized_gemm(layer, remove_weight=True)
    assert layer.weight.shape == (16, 32)

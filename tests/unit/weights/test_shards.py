"""Reading a sharded layer back, against shards that the test cuts by hand."""

from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout.weights.shards import LoraTarget, read_back

RANKS = st.sampled_from([(size, rank) for size in (1, 2, 4) for rank in range(size)])


def layer_of(weight, size, rank, widths, **more):
    shape = {"input_size": 8, "input_size_per_partition": weight.shape[1], "output_partition_sizes": widths}
    return SimpleNamespace(weight=weight, quant_method=None, tp_size=size, tp_rank=rank, **shape, **more)


@given(RANKS, st.sampled_from([1, 2, 4]))
def test_each_part_of_a_fused_attention_layer(ranks, key_heads):
    size, rank = ranks
    sent = [torch.randn(3 * heads, 8) for heads in (4, key_heads, key_heads)]
    # With fewer key heads than ranks, neighbours share one.
    shards = [x.chunk(count := min(size, len(x) // 3))[rank // (size // count)] for x in sent]
    layer = layer_of(torch.cat(shards), size, rank, [len(shard) for shard in shards])
    for part, whole in enumerate(sent):
        held, due = read_back(LoraTarget(layer, part), "weight", whole, rank)
        assert held.equal(due) and held.equal(shards[part])
        layer.weight *= 2
        assert not held.equal(due)
        layer.weight /= 2


@given(RANKS)
def test_a_layer_that_is_fused_in_the_trainer_too_and_one_with_sharded_inputs(ranks):
    size, rank = ranks
    sent = torch.randn(12, 8)
    shards = [piece.chunk(size)[rank] for piece in sent.split([8, 4])]
    fused = layer_of(torch.cat(shards), size, rank, [len(shard) for shard in shards], output_sizes=[8, 4])
    for layer in (fused, layer_of(sent.chunk(size, 1)[rank].clone(), size, rank, [12])):
        held, due = read_back(LoraTarget(layer, None), "weight", sent, rank)
        assert held.equal(due) and held.equal(layer.weight)

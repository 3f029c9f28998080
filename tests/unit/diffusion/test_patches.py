from types import SimpleNamespace

import torch
from vllm_omni.diffusion.models.ltx2.ltx2_transformer import TensorParallelRMSNorm

from omni_rollout.diffusion.patches import keep_sums_across_ranks


def test_a_sharded_norm_is_right_where_an_all_reduce_makes_a_new_tensor(monkeypatch):
    """As a GPU's does. The other rank holds the same values."""
    monkeypatch.setattr("vllm.distributed.parallel_state._TP", SimpleNamespace(all_reduce=lambda values: 2 * values))
    norm, shard = TensorParallelRMSNorm(2, eps=0, tp_size=2), torch.tensor([3.0, -3.0])
    assert norm(shard).tolist() != [1, -1]
    keep_sums_across_ranks(norm)
    assert norm(shard).tolist() == [1, -1]

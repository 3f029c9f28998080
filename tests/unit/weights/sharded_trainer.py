"""Two gloo ranks that push their model under DDP and FSDP2. Run by test_modules.py."""

import copy
import sys
import time
import weakref
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from omni_rollout import WeightSyncError, push_weights
from tests.unit.weights.support import Model, PlainLoader, push

X = torch.ones(2, 4)


def sharded(model, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)), **options)
    return model


def push_on_each_rank(policy, model):
    return push(policy, model) if dist.get_rank() == 0 else push_weights(None, model)


def train(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    policy, full = PlainLoader(Model()), Model()
    config = LoraConfig(r=3, target_modules=["to_q"], init_lora_weights=False)
    adapted = inject_adapter_in_model(config, copy.deepcopy(full))
    whole, most, gather = weakref.WeakSet(), [0], DTensor.full_tensor

    def counted(shard):
        whole.add((tensor := gather(shard)).untyped_storage())
        most[0] = max(most[0], len(whole))
        return tensor

    push(ddp := PlainLoader(Model()), torch.nn.parallel.DistributedDataParallel(copy.deepcopy(adapted)))
    torch.testing.assert_close(ddp.model(X), adapted(X))
    for model in (full, adapted):
        expected, trainers = model(X), sharded(copy.deepcopy(model))
        # After a forward pass, FSDP2 leaves the root's own parameters gathered.
        for _ in range(2):
            with mock.patch.object(DTensor, "full_tensor", counted):
                push_on_each_rank(policy, trainers)
            torch.testing.assert_close(policy.model(X) if rank == 0 else expected, trainers(X))
    assert 0 < most[0] <= 2

    # As verl's checkpoint manager saves it.
    actor = Path(store).with_name("global_step_3") / "actor"
    actor.mkdir(parents=True, exist_ok=True)
    torch.save(sharded(copy.deepcopy(adapted)).state_dict(), actor / f"model_world_size_2_rank_{rank}.pt")
    (actor / "lora_train_meta.json").write_text('{"r": 3, "lora_alpha": 8, "task_type": "CAUSAL_LM"}')
    torch.save((full.state_dict(), adapted(X).detach()), actor / f"expected-{rank}")

    whole_after_a_pass = sharded(copy.deepcopy(full), reshard_after_forward=False)
    whole_after_a_pass(X)
    assert (push_on_each_rank(policy, whole_after_a_pass) is None) == (rank == 1)

    # Running samples outlast the timeout of the trainer's group.
    trainers, describe = sharded(copy.deepcopy(full)), policy.describe
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
    with mock.patch.object(policy, "describe", lambda: time.sleep(4) or describe()):
        push_on_each_rank(policy, trainers)

    full.proj.weight.data[-1] = torch.nan
    with pytest.raises(WeightSyncError, match=("proj.weight holds NaN", "failed on rank 0")[rank]):
        push_on_each_rank(policy, sharded(full))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, (sys.argv[1],), nprocs=2, start_method="fork")

"""Refusals that cost nothing, and both transports when a party goes missing."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout import RolloutError, WeightSyncError
from omni_rollout.base.errors import UpdateRefused
from omni_rollout.weights.checksums import checksum
from omni_rollout.weights.transports import broadcast, shared_memory
from tests.unit.weights.support import Model, PlainPolicy, Worker, push, send

TRANSPORTS = pytest.mark.parametrize("transport", ["auto", "broadcast"])
LAST = "blocks.2.proj.bias"
ADAPTER = {"proj.lora_A.weight": torch.ones(2, 4), "proj.lora_B.weight": torch.ones(4, 2)}


def workers(count):
    model = Model()
    return [Worker(PlainPolicy(copy.deepcopy(model))) for _ in range(count)]


def holds(worker, weights):
    return all(tensor.equal(weights[name]) for name, tensor in worker.policy.model.state_dict().items())


@TRANSPORTS
@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        ({LAST: torch.full((4,), 1e5)}, None, "too large for torch.float16"),
        ({LAST: torch.ones(4, dtype=torch.int8)}, None, "int8.*dequantize"),
        ({LAST: torch.ones(5)}, None, r"has shape \(5,\)"),
        ({"blocks.2.prog.bias": torch.ones(4)}, None, "no tensor blocks.2.prog.bias.*did you mean"),
        (ADAPTER, {"r": 2, "lora_alpha": math.nan}, "lora_alpha"),
        (ADAPTER, {"r": 3, "lora_alpha": 1}, r"needs \(3, 4\)"),
        (ADAPTER, {"r": 2, "lora_alpha": 1, "alpha_pattern": {"(": 2}}, "pattern"),
    ],
)
def test_a_fault_in_the_last_bucket_is_refused_before_the_first_is_written(transport, change, config, message):
    policy = PlainPolicy(Model().half())
    before = policy.changes, policy.fingerprint()
    with pytest.raises(RolloutError, match=message):
        push(policy, change if config else Model().state_dict() | change, config, transport=transport, bucket_bytes=1)
    assert (policy.changes, policy.fingerprint()) == before


@TRANSPORTS
def test_replicas_get_the_same_weights_whatever_one_of_them_does(transport):
    everyone, weights = workers(4), Model().state_dict()
    del everyone[1].policy.layout[LAST]
    everyone[2].policy.write = lambda tensors: 1 / 0
    calls = send(everyone, weights, transport=transport, bucket_bytes=100)
    assert [type(call.exception()) for call in calls] == [type(None), UpdateRefused, WeightSyncError, type(None)]
    assert [holds(worker, weights) for worker in everyone] == [True, False, False, True]
    assert calls[0].result() == calls[3].result()


@TRANSPORTS
def test_a_replica_that_vanishes_midway_hangs_nobody(transport):
    def vanish(_):
        raise KeyboardInterrupt

    everyone, weights = workers(3), Model().state_dict()
    everyone[0].policy.write = vanish
    calls = send(everyone, weights, transport=transport, bucket_bytes=100)
    for worker, call in zip(everyone[1:], calls[1:], strict=True):
        assert holds(worker, weights) if call.exception() is None else "cut short" in str(call.exception())
    assert not any(call.exception() for call in send(everyone[1:], weights, transport=transport))
    assert all(holds(worker, weights) for worker in everyone[1:])


@TRANSPORTS
@pytest.mark.parametrize(("buckets_sent", "kind"), [(0, UpdateRefused), (3, WeightSyncError)])
def test_a_sender_that_is_interrupted_spoils_only_what_it_wrote(transport, buckets_sent, kind, monkeypatch):
    module, [worker], errors = broadcast if transport == "broadcast" else shared_memory, workers(1), []
    fills, receive = iter([module.fill] * buckets_sent), worker.receive

    def noting_errors(offer):
        with pytest.raises(WeightSyncError) as raised:
            receive(offer)
        errors.append(raised.type)

    worker.receive = noting_errors
    monkeypatch.setattr(module, "fill", lambda *arguments: next(fills)(*arguments))
    with pytest.raises(StopIteration):
        send([worker], Model().state_dict(), transport=transport, bucket_bytes=1)
    assert (errors, bool(worker.policy.untrusted)) == ([kind], buckets_sent > 0)


@given(st.lists(st.integers(1, 6), max_size=3), st.sampled_from([torch.bfloat16, torch.float32]), st.randoms())
def test_a_checksum_sees_one_changed_value_and_not_the_layout(shape, dtype, random):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(random.getrandbits(32))).to(dtype)
    offset = torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(shape)
    changed = tensor.clone()
    changed.view(-1)[random.randrange(tensor.numel())] += 1
    assert checksum(tensor) == checksum(offset) != checksum(changed)

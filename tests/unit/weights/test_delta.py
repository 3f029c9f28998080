import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout import WeightSyncError
from omni_rollout.weights.update import IncomingUpdate
from tests.deltas import flush, flushes, nudged
from tests.unit.weights.support import Model, PlainLoader, push


def receive(policy, parts, size=2):
    update, names = IncomingUpdate(policy, None), list(parts)
    for start in range(0, len(names), size):
        bucket = {name: parts[name].clone() for name in names[start : start + size]}
        update.take(bucket)
        # The sender writes the next bucket over it.
        for tensor in bucket.values():
            tensor.zero_()
    return update.finish()


def seeded(dtype=torch.float32, **options):
    policy, weights = PlainLoader(Model().to(dtype), **options), Model().to(dtype).state_dict()
    receive(policy, flushes(weights))
    return policy, weights


def holds(policy, weights):
    return all(tensor.equal(weights[name]) for name, tensor in policy.model.state_dict().items())


@given(st.lists(st.sampled_from([0, 0.01, 0.3, 1]), max_size=4), st.integers(1, 5), st.integers(1, 7), st.booleans())
def test_deltas_leave_what_a_full_sync_would(shares, flush_size, bucket_size, is_half):
    dtype = torch.bfloat16 if is_half else torch.float32
    (policy, weights), other = seeded(dtype), PlainLoader(Model().to(dtype))
    for seed, share in enumerate(shares):
        old, weights = weights, nudged(weights, seed, share)
        report = receive(policy, flushes(weights, old, flush_size), bucket_size)
        assert (report["fingerprint"], report["missing"]) == (receive(other, weights)["fingerprint"], 0)
    assert holds(policy, weights)


def entry(name="proj.bias", shape=(4,), position=1, value=2.0):
    return flush(99, [(name, shape, torch.tensor([position]), torch.tensor([value]))])


@pytest.mark.parametrize(
    ("last_flush", "message"),
    [
        (entry(name="prooj.bias"), "no tensor prooj.bias"),
        (entry(shape=(5,)), r"proj.bias has shape \(5,\)"),
        (entry(position=4), "position outside its 4 values"),
        (entry(position=-1), "position outside its 4 values"),
        (entry(value=torch.nan), "proj.bias holds NaN"),
        (entry() | {"__values__#99": torch.tensor([3.0])}, "values that its sender announced"),
        (entry() | {"__delta_spec__#99": torch.zeros(3, dtype=torch.uint8)}, "no spec that can be read"),
        ({name: part for name, part in entry().items() if "values" not in name}, "never got its values"),
        ({"proj.bias": torch.ones(4)}, "proj.bias came among the parts of a delta"),
    ],
)
def test_a_refused_delta_changes_nothing_and_no_later_one_is_laid_over_the_gap(last_flush, message):
    policy, weights = seeded()
    changes, first = policy.loaded.changes, nudged(weights, 0)
    with pytest.raises(WeightSyncError, match=message):
        receive(policy, flushes(first, weights) | last_flush)
    with pytest.raises(WeightSyncError, match="needs the weights that the last one left"):
        receive(policy, flushes(nudged(first, 1), first))
    assert holds(policy, weights) and policy.loaded.changes == changes
    receive(policy, flushes(first))
    receive(policy, flushes(weights, first))
    assert holds(policy, weights)


def test_a_delta_is_refused_without_a_seed_or_after_another_update():
    fresh, (updated, weights) = PlainLoader(Model()), seeded()
    push(updated, Model())
    for policy in (fresh, updated):
        with pytest.raises(WeightSyncError, match="send all weights"):
            receive(policy, flushes(nudged(weights, 0), weights))
        with pytest.raises(WeightSyncError, match="held no tensors"):
            receive(policy, {})


def test_a_tensor_that_cannot_be_read_back_takes_no_delta():
    policy, weights = seeded(reads_back=False)
    with pytest.raises(WeightSyncError, match="cannot be read back, which a delta needs"):
        receive(policy, flushes(nudged(weights, 0), weights))

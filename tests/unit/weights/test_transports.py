"""Refusals that cost nothing, and both transports when a party goes missing."""

import copy
import math
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout import RolloutError, WeightSyncError
from omni_rollout.base.errors import TransferFailed, UpdateRefused
from omni_rollout.weights.checksums import checksum
from omni_rollout.weights.manifest import Manifest
from omni_rollout.weights.sending import send_update
from omni_rollout.weights.sources import open_source
from omni_rollout.weights.transports import broadcast, collective, shared_memory
from omni_rollout.weights.update import IncomingUpdate
from tests.unit.pool.fakes import wait_until
from tests.unit.weights.support import HARMS, Model, PlainLoader, Worker, harming, push, send

TRANSPORTS = pytest.mark.parametrize("transport", ["auto", "broadcast"])
LAST = "blocks.2.proj.bias"
ADAPTER = {"proj.lora_A.weight": torch.ones(2, 4), "proj.lora_B.weight": torch.ones(4, 2)}


def workers(count):
    model = Model()
    return [Worker(PlainLoader(copy.deepcopy(model))) for _ in range(count)]


def failed_transfers_of(worker):
    """A list that gets the error of each transfer from now on."""
    errors, receive = [], worker.receive

    def noting_errors(offer):
        with pytest.raises(TransferFailed) as raised:
            receive(offer)
        errors.append(raised.value)

    worker.receive = noting_errors
    return errors


def holds(worker, weights):
    return all(tensor.equal(weights[name]) for name, tensor in worker.loader.model.state_dict().items())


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
    policy = PlainLoader(Model().half())
    before = policy.loaded.changes, policy.fingerprint()
    with pytest.raises(RolloutError, match=message):
        push(policy, change if config else Model().state_dict() | change, config, transport=transport, bucket_bytes=1)
    assert (policy.loaded.changes, policy.fingerprint()) == before


def test_shared_memory_works_in_a_python_that_was_built_for_an_old_libc(monkeypatch):
    """conda's is."""
    monkeypatch.delattr("os.memfd_create", raising=False)
    policy, weights = PlainLoader(Model()), Model().state_dict()
    weights[LAST] += 1
    push(policy, weights)
    assert policy.model.state_dict()[LAST].equal(weights[LAST])


@TRANSPORTS
def test_replicas_get_the_same_weights_whatever_one_of_them_does(transport):
    everyone, weights = workers(4), Model().state_dict()
    del everyone[1].loader.layout[LAST]
    everyone[2].loader.write = lambda tensors: 1 / 0
    calls = send(everyone, weights, transport=transport, bucket_bytes=100)
    assert [type(call.exception()) for call in calls] == [type(None), UpdateRefused, WeightSyncError, type(None)]
    assert [holds(worker, weights) for worker in everyone] == [True, False, False, True]
    assert calls[0].result() == calls[3].result()


@TRANSPORTS
def test_a_replica_that_vanishes_midway_hangs_nobody(transport):
    def vanish(_):
        raise KeyboardInterrupt

    everyone, weights = workers(3), Model().state_dict()
    everyone[0].loader.write = vanish
    assert not any(call.exception() for call in send(everyone, weights, transport=transport, bucket_bytes=100)[1:])
    assert all(holds(worker, weights) for worker in everyone[1:])


@TRANSPORTS
@pytest.mark.parametrize("buckets_sent", [0, 3])
def test_a_sender_that_is_interrupted_spoils_only_what_it_wrote(transport, buckets_sent, monkeypatch):
    module, [worker] = broadcast if transport == "broadcast" else shared_memory, workers(1)
    fills, errors = iter([module.fill] * buckets_sent), failed_transfers_of(worker)
    monkeypatch.setattr(module, "fill", lambda *arguments: next(fills)(*arguments))
    with pytest.raises(StopIteration):
        send([worker], Model().state_dict(), transport=transport, bucket_bytes=1)
    assert [error.changed_nothing for error in errors] == [not buckets_sent]
    assert bool(worker.loader.loaded.untrusted) == (buckets_sent > 0)


@TRANSPORTS
@pytest.mark.parametrize("reads_back", [False, True])
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("bucket", [0, 3])
def test_a_harmed_bucket_never_counts_and_is_sent_again(transport, reads_back, harm, bucket):
    module = broadcast if transport == "broadcast" else shared_memory
    worker, weights = Worker(PlainLoader(Model(), reads_back)), Model().state_dict()
    before = worker.loader.fingerprint()
    with harming(module, harm, bucket, times=99):
        [call] = send([worker], weights, transport=transport, bucket_bytes=1)
    assert isinstance(call.exception(), TransferFailed)
    assert worker.loader.loaded.untrusted if bucket else worker.loader.fingerprint() == before
    with harming(module, harm, bucket, times=1):
        [call] = send([worker], weights, transport=transport, bucket_bytes=1)
    assert (call.result()["missing"], holds(worker, weights)) == (0, True)


@TRANSPORTS
def test_a_harmed_adapter_changes_nothing(transport):
    policy = PlainLoader(Model())
    with harming(broadcast if transport == "broadcast" else shared_memory, "zeros", 1, times=99):
        error = send([Worker(policy)], ADAPTER, {"r": 2, "lora_alpha": 1}, None, transport, 1)[0].exception()
    assert (type(error), error.changed_nothing, policy.pairs) == (TransferFailed, True, [])


@pytest.mark.parametrize(("order", "message"), [([0, 0], "arrived twice"), ([0], "1 announced tensors never arrived")])
def test_a_dropped_or_repeated_message_is_found(order, message):
    policy, weights = PlainLoader(Model()), {"proj.bias": torch.ones(4), LAST: torch.ones(4)}
    with open_source(weights, None, None, policy.describe) as source:
        update = IncomingUpdate(policy, None, Manifest(entries=source.entries, adapter=None, bucket_bytes=1))
    with pytest.raises(TransferFailed, match=message):
        for index in order:
            update.take(dict([list(weights.items())[index]]))
        update.finish()
    assert policy.loaded.untrusted == {"proj.bias"}


def test_a_loader_that_stores_other_values_is_found():
    policy = PlainLoader(Model())
    policy.write = lambda tensors: None
    with pytest.raises(WeightSyncError, match="arrived whole, and the engine's loader stored other values"):
        push(policy, Model().state_dict())


@TRANSPORTS
@pytest.mark.parametrize("gives_signs", [False, True])
def test_a_sender_waits_for_a_busy_replica_and_not_for_a_frozen_one(transport, gives_signs):
    (prompt, late), weights = workers(2), Model().state_dict()
    module, receive, arrived = broadcast if transport == "broadcast" else shared_memory, late.receive, []
    prompt.link, late.link = (replace(each.link, timeout=1) for each in (prompt, late))

    def receive_late(offer):
        for _ in range(0 if arrived else 10):
            time.sleep(0.2)
            if gives_signs:
                module.give_sign_of_life(offer, replace(late.link, update_id=offer.update_id))
        arrived.append(offer)
        return receive(offer)

    late.receive = receive_late
    assert not any(call.exception() for call in send([prompt, late], weights, transport=transport))
    assert holds(late, weights)
    assert len(arrived) == 2 - gives_signs


def test_a_replica_that_never_answers_ends_the_call():
    [worker] = workers(1)
    with open_source(Model(), None, None, worker.loader.describe) as source:
        [call] = send_update(source, [replace(worker.link, timeout=0.1)], lambda *_: Future(), "broadcast")
    assert "unanswered" in str(call.exception())


def test_a_worker_learns_that_the_sender_has_left_though_its_group_is_stuck(monkeypatch):
    """A group that waits for a node without power keeps its connections and its store open."""
    [worker], stuck = workers(1), []
    errors = failed_transfers_of(worker)
    monkeypatch.setattr(collective.Collective, "__exit__", lambda group, *_: stuck.append(group))
    monkeypatch.setattr(broadcast, "fill", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        send([worker], Model().state_dict(), transport="broadcast")
    assert "its sender has left" in str(errors[0])


def test_a_peer_that_stalls_while_connecting_is_left_at_the_deadline(monkeypatch):
    monkeypatch.setattr(collective, "_connect", lambda *_: time.sleep(60))
    group = collective.Collective(torch.distributed.HashStore(), 0, 1, torch.device("cpu"), "127.0.0.1", 0.1, int)
    with pytest.raises(TransferFailed, match="stood still"), group:
        pass


@pytest.mark.parametrize("one_never_ends", [False, True])
def test_the_parties_tear_their_group_down_together_and_under_a_deadline(monkeypatch, one_never_ends):
    """NCCL's teardown returns only once every rank of the node has begun its own."""
    monkeypatch.setattr(collective, "TEARDOWN_SECONDS", 1)
    store, meeting, ends = torch.distributed.HashStore(), threading.Barrier(2 + one_never_ends, timeout=10), []

    def take_part(rank):
        with collective.Collective(store, rank, 2, torch.device("cpu"), "127.0.0.1", 30, int) as party:
            party.broadcast(torch.ones(1))
            party._group = SimpleNamespace(shutdown=meeting.wait, abort=lambda: ends.append("aborted"))
            # Longer than the deadline, as when a worker writes its last bucket.
            time.sleep(2 * rank)
        ends.append("left")

    with ThreadPoolExecutor() as threads:
        list(threads.map(take_part, range(2), timeout=60))
    assert not meeting.broken
    wait_until(lambda: sorted(ends) == ["aborted"] * 2 * one_never_ends + ["left"] * 2)


@pytest.mark.parametrize(
    ("gpus", "size", "suits"),
    [("abc", 2**30, True), ("aba", 2**40, False), (["", "b"], 2**40, False), ("ab", 9, False)],
)
def test_nccl_is_for_large_updates_between_different_gpus(gpus, size, suits):
    assert broadcast.suits_nccl(gpus, size) == suits


@given(st.lists(st.integers(1, 6), max_size=3), st.sampled_from([torch.bfloat16, torch.float32]), st.randoms())
def test_a_checksum_sees_one_changed_value_and_not_the_layout(shape, dtype, random):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(random.getrandbits(32))).to(dtype)
    offset = torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(shape)
    changed = tensor.clone()
    changed.view(-1)[random.randrange(tensor.numel())] += 1
    assert checksum(tensor) == checksum(offset) != checksum(changed)

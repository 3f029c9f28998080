import contextlib
import os
import pickle
import socket as sockets
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import zmq
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout.base.errors import InputError, WeightSyncError
from omni_rollout.weights.address import SyncLink, is_our_socket, remove_dead_sockets
from omni_rollout.weights.lora_config import LoraSettings
from omni_rollout.weights.transports.bucket_protocol import read_message, receive_buckets, release_sender
from tests.unit.weights.support import Model, PlainLoader, Worker, send

CPU = torch.device("cpu")
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.uint8])


def new_link(timeout=20):
    return SyncLink("test", 0, uuid.uuid4().hex, timeout=timeout)


def transfer(tensors, take, bucket_bytes):
    worker = Worker(PlainLoader(Model()))

    def receive(offer):
        paths.append(replace(worker.link, update_id=offer.update_id).path(0))
        receive_buckets(paths[0], worker.link.timeout, CPU, take)

    worker.receive, paths = receive, []
    [call] = send([worker], tensors, bucket_bytes=bucket_bytes)
    assert not paths[0].exists()
    call.result()


@given(
    st.lists(st.tuples(DTYPES, st.lists(st.integers(0, 5), max_size=3)), min_size=1, max_size=6), st.integers(1, 400)
)
def test_tensors_arrive_whole_in_any_number_of_buckets(layouts, bucket_bytes):
    sent = {f"t{index}": (torch.rand(shape) * 100).to(dtype) for index, (dtype, shape) in enumerate(layouts)}
    received = {}
    transfer(sent, lambda bucket: received.update({name: x.clone() for name, x in bucket.items()}), bucket_bytes)
    torch.testing.assert_close(received, sent, atol=0, rtol=0)


def test_a_receiver_that_fails_still_lets_the_sender_finish():
    with pytest.raises(ZeroDivisionError):
        transfer({name: torch.ones(8) for name in "abc"}, lambda bucket: 1 / 0, bucket_bytes=1)


def test_the_device_is_waited_for_before_the_reply_to_a_failed_bucket(monkeypatch):
    events = []
    monkeypatch.setattr(torch.cpu, "synchronize", lambda device: events.append("wait"))
    with pytest.raises(ZeroDivisionError):
        transfer({"a": torch.ones(8)}, lambda bucket: events.append("write") or 1 / 0, bucket_bytes=64)
    assert events[events.index("write") + 1 :][:1] == ["wait"]


def test_a_lost_device_still_lets_the_sender_finish(monkeypatch):
    monkeypatch.setattr(torch.cpu, "synchronize", lambda device: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        transfer({name: torch.ones(8) for name in "abc"}, len, bucket_bytes=1)


def test_an_unaligned_offset_is_read_and_a_vanished_sender_is_an_error():
    link, received = new_link(), {}
    segment = Path(f"/dev/shm/test_{link.update_id}")
    segment.write_bytes(b"\0" + torch.tensor([1.5, 2.5]).numpy().tobytes())
    meta = {"name": "a", "shape": torch.Size([2]), "dtype": torch.float32, "offset": 1, "handle": None}
    with ThreadPoolExecutor(1) as pool:
        with zmq.Context() as context, context.socket(zmq.REQ) as socket:
            socket.bind(f"ipc://{link.path(0)}")
            receiving = pool.submit(receive_buckets, link.path(0), link.timeout, CPU, received.update)
            for message in ({"name": segment.name, "size": 9}, {"bucket_meta": {"a": meta}, "is_last": False}):
                socket.send_pyobj(message)
                socket.recv()
        segment.unlink()
        link.path(0).unlink(missing_ok=True)
        with pytest.raises(WeightSyncError, match="went away before its last bucket"):
            receiving.result()
    assert received["a"].tolist() == [1.5, 2.5]


@pytest.mark.parametrize("a_worker_took_a_message", [False, True])
def test_a_sender_without_a_timeout_is_let_go_when_no_worker_answers(a_worker_took_a_message):
    link = new_link()
    rescue = threading.Thread(target=release_sender, args=(link, threading.Event()), daemon=True)
    with zmq.Context() as context, context.socket(zmq.REQ) as sender:
        sender.sndtimeo, sender.rcvtimeo, sender.linger = 10_000, 10_000, 0
        sender.bind(f"ipc://{link.path(0)}")
        if a_worker_took_a_message:
            with context.socket(zmq.REP) as worker:
                worker.connect(f"ipc://{link.path(0)}")
                sender.send(b"bucket")
                worker.recv()
        rescue.start()
        if a_worker_took_a_message:
            assert sender.recv() == b""
        for _ in range(3):
            sender.send(b"bucket")
            assert sender.recv() == b""
    link.path(0).unlink(missing_ok=True)
    rescue.join(10)
    assert not rescue.is_alive()


def test_no_sender_is_an_error_after_the_timeout():
    link = new_link(timeout=0.05)
    with pytest.raises(WeightSyncError, match="no sender appeared"):
        receive_buckets(link.path(0), link.timeout, CPU, print)


def test_only_the_protocols_types_are_unpickled():
    assert read_message(pickle.dumps((torch.Size([2]), torch.bfloat16))) == (torch.Size([2]), torch.bfloat16)
    for foreign in (os.getcwd, torch.load, Path("a")):
        with pytest.raises(WeightSyncError, match="no part of the protocol"):
            read_message(pickle.dumps(foreign))


def test_only_this_users_socket_is_trusted(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(WeightSyncError, match="not a socket of this user's"):
        is_our_socket(tmp_path / "file")
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.bind(f"ipc://{tmp_path}/s")
        assert is_our_socket(tmp_path / "s")
        someone_else = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: someone_else)
        with pytest.raises(WeightSyncError, match="not a socket of this user's"):
            is_our_socket(tmp_path / "s")


def test_the_address_is_verls():
    assert str(SyncLink("job", 2).path(1)) == "/tmp/rl-colocate-zmq-job-replica-2-rank-1.sock"
    assert SyncLink("job", 2, "7").path(1).name == "rl-colocate-zmq-job-replica-2-rank-1-update-7.sock"
    with pytest.raises(WeightSyncError, match="zmq_update_id"):
        SyncLink("job", 2, "../x").path(1)


def test_a_variant_of_lora_is_refused():
    with pytest.raises(InputError, match="use_dora"):
        LoraSettings.read({"r": 4, "lora_alpha": 8, "use_dora": True})


def test_only_the_sockets_of_dead_senders_are_removed():
    link = SyncLink(uuid.uuid4().hex[:8], 0, "own")
    paths = {name: replace(link, update_id=name).path(0) for name in ("own", "old", "new", "alive")}
    with contextlib.ExitStack() as stack:
        for name, path in paths.items():
            (bound := stack.enter_context(sockets.socket(sockets.AF_UNIX))).bind(str(path))
            stack.callback(path.unlink, missing_ok=True)
            if name in ("old", "alive"):
                os.utime(path, (0, 0))
        bound.listen()
        remove_dead_sockets(link)
        assert [name for name, path in paths.items() if path.exists()] == ["new", "alive"]

"""Each test shows upstream's fault first. Where that part fails on the oldest supported release, drop the patch."""

import asyncio
import contextlib
import gc
import inspect
import io
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import zmq
from packaging.version import Version
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.utils.system_utils import decorate_logs
from vllm_omni.diffusion.attention.backends.abstract import AttentionImpl
from vllm_omni.diffusion.models.ltx2.ltx2_transformer import TensorParallelRMSNorm
from vllm_omni.diffusion.models.qwen_image.qwen_image_transformer import QwenEmbedRope
from vllm_omni.engine import orchestrator

from omni_rollout.base.upstream import module_of, release, serves
from omni_rollout.diffusion import patches
from omni_rollout.diffusion.patches import keep_sums_across_ranks


def test_a_sharded_norm_is_right_where_an_all_reduce_makes_a_new_tensor(monkeypatch):
    """As a GPU's does. The other rank holds the same values."""
    monkeypatch.setattr("vllm.distributed.parallel_state._TP", SimpleNamespace(all_reduce=lambda values: 2 * values))
    norm, shard = TensorParallelRMSNorm(2, eps=0, tp_size=2), torch.tensor([3.0, -3.0])
    assert norm(shard).tolist() != [1, -1]
    keep_sums_across_ranks(norm)
    assert norm(shard).tolist() == [1, -1]


@pytest.mark.parametrize("is_patched", [False, True])
def test_qwens_rotary_table_is_freed_with_its_transformer(is_patched):
    rope = QwenEmbedRope(10_000, [4, 4, 4])
    if is_patched:
        patches.keep_caches_in_instances(rope)
    rope._compute_video_freqs(1, 2, 2)
    held = weakref.ref(rope)
    del rope
    gc.collect()
    assert (held() is None) == (is_patched or release() >= Version("0.32"))


def test_loops_that_poll_every_millisecond_are_slowed_for_a_while():
    assert "asyncio.sleep(0.001)" in inspect.getsource(orchestrator)
    loop = module_of("output_loop")
    with patches.polling_less_often():
        assert orchestrator.asyncio.sleep is not asyncio.sleep
        assert loop is None or loop._FINAL_OUTPUT_IDLE_SLEEP_S == patches.POLL_SECONDS
    assert orchestrator.asyncio is asyncio
    assert loop is None or loop._FINAL_OUTPUT_IDLE_SLEEP_S <= 0.001


def test_a_workers_name_is_taken_off_the_programs_lines(monkeypatch):
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), write_through=True))
    with patches.plain_streams():
        decorate_logs("Worker")
        print("during")
    print("after")
    during, after = sys.stdout.buffer.getvalue().decode().splitlines()
    assert ("Worker" in during, after) == (release() < Version("0.32"), "after")


def test_upstreams_attention_has_no_branch_for_a_cpu():
    if torch.accelerator.is_available():
        pytest.skip("it takes the accelerator's")
    with pytest.raises(NotImplementedError, match="No forward implementation"):
        AttentionImpl.forward(None, 0, 0, 0)


def test_minimax_h3_has_its_dtype_as_a_constant_which_is_put_back():
    if not serves("MiniMaxH3Pipeline"):
        pytest.skip("this vllm-omni is too old for it")
    from omni_rollout.pipelines.families.minimax_h3.engine import _in_dtype, upstream

    with _in_dtype(torch.float32):
        assert torch.float32 == upstream._BF16_DTYPE
    assert torch.bfloat16 == upstream._BF16_DTYPE


@pytest.mark.parametrize("is_patched", [False, True])
def test_a_queue_that_is_left_to_the_collector_has_no_context_of_its_own(is_patched):
    with patches.queues_in_one_context() if is_patched else contextlib.nullcontext():
        queue = MessageQueue(1, 1, max_chunk_bytes=1024)
    context, socket = queue.local_socket.context, weakref.ref(queue.local_socket)
    Path(queue.handle.local_subscribe_addr.removeprefix("ipc://")).unlink()
    Path(queue.handle.local_notify_addr.removeprefix("ipc://")).unlink()
    assert (context is zmq.Context.instance()) == is_patched
    queue.cycle = queue
    del queue
    gc.collect()
    assert socket() is None

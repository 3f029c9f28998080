"""Exact mode's window attends as the trainer does."""

import pytest
import torch
from diffusers import QwenImageTransformer2DModel
from diffusers.models import attention_dispatch

from omni_rollout import InputError, compute_log_probs
from omni_rollout.diffusion.trainer.attention import FLASH_ATTENTION_3, usable_backend
from omni_rollout.server.blocking import BlockingServer
from omni_rollout.tiny.shapes import TOY_MODEL
from tests.e2e.diffusion.test_half_precision import RECIPE, WINDOW, largest_gap
from tests.e2e.support import request

ROWS, BLOCKS = 4, QwenImageTransformer2DModel.load_config(TOY_MODEL / "transformer")["num_layers"]


@pytest.fixture
def flash_attention_3(monkeypatch):
    """diffusers' own backend, around a kernel that needs no GPU and rounds unlike PyTorch's. Gives its calls."""
    calls = []

    def kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, **_):
        calls.append(len(cu_seqlens_q) - 1)
        queries, keys, values = (
            q.tensor_split(cu_seqlens_q[1:-1].tolist()),
            *(x.tensor_split(cu_seqlens_k[1:-1].tolist()) for x in (k, v)),
        )
        scores = (torch.einsum("qhd,khd->hqk", *pair) / q.shape[-1] ** 0.5 for pair in zip(queries, keys, strict=True))
        return torch.cat([torch.einsum("hqk,khd->qhd", x.softmax(-1), y) for x, y in zip(scores, values, strict=True)])

    monkeypatch.setattr(attention_dispatch._HUB_KERNELS_REGISTRY[FLASH_ATTENTION_3], "kernel_fn", kernel)
    for check in ("_check_attention_backend_requirements", "_maybe_download_kernel_for_backend"):
        monkeypatch.setattr(attention_dispatch, check, lambda backend: None)
    return calls


@pytest.fixture(scope="module")
def trainer():
    return QwenImageTransformer2DModel.from_pretrained(TOY_MODEL / "transformer", dtype=torch.bfloat16)


def test_only_the_window_takes_the_trainers_backend(flash_attention_3, trainer):
    config = {"engine_kwargs": {"omni_rollout": {"exact_batch": ROWS}}}
    with BlockingServer(config, {"path": TOY_MODEL, "attn_backend": FLASH_ATTENTION_3}) as server:
        samples = server.generate_group(**request(server, **RECIPE, **WINDOW), n=ROWS).samples()
        assert flash_attention_3 == [ROWS] * BLOCKS * server.get_stats()["exact_passes"] != []
    assert largest_gap(trainer, samples) > 1e-5
    with attention_dispatch.attention_backend(FLASH_ATTENTION_3):
        assert largest_gap(trainer, samples) <= 1e-6

    # vLLM turns cuDNN's attention off for the engine, so a trainer's passes must not have it either.
    seen = []
    trainer.enable_gradient_checkpointing()
    trainer.transformer_blocks[0].attn.register_forward_pre_hook(
        lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled())
    )
    with torch.nn.attention.sdpa_kernel(list(torch.nn.attention.SDPBackend.__members__.values())[1:]):
        compute_log_probs(TOY_MODEL, trainer, samples, 0).sum().backward()
        assert torch.backends.cuda.cudnn_sdp_enabled()
    assert seen == [False] * 4, "each branch of guidance, and each again for its gradients"


def test_a_backend_that_cannot_load_is_refused_unless_the_trainer_falls_back_too(monkeypatch, caplog):
    monkeypatch.setattr(attention_dispatch, "is_kernels_available", lambda: False)
    assert usable_backend(FLASH_ATTENTION_3) == usable_backend(None) == "native"
    assert "`kernels` package isn't available" in caplog.text
    for name in ("flash_hub", "flesh"):
        with pytest.raises(InputError, match=f"attn_backend: diffusers cannot use '{name}'"):
            usable_backend(name)

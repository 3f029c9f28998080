"""Qwen-Image at its real width and with its real VAE, cut to two blocks, stored as the published one is."""

import subprocess
import sys
import time

import diffusers
import psutil
import pytest
import torch

from omni_rollout import load_rollouts
from omni_rollout.tiny.published import QWEN
from omni_rollout.tiny.qwen import qwen_image
from omni_rollout.tiny.size import Size

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def build(folder):
    torch.manual_seed(0)
    pipeline = qwen_image(Size(layers=2, heads=24, head_width=128, text_width=QWEN["joint_attention_dim"]))
    pipeline.transformer.register_to_config(axes_dims_rope=QWEN["axes_dims_rope"])
    pipeline.register_modules(vae=diffusers.AutoencoderKLQwenImage(base_dim=96, num_res_blocks=2))
    pipeline.to(torch.bfloat16).save_pretrained(folder, max_shard_size="300MB")


def measured(*arguments):
    """Runs a command, and prints its time and the most memory that all of its processes held at once."""
    began, peak = time.monotonic(), 0
    with psutil.Popen([sys.executable, "-m", "omni_rollout", *arguments], stdin=subprocess.DEVNULL) as command:
        while command.poll() is None:
            peak = max(peak, sum(map(memory_of, [command, *command.children(recursive=True)])))
            time.sleep(1)
    print(f"{arguments[0]}: {time.monotonic() - began:.0f} s, {peak / 2**30:.1f} GiB")
    return command.returncode


def memory_of(process):
    try:
        return process.memory_full_info().pss
    except psutil.NoSuchProcess:
        return 0


def test_it_samples_and_verifies(tmp_path):
    model, prompts, out = tmp_path / "model", tmp_path / "prompts.txt", tmp_path / "out"
    build(model)
    assert len(list(model.glob("transformer/*.safetensors"))) > 3
    prompts.write_text('a sign that reads "open"\n')
    recipe = "--config", "qwen_image_flow_grpo", "--model", model, "-n", "2", "dtype=bfloat16"
    assert measured("sample", *recipe, "--prompts", prompts, "--out", out, "--no-replay") == 0
    assert measured("verify", out) == 0
    [group] = load_rollouts(out)
    assert [sample.diffusion_output.shape for sample in group.samples] == [(3, 512, 512)] * 2

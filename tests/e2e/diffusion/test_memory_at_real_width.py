"""The estimate against the peaks that the system measures, for two blocks at their published width."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import diffusers
import pytest
import torch

from omni_rollout.api.config import ServerConfig
from omni_rollout.bench.meter import PeakMemory
from omni_rollout.cpu.heap import return_freed_memory
from omni_rollout.diffusion.launching.fitting import lay_out
from omni_rollout.diffusion.loop.decoder import decode_batch
from omni_rollout.pipelines.registry import open_family
from omni_rollout.server.blocking import BlockingServer
from omni_rollout.tiny.published import without_weights
from omni_rollout.tiny.two_blocks import build_two_blocks

pytestmark = pytest.mark.slow

SIZES = {
    "Qwen/Qwen-Image": {"height": 256, "width": 256},
    "black-forest-labs/FLUX.1-dev": {"height": 256, "width": 256},
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": {"height": 128, "width": 128, "num_frames": 9},
}
UNGUIDED = {"num_inference_steps": 2, "guidance_scale": 1, "true_cfg_scale": 1, "max_sequence_length": 16}


def peak_of(work):
    meter = PeakMemory()
    return_freed_memory()
    meter.reset_peak_memory()
    before = meter.peak_memory()
    work()
    return meter.peak_memory() - before


def assert_near(what, estimate, measured):
    print(f"{what}: {estimate >> 20} MiB estimated, {measured >> 20} measured")
    assert 0.8 < estimate / measured < 2


@torch.no_grad()
def peak_of_a_decode(folder, size):
    family = open_family(folder)
    family.encoders_device, settings = torch.device("meta"), family.read_settings(size)
    family.load(torch.float32, torch.device("cpu"), family.checkpoint.empty)
    latents = torch.randn(1, *family.latent_shape(settings))
    decode_batch(family, latents, settings, "float32")
    return peak_of(lambda: decode_batch(family, latents, settings, "float32"))


@pytest.mark.parametrize("model", SIZES)
def test_a_decode(tmp_path, model):
    family = open_family(without_weights(model, tmp_path, frozen_parts_too=True))
    config = ServerConfig.read({"dtype": "float32", "pipeline": SIZES[model]}, {"path": tmp_path})
    estimate = lay_out(family, config, 1, None).holdings()["a decode"]
    vae_class = getattr(diffusers, family.checkpoint.index["vae"][1])
    vae_class.from_config(family.checkpoint.config("vae")).save_pretrained(tmp_path / "vae")
    # After a CPU engine has run in a process, its heap keeps freed memory, and the peak would count those holes.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        measured = fresh_process.submit(peak_of_a_decode, tmp_path, SIZES[model]).result()
    assert_near(f"{model}, a decode", estimate, measured)


@pytest.mark.parametrize("model", SIZES)
def test_a_pass(tmp_path, model):
    settings = UNGUIDED | SIZES[model] | {"height": 512, "width": 512, "output_type": "latent"}
    given = {"dtype": "float32", "pipeline": settings}
    folder = build_two_blocks(model, tmp_path, at_real_width=True)
    estimate = lay_out(open_family(folder), ServerConfig.read(given, {"path": folder}), 1, None).holdings()["a pass"]
    with BlockingServer(given, {"path": folder}) as server:
        request = server.tokenize("a fox") | {"request_id": "a"}
        server.generate(**request, sampling_params={"height": 32, "width": 32})
        assert_near(f"{model}, a pass", estimate, peak_of(lambda: server.generate(**request)))

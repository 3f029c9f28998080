"""Sequence parallelism on two ranks, with odd counts of tokens and of heads, against one rank and against diffusers."""

import uuid

import psutil
import pytest
import torch
from peft import LoraConfig
from PIL import Image

from omni_rollout import InputError, ReplayCheck, compute_log_probs
from omni_rollout.server.blocking import BlockingServer
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tiny.size import Size
from tests.e2e.support import LONG, assert_same_sample, disturb, generate_together, start_and_step

pytestmark = pytest.mark.skipif(torch.accelerator.device_count() == 1, reason="two ranks need two devices, or none")

ODD = {"height": 48, "width": 80, "num_inference_steps": 4, "max_sequence_length": 64, "logprobs": True, "seed": 1}
GUIDED = {"guidance_scale": 3, "true_cfg_scale": 3}
SETTINGS = {
    "qwen-image": GUIDED,
    "qwen-image-edit-plus": GUIDED | {"condition_pixels": 64 * 64},
    "flux": GUIDED,
    "z-image": GUIDED,
    "wan": GUIDED | {"num_frames": 9},
    "wan-ti2v": GUIDED | {"num_frames": 9, "height": 96, "width": 160},
    "ltx2": GUIDED | {"num_frames": 17, "height": 96, "width": 160},
    "minimax-h3": {"num_frames": 22, "height": 96, "width": 160},
}
TEXTS = ["a fox", "a red fox!", "two boats on a lake"]


def families(usual):
    return [pytest.param(name, marks=[] if name == usual else [pytest.mark.slow]) for name in SETTINGS]


def sent(server, family, text, from_images=("qwen-image-edit-plus", "wan-ti2v"), **settings):
    images = [Image.radial_gradient("L").convert("RGB")] * (family in from_images)
    arguments = server.tokenize(text, None if family == "minimax-h3" else " ", images)
    return arguments | {"sampling_params": ODD | SETTINGS[family] | settings, "request_id": uuid.uuid4().hex}


def train(check, *servers):
    """A full update, and then a LoRA."""
    for part, transformer in check.transformers.items():
        disturb(transformer.parameters())
        for server in servers:
            server.update_weights(transformer.state_dict(), component=part)
        transformer.add_adapter(LoraConfig(r=2, lora_alpha=6, target_modules="all-linear"))
        disturb(weight for name, weight in transformer.named_parameters() if "lora_B" in name)
        for server in servers:
            server.update_weights(transformer, component=part)


@pytest.mark.parametrize("family", families("qwen-image"))
def test_two_ranks_sample_what_one_does(tmp_path, family):
    folder = build_tiny_model(family, tmp_path, Size(heads=3))
    check = ReplayCheck(folder)
    with (
        BlockingServer({"dtype": "float32", "ulysses_degree": 2}, {"path": folder}) as server,
        BlockingServer({"dtype": "float32"}, {"path": folder}) as alone,
    ):
        assert len(server.collective_rpc("ping")) == 2
        train(check, server, alone)
        server.sleep()
        server.wake_up()
        requests = [sent(server, family, text) for text in TEXTS]
        for output, request in zip(generate_together(server, requests), requests, strict=True):
            assert check(output, **request).cause is None
            assert_same_sample(output, alone.generate(**request))

        long = sent(server, family, TEXTS[0], **LONG | {"num_inference_steps": 102})
        running = start_and_step(server, long)
        server.cancel()
        server.resume()
        assert_same_sample(server.generate(**long, resume_from=running.result().partial), alone.generate(**long))
        workers = [psutil.Process(pid) for pid in server.collective_rpc("ping")]
        workers[1].suspend()
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.parametrize("family", families("wan-ti2v"))
def test_exact_mode_gives_the_log_probs_of_a_trainer_on_one_rank(tmp_path, family):
    folder = build_tiny_model(family, tmp_path, Size(heads=3))
    check = ReplayCheck(folder, dtype="bfloat16")
    options = {"omni_rollout": {"exact_batch": 2}, "vllm_omni": {"ulysses_degree": 2}}
    with BlockingServer({"tensor_model_parallel_size": 2, "engine_kwargs": options}, {"path": folder}) as server:
        train(check, server)
        request = sent(server, family, TEXTS[1], sde_window_size=2, sde_window_range=(1, 3))
        samples = server.generate_group(**request, n=2).samples()
        assert server.get_stats()["exact_passes"] >= 2
    theirs = torch.stack([compute_log_probs(folder, check.transformers, samples, step).cpu() for step in range(2)], 1)
    print(f"{family}: {(gap := (theirs - torch.stack([x.log_probs for x in samples])).abs().max()):.1e}")
    assert gap <= 1e-6


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("family", ["qwen-image", "wan", "wan-ti2v"])
def test_compiled_blocks_replay_and_compile_nothing_late(tmp_path, family):
    folder = build_tiny_model(family, tmp_path, Size(heads=3))
    check, pipeline = ReplayCheck(folder), ODD | SETTINGS[family]
    config = {"dtype": "float32", "ulysses_degree": 2, "engine_kwargs": {"omni_rollout": {"compile_on_cpu": True}}}
    config["pipeline"] = {key: value for key, value in pipeline.items() if key not in ("logprobs", "seed")}
    with BlockingServer(config, {"path": folder}) as server:
        train(check, server)
        # From text, as verl-omni trains TI2V. The launch does not compile for an optional image.
        requests = [sent(server, family, text, from_images=()) for text in TEXTS]
        for output, request in zip(generate_together(server, requests), requests, strict=True):
            assert check(output, **request).cause is None
        stats = server.get_stats()
    assert stats["compiled_graphs"] > 0
    assert (stats["late_compiles"], stats["eager_blocks"]) == (0, 0)


@pytest.mark.slow
@pytest.mark.skipif(0 < torch.accelerator.device_count() < 4, reason="four ranks need four devices, or none")
def test_it_works_beside_tensor_parallelism(tmp_path):
    folder = build_tiny_model("qwen-image", tmp_path, Size(heads=6))
    check, options = ReplayCheck(folder), {"vllm_omni": {"ulysses_degree": 2}}
    config = {"dtype": "float32", "tensor_model_parallel_size": 4, "engine_kwargs": options}
    with BlockingServer(config, {"path": folder}) as server:
        assert len(server.collective_rpc("ping")) == 4
        train(check, server)
        requests = [sent(server, "qwen-image", text) for text in TEXTS]
        for output, request in zip(generate_together(server, requests), requests, strict=True):
            assert check(output, **request).cause is None


@pytest.mark.parametrize("family", ["sd3", "flux2-klein"])
def test_a_family_without_it_is_refused_by_name(tmp_path, family):
    model = {"path": build_tiny_model(family, tmp_path)}
    with pytest.raises(InputError, match="Pipeline has no sequence par"), BlockingServer({"ulysses_degree": 2}, model):
        pass

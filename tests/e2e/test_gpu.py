"""What only a GPU has: compiled blocks, half-precision kernels, CUDA IPC, and memory that sleep unmaps."""

import pytest
import ray
import torch

from omni_rollout import push_weights
from omni_rollout.api.config import ServerConfig
from omni_rollout.api.request import Request
from omni_rollout.diffusion.job import DiffusionJobMaker
from omni_rollout.diffusion.loop.denoiser import Denoiser
from omni_rollout.pipelines.registry import open_family
from omni_rollout.pipelines.requests import tokenize_prompts
from omni_rollout.server.blocking import BlockingServer
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tiny.size import Size
from omni_rollout.tokens.replay import TokenReplayCheck
from tests.e2e.selftest.support import selftest
from tests.e2e.support import SMALL, disturb, request
from tests.e2e.tokens.support import IMAGE, TokenRemote
from tests.sounds import sound

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

# The real models' head width, so that the engine chooses the kernels that it would for them.
SIZE = Size(layers=2, heads=4, head_width=128)

RECIPES = {
    "qwen-image": ["qwen_image_flow_grpo_exact"],
    "qwen-image-edit": ["qwen_image_flow_grpo", "--model=Qwen/Qwen-Image-Edit-2511", "max_sequence_length=2048"],
    "sd3": ["sd35_flow_grpo"],
    "flux": ["flux_mix_grpo"],
    "z-image": ["z_image_flow_grpo"],
    "flux2-klein": ["flux2_klein_flow_grpo"],
    "wan": ["wan22_dance_grpo"],
    "wan-i2v": ["wan22_i2v_dance_grpo"],
    "ltx2": ["ltx2_flow_grpo"],
    "minimax-h3": ["minimax_h3_diffusion_nft"],
}


@pytest.mark.parametrize("family", RECIPES)
def test_the_default_engine_replays_through_a_sync_an_adapter_and_sleep(tmp_path, family):
    """The self-test, at the real width. Its speed is printed, and not judged here."""
    _, _, checks = selftest(tmp_path, "--config", *RECIPES[family])
    assert {name for name, check in checks.items() if check["status"] != "pass"} <= {"speed"}
    assert checks["speed"]["figures"]


def test_the_thinker_replays_with_its_experts_through_a_sync_and_sleep(ray_cluster, tmp_path):
    folder = build_tiny_model("qwen-omni", tmp_path, SIZE)
    config = {"gpu_memory_utilization": 0.1, "max_model_len": 1024, "enable_rollout_routing_replay": True}
    server = TokenRemote.launch(config | {"engine_kwargs": {"vllm_omni": {"output_mode": "ar"}}}, folder)
    check = TokenReplayCheck(folder, dtype="bfloat16")
    prompt = server.tokenize("Is <audio> in <image>?", None, IMAGE, [sound(20_001)])
    disturb(check.policy.parameters())
    stale = check(server.write(prompt), **prompt)
    server.sleep()
    server.wake_up(tags=["weights"])
    push_weights(server.handle, check.policy)
    server.wake_up(tags=["kv_cache"])
    output = server.write(prompt)
    fresh = check(output, **prompt)
    print(f"qwen-omni: the gap was {stale.gap:.1e} before the sync, and {fresh.gap:.1e} after it")
    assert fresh.cause is None
    assert fresh.gap < stale.gap / 3
    assert output.routed_experts.shape == (output.extra_fields["num_prompt_tokens"] + len(output.token_ids) - 1, 2, 2)
    assert (output.routed_experts[..., 0] != output.routed_experts[..., 1]).all()
    server.shutdown()
    ray.kill(server.handle)


def test_a_second_launch_in_one_process_finds_the_memory_pool_empty(tiny_qwen):
    for _ in range(2):
        with BlockingServer({"enforce_eager": True}, {"path": tiny_qwen}) as server:
            assert server.generate(**request(server)).stop_reason == "completed"


@torch.inference_mode()
def test_the_loops_own_part_of_a_step_never_waits_for_the_device(tiny_qwen, monkeypatch):
    family, config = open_family(tiny_qwen), ServerConfig.read({}, {"path": tiny_qwen})
    family.load(torch.bfloat16, torch.device("cuda"), lambda part: torch.nn.Identity())
    monkeypatch.setattr(family, "predict", lambda transformer, latents, *_: latents.cos())
    sent = Request(**tokenize_prompts(family, "a red fox", " "), sampling_params=SMALL | {"output_type": "latent"})
    denoiser = Denoiser(family, config.options, 4096)
    runs = [denoiser.begin(job) for job in DiffusionJobMaker(family, config, 1).group(sent, 4, ())]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(SMALL["num_inference_steps"]):
            denoiser.step(runs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [(run.error, run.sample.finished) for run in runs] == [(None, True)] * 4

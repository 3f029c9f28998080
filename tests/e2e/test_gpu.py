"""What only a GPU has: compiled blocks, half-precision kernels, CUDA IPC, and memory that sleep unmaps."""

import asyncio

import pytest
import ray
import torch
from peft import LoraConfig
from PIL import Image
from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightSender

from omni_rollout import ReplayCheck, push_weights
from omni_rollout.api.config import ServerConfig
from omni_rollout.api.request import Request
from omni_rollout.diffusion.denoiser import Denoiser
from omni_rollout.diffusion.job import DiffusionJobMaker
from omni_rollout.pipelines.registry import open_family
from omni_rollout.pipelines.requests import tokenize_prompts
from omni_rollout.server.blocking import BlockingServer
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tiny.size import Size
from omni_rollout.tokens.replay import TokenReplayCheck
from tests.e2e.support import SMALL, Remote, disturb, generate_together, request
from tests.e2e.tokens.support import IMAGE, TokenRemote
from tests.sounds import sound

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

# The real models' head width, so that the engine chooses the kernels that it would for them.
SIZE = Size(layers=2, heads=4, head_width=128)


FRAMES = {"wan": 5, "wan-i2v": 5, "ltx2": 9, "minimax-h3": 22}


@pytest.mark.parametrize("family", ["qwen-image", "qwen-image-edit", "sd3", "flux", "z-image", "flux2-klein", *FRAMES])
def test_the_default_engine_replays_through_a_sync_an_adapter_and_sleep(ray_cluster, tmp_path, family):
    folder = build_tiny_model(family, tmp_path, SIZE)
    server, check = Remote.launch({}, folder), ReplayCheck(folder, dtype="bfloat16")
    images = [Image.effect_noise((90, 70), 60)] if family in ("qwen-image-edit", "wan-i2v") else None
    settings = SMALL | {"guidance_scale": 3, "num_frames": FRAMES.get(family, 1), "condition_pixels": 4096}
    settings |= {"guidance_scale": 1, "true_cfg_scale": 1, "sde_window_range": (0, 3)} if family == "minimax-h3" else {}
    requests = [
        server.tokenize(text, " ", images) | {"sampling_params": settings, "request_id": text}
        for text in ("a red fox", "two boats on a calm lake")
    ]

    def replays():
        outputs = generate_together(server, requests)
        return [check(output, **sent) for output, sent in zip(outputs, requests, strict=True)]

    def sync_while_asleep():
        stale = replays()
        server.sleep()
        push_weights(server.handle, check.transformer, component="transformer")
        server.wake_up()
        fresh = replays()
        gaps = [max(replay.gap for replay in each) for each in (stale, fresh)]
        print(f"{family}: the gap was {gaps[0]:.1e} before the sync, and {gaps[1]:.1e} after it")
        assert [replay.cause for replay in fresh] == [None, None]
        # Stale weights can hide under half precision's tolerance.
        assert gaps[1] < gaps[0] / 3

    disturb(check.transformer.parameters())
    sync_while_asleep()
    check.transformer.add_adapter(LoraConfig(r=8, lora_alpha=64, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    for seed in range(2):
        disturb((weight for name, weight in check.transformer.named_parameters() if "lora_B" in name), seed)
        sync_while_asleep()
    server.shutdown()
    ray.kill(server.handle)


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


def test_sleep_unmaps_the_weights_and_verls_sender_uses_cuda_ipc(ray_cluster, tmp_path):
    folder = build_tiny_model("qwen-image", tmp_path, Size(layers=2, heads=16, head_width=128, text_width=2048))
    server, check = Remote.launch({"dtype": "float32", "enforce_eager": True}, folder), ReplayCheck(folder)
    weights, sent = check.transformer.state_dict(), request(server)
    server.generate(**sent)
    size, free = sum(tensor.nbytes for tensor in weights.values()), torch.cuda.mem_get_info()[0]
    server.sleep()
    freed = torch.cuda.mem_get_info()[0] - free
    print(f"sleep freed {freed / 2**20:.0f} MiB, with a transformer of {size / 2**20:.0f} MiB")
    encoder = sum(file.stat().st_size for file in folder.glob("text_encoder/*.safetensors"))
    assert freed > size + 0.8 * encoder

    for weight in weights.values():
        weight.mul_(1.1)
    # Some tensors are larger than this bucket, and so travel by handles of their own.
    sender = BucketedWeightSender(f"ipc://{server.get_sync_link().path(0)}", bucket_size_mb=32)
    update = server.submit("collective_rpc", "update_weights_from_ipc")
    asyncio.run(sender.async_send_weights(iter(weights.items())))
    assert update.result()["bytes"] == size
    server.wake_up()
    output = server.generate(**sent)
    assert check(output, **sent).cause is None
    assert not ReplayCheck(folder)(output, **sent).ok
    assert push_weights(server.handle, weights)["fingerprint"] == update.result()["fingerprint"]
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

import base64
import io
import pickle

import httpx
import numpy as np
import pytest
import torch
from PIL import Image

from omni_rollout import InputError, RolloutError
from tests.e2e.support import LONG, Counts, assert_same_sample, disturb, generate_together, request, start_and_step

TRAINER_KEYS = {
    **{"height": 64, "width": 64, "num_inference_steps": 10, "output_type": "image", "true_cfg_scale": 1.0},
    **{"guidance_scale": None, "max_sequence_length": 512, "num_frames": 1, "frame_rate": 24.0, "noise_level": 1.0},
    **{"sde_type": "sde", "sde_window_size": None, "sde_window_range": None, "sample_strategy": "random"},
    **{"iters_per_group": 1, "sde_window_seed": 0, "aspect_ratio": None, "video_flow_shift": 12.0},
    **{"sde_contiguous": True, "logprobs": True, "seed": 2**63 - 1, "global_steps": 7},
}


def test_the_output_is_the_contracts(server):
    sent = request(server, sde_window_size=2)
    output = server.generate(**sent)
    fields, length = output.extra_fields, len(sent["prompt_ids"]) - 34
    assert (output.stop_reason, output.num_preempted, fields["truncated"]) == ("completed", 0, False)
    assert (output.diffusion_output.shape, output.diffusion_output.dtype) == ((3, 64, 64), torch.float32)
    assert 0 <= output.diffusion_output.min() < output.diffusion_output.max() <= 1
    assert output.log_probs.shape == fields["all_timesteps"].shape == (2,)
    assert (fields["all_latents"].shape, fields["all_latents"].dtype) == ((3, 16, 64), torch.float32)
    assert fields["prompt_embeds_mask"].equal(torch.ones(length, dtype=torch.int64))
    assert len(fields["prompt_embeds"]) == length
    assert len(fields["negative_prompt_embeds"]) == len(fields["negative_prompt_embeds_mask"]) < length


def test_an_output_holds_only_its_own_bytes(server):
    for output in generate_together(server, [request(server, seed=seed) for seed in range(4)]):
        values = [output.diffusion_output, output.log_probs, *output.extra_fields.values()]
        for tensor in filter(torch.is_tensor, values):
            assert tensor.untyped_storage().nbytes() == tensor.nbytes
            assert not tensor.is_inference()


def test_every_key_that_the_trainer_sends_is_accepted(server, check):
    sent = request(server) | {"sampling_params": TRAINER_KEYS}
    output = server.generate(**sent, image_data=None, video_data=None, extra_prompt_ids=None, priority=0)
    assert output.extra_fields["negative_prompt_embeds"] is None
    assert len(output.log_probs) == 9
    assert check(output, **sent).ok
    nothing_set = dict.fromkeys(TRAINER_KEYS) | {"height": 64, "width": 64}
    assert server.generate(**sent | {"sampling_params": nothing_set}).log_probs is None


@pytest.mark.parametrize("form", [tuple, torch.tensor, np.array, lambda ids: {"input_ids": torch.tensor([ids])}])
def test_token_ids_come_in_any_form(server, form):
    sent = request(server)
    assert_same_sample(server.generate(**sent | {"prompt_ids": form(sent["prompt_ids"])}), server.generate(**sent))


def test_unlike_requests_share_passes_and_each_replays(server, check):
    requests = [
        request(server, sde_type="sde", noise_level=1.2, sde_window_size=2),
        request(server, "two boats", sde_type="cps", noise_level=0.8, sde_window_size=3, seed=2),
        request(server, "a big oak", None, sde_type="dance_sde", noise_level=0.3, num_inference_steps=9, seed=3),
        request(server, height=96, true_cfg_scale=5.0, algorithm="mix_grpo", sde_window_size=2, global_steps=3),
    ]
    counts = Counts(server)
    outputs = generate_together(server, requests)
    assert counts["forward_rows"] > 1.5 * counts["forward_passes"]
    for output, sent in zip(outputs, requests, strict=True):
        assert check(output, **sent).cause is None
        assert_same_sample(output, server.generate(**sent))


def test_the_replay_check_says_what_differs(server, check):
    sent = request(server)
    output = server.generate(**sent)
    assert check(output, **request(server, "a red box")).cause.startswith("prompt embeddings")
    shifted = pickle.loads(pickle.dumps(output))
    shifted.extra_fields["all_timesteps"] += 0.25
    assert check(shifted, **sent).cause.startswith("schedule")
    shifted.extra_fields["all_timesteps"] = output.extra_fields["all_timesteps"].roll(1)
    assert not check(shifted, **sent).ok
    disturb(check.transformer.parameters())
    assert check(output, **sent).cause.startswith("weights")
    del output.extra_fields["weights_fingerprint"]
    assert check(output, **sent).cause.startswith("prediction")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sampling_params": {"noise_levl": 1}}, "noise_levl: unknown key; did you mean 'noise_level'"),
        ({"prompt_ids": []}, "prompt_ids: is empty"),
        ({"prompt_ids": [1] * 34}, "prompt_ids: has 34 tokens and needs 35"),
        ({"prompt_ids": [1] * 547}, "prompt_ids: has 547 tokens, over the limit of 546"),
        ({"prompt_ids": [10**7] * 40}, "prompt_ids: token id 10000000 is outside"),
        ({"prompt_ids": "a red fox"}, "prompt_ids: must be a sequence of token ids"),
        ({"negative_prompt_ids": [-1] * 40}, "negative_prompt_ids: token id -1"),
        ({"sampling_params": {"height": 70}}, "height: 70 is not a multiple of 16"),
        ({"sampling_params": {"height": 8192, "width": 8192}}, "over max_sample_tokens"),
        ({"sampling_params": {"num_inference_steps": 1}}, "num_inference_steps"),
        ({"sampling_params": {"num_inference_steps": 4, "sde_window_size": 2}}, r"\[0, 5\) .*num_inference_steps=4"),
        ({"sampling_params": {"true_cfg_scale": float("nan")}}, "true_cfg_scale"),
        ({"sampling_params": {"noise_level": 0, "logprobs": True}}, "noise_level: must be above 0"),
        ({"audio_data": [np.zeros(4)]}, "audio_data"),
        ({"request_id": ""}, "request_id"),
    ],
)
def test_bad_input_is_refused_and_its_neighbour_finishes(server, change, message):
    neighbour = server.submit("generate", **request(server))
    with pytest.raises(InputError, match=message):
        server.generate(**request(server) | change)
    assert neighbour.result().stop_reason == "completed"


def test_a_request_id_in_flight_is_refused(server):
    sent = request(server, **LONG)
    first = start_and_step(server, sent)
    with pytest.raises(RolloutError, match=r"request_id: .* already in flight"):
        server.generate(**sent)
    assert first.result().stop_reason == "completed"


def test_truncation_is_opt_in_and_marked(server, check):
    sent = request(server, "a long prompt " * 10, max_sequence_length=16, truncate_prompt=True)
    output = server.generate(**sent)
    assert (len(output.extra_fields["prompt_embeds"]), output.extra_fields["truncated"]) == (16, True)
    assert check(output, **sent).ok


def test_latents_come_instead_of_the_image_or_beside_it(server):
    latent, both = (server.generate(**request(server, output_type=kind)) for kind in ("latent", "both"))
    assert (latent.diffusion_output.shape, latent.diffusion_output.dtype) == ((16, 64), torch.float32)
    torch.testing.assert_close(both.extra_fields["latents_clean"], latent.diffusion_output)
    assert both.diffusion_output.shape == (3, 64, 64)


@pytest.mark.parametrize("algorithm", ["diffusion_nft", "dpo"])
def test_algorithms_without_a_trajectory_get_the_clean_latent(server, algorithm):
    output = server.generate(**request(server, algorithm=algorithm))
    noiseless = server.generate(**request(server, noise_level=0, logprobs=False, output_type="latent"))
    assert output.log_probs is None
    assert "all_latents" not in output.extra_fields
    assert ("train_timesteps" in output.extra_fields) == (algorithm == "diffusion_nft")
    torch.testing.assert_close(output.extra_fields["latents_clean"], noiseless.diffusion_output)


def test_validation_can_leave_the_trajectory_out(server):
    output = server.generate(**request(server, trajectory=False, noise_level=0, logprobs=False))
    assert not {"all_latents", "all_timesteps"} & output.extra_fields.keys()
    assert output.diffusion_output.shape == (3, 64, 64)


def test_settings_reach_the_worker_and_engine_kwargs_win(server):
    names = "max_num_seqs", "enforce_eager", "step_execution"
    [settings] = server.collective_rpc("engine_settings", args=names)
    assert [settings[name] for name in names] == [24, True, True]


def test_the_openai_app_is_served_on_loopback(server):
    host, port = server.get_server_address()
    assert host == "127.0.0.1"
    with httpx.Client(base_url=f"http://{host}:{port}", trust_env=False, timeout=300) as client:
        assert client.get("/health").status_code == 200
        assert len(client.get("/v1/models").json()["data"]) == 1
        body = {"prompt": "a red fox", "size": "96x64", "num_inference_steps": 2}
        [picture] = client.post("/v1/images/generations", json=body).json()["data"]
    assert Image.open(io.BytesIO(base64.b64decode(picture["b64_json"]))).size == (96, 64)


def test_a_request_without_a_step_takes_the_servers(server):
    sliding = {"sample_strategy": "progressive", "sde_window_size": 1, "share_start": True}
    named = {step: server.generate(**request(server, global_steps=step, **sliding)) for step in (0, 3)}
    server.set_global_steps(3)
    try:
        lone = server.generate(**request(server, **sliding), requested_outputs=None)
        [grouped] = server.generate_group(**request(server, global_steps=None, **sliding)).samples()
        assert_same_sample(server.generate(**request(server, global_steps=0, **sliding)), named[0])
    finally:
        server.set_global_steps(None)
    for output in (lone, grouped):
        assert_same_sample(output, named[3])
    assert lone.extra_fields["all_timesteps"] < named[0].extra_fields["all_timesteps"]

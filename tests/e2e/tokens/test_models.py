"""Token rollouts on published models, and on engines that each need a launch of their own."""

import base64
import copy
import io
from concurrent.futures import ThreadPoolExecutor

import peft
import psutil
import pytest
import ray
import torch
import transformers
from PIL import Image, ImageDraw

from omni_rollout import InputError, RolloutPool, RolloutServer, UnavailableError
from omni_rollout.server.blocking import BlockingServer
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tokens.replay import TokenReplayCheck

pytestmark = pytest.mark.slow

SAMPLED = {"temperature": 0.7, "seed": 1, "max_tokens": 24, "logprobs": True}
GREEDY = {**SAMPLED, "temperature": 0, "ignore_eos": True}


def launch(model, options=None, **config):
    engine = {"vllm_omni": {"output_mode": "ar", "max_model_len": 1024, **(options or {})}}
    return BlockingServer({"dtype": "float32", "engine_kwargs": engine, **config}, {"path": str(model)})


def red_disc():
    image = Image.new("RGB", (200, 100), "white")
    ImageDraw.Draw(image).ellipse((60, 10, 140, 90), "red")
    return image


def gap(server, check, prompt):
    output = server.generate(**prompt, sampling_params=SAMPLED, request_id="gap")
    replay = check(output, **prompt)
    print(f"gap {replay.gap:.1e} over {len(output.token_ids)} tokens: {output.extra_fields['text']!r}")
    return replay.gap


def resumes_exactly(server, prompt):
    whole = server.generate(**prompt, sampling_params=GREEDY, request_id="whole")
    before = server.get_stats()["generated_tokens"]
    call = server.submit("generate", **prompt, sampling_params=GREEDY, request_id="cut")
    while server.get_stats()["generated_tokens"] < before + 3 and not call.done():
        pass
    server.cancel()
    server.resume()
    assert 0 < len(call.result().token_ids) < len(whole.token_ids)
    return server.generate(**prompt, request_id="rest", resume_from=call.result().partial).token_ids == whole.token_ids


def with_lora(policy):
    torch.manual_seed(0)
    adapted = peft.get_peft_model(copy.deepcopy(policy), peft.LoraConfig(r=2, target_modules="all-linear"))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.01)
    return adapted


def test_smollm2():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    check = TokenReplayCheck(model)
    with launch(model) as server:
        prompt = server.tokenize("Why is the sky blue?")
        assert gap(server, check, prompt) < 1e-4
        assert resumes_exactly(server, prompt)
        with pytest.raises(InputError, match="image_data"):
            server.generate(**prompt, image_data=red_disc(), request_id="image")

        ids = prompt["prompt_ids"]
        beams = server.beam_search(ids, {"beam_width": 2, "max_tokens": 6}, "beams")
        expected = check.policy.generate(torch.tensor([ids]), num_beams=2, num_return_sequences=2, max_new_tokens=6)
        assert [beam.token_ids for beam in beams] == expected[:, len(ids) :].tolist()

        # Its embedding and its head are one tensor.
        check.policy.lm_head.weight.data *= 0.9
        server.sleep()
        server.update_weights(check.policy)
        server.wake_up()
        assert gap(server, check, prompt) < 1e-4


def test_smolvlm():
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    check, options = TokenReplayCheck(model), {"mm_processor_kwargs": {"size": {"longest_edge": 1024}}}
    with launch(model) as server:
        assert gap(server, check, server.tokenize("Why is the sky blue?")) < 1e-4
        prompt = server.tokenize("Describe the picture.", None, red_disc()) | options
        assert gap(server, check, prompt) < 1e-4
        assert resumes_exactly(server, prompt)

        encoded = io.BytesIO()
        red_disc().save(encoded, "PNG")
        url = "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Describe the picture."}]
        rendered = server.render({"messages": [{"role": "user", "content": content}], **GREEDY, **options})
        expected = server.generate(**prompt, sampling_params=GREEDY, request_id="direct").token_ids
        assert server.generate(rendered, request_id="rendered").token_ids == expected
        expanded = prompt | {"prompt_ids": rendered["token_ids"]}
        assert server.generate(**expanded, sampling_params=GREEDY, request_id="expanded").token_ids == expected
        # vLLM's own renderer leaves out the mask, which this model needs.
        assert not all(rendered["features"]["mm_placeholders"]["image"][0].pop("is_embed"))
        assert server.generate(rendered, request_id="no mask").token_ids == expected

        with pytest.raises(InputError):
            server.generate(**prompt | {"mm_processor_kwargs": {"do_image_splitting": False}}, request_id="fatal")
        adapted = with_lora(check.policy)
        server.update_weights(check.policy)
        server.update_weights(adapted)
        assert gap(server, TokenReplayCheck(model, policy=adapted), prompt) < 1e-4


def test_encode_matches_transformers():
    model = "sentence-transformers/all-MiniLM-L6-v2"
    with launch(model, {"runner": "pooling", "max_model_len": 256}) as server:
        prompts = [server.tokenize(text)["prompt_ids"] for text in ("A red disc.", "A longer text about a lighthouse.")]
        calls = [server.submit("encode", ids, request_id=str(ids)) for ids in prompts]
        reference = transformers.AutoModel.from_pretrained(model)
        for ids, call in zip(prompts, calls, strict=True):
            mean = reference(torch.tensor([ids])).last_hidden_state[0].mean(0)
            torch.testing.assert_close(call.result(), mean / mean.norm(), atol=1e-5, rtol=0)
        with pytest.raises(InputError, match="pooling model"):
            server.generate(prompts[0], request_id="generate")
        with pytest.raises(InputError, match="pooling_params"):
            server.encode(prompts[0], {"task": "classify"}, "classify")


def test_two_ranks_start_empty_and_take_weights_and_a_lora(tmp_path):
    model = build_tiny_model("qwen-vl", tmp_path)
    check = TokenReplayCheck(model)
    with launch(model, tensor_model_parallel_size=2, load_format="dummy") as server:
        prompt = server.tokenize("What is this?", None, red_disc())
        with pytest.raises(UnavailableError, match="dummy"):
            server.generate(**prompt, request_id="early")
        report = server.update_weights(check.policy)
        assert (report["missing"], report["unchecked"]) == (0, 0)
        assert gap(server, check, prompt) < 1e-4
        adapted = with_lora(check.policy)
        server.update_weights(adapted)
        assert gap(server, TokenReplayCheck(model, policy=adapted), prompt) < 1e-4 < gap(server, check, prompt)


def test_the_pool_continues_cancelled_work_under_new_weights(ray_cluster, tmp_path):
    model = build_tiny_model("qwen-vl", tmp_path)
    config = {"dtype": "float32", "engine_kwargs": {"vllm_omni": {"output_mode": "ar"}}}
    with RolloutPool(config, {"path": str(model)}, replicas=1) as pool, ThreadPoolExecutor(1) as thread:
        request = pool.tokenize("What is this?", None, red_disc()) | {"sampling_params": GREEDY | {"max_tokens": 200}}
        (whole,) = pool.generate([request])
        running = thread.submit(pool.generate, [request])
        while ray.get(pool.servers[0].get_stats.remote())["generated_tokens"] < 203 and not running.done():
            pass
        pool.cancel()
        pool.update_weights(str(model))
        pool.resume()
        (resumed,) = running.result()
    assert resumed.token_ids == whole.token_ids
    assert [span["policy_version"] for span in resumed.extra_fields["policy_spans"]] == [0, 1]


def test_bfloat16_replays_and_a_killed_actor_takes_its_engine_along(ray_cluster, tmp_path):
    model = build_tiny_model("qwen-vl", tmp_path)
    actor = ray.remote(RolloutServer).remote({"engine_kwargs": {"vllm_omni": {"output_mode": "ar"}}}, {"path": model})
    ray.get(actor.launch_server.remote())
    prompt = ray.get(actor.tokenize.remote("What is this?", None, red_disc()))
    output = ray.get(actor.generate.remote(**prompt, sampling_params=SAMPLED, request_id="a"))
    assert TokenReplayCheck(model, dtype="bfloat16")(output, **prompt).ok
    (worker,) = map(psutil.Process, ray.get(actor.collective_rpc.remote("ping")))
    ray.kill(actor)
    psutil.wait_procs([worker], timeout=20)
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE

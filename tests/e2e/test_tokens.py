"""Token rollouts on a tiny Qwen2.5-VL, through one Ray actor on vLLM's real engine. The last test ends it."""

import base64
import copy
import io
import itertools
import json
import os
import re
import signal
import time
import uuid
from pathlib import Path

import httpx
import numpy as np
import peft
import pytest
import ray
import torch
import transformers
from fastapi.testclient import TestClient
from PIL import Image

from omni_rollout import EngineError, InputError, RolloutServer, UnavailableError, WeightSyncError, push_weights
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tokens.replay import TokenReplayCheck

# Prefill comes in chunks of 64 tokens, and the cache holds 1,536, so that chunking and preemption both happen.
ENGINE = {"output_mode": "ar", "max_model_len": 1024, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 48}
CONFIG = {"dtype": "float32", "engine_kwargs": {"vllm_omni": ENGINE}}
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 84, 112, 3), dtype=np.uint8)
IMAGE, OTHER_IMAGE = Image.fromarray(PIXELS[0]), Image.fromarray(PIXELS[1, :56, :56])
SAMPLED = {"temperature": 0.7, "seed": 1, "max_tokens": 12, "ignore_eos": True, "logprobs": True}
GREEDY = {**SAMPLED, "temperature": 0}
LONG = 64


class Client:
    """Blocking calls, which raise the server's own error."""

    def __init__(self, actor):
        self.actor = actor

    def __getattr__(self, method):
        def call(*args, **kwargs):
            try:
                return ray.get(getattr(self.actor, method).remote(*args, **kwargs))
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None

        return call

    def start(self, prompt, **settings):
        return self.actor.generate.remote(**prompt, sampling_params=settings, request_id=uuid.uuid4().hex)

    def write(self, prompt, **settings):
        return self.generate(**prompt, sampling_params=SAMPLED | settings, request_id=uuid.uuid4().hex)

    def cut_short(self, start, tokens=3):
        """The result of the call that `start` makes, cancelled once the engine has written some tokens."""
        before = self.get_stats()["generated_tokens"]
        call = start()
        while self.get_stats()["generated_tokens"] < before + tokens:
            assert not ray.wait([call], timeout=0)[0], ray.get(call)
        self.cancel()
        self.resume()
        return ray.get(call)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_tiny_model("qwen-vl", tmp_path_factory.mktemp("qwen-vl"))


@pytest.fixture(scope="module")
def server(ray_cluster, model):
    client = Client(ray.remote(RolloutServer).remote(CONFIG, {"path": str(model)}))
    client.launch_server()
    yield client
    client.shutdown()
    ray.kill(client.actor)


@pytest.fixture(scope="module")
def replay(model):
    return TokenReplayCheck(model)


@pytest.fixture(scope="module")
def processor(model):
    return transformers.AutoProcessor.from_pretrained(model)


@pytest.fixture(scope="module")
def prompts(server, processor):
    clip = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "What happens?"}]}]
    clip_ids = processor.tokenizer.apply_chat_template(clip, add_generation_prompt=True)["input_ids"]
    return {
        "text": server.tokenize("Tell me about the lighthouse, at a length that takes several chunks. " * 2),
        "image": server.tokenize("What is this?", image_data=IMAGE),
        "images": server.tokenize("Is <image> like <image>?", image_data=[IMAGE, OTHER_IMAGE]),
        "video": {"prompt_ids": clip_ids, "video_data": [np.concatenate([PIXELS, PIXELS])]},
        "timed video": {"prompt_ids": clip_ids, "video_data": (PIXELS[:4].repeat(3, 2)[:, :28], {"fps": 2.0})},
    }


def image_part(image):
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    url = "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


CHAT = [{"role": "user", "content": [image_part(IMAGE), {"type": "text", "text": "What is this?"}]}]


@pytest.mark.parametrize("kind", ["text", "image", "images", "video", "timed video"])
def test_log_probs_match_transformers(server, replay, prompts, kind):
    output = server.write(prompts[kind])
    assert (len(output.token_ids), output.stop_reason, output.partial) == (12, "completed", None)
    assert output.extra_fields["finish_reason"] == "length"
    assert replay(output, **prompts[kind]).gap < 1e-4


def test_the_replay_notices_another_image_or_temperature(server, replay, prompts):
    output = server.write(prompts["image"])
    assert replay(output, **prompts["image"] | {"image_data": PIXELS[2]}).cause.startswith("prediction")
    assert replay(output, **prompts["image"] | {"image_data": OTHER_IMAGE}).cause.startswith("prompt")
    output.settings["temperature"] = 1.0
    assert not replay(output, **prompts["image"]).ok


def test_concurrent_requests_each_keep_their_settings(server, replay, prompts):
    variants = [
        {"top_k": 5},
        {"top_p": 0.6, "temperature": 1.3},
        {"min_p": 0.3},
        {"temperature": 0},
        {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": -1.0},
        {"logit_bias": {"7": 5.0}, "min_tokens": 12, "stop_token_ids": [7]},
        {"allowed_token_ids": [3, 4, 5], "blocked_token_ids": [4]},
    ]
    kinds = ["text", "image"] * 4
    calls = [server.start(prompts[kind], **SAMPLED | variant) for kind, variant in zip(kinds, variants, strict=False)]
    outputs = ray.get(calls)
    for kind, output in zip(kinds, outputs, strict=False):
        assert replay(output, **prompts[kind]).ok, output.settings
    assert set(outputs[-1].token_ids) == {3, 5}


def test_seeds_groups_and_n(server, prompts):
    alone = [server.write(prompts["text"], seed=seed).token_ids for seed in (5, 6)]
    assert alone[0] != alone[1]
    group = server.generate_group(**prompts["text"], sampling_params=SAMPLED | {"seed": 5}, request_id="g", n=2)
    for samples in (group.samples(), server.write(prompts["text"], seed=5, n=2).samples()):
        assert [sample.token_ids for sample in samples] == alone
        assert [sample.settings["seed"] for sample in samples] == [5, 6]
    unseeded = server.write(prompts["text"], seed=None)
    assert server.write(prompts["text"], **unseeded.settings).token_ids == unseeded.token_ids


def test_max_tokens_is_the_room_left(server):
    for settings in ({}, {"max_tokens": 5000}):
        output = server.generate([9] * 1020, {"ignore_eos": True, **settings}, "room")
        assert (len(output.token_ids), output.settings["max_tokens"], output.log_probs) == (4, 4, None)


def letters(processor):
    return {"allowed_token_ids": processor.tokenizer.convert_tokens_to_ids(list("bcdfghjkmpqvwxyz"))}


def test_stop_strings_and_guidance(server, prompts, processor):
    text = server.write(prompts["text"], **letters(processor)).extra_fields["text"]
    stopped = server.write(prompts["text"], **letters(processor), stop=text[5:8])
    assert (stopped.extra_fields["text"], stopped.extra_fields["finish_reason"]) == (text[:5], "stop")
    assert len(stopped.token_ids) == len(stopped.log_probs) == 8

    free = {"ignore_eos": False, "max_tokens": 200}
    digits = server.write(prompts["text"], **free, structured_outputs={"regex": r"[0-9]{3}-[a-c]{2}"})
    assert re.fullmatch(r"[0-9]{3}-[a-c]{2}", digits.extra_fields["text"])
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    answer = server.write(prompts["text"], **free, structured_outputs={"json": schema})
    assert json.loads(answer.extra_fields["text"]) in ({"a": 1}, {"a": 2})


@pytest.mark.parametrize("kind", ["images", "video"])
def test_expanded_placeholders_are_not_expanded_again(server, prompts, processor, kind):
    prompt = prompts[kind]
    media = {"images": prompt.get("image_data"), "videos": prompt.get("video_data")}
    expanded = processor(text=processor.decode(prompt["prompt_ids"]), **media)["input_ids"][0]
    assert len(expanded) > len(prompt["prompt_ids"])
    output = server.write(prompt | {"prompt_ids": expanded})
    assert output.extra_fields["num_prompt_tokens"] == len(expanded)
    assert output.token_ids == server.write(prompt).token_ids


def test_streaming(server, prompts):
    whole = server.write(prompts["image"])
    stream = server.actor.generate_stream.remote(**prompts["image"], sampling_params=SAMPLED, request_id="s")
    *chunks, last = map(ray.get, stream)
    assert len(chunks) > 1
    assert [token for chunk in chunks for token in chunk.token_ids] == last.output.token_ids == whole.token_ids
    assert [value for chunk in chunks for value in chunk.log_probs] == last.output.log_probs


def test_bad_requests_are_refused_and_others_go_on(server, prompts, processor):
    bystander = server.start(prompts["text"], **SAMPLED | {"max_tokens": LONG})
    image, pad = prompts["image"], processor.image_token_id
    too_wide = [new for token in image["prompt_ids"] for new in [token] * (30 if token == pad else 1)]
    cases = [
        ("prompt_ids: is empty", {"prompt_ids": []}, {}),
        ("outside the vocabulary", {"prompt_ids": [10**6]}, {}),
        ("leave no room", {"prompt_ids": [1] * 1024}, {}),
        ("did you mean 'temperature'", prompts["text"], {"temprature": 1}),
        ("logit_bias", prompts["text"], {"logit_bias": {10**6: 1}}),
        ("min_tokens", prompts["text"], {"min_tokens": 13}),
        ("leaves no token", prompts["text"], {"allowed_token_ids": [1], "blocked_token_ids": [1]}),
        ("structured_outputs", prompts["text"], {"structured_outputs": {"regex": "(["}}),
        ("image_data: is missing", {"prompt_ids": image["prompt_ids"]}, {}),
        ("lacks a placeholder", prompts["text"] | {"image_data": IMAGE}, {}),
        ("does not fit", image | {"prompt_ids": too_wide}, {}),
        ("between patches", prompts["video"] | {"video_data": (PIXELS, {"fps": 1e-4})}, {}),
        ("audio_data", prompts["text"] | {"audio_data": [1]}, {}),
        ("priority", prompts["text"] | {"priority": 2**70}, {}),
        ("resume_from", prompts["text"] | {"resume_from": {"format_version": 1}}, {}),
    ]
    for message, prompt, settings in cases:
        with pytest.raises(InputError, match=message):
            server.write(prompt, **settings)
    with pytest.raises(InputError, match="needs a pooling model"):
        server.encode([1, 2], request_id="e")
    with pytest.raises(EngineError, match="no_such_method"):
        server.collective_rpc("no_such_method")
    with pytest.raises(EngineError, match="not serializable"):
        server.collective_rpc("get_model")
    assert len(ray.get(bystander).token_ids) == LONG


@pytest.mark.parametrize("kind", ["text", "image"])
def test_generate_for_partial_continues_to_the_uninterrupted_output(server, prompts, kind):
    ids, images, settings = prompts[kind]["prompt_ids"], prompts[kind].get("image_data"), GREEDY | {"max_tokens": LONG}
    whole, whole_log_probs, cancelled = server.generate_for_partial(ids, settings, "whole", images)
    assert (len(whole), cancelled) == (LONG, False)
    first, first_log_probs, cancelled = server.cut_short(
        lambda: server.actor.generate_for_partial.remote(ids, settings, "first", images)
    )
    assert cancelled and 0 < len(first) < LONG
    left = settings | {"max_tokens": LONG - len(first)}
    rest, rest_log_probs, cancelled = server.generate_for_partial(ids + first, left, "rest", images)
    assert (first + rest, cancelled) == (whole, False)
    assert first_log_probs + rest_log_probs == pytest.approx(whole_log_probs, abs=1e-4)


def test_a_cancel_before_or_during_prefill_is_not_lost(server, prompts):
    ids, settings = prompts["image"]["prompt_ids"] + [9] * 500, GREEDY | {"max_tokens": 400}
    for delay in (0, 0.002, 0.01, 0.05):
        server.reset_prefix_cache()
        call = server.actor.generate_for_partial.remote(ids, settings, "early", PIXELS[3])
        time.sleep(delay)
        server.cancel()
        token_ids, log_probs, cancelled = ray.get(call)
        assert cancelled and len(token_ids) == len(log_probs) < 400
        assert server.generate_for_partial(ids, settings, "closed", PIXELS[3]) == ([], [], True)
        with pytest.raises(UnavailableError, match="aborted"):
            server.beam_search([1], {"beam_width": 2}, "closed")
        server.resume()


def test_a_partial_resumes_to_the_whole_completion(server, prompts, model):
    prompt, settings = prompts["image"], SAMPLED | {"max_tokens": LONG, "n": 2}
    whole, before = server.write(prompt, **settings), server.get_status()["policy_version"]
    cut = server.cut_short(lambda: server.start(prompt, **settings), tokens=6)
    assert cut.stop_reason == "aborted" and 0 < len(cut.token_ids) < LONG
    partial = json.loads(json.dumps(cut.partial))
    with pytest.raises(InputError, match="another prompt"):
        server.write(prompt | {"image_data": PIXELS[2], "resume_from": partial})
    server.update_weights(str(model))
    resumed = server.write(prompt | {"resume_from": partial})
    assert [sample.token_ids for sample in resumed.samples()] == [sample.token_ids for sample in whole.samples()]
    assert resumed.log_probs == pytest.approx(whole.log_probs, abs=1e-4)
    assert (resumed.extra_fields["text"], resumed.num_preempted) == (whole.extra_fields["text"], 1)
    assert resumed.extra_fields["policy_spans"] == [
        {"start": 0, "end": len(cut.token_ids), "policy_version": before},
        {"start": len(cut.token_ids), "end": LONG, "policy_version": before + 1},
    ]


def test_a_stop_string_across_the_seam_is_seen(server, prompts, processor):
    settings = SAMPLED | letters(processor) | {"max_tokens": LONG}
    text = server.write(prompts["text"], **settings).extra_fields["text"]
    cut = server.cut_short(lambda: server.start(prompts["text"], **settings))
    seam = len(cut.token_ids)
    cut.partial["settings"]["stop"] = [text[seam - 3 : seam + 2]]
    resumed = server.write(prompts["text"] | {"resume_from": cut.partial})
    assert (resumed.extra_fields["text"], len(resumed.token_ids)) == (text[: seam - 3], seam + 2)


def test_guided_output_starts_again_and_stays_valid(server, prompts):
    settings = SAMPLED | {"structured_outputs": {"regex": "[0-9]{60}"}, "ignore_eos": False, "max_tokens": 100}
    cut = server.cut_short(lambda: server.start(prompts["text"], **settings))
    resumed = server.write(prompts["text"] | {"resume_from": cut.partial})
    assert cut.token_ids and re.fullmatch("[0-9]{60}", resumed.extra_fields["text"])


def test_preemption_is_counted_and_takes_the_lowest_priority(server, replay):
    requests = [{"prompt_ids": [20 + rank] * 470, "priority": -rank} for rank in range(3)]
    outputs = ray.get([server.start(request, **SAMPLED | {"max_tokens": LONG}) for request in requests])
    assert outputs[0].num_preempted > 0 == outputs[2].num_preempted
    assert replay(outputs[0], **requests[0]).ok


def test_beam_search_equals_transformers(server, replay, prompts):
    ids, width = prompts["text"]["prompt_ids"], 3
    beams = server.beam_search(ids, {"beam_width": width, "max_tokens": 5, "ignore_eos": True}, "beams")
    theirs = copy.deepcopy(replay.policy)
    theirs.model.rope_deltas = theirs.generation_config.eos_token_id = None
    expected = theirs.generate(torch.tensor([ids]), num_beams=width, num_return_sequences=width, max_new_tokens=5)
    assert [beam.token_ids for beam in beams] == expected[:, len(ids) :].tolist()
    best = server.beam_search(**prompts["image"], beam_params={"beam_width": 2, "max_tokens": 3}, request_id="b")[0]
    assert replay(best, **prompts["image"]).ok


@pytest.fixture(scope="module")
def render_only(model, tmp_path_factory):
    from omni_rollout.tokens.render_app import build_render_app

    folder = tmp_path_factory.mktemp("no-weights")
    for file in model.iterdir():
        if file.suffix != ".safetensors":
            (folder / file.name).write_bytes(file.read_bytes())
    with TestClient(build_render_app(CONFIG, {"path": str(folder)})) as client:
        yield client


def test_a_rendered_request_gives_the_same_tokens(server, prompts, render_only, processor):
    rendered = render_only.post("/v1/chat/completions/render", json={"messages": CHAT, **SAMPLED}).json()
    (place,) = rendered["features"]["mm_placeholders"]["image"]
    assert (
        place["is_embed"] == [True] * place["length"] == [True] * rendered["token_ids"].count(processor.image_token_id)
    )
    assert server.generate(rendered, request_id="r").token_ids == server.write(prompts["image"]).token_ids

    ids = prompts["text"]["prompt_ids"]
    (rendered,) = render_only.post("/v1/completions/render", json={"prompt": ids}).json()
    settings = rendered["sampling_params"]
    assert (settings["max_tokens"], settings["temperature"], settings["seed"]) == (1024 - len(ids), 1.0, None)
    assert server.generate(rendered, SAMPLED, "r").token_ids == server.write(prompts["text"]).token_ids


def test_a_rendered_request_keeps_its_guidance_and_its_cache_salt(server):
    schema = {"type": "json_schema", "json_schema": {"name": "side", "schema": {"enum": ["left", "right"]}}}
    request = {"messages": [{"role": "user", "content": "Which way? " * 9}], "response_format": schema, "seed": 0}
    hits = []
    for salt in ("a", "b", "b"):
        output = server.generate(server.render(request | {"cache_salt": salt}), request_id="salted")
        assert json.loads(output.extra_fields["text"]) in ("left", "right")
        hits.append(server.get_stats()["cached_prompt_tokens"])
    assert hits[0] == hits[1] < hits[2]


def test_rendering_as_a_function_with_a_template_that_marks_generation(model, processor):
    from omni_rollout.tokens.render_app import render

    template = (
        "{% for m in messages %}{% for part in m.content %}{% if part.type != 'text' %}<|vision_start|><|image_pad|>"
        "<|vision_end|>{% elif m.role == 'user' %}{{ part.text }}{% else %}<|im_start|>"
        "{% generation %}{{ part.text }}{% endgeneration %}<|im_end|>{% endif %}{% endfor %}{% endfor %}"
    )
    options = {
        "vllm_omni": ENGINE | {"chat_template": template},
        "omni_rollout": {"sampling": {"top_k": 7, "top_p": 0.5}},
    }
    messages = [*CHAT, {"role": "assistant", "content": "A wall."}]
    request = {"messages": messages, "return_assistant_tokens_mask": True, "top_p": 1.0, "min_tokens": 3}
    rendered = render(request, {"engine_kwargs": options}, {"path": str(model)})
    assert (
        processor.decode(list(itertools.compress(rendered["token_ids"], rendered["assistant_tokens_mask"])))
        == "A wall."
    )
    assert [rendered["sampling_params"][key] for key in ("top_k", "top_p", "min_tokens")] == [7, 1.0, 3]


def test_the_assistant_mask_is_aligned_after_expansion(server, processor):
    messages = [*CHAT, {"role": "assistant", "content": "A wall."}, *CHAT, {"role": "assistant", "content": "Again."}]
    rendered = server.render({"messages": messages, "return_assistant_tokens_mask": True})
    marked = [
        token for token, mine in zip(rendered["token_ids"], rendered["assistant_tokens_mask"], strict=True) if mine
    ]
    assert processor.decode(marked) == "A wall.<|im_end|>\nAgain.<|im_end|>\n"


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("chat/completions", {"messages": CHAT, "model": "another"}, 404, "'another' is not served"),
        ("chat/completions", {"messages": [{"role": "user", "content": ""}]}, 400, "messages: is empty"),
        ("chat/completions", {"messages": CHAT, "use_beam_search": True}, 400, "beam search"),
        ("completions", {"prompt": "a", "use_beam_search": True}, 400, "beam search"),
        ("completions", {"prompt": ""}, 400, "prompt: is empty"),
        ("completions", {"prompt": "a", "top_p": 7}, 400, "top_p"),
        ("completions", {"prompt": "a", "top_q": 1}, 400, "unknown key"),
    ],
)
def test_rendering_refuses(render_only, route, body, status, message):
    answer = render_only.post(f"/v1/{route}/render", json=body)
    assert answer.status_code == status and message in answer.json()["error"]["message"]


def test_a_bad_rendered_request_cannot_kill_the_engine(server, processor):
    from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import decode_mm_kwargs_item, encode_mm_kwargs_item

    good = server.render({"messages": CHAT, **GREEDY})
    expected = server.generate(good, request_id="good").token_ids
    place = good["features"]["mm_placeholders"]["image"][0]

    def with_features(**changes):
        return good | {"features": good["features"] | changes}

    def with_tensor(name, change):
        item = decode_mm_kwargs_item(good["features"]["kwargs_data"]["image"][0])
        item[name].data = change(item[name].data)
        return with_features(kwargs_data={"image": [encode_mm_kwargs_item(item)]})

    cases = [
        ("lacks the tensors", with_features(kwargs_data=None)),
        ("features", with_features(kwargs_data={"image": ["AAAA"]})),
        ("lies outside", with_features(mm_placeholders={"image": [place | {"offset": 900}]})),
        ("does not match", with_features(mm_placeholders={"image": [place | {"offset": 0}]})),
        ("embeddings for", with_features(mm_placeholders={"image": [{"offset": place["offset"], "length": 3}]})),
        ("dtype", with_tensor("pixel_values", torch.Tensor.bfloat16)),
        ("cannot encode", with_tensor("pixel_values", lambda pixels: pixels[:-4])),
        ("does not fit", with_tensor("image_grid_thw", lambda grid: grid * 1000)),
        ("image_data: is missing", good | {"features": None}),
    ]
    for message, rendered in cases:
        with pytest.raises(InputError, match=message):
            server.generate(rendered, request_id="bad")
    # It keeps the good request's hash, and must not be served from that one's caches.
    assert server.generate(with_tensor("pixel_values", torch.neg), request_id="other").token_ids != expected
    assert server.generate(good, request_id="good").token_ids == expected


def test_the_replica_answers_openai_requests(server, prompts):
    host, port = server.get_server_address()
    with httpx.Client(base_url=f"http://{host}:{port}", trust_env=False, timeout=60) as client:
        assert client.get("/health").json()["state"] == "serving"
        (choice,) = client.post("/v1/chat/completions", json={"messages": CHAT, **GREEDY}).json()["choices"]
    assert choice["message"]["content"] == server.write(prompts["image"], **GREEDY).extra_fields["text"]


def test_getters(server, processor):
    assert server.get_tokenizer().encode("a wall") == processor.tokenizer.encode("a wall")
    assert server.get_model_config().max_model_len == 1024
    assert server.get_decoding_config().backend == "xgrammar"


def test_a_full_update_resets_the_prefix_and_encoder_caches(server, replay, model, prompts):
    prompt = prompts["image"] | {"prompt_ids": prompts["image"]["prompt_ids"] + [9] * 80}
    before, hits = server.write(prompt), server.get_stats()["cached_prompt_tokens"]
    server.write(prompt)
    assert server.get_stats()["cached_prompt_tokens"] > hits
    torch.manual_seed(0)
    trained = copy.deepcopy(replay.policy)
    for parameter in trained.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    report = push_weights(server.actor, trained, bucket_bytes=2**17)
    after = server.write(prompt)
    assert report["buckets"] > 1 and after.policy_version == before.policy_version + 1
    assert TokenReplayCheck(model, policy=trained)(after, **prompt).ok and not replay(after, **prompt).ok

    with pytest.raises(WeightSyncError, match=r"no tensor model\.nothing"):
        server.update_weights({"model.nothing": torch.zeros(1)})
    with pytest.raises(UnavailableError, match="good weight update"):
        server.write(prompt)
    # A checkpoint's files have older names than the module's.
    server.update_weights(str(model))
    assert server.write(prompt).token_ids == before.token_ids


def test_a_lora_on_every_linear_layer_replays_under_peft(server, replay, model, prompts):
    before = server.write(prompts["image"])
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(replay.policy), config)
    assert push_weights(server.actor, adapted)["kind"] == "lora"
    after = server.write(prompts["image"])
    assert TokenReplayCheck(model, policy=adapted)(after, **prompts["image"]).ok
    assert not replay(after, **prompts["image"]).ok
    server.remove_lora()
    assert server.write(prompts["image"]).token_ids == before.token_ids


def test_sleep_and_a_colocated_step(server, model, prompts):
    before = server.write(prompts["image"])
    server.sleep()
    server.wake_up(["weights"])
    with pytest.raises(UnavailableError, match="asleep"):
        server.write(prompts["image"])
    server.wake_up(["kv_cache"])
    assert server.write(prompts["image"]).token_ids == before.token_ids
    server.sleep()
    server.update_weights(str(model))
    server.wake_up()
    assert server.write(prompts["image"]).token_ids == before.token_ids


def test_one_abort_leaves_the_other_request(server, prompts):
    settings = SAMPLED | {"max_tokens": LONG}
    kept = server.start(prompts["image"], **settings)
    stream = server.actor.generate_stream.remote(**prompts["text"], sampling_params=settings, request_id="one")
    next(stream)
    assert server.abort_request("one")["aborted"]
    assert ray.get(list(stream)[-1]).output.stop_reason == "aborted"
    assert len(ray.get(kept).token_ids) == LONG


def test_profiling(server, prompts, tmp_path):
    server.start_profile(str(tmp_path))
    server.write(prompts["text"], max_tokens=2)
    (trace,) = server.stop_profile()
    assert "aten::linear" in Path(trace).read_text()


def test_guidance_that_leaves_no_token_fails_alone(server, prompts, processor):
    with pytest.raises(EngineError):
        server.write(prompts["text"], **letters(processor), structured_outputs={"regex": "[0-9]+"})
    assert len(server.write(prompts["text"]).token_ids) == 12


def test_overflowing_logits_raise(server, replay, model, prompts):
    head = replay.policy.lm_head.weight
    server.update_weights({"lm_head.weight": torch.full_like(head, 3e38)})
    with pytest.raises(EngineError, match="not finite"):
        server.write(prompts["text"])
    server.update_weights(str(model))
    assert replay(server.write(prompts["text"]), **prompts["text"]).ok


def test_the_engines_death_reaches_the_caller(server, prompts):
    (worker,) = server.collective_rpc("ping")
    stream = server.actor.generate_stream.remote([1], SAMPLED | {"max_tokens": 1000}, "doomed")
    next(stream)
    os.kill(worker, signal.SIGKILL)
    with pytest.raises(EngineError):
        ray.get(list(stream))
    with pytest.raises(EngineError, match="died"):
        server.check_health()

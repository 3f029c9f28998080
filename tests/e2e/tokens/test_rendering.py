"""Rendering with no weights, and running what was rendered."""

import itertools
import json

import httpx
import pytest
import torch
from fastapi.testclient import TestClient

from omni_rollout import InputError
from tests.e2e.tokens.support import (
    CHAT,
    CONFIG,
    ENGINE,
    GREEDY,
    SAMPLED,
)


@pytest.fixture(scope="module")
def render_only(token_model, tmp_path_factory):
    from omni_rollout.tokens.render_app import build_render_app

    folder = tmp_path_factory.mktemp("no-weights")
    for file in token_model.iterdir():
        if file.suffix != ".safetensors":
            (folder / file.name).write_bytes(file.read_bytes())
    with TestClient(build_render_app(CONFIG, {"path": str(folder)})) as client:
        yield client


def test_a_rendered_request_gives_the_same_tokens(token_server, token_prompts, render_only, token_processor):
    rendered = render_only.post("/v1/chat/completions/render", json={"messages": CHAT, **SAMPLED}).json()
    (place,) = rendered["features"]["mm_placeholders"]["image"]
    assert (
        place["is_embed"]
        == [True] * place["length"]
        == [True] * rendered["token_ids"].count(token_processor.image_token_id)
    )
    assert (
        token_server.generate(rendered, request_id="r").token_ids
        == token_server.write(token_prompts["image"]).token_ids
    )

    ids = token_prompts["text"]["prompt_ids"]
    (rendered,) = render_only.post("/v1/completions/render", json={"prompt": ids}).json()
    settings = rendered["sampling_params"]
    assert (settings["max_tokens"], settings["temperature"], settings["seed"]) == (1024 - len(ids), 1.0, None)
    assert (
        token_server.generate(rendered, SAMPLED, "r").token_ids == token_server.write(token_prompts["text"]).token_ids
    )


def test_a_rendered_request_keeps_its_guidance_and_its_cache_salt(token_server):
    schema = {"type": "json_schema", "json_schema": {"name": "side", "schema": {"enum": ["left", "right"]}}}
    request = {"messages": [{"role": "user", "content": "Which way? " * 9}], "response_format": schema, "seed": 0}
    hits = []
    for salt in ("a", "b", "b"):
        output = token_server.generate(token_server.render(request | {"cache_salt": salt}), request_id="salted")
        assert json.loads(output.extra_fields["text"]) in ("left", "right")
        hits.append(token_server.get_stats()["cached_prompt_tokens"])
    assert hits[0] == hits[1] < hits[2]


def test_rendering_as_a_function_with_a_template_that_marks_generation(token_model, token_processor):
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
    rendered = render(request, {"engine_kwargs": options}, {"path": str(token_model)})
    assert (
        token_processor.decode(list(itertools.compress(rendered["token_ids"], rendered["assistant_tokens_mask"])))
        == "A wall."
    )
    assert [rendered["sampling_params"][key] for key in ("top_k", "top_p", "min_tokens")] == [7, 1.0, 3]


def test_the_assistant_mask_is_aligned_after_expansion(token_server, token_processor):
    messages = [*CHAT, {"role": "assistant", "content": "A wall."}, *CHAT, {"role": "assistant", "content": "Again."}]
    rendered = token_server.render({"messages": messages, "return_assistant_tokens_mask": True})
    marked = [
        token for token, mine in zip(rendered["token_ids"], rendered["assistant_tokens_mask"], strict=True) if mine
    ]
    assert token_processor.decode(marked) == "A wall.<|im_end|>\nAgain.<|im_end|>\n"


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


def test_a_bad_rendered_request_cannot_kill_the_engine(token_server, token_processor):
    from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import decode_mm_kwargs_item, encode_mm_kwargs_item

    good = token_server.render({"messages": CHAT, **GREEDY})
    expected = token_server.generate(good, request_id="good").token_ids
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
            token_server.generate(rendered, request_id="bad")
    # It keeps the good request's hash, and must not be served from that one's caches.
    assert token_server.generate(with_tensor("pixel_values", torch.neg), request_id="other").token_ids != expected
    assert token_server.generate(good, request_id="good").token_ids == expected


def test_the_replica_answers_openai_requests(token_server, token_prompts):
    host, port = token_server.get_server_address()
    with httpx.Client(base_url=f"http://{host}:{port}", trust_env=False, timeout=60) as client:
        assert client.get("/health").json()["state"] == "serving"
        assert "omni_rollout_replica_completed_total" in client.get("/metrics").text
        (choice,) = client.post("/v1/chat/completions", json={"messages": CHAT, **GREEDY}).json()["choices"]
    assert choice["message"]["content"] == token_server.write(token_prompts["image"], **GREEDY).extra_fields["text"]

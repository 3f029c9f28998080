"""What a token policy writes, against transformers."""

import asyncio
import copy
import json
import re
from types import SimpleNamespace

import pytest
import ray
import torch
import transformers

from omni_rollout import EngineError, InputError
from omni_rollout.api.config import HAS_TRAINER
from omni_rollout.api.request import Request
from omni_rollout.tokens.render import Renderer
from tests.e2e.tokens.support import (
    CONFIG,
    IMAGE,
    LONG,
    OTHER_IMAGE,
    PIXELS,
    SAMPLED,
    letters,
)


@pytest.mark.parametrize("kind", ["text", "image", "images", "video", "timed video", "long video"])
def test_log_probs_match_transformers(token_server, token_replay, token_prompts, kind):
    output = token_server.write(token_prompts[kind])
    assert (len(output.token_ids), output.stop_reason, output.partial) == (12, "completed", None)
    assert output.extra_fields["finish_reason"] == "length"
    assert token_replay(output, **token_prompts[kind]).gap < 1e-4


def in_one_pass(processor, prompt, written):
    """A trainer's inputs for a prompt with a video, and the response."""
    frames, metadata = prompt["video_data"]
    timing = [metadata | {"total_num_frames": len(frames), "frames_indices": list(range(len(frames)))}]
    text = processor.decode(prompt["prompt_ids"])
    inputs = dict(processor(text=[text], videos=[frames], video_metadata=timing, return_tensors="pt"))
    for name, rest in {"input_ids": written, "attention_mask": [1], "mm_token_type_ids": [0]}.items():
        inputs[name] = torch.cat([inputs[name], torch.tensor([rest]).expand(1, len(written))], dim=1)
    return inputs


@torch.no_grad()
def test_a_long_videos_log_probs_are_those_of_one_pass(token_server, token_model, token_processor, token_prompts):
    prompt, placeholders = token_prompts["long video"], [token_processor.image_token_id, token_processor.video_token_id]
    output = token_server.write(prompt, temperature=1.0, blocked_token_ids=placeholders)
    model = transformers.AutoModelForImageTextToText.from_pretrained(token_model, dtype=torch.float32)
    logits = model(**in_one_pass(token_processor, prompt, output.token_ids)).logits[0, -13:-1]
    logits[:, placeholders] = -torch.inf
    assert output.log_probs == pytest.approx(logits.log_softmax(1)[range(12), output.token_ids].tolist(), abs=1e-4)


def test_under_verl_a_video_is_timed_as_its_agent_loop_times_it(token_model, token_prompts):
    from verl.experimental.agent_loop.agent_loop import AgentLoopWorker
    from verl.utils import hf_processor

    prompt, processor = token_prompts["long video"], hf_processor(str(token_model))
    inputs = in_one_pass(processor, prompt, [5])
    assert inputs["second_per_grid_ts"].tolist() == [2]
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    verls = AgentLoopWorker._compute_position_ids(SimpleNamespace(processor=processor), ids, mask, dict(inputs))

    async def read():
        renderer = Renderer.open(CONFIG | {HAS_TRAINER: True}, {"path": str(token_model)})
        return await renderer._prompts.read(Request.of(prompt))

    [video] = asyncio.run(read()).engine_input["mm_kwargs"]["video"]
    ours, _ = processor.get_rope_index(**inputs | {"second_per_grid_ts": video["second_per_grid_ts"].data[None]})
    assert ours[:, 0].equal(verls[0, 1:])


def test_the_replay_notices_another_image_or_temperature(token_server, token_replay, token_prompts):
    output = token_server.write(token_prompts["image"])
    assert token_replay(output, **token_prompts["image"] | {"image_data": PIXELS[2]}).cause.startswith("prediction")
    assert token_replay(output, **token_prompts["image"] | {"image_data": OTHER_IMAGE}).cause.startswith("prompt")
    output.settings["temperature"] = 1.0
    assert not token_replay(output, **token_prompts["image"]).ok


def test_concurrent_requests_each_keep_their_settings(token_server, token_replay, token_prompts):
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
    calls = [
        token_server.start(token_prompts[kind], **SAMPLED | variant)
        for kind, variant in zip(kinds, variants, strict=False)
    ]
    outputs = ray.get(calls)
    for kind, output in zip(kinds, outputs, strict=False):
        assert token_replay(output, **token_prompts[kind]).ok, output.settings
    assert set(outputs[-1].token_ids) == {3, 5}


def test_seeds_groups_and_n(token_server, token_prompts):
    alone = [token_server.write(token_prompts["text"], seed=seed).token_ids for seed in (5, 6)]
    assert alone[0] != alone[1]
    group = token_server.generate_group(
        **token_prompts["text"], sampling_params=SAMPLED | {"seed": 5}, request_id="g", n=2
    )
    for samples in (group.samples(), token_server.write(token_prompts["text"], seed=5, n=2).samples()):
        assert [sample.token_ids for sample in samples] == alone
        assert [sample.settings["seed"] for sample in samples] == [5, 6]
    unseeded = token_server.write(token_prompts["text"], seed=None)
    assert token_server.write(token_prompts["text"], **unseeded.settings).token_ids == unseeded.token_ids


def test_max_tokens_is_the_room_left(token_server):
    for settings in ({}, {"max_tokens": 5000}):
        output = token_server.generate([9] * 1020, {"ignore_eos": True, **settings}, "room")
        assert (len(output.token_ids), output.settings["max_tokens"], output.log_probs) == (4, 4, None)


def test_stop_strings_and_guidance(token_server, token_prompts, token_processor):
    text = token_server.write(token_prompts["text"], **letters(token_processor)).extra_fields["text"]
    stopped = token_server.write(token_prompts["text"], **letters(token_processor), stop=text[5:8])
    assert (stopped.extra_fields["text"], stopped.extra_fields["finish_reason"]) == (text[:5], "stop")
    assert len(stopped.token_ids) == len(stopped.log_probs) == 8

    free = {"ignore_eos": False, "max_tokens": 200}
    digits = token_server.write(token_prompts["text"], **free, structured_outputs={"regex": r"[0-9]{3}-[a-c]{2}"})
    assert re.fullmatch(r"[0-9]{3}-[a-c]{2}", digits.extra_fields["text"])
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    answer = token_server.write(token_prompts["text"], **free, structured_outputs={"json": schema})
    assert json.loads(answer.extra_fields["text"]) in ({"a": 1}, {"a": 2})


@pytest.mark.parametrize("kind", ["images", "video"])
def test_expanded_placeholders_are_not_expanded_again(token_server, token_prompts, token_processor, kind):
    prompt = token_prompts[kind]
    media = {"images": prompt.get("image_data"), "videos": prompt.get("video_data")}
    expanded = token_processor(text=token_processor.decode(prompt["prompt_ids"]), **media)["input_ids"][0]
    assert len(expanded) > len(prompt["prompt_ids"])
    output = token_server.write(prompt | {"prompt_ids": expanded})
    assert output.extra_fields["num_prompt_tokens"] == len(expanded)
    assert output.token_ids == token_server.write(prompt).token_ids


def test_streaming(token_server, token_prompts):
    whole = token_server.write(token_prompts["image"])
    stream = token_server.handle.generate_stream.remote(
        **token_prompts["image"], sampling_params=SAMPLED, request_id="s"
    )
    *chunks, last = map(ray.get, stream)
    assert len(chunks) > 1
    assert [token for chunk in chunks for token in chunk.token_ids] == last.output.token_ids == whole.token_ids
    assert [value for chunk in chunks for value in chunk.log_probs] == last.output.log_probs


def test_bad_requests_are_refused_and_others_go_on(token_server, token_prompts, token_processor):
    bystander = token_server.start(token_prompts["text"], **SAMPLED | {"max_tokens": LONG})
    image, pad = token_prompts["image"], token_processor.image_token_id
    too_wide = [new for token in image["prompt_ids"] for new in [token] * (30 if token == pad else 1)]
    cases = [
        ("prompt_ids: is empty", {"prompt_ids": []}, {}),
        ("outside the vocabulary", {"prompt_ids": [10**6]}, {}),
        ("leave no room", {"prompt_ids": [1] * 1024}, {}),
        ("did you mean 'temperature'", token_prompts["text"], {"temprature": 1}),
        ("logit_bias", token_prompts["text"], {"logit_bias": {10**6: 1}}),
        ("min_tokens", token_prompts["text"], {"min_tokens": 13}),
        ("leaves no token", token_prompts["text"], {"allowed_token_ids": [1], "blocked_token_ids": [1]}),
        ("structured_outputs", token_prompts["text"], {"structured_outputs": {"regex": "(["}}),
        ("image_data: is missing", {"prompt_ids": image["prompt_ids"]}, {}),
        ("lacks a placeholder", token_prompts["text"] | {"image_data": IMAGE}, {}),
        ("does not fit", image | {"prompt_ids": too_wide}, {}),
        ("between patches", token_prompts["video"] | {"video_data": (PIXELS, {"fps": 1e-4})}, {}),
        ("audio_data", token_prompts["text"] | {"audio_data": [1]}, {}),
        ("priority", token_prompts["text"] | {"priority": 2**70}, {}),
        ("resume_from", token_prompts["text"] | {"resume_from": {"format_version": 1}}, {}),
    ]
    for message, prompt, settings in cases:
        with pytest.raises(InputError, match=message):
            token_server.write(prompt, **settings)
    with pytest.raises(InputError, match="needs a pooling model"):
        token_server.encode([1, 2], request_id="e")
    with pytest.raises(EngineError, match="no_such_method"):
        token_server.collective_rpc("no_such_method")
    with pytest.raises(EngineError, match="not serializable"):
        token_server.collective_rpc("get_model")
    assert len(ray.get(bystander).token_ids) == LONG


def test_beam_search_equals_transformers(token_server, token_replay, token_prompts):
    ids, width = token_prompts["text"]["prompt_ids"], 3
    beams = token_server.beam_search(ids, {"beam_width": width, "max_tokens": 5, "ignore_eos": True}, "beams")
    theirs = copy.deepcopy(token_replay.policy)
    theirs.model.rope_deltas = theirs.generation_config.eos_token_id = None
    expected = theirs.generate(torch.tensor([ids]), num_beams=width, num_return_sequences=width, max_new_tokens=5)
    assert [beam.token_ids for beam in beams] == expected[:, len(ids) :].tolist()
    best = token_server.beam_search(
        **token_prompts["image"], beam_params={"beam_width": 2, "max_tokens": 3}, request_id="b"
    )[0]
    assert token_replay(best, **token_prompts["image"]).ok


def test_getters(token_server, token_processor):
    assert token_server.get_tokenizer().encode("a wall") == token_processor.tokenizer.encode("a wall")
    assert token_server.get_model_config().max_model_len == 1024
    assert token_server.get_decoding_config().backend == "xgrammar"


def test_guidance_that_leaves_no_token_fails_alone(token_server, token_prompts, token_processor):
    with pytest.raises(EngineError):
        token_server.write(token_prompts["text"], **letters(token_processor), structured_outputs={"regex": "[0-9]+"})
    assert len(token_server.write(token_prompts["text"]).token_ids) == 12

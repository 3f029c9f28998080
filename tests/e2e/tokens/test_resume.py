"""Cancelling, resuming and preempting token rollouts."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest
import ray
import torch
import transformers

from omni_rollout import InputError, UnavailableError
from tests.e2e.tokens.support import (
    CONFIG,
    GREEDY,
    LONG,
    PIXELS,
    SAMPLED,
    TokenRemote,
    letters,
    with_settings,
)


@pytest.mark.parametrize("kind", ["text", "image"])
def test_generate_for_partial_continues_to_the_uninterrupted_output(token_server, token_prompts, kind):
    ids, images, settings = (
        token_prompts[kind]["prompt_ids"],
        token_prompts[kind].get("image_data"),
        GREEDY | {"max_tokens": LONG},
    )
    whole, whole_log_probs, cancelled = token_server.generate_for_partial(ids, settings, "whole", images)
    assert (len(whole), cancelled) == (LONG, False)
    first, first_log_probs, cancelled = token_server.cut_short(
        lambda: token_server.handle.generate_for_partial.remote(ids, settings, "first", images)
    )
    assert cancelled and 0 < len(first) < LONG
    left = settings | {"max_tokens": LONG - len(first)}
    rest, rest_log_probs, cancelled = token_server.generate_for_partial(ids + first, left, "rest", images)
    assert (first + rest, cancelled) == (whole, False)
    assert first_log_probs + rest_log_probs == pytest.approx(whole_log_probs, abs=1e-4)


def test_a_cancel_before_or_during_prefill_is_not_lost(token_server, token_prompts):
    ids, settings = token_prompts["image"]["prompt_ids"] + [9] * 500, GREEDY | {"max_tokens": 400}
    for delay in (0, 0.002, 0.01, 0.05):
        token_server.reset_prefix_cache()
        call = token_server.handle.generate_for_partial.remote(ids, settings, "early", PIXELS[3])
        time.sleep(delay)
        token_server.cancel()
        token_ids, log_probs, cancelled = ray.get(call)
        assert cancelled and len(token_ids) == len(log_probs) < 400
        assert token_server.generate_for_partial(ids, settings, "closed", PIXELS[3]) == ([], [], True)
        with pytest.raises(UnavailableError, match="aborted"):
            token_server.beam_search([1], {"beam_width": 2}, "closed")
        token_server.resume()


def test_the_likeliest_tokens_are_transformers_and_survive_a_resume(token_server, token_prompts, token_model):
    prompt = token_prompts["text"]
    settings = SAMPLED | {"max_tokens": LONG, "top_k": 3, "topk_log_probs": 5, "reports_length": True}
    cut = token_server.cut_short(lambda: token_server.start(prompt, **settings))
    assert cut.extra_fields["response_topk_ids"].shape == (len(cut.token_ids), 5)
    partial = json.loads(json.dumps(cut.partial, allow_nan=False))
    output = token_server.generate(**prompt, sampling_params={}, request_id="resumed", resume_from=partial)
    assert (cut.stop_reason, output.stop_reason, len(output.token_ids)) == ("aborted", "length", LONG)

    model, fields = transformers.AutoModelForImageTextToText.from_pretrained(token_model), output.extra_fields
    logits = model(torch.tensor([prompt["prompt_ids"] + output.token_ids])).logits[0, -LONG - 1 : -1].detach()
    likeliest = (logits / SAMPLED["temperature"]).topk(3)
    assert fields["response_topk_ids"][:, :3].tolist() == likeliest.indices.tolist()
    expected = torch.nn.functional.pad(likeliest.values.log_softmax(1), (0, 2), value=-torch.inf)
    torch.testing.assert_close(torch.from_numpy(fields["response_topk_log_probs"]), expected, atol=1e-4, rtol=0)
    assert fields["response_support_complete"].all()
    assert not token_server.write(prompt, topk_log_probs=5).extra_fields["response_support_complete"].any()
    with pytest.raises(InputError, match="topk_log_probs: must be at most 128"):
        token_server.write(prompt, topk_log_probs=129)


def test_a_partial_resumes_to_the_whole_completion(token_server, token_prompts, token_model):
    prompt, settings = token_prompts["image"], SAMPLED | {"max_tokens": LONG, "n": 2}
    whole, before = token_server.write(prompt, **settings), token_server.get_status()["policy_version"]
    cut = token_server.cut_short(lambda: token_server.start(prompt, **settings), tokens=6)
    assert cut.stop_reason == "aborted" and 0 < len(cut.token_ids) < LONG
    partial = json.loads(json.dumps(cut.partial))
    with pytest.raises(InputError, match="another prompt"):
        token_server.write(prompt | {"image_data": PIXELS[2], "resume_from": partial})
    damaged = json.loads(json.dumps(partial))
    damaged["samples"][0]["log_probs"][0] += 1e-3
    with pytest.raises(InputError, match="does not match its checksum"):
        token_server.write(prompt | {"resume_from": damaged})
    token_server.update_weights(str(token_model))
    resumed = token_server.write(prompt | {"resume_from": partial})
    assert [sample.token_ids for sample in resumed.samples()] == [sample.token_ids for sample in whole.samples()]
    assert resumed.log_probs == pytest.approx(whole.log_probs, abs=1e-4)
    assert (resumed.extra_fields["text"], resumed.num_preempted) == (whole.extra_fields["text"], 1)
    assert resumed.extra_fields["policy_spans"] == [
        {"start": 0, "end": len(cut.token_ids), "policy_version": before},
        {"start": len(cut.token_ids), "end": LONG, "policy_version": before + 1},
    ]


def test_a_stop_string_across_the_seam_is_seen(token_server, token_prompts, token_processor):
    settings = SAMPLED | letters(token_processor) | {"max_tokens": LONG}
    text = token_server.write(token_prompts["text"], **settings).extra_fields["text"]
    cut = token_server.cut_short(lambda: token_server.start(token_prompts["text"], **settings))
    seam = len(cut.token_ids)
    cut.partial = with_settings(cut.partial, stop=[text[seam - 3 : seam + 2]])
    resumed = token_server.write(token_prompts["text"] | {"resume_from": cut.partial})
    assert (resumed.extra_fields["text"], len(resumed.token_ids)) == (text[: seam - 3], seam + 2)


def test_guided_output_starts_again_and_stays_valid(token_server, token_prompts):
    settings = SAMPLED | {"structured_outputs": {"regex": "[0-9]{60}"}, "ignore_eos": False, "max_tokens": 100}
    cut = token_server.cut_short(lambda: token_server.start(token_prompts["text"], **settings))
    resumed = token_server.write(token_prompts["text"] | {"resume_from": cut.partial})
    assert cut.token_ids and re.fullmatch("[0-9]{60}", resumed.extra_fields["text"])


def test_generate_for_partial_gives_no_piece_of_an_output_that_a_constraint_holds_whole(token_server, token_prompts):
    settings = SAMPLED | {"structured_outputs": {"regex": "[0-9]{60}"}, "ignore_eos": False, "max_tokens": 100}
    ids, call = token_prompts["text"]["prompt_ids"], token_server.handle.generate_for_partial
    assert token_server.cut_short(lambda: call.remote(ids, settings, "cut")) == ([], [], True)


def test_preemption_is_counted_and_takes_the_lowest_priority(token_server, token_replay):
    requests = [{"prompt_ids": [20 + rank] * 470, "priority": -rank} for rank in range(3)]
    outputs = ray.get([token_server.start(request, **SAMPLED | {"max_tokens": LONG}) for request in requests])
    assert outputs[0].num_preempted > 0 == outputs[2].num_preempted
    assert token_replay(outputs[0], **requests[0]).ok


def test_a_partial_of_format_version_1_always_resumes(token_server):
    stored = json.loads((Path(__file__).parents[2] / "fixtures" / "token_partial_v1.json").read_text())
    output = token_server.generate([1, 2, 3], request_id="stored", resume_from=stored)
    assert (output.stop_reason, output.token_ids[:2], output.log_probs[:2]) == ("completed", [4, 5], [-0.5, -1.25])
    assert len(output.token_ids) > 2
    assert (output.settings["seed"], output.extra_fields["first_policy_version"]) == (7, 3)


@pytest.mark.slow
def test_a_partial_with_an_image_resumes_on_a_copy_of_the_checkpoint(
    token_server, token_prompts, token_model, tmp_path
):
    prompt, settings = token_prompts["image"], SAMPLED | {"max_tokens": LONG}
    cut = token_server.cut_short(lambda: token_server.start(prompt, **settings))
    copy = TokenRemote.launch(CONFIG, shutil.copytree(token_model, tmp_path / "copy"))
    try:
        resumed = copy.write(prompt | {"resume_from": cut.partial})
    finally:
        copy.shutdown()
        ray.kill(copy.handle)
    assert resumed.token_ids == token_server.write(prompt, **settings).token_ids

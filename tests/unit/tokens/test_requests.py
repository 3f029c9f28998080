"""Token settings, prompts, partial states and text, none of which needs an engine."""

import asyncio
import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout import InputError
from omni_rollout.server.token_methods import TokenMethods
from omni_rollout.tiny.tokenizer import byte_tokenizer
from omni_rollout.tokens.generation.distribution import sampled_log_probs
from omni_rollout.tokens.generation.progress import Completion, TokenPartialState
from omni_rollout.tokens.generation.text import completion_text, ends_in_stop
from omni_rollout.tokens.prompts.chat import check_messages, with_media
from omni_rollout.tokens.prompts.placeholders import expand_mask, find_runs
from omni_rollout.tokens.settings import read_settings

TOKENIZER = byte_tokenizer(["ab ba"])


def test_later_settings_win_and_the_callers_dict_is_not_changed():
    sent = {"max_new_tokens": 5, "temperature": None, "logprobs": 0, "global_steps": 3, "stop": "x", "seed": 2**64 - 1}
    kept = dict(sent)
    settings = read_settings({"max_tokens": 9, "temperature": 0.5}, sent)
    assert (settings.max_tokens, settings.temperature, settings.logprobs, settings.stop) == (5, 0.5, True, ["x"])
    assert settings.seed == 2**63 - 1 and sent == kept


def test_settings_survive_json():
    settings = read_settings({"logit_bias": {3: 1.5}, "structured_outputs": {"json": {"type": "integer"}}})
    assert read_settings(json.loads(json.dumps(settings.model_dump(mode="json")))) == settings


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": float("nan")},
        {"temperature": 0.001},
        {"top_p": 0},
        {"top_k": 2**40},
        {"seed": 2**64},
        {"n": 0},
        {"max_tokens": 0},
        {"logprobs": 5},
        {"stop": [""]},
        {"allowed_token_ids": []},
        {"logit_bias": {"a": 1}},
        {"structured_outputs": {"regexp": "a"}},
        {"noise_level": 0.7},
    ],
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(InputError) as caught:
        read_settings(bad)
    assert caught.value.field.split(".")[0] in bad


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), max_size=6))
def test_spans_give_each_token_its_version(pieces):
    progress = Completion()
    for count, version in pieces:
        stored = TokenPartialState(
            prompt_key="", settings={}, samples=[progress.extended([7] * count, [-1.0] * count, version)]
        )
        (progress,) = TokenPartialState.read(json.loads(json.dumps(stored.sealed()))).samples
    versions = [version for count, version in pieces for _ in range(count)]
    runs = [(version, len(list(run))) for version, run in itertools.groupby(versions)]
    assert [(span.policy_version, span.end - span.start) for span in progress.spans] == runs


def test_a_stored_state_of_the_second_format_still_matches_its_checksum():
    stored = json.loads((Path(__file__).parents[2] / "fixtures" / "token_partial_v2.json").read_text())
    state = TokenPartialState.read(stored)
    assert (state.model, state.samples[0].log_probs) == ("267f2ce81b501342f1884024b02c88ac", [-0.5, -1.25])
    with pytest.raises(InputError, match="checksum"):
        TokenPartialState.read(stored | {"prompt_key": "00"})


def test_the_first_format_is_read_and_a_damaged_or_later_one_is_refused():
    sample = {"token_ids": [4], "log_probs": [-0.5], "spans": [{"start": 0, "end": 1, "policy_version": 2}]}
    stored = {"format_version": 1, "prompt_key": "00", "settings": {}, "samples": [sample]}
    assert TokenPartialState.read(stored).samples[0].token_ids == [4]
    for message, bad in [
        ("format version 3", stored | {"format_version": 3}),
        ("checksum", stored | {"format_version": 2}),
        ("do not match", stored | {"samples": [sample | {"log_probs": []}]}),
        ("resume_from.samples.0.token_ids", stored | {"samples": [sample | {"token_ids": ["x"]}]}),
        ("must be the `partial`", [4]),
    ]:
        with pytest.raises(InputError, match=message):
            TokenPartialState.read(bad)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 4), st.booleans()), max_size=4))
def test_placeholders_are_found_and_a_mask_follows_them(pieces):
    tokens, mask, ranges = [], [], []
    for words, size, marked in pieces:
        tokens += [1 + marked] * words
        ranges.append((len(tokens), size))
        tokens += [0] * size
        mask += [int(marked)] * words + [0]
    runs = [[0] * size for _, size in ranges]
    assert find_runs(tokens, runs) == [offset for offset, _ in ranges]
    assert find_runs(tokens, [*runs, [0]]) is None
    assert expand_mask(mask, ranges[::-1], len(tokens)) == [int(token == 2) for token in tokens]
    with pytest.raises(InputError, match="cannot be aligned"):
        expand_mask(mask, ranges, len(tokens) + 1)


@given(st.text("ab é灯", min_size=1, max_size=12), st.text("ab é灯", min_size=1, max_size=3), st.booleans())
def test_text_ends_at_the_first_stop_string(text, stop, include):
    settings = read_settings({"stop": stop, "include_stop_str_in_output": include})
    tokens = TOKENIZER.encode(text)
    count = next((n for n in range(1, len(tokens) + 1) if ends_in_stop(TOKENIZER, tokens[:n], settings)), None)
    assert (count is not None) == (stop in text)
    progress = Completion(token_ids=tokens[:count], finish_reason="stop" if count else "length")
    before, found, _ = text.partition(stop)
    assert completion_text(TOKENIZER, progress, settings, set()) == before + found * include


def test_the_sampled_distribution_by_hand():
    logits = torch.tensor([[1.0, 2.0, 3.0, 4.0]]).log().repeat(2, 1)

    def chances(**settings):
        return sampled_log_probs(logits, [0], [2, 2], read_settings(settings), {3}).exp().tolist()

    assert chances(temperature=0.5) == pytest.approx([9 / 30] * 2)
    assert chances(top_k=2) == chances(top_p=0.6) == chances(min_p=0.6) == pytest.approx([3 / 7] * 2)
    assert chances(min_tokens=1) == pytest.approx([3 / 6, 3 / 10])
    assert chances(presence_penalty=np.log(3).item()) == pytest.approx([3 / 10, 1 / 8])
    assert chances(repetition_penalty=0.5) == pytest.approx([3 / 10, 9 / 16])


def layout(content, usable=("image", "video", "audio"), **media):
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": content}]
    parts = with_media(messages, media, usable)[1]["content"]
    assert messages[1]["content"] == content
    return parts if isinstance(parts, str) else [part.get("text") or next(iter(part.values())) for part in parts]


def test_media_go_where_the_chat_marks_them():
    assert layout("a<image>b<image>", image=[1, 2]) == ["a", 1, "b", 2]
    assert layout("a", image=[1, 2], audio=[3], video=[4]) == [1, 2, 4, 3, "a"]
    assert layout("a<audio><video><image>", image=[1], audio=[2], video=[3]) == ["a", 2, 3, 1]
    assert layout([{"type": "text", "text": "a"}, {"type": "image", "text": None}], image=[1]) == ["a", 1]
    assert layout([{"type": "audio", "audio": "a.wav"}], audio=[1]) == [1]
    with pytest.raises(InputError, match="audio_data: has 2 clips, and the prompt has places for 1"):
        layout("<audio>", audio=[1, 2])


def test_a_mark_with_nothing_behind_it_is_an_error_where_the_model_could_use_it():
    with pytest.raises(InputError, match="video_data: has 0 videos"):
        layout("<video>What happens?")
    assert layout("the <audio> tag", ["image"], image=[1]) == [1, "the <audio> tag"]
    assert layout("the <video> tag", []) == "the <video> tag"
    assert layout([{"type": "text", "text": "the <video> tag"}]) == ["the <video> tag"]


def test_a_chat_cannot_make_the_renderer_fetch():
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://a.invalid/b.png"}}]}]
    with pytest.raises(InputError, match="is not fetched"):
        check_messages(messages, may_fetch=False)
    check_messages(messages, may_fetch=True)


@pytest.mark.parametrize("name", [name for name in vars(TokenMethods) if not name.startswith("_")])
def test_each_method_says_that_it_needs_a_token_engine(name):
    server = TokenMethods()
    server._supervisor = SimpleNamespace(engine=object())
    arguments = {"generate_for_partial": ([1], {}, "a"), "render": ({},)}.get(name, ())

    async def call():
        started = getattr(server, name)(*arguments)
        await (anext(started) if name == "generate_stream" else started)

    with pytest.raises(InputError, match=f"{name} needs an autoregressive policy"):
        asyncio.run(call())

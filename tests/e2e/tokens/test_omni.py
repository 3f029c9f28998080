"""Qwen3-Omni's thinker on the real engine, against transformers: sound, pictures, experts and their routing."""

import asyncio
import base64
import copy
import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import peft
import pytest
import ray
import torch
import transformers
from packaging.version import Version
from PIL import Image
from safetensors.torch import load_file

from omni_rollout import InputError, WeightSyncError, load_rollouts
from omni_rollout.api.request import Request
from omni_rollout.base.upstream import release
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tokens.replay import TokenReplayCheck
from tests.e2e.support import disturb
from tests.e2e.tokens.support import (
    CONFIG,
    ENGINE,
    GREEDY,
    IMAGE,
    LONG,
    PIXELS,
    SAMPLED,
    TokenRemote,
    image_part,
    with_settings,
)
from tests.sounds import encoded, movie, sound

# None is a whole number of 160-sample frames. The second is a token shorter than if it were rounded up to one.
CLIP, EDGE, SHORT, LONGEST = sound(20_001), sound(17_330, 1), sound(5_003, 2), sound(150_077, 3)
VIDEO = np.concatenate([PIXELS, PIXELS])[:4, :64, :96]
SMALL_FRAMES = {"size": {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}}
VERLS = {"pipeline_name": "qwen3_omni_moe", "max_model_len": 1024}
# From 0.32 on, vLLM reports experts only from its GPU's runner.
ROUTES = release() < Version("0.32") or torch.accelerator.is_available()
needs_routes = pytest.mark.skipif(not ROUTES, reason="this vLLM reports experts only on a GPU")
OMNI = CONFIG | {"enable_rollout_routing_replay": ROUTES, "engine_kwargs": {"vllm_omni": ENGINE | VERLS}}
OMNI |= {"load_format": "auto", "prompt_length": 64, "response_length": 9}
ON_EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj", "mlp.gate.weight"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return build_tiny_model("qwen-omni", tmp_path_factory.mktemp("qwen-omni"))


@pytest.fixture(scope="module")
def server(ray_cluster, checkpoint):
    server = TokenRemote.launch(OMNI, checkpoint)
    yield server
    server.shutdown()
    ray.kill(server.handle)


@pytest.fixture(scope="module")
def model(checkpoint):
    loaded, report = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(
        checkpoint, output_loading_info=True
    )
    assert loaded.has_talker
    assert not any(report.values())
    return loaded


@pytest.fixture(scope="module")
def processor(checkpoint):
    return transformers.AutoProcessor.from_pretrained(checkpoint)


@pytest.fixture
def restoring(server, checkpoint):
    yield
    server.remove_lora()
    assert server.update_weights(str(checkpoint))["missing"] == 0


def test_no_weight_of_the_tiny_model_is_left_unset(tmp_path):
    # This fills new memory with NaN.
    torch.use_deterministic_algorithms(True)
    try:
        folder = build_tiny_model("qwen-omni", tmp_path)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [name for name, x in load_file(folder / "model.safetensors").items() if not x.isfinite().all()] == []


class Prompt:
    """One prompt as a trainer builds it, and transformers' reading of it in a single pass."""

    def __init__(self, processor, *items, **options):
        kinds = [{1: "audio", 4: "video"}.get(getattr(item, "ndim", 0), "image") for item in items]
        content = [*({"type": kind} for kind in kinds), {"type": "text", "text": "What is this?"}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        media = {kind: [x for x, own in zip(items, kinds, strict=True) if own == kind] for kind in kinds}
        named = {"audio" if kind == "audio" else f"{kind}s": each for kind, each in media.items()}
        self.inputs = processor(text=text, **named, **options, return_tensors="pt")
        rest = {f"{kind}_data": each for kind, each in media.items()}
        rest["mm_processor_kwargs"] = options | ({"sampling_rate": 16000} if "audio" in media else {})
        self.expanded = {"prompt_ids": self.inputs["input_ids"][0].tolist(), **rest}
        self.unexpanded = {"prompt_ids": processor.tokenizer.encode(text), **rest}

    @torch.no_grad()
    def read(self, model, output):
        ids = torch.tensor([self.expanded["prompt_ids"] + output.token_ids[:-1]])
        inputs = {**self.inputs, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return getattr(model, "thinker", model)(**inputs)

    def gap(self, model, output):
        logits = self.read(model, output).logits[0, -len(output.token_ids) :] / (output.settings["temperature"] or 1)
        expected = logits.log_softmax(-1)[range(len(logits)), output.token_ids]
        return (expected - torch.tensor(output.log_probs)).abs().max().item()

    def experts(self, model, output):
        chosen, layers = [], getattr(model, "thinker", model).model.layers
        hooks = [x.mlp.gate.register_forward_hook(lambda _, __, result: chosen.append(result[2])) for x in layers]
        self.read(model, output)
        for hook in hooks:
            hook.remove()
        return torch.stack(chosen, dim=1).sort().values.byte()

    def assert_routed_alike(self, model, output):
        if not ROUTES:
            assert output.routed_experts is None
            return
        assert output.routed_experts.dtype == torch.uint8
        assert output.routed_experts.sort().values.tolist() == self.experts(model, output).tolist()


@pytest.fixture(scope="module")
def mixed(processor):
    return Prompt(processor, IMAGE, CLIP)


CASES = {
    "text": [],
    "sound": [CLIP],
    "sound that ends between tokens": [EDGE],
    "silence": [np.zeros(16_000, np.float32)],
    "several attention windows": [LONGEST],
    "two clips": [EDGE, CLIP],
    "the same clip beside a shorter": [SHORT, EDGE],
    "a long clip among short ones": [SHORT, LONGEST, EDGE],
    "image": [IMAGE],
    "video": [VIDEO],
    "all three": [VIDEO, SHORT, IMAGE, CLIP],
}


def test_a_clip_that_a_trainer_could_not_replay_gets_tokens_and_no_log_probs(server, model, processor):
    prompt = Prompt(processor, SHORT)
    with pytest.raises(InputError, match=r"audio_data: lasts 0.3\d s, .* pad it with silence to 1 s"):
        server.write(prompt.expanded)
    output = server.write(prompt.expanded, temperature=0, logprobs=False)
    assert output.token_ids == prompt.read(model, output).logits[0, -len(output.token_ids) :].argmax(-1).tolist()
    prompt.assert_routed_alike(model, output)


@pytest.mark.parametrize("case", CASES)
def test_log_probs_and_experts_are_transformers(server, model, processor, checkpoint, case):
    prompt = Prompt(processor, *CASES[case], **(SMALL_FRAMES if case == "all three" else {}))
    output = server.write(prompt.expanded)
    print(f"{case}: the gap is {prompt.gap(model, output):.1e}")
    assert prompt.gap(model, output) < 2e-5
    prompt.assert_routed_alike(model, output)
    # This one comes from the prefix cache.
    again = server.write(prompt.unexpanded)
    assert (again.token_ids, again.extra_fields["num_prompt_tokens"]) == (
        output.token_ids,
        len(prompt.expanded["prompt_ids"]),
    )
    prompt.assert_routed_alike(model, again)
    check = TokenReplayCheck(checkpoint, policy=model)
    assert check(output, **prompt.expanded).cause is check(output, **prompt.unexpanded).cause is None


def test_a_request_does_not_depend_on_its_neighbours_or_on_preemption(server, model, processor):
    prompts = [Prompt(processor, sound(length, seed=length)) for length in range(16_001, 54_000, 2_777)]
    before = server.get_stats()["preemptions"]
    server.abort_all_requests()
    calls = [server.start(prompt.expanded, **SAMPLED | {"max_tokens": 100}) for prompt in prompts]
    server.resume()
    for prompt, output in zip(prompts, ray.get(calls), strict=True):
        assert prompt.gap(model, output) < 2e-5
        prompt.assert_routed_alike(model, output)
    assert server.get_stats()["preemptions"] > before


@needs_routes
def test_the_replay_fails_on_another_sound_and_on_other_experts(server, checkpoint, mixed):
    check, output = TokenReplayCheck(checkpoint), server.write(mixed.expanded)
    assert not check.policy.has_talker
    assert check(output, **mixed.expanded).ok
    assert check(output, **mixed.expanded | {"audio_data": [sound(len(CLIP), 9)]}).cause.startswith("prediction")
    output.routed_experts[5, 1] = (output.routed_experts[5, 1] + 1) % 4
    assert check(output, **mixed.expanded).cause.startswith("routing: in layer 1, 1 token")


def test_a_video_keeps_its_rate(server, model, processor):
    prompt = Prompt(processor, VIDEO, CLIP, fps=2.0, **SMALL_FRAMES)
    assert prompt.gap(model, server.write(prompt.expanded)) < 2e-5


def test_a_trainers_float_frames_are_not_rounded(server, model, processor):
    frames = torch.from_numpy(PIXELS[:4]).permute(0, 3, 1, 2).float()
    prompt = Prompt(processor, frames, **SMALL_FRAMES)
    assert prompt.gap(model, server.write(prompt.expanded)) < 2e-5


def url_part(kind, file):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": f"data:{kind}/any;base64,{base64.b64encode(file).decode()}"}}


def test_a_video_file_is_timed_as_it_was_sampled_whichever_way_it_comes(server, model, processor, checkpoint):
    frames = np.random.default_rng(0).integers(256, size=(60, 64, 96, 3), dtype=np.uint8)
    file, trainers = movie(frames, 30), Prompt(processor, frames[::15], fps=2.0)
    chat = [{"role": "user", "content": [url_part("video", file), {"type": "text", "text": "What is this?"}]}]
    as_argument = {"prompt_ids": trainers.unexpanded["prompt_ids"], "video_data": file}
    tokenized = server.tokenize(chat), server.tokenize("<video>What is this?", video_data=[file])
    for request in (as_argument, *tokenized, {"prompt_ids": server.render({"messages": chat})}):
        assert trainers.gap(model, output := server.write(request)) < 2e-5
    assert TokenReplayCheck(checkpoint, policy=model)(output, **as_argument).cause is None


def test_a_deep_grey_png_in_a_chat_is_the_picture_that_it_shows(server, model, processor):
    Image.fromarray(PIXELS[0, ..., 0] * np.uint16(257)).save(file := io.BytesIO(), "PNG")
    chat = [
        {"role": "user", "content": [url_part("image", file.getvalue()), {"type": "text", "text": "What is this?"}]}
    ]
    trainers = Prompt(processor, Image.fromarray(PIXELS[0, ..., 0]).convert("RGB"))
    for request in (server.tokenize(chat), {"prompt_ids": server.render({"messages": chat})}):
        assert trainers.gap(model, server.write(request)) < 2e-5


def test_files_and_chat_messages_give_what_the_waveform_gives(server, checkpoint):
    stereo = np.stack([sound(50_000), sound(50_000, 1)], axis=1)
    file = encoded(stereo, 44_100, "WAV", "FLOAT")
    prompt = server.tokenize("Is <audio> in <image>?", None, IMAGE, [(stereo, 44_100)])
    expected = server.write(prompt, **GREEDY)
    assert TokenReplayCheck(checkpoint)(expected, **prompt | {"audio_data": file}).ok
    clip = {"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode(), "format": "wav"}}
    words = [{"type": "text", "text": text} for text in ("Is ", " in ", "?")]
    chat = [{"role": "user", "content": [words[0], clip, words[1], image_part(IMAGE), words[2]]}]
    rendered = json.loads(json.dumps(server.render({"messages": chat})))
    for request in (prompt | {"audio_data": file}, server.tokenize(chat), {"prompt_ids": rendered}):
        assert server.write(request, **GREEDY).log_probs == pytest.approx(expected.log_probs, abs=2e-5)


def test_what_cannot_be_heard_is_refused_by_name(server, processor, mixed):
    one, two = Prompt(processor, CLIP).unexpanded, Prompt(processor, CLIP, CLIP).unexpanded
    video = Prompt(processor, VIDEO, CLIP, **SMALL_FRAMES).unexpanded
    nan = base64.b64encode(encoded(CLIP * np.nan, 16_000, "WAV", "FLOAT")).decode()
    for message, request in [
        (r"audio_data\[0\]: is empty", one | {"audio_data": [CLIP[:0]]}),
        (r"audio_data\[1\]: holds values that are not finite", two | {"audio_data": [CLIP, CLIP * np.inf]}),
        (r"audio_data\[0\]: lasts 601 s", one | {"audio_data": [(np.zeros(601_000), 1000)]}),
        ("max_model_len", one | {"audio_data": [np.zeros(16_000 * 90)]}),
        ("encoder cache", one | {"audio_data": [np.zeros(16_000 * 70)]}),
        ("audio_data: is missing", one | {"audio_data": None}),
        ("audio_data: has 1 item", two | {"audio_data": [CLIP]}),
        ("placeholder", one | {"audio_data": [CLIP, CLIP]}),
        ("does not fit its item", mixed.expanded | {"audio_data": [LONGEST]}),
        ("sampling rate", one | {"mm_processor_kwargs": {"sampling_rate": 8000}}),
        (
            "audio_data: the media take 15000 tokens",
            two | {"audio_data": [encoded(np.zeros(600_000), 1000, "flac")] * 2},
        ),
        ("image_data: .* pixels in all", mixed.unexpanded | {"image_data": [Image.new("1", (6000, 6000))] * 12}),
        ("mm_processor_kwargs.hop_length", one | {"mm_processor_kwargs": {"hop_length": 80}}),
        ("use_audio_in_video", video | {"mm_processor_kwargs": {"use_audio_in_video": True}}),
        ("mm_processor_kwargs.fps", video | {"mm_processor_kwargs": {"fps": 4.0}}),
    ]:
        with pytest.raises(InputError, match=message):
            server.write(request)
    clip = {"type": "input_audio", "input_audio": {"data": nan, "format": "wav"}}
    with pytest.raises(InputError, match="not finite"):
        server.render({"messages": [{"role": "user", "content": [clip]}]})
    assert server.write(one).stop_reason == "completed"


def test_the_trainers_lengths_bound_a_response(server):
    for prompt_tokens, written in ((10, 9), (68, 5), (100, 1)):
        assert len(server.write({"prompt_ids": [9] * prompt_tokens}, max_tokens=None).token_ids) == written


def test_cancel_and_resume_keep_the_tokens_and_their_experts(server, model, mixed):
    settings = SAMPLED | {"max_tokens": LONG, "n": 2}
    whole = server.write(mixed.expanded, **settings)
    cut = server.cut_short(lambda: server.start(mixed.expanded, **settings), tokens=6)
    assert 0 < len(cut.token_ids) < LONG
    mixed.assert_routed_alike(model, cut)
    partial = json.loads(json.dumps(cut.partial))
    resumed = server.generate(**mixed.expanded, request_id="rest", resume_from=partial)
    for sample, expected in zip(resumed.samples(), whole.samples(), strict=True):
        assert sample.token_ids == expected.token_ids
        mixed.assert_routed_alike(model, sample)
    with pytest.raises(InputError, match="other media"):
        server.generate(
            **mixed.expanded | {"audio_data": [sound(len(CLIP), 9)]}, request_id="other", resume_from=partial
        )

    media = mixed.expanded["image_data"], None, [CLIP]
    rest = server.generate_for_partial(mixed.expanded["prompt_ids"] + whole.token_ids[:5], SAMPLED, "on", *media)
    assert rest[0] == whole.token_ids[5:17]


def test_the_second_releases_partial_state_with_sound_resumes(server):
    stored = Path(__file__).parents[2] / "fixtures" / "f467493"
    group, partial = load_rollouts(stored / "folder")[1], json.loads((stored / "token_partial.json").read_text())

    def key_at_this_path(server):
        reading = server._supervisor.engine.jobs.prompt(Request.of(group.request))
        return ThreadPoolExecutor().submit(asyncio.run, reading).result().key

    # In that format the key of a clip includes the checkpoint's path, which was another one then.
    key = ray.get(server.handle.__ray_call__.remote(key_at_this_path))
    resumed = server.generate(**group.request, resume_from=partial | {"prompt_key": key})
    assert resumed.token_ids == group.samples[0].token_ids
    assert resumed.log_probs == pytest.approx(group.samples[0].log_probs, abs=1e-4)


@needs_routes
def test_tokens_from_before_an_update_keep_the_experts_that_wrote_them(server, model, mixed, restoring):
    cut = server.cut_short(lambda: server.start(mixed.expanded, **SAMPLED | {"max_tokens": LONG}))
    trained = copy.deepcopy(model)
    disturb(trained.thinker.parameters())
    server.update_weights(trained)
    resumed, old = server.generate(**mixed.expanded, request_id="rest", resume_from=cut.partial), cut.routed_experts
    new = mixed.experts(trained, resumed)
    assert not torch.equal(new[: len(old)], old.sort().values)
    assert torch.equal(resumed.routed_experts[: len(old)], old)
    assert torch.equal(resumed.routed_experts[len(old) :].sort().values, new[len(old) :])


def test_a_stream_and_a_stop_string_across_a_seam_have_their_experts(server, model, processor, mixed):
    letters = {"allowed_token_ids": processor.tokenizer.convert_tokens_to_ids(list("bcdfghjkmpqvwxyz"))}
    settings = SAMPLED | letters | {"max_tokens": LONG, "temperature": 2}
    *_, last = server.handle.generate_stream.remote(**mixed.expanded, sampling_params=settings, request_id="stream")
    whole = ray.get(last).output
    mixed.assert_routed_alike(model, whole)
    cut = server.cut_short(lambda: server.start(mixed.expanded, **settings))
    seam = len(cut.token_ids)
    cut.partial = with_settings(cut.partial, stop=[whole.extra_fields["text"][seam - 3 : seam + 2]])
    resumed = server.generate(**mixed.expanded, request_id="rest", resume_from=cut.partial)
    assert resumed.token_ids == whole.token_ids[: seam + 2]
    mixed.assert_routed_alike(model, resumed)


def by_expert(state):
    """As checkpoints and verl's sender spell them."""
    for name, tensor in state.items():
        layer, _, stack = name.rpartition(".")
        if not layer.endswith(".experts"):
            yield name, tensor
            continue
        members = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for expert, matrices in enumerate(tensor):
            for member, matrix in zip(members, matrices.chunk(len(members)), strict=True):
                yield f"{layer}.{expert}.{member}.weight", matrix.clone()


SPELLINGS = {
    "with its talker": lambda model: model,
    "the thinker alone": lambda model: model.thinker,
    "by expert": lambda model: dict(by_expert(model.state_dict())),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_full_update_reaches_every_part(server, model, mixed, restoring, spelling):
    trained = copy.deepcopy(model)
    disturb(trained.parameters())
    assert server.update_weights(SPELLINGS[spelling](trained))["missing"] == 0
    output = server.write(mixed.expanded)
    assert mixed.gap(trained, output) < 2e-5 < 0.01 < mixed.gap(model, output)


def test_an_expert_that_does_not_exist_or_fit_is_refused_for_free(server, model, mixed):
    experts = "thinker.model.layers.0.mlp.experts"
    for message, tensors in [
        ("no tensor", {f"{experts}.4.up_proj.weight": torch.ones(24, 32)}),
        ("no tensor", {"talker.nothing.weight": torch.ones(1)}),
        ("has shape", {f"{experts}.gate_up_proj": torch.ones(4, 32, 48)}),
    ]:
        with pytest.raises(WeightSyncError, match=message):
            server.update_weights({f"{experts}.0.up_proj.weight": torch.ones(24, 32), **tensors})
    assert mixed.gap(model, server.write(mixed.expanded)) < 2e-5


def with_lora(model, seed=0, **config):
    torch.manual_seed(seed)
    options = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "o_proj"], "target_parameters": ON_EXPERTS}
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**options | config))
    disturb((weight for name, weight in adapted.named_parameters() if "lora_B" in name), seed)
    return adapted


def as_verl_sends(adapted):
    return peft.get_peft_model_state_dict(adapted), adapted.peft_config["default"].to_dict()


@pytest.mark.parametrize("as_module", [True, False])
@pytest.mark.parametrize("part", ["whole", "thinker"])
def test_a_lora_reaches_the_experts_and_leaves_no_trace(server, model, mixed, restoring, part, as_module):
    before = server.remove_lora()["fingerprint"]
    patterns = {"rank_pattern": {"gate_up_proj": 3}, "alpha_pattern": {"down_proj": 1}}
    for seed, config in enumerate([{}, patterns, {"target_parameters": ON_EXPERTS[1:2]}]):
        adapted = with_lora(model if part == "whole" else model.thinker, seed, **config)
        report = server.update_weights(*([adapted] if as_module else as_verl_sends(adapted)))
        output = server.write(mixed.expanded)
        assert report["fingerprint"] != before
        assert mixed.gap(adapted, output) < 2e-5 < 0.01 < mixed.gap(model, output)
    assert server.remove_lora()["fingerprint"] == before


def test_a_lora_on_experts_outlasts_sleep_and_a_new_base(server, model, mixed, restoring):
    adapted = with_lora(model)
    server.update_weights(*as_verl_sends(adapted))
    server.sleep()
    server.wake_up()
    assert mixed.gap(adapted, server.write(mixed.expanded)) < 2e-5
    stack = adapted.thinker.model.layers[0].mlp.experts.get_base_layer().down_proj
    stack.data[1] *= 2
    server.update_weights({"thinker.model.layers.0.mlp.experts.1.down_proj.weight": stack.data[1]})
    assert mixed.gap(adapted, server.write(mixed.expanded)) < 2e-5
    # The module's frozen base is the checkpoint's, and the engine's no longer is.
    fresh = with_lora(model.thinker)
    server.update_weights(fresh)
    assert mixed.gap(fresh, server.write(mixed.expanded)) < 2e-5


def test_a_lora_on_one_experts_matrix_as_transformers_4_trained_them(server, model, mixed, restoring):
    down, up = torch.randn(2, 32), torch.randn(24, 2) / 10
    layer = "base_model.model.thinker.model.layers.1.mlp.experts.2.up_proj"
    server.update_weights({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}, {"r": 2, "lora_alpha": 4})
    merged = copy.deepcopy(model)
    merged.thinker.model.layers[1].mlp.experts.gate_up_proj.data[2, 24:] += 2 * up @ down
    output = server.write(mixed.expanded)
    assert mixed.gap(merged, output) < 2e-5 < 1e-3 < mixed.gap(model, output)


def test_a_lora_that_lacks_some_of_its_experts_is_refused(server, model, mixed):
    tensors, config = as_verl_sends(with_lora(model))
    some = {name: tensor for name, tensor in tensors.items() if "layers.1.mlp.experts.lora" not in name}
    with pytest.raises(WeightSyncError, match=r"lacks 1 .*layers\.1\.mlp\.experts\.down_proj"):
        server.update_weights(some, config)
    assert mixed.gap(model, server.write(mixed.expanded)) < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("expert_parallel", [False, True])
def test_two_ranks_start_empty_and_account_for_every_expert(ray_cluster, checkpoint, model, mixed, expert_parallel):
    engine = {"vllm_omni": ENGINE | {"enable_expert_parallel": expert_parallel}}
    config = OMNI | {"tensor_model_parallel_size": 2, "load_format": "dummy", "engine_kwargs": engine}
    server = TokenRemote.launch(config, checkpoint)
    try:
        pieces = dict(by_expert(model.thinker.state_dict()))
        last = {(name := "model.layers.1.mlp.experts.3.up_proj.weight"): pieces.pop(name)}
        assert server.update_weights(pieces)["missing"] == 1
        assert server.update_weights(last)["missing"] == 0
        for policy in (model, with_lora(model)):
            server.update_weights(policy)
            output = server.write(mixed.expanded)
            assert mixed.gap(policy, output) < 2e-5
            mixed.assert_routed_alike(policy, output)
    finally:
        server.shutdown()
        ray.kill(server.handle)

"""The families without an engine."""

import importlib
import json
import shutil
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.qwenimage.pipeline_qwenimage import calculate_shift
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from omni_rollout.api.config import ServerConfig
from omni_rollout.api.request import Request
from omni_rollout.base.errors import InputError
from omni_rollout.files.recipes import load_recipe, shipped_recipes
from omni_rollout.pipelines.families.qwen_image import QwenImage
from omni_rollout.pipelines.registry import ENTRY_POINT_GROUP, open_family
from omni_rollout.pipelines.requests import read_prompts, tokenize_prompts
from omni_rollout.pipelines.shared.packing import pack, unpack
from omni_rollout.pipelines.speedups.single_frame import flatten_convolutions
from omni_rollout.sampling.plan import make_plan
from omni_rollout.sampling.settings import resolve_settings
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tiny.shapes import TOY_MODEL
from omni_rollout.verl.rules.agreement import disagreements
from omni_rollout.verl.trainer_config import TrainerConfig

RECIPES = {
    "demo": ("qwen-image", 8, 10, 2, False),
    "qwen_image_flow_grpo": ("qwen-image", 16, 10, 2, False),
    "qwen_image_flow_grpo_exact": ("qwen-image", 16, 10, 2, False),
    "sd35_flow_grpo": ("sd3", 8, 10, 3, False),
    "wan22_dance_grpo": ("wan-ti2v", 8, 10, 2, True),
    "flux_dance_grpo": ("flux", 12, 16, 15, True),
    "flux_mix_grpo": ("flux", 12, 25, 4, True),
    "flux_branch_grpo": ("flux", 16, 20, 19, True),
    "wan22_i2v_dance_grpo": ("wan-i2v", 8, 10, 2, True),
    "z_image_flow_grpo": ("z-image", 16, 10, 2, False),
    "flux2_klein_flow_grpo": ("flux2-klein", 16, 10, 2, False),
    "ltx2_flow_grpo": ("ltx2", 8, 24, 3, False),
    "minimax_h3_diffusion_nft": ("minimax-h3", 16, 9, 0, False),
    "bagel_flow_grpo": ("bagel", 16, 14, 2, False),
    "qwen_image_dual_grpo": ("qwen-image", 16, 10, 2, False),
    "ltx2_guided_flow_grpo": ("ltx2", 8, 24, 3, False),
    "minimax_h3_ref2va_flow_grpo": ("minimax-h3", 8, 9, 2, False),
}


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_shipped_recipe_plans_what_was_published(families, name):
    recipe = load_recipe(name)
    config = ServerConfig.read(recipe["rollout"], recipe["model"] | {"path": "unused"})
    family = open_family(families[RECIPES[name][0]].checkpoint.folder, config.model.architecture)
    tiny = {"spatio_temporal_guidance_blocks": [0]} if "stg_scale" in config.sampling_defaults else {}
    settings = family.read_settings(config.sampling_defaults | tiny)
    plan = make_plan(settings, family.schedule(settings), 0, tuple((at, 0) for at in config.options.branch_points))
    assert (recipe["rollout"]["n"], len(plan.steps), len(plan.window), settings.share_start) == RECIPES[name][1:]
    trainer = TrainerConfig.of_sections(recipe["rollout"], recipe["model"] | {"path": "unused"})
    trainer = replace(trainer, likely_architecture=family.checkpoint.architecture)
    assert not list(disagreements(trainer))


@given(st.sampled_from(["qwen-image", "flux", "sd3"]), st.integers(2, 60), st.integers(1, 64), st.integers(1, 64))
def test_timesteps_are_bit_equal_to_diffusers(families, name, steps, rows, columns):
    family = families[name]
    scheduler = family.checkpoint.load("scheduler")
    if name == "sd3":
        scheduler.set_timesteps(steps)
    else:
        keys = "base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift"
        shift = calculate_shift(rows * columns, *(scheduler.config[key] for key in keys))
        scheduler.set_timesteps(sigmas=np.linspace(1.0, 1 / steps, steps), mu=shift)
    given = {"num_inference_steps": steps, "height": 16 * rows, "width": 16 * columns}
    ours = family.schedule(resolve_settings(given, {}, family.settings_class))
    assert (list(ours.timesteps), list(ours.sigmas)) == (scheduler.timesteps.tolist(), scheduler.sigmas.tolist())


@given(st.integers(2, 60))
def test_wans_timesteps_are_bit_equal_to_the_trainers(families, steps):
    even = torch.from_numpy(np.linspace(1.0, 0.0, steps + 1)).float()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(steps, sigmas=(5.0 * even / (1 + 4.0 * even))[:steps].numpy())
    ours = families["wan-ti2v"].schedule(families["wan-ti2v"].read_settings({"num_inference_steps": steps}))
    assert list(ours.timesteps) == scheduler.timesteps.tolist()


def test_wan_rounds_frames_and_refuses_a_head_that_would_not_replay(families, tmp_path):
    wan = families["wan-ti2v"]
    rounded = [wan.check_frames(resolve_settings({"num_frames": count}, {})).num_frames for count in (1, 5, 7, 8, 9)]
    assert rounded == [1, 5, 5, 9, 9]
    odd = shutil.copytree(wan.checkpoint.folder, tmp_path / "odd")
    (odd / "transformer/config.json").write_text(json.dumps(wan.config | {"attention_head_dim": 64}))
    with pytest.raises(InputError, match="would not replay"):
        open_family(odd)


@given(st.integers(1, 5), st.integers(1, 5))
def test_packing_is_diffusers(rows, columns):
    latents = torch.arange(2 * 3 * 4 * rows * columns).view(2, 3, 2 * rows, 2 * columns)
    assert pack(latents).equal(diffusers.QwenImagePipeline._pack_latents(latents, 2, 3, 2 * rows, 2 * columns))
    assert unpack(pack(latents), rows, columns).equal(latents)


@torch.no_grad()
def test_two_dimensional_convolutions_decode_the_same_frame(families):
    vae, latents = families["qwen-image"].checkpoint.load("vae"), torch.linspace(-2, 2, 768).view(2, 16, 1, 4, 6)
    expected = vae.decode(latents).sample
    flatten_convolutions(vae)
    torch.testing.assert_close(vae.decoder(vae.post_quant_conv(latents)).clamp(-1, 1), expected, atol=1e-5, rtol=0)


def test_an_edits_image_goes_through_the_vae_once_for_both_prompts(tmp_path):
    family, calls = open_family(build_tiny_model("qwen-image-edit", tmp_path)), []
    family.load(torch.float32, torch.device("cpu"), lambda part: None)
    family.parts["vae"].encoder.register_forward_hook(lambda *_: calls.append(1))

    def encode(colour, pixels=4096):
        settings = resolve_settings({"condition_pixels": pixels}, family.defaults)
        sent = Request(**tokenize_prompts(family, "a hat", " ", Image.new("RGB", (64, 64), colour)))
        return [family.encode(prompt, settings) for prompt in read_prompts(family, sent, settings)]

    held = [encode("red"), encode("blue"), encode("red", 1024)]
    assert len(calls) == 3
    assert not held[0][1]["condition_image_latents"].equal(held[1][1]["condition_image_latents"])
    held.clear()
    encode("red")
    assert len(calls) == 4


def test_another_package_adds_a_family_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "outside.py").write_text(f"from {QwenImage.__module__} import QwenImage\nclass Mine(QwenImage): ...")
    info = tmp_path / "outside-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: outside\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{ENTRY_POINT_GROUP}]\nMyPipeline = outside:Mine\n")
    with pytest.raises(InputError, match="no family runs 'MyPipeline'"):
        open_family(TOY_MODEL, "MyPipeline")
    monkeypatch.syspath_prepend(tmp_path)
    assert type(open_family(TOY_MODEL, "MyPipeline")) is importlib.import_module("outside").Mine


def loaded(family):
    family = open_family(family.checkpoint.folder)
    family.load(torch.float32, torch.device("cpu"), lambda part: None)
    return family


def encoded(family, arguments, **given):
    settings = resolve_settings(given, family.defaults)
    return family.encode(read_prompts(family, Request(**arguments), settings)[0], settings)


@torch.no_grad()
def test_each_of_sd3s_clips_reads_its_own_tokens(families):
    family, text = loaded(families["sd3"]), "stop! go!"
    pipeline = diffusers.DiffusionPipeline.from_pretrained(family.checkpoint.folder)
    embeds, _, pooled, _ = pipeline.encode_prompt(text, None, None, do_classifier_free_guidance=False)
    sent = tokenize_prompts(family, text)
    ours = encoded(family, sent)
    torch.testing.assert_close((ours["prompt_embeds"], ours["pooled_prompt_embeds"]), (embeds[0], pooled[0]))
    del sent["extra_prompt_ids"]["clip_2"]
    assert not encoded(family, sent)["prompt_embeds"].allclose(embeds[0], atol=1e-3)
    # Stored partial states hold a hash of these ids.
    assert set(tokenize_prompts(family, "stop go")["extra_prompt_ids"]) == {"clip", "t5"}


@torch.no_grad()
def test_an_edits_encoder_gets_all_that_the_processor_gives(tmp_path):
    family, image = (
        loaded(open_family(build_tiny_model("qwen-image-edit", tmp_path))),
        Image.effect_noise((112, 112), 50),
    )
    processor, encoder = family.checkpoint.load("processor"), family.checkpoint.load("text_encoder")
    inputs = processor(
        text=processor.tokenizer.decode(tokenize_prompts(family, "a hat", None, image)["prompt_ids"]),
        images=[image.convert("RGB")],
        return_tensors="pt",
    )
    sent = {"prompt_ids": inputs.input_ids[0], "image_data": [image]}
    ours = encoded(family, sent, condition_pixels=32 * 32, max_sequence_length=8192)["prompt_embeds"]
    torch.testing.assert_close(ours, encoder.model(**inputs).last_hidden_state[0, 64:])
    del inputs["mm_token_type_ids"]
    assert not ours.allclose(encoder.model(**inputs).last_hidden_state[0, 64:], atol=1e-4)


def test_a_long_limit_is_accepted_and_a_prompt_past_the_positions_is_not(families):
    qwen, settings = families["qwen-image"], resolve_settings({"max_sequence_length": 8192}, {})
    assert read_prompts(qwen, Request([5] * (34 + 4064)), qwen.check_settings(settings))
    with pytest.raises(InputError, match=r"prompt_ids: has 4065 tokens, .* positions for 4064"):
        read_prompts(qwen, Request([5] * (34 + 4065)), settings)
    with pytest.raises(InputError, match="max_sequence_length: must be at most 4096"):
        families["flux"].check_settings(settings)


def test_frozen_parts_are_read_on_the_host_and_then_moved(families, monkeypatch):
    family, defaults = open_family(families["sd3"].checkpoint.folder), []
    load = family.load_frozen
    monkeypatch.setattr(family, "load_frozen", lambda part: defaults.append(torch.empty(0).device.type) or load(part))
    with torch.device("meta"):
        family.load(torch.float32, torch.device("meta"), lambda part: torch.nn.Linear(1, 1))
    assert defaults == ["cpu"] * 4
    assert all(parameter.is_meta for part in family.parts.values() for parameter in part.parameters())

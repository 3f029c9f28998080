"""What the video and image families settle without an engine."""

import shutil

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from omni_rollout.api.config import ServerConfig
from omni_rollout.api.request import Request
from omni_rollout.base.errors import InputError
from omni_rollout.diffusion.job import DiffusionJobMaker
from omni_rollout.diffusion.loop.pixels import finish_pixels
from omni_rollout.pipelines.families import ltx2
from omni_rollout.pipelines.families.minimax_h3 import family as minimax_h3
from omni_rollout.pipelines.registry import BUILT_IN, BUILT_IN_KEYS, family_class, open_family
from omni_rollout.pipelines.requests import read_prompts, tokenize_prompts
from omni_rollout.pipelines.shared.windows import decode_in_windows
from omni_rollout.sampling.partial import PartialState, check_fits
from omni_rollout.sampling.plan import choose_window, make_plan
from omni_rollout.sampling.sample import Sample, advance
from omni_rollout.sampling.settings import SamplingSettings


def read(family, images=0, side=64, **settings):
    pictures = [Image.new("RGB", (side, side))] * images
    settings = family.read_settings(settings, pictures)
    read_prompts(family, Request.of(tokenize_prompts(family, "a fox", None, pictures)), settings)
    return settings


@pytest.mark.parametrize(
    ("name", "sent", "message"),
    [
        ("wan-i2v", {}, "image_data: .* takes 1 to 2 input"),
        ("wan-i2v", {"images": 1, "frame_indices": [-1]}, r"frame_indices: must be \[0\] or"),
        ("wan-i2v", {"images": 1, "num_frames": 1}, "num_frames: must be 5"),
        ("wan-ti2v", {"images": 2}, "image_data: .* takes 0 to 1 input"),
        ("wan-ti2v", {"frame_indices": [0]}, "frame_indices: names 1 frame"),
        ("wan-ti2v", {"images": 1, "whole_timesteps": True}, "image_data: verl-omni's Wan trainer"),
        ("wan-2.1", {"images": 1}, "image_data: .* takes no input"),
        ("z-image", {"images": 1}, "image_data: .* takes no input"),
        ("z-image", {"task": "t2va"}, "task: unknown key"),
        ("flux2-klein", {"images": 1, "side": 48}, r"image_data\[0\]: 48x48 is outside"),
        ("ltx2", {"max_sequence_length": 100}, "max_sequence_length: must be a multiple"),
        ("ltx2", {"num_frames": 1, "frame_rate": 120}, "frame_rate: leaves no time"),
        ("minimax-h3", {"task": "fl2va"}, "image_data: task=fl2va takes one image or two"),
        ("minimax-h3", {"task": "t2va", "images": 1}, "image_data: task=t2va takes no image"),
        ("minimax-h3", {"task": "ref2va"}, "task: .*'t2va' or 'fl2va'"),
        ("minimax-h3", {"images": 1, "frame_indices": [7]}, "frame_indices: must be"),
        ("minimax-h3", {"true_cfg_scale": 4}, "true_cfg_scale: must be at most 1"),
        ("minimax-h3", {"two_schedules": True, "tail_steps": 2}, "tail_steps: cannot be set with two_schedules"),
        ("minimax-h3", {"for_verl_omni": True, "video_flow_shift": 6}, "video_flow_shift: must be 12"),
        ("minimax-h3", {"frame_rate": 30}, "frame_rate: must be 24"),
        ("minimax-h3", {"num_frames": 363}, "num_frames: 363 is over"),
        ("minimax-h3", {"height": 64}, "height, width: give both"),
        ("minimax-h3", {"aspect_ratio": "9:1"}, "height, width: .*4:1"),
    ],
)
def test_what_a_model_cannot_use_or_lacks_is_refused_by_name(families, name, sent, message):
    with pytest.raises(InputError, match=message):
        read(families[name], **sent)


def test_sizes_follow_the_aspect_ratio_or_the_image(families):
    sizes = [
        read(families["minimax-h3"]),
        read(families["minimax-h3"], aspect_ratio="9:16"),
        read(families["minimax-h3"], images=1),
        read(families["flux2-klein"], images=1, side=100),
    ]
    assert [(each.height, each.width) for each in sizes] == [(768, 1344), (1344, 768), (768, 768), (96, 96)]


def test_the_keys_that_are_known_without_a_checkpoint_are_the_families():
    keys = {key for name in BUILT_IN for key in family_class(name).settings_class.model_fields}
    assert keys - {*SamplingSettings.model_fields} == BUILT_IN_KEYS


def test_minimax_h3_opens_from_the_folder_that_verl_omnis_recipe_names(families, tmp_path):
    root = shutil.copytree(families["minimax-h3"].checkpoint.folder, tmp_path / "MiniMax-H3")
    (root / "FL2VA").mkdir()
    for folder, name in ((root, "MiniMaxH3ModularPipeline"), (root / "FL2VA", "MiniMaxH3Pipeline")):
        (folder / "model_index.json").write_text(f'{{"_class_name": "{name}"}}')
    checkpoint = open_family(root / "FL2VA", "MiniMaxH3Pipeline").checkpoint
    assert (checkpoint.folder, checkpoint.has("audio_vae")) == (root, True)


@given(
    st.sampled_from(["wan-2.1", "flux", "z-image", "flux2-klein", "minimax-h3"]), st.floats(0.5, 20), st.integers(3, 40)
)
def test_flow_shift_multiplies_the_odds_of_noise(families, name, shift, steps):
    schedules = (
        families[name].schedule(read(families[name], flow_shift=x, num_inference_steps=steps)) for x in (1, shift)
    )
    plain, shifted = (np.array(schedule.sigmas[1:-1]) for schedule in schedules)
    np.testing.assert_allclose(np.diff(plain), np.diff(plain)[0] if len(plain) > 1 else [], rtol=1e-3)
    np.testing.assert_allclose(shifted / (1 - shifted), shift * plain / (1 - plain), rtol=1e-3)


@pytest.mark.parametrize("name", ["sd3", "qwen-image", "ltx2"])
def test_flow_shift_gives_the_table_of_a_scheduler_with_that_shift(families, name):
    config = families[name].checkpoint.config("scheduler") | {"shift": 7.0, "use_dynamic_shifting": False}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(config)
    scheduler.set_timesteps(8, sigmas=None if name == "sd3" else np.linspace(1, 1 / 8, 8))
    settings = families[name].read_settings({"flow_shift": 7, "num_inference_steps": 8})
    assert list(families[name].schedule(settings).timesteps) == scheduler.timesteps.tolist()


def test_ltx2_draws_the_steps_that_verl_omnis_adapter_draws(families):
    recipe = {"sde_window_size": 3, "sde_window_range": (0, 10), "sde_contiguous": False, "num_inference_steps": 24}
    windows = [
        choose_window(read(families["ltx2"], **recipe, global_steps=step), key) for step, key in ((1, 0), (1, 5))
    ]
    assert windows == [(1, 2, 6)] * 2


@given(st.integers(1, 8), st.integers(0, 50), st.booleans())
def test_a_window_with_gaps_is_recorded_and_can_be_resumed_at_any_step(families, size, step, contiguous):
    family, sent = families["ltx2"], {"sde_window_size": size, "global_steps": step, "sde_contiguous": contiguous}
    settings = read(family, **sent, num_inference_steps=8, sde_type="sde")
    plan = make_plan(settings, family.schedule(settings), 0)
    sample, seen = Sample(plan, (2,), torch.device("cpu"), True), {}
    while not sample.finished:
        if position := sample.position:
            check_fits(PartialState({}, (), 0, sample.progress, 0), plan, (2,), True)
        before = sample.progress.latent
        advance([sample], torch.ones(1, 2), 0)
        seen |= {position: before, position + 1: sample.progress.latent} if position in plan.window else {}
    assert len(plan.window) == len(sample.progress.log_probs) == size
    assert torch.stack(sample.progress.window_latents).equal(torch.stack([*seen.values()]))


@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 4), st.integers(0, 4))
def test_windows_give_each_frame_once_and_stay_small(total, size, before, after):
    def decode(window):
        assert window.shape[2] <= before + size + after
        return torch.cat([window[:, :, :1], window[:, :, 1:].repeat_interleave(8, dim=2)], dim=2)

    latents = torch.arange(total).view(1, 1, -1, 1, 1)
    chunks = decode_in_windows(decode, latents, lambda count: 8 * count - 7, size, (before, after))
    assert torch.cat([*chunks], dim=1).flatten().tolist() == [-(-frame // 8) for frame in range(8 * total - 7)]


@pytest.mark.parametrize(("name", "module", "frames"), [("ltx2", ltx2, 400), ("minimax-h3", minimax_h3, 300)])
@torch.no_grad()
def test_a_long_video_in_windows_equals_one_decoded_whole(families, monkeypatch, name, module, frames):
    family, settings = families[name], read(families[name], num_frames=frames, height=32, width=32)
    family.parts["vae"] = family.load_frozen("vae")
    latents = torch.randn(2, *family.latent_shape(settings), generator=torch.Generator().manual_seed(0))
    chunks = list(family.decode(latents, settings))
    monkeypatch.setattr(module, "WINDOW", frames)
    [whole] = family.decode(latents, settings)
    assert len(chunks) > 2
    torch.testing.assert_close(torch.cat(chunks, dim=1), whole, atol=1e-4, rtol=0)


def test_a_chunk_that_is_not_finite_or_missing_is_noticed():
    chunks = [torch.zeros(2, 3, 3, 4, 4), torch.ones(2, 2, 3, 4, 4)]
    chunks[0][1, 0, 0, 0, 0] = torch.inf
    pixels, are_finite = finish_pixels(iter(chunks), 5, "uint8")
    assert (pixels[0, :, 0, 0, 0].tolist(), are_finite.tolist()) == ([128, 128, 128, 255, 255], [True, False])
    with pytest.raises(ValueError, match="5 frames of 6"):
        finish_pixels(iter(chunks), 6, "uint8")


def test_a_download_of_minimax_h3_without_diffusers_parts_names_them(tmp_path):
    for folder in ("FL2VA", "transformer"):
        (tmp_path / folder).mkdir()
    for path in (tmp_path, tmp_path / "FL2VA"):
        with pytest.raises(
            InputError, match=r"lacks modular_model_index\.json, text_encoder, processor, vae, audio_vae"
        ):
            open_family(path, "MiniMaxH3Pipeline")


def test_each_frozen_part_runs_in_its_makers_precision(families):
    in_float32 = {}
    for name, family in families.items():
        (family := open_family(family.checkpoint.folder)).load(torch.bfloat16, torch.device("cpu"), lambda _: None)
        frozen = {part: module for part, module in family.parts.items() if module is not None}
        in_float32[name] = {part for part, x in frozen.items() if {p.dtype for p in x.parameters()} == {torch.float32}}
    expected = {"ltx2": {"vocoder"}, "minimax-h3": {"vae", "audio_vae"}}
    assert in_float32 == {name: {"vae"} if name.startswith("wan") else expected.get(name, set()) for name in families}


def test_numbers_that_cannot_work_name_their_key(families):
    for name, settings, key in [
        ("ltx2", {"height": 704, "width": 1280, "num_frames": 361}, "flow_shift"),
        ("ltx2", {"frame_rate": 5e-324}, "frame_rate"),
        ("ltx2", {"frame_rate": 0.01}, "frame_rate"),
        ("ltx2", {"num_frames": 10**400}, "num_frames"),
        ("ltx2", {"num_frames": 10**5}, "num_frames"),
        ("ltx2", {"guidance_scale": 1e30}, "guidance_scale"),
        ("minimax-h3", {"noise_level": 1e6}, "noise_level"),
        ("minimax-h3", {"noise_level": 1e-9, "logprobs": True}, "noise_level"),
        ("minimax-h3", {"max_sequence_length": 10**9}, "prompt_ids"),
    ]:
        jobs = DiffusionJobMaker(families[name], ServerConfig.read({}, {"path": "any"}), 1)
        with pytest.raises(InputError, match=f"^{key}: "):
            jobs.single(Request([5] * (20_000 if key == "prompt_ids" else 3), settings))

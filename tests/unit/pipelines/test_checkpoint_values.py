"""A checkpoint's own values are served, or refused by name."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.ltx2 import utils as ltx2_utils
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout import InputError
from omni_rollout.pipelines.checkpoint_digest import checkpoint_digest
from omni_rollout.pipelines.families.sd3 import StableDiffusion3
from omni_rollout.pipelines.registry import open_family
from omni_rollout.pipelines.shared.schedules import flow_schedule

SCHEDULER, TRANSFORMER, INDEX = "scheduler/scheduler_config.json", "transformer/config.json", "model_index.json"
MODULAR_INDEX = "modular_model_index.json"
DISTILLED = [1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875]


@pytest.fixture
def changed(families, tmp_path):
    def change(name, files, architecture=None):
        folder = shutil.copytree(families[name].checkpoint.folder, tmp_path / "changed", dirs_exist_ok=True)
        for file, values in files.items():
            (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | values))
        return open_family(folder, architecture)

    return change


def sigmas_of(family, **given):
    return family.cached_schedule(family.read_settings(given)).sigmas


def test_minimax_h3_takes_its_shifts_and_its_canvas_from_the_checkpoint(changed):
    canvas = {"canvas_short_edge": 96, "canvas_max_pixels": 96 * 192, "reference_image_short_edge": 128}
    files = {SCHEDULER: {"shift": 10.0}, f"audio_{SCHEDULER}": {"shift": 2.0}, MODULAR_INDEX: canvas}
    family = changed("minimax-h3", files, "MiniMaxH3Ref2VA")
    settings = family.read_settings({"num_inference_steps": 9, "two_schedules": True, "aspect_ratio": "2:1"})
    schedule = family.schedule(settings)
    for part, ours in (("scheduler", schedule.sigmas), ("audio_scheduler", schedule.audio_sigmas)):
        theirs = diffusers.MiniMaxH3Scheduler.from_pretrained(family.checkpoint.folder / part)
        theirs.set_timesteps(9)
        assert list(ours) == theirs.sigmas.tolist()
    assert schedule.sigmas[1:3] == pytest.approx([0.9859, 0.9677], abs=1e-4)
    assert (settings.height, settings.width) == (96, 192)
    assert (settings.reference_image_short_edge, settings.reference_video_short_edge) == (128, 96)


def test_wan_takes_the_checkpoints_shift_except_under_a_trainer_that_has_its_own(changed):
    family = changed("wan", {SCHEDULER: {"flow_shift": 3.0}})
    assert family.read_settings({}).flow_shift == 3
    assert sigmas_of(family, num_inference_steps=2) == pytest.approx([1, 3 / 4, 0])
    assert sigmas_of(family, num_inference_steps=2, whole_timesteps=True) == pytest.approx([1, 5 / 6, 0])
    assert sigmas_of(family, num_inference_steps=2, whole_timesteps=True, shift=7) == pytest.approx([1, 7 / 8, 0])


def test_wan_applies_an_euler_schedulers_shift_once(changed):
    family = changed(
        "wan",
        {
            INDEX: {"scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"]},
            SCHEDULER: {"_diffusers_version": "0.1", "shift": 9.0},
        },
    )
    assert sigmas_of(family, num_inference_steps=2) == pytest.approx([1, 9 / 10, 0])


@given(st.text("ab ,&;<\t\n\u3000\uff0c\uff01\uff21\u201c\xc3\xa9\ufb01", max_size=12))
def test_wan_cleans_a_prompt_as_diffusers_does_with_ftfy(families, text):
    wan = families["wan"]
    assert wan.tokenize(text + "&amp;amp;")["prompt_ids"] == wan.tokenizer(prompt_clean(text + "&amp;amp;")).input_ids
    assert wan.tokenize("a\uff0cb\uff01") == wan.tokenize("a,b!")


@pytest.mark.parametrize("encoder", ["gemma3", "gemma4", "gemma4_unified"])
def test_ltx2_compresses_an_image_as_diffusers_does_for_its_encoder(changed, encoder):
    family = changed("ltx2", {"text_encoder/config.json": {"model_type": encoder}})
    stand_in = type("Encoder", (), {"config": type("Config", (), {"model_type": encoder})})
    assert family.read_settings({}).image_crf == ltx2_utils.resolve_default_image_crf(stand_in)


def test_sd3_is_as_large_as_its_transformer_says(changed):
    settings = changed("sd3", {TRANSFORMER: {"sample_size": 48}}).read_settings({})
    assert (settings.height, settings.width) == (384, 384)


def test_bagel_reads_its_sizes_from_either_file(families, changed):
    folder = changed("bagel", {}).checkpoint.folder
    config = json.loads((folder / "config.json").read_text())
    (folder / "llm_config.json").write_text(json.dumps(language := config.pop("llm_config")))
    (folder / "config.json").write_text(json.dumps(config))
    assert open_family(folder).config == families["bagel"].config
    (folder / "llm_config.json").write_text(json.dumps(language | {"rope_scaling": {"factor": 2}}))
    with pytest.raises(InputError, match="rope_scaling"):
        open_family(folder)


@pytest.mark.parametrize(
    ("name", "file", "key", "value"),
    [
        ("qwen-image", SCHEDULER, "stochastic_sampling", True),
        ("qwen-image", TRANSFORMER, "use_layer3d_rope", True),
        ("qwen-image", TRANSFORMER, "a_newer_switch", True),
        ("qwen-image", "vae/config.json", "a_newer_scale", 0.5),
        ("flux", SCHEDULER, "invert_sigmas", True),
        ("flux", INDEX, "is_turbo", True),
        ("flux", "text_encoder/config.json", "max_position_embeddings", 248),
        ("sd3", SCHEDULER, "num_train_timesteps", 500),
        ("sd3", INDEX, "scheduler", ["diffusers", "FlowMatchHeunDiscreteScheduler"]),
        ("wan", SCHEDULER, "use_dynamic_shifting", True),
        ("wan", "transformer_2/config.json", "patch_size", [2, 2, 2]),
        ("z-image", TRANSFORMER, "siglip_feat_dim", 1152),
        ("ltx2", "vae/config.json", "temporal_compression_ratio", 4),
        ("ltx2", "audio_vae/config.json", "mel_hop_length", 320),
        ("minimax-h3", "vae/config.json", "clip_length", 33),
        ("minimax-h3", MODULAR_INDEX, "a_newer_canvas", 1),
        ("bagel", "config.json", "latent_patch_size", 1),
    ],
)
def test_a_value_that_would_be_passed_over_is_refused_by_name(changed, name, file, key, value):
    with pytest.raises(InputError, match=f"^model: its .*{key}"):
        changed(name, {file: {key: value}})


def test_a_key_that_diffusers_has_dropped_is_no_variant(changed):
    assert changed("flux", {TRANSFORMER: {"_diffusers_version": "0.30.0.dev0", "once_a_key": 1}}).config["once_a_key"]


@pytest.mark.parametrize("name", ["qwen-image", "sd3", "z-image", "flux", "ltx2"])
def test_sigmas_are_shifted_as_diffusers_shifts_them(changed, name):
    family = changed(name, {SCHEDULER: {"use_dynamic_shifting": False, "shift": 2.0, "shift_terminal": None}})
    theirs = diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(family.checkpoint.folder / "scheduler")
    theirs.set_timesteps(sigmas=DISTILLED)
    assert list(sigmas_of(family, sigmas=DISTILLED, num_inference_steps=50)) == theirs.sigmas.tolist()


@pytest.mark.parametrize(("name", "counted"), [("wan", 8), ("flux2-klein", 8), ("bagel", 9), ("minimax-h3", 9)])
def test_without_a_shift_sigmas_are_the_schedule_and_decide_the_steps(families, name, counted):
    given = {"sigmas": [*DISTILLED, 0], "flow_shift": 1, "height": 64, "width": 64}
    assert sigmas_of(families[name], **given) == tuple(np.float32([*DISTILLED, 0]))
    assert families[name].read_settings(given).num_inference_steps == counted


@pytest.mark.parametrize(
    "sigmas", [[], [1], [1, 0], [0.5, 0.7], [2, 1], [1, 0.5, 0.5], [1, -1], [1, float("nan")], "a"]
)
def test_sigmas_that_do_not_fall_from_noise_are_refused(families, sigmas):
    with pytest.raises(InputError, match=r"^sigmas"):
        families["sd3"].read_settings({"sigmas": sigmas})


def test_a_family_that_does_not_read_sigmas_refuses_them(families):
    class Outside(StableDiffusion3):
        def schedule(self, settings):
            return flow_schedule(self, settings.num_inference_steps)

    with pytest.raises(InputError, match=r"sigmas: .* does not follow them"):
        sigmas_of(Outside(families["sd3"].checkpoint), sigmas=DISTILLED)


@pytest.mark.parametrize(
    ("name", "key"), [("qwen-image", "guidance_scale"), ("sd3", "true_cfg_scale"), ("bagel", "guidance_scale")]
)
def test_a_guidance_scale_under_a_name_that_the_family_does_not_read_is_refused(families, name, key):
    with pytest.raises(InputError, match=f"^{key}: is not read"):
        families[name].read_settings({key: 7, "height": 64, "width": 64})


def test_a_checkpoint_is_known_by_its_content(families, changed, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("omni_rollout.base.digests.REMEMBERED_BYTES", 10_000)
    usual, folder = checkpoint_digest(families["sd3"].checkpoint.folder), tmp_path / "changed"
    shutil.copytree(families["sd3"].checkpoint.folder, folder)
    (folder / "README.md").write_text("Not a part of the model.")
    assert checkpoint_digest(folder) == checkpoint_digest(folder) == usual
    [file] = folder.glob("transformer/*.safetensors")
    data = torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8)
    data[-5] ^= 1
    file.write_bytes(data.numpy())
    shutil.copystat(families["sd3"].checkpoint.folder / file.relative_to(folder), file)
    assert checkpoint_digest(folder) != usual
    assert checkpoint_digest(changed("sd3", {SCHEDULER: {"shift": 1.0}}).checkpoint.folder) != usual

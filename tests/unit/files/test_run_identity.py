"""A folder continues only if its samples would be the same."""

import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from omni_rollout import DiffusionOutput, InputError
from omni_rollout.cli.run_plan import RunPlan
from omni_rollout.files.folder import FolderWriter, Group
from omni_rollout.files.recipes import load_recipe
from omni_rollout.files.row_media import RowMedia, refuse_changed_media
from omni_rollout.files.rows import PromptRow
from omni_rollout.files.run_identity import run_differences
from omni_rollout.tiny.shapes import TOY_MODEL

ROWS = [PromptRow("a fox")]


def described(model=TOY_MODEL, rows=ROWS, overrides=(), lora=None):
    return RunPlan.make(load_recipe("demo", overrides, str(model), lora), rows.copy, " ").description


def adapter(file, value=1.0):
    file.parent.mkdir(exist_ok=True)
    save_file({f"transformer.proj_out.lora_{side}.weight": torch.full((2, 2), value) for side in "AB"}, file)
    return file


def test_a_checkpoint_may_move_and_may_not_change(tmp_path):
    moved = shutil.copytree(TOY_MODEL, tmp_path / "moved")
    before = described(moved)
    assert run_differences(described(), before) == []
    [file] = moved.glob("transformer/*.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    assert [line.split()[0] for line in run_differences(before, described(moved))] == ["content.checkpoint"]


def test_an_adapter_may_move_and_may_not_change(tmp_path):
    before = described(lora=adapter(tmp_path / "a.safetensors"))
    assert run_differences(before, described(lora=adapter(tmp_path / "b.safetensors"))) == []
    assert run_differences(before, described(lora=adapter(tmp_path / "a.safetensors", 2.0)))
    assert run_differences(before, described(lora=adapter(tmp_path / "low_noise.safetensors")))
    assert run_differences(before, described())


def test_a_folder_without_digests_continues_by_its_paths(tmp_path):
    file = adapter(tmp_path / "low_noise.safetensors")
    stored = described(lora=file)
    del stored["content"], stored["lora"]["components"]
    assert run_differences(stored, described(lora=f"transformer={file}")) == []
    assert "lora.components" in run_differences(stored, described(lora=file))[0]
    moved = shutil.copytree(TOY_MODEL, tmp_path / "moved")
    assert run_differences(stored, described(moved, lora=f"transformer={file}"))


def test_a_stored_groups_image_may_move_and_may_not_change(tmp_path):
    for name, colour in (("a", "red"), ("b", "red"), ("c", "blue")):
        Image.new("RGB", (8, 8), colour).save(tmp_path / f"{name}.png")
    first, moved, other = (PromptRow("a fox", images=(tmp_path / f"{name}.png",)) for name in "abc")
    assert run_differences(described(rows=[first]), described(rows=[moved])) == []
    with FolderWriter(tmp_path / "out", {}) as writer:
        writer.write(Group(0, first, {}, [DiffusionOutput(torch.zeros(1))], media_digest=RowMedia.read(first).digest))
        refuse_changed_media(writer, [moved, other])
        with pytest.raises(InputError, match="was made from other media than prompt 1 has now"):
            refuse_changed_media(writer, [other])


def test_a_trainers_keys_that_choose_the_weights_are_served_or_refused(tmp_path):
    file = adapter(tmp_path / "a.safetensors")
    assert described(overrides=[f"model.lora_adapter_path={file}"])["lora"] == described(lora=file)["lora"]
    (whole := tmp_path / "whole.yaml").write_text(
        f"actor_rollout_ref: {{model: {{}}}}\ntrainer: {{resume_mode: resume_path, resume_from_path: {file}}}"
    )
    assert load_recipe(whole)["rollout"]["engine_kwargs"]["omni_rollout"]["lora"] == str(file)
    assert described(overrides=[f"model.config_path={TOY_MODEL}/transformer"])
    for override in (f"model.config_path={tmp_path}", "model.transformer_subfolder=ema"):
        with pytest.raises(InputError, match=f"^{override.partition('=')[0]}: names another transformer"):
            described(overrides=[override])


def test_a_recording_that_the_model_cannot_use_is_refused():
    with pytest.raises(InputError, match=r"prompt 1: has video .* --video-column ''"):
        described(rows=[PromptRow("a fox", videos=(b"a file",))])

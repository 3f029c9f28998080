"""Checkpoints as they are published: several variants and formats, in shards, beside files that are never loaded."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.storage.hub import files_to_load
from omni_rollout.pipelines.storage.weight_files import choose_weights
from omni_rollout.tiny.shapes import TOY_MODEL
from omni_rollout.weights.files import read_files

# In the order of preference, as diffusers and transformers name them.
LAYOUTS = [
    ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"],
    ["model.bf16.safetensors"],
    ["model.fp16-00001-of-00001.safetensors", "model.safetensors.index.fp16.json"],
    ["pytorch_model-00001-of-00001.bin", "pytorch_model.bin.index.json"],
    ["pytorch_model.fp16.bin"],
]


@given(st.lists(st.sampled_from(LAYOUTS), unique_by=tuple), st.randoms())
def test_one_layout_is_chosen_whole(layouts, random):
    names = ["config.json", "model.onnx", *(name for layout in layouts for name in layout)]
    random.shuffle(names)
    assert choose_weights(names) == min(layouts, key=LAYOUTS.index, default=[])


def test_an_index_whose_shards_were_not_downloaded_is_passed_over():
    assert choose_weights(["model.safetensors.index.json", *LAYOUTS[2]]) == LAYOUTS[2]


def test_a_download_takes_only_what_is_loaded():
    loaded = [
        *("text_encoder/config.json", "text_encoder/model.safetensors", "tokenizer/spiece.model"),
        *("vae/diffusion_pytorch_model.fp16.safetensors", "scheduler/scheduler_config.json"),
    ]
    unused = [
        *("sd3.5_medium.safetensors", "demo.jpg", "text_encoders/t5xxl_fp16.safetensors", "vae_1_0/config.json"),
        *("text_encoder/model.fp16.safetensors", "text_encoder/flax_model.msgpack", "vae/onnx/model.onnx"),
    ]
    chosen = files_to_load(unused + loaded, ["text_encoder", "tokenizer", "vae", "scheduler"])
    assert sorted(chosen) == sorted(loaded)


@pytest.mark.slow
def test_a_real_download_leaves_the_other_formats(tmp_path, monkeypatch):
    from omni_rollout.pipelines.checkpoint import locate

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    folder = locate("sentence-transformers/all-MiniLM-L6-v2")
    assert [file.name for file in folder.rglob("*") if file.stat().st_size > 2**20] == ["model.safetensors"]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert locate("sentence-transformers/all-MiniLM-L6-v2") == folder


@pytest.mark.parametrize("both", [False, True])
def test_a_sharded_fp16_variant_loads_and_never_mixes_with_the_plain_one(tmp_path, both):
    folder = shutil.copytree(TOY_MODEL, tmp_path / "model")
    plain = {part: Checkpoint(TOY_MODEL).load(part) for part in ("transformer", "text_encoder")}
    expected = {}
    for part, module in plain.items():
        expected[part] = {name: tensor.float() * (1 if both else 2) for name, tensor in module.state_dict().items()}
        if not both:
            next((folder / part).glob("*.safetensors")).unlink()
        module.load_state_dict({name: tensor * 2 for name, tensor in module.state_dict().items()})
        module.save_pretrained(folder / part, variant="fp16", max_shard_size="100KB")

    checkpoint = Checkpoint(folder)
    for part in plain:
        torch.testing.assert_close(checkpoint.load(part, dtype=torch.float32).state_dict(), expected[part])
    pushed = {name.removeprefix("transformer."): tensor for name, tensor in read_files(folder).tensors.items()}
    for tensors in (dict(checkpoint.tensors("transformer")), pushed):
        torch.testing.assert_close(tensors, expected["transformer"], check_dtype=False)


def test_a_missing_shard_is_named(tmp_path):
    folder = shutil.copytree(TOY_MODEL, tmp_path / "model")
    index = {"weight_map": {"img_in.bias": "absent.safetensors"}}
    (folder / "transformer/diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match=r"absent\.safetensors is missing"):
        list(Checkpoint(folder).tensors("transformer"))

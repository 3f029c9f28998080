"""An adapter's file means what it means to diffusers' `load_lora_weights`."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file

from omni_rollout import InputError
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.reference import reference_class
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.weights.lora_file import LoraFile

HEADERS = {
    "none": None,
    "alpha": {"alpha": "1"},
    "diffusers": {
        "lora_adapter_metadata": json.dumps(
            {"transformer.r": 16, "transformer.lora_alpha": 4, "transformer.target_modules": ["to_q", "to_v", "to_k"]}
        )
    },
}


@pytest.fixture(
    scope="module", params=["minimax-h3", "ltx2", "qwen-image", "flux", "sd3", "wan", "z-image", "flux2-klein"]
)
def checkpoint(request, tmp_path_factory):
    return Checkpoint(build_tiny_model(request.param, tmp_path_factory.mktemp(request.param)))


def adapter_of(checkpoint, prefix):
    torch.manual_seed(0)
    module = checkpoint.load("transformer")
    module.add_adapter(LoraConfig(r=16, target_modules=["to_q", "to_v"], init_lora_weights=False))
    return {prefix + name: tensor for name, tensor in get_peft_model_state_dict(module).items()}


def changes(module):
    layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, LoraLayer)}
    deltas = {name: layer.get_delta_weight(layer.active_adapters[0]) for name, layer in layers.items()}
    return {name: delta for name, delta in deltas.items() if delta.any()}


def assert_read_as_diffusers_reads_it(checkpoint, file):
    pipeline = reference_class(checkpoint.architecture)(checkpoint, torch.float32, torch.device("cpu")).pipeline
    pipeline.load_lora_weights(str(file), low_cpu_mem_usage=False)
    LoraFile.open(file).add_to({"transformer": (ours := checkpoint.load("transformer"))}, checkpoint.architecture)
    assert changes(ours)
    torch.testing.assert_close(changes(ours), changes(pipeline.transformer))


@pytest.mark.parametrize("header", HEADERS)
def test_a_header_counts_where_it_counts_for_diffusers(checkpoint, header, tmp_path):
    save_file(adapter_of(checkpoint, "transformer."), tmp_path / "a.safetensors", HEADERS[header])
    assert_read_as_diffusers_reads_it(checkpoint, tmp_path / "a.safetensors")


@pytest.mark.parametrize("checkpoint", ["ltx2"], indirect=True)
def test_another_tools_spelling_beside_pefts_config(checkpoint, tmp_path):
    save_file(adapter_of(checkpoint, "diffusion_model."), tmp_path / "adapter_model.safetensors")
    LoraConfig(r=16, lora_alpha=16, target_modules=["to_q", "to_v"]).save_pretrained(tmp_path)
    assert_read_as_diffusers_reads_it(checkpoint, tmp_path / "adapter_model.safetensors")


@pytest.mark.parametrize("checkpoint", ["ltx2"], indirect=True)
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("text_embedding_projection.aggregate_embed.lora_A.weight", "LTX-2's connectors.*fuse_lora"),
        ("diffusion_model.transformer_blocks.0.attn1.to_q.lokr_w1", "is a LoKr.*merge it"),
        ("lycoris_transformer_blocks_0_attn1_to_q.hada_w1_a", "is a LoHa"),
    ],
)
def test_what_cannot_be_loaded_says_what_it_is(checkpoint, name, message, tmp_path):
    save_file(adapter_of(checkpoint, "diffusion_model.") | {name: torch.ones(2, 2)}, tmp_path / "a.safetensors")
    with pytest.raises(InputError, match=message):
        LoraFile.open(tmp_path / "a.safetensors").add_to(
            {"transformer": checkpoint.load("transformer")}, "LTX2Pipeline"
        )


def test_a_path_that_is_no_adapter_is_named(tmp_path):
    save_file({"proj.weight": torch.ones(1)}, tmp_path / "full.safetensors")
    (tmp_path / "pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    for name, message in [("full", "holds no LoRA"), ("pointer", "cannot read"), ("gone", "there is no file")]:
        with pytest.raises(InputError, match=f"^lora: .*{message}"):
            LoraFile.open(tmp_path / f"{name}.safetensors")

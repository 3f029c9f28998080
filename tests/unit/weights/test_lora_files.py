"""An adapter's file means what it means to diffusers' `load_lora_weights`."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file

from omni_rollout import InputError
from omni_rollout.pipelines.checkpoint import Checkpoint, open_checkpoint
from omni_rollout.pipelines.reference import reference_class
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.weights import lora_file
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


def trained(checkpoint, part="transformer", seed=0, **config):
    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 8, "target_modules": ["to_q", "to_v"], "init_lora_weights": False} | config
    module = checkpoint.load(part)
    module.register_to_config(_name_or_path="base")
    return get_peft_model(module, LoraConfig(**config))


def loaded(checkpoint, source):
    modules = {part: checkpoint.load(part) for part in ("transformer", "transformer_2") if checkpoint.has(part)}
    LoraFile.open(source).add_to(modules, checkpoint.architecture)
    return {part: changes(module) for part, module in modules.items() if changes(module)}


@pytest.mark.parametrize("checkpoint", ["wan"], indirect=True)
@pytest.mark.parametrize("names", [("transformer", "transformer_2"), ("high_noise_model", "Low-Noise"), ("a", "b")])
def test_each_of_a_pair_reaches_its_own_transformer(checkpoint, names, tmp_path):
    expected = {}
    for seed, (part, name) in enumerate(zip(("transformer", "transformer_2"), names, strict=True)):
        (module := trained(checkpoint, part, seed)).save_pretrained(tmp_path / name)
        expected[part] = changes(module.base_model.model)
    first, second = (tmp_path / name for name in names)
    torch.testing.assert_close(loaded(checkpoint, f"transformer_2={second},transformer={first}"), expected)
    if names == ("a", "b"):
        with pytest.raises(InputError, match=f"could be for either .* transformer_2={second} for the low-noise one"):
            loaded(checkpoint, second)
        return
    torch.testing.assert_close(loaded(checkpoint, tmp_path), expected)
    torch.testing.assert_close(loaded(checkpoint, second), {"transformer_2": expected["transformer_2"]})


@pytest.mark.parametrize("checkpoint", ["sd3"], indirect=True)
def test_a_second_transformer_that_the_model_lacks_is_refused(checkpoint, tmp_path):
    trained(checkpoint).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="transformer_2, which this model lacks"):
        loaded(checkpoint, f"transformer_2={tmp_path}")


@pytest.mark.parametrize("checkpoint", ["qwen-image"], indirect=True)
def test_verls_checkpoint_may_have_a_rank_for_each_layer(checkpoint, tmp_path):
    module = trained(checkpoint, rank_pattern={"to_v": 2}).base_model.model
    torch.save(module.state_dict(), tmp_path / "model_world_size_1_rank_0.pt")
    (tmp_path / "lora_train_meta.json").write_text('{"r": 4, "lora_alpha": 8}')
    torch.testing.assert_close(loaded(checkpoint, tmp_path), {"transformer": changes(module)})


def test_rank_files_that_torch_2_11_wrote_are_read():
    """Two FSDP2 ranks saved them. Each tensor counts up from 0, and the second has a row fewer on one rank."""
    [part] = LoraFile.open(Path(__file__).parents[2] / "fixtures" / "verl_torch_2_11").parts.values()
    expected = {"lora_A": torch.arange(8.0).view(2, 4), "lora_B": torch.arange(6.0).view(3, 2)}
    torch.testing.assert_close(part.stored.tensors, {f"to_q.{side}.default.weight": x for side, x in expected.items()})


@pytest.mark.parametrize("inside", ["model.", "language_model.model."])
def test_bagels_adapter_may_have_the_names_of_its_makers_model(inside, tmp_path):
    checkpoint = open_checkpoint(build_tiny_model("bagel", tmp_path / "bagel"))
    module = trained(checkpoint, target_modules=["q_proj_moe_gen", "mlp_moe_gen.up_proj"])
    module.peft_config["default"].save_pretrained(tmp_path / "adapter")
    tensors = {
        name.replace(".layers.", f".{inside}layers."): x for name, x in get_peft_model_state_dict(module).items()
    }
    save_file(tensors, tmp_path / "adapter" / "adapter_model.safetensors")
    torch.testing.assert_close(
        loaded(checkpoint, tmp_path / "adapter"), {"transformer": changes(module.base_model.model)}
    )


@pytest.mark.parametrize("checkpoint", ["sd3"], indirect=True)
def test_a_file_is_read_once_until_it_changes(checkpoint, tmp_path, monkeypatch):
    reads, read_files = [], lora_file.read_files
    monkeypatch.setattr(lora_file, "read_files", lambda path: reads.append(path) or read_files(path))
    monkeypatch.delattr("omni_rollout.weights.sources.read_files")
    trained(checkpoint).save_pretrained(tmp_path)
    held = LoraFile.open(tmp_path)
    assert loaded(checkpoint, tmp_path)
    assert len(reads) == 1
    trained(checkpoint, seed=1).save_pretrained(tmp_path)
    assert LoraFile.open(tmp_path).sha256 != held.sha256

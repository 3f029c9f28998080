"""A policy's adapter, on a model of plain layers, against PEFT."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from omni_rollout.base.errors import WeightSyncError
from omni_rollout.weights import loader as loader_module
from omni_rollout.weights.lora_config import LoraSettings, plain_lora_config
from tests.unit.weights.support import Model, PlainLoader


def adapted(model, **targets):
    """PEFT's own model, its adapter's tensors, and the settings as a trainer would send them."""
    config = LoraConfig(r=2, lora_alpha=4, init_lora_weights=False, **targets)
    theirs = inject_adapter_in_model(copy.deepcopy(config), copy.deepcopy(model))
    return theirs, get_peft_model_state_dict(theirs), LoraSettings.read(plain_lora_config(config.to_dict()))


TARGETS = [
    {"target_modules": "all-linear"},
    {"target_modules": "all-linear", "exclude_modules": ["to_q"]},
    {"target_modules": ["proj"]},
    {"target_modules": ["proj", "to_q"], "exclude_modules": r"blocks\.1\..*"},
    {"target_modules": r"blocks\.[02]\.to_q"},
    {"target_modules": ["to_q"], "layers_to_transform": [0, 2], "layers_pattern": "blocks"},
]


@given(st.sampled_from(TARGETS), st.sets(st.integers(0, 6), max_size=2))
def test_an_adapter_is_taken_whole_or_refused_by_the_layers_it_lacks(targets, dropped):
    policy, x = PlainLoader(Model()), torch.ones(4)
    theirs, tensors, settings = adapted(policy.model, **targets)
    layers = sorted({name.partition(".lora_")[0] for name in tensors})
    lacking = {layers[index] for index in dropped if index < len(layers)}
    assume(len(lacking) < len(layers))
    sent, before = (
        {name: t for name, t in tensors.items() if name.partition(".lora_")[0] not in lacking},
        policy.model(x),
    )
    if lacking:
        with pytest.raises(WeightSyncError, match=f"lacks {len(lacking)} of the layers") as refusal:
            policy.set_adapter(sent, settings)
        assert set(str(refusal.value).partition("(")[2].partition(")")[0].split(", ")) == lacking
        assert policy.model(x).equal(before)
    else:
        policy.set_adapter(sent, settings)
        torch.testing.assert_close(policy.model(x), theirs(x))


PATTERNS = st.dictionaries(st.sampled_from(["to_q", "proj", "1.proj", r"blocks\.[02]\..*", "^proj"]), st.integers(1, 4))


@given(PATTERNS, PATTERNS, st.booleans())
def test_each_layers_rank_and_scale_are_pefts(ranks, alphas, use_rslora):
    options = {"rank_pattern": ranks, "alpha_pattern": alphas, "use_rslora": use_rslora}
    theirs, _, settings = adapted(Model(), target_modules="all-linear", **options)
    layers = {name: layer for name, layer in theirs.named_modules() if hasattr(layer, "scaling")}
    assert len(layers) == 7
    for name, layer in layers.items():
        assert (settings.rank(name), settings.scale(name)) == (layer.r["default"], layer.scaling["default"])


@pytest.mark.parametrize("blocks", ["0", "1", "02"])
@torch.no_grad()
def test_compiled_blocks_see_an_adapter_that_only_some_have(blocks):
    torch.compiler.reset()
    policy, x = PlainLoader(Model()), torch.ones(2, 4)
    theirs, tensors, settings = adapted(policy.model, target_modules=rf"blocks\.[{blocks}]\.proj")
    for block in policy.model.blocks:
        block.forward = torch.compile(block.forward, backend="eager", dynamic=True, fullgraph=True)
    base = policy.model(x)
    policy.set_adapter(tensors, settings)
    torch.testing.assert_close(policy.model(x), theirs(x))
    policy.set_adapter({}, None)
    torch.testing.assert_close(policy.model(x), base)


def test_sleep_takes_the_adapter_off_the_device():
    policy = PlainLoader(Model())
    policy.set_adapter(*adapted(policy.model, target_modules="all-linear")[1:])
    with FakeTensorMode(allow_non_fake_inputs=True):
        for device in ("meta", "cpu"):
            policy.move_adapter(torch.device(device))
            pairs = [pair for layer in policy.model.modules() for pair in getattr(layer, "lora_pairs", ())]
            assert [matrix.device.type for pair in pairs for matrix in (pair.down, pair.up)] == [device] * 14


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_bucket_is_checked_with_one_wait_and_its_bad_tensor_is_named(value, monkeypatch):
    policy, reads = PlainLoader(Model()), []
    bucket = {name: tensor.bfloat16() for name, tensor in Model().state_dict().items()}
    bucket["blocks.1.to_q.weight"][2, 1] = value

    class CountReads(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            reads.extend([operation] * (operation is torch.ops.aten._local_scalar_dense.default))
            return operation(*args, **(kwargs or {}))

    tolist = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append("tolist") or tolist(tensor))
    with CountReads(), pytest.raises(WeightSyncError, match=r"blocks\.1\.to_q\.weight holds NaN"):
        policy.load(bucket)
    assert reads == ["tolist"]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda pair: [replace(pair, up=2 * pair.up)],
        lambda pair: [replace(pair, down=pair.down.flip(0))],
        lambda pair: [replace(pair, scale=2 * pair.scale)],
        lambda pair: [replace(pair, bias=pair.up[:, 0])],
        lambda pair: [pair, pair],
        lambda pair: [],
    ],
)
def test_an_adapter_that_is_stored_wrongly_fails_and_the_old_one_stays(monkeypatch, spoil):
    policy, x, set_pairs = PlainLoader(Model()), torch.ones(4), loader_module.set_pairs
    policy.set_adapter(*adapted(Model(), target_modules=["proj"])[1:])
    before, spoilt = (policy.model(x), policy.fingerprint()), policy.model.blocks[1].to_q

    def set_wrongly(layer, pairs):
        set_pairs(layer, spoil(*pairs) if layer is spoilt and pairs else pairs)

    monkeypatch.setattr(loader_module, "set_pairs", set_wrongly)
    with pytest.raises(WeightSyncError, match=r"stored other values for its layer blocks\.1\.to_q"):
        policy.set_adapter(*adapted(Model(), target_modules=["to_q"])[1:])
    assert policy.model(x).equal(before[0])
    assert policy.fingerprint() == before[1]

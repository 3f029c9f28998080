"""What is pushed is what samples: a module in any state, with its own forward pass as the oracle."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import IA3Config, LoraConfig, get_peft_model, get_peft_model_state_dict
from peft.helpers import rescale_adapter_scale
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.optim.swa_utils import AveragedModel

from omni_rollout import InputError, WeightSyncError
from tests.unit.weights.support import Block, Model, PlainLoader, push

X = torch.linspace(-1, 1, 8).view(2, 4)
PATTERNS = st.dictionaries(
    st.sampled_from(["to_q", "1.proj", r"^blocks\.0\..*", "^proj"]), st.integers(1, 3), max_size=2
)
CONFIGS = st.fixed_dictionaries(
    {
        "r": st.integers(1, 3),
        "lora_alpha": st.integers(1, 8),
        "use_rslora": st.booleans(),
        "rank_pattern": PATTERNS,
        "alpha_pattern": PATTERNS,
        "target_modules": st.sampled_from([["to_q"], r"blocks\..*\.(to_q|proj)", r"blocks\.[02]\.proj"]),
    }
)
EXTRAS = [{}, {"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}, {"lora_bias": True}, {"bias": "all"}]
EXTRAS += [{"modules_to_save": ["blocks.1.proj"], "target_modules": ["to_q"]}]


def scale_by(factor):
    def scale(model):
        for layer in (layer for layer in model.modules() if isinstance(layer, LoraLayer)):
            layer.scale_layer(factor)

    return scale


def activate(*names):
    def set_active(model):
        # PEFT has one copy of a saved module active at a time.
        several = not any(config.modules_to_save for config in model.peft_config.values())
        model.base_model.set_adapter(list(names if several else names[:1]))

    return set_active


def train(model):
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)


def checkpointed(model):
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Block))
    return model


ACTIONS = [
    *(train, scale_by(0.5), scale_by(-2), activate("default"), activate("old"), activate("old", "default")),
    lambda model: model.merge_adapter(),
    lambda model: model.unmerge_adapter(),
    lambda model: model.base_model.disable_adapter_layers(),
    lambda model: model.base_model.enable_adapter_layers(),
]
WRAPPERS = [nn.DataParallel, AveragedModel, checkpointed, lambda model: torch.compile(model, backend="eager")]


def pair(**config):
    torch.manual_seed(0)
    base = Model()
    config = LoraConfig(**{"r": 2, "target_modules": ["to_q"], "init_lora_weights": False} | config)
    return PlainLoader(copy.deepcopy(base)), get_peft_model(base, config)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@settings(max_examples=120)
@given(
    CONFIGS,
    st.sampled_from(EXTRAS),
    CONFIGS,
    st.lists(st.tuples(st.sampled_from(ACTIONS), st.booleans()), max_size=6),
    st.lists(st.sampled_from(WRAPPERS), max_size=2, unique=True),
)
def test_the_engine_computes_what_the_module_does(config, extra, other, history, wrappers):
    policy, theirs = pair(**config | extra)
    theirs.add_adapter("old", LoraConfig(**other | {"target_modules": ["to_q"]}, init_lora_weights=False))
    train(theirs)
    for action, is_pushed in history:
        action(theirs)
        if is_pushed:
            push(policy, theirs)
    wrapped = theirs
    for wrap in wrappers:
        wrapped = wrap(wrapped)
    push(policy, wrapped)
    assert not policy.loaded.untrusted
    with torch.no_grad():
        torch.testing.assert_close(policy.model(X), theirs(X), atol=1e-4, rtol=1e-4)


def test_a_frozen_base_is_not_sent_and_a_plain_module_takes_the_adapter_off():
    policy, theirs = pair()
    with rescale_adapter_scale(theirs, 0.25):
        assert push(policy, theirs)["tensors"] == 6
        torch.testing.assert_close(policy.model(X), theirs(X))
    plain = Model()
    assert push(policy, plain)["kind"] == "full"
    torch.testing.assert_close(policy.model(X), plain(X))


@pytest.mark.parametrize(
    ("config", "cure"), [({"use_dora": True}, "merge it"), ({"lora_dropout": 0.1}, r"call eval\(\)")]
)
def test_what_cannot_be_reproduced_is_refused_with_a_cure_that_works(config, cure):
    policy, theirs = pair(**config)
    with pytest.raises(InputError, match=cure):
        push(policy, theirs)
    theirs.merge_adapter() if cure == "merge it" else theirs.eval()
    push(policy, theirs)
    torch.testing.assert_close(policy.model(X), theirs(X))


def test_another_kind_of_adapter_is_refused():
    config = IA3Config(target_modules=["to_q"], feedforward_modules=[])
    with pytest.raises(InputError, match=r"blocks\.0\.to_q has a peft\.tuners\.ia3"):
        push(PlainLoader(Model()), get_peft_model(Model(), config))


def test_pissas_tensors_alone_are_refused_until_its_base_has_come():
    policy, theirs = pair(init_lora_weights="pissa")
    adapter = get_peft_model_state_dict(theirs), theirs.peft_config["default"]
    with pytest.raises(WeightSyncError, match="path_initial_model_for_weight_conversion"):
        push(policy, *adapter)
    push(policy, theirs)
    push(policy, *adapter)
    torch.testing.assert_close(policy.model(X), theirs(X))


def test_saved_modules_last_as_long_as_their_adapter():
    policy, theirs = pair(modules_to_save=["blocks.1.proj"])
    before = policy.model(X)
    train(theirs)
    push(policy, get_peft_model_state_dict(theirs), theirs.peft_config["default"])
    torch.testing.assert_close(policy.model(X), theirs(X))
    policy.set_adapter({}, None)
    assert (policy.model(X).equal(before), policy.loaded.untrusted) == (True, set())


def test_a_model_on_two_ranks_is_pushed_as_it_is_and_from_its_saved_shards(tmp_path):
    command = [sys.executable, "-m", "tests.unit.weights.sharded_trainer", str(tmp_path / "store")]
    subprocess.run(command, check=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})

    (tmp_path / "latest_checkpointed_iteration.txt").write_text("3")
    base, expected = torch.load(tmp_path / "global_step_3/actor/expected-0")
    for folder in (tmp_path, tmp_path / "global_step_3", tmp_path / "global_step_3/actor"):
        (model := Model()).load_state_dict(base)
        push(policy := PlainLoader(model), folder)
        torch.testing.assert_close(policy.model(torch.ones(2, 4)), expected)
    with pytest.raises(InputError, match="trained on other weights"):
        push(PlainLoader(Model()), tmp_path)

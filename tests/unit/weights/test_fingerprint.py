import copy

import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from omni_rollout.weights.fingerprint import Fingerprint, digest_of
from tests.unit.weights.support import Model

BASE = Model()


def of(module, dtype=torch.bfloat16):
    return Fingerprint.parse(str(Fingerprint.of_modules({"transformer": module}, dtype)))


def adapted(**config):
    return get_peft_model(copy.deepcopy(BASE), LoraConfig(r=2, target_modules=["to_q"], **config))


@given(st.sampled_from([name for name, _ in BASE.named_parameters()]), st.integers(0, 3))
def test_one_changed_value_names_its_block(name, index):
    changed = copy.deepcopy(BASE)
    changed.get_parameter(name).data.view(-1)[index] += 0.5
    block = name[: len("blocks.0")] if name.startswith("blocks") else name.partition(".")[0]
    assert of(changed).difference(of(BASE)) == f"transformer.{block} has other base weights in the rollout"


def test_a_master_copy_and_a_new_adapter_change_nothing():
    assert of(BASE) == of(copy.deepcopy(BASE).bfloat16()) == of(adapted())


def test_a_merge_is_told_from_a_missing_adapter():
    trainers = of(module := adapted(init_lora_weights=False))
    assert of(BASE).difference(trainers) == "transformer.blocks.0 has no adapter in the rollout, and 2 more differ"
    assert not of(BASE).may_be_merged_from(trainers)
    assert of(module.merge_and_unload()).may_be_merged_from(trainers)


def test_a_stored_output_without_the_digest_still_compares():
    stored = Fingerprint.parse("bfloat16 transformer.img_in=0123456789+ transformer.blocks.0=abcdef0123+4567890abc")
    base = {"transformer.img_in": "0123456789", "transformer.blocks.0": "abcdef0123"}
    assert (
        stored
        == Fingerprint("bfloat16", base, {"transformer.blocks.0": "4567890abc"})
        == Fingerprint.parse(str(stored))
    )


def test_a_replicas_is_its_ranks_own_unless_they_differ():
    plain, other = of(BASE), of(adapted(init_lora_weights=False))
    assert Fingerprint.of_ranks([other, other]) == other
    assert len({digest_of(str(x)) for x in (plain, other, Fingerprint.of_ranks([plain, other]))}) == 3

"""A compiled block's linear layer, against the plain sum in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from omni_rollout.diffusion.model import fused_linear as fused
from omni_rollout.weights.lora import LoraPair, expect_adapter, set_pairs


def layer_with(pairs, inputs, outputs, has_bias=True, dtype=torch.float32):
    layer = nn.Linear(inputs, outputs, has_bias, dtype=dtype).requires_grad_(False)
    expect_adapter(layer, fused.fused_linear)
    set_pairs(layer, pairs)
    return layer


def by_hand(layer, x, gelu):
    result = x.double() @ layer.weight.double().T + (0 if layer.bias is None else layer.bias.double())
    for pair in layer.lora_pairs:
        added = x.double() @ pair.down.double().T @ pair.up.double().T + (0 if pair.bias is None else pair.bias)
        result[..., pair.first_column : pair.first_column + len(pair.up)] += pair.scale * added
    return F.gelu(result, approximate="tanh") if gelu else result


def computed(layer, x, gelu):
    return torch.ops.omni_rollout.linear(layer.lora_handle, x, layer.weight, layer.bias, gelu)


TERMS = st.tuples(
    st.sampled_from([(0, 12), (0, 4), (4, 4), (8, 4)]), st.sampled_from([1, 3, 8]), st.floats(0, 2, width=16)
)


@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize("tokens", [1, 7, fused.FEW_TOKENS])
@given(st.lists(st.tuples(TERMS, st.booleans()), max_size=4), st.booleans(), st.booleans())
def test_it_adds_what_the_terms_do(gelu, tokens, specs, has_bias, is_a_slice):
    torch.manual_seed(0)
    pairs = [
        LoraPair(torch.randn(rank, 6), torch.randn(width, rank), scale, first, torch.randn(width) if biased else None)
        for ((first, width), rank, scale), biased in specs
    ]
    layer, x = layer_with(pairs, 6, 12, has_bias), torch.randn(2, tokens + is_a_slice, 6)[:, is_a_slice:]
    found = computed(layer, x, gelu)
    assert found.is_contiguous()
    torch.testing.assert_close(found.double(), by_hand(layer, x, gelu), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("gelu", [False, True])
def test_a_young_adapter_keeps_its_effect_in_bfloat16(gelu):
    torch.manual_seed(0)
    down, up = torch.randn(8, 256) / 16, 1e-4 * torch.randn(256, 8)
    layer = layer_with([LoraPair(down.bfloat16(), up.bfloat16(), 2.0, 0)], 256, 256, dtype=torch.bfloat16)
    x = torch.randn(4096, 256).bfloat16()
    wanted, found, eager = by_hand(layer, x, gelu), computed(layer, x, gelu), layer(x)
    set_pairs(layer, [])
    effect = wanted - by_hand(layer, x, gelu)

    def kept(output):
        return float(((output.double() - computed(layer, x, gelu)) * effect).sum() / effect.square().sum())

    assert kept(found) == pytest.approx(1, abs=0.05)
    assert gelu or kept(eager) < 0.7, "this adapter must be young enough for a plain sum to lose it"


def test_a_gpus_epilogue_gets_the_same_operands(monkeypatch):
    """A CPU's has the GELU with erf, which is within bfloat16's rounding of the one with tanh."""
    monkeypatch.setattr(fused, "WITH_GELU_EPILOGUE", ("cpu",))
    torch.manual_seed(0)
    pair = LoraPair(torch.randn(3, 16).bfloat16() / 4, torch.randn(24, 3).bfloat16() / 4, 2.0, 0)
    layer, x = layer_with([pair], 16, 24, dtype=torch.bfloat16), torch.randn(2, 20, 16).bfloat16()
    with torch.profiler.profile() as profile:
        found = computed(layer, x, True)
    assert "aten::_addmm_activation" in {event.name for event in profile.events()}
    torch.testing.assert_close(found.double(), by_hand(layer, x, True), atol=0.03, rtol=0.02)


@pytest.mark.parametrize(
    ("after", "folded"),
    [
        (lambda y: F.gelu(y, approximate="tanh"), True),
        (nn.GELU("tanh"), True),
        (lambda y: F.gelu(y), False),
        (lambda y: y * F.gelu(y, approximate="tanh"), False),
    ],
)
def test_only_a_gelu_with_tanh_that_alone_reads_a_layer_is_folded_into_it(after, folded):
    layer, x, seen = layer_with([LoraPair(torch.randn(2, 6), torch.randn(12, 2), 1.0, 0)], 6, 12), torch.randn(9, 6), []

    def backend(graph, inputs):
        fused.fold_gelus(graph)
        seen.append(all(node.target is not F.gelu for node in graph.graph.nodes))
        return graph.forward

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(lambda x: after(layer(x)), backend=backend)(x), after(layer(x)))
    assert seen == [folded]

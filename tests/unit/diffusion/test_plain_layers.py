import pytest
import torch
from torch import nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm_omni.diffusion.layers.rope import RotaryEmbedding, RotaryEmbeddingWan

from omni_rollout.diffusion.model.plain_layers import use_plain_layers

CASES = {
    "a norm": (lambda: RMSNorm(8), []),
    "a norm with a residual": (lambda: RMSNorm(8), [(2, 5, 3, 8)]),
    "rotary": (RotaryEmbedding, [(5, 4)] * 2),
    "rotary, on half of a head": (RotaryEmbedding, [(5, 2)] * 2),
    "rotary, with a table for each row": (RotaryEmbedding, [(1, 5, 4)] * 2),
    "Wan's rotary": (RotaryEmbeddingWan, [(1, 5, 1, 4)] * 2),
}


@pytest.mark.parametrize("case", CASES)
def test_it_computes_what_upstreams_layer_does(case):
    torch.manual_seed(0)
    make, shapes = CASES[case]
    with set_current_vllm_config(VllmConfig()):
        layer = make()
    for weight in layer.parameters():
        nn.init.normal_(weight)
    inputs = [torch.randn(2, 5, 3, 8), *map(torch.randn, shapes)]
    usual, expected = layer._forward_method, layer.forward_native(*map(torch.clone, inputs))
    use_plain_layers(layer)
    assert layer._forward_method != usual
    torch.testing.assert_close(layer(*inputs), expected)

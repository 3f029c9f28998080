import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from omni_rollout import InputError
from omni_rollout.diffusion.model import fast_steps
from omni_rollout.weights.lora import LoraPair, adapters_change, set_pairs


def as_fp8(matrix):
    """E4M3 by its definition: three bits after the leading one, down to 2**-6, and 448 at the most."""
    scales = matrix.abs().amax(1, keepdim=True) / 448
    scaled = (matrix / scales).double()
    spacing = 2 ** (scaled.abs().log2().floor().clamp(min=-6) - 3)
    return (scaled / spacing).round() * spacing * scales


@given(st.integers(0, 99), st.integers(1, 5), st.floats(-6, 6))
def test_an_fp8_product_is_that_of_rounded_rows_whatever_the_other_rows_hold(seed, rows, magnitude):
    generator = torch.Generator().manual_seed(seed)
    x, weight = (torch.randn(count, 32, generator=generator) for count in (rows, 48))
    alone = fast_steps.fp8_linear(x, weight)
    torch.testing.assert_close(alone.double(), as_fp8(x) @ as_fp8(weight).T, rtol=2**-7, atol=1e-4)
    assert 0.01 < (alone - x @ weight.T).norm() / alone.norm() < 0.08
    company = torch.cat([x, 10**magnitude * torch.randn(3, 32, generator=generator), torch.zeros(1, 32)])
    together = fast_steps.fp8_linear(company, weight)
    torch.testing.assert_close(together[:rows], alone, rtol=2**-7, atol=1e-4)
    assert not together[-1].any()


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=4))
def test_the_change_to_a_weight_is_what_the_adapter_adds_to_the_output(parts):
    torch.manual_seed(0)
    layer, x = nn.Linear(5, 12).requires_grad_(False), torch.randn(7, 5)
    base = layer(x)
    pairs = [
        LoraPair(torch.randn(2, 5), torch.randn(4, 2), 0.5, 4 * i, torch.randn(4) if b else None) for i, b in parts
    ]
    set_pairs(layer, pairs)
    weight, bias = adapters_change(layer)
    torch.testing.assert_close(base + x @ weight.T + bias, layer(x))


def test_a_device_without_fp8_is_refused_by_name(monkeypatch):
    def unsupported(*_):
        raise RuntimeError("only supported on compute capability >= 8.9")

    monkeypatch.setattr(torch, "_scaled_mm", unsupported)
    with pytest.raises(InputError, match=r"fast_steps: cpu has no FP8 .* 8\.9\); use merged"):
        fast_steps._check_fp8(torch.device("cpu"))

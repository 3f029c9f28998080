import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout.server.tensor_bytes import packed, unpacked

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.uint8, torch.int64, torch.bool, torch.complex64]
VIEWS = [lambda x: x, lambda x: x.mT, lambda x: x[1:, ::2], lambda x: x[:1, -1], lambda x: x[-1, -1], lambda x: x[:0]]


@given(st.sampled_from(DTYPES), st.sampled_from(VIEWS), st.tuples(st.integers(1, 4), st.integers(1, 4)))
def test_any_view_arrives_equal_and_as_the_receivers_own(dtype, view, shape):
    tensor = view(torch.arange(shape[0] * shape[1]).view(shape).to(dtype))
    before, arrived = tensor.clone(), unpacked(packed(tensor))
    torch.testing.assert_close(arrived, before, atol=0, rtol=0)
    arrived.fill_(1)
    assert tensor.equal(before)


@pytest.mark.parametrize(
    "tensor", [torch.ones(2, requires_grad=True), torch.eye(2).to_sparse(), torch.ones(2).to("meta")]
)
def test_other_tensors_keep_what_they_are(tensor):
    arrived = unpacked(packed(tensor))
    assert [getattr(arrived, x) == getattr(tensor, x) for x in ("requires_grad", "layout", "device")] == [True] * 3

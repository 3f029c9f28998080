import io
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from omni_rollout import DiffusionOutput, InputError, TokenOutput
from omni_rollout.http.connection import base_url
from omni_rollout.http.wire import JSON, SAFETENSORS, pack, unpack
from omni_rollout.routes.faults import TooLarge
from omni_rollout.routes.guard import check_json
from omni_rollout.sampling.partial import PartialState
from omni_rollout.sampling.sample import Progress

TAGS = st.sampled_from(["$tensor", "$array", "$bytes", "$dict", "$tuple", "$float", "$partial", "$token_output"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    SCALARS | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | TAGS | st.integers(), inner),
    max_leaves=8,
)
JSON_VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TAGS, inner, max_size=1))


@given(VALUES)
def test_values_come_back_as_they_went(value):
    body, media_type = pack(value)
    assert (unpack(body, media_type), media_type) == (value, JSON)


@given(
    st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.bool]), st.lists(st.integers(0, 3), max_size=3)
)
def test_tensors_keep_their_dtype_and_shape(dtype, shape):
    tensor = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 9).to(dtype).transpose(0, -1)
    back = unpack(*pack({"tensor": tensor, "view": tensor[...], "array": tensor.float().numpy()}))
    torch.testing.assert_close([back["tensor"], back["view"]], [tensor, tensor], rtol=0, atol=0)
    assert np.array_equal(back["array"], tensor.float().numpy())


def test_outputs_travel_as_plain_safetensors_with_shared_tensors_once():
    embeds, progress = torch.ones(4, 2), Progress(torch.zeros(3), versions=[2])
    partial = PartialState({"seed": 2**63}, ((0, 1),), 5, progress, 1)
    samples = [DiffusionOutput(torch.empty(0), extra_fields={"embeds": embeds}, partial=partial) for _ in range(2)]
    tokens = TokenOutput([1], [-0.5], settings={"logit_bias": {3: 1.0}}, partial={"samples": []})
    body, media_type = pack([*samples, tokens])
    assert (media_type, len(safetensors.torch.load(body))) == (SAFETENSORS, 4)
    _, sample, tokens_back = unpack(body, media_type)
    assert (sample.partial.branch, sample.partial.settings, tokens_back) == (((0, 1),), {"seed": 2**63}, tokens)
    assert torch.equal(sample.extra_fields["embeds"], embeds)


def test_an_image_travels_as_a_png():
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(4, 4, 3))
    assert Image.open(io.BytesIO(unpack(*pack(image)))).tobytes() == image.tobytes()


@given(st.binary() | JSON_VALUES.map(json.dumps).map(str.encode), st.sampled_from([JSON, SAFETENSORS]))
def test_a_body_is_read_or_refused_by_name(body, media_type):
    try:
        value = unpack(body, media_type)
    except InputError as error:
        assert error.field in ("body", "resume_from")
    else:
        assert pack(value)[1] == JSON


@pytest.mark.parametrize("media_type", [JSON, SAFETENSORS])
def test_a_pickle_is_refused(media_type):
    with pytest.raises(InputError, match="body: is neither"):
        unpack(pickle.dumps({"prompt_ids": [1]}), media_type)


@pytest.mark.parametrize("prefix", ["", "/team/rollouts"])
@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/", "/v1/groups", "/v1/images/generations/", "/health"])
def test_a_base_url_may_end_in_a_route(prefix, tail):
    assert base_url(f"http://127.0.0.1:8000{prefix}{tail}") == f"http://127.0.0.1:8000{prefix}/"


def test_a_base_url_needs_a_host_and_no_scheme():
    assert base_url("localhost:8000") == "http://localhost:8000/"
    with pytest.raises(InputError, match="base_url"):
        base_url("ftp://localhost")


UNDER_A_CAP = """
import resource, psutil
from omni_rollout.http.bodies import SampleBody
from omni_rollout.http.wire import unpack
from omni_rollout.routes.guard import MAX_JSON_VALUES, check_json

cap = psutil.Process().memory_info().vms + 2**28
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for item, values in {b"[]": 2, b"{}": 2, b'{"a":1}': 2, b"1.5": 1, b'"ab"': 1, b"[[[[]]]]": 5}.items():
    body = b'{"prompt_ids": [' + b",".join([item] * (MAX_JSON_VALUES // values - 2)) + b"]}"
    check_json(body, None)
    SampleBody(**unpack(body, None))
check_json(body := b'{"image_data": [{"$bytes": "' + b"A" * 2**25 + b'"}]}', None)
SampleBody(**unpack(body, None))
"""


def test_the_largest_bodies_that_the_guard_admits_are_read_in_256_mib():
    subprocess.run([sys.executable, "-c", UNDER_A_CAP], check=True)


@pytest.mark.parametrize("tensors", [{}, {"image_data": torch.ones(1)}])
def test_json_of_too_many_values_is_refused_before_it_is_parsed(tensors):
    check_json(*pack({"prompt_ids": [1] * 2**18, **tensors}))
    with pytest.raises(TooLarge, match="JSON values"):
        check_json(*pack({"prompt_ids": [[]] * 2**18, **tensors}))

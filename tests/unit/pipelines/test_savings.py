"""Each exact saving, against the plain computation that it stands for."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from omni_rollout.api.request import Request
from omni_rollout.pipelines.registry import open_family
from omni_rollout.pipelines.requests import read_prompts, tokenize_prompts
from omni_rollout.pipelines.speedups.repeated_rows import RepeatedRows
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tiny.shapes import TOY_MODEL


@pytest.fixture(scope="module", params=["qwen-image", "sd3", "flux", "wan", "wan-ti2v"])
def family(request, tmp_path_factory):
    family = open_family(build_tiny_model(request.param, tmp_path_factory.mktemp(request.param)))
    family.load(torch.float32, torch.device("cpu"), lambda part: None)
    return family


@torch.no_grad()
def test_the_decoder_gives_diffusers_pixels_for_less_arithmetic(family):
    plain, frames = family.checkpoint.load("vae"), (3,) if "Wan" in family.checkpoint.architecture else (1,)
    is_video = hasattr(plain.config, "z_dim")
    shape = (plain.config.z_dim, *frames) if is_video else (plain.config.latent_channels,)
    latents, results = torch.randn(2, *shape, 3, 5, generator=torch.Generator().manual_seed(0)), []
    for vae in (family.parts["vae"], plain):
        with FlopCounterMode(display=False) as counter:
            results.append((vae.decode(latents).sample, counter.get_total_flops()))
    torch.testing.assert_close(results[0][0], results[1][0], atol=2e-5, rtol=0)
    assert results[0][1] < 0.95 * results[1][1]


@torch.no_grad()
def test_a_batch_of_prompts_is_encoded_as_each_is_alone(family):
    settings = family.read_settings({"max_sequence_length": 64})
    texts = "a fox", "two boats on a calm lake", "a"
    prompts = [read_prompts(family, Request(**tokenize_prompts(family, text)), settings)[0] for text in texts]
    together = family.encode_batch(prompts, settings)
    torch.testing.assert_close(together, [family.encode(prompt, settings) for prompt in prompts])
    assert all(x.untyped_storage().nbytes() == x.nbytes for named in together for x in named.values())


@torch.no_grad()
def test_a_large_picture_is_decoded_in_diffusers_tiles():
    qwen = open_family(TOY_MODEL)
    vaes = qwen.load_frozen("vae"), qwen.checkpoint.load("vae", dtype=torch.float32)
    latents = torch.randn(1, 16, 1, 10, 12, generator=torch.Generator().manual_seed(0))
    for vae in vaes:
        vae.enable_tiling(64, 64, 48, 48)
    torch.testing.assert_close(*(vae.decode(latents).sample for vae in vaes), atol=2e-5, rtol=0)


def test_a_subclass_with_its_own_encode_is_asked_for_each_prompt(family):
    class Mine(type(family)):
        def encode(self, prompt, settings):
            return prompt

    assert Mine(family.checkpoint).encode_batch(["a", "b"], None) == ["a", "b"]


class Attention(torch.nn.Module):
    def forward(self, *inputs):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)


@given(st.integers(1, 20), st.integers(0, 600), st.integers(0, 5))
def test_one_weighted_row_stands_for_many(distinct, repeats, others):
    generator = torch.Generator().manual_seed(repeats)
    query, text, row, rest = (torch.randn(2, n, 2, 4, generator=generator) for n in (3, distinct, 1, others))
    text = torch.cat([text, row.expand(-1, repeats, -1, -1)], dim=1)
    owner, rows = torch.nn.ModuleDict({"attn": Attention()}), RepeatedRows()
    rows.install([owner])
    keys, all_keys = (torch.cat([each, rest], dim=1) for each in (rows.shorten(text, distinct), text))
    torch.testing.assert_close(owner.attn(query, keys, keys), Attention()(query, all_keys, all_keys), atol=1e-4, rtol=0)
    assert keys.shape[1] <= distinct + 32 + others


@given(st.integers(1, 200), st.sampled_from([256, 512, 1024]))
def test_in_bfloat16_the_rows_weight_is_as_good_as_any_number(distinct, length):
    rows = RepeatedRows()
    kept = rows.shorten(torch.zeros(1, length, 1, dtype=torch.bfloat16), distinct).shape[1]
    assert rows.bias.float().exp().sum() - (kept - 1) == pytest.approx(length - kept + 1, rel=2**-8)

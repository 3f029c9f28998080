import pickle

import pytest
import torch

from omni_rollout import InputError
from tests.e2e.support import Counts, assert_same_sample, disturb, generate_together, request

SHARED = {"share_start": True, "sde_window_size": 2, "sde_window_range": (2, 4)}


def test_a_prompt_is_encoded_once_and_a_group_is_decoded_together(server):
    counts = Counts(server)
    samples = server.generate_group(**request(server), n=6).samples()
    assert counts["encoder_calls"] == 2
    assert counts["forward_rows"] == 6 * 6 * 2
    assert counts["forward_passes"] < 6 * 3
    assert counts["decoder_calls"] < 6
    for seed, sample in enumerate(samples, start=1):
        server.reset_prefix_cache()
        assert_same_sample(sample, server.generate(**request(server, seed=seed)))


@pytest.mark.parametrize(("negative", "passes"), [("a red fox", 6), (" ", 12)])
def test_both_guidance_branches_share_a_pass_if_they_are_equally_long(server, negative, passes):
    counts = Counts(server)
    server.generate(**request(server, "a red fox", negative))
    assert (counts["forward_passes"], counts["forward_rows"]) == (passes, 12)


@pytest.mark.parametrize("together", [True, False])
def test_separate_calls_pay_once_for_a_shared_start(server, check, together):
    requests = [request(server, seed=seed, **SHARED) for seed in range(4)]
    counts = Counts(server)
    outputs = generate_together(server, requests) if together else [server.generate(**sent) for sent in requests]
    assert counts["forward_rows"] == 2 * (3 + 4 * 3)
    starts, ends = (torch.stack([output.extra_fields["all_latents"][at] for output in outputs]) for at in (0, 1))
    assert (len(starts.unique(dim=0)), len(ends.unique(dim=0))) == (1, 4)
    for output, sent in zip(outputs, requests, strict=True):
        assert check(output, **sent).ok
        server.reset_prefix_cache()
        assert_same_sample(output, server.generate(**sent))


def test_another_step_or_group_seed_starts_elsewhere(server):
    changes = [{}, {"global_steps": 1}, {"group_seed": 0}]
    starts = [
        server.generate(**request(server, **SHARED, **change)).extra_fields["all_latents"][0] for change in changes
    ]
    assert len(torch.stack(starts).unique(dim=0)) == 3


def test_an_update_invalidates_shared_steps(server, check):
    server.generate(**request(server, **SHARED))
    disturb(check.transformer.parameters())
    server.update_weights(check.transformer.state_dict(), version=server.get_status()["policy_version"])
    sent = request(server, seed=2, **SHARED)
    try:
        assert check(server.generate(**sent), **sent).ok
    finally:
        server.remove_lora()


def test_a_tree_pays_for_each_node_once(server, check):
    sent, counts = request(server, negative=None), Counts(server)
    group = server.generate_group(**sent, n=4, branch_points=[1, 3])
    assert counts["forward_rows"] == 2 * 1 + 2 * 2 + 2 * 4
    assert [len({path[depth] for path in group.paths}) for depth in range(6)] == [1, 1, 2, 2, 4, 4]
    assert all(group.parents[path[3]] == path[2] for path in group.paths)
    assert all(check(sample, **sent).ok for sample in group.samples())
    with pytest.raises(InputError, match=r"n: .* 4, 9, \.\.\. leaves, not 6"):
        server.generate_group(**sent, n=6, branch_points=[1, 3])


def test_a_short_tail_keeps_the_window_and_saves_passes(server, check):
    sent, counts = request(server, num_inference_steps=10, tail_steps=2, **SHARED), Counts(server)
    short = server.generate(**sent)
    assert counts["forward_rows"] == 2 * (4 + 2)
    whole = server.generate(**request(server, num_inference_steps=10, **SHARED))
    assert short.extra_fields["all_latents"].equal(whole.extra_fields["all_latents"])
    assert not short.diffusion_output.equal(whole.diffusion_output)
    assert check(short, **sent).ok


def test_a_group_carries_its_embeddings_and_its_shared_start_once(server):
    requests = [request(server, seed=seed, output_type="latent", **SHARED) for seed in range(1, 17)]
    separate = generate_together(server, requests)
    fields = separate[0].extra_fields
    common = fields["all_latents"][0].nbytes + sum(x.nbytes for name, x in fields.items() if "prompt_embeds" in name)
    group = server.generate_group(**requests[0], n=16)
    assert len(pickle.dumps(group)) <= len(pickle.dumps(separate)) - 15 * common


def test_an_unguided_tail_keeps_the_window_and_saves_rows(server):
    counts = Counts(server)
    cheap = server.generate(**request(server, guide_tail=False, **SHARED))
    assert counts["forward_rows"] == 2 * 4 + 2
    whole = server.generate(**request(server, **SHARED))
    assert cheap.extra_fields["all_latents"].equal(whole.extra_fields["all_latents"])
    assert cheap.log_probs.equal(whole.log_probs)
    assert not cheap.diffusion_output.equal(whole.diffusion_output)


def test_prompts_that_come_together_are_encoded_together(server):
    counts = Counts(server)
    server.generate_group(**request(server), n=2)
    assert (counts["encoder_calls"], counts["encoder_batches"]) == (2, 1)

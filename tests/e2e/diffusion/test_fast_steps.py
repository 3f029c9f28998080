"""`fast_steps` changes the steps outside the window, and nothing that a trainer recomputes."""

import pytest
import torch

from omni_rollout import ReplayCheck, compute_log_probs
from omni_rollout.bench.adapter import add_adapter, nudge
from omni_rollout.server.blocking import BlockingServer
from omni_rollout.tiny.shapes import TOY_MODEL
from tests.e2e.support import Counts, generate_together, request, start_and_step

RECIPE = {"num_inference_steps": 6, "sde_window_size": 2, "sde_window_range": (2, 4), "output_type": "latent"}
VALIDATION = {"pipeline": {"height": 64, "width": 64}, "seed": 42}


def launched(dtype, **options):
    config = {"dtype": dtype, "val_kwargs": VALIDATION, "engine_kwargs": {"omni_rollout": options}}
    return BlockingServer(config, {"path": TOY_MODEL})


def drift(sample, other):
    return ((sample.diffusion_output - other.diffusion_output).norm() / other.diffusion_output.norm()).item()


@pytest.fixture
def server():
    with launched("float32", fast_steps="fp8") as server:
        yield server


@pytest.fixture
def check(server):
    add_adapter((check := ReplayCheck(TOY_MODEL)).transformer, share=0.5)
    server.update_weights(check.transformer)
    return check


def test_merging_changes_only_rounding_and_fp8_a_little_more_and_both_replay(server, check):
    samples = {}
    for arithmetic in (None, "merged", "fp8"):
        server.collective_rpc("set_fast_steps", args=[arithmetic])
        counts, sent = Counts(server), request(server, "a red circle", **RECIPE)
        samples[arithmetic] = server.generate(**sent)
        assert (counts["forward_rows"], counts["fast_rows"]) == (12, 8 * bool(arithmetic))
        replay = check(samples[arithmetic], **sent)
        assert (replay.cause, replay.gap < 1e-6) == (None, True)
    server.remove_lora()
    without_adapter = server.generate(**request(server, "a red circle", **RECIPE))
    assert 0 < drift(samples["merged"], samples[None]) < 1e-4
    assert 1e-3 < drift(samples["fp8"], samples[None]) < drift(without_adapter, samples[None]) / 3


def test_validation_is_at_full_precision_and_nft_is_fast_throughout(server, check):
    def fast_rows(**settings):
        counts = Counts(server)
        server.generate(**request(server, **RECIPE, logprobs=False, **settings))
        return counts["fast_rows"]

    nft = {"algorithm": "diffusion_nft"}
    assert [fast_rows(noise_level=0), fast_rows(seed=42), fast_rows(seed=42, **nft), fast_rows(**nft)] == [0, 0, 0, 12]


def test_a_sample_survives_company_sleep_and_a_resume_and_follows_an_update(server, check):
    def sent(**more):
        return request(server, "a red circle", **RECIPE | {"num_inference_steps": 20} | more)

    alone = server.generate(**sent())
    # The passes have the same shapes with either company, so they round alike. One scale for a pass would not.
    together, with_others = (
        generate_together(server, [sent(), *(request(server, text, **RECIPE, seed=seed + x) for x in range(3))])[0]
        for text, seed in (("a blue square", 1), ("a blue circle", 5))
    )
    running = start_and_step(server, sent())
    server.cancel()
    server.sleep()
    server.wake_up()
    server.resume()
    resumed = server.generate(**sent(), resume_from=running.result().partial)
    nudge(check.transformer, 0.2, of_adapter=False)
    server.update_weights(check.transformer)
    # Only the steps before the window have made its first latent.
    first, updated = (x.extra_fields["all_latents"][0] for x in (alone, server.generate(**sent())))
    assert drift(resumed, alone) == 0
    assert drift(together, with_others) == 0
    assert (first - updated).norm() / first.norm() > 0.005


def test_in_exact_mode_the_log_probs_are_still_the_trainers_own():
    add_adapter(trainer := ReplayCheck(TOY_MODEL, dtype="bfloat16").transformer)
    with launched("bfloat16", fast_steps="fp8", fast_validation=True, exact_batch=2) as server:
        server.update_weights(trainer)
        samples = server.generate_group(**request(server, "a red circle", **RECIPE), n=2).samples()
        server.generate(**request(server, **RECIPE, logprobs=False, noise_level=0))
        assert server.get_stats()["fast_rows"] == 2 * 8 + 12
    log_probs = torch.stack([compute_log_probs(TOY_MODEL, trainer, samples, step) for step in range(2)], 1)
    torch.testing.assert_close(log_probs.cpu(), torch.stack([x.log_probs for x in samples]), atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{"tensor_model_parallel_size": 2}, {"engine_kwargs": {"omni_rollout": {"compile_on_cpu": True}}}],
    ids=["two-ranks", "compiled"],
)
def test_other_engines_give_the_same_sample(server, check, changes):
    options = changes.get("engine_kwargs", {}).get("omni_rollout", {}) | {"fast_steps": "fp8"}
    config = {
        "dtype": "float32",
        "pipeline": VALIDATION["pipeline"],
        **changes,
        "engine_kwargs": {"omni_rollout": options},
    }
    sent = request(server, "a red circle", **RECIPE)
    expected = server.generate(**sent)
    server.remove_lora()
    without_adapter = server.generate(**sent)
    server.shutdown()
    with BlockingServer(config, {"path": TOY_MODEL}) as other:
        other.update_weights(check.transformer)
        sample, stats = other.generate(**sent), other.get_stats()
    assert check(sample, **sent).cause is None
    assert drift(sample, expected) < drift(without_adapter, expected) / 3
    assert (stats["fast_rows"], stats.get("late_compiles", 0), stats.get("eager_blocks", 0)) == (8, 0, 0)

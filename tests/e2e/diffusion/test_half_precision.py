"""The replay check and exact mode in half precision, on the toy model, whose weights are trained ones."""

import copy
from dataclasses import replace

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, QwenImageTransformer2DModel
from diffusers.training_utils import cast_training_params

from omni_rollout import InputError, ReplayCheck, compute_log_probs
from omni_rollout.bench.adapter import add_adapter, nudge
from omni_rollout.bench.precision import FAULTS
from omni_rollout.server.blocking import BlockingServer
from omni_rollout.tiny.shapes import TOY_MODEL
from tests.e2e.support import Counts, generate_together, request

RECIPE = {"num_inference_steps": 10, "true_cfg_scale": 4, "noise_level": 1.2, "output_type": "latent"}
WINDOW = {"sde_window_size": 2, "sde_window_range": (0, 5)}
ROWS = 4


def without_fingerprint(sample):
    fields = {
        name: value for name, value in sample.extra_fields.items() if name not in ("weights_fingerprint", "branch")
    }
    return replace(sample, extra_fields=fields)


@pytest.fixture(scope="module", params=["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def rolled_out(request):
    return request.param, *roll_out(request.param)


def roll_out(dtype):
    trainer = ReplayCheck(TOY_MODEL, dtype=dtype).transformer
    add_adapter(trainer)
    with BlockingServer({"dtype": dtype}, {"path": TOY_MODEL}) as server:
        server.update_weights(trainer)
        sent = request(server, "a red circle", **RECIPE, sde_type="dance_sde")
        return trainer, sent, server.generate_group(**sent, n=4, branch_points=[0, 5]).samples()


def test_right_weights_pass_as_do_the_first_releases_outputs(rolled_out):
    dtype, trainer, sent, samples = rolled_out
    check = ReplayCheck(TOY_MODEL, transformer=trainer, dtype=dtype)
    replays = [check(sample, **sent) for sample in samples]
    assert [(x.cause, x.same_weights, len(x.velocity_errors)) for x in replays] == [(None, True, 9)] * 4
    old = check(without_fingerprint(samples[0]), **sent)
    assert (old.cause, old.same_weights, old.velocity_errors) == (None, None, [])
    assert old.tolerances[-1] > 4 * old.tolerances[0]
    assert check(samples[0], tolerance=0.5, **sent).tolerances == [0.5] * 9


@pytest.mark.parametrize(
    ("fault", "cause"),
    list(
        zip(
            FAULTS.values(),
            ["other base weights", "an adapter only", "another adapter", "another adapter"],
            strict=True,
        )
    ),
)
def test_wrong_weights_fail_and_are_named(rolled_out, fault, cause):
    dtype, trainer, sent, samples = rolled_out
    fault(trainer := copy.deepcopy(trainer))
    check = ReplayCheck(TOY_MODEL, transformer=trainer, dtype=dtype)
    assert all(f"has {cause} in the rollout" in check(sample, **sent).cause for sample in samples[:2])


def test_the_first_block_that_differs_is_named(rolled_out):
    dtype, trainer, sent, samples = rolled_out
    nudge((trainer := copy.deepcopy(trainer)).transformer_blocks[1].img_mlp, 0.02, of_adapter=True)
    cause = ReplayCheck(TOY_MODEL, transformer=trainer, dtype=dtype)(samples[0], **sent).cause
    assert cause == "weights: transformer.transformer_blocks.1 has another adapter in the rollout"


def test_the_velocity_shows_what_the_log_prob_hides(rolled_out):
    dtype, trainer, sent, samples = rolled_out
    nudge(trainer := copy.deepcopy(trainer), 0.1 if dtype == "bfloat16" else 0.02, of_adapter=False)
    check = ReplayCheck(TOY_MODEL, transformer=trainer, dtype=dtype)
    for sample in samples:
        replay = check(replace(sample, extra_fields=sample.extra_fields | {"weights_fingerprint": None}), **sent)
        assert replay.cause.startswith("prediction")
        assert any(
            error > bound for error, bound in zip(replay.velocity_errors, replay.velocity_tolerances, strict=True)
        )


@pytest.fixture(scope="module")
def exact_server():
    config = {"dtype": "bfloat16", "engine_kwargs": {"omni_rollout": {"exact_batch": ROWS}}}
    with BlockingServer(config, {"path": TOY_MODEL}) as server:
        yield server


@pytest.fixture
def trainer(exact_server):
    module = QwenImageTransformer2DModel.from_pretrained(TOY_MODEL / "transformer", dtype=torch.bfloat16)
    add_adapter(module)
    module.set_adapters("default", 0.7)
    exact_server.update_weights(module)
    return module


def trainers_own_log_probs(module, samples, step):
    """Flow-GRPO's step for a micro-batch, written from the paper and diffusers alone."""

    def stacked(name):
        return torch.stack([sample.extra_fields[name] for sample in samples]).to(module.device)

    scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained(TOY_MODEL / "scheduler")
    config = scheduler.config
    mu = config.base_shift + (config.max_shift - config.base_shift) * (16 - config.base_image_seq_len) / (
        config.max_image_seq_len - config.base_image_seq_len
    )
    scheduler.set_timesteps(sigmas=torch.linspace(1, 0.1, 10, dtype=torch.float64).numpy(), mu=mu, device=module.device)
    x, after, timesteps = (
        stacked("all_latents")[:, step],
        stacked("all_latents")[:, step + 1],
        stacked("all_timesteps")[:, step],
    )
    conditional, negative = (
        module(
            x.bfloat16(),
            stacked(f"{prefix}prompt_embeds"),
            stacked(f"{prefix}prompt_embeds_mask").bool(),
            timesteps / 1000,
            [[(1, 4, 4)]] * len(x),
        ).sample
        for prefix in ("", "negative_")
    )
    mixed = negative + 4.0 * (conditional - negative)
    v = (mixed * (torch.norm(conditional, dim=-1, keepdim=True) / torch.norm(mixed, dim=-1, keepdim=True))).float()
    at = torch.tensor([scheduler.index_for_timestep(timestep) for timestep in timesteps])
    sigma, next_sigma = (scheduler.sigmas[index].view(-1, 1, 1) for index in (at, at + 1))
    g, dt = 1.2 * (sigma / (1 - sigma.clamp(max=scheduler.sigmas[1]))).sqrt(), sigma - next_sigma
    mean = x - dt * (v + g**2 / (2 * sigma) * (x + (1 - sigma) * v))
    return torch.distributions.Normal(mean, g * dt.sqrt()).log_prob(after).mean((1, 2))


def largest_gap(module, samples):
    stored = torch.stack([sample.log_probs for sample in samples], dim=1)
    return max((trainers_own_log_probs(module, samples, step).cpu() - stored[step]).abs().max() for step in range(2))


@pytest.mark.parametrize("changes", [{}, {"share_start": True}, {"tail_steps": 2}])
def test_a_trainer_gets_the_same_log_probs_whatever_else_ran(exact_server, trainer, changes):
    prompts = ["a red circle", "a green square", "a red circle"] * ROWS
    requests = [request(exact_server, text, **RECIPE, **WINDOW, **changes, seed=i) for i, text in enumerate(prompts)]
    outputs = generate_together(exact_server, requests)
    assert largest_gap(trainer, outputs[1::3]) <= 1e-6
    assert largest_gap(trainer, outputs[::-3]) <= 1e-6
    nudge(trainer, 0.05, of_adapter=True)
    assert largest_gap(trainer, outputs[1::3]) > 1e-5


def test_an_adapter_in_float32_is_exact_after_a_sleep_and_trains(exact_server, trainer):
    cast_training_params(trainer, torch.float32)
    nudge(trainer, 0.05, of_adapter=True)
    exact_server.update_weights(trainer)
    exact_server.generate(**(sent := request(exact_server, **RECIPE, **WINDOW)))
    exact_server.sleep()
    exact_server.wake_up()
    samples = exact_server.generate_group(**sent, n=ROWS).samples()
    assert largest_gap(trainer, samples) <= 1e-6
    weight = trainer.transformer_blocks[0].attn.to_v.lora_B["default"].weight
    ours, theirs = compute_log_probs(TOY_MODEL, trainer, samples, 1), trainers_own_log_probs(trainer, samples, 1)
    [gradient], [expected] = (torch.autograd.grad(log_probs.sum(), weight) for log_probs in (ours, theirs))
    assert (gradient - expected).norm() < 0.02 * expected.norm()


def test_a_group_fills_its_passes_and_other_steps_keep_their_savings(exact_server):
    counts = Counts(exact_server)
    requests = [request(exact_server, **RECIPE, **WINDOW, seed=seed) for seed in range(ROWS)]
    assert len({float(x.extra_fields["all_timesteps"][0]) for x in generate_together(exact_server, requests)}) > 1
    assert (counts["exact_passes"], counts["filler_rows"], counts["forward_rows"]) == (4, 0, 2 * 10 * ROWS)
    exact_server.generate(**request(exact_server, **RECIPE | {"noise_level": 0, "logprobs": False}))
    assert counts["exact_passes"] == 4


def test_there_is_one_copy_of_the_weights(exact_server, trainer, monkeypatch):
    from omni_rollout.diffusion.extension import DiffusionExtension

    def storages(worker):
        pipeline = worker.model_runner.pipeline
        modules = pipeline.transformer, pipeline.denoiser.passes.exact.transformer("transformer")
        return [{weight.untyped_storage().data_ptr() for weight in module.parameters()} for module in modules]

    monkeypatch.setattr(DiffusionExtension, "storages", storages, raising=False)
    [(engines, trainers)] = exact_server.collective_rpc("storages")
    assert engines == trainers


def test_steps_that_are_not_exact_get_their_timestep_as_fsdp_rounds_it(exact_server, monkeypatch):
    from omni_rollout.diffusion.extension import DiffusionExtension

    seen = set()

    def watch(worker):
        def note(module, args, kwargs):
            seen.add(kwargs["timestep"].dtype)

        return worker.model_runner.pipeline.transformer.register_forward_pre_hook(note, with_kwargs=True)

    monkeypatch.setattr(DiffusionExtension, "watch", watch, raising=False)
    [hook] = exact_server.collective_rpc("watch")
    with hook:
        exact_server.generate(**request(exact_server, **RECIPE, **WINDOW))
    assert seen == {torch.bfloat16}


def test_a_batch_that_cannot_be_computed_is_refused(exact_server, trainer):
    one, other = (exact_server.generate(**request(exact_server, **RECIPE, **WINDOW, height=h)) for h in (64, 32))
    for outputs, step, message in (
        ([one, other], 0, "differ in size"),
        ([one], 2, "outside the window"),
        ([], 0, "empty"),
    ):
        with pytest.raises(InputError, match=message):
            compute_log_probs(TOY_MODEL, trainer, outputs, step)

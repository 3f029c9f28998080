import pickle
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout.base.errors import InputError
from omni_rollout.sampling.noise import key_of, keyed_noise
from omni_rollout.sampling.partial import PartialState, restore
from omni_rollout.sampling.plan import Schedule, choose_window, make_plan
from omni_rollout.sampling.sample import Sample
from omni_rollout.sampling.sample import advance as take_step
from omni_rollout.sampling.settings import resolve_settings

STORED_PARTIAL = Path(__file__).parents[2] / "fixtures" / "partial_v1.pickle"


def settings(**given):
    return resolve_settings({"num_inference_steps": 10, "seed": 1} | given, {})


def start(resume=None, **given):
    chosen = settings(**given)
    count = chosen.num_inference_steps
    sigmas = tuple(1 - index / count for index in range(count + 1))
    plan = make_plan(chosen, Schedule(tuple(1000 * sigma for sigma in sigmas[:-1]), sigmas), prompt_key=0)
    return Sample(plan, (4, 3), torch.device("cpu"), True, resume)


def advance(sample, steps=None):
    for _ in range(len(sample.plan.steps) - sample.position if steps is None else steps):
        take_step([sample], sample.progress.latent.sin()[None] * sample.step.timestep / 1000, 0)
    return sample.progress


@given(st.integers(0, 4), st.integers(1, 3), st.integers(0, 3))
def test_a_window_takes_every_start_in_its_range(low, size, slack):
    chosen = settings(sde_window_size=size, sde_window_range=(low, low + size + slack))
    windows = {choose_window(chosen, key) for key in range(100)}
    assert windows == {range(first, first + size) for first in range(low, low + slack + 1)}


def test_without_a_size_the_window_is_all_but_the_last_step():
    assert choose_window(settings(), 0) == range(9)


def test_mix_grpo_fixes_one_window_for_each_training_step():
    def starts(**given):
        mix = {"algorithm": "mix_grpo", "sde_window_size": 2, "sde_window_range": (1, 8)}
        return [choose_window(settings(**mix, **given, global_steps=step), key_of(step)).start for step in range(8)]

    assert starts(sample_strategy="progressive", iters_per_group=2) == [1, 1, 3, 3, 5, 5, 6, 6]
    assert starts(sde_window_seed=42) == [random.Random(42 + step).randint(1, 6) for step in range(8)]


def test_noise_is_drawn_only_inside_the_window():
    sample = start(sde_window_size=2, sde_window_range=(3, 5))
    assert [index for index, step in enumerate(sample.plan.steps) if step.noise_key is not None] == [3, 4]
    progress = advance(sample)
    assert (len(progress.log_probs), len(progress.window_latents)) == (2, 3)


def test_noise_depends_on_its_key_alone():
    first = keyed_noise(key_of("noise", 1), (5,))
    torch.randn(7)
    assert first.equal(keyed_noise(key_of("noise", 1), (5,)))
    assert not first.equal(keyed_noise(key_of("noise", 2), (5,)))


@given(st.integers(1, 5), st.sampled_from([None, 3]), st.sampled_from(["sde", "cps", "dance_sde"]))
def test_a_sample_resumes_exactly_from_any_step(steps, tail_steps, sde_type):
    given = {"sde_type": sde_type, "tail_steps": tail_steps, "sde_window_size": 2, "sde_window_range": (1, 3)}
    partial = pickle.loads(pickle.dumps(PartialState({}, (), 0, advance(start(**given), steps), 1)))
    resumed, whole = advance(start(partial.progress, **given)), advance(start(**given))
    assert resumed.latent.equal(whole.latent)
    assert torch.stack(resumed.log_probs).equal(torch.stack(whole.log_probs))


def test_a_partial_state_of_format_1_still_resumes():
    """This also pins the noise: a stored state must go on as it would have."""
    partial = pickle.loads(STORED_PARTIAL.read_bytes())
    assert (partial.steps_done, partial.preemptions) == (3, 1)
    resumed, whole = advance(start(partial.progress, **partial.settings)), advance(start(**partial.settings))
    torch.testing.assert_close(torch.stack(resumed.window_latents), torch.stack(whole.window_latents))
    with pytest.raises(InputError, match="format version 3"):
        restore(partial.to_dict() | {"format_version": 3})


@pytest.mark.parametrize(
    ("given", "field"),
    [
        ({"noise_level": float("inf")}, "noise_level"),
        ({"noise_level": -1}, "noise_level"),
        ({"sde_type": "ode"}, "sde_type"),
        ({"sde_window_size": 6}, "sde_window_size"),
        ({"sde_window_size": 2, "sde_window_range": (0, 11)}, "sde_window_range"),
        ({"seed": -1}, "seed"),
        ({"height": "tall"}, "height"),
        ({"algorithm": "no_such_grpo"}, "algorithm"),
    ],
)
def test_a_bad_setting_is_named_in_an_error_that_survives_pickling(given, field):
    with pytest.raises(InputError) as caught:
        settings(**given)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.field, str(copy)) == (field, str(caught.value))


def test_only_recipes_that_share_their_first_latent_do_so_by_default():
    assert [settings(algorithm=name).share_start for name in ("flow_grpo", "dance_grpo")] == [False, True]
    assert not settings(algorithm="dance_grpo", share_start=False).share_start


@given(st.integers(2, 40), st.floats(0.01, 1), st.integers(0, 2**63))
def test_a_share_of_the_steps_is_returned_and_all_of_them_take_noise(steps, fraction, seed):
    whole = start(num_inference_steps=steps, seed=seed).plan
    part = start(num_inference_steps=steps, seed=seed, timestep_fraction=fraction).plan
    assert (part.steps, whole.returned) == (whole.steps, tuple(range(steps - 1)))
    assert len(set(part.returned) & set(whole.returned)) == len(part.returned) == max(1, int((steps - 1) * fraction))

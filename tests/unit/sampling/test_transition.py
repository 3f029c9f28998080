import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout.sampling.transition import euler_step, extrapolate, noisy_step

SIGMAS = (1.0, 0.75, 0.5, 0.25, 0.0)


@pytest.mark.parametrize(
    ("step", "sde_type", "mean", "log_prob"),
    [
        (0, "sde", 0.627500, -0.563035),
        (0, "cps", 0.545246, -0.002998),
        (0, "dance_sde", 0.719375, 0.072719),
        (2, "sde", 0.75, 0.039047),
        (2, "dance_sde", 0.75, 0.039047),
        (2, "cps", 0.75, -0.0225),
    ],
)
def test_the_values_of_verl_omnis_scheduler(step, sde_type, mean, log_prob):
    transition = noisy_step(sde_type, 0.7, SIGMAS, step)
    ours = transition.mean(torch.tensor([0.5]), torch.tensor([-1.0]))
    assert ours.item() == pytest.approx(mean, abs=1e-6)
    assert transition.log_prob(torch.tensor([0.6]), ours).item() == pytest.approx(log_prob, abs=1e-6)


@given(st.sampled_from(["sde", "dance_sde"]), st.floats(0.05, 1.5), st.integers(0, 3), st.integers(0, 99))
def test_a_gaussian_log_prob_is_torchs_mean_over_elements(sde_type, noise_level, step, seed):
    mean, next_latent = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    transition = noisy_step(sde_type, noise_level, SIGMAS, step)
    expected = torch.distributions.Normal(mean, transition.std).log_prob(next_latent).mean()
    torch.testing.assert_close(transition.log_prob(next_latent, mean), expected)


@given(st.sampled_from(["sde", "cps", "dance_sde"]), st.integers(0, 3))
def test_without_noise_every_type_is_an_euler_step(sde_type, step):
    noisy, plain = noisy_step(sde_type, 0.0, SIGMAS, step), euler_step(*SIGMAS[step : step + 2])
    assert (noisy.latent_weight, noisy.velocity_weight, noisy.std) == pytest.approx((1, plain.velocity_weight, 0))


@given(st.floats(0, 1.99), st.integers(0, 2))
def test_cps_keeps_the_noise_at_the_next_sigma(noise_level, step):
    # For data at zero, x = sigma * noise and v = noise.
    transition = noisy_step("cps", noise_level, SIGMAS, step)
    kept = transition.latent_weight * SIGMAS[step] + transition.velocity_weight
    assert math.hypot(kept, transition.std) == pytest.approx(SIGMAS[step + 1])


@given(st.floats(0.1, 2), st.floats(0.1, 2), st.floats(-3, 3))
def test_extrapolation_is_exact_for_a_linear_velocity(earlier_length, length, slope):
    now, earlier = torch.tensor([1.0, 1.0 - slope * earlier_length], dtype=torch.float64)
    assert extrapolate(now, earlier, length / earlier_length).item() == pytest.approx(1 + slope * length / 2, abs=1e-9)

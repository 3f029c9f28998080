import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout.pipelines.families.boogu.schedule import boogu_sigmas

CONFIGS = st.fixed_dictionaries(
    {"time_shift_version": st.sampled_from(["v1", "v2"]), "dynamic_time_shift": st.booleans()},
    optional={"do_shift": st.booleans(), "seq_len": st.integers(64, 8192), "max_shift": st.floats(0.6, 2)},
)


@given(CONFIGS, st.integers(2, 100), st.integers(4, 256**2))
def test_its_sigmas_are_the_trainers_to_the_last_bit(config, steps, pixels):
    upstream = "vllm_omni.diffusion.models.boogu_image.scheduling_flow_match_euler_discrete_time_shifting"
    scheduler = pytest.importorskip(upstream).FlowMatchEulerDiscreteScheduler(**config)
    scheduler.set_timesteps(steps, num_tokens=pixels)
    assert boogu_sigmas(config, steps, pixels).tolist() == (1 - scheduler.timesteps).tolist()

import os

import hypothesis

from omni_rollout.base.local_ray import LOOPBACK_ONLY

os.environ.update(LOOPBACK_ONLY)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")

hypothesis.settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--trainer-python", help="the Python of an environment that has verl-omni and this package")
    parser.addoption("--model", help="run tests/e2e on this diffusion checkpoint, instead of a tiny Qwen-Image")
    parser.addoption("--chaos-seed", type=int, default=0, help="of the chaos test's choices")
    parser.addoption("--chaos-faults", type=int, default=30, help="how many faults it injects")
    parser.addoption("--chaos-kills", type=int, default=1, help="how many of them are the kill of a replica")

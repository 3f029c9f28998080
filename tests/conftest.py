import logging
import os

import hypothesis
import pytest

from omni_rollout.base.local_ray import LOOPBACK_ONLY

os.environ.update(LOOPBACK_ONLY)
# Otherwise a call of Ray's without a cluster starts one, and not through `start_local_ray`.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")

hypothesis.settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")

# Some tests watch /dev/shm, so all that start Ray or send weights between processes keep to one lane.
MAIN_LANE = (
    *(f"tests/e2e/{room}/" for room in ("http", "pool", "selftest", "server", "tokens", "verl")),
    *(f"tests/e2e/test_{name}.py" for name in ("gpu", "manual")),
    *("tests/e2e/diffusion/test_launches.py", "tests/unit/weights/test_protocol.py"),
    # These only even out the two lanes.
    *(f"tests/unit/{room}/" for room in ("http", "pool", "server")),
)
FIRST = "tests/e2e/verl/test_token_trainers.py"
"""Its trainers need the memory that pytest's own processes take up later."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(FIRST))
    for item in items:
        item.add_marker(pytest.mark.xdist_group("main" if item.nodeid.startswith(MAIN_LANE) else "side"))


def pytest_addoption(parser):
    parser.addoption("--trainer-python", help="the Python of an environment that has verl-omni and this package")
    parser.addoption("--model", help="run tests/e2e on this diffusion checkpoint, instead of a tiny Qwen-Image")
    parser.addoption("--chaos-seed", type=int, default=0, help="of the chaos test's choices")
    parser.addoption("--chaos-faults", type=int, default=30, help="how many faults it injects")
    parser.addoption("--chaos-kills", type=int, default=1, help="how many of them are the kill of a replica")


@pytest.fixture
def caplog(caplog):
    """Importing verl's trainer, or vLLM's app, sets the root logger and its handlers to ERROR."""
    caplog.set_level(logging.WARNING)
    caplog.handler.setLevel(logging.NOTSET)
    return caplog

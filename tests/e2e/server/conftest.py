import pytest
import ray
import torch

from omni_rollout import ReplayCheck
from omni_rollout.pipelines.checkpoint import locate
from tests.e2e.support import Remote

ENGINE_KWARGS = {
    "max_num_seqs": 24,
    "request_batch_max_wait_ms": 5,
    "mm_processor_cache_gb": 0,
}


@pytest.fixture(scope="package")
def checkpoint(request):
    model = request.config.getoption("--model")
    return locate(model) if model else request.getfixturevalue("tiny_qwen")


@pytest.fixture(scope="package")
def dtype(request):
    return "bfloat16" if request.config.getoption("--model") and torch.accelerator.is_available() else "float32"


@pytest.fixture(scope="package")
def shared_server(ray_cluster, checkpoint, dtype):
    config = {"dtype": dtype, "enforce_eager": True, "max_num_seqs": 8, "engine_kwargs": {"vllm_omni": ENGINE_KWARGS}}
    server = Remote.launch(config, checkpoint)
    yield server
    server.shutdown()
    ray.kill(server.handle)


@pytest.fixture
def server(shared_server, checkpoint):
    """Serving the checkpoint's weights with empty caches, whatever the last test did."""
    version = shared_server.get_status()["policy_version"]
    shared_server.reset_prefix_cache()
    yield shared_server
    shared_server.wake_up()
    shared_server.resume()
    status = shared_server.get_status()
    if status["policy_version"] != version or status["fault"]:
        shared_server.update_weights(checkpoint)
        shared_server.remove_lora()


@pytest.fixture
def check(checkpoint, dtype):
    """A trainer's copy of the model, for the test to change."""
    return ReplayCheck(checkpoint, dtype=dtype)

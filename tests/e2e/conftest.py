import pytest
import ray

from omni_rollout import start_local_ray
from omni_rollout.tiny.build import build_tiny_model


@pytest.fixture(scope="session")
def ray_cluster():
    # More logical CPUs than cores, so that idle shared actors never keep another from being placed.
    start_local_ray(num_cpus=16, object_store_memory=2**30)
    yield
    ray.shutdown()


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    return build_tiny_model("qwen-image", tmp_path_factory.mktemp("tiny-qwen"))

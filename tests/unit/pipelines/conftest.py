import pytest

from omni_rollout.pipelines.registry import open_family
from omni_rollout.tiny.build import build_tiny_model


@pytest.fixture(scope="package")
def families(tmp_path_factory):
    class BuiltOnDemand(dict):
        def __missing__(self, name):
            return self.setdefault(name, open_family(build_tiny_model(name, tmp_path_factory.mktemp(name))))

    return BuiltOnDemand()

"""Ray clusters whose nodes share nothing but a bridge and one folder. They need root, and `ip`."""

import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from tests.e2e.nodes.cluster import ISOLATED

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="namespaces need root, and iproute2"),
]


def run(python, scenario):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as shared:
        return subprocess.run([*ISOLATED, python, "-m", "tests.e2e.nodes.scenarios", scenario, shared]).returncode


def test_a_pool_loses_a_node_during_a_broadcast_and_gets_a_replica_back():
    assert run(sys.executable, "pool_loses_a_node") == 0


def test_verl_omni_trains_on_two_nodes(request):
    python = request.config.getoption("--trainer-python") or pytest.skip("needs --trainer-python")
    assert run(python, "verl_omni_trains") == 0

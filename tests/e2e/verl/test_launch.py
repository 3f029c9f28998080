"""A launch with no `doctor` before it, through verl's own entry point and its manager of replicas."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray

from omni_rollout.base.local_ray import environment_to_join
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.weights.address import unique_job_id
from tests.e2e.verl.support import ACTOR, MODEL, ROLLOUT


def test_verls_entry_point_refuses_a_config_before_ray_starts(ray_cluster, tmp_path):
    overrides = [f"{MODEL}.path={build_tiny_model('qwen-text', tmp_path / 'model')}", f"{ROLLOUT}.name=omni_rollout"]
    overrides += ["algorithm.rollout_correction.bypass_mode=true", f"{ACTOR}.clip_ratio_low=3e-4"]
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *overrides]
    ended = subprocess.run(command, cwd=tmp_path, env=environment_to_join(), capture_output=True, text=True)
    assert ended.returncode == 1
    assert re.search(r"would clip ratios at 0.0003\. .* no exact mode\. .*bypass_mode=false", ended.stderr), (
        ended.stderr
    )
    assert "ray init" not in ended.stdout


@pytest.fixture(scope="module")
def managed(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("managed"), Path(__file__).parents[3]
    command = [sys.executable, "-m", "tests.e2e.verl.manager_run", folder / "seen"]
    environment = os.environ | {"VERL_FILE_LOGGER_PATH": str(folder / "metrics"), "RAY_DEDUP_LOGS": "0"}
    ended = subprocess.run(
        command, cwd=root, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert ended.returncode == 0, ended.stdout[-6000:]
    metrics = json.loads((folder / "metrics").read_text())["data"]
    return SimpleNamespace(log=ended.stdout, metrics=metrics, **json.loads((folder / "seen").read_text()))


def test_each_group_reaches_one_replica_and_fills_its_exact_passes(managed):
    lines = re.findall(r"replica (\d) rollout: (\d+) samples .* (\d+) prompts, (\d+) filler rows", managed.log)
    assert sorted(lines) == [("0", "4", "1", "0"), ("1", "4", "1", "0")]


def test_our_figures_reach_the_trainers_logger(managed):
    ours = {name.removeprefix("omni_rollout/"): value for name, value in managed.metrics.items()}
    # Eight samples, of whose ten steps eight are outside the window.
    expected = {"gap": 1e-4, "filler_rows": 0, "fp8_rows": 64, "late_compiles": 0, "busiest_replica_share": 0.5}
    assert expected.items() <= ours.items()
    assert min(ours["sleep_s"], ours["wake_s"]) > 0 == ours["sync_s"]
    assert (ours["bypassed"], ours["bypass_given_up"], ours["timing_s/step"]) == (0, 1, 5)


def test_warnings_reach_the_log_beside_a_vllm_reward_model(managed):
    assert "a warning that the root logger hides" not in managed.log
    for line in ("exact mode is on", "from_a_newer_trainer is 3", "from within a replica", "the trainer recomputes"):
        assert managed.log.count(line) == 1, line


def test_each_replica_warns_once_of_a_newer_clients_argument(managed):
    assert (managed.log.count("'from_a_newer_client'"), managed.log.count("'session_id'")) == (2, 0)


def test_two_clusters_with_one_job_number_have_other_sockets(managed, ray_cluster):
    assert managed.job == ray.get_runtime_context().get_job_id()
    assert re.fullmatch(r"/tmp/rl-colocate-zmq-\w+-replica-0-rank-0\.sock", managed.socket)
    assert unique_job_id() == ray.get(ray.remote(num_cpus=0)(unique_job_id).remote())
    assert unique_job_id() not in managed.socket

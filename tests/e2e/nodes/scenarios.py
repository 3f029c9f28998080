"""What test_nodes.py runs on the head node."""

import faulthandler
import os
import subprocess
import sys
from pathlib import Path

import ray

from omni_rollout import ReplayCheck, RolloutPool
from omni_rollout.tiny.shapes import TOY_MODEL
from omni_rollout.weights.transports import broadcast
from tests.e2e.nodes.cluster import HEAD, Nodes
from tests.e2e.support import disturb, wait_until

SETTINGS = {"height": 32, "width": 32, "num_inference_steps": 4, "logprobs": True, "true_cfg_scale": 1.0}


def pool_loses_a_node(folder):
    faulthandler.dump_traceback_later(400, exit=True)
    with Nodes.started(folder, "--num-cpus=0") as nodes:
        for number in (2, 3):
            nodes.add(number, "--num-cpus=1")
        check, fill, filled = ReplayCheck(TOY_MODEL), broadcast.fill, []

        def losing_a_node_the_second_time(*arguments):
            filled.append(fill(*arguments))
            if len(filled) == 2:
                nodes.lose(3)

        def assert_each_replica_has_the_trainers_weights(addresses):
            assert {
                ray.get(x.__ray_call__.remote(lambda _: ray.util.get_node_ip_address())) for x in pool.servers
            } == addresses
            request = pool.tokenize("a red circle") | {"sampling_params": SETTINGS}
            outputs = [ray.get(server.generate.remote(**request, request_id="a")) for server in pool.servers]
            for output in (*outputs, *pool.generate_groups([request | {"n": 2}])[0]):
                assert (check(output, **request).cause, output.policy_version) == (None, pool.policy_version)

        broadcast.fill = losing_a_node_the_second_time
        with RolloutPool({"dtype": "float32"}, {"path": TOY_MODEL}, health_timeout=20) as pool:
            assert_each_replica_has_the_trainers_weights({"10.77.0.2", "10.77.0.3"})
            for seed, left in enumerate([{"10.77.0.2", "10.77.0.3"}, {"10.77.0.2"}]):
                disturb(check.transformer.parameters(), seed)
                assert pool.update_weights(check.transformer)["policy_version"] == seed + 1
                assert_each_replica_has_the_trainers_weights(left)
            nodes.add(4, "--num-cpus=1")
            wait_until(lambda: len(pool.servers) == 2)
            assert_each_replica_has_the_trainers_weights({"10.77.0.2", "10.77.0.4"})
            assert pool.metrics()["replicas_lost"] == 1


def verl_omni_trains(folder):
    from omni_rollout.files.recipes import compose
    from omni_rollout.tiny.build import build_tiny_model
    from omni_rollout.verl import rehearsal

    staged = rehearsal.Rehearsal(build_tiny_model("qwen-image", folder / "model"), folder, gpus=1, replicas=2)
    os.environ.update(rehearsal.ENVIRONMENT, VERL_USE_EXTERNAL_MODULES="omni_rollout.verl.no_gpu")
    os.environ.update({rehearsal.STATS_VARIABLE: f"{folder}/figures", "VERL_FILE_LOGGER_PATH": f"{folder}/metrics"})
    with Nodes.started(folder, "--num-cpus=16", "--num-gpus=1") as nodes:
        nodes.add(2, "--num-cpus=16", "--num-gpus=1")
        recipe = ["hydra.searchpath=[pkg://omni_rollout]", "+configs=qwen_image_flow_grpo_exact"]
        trainer = [sys.executable, "-m", "verl_omni.trainer.main_diffusion", *recipe]

        def run(settings):
            overrides = rehearsal._as_hydra_overrides(settings)
            environment = os.environ | {"RAY_ADDRESS": f"{HEAD}:6379"}
            return subprocess.run([*trainer, *overrides], cwd=folder, env=environment).returncode

        run(rehearsal._saving_config(folder / "unscaled.yaml", then_exit=True))
        settings = staged.overrides(compose(folder / "unscaled.yaml"), 3, False, False, False)
        settings |= {"trainer.nnodes": 2, "trainer.n_gpus_per_node": 1}
        assert run(settings | rehearsal._saving_config(folder / "scaled.yaml", then_exit=False)) == 0
    print(*staged.verdict(), sep="\n")
    assert all(finding.level == "ok" for finding in staged.verdict())


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))

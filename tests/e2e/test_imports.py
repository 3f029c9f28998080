"""What loads without the heavy libraries. Each check starts a fresh interpreter."""

import subprocess
import sys


def test_the_replay_check_loads_neither_vllm_nor_ray():
    code = (
        "import sys, omni_rollout.diffusion.trainer.replay; assert not {'vllm', 'vllm_omni', 'ray'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_server_and_the_replay_load_without_vllm():
    modules = "omni_rollout.server.actor, omni_rollout.tokens.replay"
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['vllm'] = None; import {modules}"], check=True)

"""The families whose layers vllm-omni shards in ways that Qwen-Image's test does not reach."""

import pytest
from peft import LoraConfig

from omni_rollout import ReplayCheck
from omni_rollout.server.blocking import BlockingServer
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tiny.size import Size
from tests.e2e.support import disturb

SMALL = {"height": 64, "width": 64, "num_inference_steps": 4, "max_sequence_length": 64, "logprobs": True}
FRAMES = {"ltx2": 9, "minimax-h3": 22, "z-image": 1, "flux2-klein": 1, "sd3": 1, "flux": 1, "wan-ti2v": 5}


@pytest.mark.slow
@pytest.mark.parametrize("family", FRAMES)
def test_new_weights_and_a_lora_replay_on_two_ranks(tmp_path, family):
    # A tiny Wan has half as many heads, of twice the width.
    folder = build_tiny_model(family, tmp_path, Size(heads=4 if family == "wan-ti2v" else 6))
    check = ReplayCheck(folder)
    disturb(check.transformer.parameters())
    check.transformer.add_adapter(LoraConfig(r=2, lora_alpha=6, target_modules="all-linear"))
    disturb(weight for name, weight in check.transformer.named_parameters() if "lora_B" in name)
    with BlockingServer({"dtype": "float32", "tensor_model_parallel_size": 2}, {"path": folder}) as server:
        assert server.update_weights(check.transformer)["unchecked"] == 0
        request = server.tokenize("a red fox") | {"sampling_params": SMALL | {"num_frames": FRAMES[family]}}
        samples = server.generate_group(**request, request_id="a group", n=2).samples()
    assert [check(sample, **request).cause for sample in samples] == [None, None]

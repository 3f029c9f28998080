"""What a sleep copies to the host."""

import pytest
from safetensors.torch import load_file

from omni_rollout import ReplayCheck
from omni_rollout.diffusion.extension import DiffusionExtension
from omni_rollout.server.blocking import BlockingServer
from tests.e2e.support import add_lora, assert_same_sample, disturb, request


class Meddling(DiffusionExtension):
    def double_the_vae(self):
        for weight in self.model_runner.pipeline.vae.parameters():
            weight.data *= 2

    def bytes_of_weights(self):
        return sum(weight.nbytes for weight in self.model_runner.pipeline.parameters())


def test_a_sleep_copies_only_what_was_written_since_the_last(tiny_qwen):
    check = ReplayCheck(tiny_qwen)
    transformer = sum(
        x.nbytes for file in tiny_qwen.glob("transformer/*.safetensors") for x in load_file(file).values()
    )

    def copied_by_a_sleep():
        sent = request(server)
        before, output = server.get_stats().get("sleep_copied_bytes", 0), server.generate(**sent)
        server.sleep()
        server.wake_up()
        assert_same_sample(server.generate(**sent), output)
        assert check(output, **sent).gap < 1e-5
        return server.get_stats()["sleep_copied_bytes"] - before

    extension = {"vllm_omni": {"worker_extension_cls": f"{__name__}.Meddling"}}
    with BlockingServer({"dtype": "float32", "engine_kwargs": extension}, {"path": tiny_qwen}) as server:
        [weights] = server.collective_rpc("bytes_of_weights")
        assert copied_by_a_sleep() == weights == pytest.approx(server.get_stats()["host_copy_bytes"], rel=0.02)
        assert server.collective_rpc("engine_settings", args=["enable_sleep_mode"])[0]["enable_sleep_mode"] is False
        disturb(check.transformer.parameters())
        server.update_weights(check.transformer)
        assert copied_by_a_sleep() == transformer
        add_lora(check.transformer)
        server.update_weights(check.transformer)
        assert copied_by_a_sleep() == 0
        server.collective_rpc("double_the_vae")
        assert copied_by_a_sleep() == weights

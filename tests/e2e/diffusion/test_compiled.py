"""Real inductor, under a training run's requests. Each launch compiles for a minute or more."""

import json
import os
import subprocess
import sys
import uuid
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig
from PIL import Image

from omni_rollout import ReplayCheck
from omni_rollout.api.config import ServerConfig
from omni_rollout.diffusion.launching.warm_up import WarmUp
from omni_rollout.diffusion.model import compiling
from omni_rollout.selftest import checks
from omni_rollout.server.blocking import BlockingServer
from omni_rollout.tiny.build import build_tiny_model
from tests.e2e.support import disturb, generate_together

FRAMES = {"wan": 5, "wan-ti2v": 5, "wan-i2v": 5, "ltx2": 9, "minimax-h3": 22}
IMAGES = {"qwen-image-edit": 1, "qwen-image-edit-plus": 1, "wan-i2v": 1}
OTHERS = ["qwen-image-edit-plus", "sd3", "flux", "z-image", "flux2-klein", "wan", "wan-i2v", "ltx2", "minimax-h3"]
# The tiny tokenizers take a token for each byte. One text has as many as a picture has, and one is over the limit.
TEXTS = ["a", "a red fox!!", "two boats on a calm lake", "a lighthouse at dusk, with gulls", "a very long sign " * 9]
VALIDATION = {"height": 96, "width": 128}


def config_for(family, dtype="float32"):
    scale = 1 if family == "minimax-h3" else 3
    pipeline = {"height": 64, "width": 64, "num_inference_steps": 5, "num_frames": FRAMES.get(family, 1)}
    pipeline |= {"max_sequence_length": 96, "guidance_scale": scale, "true_cfg_scale": scale}
    sampling = {"condition_pixels": 4096, "truncate_prompt": True, "sde_window_range": (0, 3), "output_type": "latent"}
    return {
        "dtype": dtype,
        "max_prompt_embed_length": 512,
        "pipeline": pipeline,
        "val_kwargs": {"pipeline": VALIDATION},
        "engine_kwargs": {"omni_rollout": {"compile_on_cpu": True, "sampling": sampling}},
    }


def sent(server, family, text, negative=" ", **settings):
    images = [Image.effect_noise((90, 70), 60)] * IMAGES.get(family, 0)
    settings = {"logprobs": True, **settings}
    return server.tokenize(text, negative, images) | {"sampling_params": settings, "request_id": uuid.uuid4().hex}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("qwen-image", "bfloat16"),
        *(pytest.param(x, "float32", marks=pytest.mark.slow) for x in ("qwen-image", *OTHERS)),
    ],
)
def test_after_the_launch_nothing_compiles_and_everything_replays(tmp_path, family, dtype, caplog):
    caplog.set_level("WARNING", "omni_rollout")
    # An earlier family's graphs could serve this one.
    torch.compiler.reset()
    folder = build_tiny_model(family, tmp_path)
    check = ReplayCheck(folder, dtype=dtype)

    def roll_out(requests):
        outputs = generate_together(server, requests)
        assert [check(output, **each).cause for output, each in zip(outputs, requests, strict=True)] == [None] * len(
            requests
        )
        return outputs[0], requests[0]

    with BlockingServer(config_for(family, dtype), {"path": folder}) as server:
        launched = server.get_stats()
        roll_out([sent(server, family, text) for text in TEXTS])
        for seed, lora in enumerate([LoraConfig(r=4, lora_alpha=16, target_modules="all-linear"), None]):
            server.sleep()
            for transformer in check.transformers.values():
                if lora:
                    transformer.add_adapter(lora)
                disturb((weight for name, weight in transformer.named_parameters() if "lora_B" in name), seed)
                server.update_weights(transformer)
            server.wake_up()
            output, request = roll_out([sent(server, family, TEXTS[1]) for _ in range(3)])
            unadapted = ReplayCheck(folder, dtype=dtype)(output, **request)
            assert unadapted.gap > 1e-5
            assert min(unadapted.velocity_errors) > 3 * max(check(output, **request).velocity_errors)
        for text in TEXTS:
            roll_out([sent(server, family, text, None)])
        roll_out([sent(server, family, text, **VALIDATION) for text in TEXTS[:2]])
        stats = server.get_stats()
        print(f"{family}: {stats['compiled_graphs']} graphs, {stats['compile_cache_hits']} from the cache")
        assert stats["compiled_graphs"] == launched["compiled_graphs"] > 0
        assert (stats["late_compiles"], stats["eager_blocks"]) == (0, 0)
        assert "forward_rows" not in launched
        assert not [record for record in caplog.records if record.name.endswith(("compiling", "warm_up"))]


def test_a_late_graph_and_an_eager_block_are_counted_and_warned_of(tiny_qwen, caplog, monkeypatch):
    """With a backend that only traces, since the count is what is tested."""
    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda name: lambda graph, inputs: graph.forward)
    monkeypatch.setattr(WarmUp, "plan", lambda *_: WarmUp([]))
    caplog.set_level("WARNING", "omni_rollout")
    torch.compiler.reset()
    with BlockingServer(config_for("qwen-image"), {"path": tiny_qwen}) as server:
        trial = SimpleNamespace(config=ServerConfig.read({}, {"path": tiny_qwen}), call=lambda x: server.get_stats())
        assert checks.compiling(trial).passed
        server.generate(**sent(server, "qwen-image", "a fox", None))
        assert "stalled to compile 1 graph(s) for 64x64 in 1 frame(s)" in caplog.text
        monkeypatch.setattr(compiling, "MOST_GRAPHS", 1)
        server.generate(**sent(server, "qwen-image", "a fox", "a fox"))
        assert "Compiled blocks ran eagerly" in caplog.text
        outcome = checks.compiling(trial)
        assert (outcome.passed, outcome.figures["late_compiles"], outcome.figures["eager_blocks"]) == (False, 1, 2 * 5)
    torch.compiler.reset()


@pytest.mark.slow
def test_a_restart_compiles_nothing_again(tiny_qwen, tmp_path):
    program = (
        "import json, sys; from omni_rollout.server.blocking import BlockingServer\n"
        "with BlockingServer(json.loads(sys.argv[1]), {'path': sys.argv[2]}) as server: stats = server.get_stats()\n"
        "print(stats['compiled_graphs'], stats['compile_cache_hits'])"
    )
    environment = {name: value for name, value in os.environ.items() if name != compiling.CACHE_VARIABLE}
    command = [sys.executable, "-c", program, json.dumps(config_for("qwen-image")), tiny_qwen]
    printed = []
    for restart in "ab":
        # A new job has a new /tmp, and the same home.
        (scratch := tmp_path / restart).mkdir()
        environment |= {"VLLM_CACHE_ROOT": str(tmp_path / "cache"), "TMPDIR": str(scratch)}
        printed.append(subprocess.run(command, env=environment, capture_output=True, check=True).stdout.split()[-2:])
    assert printed == [[b"2", b"0"], [b"2", b"2"]]

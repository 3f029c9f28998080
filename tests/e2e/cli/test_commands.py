"""The commands, as a user runs them."""

import contextlib
import functools
import ipaddress
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import psutil
import pytest
import torch
from diffusers import QwenImageTransformer2DModel
from omegaconf import OmegaConf
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from omni_rollout import InputError, ReplayCheck, RolloutError, load_rollouts
from omni_rollout.cli.main import app
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tiny.shapes import COLOURS, TOY_MODEL
from tests.e2e.pool.probes import has_ended
from tests.e2e.support import add_lora, wait_until
from tests.sounds import encoded, sound
from tests.unit.verl.configs import BYPASS, script

COMMAND = [sys.executable, "-m", "omni_rollout"]
EXAMPLE = Path(__file__).parents[3] / "examples" / "flow_grpo.py"


def in_process(*arguments):
    """For commands that start no engine. It saves their imports."""
    return CliRunner().invoke(app, list(map(str, arguments)))


def descendants(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def peers(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            yield from (connection.raddr.ip for connection in process.net_connections() if connection.raddr)


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder, contacted, started = tmp_path_factory.mktemp("demo"), set(), set()
    with subprocess.Popen([*COMMAND, "demo"], cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            started.update(descendants(process))
            contacted.update(peers(started))
            time.sleep(0.5)
        assert process.returncode == 0
        return folder / "rollouts" / "demo", process.stdout.read(), contacted, started


def test_the_demo_draws_replays_and_reports(demo):
    folder, printed, contacted, started = demo
    assert f"Report: {folder / 'report.html'}" in printed
    assert "Replayed 32 samples" in printed
    assert "a red circle" in (folder / "report.html").read_text()
    for group in load_rollouts(folder):
        assert max(map(max, group.gaps)) < 1e-5
        pixels = torch.stack([sample.diffusion_output for sample in group.samples]).movedim(1, -1) / 255
        cover = {name: ((pixels - torch.tensor(rgb)).norm(dim=-1) < 0.3).sum() for name, rgb in COLOURS.items()}
        assert max(cover, key=cover.get) in group.row.prompt
    assert contacted
    assert all(map(is_loopback, contacted))
    wait_until(lambda: all(map(has_ended, started)), seconds=10)


def test_verify_prints_each_timestep_and_fails_on_other_weights(demo, tmp_path):
    passed = in_process("verify", demo[0])
    assert passed.exit_code == 0
    assert [line.split()[0] for line in passed.stdout.splitlines()[:2]] == ["timestep", "1000"]
    other = shutil.copytree(TOY_MODEL, tmp_path / "other")
    [file] = other.glob("transformer/*.safetensors")
    weights = load_file(file)
    save_file(weights | {"proj_out.weight": weights["proj_out.weight"] * 1.05}, file)
    failed = in_process("verify", demo[0], "--model", other)
    assert isinstance(failed.exception, RolloutError)
    assert "did not replay. weights: transformer.proj_out has other base weights" in str(failed.exception)
    assert "over" in failed.stdout


def test_a_killed_run_continues_and_a_bad_prompt_fails_alone(demo, tmp_path):
    prompts = [group.row.prompt for group in load_rollouts(demo[0])]
    file, out = tmp_path / "prompts.txt", tmp_path / "out"
    file.write_text("\n".join([*prompts, "long " * 600, *prompts * 8]))
    command = [*COMMAND, "sample", "--model", TOY_MODEL, "--config", "demo", "--prompts", file, "--out", out]
    command.append("--no-replay")
    with subprocess.Popen(command) as process:
        wait_until(lambda: process.poll() is not None or any(out.glob("groups/*")))
        engines = [child for child in descendants(process) if "Rollout" in child.name() or "Diffusion" in child.name()]
        process.send_signal(signal.SIGKILL)
    assert engines
    wait_until(lambda: all(map(has_ended, engines)), seconds=60)
    kept = {picture: picture.stat().st_mtime_ns for picture in out.glob("groups/*/*.png")}
    assert 0 < len(load_rollouts(out)) < 36

    again = subprocess.run(command, capture_output=True, text=True)
    assert again.returncode == 1
    assert "Traceback" not in again.stderr
    assert again.stderr.splitlines()[-1].startswith("error: 1 of 37 prompts failed (prompt 5: ")
    assert load_rollouts(out).indices == [*range(4), *range(5, 37)]
    assert all(picture.stat().st_mtime_ns == written for picture, written in kept.items())
    for ours, uninterrupted in zip(load_rollouts(out), load_rollouts(demo[0]), strict=False):
        for sample, expected in zip(ours.samples, uninterrupted.samples, strict=True):
            torch.testing.assert_close(sample.diffusion_output, expected.diffusion_output, atol=1, rtol=0)
    assert "holds another run" in str(in_process(*command[3:], "noise_level=0.5").exception)


@pytest.mark.slow
def test_a_run_with_an_adapter_records_it_and_ctrl_c_ends_it_quietly(tmp_path):
    add_lora(trained := QwenImageTransformer2DModel.from_pretrained(TOY_MODEL / "transformer"))
    trained.save_lora_adapter(adapter := tmp_path / "adapter")
    (file := tmp_path / "prompts.txt").write_text("a red circle\n" * 500)
    command = [*COMMAND, "sample", "--model", TOY_MODEL, "--config", "demo", "--prompts", file, "--lora", adapter]
    # A shell's background job ignores Ctrl-C, and its children would too.
    heeding = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command += ["--out", out := tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heeding) as process:
        wait_until(lambda: process.poll() is not None or any(out.glob("groups/*")))
        process.send_signal(signal.SIGINT)
        printed = process.communicate()[1]
    assert ("never awaited" in printed, "Traceback" in printed, process.returncode) == (False, False, 130), printed
    group = load_rollouts(out)[0]
    assert ReplayCheck(TOY_MODEL, transformer=trained)(group.samples[0], **group.request).ok
    assert load_rollouts(out).run["lora"]["path"] == str(adapter)
    assert in_process("verify", out).exit_code == 0
    moved = adapter.rename(tmp_path / "moved")
    assert "is no longer at" in str(in_process("verify", out).exception)
    assert in_process("verify", out, "--lora", moved).exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", TOY_MODEL, "--lora", TOY_MODEL], "holds no LoRA"),
        (["--model", "/no/such/model"], "there is no folder"),
        (["--model", TOY_MODEL, "--height", 70], "height: 70 is not a multiple of 16"),
        (["--model", TOY_MODEL, "noise_levl=1"], "did you mean 'noise_level'"),
        ([], "--model: is needed"),
    ],
)
def test_a_mistake_is_reported_before_anything_starts(tmp_path, arguments, message):
    (tmp_path / "prompts.txt").write_text("a red circle")
    result = in_process("sample", "--prompts", tmp_path / "prompts.txt", "--out", tmp_path / "out", *arguments)
    assert isinstance(result.exception, InputError)
    assert message in str(result.exception)
    assert not (tmp_path / "out").exists()


def test_the_version_is_the_projects_and_the_changelogs():
    root = Path(__file__).parents[3]
    version = tomllib.loads((root / "pyproject.toml").read_text())["project"]["version"]
    assert in_process("--version").stdout == f"omni-rollout {version}\n"
    assert f"\n## {version}\n" in (root / "CHANGELOG.md").read_text()


def test_doctor_passes_a_sound_setup_and_says_how_to_mend_another(tmp_path):
    model = tmp_path / "sd3"
    assert in_process("tiny-model", "--family", "sd3", "--out", model).exit_code == 0
    sound = in_process("doctor", "--model", model, "--config", "sd35_flow_grpo")
    assert (sound.exit_code, "FAIL" in sound.stdout) == (0, False)

    [weights] = model.glob("vae/*.safetensors")
    os.truncate(weights, 1000)
    changes = "model.algo.noise_level=0.5", "rollout.max_prompt_embed_length=null"
    broken = in_process("doctor", "--model", model, "--config", "sd35_flow_grpo", *changes)
    assert broken.exit_code == 1
    for advice in ("download it again", "model.algo.noise_level is 0.5", "max_prompt_embed_length=333"):
        assert advice in broken.stdout
    elsewhere = in_process("doctor", "--model", tmp_path / "absent", "--config", "sd35_flow_grpo", *changes)
    assert elsewhere.stdout.count("there is no folder") == 1
    assert "model.algo.noise_level is 0.5" in elsewhere.stdout
    named = "model.architecture=StableDiffusion3Pipeline"
    assert "max_prompt_embed_length=333" in in_process("doctor", "--config", "sd35_flow_grpo", named, *changes).stdout


def test_doctor_reads_the_rest_of_a_trainers_config(tmp_path):
    OmegaConf.save(script(BYPASS), whole := tmp_path / "whole.yaml")
    sound = in_process("doctor", "--config", whole)
    assert (sound.exit_code, "exact mode is on, with the actor's micro-batch of 16" in sound.stdout) == (0, True)
    online = in_process("doctor", "--config", whole, shuffled := "actor_rollout_ref.actor.shuffle=true")
    assert (online.exit_code, "actor.shuffle is on" in online.stdout) == (1, True)
    assert in_process("doctor", "--config", whole, shuffled, "algorithm.sample_source=offline").exit_code == 0


def test_doctor_knows_verls_config_for_a_language_model(tmp_path):
    model = {"path": str(build_tiny_model("qwen-text", tmp_path / "model")), "hf_config_path": None}
    (tmp_path / "ppo.yaml").write_text(json.dumps({"model": model, "rollout": {"calculate_log_probs": False}}))
    sound = in_process("doctor", "--config", tmp_path / "ppo.yaml")
    assert sound.exit_code == 0
    assert "token rollouts in bfloat16" in sound.stdout
    assert "set rollout.calculate_log_probs=true" in sound.stdout
    staged = in_process("doctor", "--config", tmp_path / "ppo.yaml", "engine_kwargs.vllm_omni.stage_configs_path=a")
    assert (staged.exit_code, "stage_configs_path" in staged.stdout) == (1, True)


@pytest.mark.slow
def test_sample_hears_a_prompt_files_clips_and_verify_knows_them(tmp_path):
    for kind, rate in (("wav", 8000), ("flac", 16_000), ("mp3", 44_100)):
        (tmp_path / f"a clip.{kind}").write_bytes(encoded(sound(50_000)[:, None].repeat(2, 1), rate, kind))
    (tmp_path / "broken.wav").write_bytes(encoded(sound(0), 16_000, "wav"))
    rows = "Who?,a clip.wav\nWhat?,a clip.flac\nWhere?,a clip.mp3\nNo sound,\nEmpty,broken.wav\n"
    (tmp_path / "prompts.csv").write_text("prompt,audio\n" + rows)
    assert in_process("tiny-model", "--family", "qwen-omni", "--out", tmp_path / "model").exit_code == 0
    engine = ["engine_kwargs.vllm_omni.output_mode=ar", "rollout.response_length=8", "dtype=float32"]
    options = ["--model", "./model", "--prompts", "prompts.csv", "--out", "run", "-n", "2"]
    command = [*COMMAND, "sample", *options, *engine, "rollout.enable_rollout_routing_replay=true"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 of 5 prompts failed (prompt 5: audio_data[0]: is empty)" in ran.stderr, ran.stderr[-3000:]
    groups = list(load_rollouts(tmp_path / "run"))
    assert [len(group.request.get("audio_data", ())) for group in groups] == [1, 1, 1, 0]
    assert all(sample.routed_experts is not None for group in groups for sample in group.samples)
    assert (tmp_path / "run" / "report.html").read_text().count("<audio src") == 3
    assert in_process("verify", tmp_path / "run").exit_code == 0


def test_rehearse_appends_its_overrides_and_lends_a_cluster_to_the_command(tmp_path):
    (tmp_path / "trainer.py").write_text(
        "import json, os, sys, ray\n"
        "ray.init()\n"
        "print(json.dumps([ray.cluster_resources()['GPU'], os.environ['HOME'], sys.argv[1:]]))\n"
        "sys.exit(7)"
    )
    options = ["--model", TOY_MODEL, "--gpus", "2", "--own-reward", "--set", "last=1"]
    command = [sys.executable, "-m", "omni_rollout", "rehearse", *options, "--", sys.executable, "trainer.py", "n=16"]
    # The script's own `ray.init()` must never start a cluster, which the guard could not keep on this machine.
    ran = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, env=os.environ | {"RAY_ADDRESS": "auto"})
    gpus, home, arguments = json.loads([line for line in ran.stdout.splitlines() if line.startswith(b"[")][-1])
    # As many GPUs again are for an asynchronous trainer's replicas, and one for a reward model.
    assert (ran.returncode, gpus, home) == (7, 2 * 2 + 1, str(Path.home()))
    assert b"it was not checked" in ran.stdout.partition(b"Verdict:")[2]
    assert (arguments[0], arguments[-1]) == ("n=16", "last=1")
    assert f'++actor_rollout_ref.model.path="{TOY_MODEL}"' in arguments
    assert not any("custom_reward_function" in argument for argument in arguments)


@pytest.mark.slow
def test_the_example_learns_in_bfloat16(tmp_path):
    subprocess.run([sys.executable, EXAMPLE, "--out", tmp_path, "--steps", "10", "--dtype", "bfloat16"], check=True)
    history = json.loads((tmp_path / "history.json").read_text())
    (_, before, noise), (_, after, _) = history["held_out"]
    assert after > before + 5 * noise
    assert max(history["first_ratio_error"]) <= 1e-6
    assert (tmp_path / "reward.png").stat().st_size


@pytest.mark.slow
def test_the_benchmark_times_every_contender(tiny_qwen, tmp_path):
    arguments = [
        "--model",
        tiny_qwen,
        "-n",
        "2",
        "--repeats",
        "1",
        "--json",
        tmp_path / "out.json",
        "height=64",
        "width=64",
    ]
    subprocess.run([*COMMAND, "bench", *arguments], check=True)
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert len(rows) == 5
    assert all(row["median_s"] > 0 and row["peak_mib"] > 0 for row in rows)
